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
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import torch

from ...ops.tracers import is_traced
from ..buffers import is_channels_last, is_opaque, mapped, pages

Key = TypeVar("Key")

_GAP = 192
"""Bytes between strips, whose sizes are often powers of two: it spreads them over cache sets."""


class _State(threading.local):
    def __init__(self) -> None:
        self.loops = 0
        self.block: torch.Tensor | None = None
        self.spare: dict[int, list[memoryview]] = {}
        self.stale: dict[int, list[memoryview]] = {}
        # Each mapping that holds a strip, and the spares that it goes back to. A strip's death is
        # only noted in `ended`: a callback in Python would swallow a Ctrl-C that arrived in it.
        self.leases: dict[int, tuple[object, memoryview, list[memoryview]]] = {}
        self.ended: list[object] = []


_state = _State()


@contextlib.contextmanager
def looping(size: int) -> Iterator[None]:
    """Around a loop whose steps place `size` bytes. The outermost one gives all memory back."""
    if size and (_state.block is None or _state.block.nbytes < size):
        _state.block = None
        _state.block = mapped(size, torch.float32)
    _state.loops += 1
    try:
        yield
    finally:
        _state.loops -= 1
        if not _state.loops:
            _state.block, _state.spare, _state.stale = None, {}, {}
            _state.leases, _state.ended = {}, []


def begin_stage() -> None:
    """Before a run of equal steps. The spare mappings of the last run are given back as soon as
    this one needs a new one."""
    _reclaim()
    _state.spare, _state.stale = {}, _state.spare


def release() -> None:
    """Gives back the mappings that hold no strip."""
    _reclaim()
    for unused in (*_state.spare.values(), *_state.stale.values()):
        unused.clear()


def lay_out(lives: Mapping[Key, tuple[int, int, int]]) -> tuple[dict[Key, int], int]:
    """Offsets for buffers given as (first call, last call, bytes), and the bytes of them all.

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


def address() -> int:
    """Of the block."""
    assert _state.block is not None
    return _state.block.data_ptr()


def placed(offset: int, sizes: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """The float32 strip at this offset of the block."""
    assert _state.block is not None
    return _state.block.as_strided(sizes, strides, offset // 4)


def lasting(sizes: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """A dense float32 strip that may outlive its step."""
    return _lasting(math.prod(sizes), torch.float32).as_strided(sizes, strides)


def lasting_copy(x: torch.Tensor) -> torch.Tensor:
    """A compact copy of rows that a step keeps."""
    if not _state.loops or is_opaque(x) or is_traced():
        return x.clone()
    flat = _lasting(x.numel(), x.dtype)
    if is_channels_last(x):
        return flat.view(x.shape[0], *x.shape[2:], x.shape[1]).movedim(-1, 1).copy_(x)
    return flat.view(x.shape).copy_(x)


def _lasting(count: int, dtype: torch.dtype) -> torch.Tensor:
    size = count * dtype.itemsize
    if size < 4 * mmap.PAGESIZE:
        return torch.empty(count, dtype=dtype, device="cpu")
    _reclaim()
    if size not in _state.spare:
        _state.spare[size] = _state.stale.pop(size, [])
    spare = _state.spare[size]
    if not spare:
        for unused in _state.stale.values():
            unused.clear()
    memory = spare.pop() if spare else pages(size)
    lease = memoryview(memory)
    if _state.loops:
        watch = weakref.ref(lease, _state.ended.append)
        _state.leases[id(watch)] = watch, memory, spare
    return torch.frombuffer(lease, dtype=dtype)


def _reclaim() -> None:
    while _state.ended:
        _, memory, spare = _state.leases.pop(id(_state.ended.pop()))
        spare.append(memory)
