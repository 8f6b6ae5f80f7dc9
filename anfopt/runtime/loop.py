"""The kernel of a Loop. A call is an execution between tensors, which may be lazy."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import attrs
import torch

from ..ops import Loop
from .buffers import is_channels_last
from .device import Device, Needs, Shortcut, Workspace
from .devices import HOST
from .execution import Body, Execution, Rows, Sink, Source
from .lazy import Given


@attrs.frozen
class LoopRunner:
    """`recycled` maps results to the sources that they overwrite. `returned` maps those that the
    calling graph returns to their places in its output; they are contiguous."""

    loop: Loop
    bodies: Mapping[int, Body]
    device: Device
    needs: Needs
    recycled: Mapping[int, int]
    returned: Mapping[int, int]
    shortcut: Shortcut | None = None

    def start(self, source: Source, sink: Sink) -> Execution:
        """An execution for the caller to step."""
        return Execution(self.loop, self.bodies, source, sink, self.device.workspace(self.needs))

    def __call__(self, given: Mapping[int, torch.Tensor], *sources: Any) -> tuple[Any, ...]:
        """`given` holds the caller's buffers for the calling graph's outputs."""
        results: dict[int, Any] = {i: given[at] for i, at in self.returned.items() if at in given}
        for index, source in self.recycled.items():
            if sources[source].device == self.device.place:
                results[index] = sources[source]
        if isinstance(given, Given):
            parked = {i: given.park(self.loop.results[i]) for i in {*self.loop.host} - {*results}}
            results |= {index: place for index, place in parked.items() if place}
        made = (like for index, like in enumerate(self.loop.results) if index not in results)
        needs = self.needs._replace(result_bytes=sum(like.nbytes for like in made))
        workspace = self.device.workspace(needs)
        wanted = range(len(self.loop.results)) if self.device.allocates_early else ()
        early = {
            index: self.device.allocate(self.loop.results[index])
            for index in wanted
            if index not in results and index not in self.loop.host
        }
        sink = _Results(self, results, early, workspace)
        execution = Execution(
            self.loop, self.bodies, lambda rows: rows.of(sources[rows.tensor]), sink, workspace
        )
        with contextlib.closing(execution):
            present = [results.get(index) for index in range(len(self.loop.results))]
            if not (self.shortcut and self.shortcut(sources, present, sink.allocate, workspace)):
                while not execution.done:
                    execution.step()
        return tuple(results[index] for index in range(len(self.loop.results)))


@attrs.frozen
class _Results:
    """Adds each result that `tensors` lacks at its first strip, and in that strip's layout.

    `early` has the memory for those that were allocated before.
    """

    runner: LoopRunner
    tensors: dict[int, torch.Tensor]
    early: dict[int, torch.Tensor]
    workspace: Workspace

    def write(self, rows: Rows, strip: torch.Tensor) -> None:
        if rows.tensor not in self.tensors:
            self.allocate(rows.tensor, is_channels_last(strip))
        self.workspace.store(strip, rows.of(self.tensors[rows.tensor]))

    def place(self, rows: Rows, inner_channels: bool) -> Any:
        if rows.tensor not in self.tensors:
            self.allocate(rows.tensor, inner_channels)
        return rows.of(self.tensors[rows.tensor])

    def allocate(self, index: int, inner_channels: bool) -> torch.Tensor:
        loop, returned = self.runner.loop, index in self.runner.returned
        home = HOST if index in loop.host else self.runner.device
        like, inner_channels = loop.results[index], inner_channels and not returned
        if (tensor := self.early.pop(index, None)) is None:
            tensor = home.allocate(like, inner_channels)
        elif inner_channels:
            batch, channels, *size = like.sizes
            tensor = tensor.view(batch, *size, channels).movedim(-1, 1)
        self.tensors[index] = tensor
        return tensor
