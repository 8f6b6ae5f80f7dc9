"""One run of a loop, a step at a time: windows come from a source, and strips go to a sink."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import torch

from ..ops import Loop, Stage
from .device import Run, Workspace
from .lazy import loaded
from .program import Program


class Rows(NamedTuple):
    """Part of the loop's source or result number `tensor`. Where `axis` is None, all of it."""

    tensor: int
    axis: int | None
    start: int
    size: int

    def of(self, whole: Any) -> Any:
        return whole if self.axis is None else whole.narrow(self.axis, self.start, self.size)


Source = Callable[[Rows], Any]
"""Gives a window, lazy or on any device. The loop may keep a view of it, and never writes to it."""


class Sink(Protocol):
    def write(self, rows: Rows, strip: torch.Tensor) -> None:
        """Takes the next strip of a result. It may be kept, but not changed."""

    def place(self, rows: Rows, inner_channels: bool) -> torch.Tensor | None:
        """Memory for these rows, if the sink has it, and in this layout if it may choose. A step
        may make the strip right there, and then it is not written."""
        return None


class Body(NamedTuple):
    """A step. If it is `nested`, it holds loops that fetch and store for themselves; `rows` are
    the extents of its strips. `steady` gives, for a stage of so many steps, what runs them in
    place of the program. `placed` has the strips that it can make in a sink's memory, and whether
    it would have them channels-last."""

    program: Program
    nested: bool
    rows: tuple[int, ...]
    steady: Callable[[int], Run] | None = None
    placed: Mapping[int, bool] = MappingProxyType({})


def placed_by_loops(loop: Loop, stage: Stage) -> dict[int, bool]:
    """`Body.placed`, for a step that is nested."""
    return {i: loop.results[result].rank > 2 for i, result in enumerate(stage.writes)}


class Execution:
    """All that changes while a loop runs, so any number may be under way on one set of `bodies`.

    Call `step` without gradients until it is `done`, from one thread at a time, and then `close`.
    """

    def __init__(
        self,
        loop: Loop,
        bodies: Mapping[int, Body],
        source: Source,
        sink: Sink,
        workspace: Workspace,
    ) -> None:
        self._loop, self._bodies = loop, bodies
        self._source, self._sink, self._workspace = source, sink, workspace
        self._stages = list(loop.stages)
        """Those that are left. The first has taken `_steps` steps."""
        self._steps = 0
        self._kept: list[Any] = []
        self._written = [0] * len(loop.results)

    @property
    def done(self) -> bool:
        return not self._stages

    def windows(self) -> list[Rows]:
        """What the next step will read."""
        return [
            Rows(each.source, each.axis, each.start + self._steps * each.stride, each.size)
            for each in self._stages[0].windows
        ]

    def step(self) -> None:
        """If the source raises an error, nothing has changed, and the step can be taken again."""
        stage = self._stages[0]
        body = self._bodies[stage.body]
        windows = map(self._source, self.windows())
        if not body.nested:
            windows = map(self._workspace.fetch, map(loaded, windows))
        args = [*self._kept, *windows]
        self._kept = []  # the step frees each argument after its last use
        if not self._steps:
            self._begin(stage, body)
        self._kept = self._advance(args, self._strips(stage, body), body.placed)
        self._workspace.end_step()
        self._steps += 1
        if self._steps == stage.count:
            self._stages, self._steps = self._stages[1:], 0

    def close(self) -> None:
        self._stages, self._kept = [], []
        self._workspace.close()

    def _begin(self, stage: Stage, body: Body) -> None:
        steady = body.steady if stage.count > 1 else None
        self._run: Run = steady(stage.count) if steady else body.program.run
        self._workspace.begin_stage()

    def _strips(self, stage: Stage, body: Body) -> list[Rows]:
        """Where the strips of the next step belong."""
        strips = []
        for result, size in zip(stage.writes, body.rows, strict=True):
            strips.append(Rows(result, self._loop.axes[result], self._written[result], size))
            self._written[result] += size
        return strips

    def _advance(
        self, args: list[Any], strips: list[Rows], placed: Mapping[int, bool]
    ) -> list[Any]:
        """Run a step, hand its strips to the sink, and return the rows that it keeps."""
        offered = ((i, self._sink.place(strips[i], layout)) for i, layout in placed.items())
        places = {number: place for number, place in offered if place is not None}
        made = list(self._workspace.run(self._run, args, places))
        for number, rows in enumerate(strips):
            if made[0] is not places.get(number):
                self._sink.write(rows, loaded(made[0]))
            del made[0]
        return made
