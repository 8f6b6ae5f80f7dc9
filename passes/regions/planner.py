"""Chooses which tensors to keep whole, where, and a tile for each sweep."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence, Set
from typing import NamedTuple

from anfopt.ir import AbstractTensor, AnfNode, CNode, FuncGraph
from anfopt.ops import Op, Pointwise
from anfopt.target import Target

from .estimate import Estimator, Option, SweepEstimate
from .partition import Partition, Task, inputs_of, results_of
from .sweep import Sweep, Tile

MEMORY_PRICE = 0.3
"""Saving all of the unsplit model's memory is worth this fraction of its time."""

MAX_CANDIDATES = 96
"""The search tries at most this many tensors, the largest or most promising ones."""

MAX_EFFORT = 300_000
"""A search stops once the plans that it has tried hold this many nodes in all."""

MAX_ESTIMATED = 40_000
"""It also stops once their distinct sweeps hold this many: recomputing makes ever longer ones."""


class Pin(NamedTuple):
    """What a strategy has settled about a sweep: a tile, or only the axis to stream along."""

    label: str
    tile: Tile | None = None
    keep: bool = True
    must_split: bool = False


class Limits(NamedTuple):
    """Working memory in bytes, and the elements of any one intermediate.

    If `thrifty`, memory below the limit is still worth a little time.
    """

    memory: float
    elements: float
    thrifty: bool = True


class Plan(NamedTuple):
    kept: frozenset[CNode]
    tasks: list[Task]
    tiles: dict[Sweep, Tile]
    parked: frozenset[AnfNode]
    seconds: float
    peak: float
    excess: float
    """By how many bytes the tasks exceed the limits, added up."""


class Planner:
    """A local search over the set of kept tensors, on estimates.

    `pins` says what is settled for a sweep. Streamed results in `given` take no working memory.
    The outputs in `copied` take twice their size, unless they are streamed.
    """

    def __init__(
        self,
        partition: Partition,
        target: Target,
        pins: Callable[[Sweep], Pin],
        given: Set[AnfNode],
        copied: Set[AnfNode],
    ) -> None:
        self.partition, self.pins, self.given, self.copied = partition, pins, given, copied
        self.estimator = Estimator(target)
        self._estimates: dict[Sweep, SweepEstimate] = {}
        self._options: dict[tuple[Sweep, bool], list[Option]] = {}
        self._tasks: dict[frozenset[CNode], list[Task]] = {}
        self.byte_price = 0.0
        free = Limits(math.inf, math.inf)
        unsplit = self._costed(frozenset(), list(partition.order), frozenset(), free)
        self.byte_price = MEMORY_PRICE * unsplit.seconds / max(8 * target.cost.cache, unsplit.peak)

    def plan(self, kept: frozenset[CNode], host: Set[AnfNode], limits: Limits) -> Plan:
        """The best tiles, if these tensors are kept and streamed results in `host` are parked."""
        if kept not in self._tasks:
            self._tasks[kept] = self.partition.tasks(kept)
        return self._costed(kept, self._tasks[kept], host, limits)

    def search(
        self,
        start: frozenset[CNode],
        candidates: Sequence[CNode],
        host: Set[AnfNode],
        limits: Limits,
    ) -> Plan:
        """Keep, drop or move one of the `candidates` at a time while that helps."""
        best = self.plan(start, host, limits)
        tried = {start}
        most = MAX_EFFORT / len(self.partition.order)
        sweeps, estimated = set(best.tiles), 0
        improved = True
        while improved:
            improved = False
            for index in range(len(candidates)):
                for kept in _moves(best.kept, candidates, index, best.excess > 0):
                    if kept not in tried and len(tried) < most and estimated < MAX_ESTIMATED:
                        tried.add(kept)
                        plan = self.plan(kept, host, limits)
                        estimated += sum(len(s.nodes) for s in plan.tiles if s not in sweeps)
                        sweeps.update(plan.tiles)
                        if self.is_better(plan, best):
                            best, improved = plan, True
                            break
        return best

    def leanest(self, sweep: Sweep) -> Tile:
        """The strips, uncut along other axes, that take the least memory."""
        return min(self._options_for(sweep, False), key=lambda option: option.memory).tile

    def hastened(self, plan: Plan, host: Set[AnfNode], limits: Limits) -> Plan:
        """With the fastest tiles that do not raise the plan's peak."""
        faster = self.plan(plan.kept, host, Limits(plan.peak + 1, limits.elements, thrifty=False))
        return plan if plan.excess or faster.excess else faster

    def is_better(self, plan: Plan, best: Plan) -> bool:
        if abs(plan.excess - best.excess) > 1e-3 * best.excess:
            return plan.excess < best.excess
        mine, theirs = (p.seconds + self.byte_price * p.peak for p in (plan, best))
        return mine < 0.998 * theirs

    def candidates(self, barriers: Set[CNode], free: Sequence[CNode]) -> list[CNode]:
        """Those of `free` that may be worth keeping: at barriers, at forks, and where the size
        changes."""
        users = self.partition.users

        def promise(node: CNode) -> float:
            sizes = [user.abstract.nbytes for user in users[node] if user in self.partition.home]
            if not sizes:
                return 0
            made_from = max(arg.abstract.nbytes for arg in node.args)
            if node in barriers:
                return 4
            if len(users[node]) > 1:
                return 2
            return 1 if not made_from <= node.abstract.nbytes >= max(sizes) else 0

        ranked = sorted(free, key=lambda node: -promise(node) * node.abstract.nbytes)
        chosen = [node for node in ranked[:MAX_CANDIDATES] if promise(node)]
        return sorted(chosen, key=self.partition.position.__getitem__)

    def _costed(
        self, kept: frozenset[CNode], tasks: list[Task], host: Set[AnfNode], limits: Limits
    ) -> Plan:
        last = {arg: task for task in tasks for arg in inputs_of(task)}
        held: dict[AnfNode, int] = {}
        tiles: dict[Sweep, Tile] = {}
        parked: set[AnfNode] = set()
        live = seconds = peak = excess = 0.0
        for task in tasks:
            inputs, results = dict.fromkeys(inputs_of(task)), results_of(task)
            spent = [arg for arg in inputs if last[arg] is task and arg in held]
            moved = fetched = sum(arg.abstract.nbytes for arg in inputs if arg in parked)
            outside: list[CNode] = []
            if isinstance(task, Sweep):
                outside = [node for node in results if node in host or node in self.given]
                option, needed = self._choose(task, spent, outside, fetched, live, limits)
                tiles[task], outside = option.tile, outside if option.tile else []
                seconds += option.seconds
                excess += max(0, option.elements - limits.elements)
                parked.update(node for node in outside if node in host)
                moved += sum(node.abstract.nbytes for node in outside if node in host)
            else:
                _, size, scratch, _ = self.estimator.facts(task)
                size, scratch = map(self.estimator.target.stored, (size, scratch))
                reuses = not size or isinstance(task.callee, Pointwise)
                freed = sum(held[arg] for arg in spent) if reuses else 0
                moved = fetched = fetched * isinstance(task.callee, Op | FuncGraph)
                needed = fetched + scratch + max(0, size - freed)
                seconds += self.estimator.whole_seconds(task)
            seconds += moved / (self.estimator.cost.host_bandwidth or math.inf)
            peak = max(peak, live + needed)
            excess += max(0, live + needed - limits.memory)
            live -= sum(held.pop(arg) for arg in spent)
            for node in results:
                if (
                    isinstance(node.abstract, AbstractTensor)
                    and node not in self.partition.returned
                ):
                    excess += max(0, node.abstract.numel - limits.elements)
                if node not in outside:
                    held[node] = self._stored(node)
                    live += held[node]
        return Plan(kept, tasks, tiles, frozenset(parked), seconds, peak, excess)

    def _stored(self, node: CNode) -> int:
        return self.estimator.target.stored(node.abstract.nbytes, node in self.partition.returned)

    def _choose(
        self,
        sweep: Sweep,
        spent: list[AnfNode],
        outside: list[CNode],
        fetched: int,
        live: float,
        limits: Limits,
    ) -> tuple[Option, float]:
        """The best option that fits, or else the smallest; and the memory that it adds."""
        results = results_of(sweep)
        inside = [node for node in results if node not in outside]
        made, made_inside = (sum(map(self._stored, nodes)) for nodes in (results, inside))
        copies = sum(node.abstract.nbytes for node in results if node in self.copied)
        saved: dict[frozenset[AnfNode], int] = {}

        def added(option: Option) -> float:
            if not option.tile:
                return max(option.memory, copies) + made + fetched
            if option.consumed not in saved:
                slots = [n.abstract for n in inside if n not in self.partition.returned]
                saved[option.consumed] = 0
                for source in spent:
                    if source in option.consumed and source.abstract in slots:
                        slots.remove(source.abstract)
                        saved[option.consumed] += source.abstract.nbytes
            return option.memory + made_inside - saved[option.consumed]

        room, price = limits.memory - live, self.byte_price * limits.thrifty
        for banded in (False, True):
            options = self._options_for(sweep, banded)
            fitting = [o for o in options if o.elements <= limits.elements and added(o) <= room]
            if fitting:
                best = min(fitting, key=lambda option: option.seconds + price * option.memory)
                # Bands recompute their halos, so they gain only where a row is very large.
                if banded or best.memory < 8 * self.estimator.cost.cache:
                    return best, added(best)
        best = min(options, key=lambda o: added(o) + max(0, o.elements - limits.elements) * 8)
        return best, added(best)

    def _options_for(self, sweep: Sweep, banded: bool) -> list[Option]:
        """The fastest first, leaving out those that save nothing over a faster one."""
        if (sweep, banded) not in self._options:
            if sweep not in self._estimates:
                self._estimates[sweep] = SweepEstimate(sweep, self.estimator)
            estimate, pin = self._estimates[sweep], self.pins(sweep)
            tiles = [pin.tile] if pin.tile is not None else estimate.tiles(pin.label, banded)
            if not tiles or not (pin.must_split or pin.tile is not None):
                tiles.append({})
            options = [estimate.option(tile, pin.keep) for tile in tiles]
            options.sort(key=lambda option: option.seconds)
            front: list[Option] = []
            for option in options:
                rivals = (o for o in front if o.tile and option.consumed <= o.consumed)
                if not any(
                    o.memory <= option.memory and o.elements <= option.elements for o in rivals
                ):
                    front.append(option)
            self._options[sweep, banded] = front
        return self._options[sweep, banded]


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
