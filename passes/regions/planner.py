"""Chooses which tensors to keep whole, and a tile for each sweep."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from anfopt.cost import CostModel
from anfopt.ir import AnfNode, CNode
from anfopt.ops import Pointwise

from .estimate import Estimator, Option, SweepEstimate
from .partition import Partition, Task, inputs_of, results_of
from .sweep import Sweep, Tile

MEMORY_PRICE = 0.15
"""Saving all of the unsplit model's memory is worth this fraction of its time."""

MAX_CANDIDATES = 96
"""The search tries at most this many tensors, the largest or most promising ones."""


class Pin(NamedTuple):
    """What a strategy has settled about a sweep: a tile, or only the axis to stream along."""

    label: str
    tile: Tile | None = None
    keep: bool = True
    must_split: bool = False


class Plan(NamedTuple):
    kept: frozenset[CNode]
    tasks: list[Task]
    tiles: dict[Sweep, Tile]
    seconds: float
    peak: float
    excess: float
    """By how many bytes the tasks exceed the budget, added up."""


class Planner:
    """A local search over the set of kept tensors, on estimates.

    `pin` says what is settled for a sweep. Only the tensors in `free` are the planner's to keep
    or recompute.
    """

    def __init__(
        self, partition: Partition, cost: CostModel, pins: Callable[[Sweep], Pin], max_elements: int
    ) -> None:
        self.partition, self.pins, self.max_elements = partition, pins, max_elements
        self.estimator = Estimator(cost)
        self._estimates: dict[Sweep, SweepEstimate] = {}
        self._options: dict[tuple[Sweep, bool], list[Option]] = {}
        self.byte_price = 0.0
        unsplit = self._costed(frozenset(), list(partition.order), math.inf)
        self.byte_price = MEMORY_PRICE * unsplit.seconds / max(1, unsplit.peak)

    def estimate(self, sweep: Sweep) -> SweepEstimate:
        if sweep not in self._estimates:
            self._estimates[sweep] = SweepEstimate(sweep, self.estimator)
        return self._estimates[sweep]

    def plan(self, kept: frozenset[CNode], budget: float = math.inf) -> Plan:
        """The best tiles, with these tensors kept."""
        return self._costed(kept, self.partition.tasks(kept), budget)

    def search(self, start: frozenset[CNode], free: Sequence[CNode], budget: float) -> Plan:
        """Keep, drop or move one tensor of `free` at a time while that helps."""
        best = self.plan(start, budget)
        tried = {start}
        candidates = self._candidates(start, free)
        improved = True
        while improved:
            improved = False
            for index in range(len(candidates)):
                for kept in _moves(best.kept, candidates, index):
                    if kept not in tried:
                        tried.add(kept)
                        plan = self.plan(kept, budget)
                        if self._better(plan, best):
                            best, improved = plan, True
                            break
        return best

    def _better(self, plan: Plan, best: Plan) -> bool:
        if plan.excess != best.excess:
            return plan.excess < best.excess
        mine, theirs = (p.seconds + self.byte_price * p.peak for p in (plan, best))
        return mine < 0.998 * theirs

    def _candidates(self, start: frozenset[CNode], free: Sequence[CNode]) -> list[CNode]:
        """Tensors that are worth keeping: at barriers, at forks, and where the size changes."""
        users = self.partition.users

        def promise(node: CNode) -> float:
            sizes = [user.abstract.nbytes for user in users[node] if user in self.partition.home]
            if not sizes:
                return 0
            made_from = max(arg.abstract.nbytes for arg in node.args)
            if node in start:
                return 4
            if len(users[node]) > 1:
                return 2
            return 1 if not made_from <= node.abstract.nbytes >= max(sizes) else 0

        ranked = sorted(free, key=lambda node: -promise(node) * node.abstract.nbytes)
        chosen = [node for node in ranked[:MAX_CANDIDATES] if promise(node)]
        return sorted(chosen, key=self.partition.position.__getitem__)

    def _costed(self, kept: frozenset[CNode], tasks: list[Task], budget: float) -> Plan:
        last = {arg: task for task in tasks for arg in inputs_of(task)}
        held: dict[AnfNode, int] = {}
        tiles: dict[Sweep, Tile] = {}
        live = seconds = peak = excess = 0.0
        for task in tasks:
            spent = [
                arg for arg in dict.fromkeys(inputs_of(task)) if last[arg] is task and arg in held
            ]
            results = results_of(task)
            if isinstance(task, Sweep):
                made = self.estimate(task).results
                option, needed = self._choose(task, spent, budget - live - made)
                tiles[task], needed = option.tile, needed + made
                seconds += option.seconds
            else:
                _, size, scratch, _ = self.estimator.facts(task)
                reuses = not size or isinstance(task.callee, Pointwise)
                freed = sum(held[arg] for arg in spent) if reuses else 0
                needed = scratch + max(0, size - freed)
                seconds += self.estimator.whole_seconds(task)
            peak, excess = max(peak, live + needed), excess + max(0, live + needed - budget)
            live -= sum(held.pop(arg) for arg in spent)
            for result in results:
                held[result] = result.abstract.nbytes
                live += held[result]
        return Plan(kept, tasks, tiles, seconds, peak, excess)

    def _choose(self, sweep: Sweep, spent: list[AnfNode], room: float) -> tuple[Option, float]:
        """The best option that fits, or else the smallest; and its memory beside the results."""
        inner = [n.abstract for n in results_of(sweep) if n not in self.partition.returned]

        def memory(option: Option) -> float:
            slots, saved = list(inner), 0
            for source in spent:
                if source in option.consumed and source.abstract in slots:
                    slots.remove(source.abstract)
                    saved += source.abstract.nbytes
            return option.memory - saved

        def price(option: Option) -> float:
            return option.seconds + self.byte_price * option.memory

        for banded in (False, True):
            options = self._options_for(sweep, banded)
            fitting = [option for option in options if memory(option) <= room]
            if fitting:
                best = min(fitting, key=price)
                if banded or best.memory < self.estimator.cost.cache * 8 or "N" not in sweep.labels:
                    return best, memory(best)
        best = min(options, key=memory)
        return best, memory(best)

    def _options_for(self, sweep: Sweep, banded: bool) -> list[Option]:
        if (sweep, banded) not in self._options:
            estimate, pin = self.estimate(sweep), self.pins(sweep)
            if pin.tile is not None:
                options = [estimate.option(pin.tile, pin.keep)]
            else:
                tiles = estimate.tiles(pin.label, False)
                if not (tiles and pin.must_split):
                    tiles.append({})
                if banded:
                    tiles += estimate.tiles(pin.label, True)
                options = [estimate.option(tile, pin.keep) for tile in tiles]
                small = [option for option in options if option.elements <= self.max_elements]
                if small or banded:
                    options = small or [min(options, key=lambda option: option.elements)]
                else:
                    options = []
            self._options[sweep, banded] = options
        return self._options[sweep, banded]


def _moves(
    kept: frozenset[CNode], candidates: Sequence[CNode], index: int
) -> Iterator[frozenset[CNode]]:
    node = candidates[index]
    yield kept ^ {node}
    if node in kept:
        for other in candidates[max(0, index - 2) : index + 3]:
            if other not in kept:
                yield kept ^ {node, other}
