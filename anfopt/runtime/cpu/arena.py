"""Memory for a loop's steps that is mapped once, so that a steady step meets no page fault.

A strip that dies within its step has a fixed place in one block. One that outlives it has a
mapping of its own, which is used again once the strip dies: on the C heap, each such long-lived
block would split a hole that another strip has left.
"""

from __future__ import annotations

import bisect
import contextlib
import math
import mmap
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from ...ops.tracers import is_traced
from ..buffers import is_channels_last, is_opaque
from ..device import Needs, Run, Workspace
from . import heap, pages

Key = TypeVar("Key")

_GAP = 192
"""Bytes between strips, whose sizes are often powers of two: it spreads them over cache sets."""

_MOST_SPREAD = 1.25
"""How much larger a block may be for strips that start at whole rows."""


class _Call(NamedTuple):
    """What the loops of a call, and the tensors between them, hand on to each other."""

    pool: pages.Pool
    floor: heap.Floor | None


class _Arena:
    """The memory of an outermost loop, which the loops in its steps use too. Outside a call of a
    module, it is a call of its own."""

    def __init__(self, needs: Needs) -> None:
        step, call = needs.step_bytes, _running.call
        self._is_alone = call is None
        self.pool, self._floor = call or (pages.Pool(), None if step is None else heap.floor())
        self.block: torch.Tensor | None = None
        self.bound: heap.Bound | None = None
        self.pool.begin_stage()
        if self._floor and step is not None:
            resident = self._floor.settled(self.pool.nbytes())
            self.bound = heap.Bound(resident, self.pool.spare_bytes(), needs.result_bytes, step)

    def reserve(self, size: int) -> None:
        if size and (self.block is None or self.block.nbytes < size):
            self.block = None
            self.pool.begin_stage()
            self.block = self.pool.lease(size, torch.float32)

    def check(self) -> None:
        """Past the bound, gives back the mappings that hold no strip, and the heap's free pages."""
        if self.bound and self.bound.is_passed():
            self.pool.release()
            self.bound.trim()

    def close(self) -> None:
        self.block = None
        if self._floor:
            self._floor.settled(self.pool.nbytes())
        if self._is_alone:
            self.pool.close()


class _Running(threading.local):
    """The call and the step that this thread is in."""

    call: _Call | None = None
    arena: _Arena | None = None


_running = _Running()


@contextlib.contextmanager
def calling(pool: pages.Pool) -> Iterator[None]:
    outer, _running.call = _running.call, _Call(pool, heap.floor(pool.nbytes()))
    try:
        yield
    finally:
        _running.call = outer


class ArenaWorkspace(Workspace):
    """An inner loop has no prediction, and stays in the outer one's arena and under its bound."""

    def __init__(self, needs: Needs) -> None:
        super().__init__(torch.device("cpu"))
        self._outer = _running.arena if needs.step_bytes is None else None
        self._arena = self._outer or _Arena(needs)
        self._arena_bytes = needs.arena_bytes

    def block(self, size: int) -> torch.Tensor:
        """Of at least so many bytes, for a loop that needs nothing else."""
        self._arena.reserve(max(size, 4))
        assert self._arena.block is not None
        return self._arena.block

    def begin_stage(self) -> None:
        self._arena.pool.begin_stage()

    def run(self, step: Run, args: list[Any], given: Mapping[int, torch.Tensor]) -> Sequence[Any]:
        self._arena.reserve(self._arena_bytes)
        before = _running.arena
        try:
            _running.arena = self._arena
            return step(args, given)
        finally:
            _running.arena = before

    def end_step(self) -> None:
        self._arena.check()

    def close(self) -> None:
        if not self._outer:
            self._arena.close()


class Life(NamedTuple):
    """A buffer of `size` bytes that is needed from one kernel of a step until another."""

    first: int
    last: int
    size: int
    pitch: int = 0
    """As Launch has it."""


def spaced(size: int) -> int:
    """The room that a strip of so many bytes takes in a block."""
    return -(-size // 64) * 64 + _GAP


def lay_out(lives: Mapping[Key, Life]) -> tuple[dict[Key, int], int]:
    """An offset for each buffer, and the bytes of them all.

    If that takes little more, each starts near a multiple of its pitch. A thread then writes where
    it wrote the last buffer of that pitch, and need not fetch those lines from another core.
    """
    tight = _lowest_gaps({key: life._replace(pitch=0) for key, life in lives.items()})
    aligned = _lowest_gaps(lives)
    return aligned if aligned[1] <= _MOST_SPREAD * tight[1] else tight


def _lowest_gaps(lives: Mapping[Key, Life]) -> tuple[dict[Key, int], int]:
    """Each takes the lowest gap that holds it, which is also the likeliest to be in the cache."""
    offsets, taken, total = {}, list[tuple[int, int, int]](), 0
    for key, (first, last, size, pitch) in sorted(lives.items(), key=lambda item: item[1].first):
        taken, size = [span for span in taken if span[2] >= first], spaced(size)
        offset = 0
        for start, end, _ in taken:
            if start - offset >= size:
                break
            offset = _near_multiple(end, pitch)
        bisect.insort(taken, (offset, offset + size, last))
        offsets[key], total = offset, max(total, offset + size)
    return offsets, total


def _near_multiple(offset: int, pitch: int) -> int:
    beyond = offset % pitch if pitch else 0
    return offset if 16 * beyond <= pitch else offset + (pitch - beyond) // 64 * 64


def check() -> None:
    """Between kernels: trim, if the process has passed the loop's bound."""
    if _running.arena:
        _running.arena.check()


def make_room(size: int) -> None:
    """Before a kernel takes this much of the heap: spare pages go, as far as the bound needs it."""
    if (arena := _running.arena) and arena.bound:
        arena.pool.give_back(size - arena.bound.room())


def block() -> torch.Tensor:
    """For the strips that die within this step."""
    assert _running.arena and _running.arena.block is not None
    return _running.arena.block


def lasting(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A dense strip that may outlive its step."""
    return _lasting(math.prod(sizes), dtype).as_strided(sizes, strides)


def release(size: int) -> None:
    """Between loops, before torch takes this much of the heap, which spare pages cannot serve."""
    if call := _running.call:
        grown = call.floor.grown(call.pool.nbytes()) if call.floor else call.pool.nbytes()
        call.pool.make_room(grown + size)


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor that outlives the loop that fills it."""
    return pages.empty(shape, dtype, _running.call and _running.call.pool)


def whole(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A dense tensor between loops, where the heap has been trimmed and would fault it in."""
    if _running.call:
        _running.call.pool.begin_stage()
    return empty([math.prod(sizes)], dtype).as_strided(sizes, strides)


def lasting_copy(x: torch.Tensor) -> torch.Tensor:
    """A compact copy of rows that a step keeps."""
    if not _running.arena or is_opaque(x) or is_traced():
        return x.clone()
    flat = _lasting(x.numel(), x.dtype)
    if is_channels_last(x):
        return flat.view(x.shape[0], *x.shape[2:], x.shape[1]).movedim(-1, 1).copy_(x)
    return flat.view(x.shape).copy_(x)


def _lasting(count: int, dtype: torch.dtype) -> torch.Tensor:
    size = count * dtype.itemsize
    if size < 4 * mmap.PAGESIZE:
        return torch.empty(count, dtype=dtype, device="cpu")
    arena = _running.arena
    return arena.pool.lease(size, dtype) if arena else pages.mapped(size, dtype)
