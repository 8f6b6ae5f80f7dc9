"""Keeps the C heap, from which torch's operators take their results, close to what is live in it.

glibc's aligned allocations leave slivers that keep freed strips from merging, so left alone its
resident size drifts to several times the live bytes.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import platform
import threading
from collections.abc import Iterator

import torch

from . import arena

CHECK_EVERY = 2 << 20
"""A step calls `check` whenever it has allocated this many bytes."""

_LEAST_GRACE, _GRACE = 4 << 20, 20 << 20
"""A loop may take half a step beyond its prediction, within these bounds.

Each trim costs the page faults that follow it.
"""

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


class _State(threading.local):
    def __init__(self) -> None:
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
def bounded(results: int, step: int | None) -> Iterator[None]:
    """Around a loop that is predicted to add this many bytes for its results and for a step.

    Free pages are given back before and after it, and whenever `check` finds it over that.
    An inner loop has no prediction, and stays under the outer one's bound.
    """
    if _GLIBC is None or step is None:
        yield
        return
    grace = min(_state.grace, max(step // 2, _LEAST_GRACE))
    _state.slack = min(step // 2, _GRACE) + grace // 2
    _state.ceiling = _trimmed() + results + step + grace
    try:
        yield
    finally:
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
        arena.release()
        # What stays is live, in other threads or the libraries' caches: do not trim for it again.
        _state.ceiling = max(_state.ceiling, _trimmed() + _state.slack)


def _resident() -> int:
    """Resident bytes, less those of mapped files."""
    with open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, shared, *_ = file.read(128).split()
    return (int(resident) - int(shared)) * mmap.PAGESIZE


def _trimmed() -> int:
    assert _GLIBC is not None
    _GLIBC.malloc_trim(0)
    return _resident()
