"""The pass that finds regions, plans them and replaces them by loops."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import attrs

from anfopt.errors import StrategyError
from anfopt.ir import AbstractTensor, AnfNode, CNode, FuncGraph, FuncGraphManager, TupleGetItem
from anfopt.ops import ConvBase, Loop, Op, Refusal
from anfopt.passbase import Pass, PassContext, register_pass
from anfopt.strategy import RegionStrategy

from ..selection import check_strategy, is_split, names_of, region_owners, unfixed_shape_hint
from . import entries
from .axes import LABELS, follow, obstacle
from .emit import Made, Tiling, emit
from .partition import Partition
from .planner import Pin, Plan, Planner
from .sweep import Sweep

AUTOMATIC = RegionStrategy(place="the automatic plan")
"""The region of the nodes that are left to the planner."""

Note = tuple[str, str, str]
"""A node's name, an outcome and its detail."""


@register_pass
@attrs.frozen
class SplitRegions(Pass):
    """Stream the strategy's regions in strips; with no strategy, those that would gain.

    The planner keeps every intermediate under `max_elements`, past which torch's kernels fail.
    """

    name = "split_regions"

    max_elements: int = attrs.field(default=2**31 - 1, validator=attrs.validators.gt(0))

    def run(self, manager: FuncGraphManager, context: PassContext) -> bool:
        graph = manager.root
        if context.strategy is not None:
            check_strategy(graph, context.strategy)
        regions = _regions(graph, context)
        if not regions:
            return False
        job = _Job(graph, regions, context, self.max_elements)
        output, notes = job.build(job.search(math.inf))
        for note in (*notes, *job.obstacles()):
            self.note(context, *note)
        if output is not None:
            manager.set_edge(graph.return_node, 1, output)
        return output is not None


def _regions(graph: FuncGraph, context: PassContext) -> dict[CNode, RegionStrategy]:
    """The region of each node that may be split. What has been split once is left as it is."""
    strategy = context.strategy
    owners = (
        region_owners(graph, strategy) if strategy else dict.fromkeys(graph.cnodes(), AUTOMATIC)
    )
    done = {
        id(r) for node, r in owners.items() if is_split(node) and (not strategy or _loops(node))
    }
    placed = {
        id(region): attrs.evolve(region, devices=region.devices or strategy.devices)
        for region in (strategy.regions if strategy else ())
        if strategy
    }
    return {
        node: placed.get(id(region), region)
        for node, region in owners.items()
        if id(region) not in done and not is_split(node)
    }


def _loops(node: CNode) -> bool:
    return isinstance(node.callee, Loop)


class _Job:
    """The regions of one graph."""

    def __init__(
        self,
        graph: FuncGraph,
        regions: Mapping[CNode, RegionStrategy],
        context: PassContext,
        max_elements: int,
    ) -> None:
        self.graph, self.regions = graph, regions
        order = graph.cnodes()
        flows = {label: follow(order, label) for label in LABELS}
        self.axes = {n: entries.required_axes(n, region, flows) for n, region in regions.items()}
        self.home = {
            node: (id(regions[node]), axes)
            for node, axes in self.axes.items()
            if all(node in flows[label] for label in axes)
        }
        self.partition = Partition(graph, flows, self.home)
        self.planner = Planner(self.partition, context.cost, self._pin, max_elements)

    def search(self, budget: float) -> Plan:
        start = self.partition.without_recomputing(frozenset(), self.home)
        free = [node for node in self.home if self.regions[node] is AUTOMATIC]
        return self.planner.search(start, free, budget)

    def build(self, plan: Plan) -> tuple[AnfNode | None, list[Note]]:
        """The graph's new output, or None if nothing is split; and what to report."""
        made: Made = {}
        notes: list[Note] = []
        split: set[CNode] = set()
        refused: dict[CNode, str] = {}
        for task in plan.tasks:
            if not isinstance(task, Sweep):
                made[task] = _copy(task, made)
                continue
            region, tile = self.regions[task.lead], plan.tiles[task]
            try:
                tiling = entries.tiling(task, tile, region)
            except Refusal as refusal:
                local = {source: made.get(source, source) for source in task.sources}
                for node in dict.fromkeys((*task.nodes, *(o.result for o in task.outputs))):
                    local[node] = _copy(node, local)
                made.update({output.result: local[output.result] for output in task.outputs})
                if region is not AUTOMATIC:
                    refused[task.lead] = str(refusal)
                    notes.append((_span(task), "refused", str(refusal)))
            else:
                made.update(emit(task, tiling, made))
                split.update(task.nodes)
                notes.append((_span(task), "streamed", _described(task, tiling)))
        self._require_named(split, refused)
        if not split and not refused and self.home:
            notes.append((self.graph.name, "left whole", "no region would gain from streaming"))
        return (made[self.graph.output] if split else None), notes

    def obstacles(self) -> Iterator[Note]:
        """The nodes that end a region, and why."""
        for node in self.regions:
            if node in self.home or node in self.partition.gathers:
                continue
            if not isinstance(node.callee, Op | FuncGraph):
                continue
            touches = any(arg in self.home for arg in node.args)
            asked = self.regions[node] is not AUTOMATIC
            if touches or (isinstance(node.callee, ConvBase) and (asked or _unfixed(node))):
                yield node.name, "refused", self._reason(node)

    def _reason(self, node: CNode) -> str:
        if _unfixed(node):
            return f"its shape is not fixed: {unfixed_shape_hint(self.graph)}"
        flows = self.partition.flows
        return obstacle(node, next(label for label in self.axes[node] if node not in flows[label]))

    def _pin(self, sweep: Sweep) -> Pin:
        region, label = self.regions[sweep.lead], self.axes[sweep.lead][-1]
        return Pin(label) if region is AUTOMATIC else entries.pin(sweep, label, region)

    def _require_named(self, split: set[CNode], refused: Mapping[CNode, str]) -> None:
        """A region that is given by exact names must be split, at least in part."""
        achieved = {id(self.regions[node]) for node in split}
        for node, region in reversed(list(self.regions.items())):
            named = set(names_of(node)) & {*region.first, *region.last}
            if named and id(region) not in achieved and not isinstance(node.callee, TupleGetItem):
                reasons = (why for n, why in refused.items() if self.regions[n] is region)
                reason = next(reasons, None) or self._reason(node)
                raise StrategyError(f"{region.place}: cannot split {min(named)!r}: {reason}")


def _unfixed(node: CNode) -> bool:
    shapes = (n.abstract for n in (node, *node.args))
    return any(isinstance(shape, AbstractTensor) and not shape.is_static for shape in shapes)


def _copy(node: CNode, made: Made) -> CNode:
    """Every node is made anew, in the plan's order, since that is the order in which they run."""
    return node.like(node.callee, [made.get(arg, arg) for arg in node.args], node.abstract)


def _span(sweep: Sweep) -> str:
    first, last = sweep.nodes[0].name, sweep.lead.name
    return first if len(sweep.nodes) == 1 else f"{first} .. {last}"


def _described(sweep: Sweep, tiling: Tiling) -> str:
    strips = sum(len(share.borders) for share in tiling.shares)
    rows = math.ceil(sweep.extent(tiling.label) / strips)
    text = f"{len(sweep.nodes)} operators in {strips} strips of about {rows} along {tiling.label}"
    text += "".join(f", by {size} along {label}" for label, size in tiling.inner.items())
    text += f", halo {'kept' if tiling.keep else 'recomputed'}"
    devices = dict.fromkeys(share.device for share in tiling.shares if share.device)
    return f"{text}, on {', '.join(devices)}" if devices else text
