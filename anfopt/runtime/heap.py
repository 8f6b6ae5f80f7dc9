"""Keeps the C heap, from which torch takes every strip on the CPU, close to what is live in it.

glibc's aligned allocations leave slivers that keep freed strips from merging, so left alone its
resident size drifts to several times the live bytes.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import platform
import threading
import weakref
from collections.abc import Iterator, Sequence

import torch

from .buffers import is_channels_last

CHECK_EVERY = 2 << 20
"""A step calls `check` whenever it has allocated this many bytes."""

_LEAST_GRACE, _GRACE = 4 << 20, 20 << 20
"""A loop may take half a step beyond its prediction, within these bounds.

Each trim costs the page faults that follow it.
"""

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


class _State(threading.local):
    def __init__(self) -> None:
        self.spare: dict[int, list[mmap.mmap]] = {}
        self.ceiling: int | None = None
        self.slack = 0
        self.grace = _GRACE


_state = _State()


def warm() -> None:
    """Make glibc recycle strip-sized buffers instead of mapping and faulting each afresh.

    It does so for blocks up to the largest that it has seen freed, to a limit of 32 MiB.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


@contextlib.contextmanager
def bounded(results: int, step: int) -> Iterator[None]:
    """Around a loop that is predicted to add this many bytes for its results and for a step.

    Free pages are given back before and after it, and whenever `check` finds it over that.
    """
    if _GLIBC is not None:
        grace = min(_state.grace, max(step // 2, _LEAST_GRACE))
        _state.slack = step // 2 + grace // 2
        _state.ceiling = _trimmed() + results + step + grace
    try:
        yield
    finally:
        _state.spare.clear()
        if _state.ceiling is not None:
            _state.ceiling = None
            _trimmed()


@contextlib.contextmanager
def shared(ranks: int) -> Iterator[None]:
    """Around a rank's work: the ranks together get the grace that one process would."""
    _state.grace = _GRACE // ranks
    try:
        yield
    finally:
        _state.grace = _GRACE


def check() -> None:
    if _state.ceiling is not None and _resident() > _state.ceiling:
        # What stays is live, in other threads or the libraries' caches: do not trim for it again.
        _state.ceiling = max(_state.ceiling, _trimmed() + _state.slack)


def copy_off_heap(x: torch.Tensor) -> torch.Tensor:
    """A compact copy of rows that a step keeps, in a mapping that is reused once the copy dies.

    On the heap, each such long-lived block would split a hole that a strip has left.
    """
    if _state.ceiling is None or x.nbytes < mmap.PAGESIZE:
        return x.clone()
    flat = _leased(x.nbytes, x.dtype)
    if is_channels_last(x):
        return flat.view(x.shape[0], *x.shape[2:], x.shape[1]).movedim(-1, 1).copy_(x)
    return flat.view(x.shape).copy_(x)


def empty_off_heap(sizes: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """As `copy_off_heap`, for float32 rows that the caller copies itself."""
    size = 4 * math.prod(sizes)
    if _state.ceiling is None or size < mmap.PAGESIZE:
        return torch.empty_strided(sizes, strides, dtype=torch.float32, device="cpu")
    return _leased(size, torch.float32).as_strided(sizes, strides)


def _leased(size: int, dtype: torch.dtype) -> torch.Tensor:
    spare = _state.spare.setdefault(size, [])
    pages = spare.pop() if spare else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    lease = memoryview(pages)
    weakref.finalize(lease, spare.append, pages)
    return torch.frombuffer(lease, dtype=dtype)


def _resident() -> int:
    """Resident bytes, less those of mapped files."""
    with open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, shared, *_ = file.read(128).split()
    return (int(resident) - int(shared)) * mmap.PAGESIZE


def _trimmed() -> int:
    assert _GLIBC is not None
    _GLIBC.malloc_trim(0)
    return _resident()
