"""Copies to and from a GPU, on streams other than those that compute."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .. import lanes
from ..buffers import is_opaque
from ..device import Workspace

_HOST = torch.device("cpu")


class Staging(Workspace):
    """Moves a loop's windows and strips: through pinned buffers, which torch keeps for the next
    step, or straight from another GPU.

    While it does, the host runs just one step ahead of the GPU, so the next windows go up, and the
    last strips come down, as a step computes. With nothing to move it never waits.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._fetched = False
        self._rooms: list[tuple[torch.Tensor, torch.cuda.Event]] = []
        self._next_rooms: list[tuple[torch.Tensor, torch.cuda.Event]] = []
        self._stored: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
        self._steps: collections.deque[tuple[torch.cuda.Event, list[Any]]] = collections.deque()

    def fetch(self, window: Any) -> Any:
        if not isinstance(window, torch.Tensor) or window.device == self.place or is_opaque(window):
            return super().fetch(window)
        compute = torch.cuda.current_stream(self.place)
        up = _stream(self.place, window.device, self.place)
        if window.device == _HOST:
            pinned = _pinned_like(window).copy_(window)
            room, is_free = self._room(pinned)
            fetched = room.as_strided(pinned.shape, pinned.stride())
            up.wait_event(is_free)
            with _using(up):
                fetched.copy_(pinned, non_blocking=True)
        else:
            with _using(up):
                fetched = received(window, self.place)
            fetched.record_stream(compute)
        compute.wait_stream(up)
        self._fetched = True
        return fetched

    def _room(self, like: torch.Tensor) -> tuple[torch.Tensor, torch.cuda.Event]:
        """Memory of the computing stream, whose cache holds what is budgeted, and the event from
        which it is free. It is taken a step early, or the copy would wait for that step."""

        def new() -> tuple[torch.Tensor, torch.cuda.Event]:
            room = torch.empty(like.numel(), dtype=like.dtype, device=self.place)
            return room, torch.cuda.current_stream(self.place).record_event()

        early = self._rooms.pop(0) if self._rooms else None
        if early and (early[0].dtype != like.dtype or early[0].numel() < like.numel()):
            early = None
        taken = early or new()
        self._next_rooms.append(new())
        return taken

    def store(self, strip: torch.Tensor, place: torch.Tensor) -> None:
        if (strip.device, place.device) != (self.place, _HOST) or is_opaque(strip):
            return super().store(strip, place)
        pinned, down = _pinned_like(strip), _stream(self.place, self.place, _HOST)
        if strip.stride() != pinned.stride():  # torch would pack it, and then copy without overlap
            strip = strip.clone()
        down.wait_stream(torch.cuda.current_stream(self.place))
        with _using(down):
            pinned.copy_(strip, non_blocking=True)
        self._stored.append((strip, pinned, place))  # the strip must outlive its copy

    def end_step(self) -> None:
        self._rooms, self._next_rooms = self._next_rooms, []
        if self._stored or self._fetched:
            down = _stream(self.place, self.place, _HOST) if self._stored else None
            done = (down or torch.cuda.current_stream(self.place)).record_event()
            self._steps.append((done, self._stored))
            self._fetched, self._stored = False, []
            self._drain(1)

    def close(self) -> None:
        self._rooms, self._next_rooms = [], []
        self._drain(0)

    def _drain(self, in_flight: int) -> None:
        while len(self._steps) > in_flight:
            done, stored = self._steps.popleft()
            done.synchronize()
            for _, pinned, place in stored:
                place.copy_(pinned)


def received(tensor: torch.Tensor, place: torch.device) -> torch.Tensor:
    """A copy, for the current stream of the GPU `place`, of a tensor on another device.

    From a GPU, torch copies on the source's current stream, after all that is queued there. A lane
    knows when the tensor was made, so it uses a stream that waits for no more. `rejoin` follows.
    """
    made = lanes.mark_of(str(tensor.device))
    if made is None:
        return tensor.to(place)
    out = _stream(tensor.device, tensor.device, place)
    out.wait_event(made)
    tensor.record_stream(out)
    with _using(out):
        return tensor.to(place)


def rejoin(place: torch.device, readers: Iterable[torch.device]) -> None:
    """What the GPU does next may overwrite tensors that these others have `received` from it."""
    for reader in readers:
        torch.cuda.current_stream(place).wait_stream(_stream(place, place, reader))


@functools.cache
def _stream(on: torch.device, source: torch.device, target: torch.device) -> torch.cuda.Stream:
    """There is one for each end of a route. Torch caches freed memory by stream, so each new one
    would reserve its own."""
    return torch.cuda.Stream(on)


@contextlib.contextmanager
def _using(stream: torch.cuda.Stream) -> Iterator[None]:
    """Alone, torch's own would end by making a context on the current GPU, which may be unused."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def _pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=True)
