"""Memory straight from the system, on huge pages where it has them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Callable

HUGE_PAGE = 2 << 20

IS_LINUX = hasattr(mmap, "MADV_HUGEPAGE")

# Python has no names for these of Linux.
_POPULATE_WRITE = 23
_MOVE_AND_LEAVE_EMPTY = 7  # MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP

if IS_LINUX:
    _mremap = ctypes.CDLL(None).mremap
    _mremap.argtypes = (ctypes.c_size_t,) * 3 + (ctypes.c_int, ctypes.c_size_t)
    _mremap.restype = ctypes.c_size_t


class Mapping:
    """So many bytes, which go back to the system with it. On Linux they start at a huge page, and
    the `tail` that fills none is faulted in with one call."""

    def __init__(self, size: int) -> None:
        self.size, slack = size, HUGE_PAGE * (IS_LINUX and size >= HUGE_PAGE)
        if not IS_LINUX:
            self._memory, self._start = mmap.mmap(-1, size), 0
            return
        self._memory = mmap.mmap(-1, size + slack, mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._start = -address % HUGE_PAGE if slack else 0
        self._address = address + self._start
        with contextlib.suppress(OSError):  # a kernel that is built without huge pages
            self._memory.madvise(mmap.MADV_HUGEPAGE, self._start, size - self.tail)
        self.resize(size)

    def __len__(self) -> int:
        return self.size

    @property
    def tail(self) -> int:
        return self.size % HUGE_PAGE

    def view(self, size: int) -> memoryview:
        return memoryview(self._memory)[self._start : self._start + size]

    def resize(self, size: int) -> None:
        """On Linux. It keeps the pages that it has, and may grow only if it is all tail."""
        self._memory.resize(self._start + size)
        self.size = size
        with contextlib.suppress(OSError):  # an old kernel
            if self.tail:
                self._memory.madvise(_POPULATE_WRITE, self._start + size - self.tail)

    def take(self, donor: Mapping, offset: int, size: int) -> bool:
        """Moves so many bytes of the donor's last huge pages to `offset`, without copying them. If
        Linux refuses, this mapping is of no more use.

        They go one by one, since those that came from different mappings cannot go together.
        """
        start, end = self._address + offset, donor._address + donor.size - donor.tail
        return all(
            _mremap(end - size + at, HUGE_PAGE, HUGE_PAGE, _MOVE_AND_LEAVE_EMPTY, start + at)
            == start + at
            for at in range(0, size, HUGE_PAGE)
        )

    def offer(self) -> None:
        """Lets Linux take the pages whenever memory is short, until they are written again."""
        self._memory.madvise(mmap.MADV_FREE)

    def giving(self, at_once: bool) -> Callable[[object], object]:
        """A function of one argument that does the same, or gives them back `at_once`. It works a
        single time, and runs no Python."""
        advice = mmap.MADV_DONTNEED if at_once else mmap.MADV_FREE
        return functools.partial(next, map(self._memory.madvise, [advice]))
