"""Runs a Loop, writing each strip straight into its place in the result."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import attrs
import torch

from ..ops import Loop
from .buffers import allocate, is_channels_last
from .program import Program


@attrs.frozen
class LoopRunner:
    """`recycled` maps results to the sources that they overwrite; `returned` ones are contiguous."""

    loop: Loop
    bodies: Mapping[int, Program]
    device: torch.device
    recycled: Mapping[int, int]
    returned: Container[int]

    def __call__(self, *sources: Any) -> tuple[torch.Tensor, ...]:
        results: dict[int, torch.Tensor] = {}
        rows = [0] * len(self.loop.results)
        values: list[Any] = []
        for stage in self.loop.stages:
            body = self.bodies[stage.body]
            for step in range(stage.count):
                values += (self._here(w.read(sources[w.source], step)) for w in stage.windows)
                values = list(body.run(values))
                for index in stage.writes:
                    strip, axis = values.pop(0), self.loop.axes[index]
                    if index not in results:
                        results[index] = self._result(index, strip, sources)
                    results[index].narrow(axis, rows[index], strip.shape[axis]).copy_(strip)
                    rows[index] += strip.shape[axis]
                    del strip
        return tuple(results[index] for index in range(len(rows)))

    def _here(self, value: Any) -> Any:
        return value.to(self.device) if isinstance(value, torch.Tensor) else value

    def _result(self, index: int, strip: torch.Tensor, sources: tuple[Any, ...]) -> torch.Tensor:
        if index in self.recycled and sources[self.recycled[index]].device == self.device:
            spent: torch.Tensor = sources[self.recycled[index]]
            return spent
        inner_channels = index not in self.returned and is_channels_last(strip)
        return allocate(self.loop.results[index], self.device, inner_channels)
