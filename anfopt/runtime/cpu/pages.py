"""Large tensors, on pages of their own. Freeing one gives its memory back at once, unless a pool
hands the pages on: the system takes about as long to clear fresh ones as a kernel to fill them."""

from __future__ import annotations

import bisect
import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...ops.tracers import is_traced
from .mappings import HUGE_PAGE, IS_LINUX, Mapping

_HUGE = 2 * HUGE_PAGE
_POOLED = 256 << 10
"""The least size of a whole tensor that a pool serves. Without one, it is `_HUGE`."""


class _Lease(NamedTuple):
    """It ends with what `watch` refers to. Once it has outlived `calls`, a second watch `gives` its
    pages to the system then: when it needs them if the lease `returns`, and else at once."""

    watch: weakref.ref[memoryview]
    memory: Mapping
    stage: int
    calls: int = 0
    gives: object = None
    returns: bool = True

    def outliving(self, returns: bool) -> _Lease:
        viewed = self.watch()
        gives = viewed and weakref.ref(viewed, self.memory.giving(at_once=not returns))
        return self._replace(calls=self.calls + 1, gives=gives, returns=returns)


class Pool:
    """Leases mappings, and keeps those that come back. It takes a fresh page only when it gives
    back a spare one, if it has any from before this stage, so it holds little more than was once
    leased at the same time."""

    def __init__(self) -> None:
        self._stage = 0
        self._most = 0
        """The bytes that were leased at once."""
        # Spare mappings: those of this stage by their size, and the others in the order of that.
        self._spare: dict[int, list[Mapping]] = {}
        self._stale: list[Mapping] = []
        # The end of a lease is only noted in `_ended`: a callback in Python would swallow a Ctrl-C
        # that arrived in it.
        self._leases: dict[int, _Lease] = {}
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
        room = _rounded(size)
        spare = self._spare.get(room)
        memory = spare.pop() if spare else self._replacing_stale(room)
        lease = memory.view(size)
        watch = weakref.ref(lease, self._ended.append)
        self._leases[id(watch)] = _Lease(watch, memory, self._stage)
        if not spare:
            self._most = max(self._most, self._leased_bytes())
        return torch.frombuffer(lease, dtype=dtype)

    def spare_bytes(self) -> int:
        self._reclaim()
        return sum(sum(map(len, each)) for each in (self._stale, *self._spare.values()))

    def nbytes(self) -> int:
        return self.spare_bytes() + self._leased_bytes()

    def make_room(self, size: int) -> None:
        """For so many bytes elsewhere, within the most that the pool has had to hold."""
        self.begin_stage()
        self.give_back(self.nbytes() + size - self._most)

    def release(self) -> None:
        """Gives back all that is spare."""
        self._reclaim()
        self._spare, self._stale = {}, []

    def close(self) -> None:
        """What is still leased is then given back when its tensor dies."""
        self._spare, self._stale, self._leases, self._ended = {}, [], {}, []

    def rest(self, needed: int) -> None:
        """As `close`, but the spare pages stay, less so many bytes that are `needed` elsewhere.
        Linux takes them back whenever memory is short; other systems get them all now.

        The same goes for the pages of one call's results, once they die: of the call before this
        one if they are still alive, as when each result replaces the last, or else of this one.
        """
        if not IS_LINUX:
            return self.close()
        self.make_room(needed)
        try:
            for memory in self._stale:
                memory.offer()
        except OSError:
            return self.close()
        recent = {key: lease for key, lease in self._leases.items() if lease.calls < 2}
        oldest = max((lease.calls for lease in recent.values()), default=0)
        self._leases = {
            key: lease.outliving(lease.calls == oldest) for key, lease in recent.items()
        }

    def _leased_bytes(self) -> int:
        return sum(lease.memory.size for lease in self._leases.values() if not lease.calls)

    def _reclaim(self) -> None:
        while self._ended:
            lease = self._leases.pop(id(self._ended.pop()), None)
            if lease and lease.stage == self._stage:
                self._spare.setdefault(lease.memory.size, []).append(lease.memory)
            elif lease and lease.returns:
                bisect.insort(self._stale, lease.memory, key=len)

    def _replacing_stale(self, size: int) -> Mapping:
        stale, place = self._stale, bisect.bisect_left(self._stale, size, key=len)
        if place < len(stale) and len(stale[place]) == size:
            return stale.pop(place)
        if not IS_LINUX:
            stale.clear()
            return Mapping(size)
        most = max(self.nbytes(), self._most)
        memory = self._of_huge_pages(size) if size >= HUGE_PAGE else self._resized(size, place)
        self.give_back(self.nbytes() + size - most)
        return memory or Mapping(size)

    def _of_huge_pages(self, size: int) -> Mapping | None:
        """As many as the stale mappings have are moved into a new one."""
        memory, filled = Mapping(size), 0
        while self._stale and (count := min(len(self._stale[-1]), size - filled) // HUGE_PAGE):
            donor, moved = self._stale.pop(), count * HUGE_PAGE
            if not memory.take(donor, filled, moved):
                return None
            filled += moved
            self._keep(donor, donor.size - donor.tail - moved)
        return memory

    def _resized(self, size: int, place: int) -> Mapping | None:
        """A small mapping of nearly this size, at `place` or before it. Others are left for the
        sizes that they have, which mostly come again."""
        for memory in self._stale[max(place - 1, 0) : place + 1]:
            if memory.size < HUGE_PAGE and 4 * abs(memory.size - size) <= size:
                self._stale.remove(memory)
                memory.resize(size)
                return memory
        return None

    def give_back(self, size: int) -> None:
        """So many spare bytes from before this stage: of the largest mappings, since huge pages
        are the quickest to replace."""
        self._reclaim()
        while self._stale and size > 0:
            memory = self._stale.pop()
            rest = max(memory.size - size, 0) // HUGE_PAGE * HUGE_PAGE * IS_LINUX
            size -= memory.size - rest
            self._keep(memory, rest)

    def _keep(self, memory: Mapping, size: int) -> None:
        if size:
            memory.resize(size)
            bisect.insort(self._stale, memory, key=len)


def _rounded(size: int) -> int:
    """To whole huge pages, if that adds little."""
    rest = -size % HUGE_PAGE
    return size + rest if 4 * rest <= size else size


def mapped(size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(Mapping(size).view(size), dtype=dtype)


def empty(shape: Sequence[int], dtype: torch.dtype, pool: Pool | None = None) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < (_POOLED if pool else _HUGE) or is_traced():
        return torch.empty(shape, dtype=dtype, device="cpu")
    return (pool.lease(size, dtype) if pool else mapped(size, dtype)).view(shape)
