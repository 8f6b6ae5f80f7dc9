"""The pass that finds regions, plans them and replaces them by loops."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import attrs

from anfopt.analysis.memory import total_flops
from anfopt.errors import BudgetError, InputError, StrategyError
from anfopt.ir import AbstractTensor, CNode, FuncGraph, FuncGraphManager
from anfopt.ir.origins import names_of
from anfopt.ops import ConvBase, Loop, node_type
from anfopt.ops.loop import holds_loop
from anfopt.passbase import Pass, PassContext, register_pass
from anfopt.strategy.model import RegionStrategy, Strategy

from ..selection import (
    check_strategy,
    governing_keys,
    open_entries,
    region_owners,
    unfixed_shape_hint,
)
from .budget import Fitter, largest_intermediate, peak_of
from .calls import opened
from .job import Built, Job
from .kernels import check_kernels, require_predictable, unmet_kernels
from .lengths import fit_longest, open_length
from .quantized import plain
from .shares import SharedJob
from .unfixed import UnfixedJob

_ALREADY = "an earlier run has streamed this region; to cut it otherwise, start from the source"
_NO_PARTS = "they place the parts of entries, and there are none; --device places the whole model"


@register_pass
@attrs.frozen
class SplitRegions(Pass):
    """Stream the strategy's regions in strips, and plan the rest for the budget or for speed.

    The planner keeps every intermediate within `max_elements`, past which torch's kernels fail.
    """

    name = "split_regions"

    max_elements: int = attrs.field(default=2**31 - 1, validator=attrs.validators.gt(0))

    def run(self, manager: FuncGraphManager, context: PassContext) -> bool:
        strategy = context.strategy or Strategy()
        chosen = [_placed(region, strategy) for region in strategy.regions if region.kernels]
        for region in chosen:
            check_kernels(region, context)
        require_predictable(manager.root, context)
        owners = region_owners(opened(manager.root), strategy) if chosen else {}
        changed = self._split(manager, strategy, context)
        for place, reason in unmet_kernels(manager.root, strategy, owners, context):
            self.note(context, place, "refused", reason)
        return changed

    def _split(self, manager: FuncGraphManager, strategy: Strategy, context: PassContext) -> bool:
        graph = opened(manager.root)
        check_strategy(manager.root, strategy)
        shapes = [p.abstract for p in graph.parameters if isinstance(p.abstract, AbstractTensor)]
        if context.max_memory and not (context.max_shape or all(s.is_static for s in shapes)):
            raise InputError(f"a memory budget needs fixed shapes: {unfixed_shape_hint(graph)}")
        learnt = open_length(graph, context) if context.max_memory else None
        placed = {id(region): _placed(region, strategy) for region in strategy.regions}
        regions = {node: placed[id(r)] for node, r in region_owners(graph, strategy).items()}
        done = {id(region) for node, region in regions.items() if isinstance(node.callee, Loop)}
        for region in placed.values():
            if id(region) in done:
                self.note(context, region.place, "left as it is", _ALREADY)
        cuts = (*strategy.ops.values(), *strategy.nodes.values())
        placing = any(cuts) or any(not region.takes_the_rest for region in strategy.regions)
        if set(strategy.devices) - {context.device} and not (placing or context.ranks):
            self.note(context, "devices", "refused", _NO_PARTS)
        rest = _rest(graph, list(placed.values()), context)
        if rest is not None:
            regions = dict.fromkeys(_unclaimed(graph, strategy), rest) | regions
        regions = {n: r for n, r in regions.items() if id(r) not in done and not n.is_split}
        if context.max_shape:
            regions |= open_entries(graph, strategy)
        if not regions and not context.max_memory:
            return False

        shared = context.ranks and context.ranks.count > 1
        kind = SharedJob if shared else UnfixedJob if context.max_shape or learnt else Job
        new_job = functools.partial(kind, graph, regions, rest, context)

        def fit(job: Job) -> Built:
            return Fitter(job, context, self.max_elements).fit()

        if learnt:
            job, built = fit_longest(graph, learnt, context, new_job, fit)
        else:
            job, built = _fitted(new_job(), fit)
        plan, result, notes = built.plan, built.graph, built.notes
        for region in (*placed.values(), *([rest] if rest and not rest.takes_the_rest else [])):
            settled = job.settled(plan, region) if id(region) in job.entries else region
            if region is not rest or settled.sweeps:
                context.plan.append(settled)
        elements, largest = largest_intermediate(result, context.target.parks_on_disk)
        if elements > self.max_elements:
            why = f"it still has {elements} elements, over the limit of {self.max_elements}"
            notes.append((largest.name, "refused", why))
        for note in (*notes, *job.obstacles()):
            self.note(context, *note)
        if result is not graph:
            context.report.saved_flops += max(0, total_flops(graph) - total_flops(job.graph))
            manager.set_edge(manager.root.return_node, 1, plain(job.finished(built)).output)
        return result is not graph


def _fitted(job: Job, fit: Callable[[Job], Built]) -> tuple[Job, Built]:
    try:
        return job, fit(job)
    except BudgetError:
        for other in job.turned() if type(job) is Job else ():
            with contextlib.suppress(BudgetError):
                return other, fit(other)
        raise


def _placed(region: RegionStrategy, strategy: Strategy) -> RegionStrategy:
    devices = region.devices or (() if region.takes_the_rest else strategy.devices)
    return attrs.evolve(region, devices=devices)


def _rest(
    graph: FuncGraph, regions: list[RegionStrategy], context: PassContext
) -> RegionStrategy | None:
    """The region of the nodes that no entry claims, if they are to be planned."""
    written = [region for region in regions if region.takes_the_rest]
    if len(written) > 1:
        raise StrategyError(
            f"{written[1].place}: the region at {written[0].place} already has `sweeps` "
            "without `from` or `to`"
        )
    budget = context.max_memory
    planned = holds_loop(graph)
    if planned and (not budget or peak_of(graph, context).size <= budget):
        return None
    if written:
        return written[0]
    wanted = budget or context.ranks or context.strategy is None
    return RegionStrategy(place="the plan") if wanted else None


def _unclaimed(graph: FuncGraph, strategy: Strategy) -> list[CNode]:
    """All but the convolutions that the strategy leaves whole."""
    keys = governing_keys(graph, strategy)

    def stays_whole(node: CNode) -> bool:
        key = next((keys[name] for name in names_of(node)[:1] if name in keys), None)
        entry = strategy.ops.get(node_type(node), ...) if key is None else strategy.nodes[key]
        return entry is None and isinstance(node.callee, ConvBase)

    return [node for node in graph.cnodes() if not stays_whole(node)]
