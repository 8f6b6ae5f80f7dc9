"""Finds a training step that fits a budget."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Set
from typing import NamedTuple

import attrs

from anfopt.analysis.reserve import SEGMENT
from anfopt.analysis.training import Action, Masks, StepPlan
from anfopt.errors import BudgetError
from anfopt.ir import AnfNode, CNode, FuncGraph
from anfopt.ops import ConvBase
from anfopt.ops.pool import PoolBase
from anfopt.ops.training import Draw, DropoutMask
from anfopt.support.sizes import budget_for, format_size
from anfopt.target import Target

from ..regions.planner import Limits, Pin, Plan, Planner
from ..regions.sweep import Sweep
from . import graphs
from .model import Division, Model
from .options import Options
from .spelling import HashingSpeller, Speller
from .timeline import Entry, Sizes, Timeline

_ALLOWANCES = (1 / 4, 1 / 2, 1 / 8, 1 / 32)
"""Shares of the budget for steps, which whole tensors give way to. A search takes the first."""

_GAPS = 0.12
"""The share of a GPU's budget that is left for the gaps between whole tensors."""

_MOST_RECOMPUTED = 1000
"""A plan whose sweeps repeat more nodes than this is too slow to plan, and to run. Each norm whose
input is not kept repeats all the nodes since the last one that is."""

_ATTEMPTS = 5
"""How often a plan is sought, if those that are found take more than was estimated."""

_HOPELESS, _FEW_CANDIDATES = 2, 16
"""A search among more candidates is slow, and does not make up for starts that all take so many
times the limit."""

_RAISES = 6
"""How often a budget that was refused is raised to what its leanest plan took, and each time
by a hundredth more."""


def plan_step(model: Model, target: Target, budget: int | None) -> StepPlan:
    """Dropout has eager torch's masks if any plan has room to draw them. Raises BudgetError."""
    target = attrs.evolve(target, cost=attrs.evolve(target.cost, winograd=False))
    for masks, graph in _spellings(model):
        planner = StepPlanner(Division(model, graph), target)
        if (fit := planner.fit(budget or math.inf)).peak <= (budget or math.inf):
            return planner.built(fit, masks)
    directed = max(fit.timeline.entries, key=lambda entry: entry.total).options.directed
    for raised in range(_RAISES):
        smallest = math.ceil(fit.peak * (1 + raised / 100))
        if (fit := planner.fit(smallest, in_haste=True)).peak <= smallest:
            break
    part, name = "gradient" if directed.is_backward else "result", directed.sweep.lead.name
    raise BudgetError(
        f"no training step fits in {format_size(budget or 0)}. The smallest budget found is "
        f"{budget_for(smallest)}, set by the {part} of {name!r}.",
        smallest,
        name,
    )


def _spellings(model: Model) -> Iterator[tuple[Masks, FuncGraph]]:
    """With each kind of masks that the step may have, the better first."""
    graph = Speller().graph(model.graph)
    if model.masks is not Masks.HASHED:
        yield Masks.AS_EAGER, graph
    ops = (node.callee for node in graph.cnodes())
    drops = any(isinstance(op, Draw) and isinstance(op.op, DropoutMask) for op in ops)
    if model.masks is Masks.HASHED or (drops and model.masks is None):
        yield Masks.HASHED, HashingSpeller().graph(model.graph)


class Fit(NamedTuple):
    """A step that takes `peak` bytes of a budget."""

    timeline: Timeline
    parked: frozenset[AnfNode]
    peak: int


class StepPlanner(Planner):
    """Searches for the tensors to make whole, as for inference, but prices a whole step."""

    def __init__(self, division: Division, target: Target) -> None:
        super().__init__(division.partition, target, lambda _: Pin(""), set(), set())
        self.byte_price = 0.0
        self._division, self._model = division, division.model
        self._has_given_up = False
        """After a hopeless budget it only seeks one to name, and does without a search."""
        self._most_nodes = len(division.partition.order) + _MOST_RECOMPUTED
        self._sweeps = functools.cache(division.sweeps)
        self._both = functools.cache(self._directions)
        self._tilings = functools.cache(self._new_options)

    def fit(self, budget: float, in_haste: bool = False) -> Fit:
        """The fastest step within the budget, or else the nearest. `in_haste`, any will do."""
        usable, fixed = 1.0, self.libraries
        if self.target.has_own_memory:  # the pool of small buffers, and a segment's rounding
            usable, fixed = 1 - _GAPS, fixed + SEGMENT
        limits = Limits(math.floor((budget - fixed) * usable) if budget < math.inf else budget, 0)
        for attempt in range(_ATTEMPTS):
            best = self._found(limits, in_haste or attempt > 1)
            timelines = [self._confirmed(best, limits.memory, share) for share in _ALLOWANCES]
            timeline = min(timelines, key=lambda t: (_excess(t, limits.memory), _seconds(t)))
            if best.excess or not _excess(timeline, limits.memory):
                break
        most = math.ceil(max(entry.total for entry in timeline.entries))
        return Fit(timeline, best.parked, math.ceil(most / usable) + fixed)

    def _found(self, limits: Limits, in_haste: bool) -> Plan:
        candidates = self._candidates()
        starts = [(self.plan(*start, limits), start[1]) for start in self._starts(candidates)]
        best, host = functools.reduce(lambda a, b: b if self.is_better(b[0], a[0]) else a, starts)
        leanest = min((plan for plan, _ in starts), key=lambda plan: plan.peak)
        if leanest.peak > _HOPELESS * limits.memory and len(candidates) > _FEW_CANDIDATES:
            self._has_given_up = True
        if self._has_given_up or (in_haste and not best.excess):
            return leanest if best.excess else best
        best = self.search(best.kept, candidates, host, limits)
        if best.excess and self.plan(frozenset(), host, limits).tiles:  # a search drops few at once
            other = self.search(frozenset(), candidates, host, limits)
            best = other if self.is_better(other, best) else best
        return best

    def built(self, fit: Fit, masks: Masks) -> StepPlan:
        actions = [_action(entry, fit.timeline.limit) for entry in fit.timeline.entries]
        turn = fit.timeline.turn
        graph, gradients = self._division.graph, self._division.gradients
        ahead, back, seconds = actions[:turn], actions[turn:], _seconds(fit.timeline)
        return StepPlan(graph, ahead, back, gradients, fit.parked, fit.peak, seconds, masks)

    def plan(self, kept: frozenset[CNode], host: Set[AnfNode], limits: Limits) -> Plan:
        parked = frozenset(host & kept)
        if sum(len(sweep.nodes) for sweep in self._sweeps(kept)) > self._most_nodes:
            return Plan(kept, [], {}, parked, math.inf, math.inf, math.inf)
        timeline = self._timeline(kept, parked, limits.memory, _ALLOWANCES[0])
        entries, excess = timeline.entries, _excess(timeline, limits.memory)
        tiles = {entry.options.directed.sweep: entry.option.tile for entry in entries}
        peak = max(entry.total for entry in entries)
        return Plan(kept, [], tiles, parked, _seconds(timeline), peak, excess)

    def _candidates(self) -> list[CNode]:
        """Forks, which include what a norm reads, and the results of convolutions and pooling."""
        home, users = self.partition.home, self.partition.users
        return [
            node
            for node in home
            if any(user in home for user in users[node])
            if len(users[node]) > 1 or isinstance(node.callee, ConvBase | PoolBase)
        ]

    def _starts(self, candidates: list[CNode]) -> Iterator[tuple[frozenset[CNode], Set[AnfNode]]]:
        """The forks up to each size, or all candidates. Larger ones are recomputed, or parked."""
        forks = [node for node in candidates if len(self.partition.users[node]) > 1]
        for size in sorted({0, *(node.abstract.nbytes for node in candidates)}, reverse=True):
            for nodes in (forks, candidates):
                yield frozenset(n for n in nodes if n.abstract.nbytes <= size), frozenset()
            if self.target.has_own_memory:
                yield frozenset(forks), {n for n in candidates if n.abstract.nbytes > size}

    def _confirmed(self, plan: Plan, limit: float, allowance: float) -> Timeline:
        """With tiles whose own steps have been followed, unless it does not fit anyway."""
        while True:
            timeline = self._timeline(plan.kept, plan.parked, limit, allowance)
            if _excess(timeline, limit):
                return timeline
            held = [entry.options.confirm(entry.option) for entry in timeline.entries]
            if all(held):
                return timeline

    def _timeline(
        self, kept: frozenset[CNode], parked: frozenset[AnfNode], limit: float, allowance: float
    ) -> Timeline:
        division, model = self._division, self._model
        outputs = set(division.graph.outputs)
        returned = set() if model.are_known else outputs
        pairs = list(map(self._both, self._sweeps(kept)))
        order = [back for _, back in reversed(pairs) if back]
        needed = returned.union(*(directed.sources for directed in order))
        for ahead, _ in reversed(pairs):
            if not needed.isdisjoint(ahead.results):
                needed.update(ahead.sources)
                order.insert(0, ahead)
        away = parked | division.parameters(model.away)
        free = division.parameters(model.weights)
        sizes = Sizes(outputs, {n: t for n, t in division.gradients.items() if n not in free}, away)
        options = [
            self._tilings(each, away.intersection((*each.sources, *each.results))) for each in order
        ]
        timeline = Timeline(options, sizes, limit, allowance * limit)
        timeline.forward(returned)
        timeline.backward()
        return timeline

    def _directions(self, sweep: Sweep) -> tuple[graphs.Directed, graphs.Directed | None]:
        gradients = self._division.gradients
        has_gradient = any(output.result in gradients for output in sweep.outputs)
        return graphs.forward(sweep), graphs.backward(sweep, gradients) if has_gradient else None

    def _new_options(self, directed: graphs.Directed, parked: frozenset[AnfNode]) -> Options:
        home = self.partition.home.get(directed.sweep.nodes[0])
        label = home[1][-1] if home else None
        return Options(directed, label, self._division.gradients.keys(), parked, self.estimator)


def _seconds(timeline: Timeline) -> float:
    return sum(entry.option.seconds for entry in timeline.entries)


def _excess(timeline: Timeline, limit: float) -> float:
    return sum(max(0, entry.total - limit) for entry in timeline.entries)


def _action(entry: Entry, limit: float) -> Action:
    directed, option = entry.options.directed, entry.option
    graph = entry.options.graph(option.tile)
    fields = directed.sources, directed.results, directed.is_backward
    return Action(graph, *fields, int(option.memory), limit - entry.total, tuple(entry.spent))
