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

CHECK_EVERY = 2 << 20
"""A step looks at its bound whenever it has allocated this many bytes."""

_LEAST_GRACE, _GRACE = 4 << 20, 20 << 20
"""A loop may take half a step beyond its prediction, within these bounds.

Each trim costs the page faults that follow it.
"""

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
if _GLIBC:
    import resource


class _Share(threading.local):
    grace = _GRACE


_share = _Share()


def warm() -> None:
    """Make glibc recycle strip-sized buffers instead of mapping and faulting each afresh.

    It does so for blocks up to the largest that it has seen freed, to a limit of 32 MiB.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


class Floor:
    """What the process holds beside a pool, with no free page in its heap. Trimming asks the system
    once for each gap, which takes milliseconds, so it is skipped while the heap has not grown."""

    def __init__(self, pooled: int) -> None:
        self._bytes = _trimmed() - pooled

    def grown(self, pooled: int) -> int:
        return max(_resident() - pooled - self._bytes, 0)

    def settled(self, pooled: int) -> int:
        """The resident bytes, with the heap's free pages given back."""
        resident = _resident()
        return resident if resident - pooled <= self._bytes + CHECK_EVERY else _trimmed()


def floor(pooled: int = 0) -> Floor | None:
    """None without glibc."""
    return None if _GLIBC is None else Floor(pooled)


class Bound:
    """For a loop that is predicted to add this many bytes for its results and for a step, to what
    is `resident`. That includes the `spare` pages of a pool, which the loop takes first."""

    def __init__(self, resident: int, spare: int, results: int, step: int) -> None:
        grace = min(_share.grace, max(step // 2, _LEAST_GRACE))
        self._slack = min(step // 2, _GRACE) + grace // 2
        self.ceiling = resident + max(results + step - spare, 0) + grace
        self._faults = -1

    def room(self) -> int:
        """Negative once it is passed."""
        return self.ceiling - _resident()

    def is_passed(self) -> bool:
        """The resident size takes long to ask for, and cannot grow without a page fault."""
        before, self._faults = self._faults, resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        return before != self._faults and self.room() < 0

    def trim(self) -> None:
        # What stays is live, in other threads or the libraries' caches: do not trim for it again.
        self.ceiling = max(self.ceiling, _trimmed() + self._slack)


@contextlib.contextmanager
def shared(ranks: int) -> Iterator[None]:
    """Around a rank's work: the ranks together get the grace that one process would."""
    _share.grace = _GRACE // ranks
    try:
        yield
    finally:
        _share.grace = _GRACE


def _resident() -> int:
    """Resident bytes, less those of mapped files."""
    with open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, shared, *_ = file.read(128).split()
    return (int(resident) - int(shared)) * mmap.PAGESIZE


def _trimmed() -> int:
    assert _GLIBC is not None
    _GLIBC.malloc_trim(0)
    return _resident()
