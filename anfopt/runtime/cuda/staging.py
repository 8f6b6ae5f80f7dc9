"""Moves a loop's windows to its device and its strips to their results."""

from __future__ import annotations

import collections
from typing import Any

import torch

from ..device import Workspace


class Staging(Workspace):
    """Copies between the host and a GPU through pinned buffers, on a stream for each direction.

    The host runs one step ahead of the GPU, so the next windows go up, and the last strips come
    down, while a step computes.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._compute = torch.cuda.current_stream(device)
        self._up, self._down = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._stored: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
        self._steps: collections.deque[tuple[Any, list[Any]]] = collections.deque()

    def fetch(self, window: Any) -> Any:
        if not isinstance(window, torch.Tensor) or window.device.type != "cpu":
            return super().fetch(window)
        pinned = _pinned_like(window).copy_(window)
        with torch.cuda.stream(self._up):
            fetched = pinned.to(self.place, non_blocking=True)
        self._compute.wait_stream(self._up)
        fetched.record_stream(self._compute)
        return fetched

    def store(self, strip: torch.Tensor, place: torch.Tensor) -> None:
        if place.device.type != "cpu":
            return super().store(strip, place)
        pinned = _pinned_like(strip)
        self._down.wait_stream(self._compute)
        with torch.cuda.stream(self._down):
            pinned.copy_(strip, non_blocking=True)
        self._stored.append((strip, pinned, place))  # the strip must outlive its copy

    def end_step(self) -> None:
        done = (self._down if self._stored else self._compute).record_event()
        self._steps.append((done, self._stored))
        self._stored = []
        self._drain(1)

    def close(self) -> None:
        self._drain(0)

    def _drain(self, in_flight: int) -> None:
        while len(self._steps) > in_flight:
            done, stored = self._steps.popleft()
            done.synchronize()
            for _, pinned, place in stored:
                place.copy_(pinned)


def _pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=True)
