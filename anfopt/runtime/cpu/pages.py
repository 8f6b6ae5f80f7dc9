"""Large tensors, on pages of their own. Freeing one gives its memory back at once, unless a pool
hands the pages on: the system takes about as long to clear fresh ones as a kernel to fill them."""

from __future__ import annotations

import bisect
import contextlib
import math
import mmap
import weakref
from collections.abc import Sequence

import torch

from ...ops.tracers import is_traced

_PAGE = 2 << 20
_HUGE = 2 * _PAGE
_POOLED = 256 << 10
"""The least size of a whole tensor that a pool serves. Without one, it is `_HUGE`."""

_IS_LINUX = hasattr(mmap, "MADV_HUGEPAGE")
_POPULATE_WRITE = 23
"""Linux's advice to fault pages in, for which Python has no name."""


def _mapping(size: int) -> mmap.mmap:
    """On huge pages, which fault in several times faster, or else faulted in with one call."""
    if not _IS_LINUX:
        return mmap.mmap(-1, size)
    if size < _PAGE:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    return _resized(mmap.mmap(-1, size + -size % _PAGE, mmap.MAP_PRIVATE), size)


def _resized(memory: mmap.mmap, size: int) -> mmap.mmap:
    """It keeps the pages that it has. Linux aligns a mapping whose size is in whole huge pages."""
    if size >= max(len(memory), _PAGE):
        memory.resize(size + -size % _PAGE)
    memory.resize(size)
    with contextlib.suppress(OSError):  # an old kernel, or one that is built without huge pages
        if size >= _PAGE:
            memory.madvise(mmap.MADV_HUGEPAGE)
        if size % _PAGE:
            memory.madvise(_POPULATE_WRITE, size - size % _PAGE)
    return memory


class Pool:
    """Leases mappings, and keeps those that come back. It takes a fresh page only when it gives
    back a spare one, if it has any from before this stage, so it holds little more than was once
    leased at the same time."""

    def __init__(self) -> None:
        self._stage = 0
        # Spare mappings: those of this stage by their size, and the others in the order of that.
        self._spare: dict[int, list[mmap.mmap]] = {}
        self._stale: list[mmap.mmap] = []
        # The end of a lease is only noted in `_ended`: a callback in Python would swallow a Ctrl-C
        # that arrived in it.
        self._leases: dict[int, tuple[object, mmap.mmap, int]] = {}
        self._ended: list[object] = []

    def begin_stage(self) -> None:
        """Before work that takes the same sizes again and again."""
        self._stage += 1
        for memories in self._spare.values():
            self._stale += memories
        self._stale.sort(key=len)
        self._spare = {}

    def lease(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        self._reclaim()
        spare = self._spare.get(size)
        memory = spare.pop() if spare else self._replacing_stale(size)
        lease = memoryview(memory)
        watch = weakref.ref(lease, self._ended.append)
        self._leases[id(watch)] = watch, memory, self._stage
        return torch.frombuffer(lease, dtype=dtype)

    def spare_bytes(self) -> int:
        self._reclaim()
        return sum(sum(map(len, each)) for each in (self._stale, *self._spare.values()))

    def nbytes(self) -> int:
        return self.spare_bytes() + sum(len(memory) for _, memory, _ in self._leases.values())

    def release(self) -> None:
        """Gives back all that is spare."""
        self._reclaim()
        self._spare, self._stale = {}, []

    def close(self) -> None:
        """What is still leased is then given back when its tensor dies."""
        self._spare, self._stale, self._leases, self._ended = {}, [], {}, []

    def rest(self, needed: int) -> None:
        """As `close`, but the spare pages stay, less so many bytes that are `needed` elsewhere.
        Linux takes them back whenever memory is short; other systems get them all now."""
        if not _IS_LINUX:
            return self.close()
        self.begin_stage()
        self.give_back(needed)
        self._leases, self._ended = {}, []
        try:
            for memory in self._stale:
                memory.madvise(mmap.MADV_FREE)
        except OSError:
            self.close()

    def _reclaim(self) -> None:
        while self._ended:
            _, memory, stage = self._leases.pop(id(self._ended.pop()))
            if stage == self._stage:
                self._spare.setdefault(len(memory), []).append(memory)
            else:
                bisect.insort(self._stale, memory, key=len)

    def _replacing_stale(self, size: int) -> mmap.mmap:
        """The smallest that is large enough, unless most of it would be lost; or else the next."""
        stale, place = self._stale, bisect.bisect_left(self._stale, size, key=len)
        found = len(stale[place]) if place < len(stale) else math.inf
        if found == size:
            return stale.pop(place)
        if not _IS_LINUX:
            stale.clear()
        elif found <= 2 * size:
            return _resized(stale.pop(place), size)
        elif place and 4 * len(stale[place - 1]) >= size:
            memory = stale.pop(place - 1)
            self.give_back(size - len(memory))
            return _resized(memory, size)
        self.give_back(size)
        return _mapping(size)

    def give_back(self, size: int) -> None:
        """So many spare bytes from before this stage: of the largest mappings, since huge pages
        are the quickest to replace."""
        self._reclaim()
        while self._stale and size > 0:
            memory = self._stale.pop()
            if (rest := len(memory) - size) >= _PAGE:
                memory.resize(rest - rest % _PAGE)
                return bisect.insort(self._stale, memory, key=len)
            size = -rest


def mapped(size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(memoryview(_mapping(size)), dtype=dtype)


def empty(shape: Sequence[int], dtype: torch.dtype, pool: Pool | None = None) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < (_POOLED if pool else _HUGE) or is_traced():
        return torch.empty(shape, dtype=dtype, device="cpu")
    return (pool.lease(size, dtype) if pool else mapped(size, dtype)).view(shape)
