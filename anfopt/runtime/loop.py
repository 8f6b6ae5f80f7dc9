"""Runs a Loop, writing each strip straight into its place in the result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from ..ops import Loop
from .buffers import allocate, is_channels_last
from .cpu import arena, heap
from .cuda import staging
from .program import Program

_HOST = torch.device("cpu")

Run = Callable[[list[Any], Mapping[int, torch.Tensor]], Sequence[Any]]
"""As `Program.run`."""


class Body(NamedTuple):
    """A step. If it is `nested`, it holds loops that fetch and store for themselves; `rows` are
    the extents of its strips. `steady` gives, for a stage of so many steps, what runs them in
    place of the program."""

    program: Program
    nested: bool
    rows: tuple[int, ...]
    steady: Callable[[int], Run] | None = None


@attrs.frozen
class LoopRunner:
    """`recycled` maps results to the sources that they overwrite. `returned` maps those that the
    calling graph returns to their places in its output; they are contiguous."""

    loop: Loop
    bodies: Mapping[int, Body]
    device: torch.device
    recycled: Mapping[int, int]
    returned: Mapping[int, int]
    step_bytes: int | None
    """For an outermost loop on the CPU, the memory that its steps are predicted to take."""

    def __call__(self, given: Mapping[int, torch.Tensor], *sources: Any) -> tuple[Any, ...]:
        """`given` holds the caller's buffers for the calling graph's outputs."""
        results = {i: given[place] for i, place in self.returned.items() if place in given}
        for index, source in self.recycled.items():
            if sources[source].device == self.device:
                results[index] = sources[source]
        fresh = sum(r.nbytes for i, r in enumerate(self.loop.results) if i not in results)
        placed = max(body.program.arena_bytes for body in self.bodies.values())
        with heap.bounded(fresh, self.step_bytes), arena.looping(placed):
            return self._run(results, sources)

    def _run(self, results: dict[int, torch.Tensor], sources: Sequence[Any]) -> tuple[Any, ...]:
        ends = (*sources, *results.values())
        on_host = any(isinstance(t, torch.Tensor) and t.device == _HOST for t in ends)
        mover = staging.mover(self.device, on_host or bool(self.loop.host))
        rows = [0] * len(self.loop.results)

        def place(index: int, count: int, inner_channels: bool) -> torch.Tensor:
            if index not in results:
                results[index] = allocate(
                    self.loop.results[index],
                    _HOST if index in self.loop.host else self.device,
                    inner_channels and index not in self.returned,
                )
            rows[index] += count
            return results[index].narrow(self.loop.axes[index], rows[index] - count, count)

        values: list[Any] = []
        for stage in self.loop.stages:
            program, nested, extents, steady = self.bodies[stage.body]
            run: Run = steady(stage.count) if steady and stage.count > 1 else program.run
            writes: Sequence[tuple[int, int]] = list(zip(stage.writes, extents, strict=False))
            arena.begin_stage()
            for step in range(stage.count):
                windows = (window.read(sources[window.source], step) for window in stage.windows)
                values += windows if nested else map(mover.fetch, windows)
                places = {
                    number: place(index, count, self.loop.results[index].rank > 2)
                    for number, (index, count) in enumerate(writes if nested else ())
                }
                values = list(run(values, places))
                for number, (index, count) in enumerate(writes):
                    strip = values.pop(0)
                    if number not in places:
                        places[number] = place(index, count, is_channels_last(strip))
                    if strip is not places[number]:
                        mover.store(strip, places[number])
                    del strip
                mover.end_step()
        mover.finish()
        return tuple(results[index] for index in range(len(rows)))
