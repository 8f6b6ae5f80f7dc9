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

from .buffers import is_channels_last, mapped

Key = TypeVar("Key")

_GAP = 192
"""Bytes between strips, whose sizes are often powers of two: it spreads them over cache sets."""


class _State(threading.local):
    def __init__(self) -> None:
        self.loops = 0
        self.block: torch.Tensor | None = None
        self.spare: dict[int, list[mmap.mmap]] = {}


_state = _State()


@contextlib.contextmanager
def looping() -> Iterator[None]:
    """Around a loop. The outermost one gives all of this memory back."""
    _state.loops += 1
    try:
        yield
    finally:
        _state.loops -= 1
        if not _state.loops:
            _state.block, _state.spare = None, {}


def begin_stage(size: int) -> None:
    """Before equal steps that place `size` bytes. Their strips differ from the earlier ones."""
    _state.spare = {}
    if size and (_state.block is None or not size <= _state.block.nbytes <= 1.25 * size):
        _state.block = None
        _state.block = mapped(size, torch.float32)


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


def placed(offset: int, sizes: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """The float32 strip at this offset of the block."""
    assert _state.block is not None
    return _state.block.as_strided(sizes, strides, offset // 4)


def lasting(sizes: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """A dense float32 strip that may outlive its step."""
    return _lasting(math.prod(sizes), torch.float32).as_strided(sizes, strides)


def lasting_copy(x: torch.Tensor) -> torch.Tensor:
    """A compact copy of rows that a step keeps."""
    if not _state.loops or type(x) is not torch.Tensor or torch.jit.is_tracing():
        return x.clone()
    flat = _lasting(x.numel(), x.dtype)
    if is_channels_last(x):
        return flat.view(x.shape[0], *x.shape[2:], x.shape[1]).movedim(-1, 1).copy_(x)
    return flat.view(x.shape).copy_(x)


def _lasting(count: int, dtype: torch.dtype) -> torch.Tensor:
    size = count * dtype.itemsize
    if size < 4 * mmap.PAGESIZE:
        return torch.empty(count, dtype=dtype, device="cpu")
    spare = _state.spare.setdefault(size, [])
    pages = spare.pop() if spare else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    lease = memoryview(pages)
    weakref.finalize(lease, spare.append, pages)
    return torch.frombuffer(lease, dtype=dtype)
