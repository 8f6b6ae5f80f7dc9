"""Finds a plan within the limits. The search runs on estimates; the built graph decides."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

from anfopt.analysis.bounds import worst_case
from anfopt.analysis.memory import Peak, own_bytes, peaks
from anfopt.analysis.storage import is_parked
from anfopt.errors import BudgetError
from anfopt.ir import AbstractTensor, CNode, FuncGraph, TupleGetItem
from anfopt.ir.origins import unmarked
from anfopt.ops import Loop
from anfopt.passbase import PassContext
from anfopt.support.progress import doing
from anfopt.support.sizes import budget_for, format_size

from ..ranks.localize import localize
from ..ranks.placement import Placement
from ..ranks.shard import rank_peaks
from .blame import whole_culprit
from .job import Built, Job
from .partition import results_of
from .planner import Limits, Plan
from .sweep import Sweep, Tile

AIM = 0.9
"""The search aims at this much of the budget, which leaves room for errors in the prediction."""

CLOSE_AIM = 0.98
"""Where strips only cost: beside large kept tensors, a little more room makes far fewer of them."""

ATTEMPTS = 4
"""How often the limits are tightened when a built plan turns out larger than its estimate."""

MENDINGS = 6
"""How often a plan is built, with thinner strips for its fullest sweep, before that."""

SLOW, LARGE = 4, 400
"""A plan is strained if it is this many times slower than the fastest and its sweeps hold this many
nodes. Smaller ones take long to find, so they are sought only for a budget that is NEAR it."""

NEAR = 1 / 4

ERROR, WORST_ERROR = 1.25, 1.5
"""The factor by which a built plan may differ from its estimate, as a rule and at worst."""

SHRINKS, LEAST_SHRINK = (0.4, 0.85), 0.97
"""Smaller plans are sought in long strides, then in short ones, until one gains next to nothing."""

PARKED_SHARE = 1 / 8
"""A tensor that takes more than this of the budget is tried in host memory."""

GAPS = 1 / 32
"""The share of the budget that the results of one sweep may waste in the heap while they last."""

SAME_SIZE, OUTGROWN = 1.5, 64
"""Inputs that differ by the first factor take the same plan. One that is larger by the second than
any that was searched for, or the first to be streamed, may gain from keeping other tensors."""

POOR, SEARCH_SECONDS = 1.5, 0.5
"""Another size's plan is poor if the budget slows it by this factor, or by what a search takes."""


def peak_of(graph: FuncGraph, context: PassContext) -> Peak:
    if context.max_memory or context.max_shape:
        graph = worst_case(graph, context.largest_result, context.max_shape)
    if context.ranks:
        each = rank_peaks(graph, localize(graph, context.ranks), context)
        return max(each, key=lambda peak: peak.size)
    found = peaks(graph, context.target, context.mapped_outputs)
    return max(found.values(), key=lambda peak: peak.size, default=Peak(0, graph.return_node))


def largest_intermediate(root: FuncGraph, on_disk: bool = False) -> tuple[int, CNode]:
    """The most elements in any tensor that is computed, but for outputs and what is `on_disk`."""
    outputs, spread = root.outputs, Placement(root).virtual
    return max(
        (
            (node.abstract.numel, node)
            for graph in root.graphs()
            for node in graph.cnodes()
            if isinstance(node.abstract, AbstractTensor)
            and node not in outputs
            and node not in spread
            and not (on_disk and is_parked(node))
            and (own_bytes(node) or (graph is root and isinstance(node.callee, TupleGetItem)))
        ),
        key=lambda pair: pair[0],
        default=(0, root.return_node),
    )


def _within(memory: float, elements: float) -> Limits:
    return Limits(memory, elements, gaps=GAPS * memory)


def _runs(node: CNode, sweep: Sweep, tile: Tile) -> bool:
    """Whether a node of a built plan is the sweep's loop or, with no tile, one of its calls."""
    if tile:
        return isinstance(node.callee, Loop) and sweep.lead.name == unmarked(node.name)
    return any(node.name == each.name for each in (*sweep.nodes, *results_of(sweep)))


def _form(sweep: Sweep, tile: Tile) -> object:
    """What the sweeps of a model's repeated blocks have in common."""
    return tile, [(node.type_name, node.abstract) for node in sweep.nodes]


class Fitter:
    def __init__(self, job: Job, context: PassContext, max_elements: int) -> None:
        self.job, self.context, self.max_elements = job, context, max_elements
        self.budget = context.max_memory or math.inf
        self._last: tuple[Built, Peak] | None = None
        self.aim = AIM if context.target.gains_from_strips else CLOSE_AIM
        plans = context.precedents.plans
        self.earlier = {scale: job.choices_in(regions) for scale, regions in plans.items()}

    @functools.cached_property
    def candidates(self) -> list[CNode]:
        return self.job.planner.candidates(self.job.start, self.job.free)

    def fit(self) -> Built:
        """The fastest plan found that fits. Raises BudgetError, with the least budget that does."""
        if not self.context.target.gains_from_strips and (built := self._whole()):
            return built
        if self.earlier and (built := self._aimed_at_the_budget(self._adapted)):
            self.context.precedents.sufficed = True
            return built
        return (
            self._aimed_at_the_budget(self._search) or self._as_it_was() or self._first_that_fits()
        )

    def _whole(self) -> Built | None:
        """The source as it is, if it fits and the strategy asks for no strips."""
        job = self.job
        plan = job.planner.plan(job.start, frozenset(), Limits(math.inf, self.max_elements))
        if any(plan.tiles.values()) or peak_of(job.source, self.context).size > self.budget:
            return None
        return job.build(plan)

    def _aimed_at_the_budget(
        self, find: Callable[[frozenset[CNode], Limits], Plan | None]
    ) -> Built | None:
        """Find a plan within the budget, and again within less while the built graph exceeds it."""
        budget, fitting = self.budget, None
        limits, kept = self._aimed_limits(), self.job.start
        for _ in range(ATTEMPTS if budget >= self._outputs() else 0):
            plan = find(kept, limits)
            if plan is None or plan.peak > ERROR * budget:
                break
            built, peak = self._mended(plan)
            over = peak.size - budget
            on_disk = self.context.target.parks_on_disk
            oversize = largest_intermediate(built.graph, on_disk)[0] > self.max_elements
            if over <= 0:
                fitting = self._relaxed(built) if plan.excess else built
            if (over <= 0 and not oversize) or plan.excess:  # done, or tighter limits cannot help
                break
            # Aim lower by as much as it missed, but by no more than half.
            memory = plan.peak * max(0.5, self.aim - over / budget) if over > 0 else limits.memory
            limits, kept = _within(memory, limits.elements / (2 if oversize else 1)), plan.kept
        return fitting

    def _mended(self, plan: Plan) -> tuple[Built, Peak]:
        """The plan, built. A sweep that turns out too large gets thinner strips, as do its like in
        other blocks. Lower limits would add strips to all, and drop tensors there is room for."""
        for _ in range(MENDINGS):
            built, peak = self._built(plan)
            if peak.size <= self.budget:
                break
            full = [_form(*each) for each in plan.tiles.items() if _runs(peak.node, *each)]
            thinner = {
                sweep: tile
                for sweep, old in plan.tiles.items()
                if _form(sweep, old) in full and (tile := self.job.planner.thinner(sweep, old))
            }
            if not thinner:
                break
            plan = plan._replace(tiles=plan.tiles | thinner)
        return built, peak

    def _adapted(self, _: frozenset[CNode], limits: Limits) -> Plan | None:
        """New tiles for the tensors that are kept at the next size up or down, or for those that a
        search starts from: a smaller input has room for what a larger one had to compute twice."""
        planner, host = self.job.planner, self.job.host
        best = planner.plan(self.job.start, host, limits)
        above = max((scale for scale in self.earlier if scale <= 1), default=None)
        below = min((scale for scale in self.earlier if scale > 1), default=None)
        for choices in (self.earlier[scale] for scale in (below, above) if scale):
            plan = planner.plan(choices.kept, choices.host, limits)
            if not planner.is_better(best, plan):
                best, host = plan, choices.host
        return None if self._is_poor(best) else planner.hastened(best, host, limits)

    def _is_poor(self, plan: Plan) -> bool:
        """Whether a search is likely to gain more than it costs. None is repeated near its size."""
        if any(1 / SAME_SIZE <= scale <= SAME_SIZE for scale in self.earlier):
            return False
        free = Limits(math.inf, math.inf)
        fastest = self.job.planner.plan(self.job.start, self.job.host, free).seconds
        streamed = any(any(each.tiles.values()) for each in self.earlier.values())
        if plan.seconds > SEARCH_SECONDS and (not streamed or min(self.earlier) > OUTGROWN):
            return True
        return plan.seconds > min(POOR * fastest, fastest + SEARCH_SECONDS)

    def _as_it_was(self) -> Built | None:
        """A larger input's plan with its own tiles, in which this one takes no more memory."""
        for choices in (choices for scale, choices in self.earlier.items() if scale <= 1):
            plan = self.job.planner.plan(choices.kept, choices.host, self._aimed_limits())
            tiles = {sweep: self.job.tile_in(choices, sweep) for sweep in plan.tiles}
            known = {sweep: tile for sweep, tile in tiles.items() if tile is not None}
            built = self.job.build(plan._replace(tiles=plan.tiles | known))
            if peak_of(built.graph, self.context).size <= self.budget:
                return built
        return None

    def _first_that_fits(self) -> Built:
        """Build ever smaller plans. If none fits, the smallest is the budget to ask for."""
        ladder: list[Plan] = []
        missed: list[Peak] = []
        floor, cut_short = 0.0, False  # the peak of the first strained plan
        for plan in self._ever_smaller():
            ladder.append(plan)
            if plan.peak <= WORST_ERROR * self.budget and (built := self._fitted(plan, missed)):
                return built
            large = sum(len(sweep.nodes) for sweep in plan.tiles) > LARGE
            if not floor and large and plan.seconds > SLOW * ladder[0].seconds:
                floor = plan.peak
                if cut_short := self.budget < NEAR * floor:
                    break
        for plan in ladder:
            near = WORST_ERROR * self.budget < plan.peak <= WORST_ERROR * (floor or ladder[-1].peak)
            if near and (built := self._fitted(plan, missed)):
                return built
        raise self._no_fit(min(missed, key=lambda peak: peak.size), cut_short)

    def _fitted(self, plan: Plan, missed: list[Peak]) -> Built | None:
        """The plan or a leaner form of it, if one fits. The others' peaks are added to `missed`."""
        for built, peak in self._ever_leaner(plan):
            if peak.size <= self.budget:
                return self._relaxed(built)
            missed.append(peak)
        return None

    def _relaxed(self, lean: Built) -> Built:
        """A plan that fits, with the tiles that the budget has room for. It was sought for less, or
        missed its aim, and so may have far thinner strips than it needs."""
        host, limits = self.job.host | lean.plan.parked, self._aimed_limits()
        plan = self.job.planner.plan(lean.plan.kept, host, limits)
        if plan.excess:
            limits = _within(CLOSE_AIM * self.budget, self.max_elements)
            plan = self.job.planner.plan(lean.plan.kept, host, limits)
        if plan.seconds >= lean.plan.seconds:
            return lean
        built, peak = self._mended(plan)
        return built if peak.size <= self.budget else lean

    def _aimed_limits(self) -> Limits:
        return _within(self.aim * self.budget, self.max_elements)

    def _built(self, plan: Plan) -> tuple[Built, Peak]:
        """Searches often end where the last one did."""
        key = plan.tiles, plan.parked
        if not self._last or (self._last[0].plan.tiles, self._last[0].plan.parked) != key:
            with doing("Building a plan and following its memory"):
                built = self.job.build(plan)
                self._last = built, peak_of(built.graph, self.context)
        return self._last[0]._replace(plan=plan), self._last[1]

    def _ever_leaner(self, plan: Plan) -> Iterator[tuple[Built, Peak]]:
        """The plan and, while a sweep far exceeds its estimate, the plan with that one leaner."""
        for _ in range(ATTEMPTS):
            built, peak = self._built(plan)
            yield built, peak
            leaner = {
                sweep: tile
                for sweep, old in plan.tiles.items()
                if sweep.lead.name == unmarked(peak.node.name)
                and len(old) == 1
                and (tile := self.job.planner.leanest(sweep))
                and tile != old
            }
            if not leaner or peak.size < ERROR * plan.peak:
                break
            plan = plan._replace(tiles=plan.tiles | leaner)

    def _outputs(self) -> int:
        """The bytes of the computed outputs, if they must lie within the budget."""
        if self.context.mapped_outputs or self.context.target.has_own_memory:
            return 0
        returned = self.job.partition.returned
        return sum(own_bytes(node) for node in self.job.free if node in returned)

    def _search(self, kept: frozenset[CNode], limits: Limits) -> Plan:
        """The better of the plans with and without parking, with the fastest tiles for it."""
        planner, host, free = self.job.planner, self.job.host, self.job.free
        within = f" within {format_size(limits.memory)}" if limits.memory < math.inf else ""
        with doing(f"Searching for a plan{within}"):
            best = planner.search(kept, self.candidates, host, limits, free)
        if self.context.target.cost.host_bandwidth and planner.disk and limits.memory < math.inf:
            large = {node for node in free if node.abstract.nbytes > limits.memory * PARKED_SHARE}
            parked = planner.search(self.job.start, self.candidates, host | large, limits, free)
            if planner.is_better(parked, best):
                best, host = parked, host | large
        return planner.hastened(best, host, limits)

    def _ever_smaller(self) -> Iterator[Plan]:
        """Plans that do not depend on the budget, so that the smallest one can be asked for."""
        best = self._search(self.job.start, Limits(math.inf, self.max_elements))
        yield best
        for shrink in SHRINKS:
            while True:
                plan = self._search(best.kept, _within(best.peak * shrink, self.max_elements))
                if plan.peak > LEAST_SHRINK * best.peak or not plan.peak:
                    break
                best = plan
                yield best
                if plan.excess:
                    break

    def _no_fit(self, smallest: Peak, cut_short: bool) -> BudgetError:
        node = smallest.node
        culprit = f"{node.type_name} {node.name!r}"
        advice = " Plans that recompute still more were not tried." if cut_short else ""
        if found := whole_culprit(self.job, smallest):
            node, reason = found
            culprit = f"{node.type_name} {node.name!r}, which runs whole: {reason}"
        elif isinstance(node.callee, Loop):
            culprit = f"the strips that end at {unmarked(node.name)!r}"
            earlier = (n for n in self.job.source.cnodes() if isinstance(n.callee, Loop))
            if any(loop.name == node.name for loop in earlier):
                advice = " An earlier run made those, so start from the source model."
        refusals = self._last[0].notes if self._last else ()
        for span, _, reason in [note for note in refusals if note[1] == "refused"][:1]:
            advice += f" {span!r} is left whole: {reason}."
        return BudgetError(
            f"no plan fits in {format_size(self.budget)}. The smallest budget found is "
            f"{budget_for(smallest.size)}, set by {culprit}.{advice}",
            smallest.size,
            node.name,
        )
