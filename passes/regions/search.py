"""The search for the tensors to keep whole. The others are computed again where they are read."""

from __future__ import annotations

import abc
import functools
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from anfopt.ir import AnfNode, CNode

from .partition import Partition, Task
from .sweep import Sweep, Tile

MAX_CANDIDATES = 96
"""The search tries at most this many tensors, the largest or most promising ones."""

MAX_EFFORT = 300_000
"""A search stops once the plans that it has tried hold this many nodes in all."""

MAX_ESTIMATED = 40_000
"""It also stops once their distinct sweeps hold this many: recomputing makes ever longer ones."""

LONG_SWEEP = 48
"""The rows that a sweep of fewer nodes holds are seldom what keeps a plan from fitting."""

LEAST_GAIN, SAME_EXCESS = 0.002, 0.001
"""Smaller differences are below what the estimates can tell, and would only prolong a search."""


class Limits(NamedTuple):
    """Working memory in bytes, and the elements of any one intermediate.

    If `thrifty`, memory below the limit is still worth a little time. A sweep is cut, if it can
    be, where its results would otherwise leave more than `gaps` bytes of the heap unused.
    """

    memory: float
    elements: float
    thrifty: bool = True
    gaps: float = math.inf


class Plan(NamedTuple):
    kept: frozenset[CNode]
    tasks: list[Task]
    tiles: dict[Sweep, Tile]
    parked: frozenset[AnfNode]
    seconds: float
    peak: float
    excess: float
    """By how many bytes the tasks exceed the limits, added up."""


class Searcher(abc.ABC):
    """Searches among the plans that a subclass estimates."""

    partition: Partition
    byte_price: float
    """The seconds that it is worth to save a byte at the peak."""

    @abc.abstractmethod
    def plan(self, kept: frozenset[CNode], host: Set[AnfNode], limits: Limits) -> Plan: ...

    def search(
        self,
        start: frozenset[CNode],
        candidates: Sequence[CNode],
        host: Set[AnfNode],
        limits: Limits,
        others: Sequence[CNode] = (),
    ) -> Plan:
        """The best plan found that keeps what `start` does, but for any of the `candidates`.
        The `others`, too many to try one by one, may be dropped along with all of their kind."""
        search = _Search(self, candidates, host, limits)
        fitting = search.within_limits(search.plan(start), {*candidates, *others})
        return [fitting, *search.improvements(fitting)][-1]

    def is_better(self, plan: Plan, best: Plan) -> bool:
        """Closer to the limits or, failing a difference there, cheaper in time and memory."""
        if abs(plan.excess - best.excess) > SAME_EXCESS * best.excess:
            return plan.excess < best.excess
        mine, theirs = (p.seconds + self.byte_price * p.peak for p in (plan, best))
        return mine < (1 - LEAST_GAIN) * theirs

    def candidates(self, barriers: Set[CNode], free: Sequence[CNode]) -> list[CNode]:
        """Those of `free` that may be worth keeping, in execution order."""
        promise = {node: self._promise(node, barriers) * node.abstract.nbytes for node in free}
        ranked = sorted(free, key=lambda node: -promise[node])
        chosen = [node for node in ranked[:MAX_CANDIDATES] if promise[node]]
        return sorted(chosen, key=self.partition.position.__getitem__)

    def _promise(self, node: CNode, barriers: Set[CNode]) -> int:
        """How likely it is that keeping the node pays, as a weight for its size."""
        users = self.partition.users[node]
        streamed = [user.abstract.nbytes for user in users if user in self.partition.home]
        if not streamed:
            return 0  # it is made whole anyway
        if node in barriers:
            return 4  # unless it is kept, the next sweep computes all that led to it again
        if len(users) > 1:
            return 2  # a fork: it is computed again, or its rows wait for the longer branch
        # In a chain, only a tensor that is smaller than a neighbour is a cheap place to stop.
        neighbours = (*streamed, *(arg.abstract.nbytes for arg in node.args))
        return int(node.abstract.nbytes < max(neighbours))


class _Search:
    """The plans that one search has tried, and what it may still spend."""

    def __init__(
        self, searcher: Searcher, candidates: Sequence[CNode], host: Set[AnfNode], limits: Limits
    ) -> None:
        self.searcher, self.candidates, self.host, self.limits = searcher, candidates, host, limits
        self.is_better = searcher.is_better
        self._tried: dict[frozenset[CNode], Plan] = {}
        self._roomy: dict[frozenset[CNode], float] = {}
        self._sweeps: set[Sweep] = set()
        self._estimated = 0
        self._allowed = 1.0

    def plan(self, kept: frozenset[CNode]) -> Plan:
        if kept not in self._tried:
            plan = self.searcher.plan(kept, self.host, self.limits)
            if self._tried:  # the first is no choice
                self._estimated += sum(len(s.nodes) for s in plan.tiles if s not in self._sweeps)
            self._sweeps.update(plan.tiles)
            self._tried[kept] = plan
        return self._tried[kept]

    def _work(self, plan: Plan) -> float:
        """Its seconds with room to spare. A plan over the limits has the thinnest and slowest
        tiles, which say little of the plans that it leads to."""
        if plan.kept not in self._roomy:
            free = Limits(math.inf, self.limits.elements)
            self._roomy[plan.kept] = self.searcher.plan(plan.kept, self.host, free).seconds
        return self._roomy[plan.kept]

    @property
    def _spent(self) -> float:
        """The share of its effort that the search has used."""
        effort = len(self._tried) * len(self.searcher.partition.order)
        return max(effort / MAX_EFFORT, self._estimated / MAX_ESTIMATED)

    @property
    def is_spent(self) -> bool:
        return self._spent >= self._allowed

    def within_limits(self, start: Plan, free: Set[CNode]) -> Plan:
        """The best of several ways to change a plan until it fits, or else the nearest."""
        if not start.excess:
            return start
        seeds = [start, *self._with_shorter_sweeps(start), *self._without_the_largest(start, free)]
        best = functools.reduce(lambda a, b: b if self.is_better(b, a) else a, seeds)
        for seed in sorted(seeds, key=self._work):
            to_beat = math.inf if best.excess else best.seconds
            self._allowed = (1 + self._spent) / 2  # half of what is left, so that each has a turn
            plan = self._shed(seed, free, to_beat)
            ahead = self.improvements(plan)
            while plan.excess and self._work(plan) < to_beat and (better := next(ahead, None)):
                plan = better
            best = plan if self.is_better(plan, best) else best
        self._allowed = 1
        return best

    def _with_shorter_sweeps(self, plan: Plan) -> Iterator[Plan]:
        """Plans that cut each long sweep in two, again and again, until one fits.

        A sweep holds rows of all its layers, and one cut alone may gain nothing.
        """
        while plan.excess and not self.is_spent:
            long = (sweep for sweep in plan.tiles if len(sweep.nodes) > LONG_SWEEP)
            cuts = {cut for sweep in long if (cut := _waist(sweep, {*self.candidates} - plan.kept))}
            if not cuts:
                return
            yield (plan := self.plan(plan.kept | cuts))

    def _without_the_largest(self, plan: Plan, free: Set[CNode]) -> Iterator[Plan]:
        """Plans that drop all `free` tensors of one kind after another, until one fits.

        Dropping one of a kind may gain nothing, since the one before it is then held for longer.
        """
        kinds = {node: self._kind(node) for node in free & plan.kept}
        for kind in sorted(set(kinds.values()), reverse=True):
            kept = plan.kept.difference(node for node in kinds if kinds[node] == kind)
            if not plan.excess or not self._can_afford(kept):
                return
            yield (plan := self.plan(kept))

    def _kind(self, node: CNode) -> tuple[int, bool]:
        """Its size, and whether it lies within a branch. Those go before the forks of their size,
        from which they are soon computed again."""
        partition = self.searcher.partition
        return node.abstract.nbytes, sum(u in partition.home for u in partition.users[node]) < 2

    def _can_afford(self, kept: frozenset[CNode]) -> bool:
        """Whether estimating the plan leaves half of the effort for the rest of the search."""
        sweeps = (t for t in self.searcher.partition.tasks(kept) if isinstance(t, Sweep))
        more = sum(len(sweep.nodes) for sweep in sweeps if sweep not in self._sweeps)
        return self._estimated + more < MAX_ESTIMATED / 2

    def _shed(self, plan: Plan, free: Set[CNode], seconds: float) -> Plan:
        """Drop the tensor that costs the least time for the excess that it removes, again and
        again, until the plan fits or takes these `seconds`.

        A price seldom falls when another tensor is dropped, so only the lowest is worked out anew.
        """
        burdens = sorted(free & plan.kept, key=self._burden, reverse=True)[:MAX_CANDIDATES]
        prices = [(0.0, index) for index in range(len(burdens))]
        while prices and plan.excess and self._work(plan) < seconds and not self.is_spent:
            _, index = heapq.heappop(prices)
            without = self.plan(plan.kept - {burdens[index]})
            if (removed := plan.excess - without.excess) > SAME_EXCESS * plan.excess:
                price = max(0, self._work(without) - self._work(plan)) / removed
                if prices and price > prices[0][0]:
                    heapq.heappush(prices, (price, index))
                else:
                    plan = without
        return plan

    def _burden(self, node: CNode) -> tuple[int, int]:
        """Its bytes times how long they are held, and its place to settle a tie."""
        position, users = self.searcher.partition.position, self.searcher.partition.users[node]
        end = max((position[user] for user in users), default=position[node])
        return node.abstract.nbytes * (end - position[node]), position[node]

    def improvements(self, best: Plan) -> Iterator[Plan]:
        """Keep, drop or move one candidate at a time while that helps."""
        improved, passed = True, {best.kept}  # within the tolerances, better may go in a circle
        while improved:
            improved = False
            for index in range(len(self.candidates)):
                for kept in _moves(best.kept, self.candidates, index, best.excess > 0):
                    if self.is_spent:
                        return
                    if kept not in passed and self.is_better(plan := self.plan(kept), best):
                        best, improved = plan, True
                        passed.add(kept)
                        yield best
                        break


def _waist(sweep: Sweep, candidates: Set[CNode]) -> CNode | None:
    """The candidate in the middle half of a sweep after which the fewest bytes are alive."""
    count = len(sweep.nodes)
    last = {arg: place for place, node in enumerate(sweep.nodes) for arg in node.args}
    changes = [0] * (count + 1)
    for place, node in enumerate(sweep.nodes):
        changes[place] += node.abstract.nbytes
        changes[last.get(node, count)] -= node.abstract.nbytes
    alive = list(itertools.accumulate(changes))
    places = (at for at in range(count // 4, count - count // 4) if sweep.nodes[at] in candidates)
    best = min(places, key=lambda at: (alive[at], abs(2 * at - count)), default=None)
    return None if best is None else sweep.nodes[best]


def _moves(
    kept: frozenset[CNode], candidates: Sequence[CNode], index: int, stuck: bool
) -> Iterator[frozenset[CNode]]:
    """Toggle one tensor; move it to a neighbour; or, if `stuck` over a limit, drop both."""
    node = candidates[index]
    yield kept ^ {node}
    if node in kept:
        for other in candidates[max(0, index - 2) : index + 3]:
            if other is not node and (stuck or other not in kept):
                yield kept ^ {node, other}
