"""Memory for a loop's steps that is mapped once, so that a steady step meets no page fault.

A strip that dies within its step has a fixed place in one block. One that outlives it has a
mapping of its own, which is used again once the strip dies: on the C heap, each such long-lived
block would split a hole that another strip has left.
"""

from __future__ import annotations

import bisect
import math
import mmap
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from ...ops.tracers import is_traced
from ..buffers import is_channels_last, is_opaque
from ..device import Needs, Run, Workspace
from . import heap, pages

Key = TypeVar("Key")

_GAP = 192
"""Bytes between strips, whose sizes are often powers of two: it spreads them over cache sets."""


class _Arena:
    """The memory of an outermost loop, which the loops in its steps use too."""

    def __init__(self, needs: Needs) -> None:
        self._shared = pages.pool_of_call()
        self.pool = self._shared or pages.Pool()
        self.pool.begin_stage()
        self.bound = heap.bound(needs.result_bytes, needs.step_bytes, self.pool.spare_bytes())
        self.block: torch.Tensor | None = None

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
        if not self._shared:
            self.pool.close()
        if self.bound:
            self.bound.trim()


class _Running(threading.local):
    """The arena of the step that this thread is in."""

    arena: _Arena | None = None


_running = _Running()


class ArenaWorkspace(Workspace):
    """An inner loop has no prediction, and stays in the outer one's arena and under its bound."""

    def __init__(self, needs: Needs) -> None:
        super().__init__(torch.device("cpu"))
        self._outer = _running.arena if needs.step_bytes is None else None
        self._arena = self._outer or _Arena(needs)
        self._arena.reserve(needs.arena_bytes)

    def begin_stage(self) -> None:
        self._arena.pool.begin_stage()

    def run(self, step: Run, args: list[Any], given: Mapping[int, torch.Tensor]) -> Sequence[Any]:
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


def lay_out(lives: Mapping[Key, Life]) -> tuple[dict[Key, int], int]:
    """An offset for each buffer, and the bytes of them all.

    Each takes the lowest gap that holds it, which is also the likeliest to be in the cache.
    """
    offsets, taken, total = {}, list[tuple[int, int, int]](), 0
    for key, (first, last, size) in sorted(lives.items(), key=lambda item: item[1][0]):
        taken, size = [span for span in taken if span[2] >= first], -(-size // 64) * 64 + _GAP
        offset = 0
        for start, end, _ in taken:
            if start - offset >= size:
                break
            offset = end
        bisect.insort(taken, (offset, offset + size, last))
        offsets[key], total = offset, max(total, offset + size)
    return offsets, total


def check() -> None:
    """Between kernels: trim, if the process has passed the loop's bound."""
    if _running.arena:
        _running.arena.check()


def block() -> torch.Tensor:
    """For the strips that die within this step."""
    assert _running.arena and _running.arena.block is not None
    return _running.arena.block


def lasting(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A dense strip that may outlive its step."""
    return _lasting(math.prod(sizes), dtype).as_strided(sizes, strides)


def whole(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A dense tensor between loops, where the heap has been trimmed and would fault it in."""
    if pool := pages.pool_of_call():
        pool.begin_stage()
    return pages.empty([math.prod(sizes)], dtype, pool).as_strided(sizes, strides)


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
