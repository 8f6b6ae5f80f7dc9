"""The regions of one graph: what can be streamed, how a plan becomes nodes, and what to report."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from types import EllipsisType
from typing import NamedTuple

import attrs

from anfopt.analysis.memory import reordered
from anfopt.analysis.storage import Storage
from anfopt.errors import IRError, StrategyError
from anfopt.ir import AbstractTensor, AnfNode, CNode, FuncGraph
from anfopt.ir.origins import names_of
from anfopt.ops import ConvBase, Op, Refusal
from anfopt.passbase import PassContext
from anfopt.strategy.model import RegionStrategy

from ..selection import matching_names, unfixed_shape_hint
from . import entries
from .axes import SPATIAL, Flows, all_flows, obstacle
from .direction import better_axis
from .emit import Made, Tiling, emit
from .partition import Partition
from .planner import Pin, Plan, Planner
from .respell import copied, respelt
from .sweep import Sweep, Tile

Note = tuple[str, str, str]
"""A node's name, an outcome and its detail."""


class Built(NamedTuple):
    """`graph` is the source itself if the plan splits nothing. `made` has what stands in it for
    the results of the plan's tasks: the `streamed` nodes come from loops, and others are copies."""

    plan: Plan
    graph: FuncGraph
    notes: list[Note]
    made: Made
    streamed: set[AnfNode]


class Choices(NamedTuple):
    """What a plan for another size chose. Sweeps go by the names of the nodes that they end at."""

    kept: frozenset[CNode]
    host: set[AnfNode]
    tiles: Mapping[str, Tile]


class Job:
    """`regions` has the nodes that may be split. `rest` is the region that the planner is free
    to cut up and to leave whole. Its `direction` is chosen here, unless it is given."""

    def __init__(
        self,
        source: FuncGraph,
        regions: Mapping[CNode, RegionStrategy],
        rest: RegionStrategy | None,
        context: PassContext,
        direction: str | EllipsisType | None = ...,
    ) -> None:
        entries.require_few_parts(regions)
        self.source, self.rest, self.context = source, rest, context
        self._given = regions
        self.graph, self.regions = self.spelt(regions)
        order = self.graph.cnodes()
        self.names = _unique_names(order)
        flows = self.flows()
        self.direction = self._direction(flows) if direction is ... else direction
        """The axis that is chosen for all of `rest`, if any."""
        directed = rest and attrs.evolve(rest, axis=self.direction)
        self.axes = {
            node: entries.required_axes(node, directed if region is rest else region, flows)
            for node, region in self.regions.items()
        }
        home = {
            node: (id(self.regions[node]), axes)
            for node, axes in self.axes.items()
            if all(node in flows[label] for label in axes)
        }
        self.partition = Partition(self.graph, flows, home)
        self.home = self.partition.home
        given = self.partition.returned if context.mapped_outputs else set()
        copied = set(() if given else reordered(Storage(self.graph), context.target))
        self.planner = Planner(self.partition, context.target, self._pin, given, copied)

        self.members: dict[int, list[CNode]] = collections.defaultdict(list)
        for node, (number, _) in self.home.items():
            self.members[number].append(node)
        self.entries = {id(region): region for region in self.regions.values()}
        named = self._always_kept()
        once = {node for node in self.home if self.regions[node].barriers != "recompute"}
        self.start = self.partition.without_recomputing(named, once)
        """The kept tensors that a search starts from."""
        while ends := self._unmet_ends() - named:
            named |= ends
            self.start = self.partition.without_recomputing(named, once)
        self.host = self._always_parked()
        self.free = self._left_to_the_planner(named)

    def spelt(
        self, regions: Mapping[CNode, RegionStrategy]
    ) -> tuple[FuncGraph, dict[CNode, RegionStrategy]]:
        """The graph to plan, and the region of each of its nodes."""

        # Only the planner's own nodes are merged: an entry counts on those that it names.
        def may_merge(node: CNode) -> bool:
            own = self.rest is not None and regions.get(node) is self.rest
            return own and self.context.target.merges_upsampling(node.abstract)

        return respelt(self.source, regions, may_merge)

    def flows(self) -> dict[str, Flows]:
        return all_flows(self.graph.cnodes())

    def _direction(self, flows: Mapping[str, Flows]) -> str | None:
        """A plan that is written out has settled it. So has one for a larger input, which must go
        on holding the budget for this one."""
        if self.rest is None or self.rest.takes_the_rest:
            return self.rest.axis if self.rest else None
        plans = self.context.precedents.plans
        if larger := [scale for scale in plans if scale <= 1]:
            return next((r.axis for r in plans[max(larger)] if r.takes_the_rest), None)
        return better_axis([n for n, region in self.regions.items() if region is self.rest], flows)

    def turned(self) -> Iterator[Job]:
        """The same job along each other axis, if a larger input's plan has promised the budget.

        Where a stride leaves a single row, the stream that served the larger input breaks.
        """
        is_promised = any(scale <= 1 for scale in self.context.precedents.plans)
        if is_promised and self.rest and not self.rest.takes_the_rest:
            for direction in (None, *(label for label in SPATIAL if self.partition.flows[label])):
                if direction != self.direction:
                    yield Job(self.source, self._given, self.rest, self.context, direction)

    def finished(self, built: Built) -> FuncGraph:
        """The graph that is to replace the source."""
        return built.graph

    def _always_kept(self) -> set[CNode]:
        """The tensors that entries name, and those whose halo rows are exchanged."""
        kept = {n for r in self.entries.values() for n in self._picked(r, (*r.keep, *r.host))}
        for node in self.home:
            if self.regions[node].halo == "exchange":
                read = entries.exchanged(node, self.axes[node], self.partition.flows)
                kept.update(arg for arg in self.partition.links[node] if arg in read)
        return kept

    def _unmet_ends(self) -> set[CNode]:
        """The nodes at which an entry has a sweep end, but that need to be kept for that.

        So a stored plan stays valid when an operator that used to end a sweep comes to stream.
        """
        ends = {node for node in self.home if self.names[node] in self.regions[node].sweeps}
        tasks = self.partition.tasks(self.start) if ends else ()
        return ends - {task.lead for task in tasks if isinstance(task, Sweep)}

    def _always_parked(self) -> set[AnfNode]:
        named = (
            node for region in self.entries.values() for node in self._picked(region, region.host)
        )
        return {*named, *(node for node in self.start if self.regions[node].barriers == "host")}

    def _left_to_the_planner(self, named: set[CNode]) -> list[CNode]:
        """The nodes that it may keep or not. A region that an entry asks for stays one sweep,
        unless barriers cut it anyway and the entry does not say what to do at them."""
        cut = {id(self.rest), *(id(self.regions[node]) for node in self.start - named)}
        return [
            node
            for node, (number, _) in self.home.items()
            if number in cut and node not in named and not self.regions[node].barriers
        ]

    def build(self, plan: Plan) -> Built:
        """The graph of a plan: a loop for each sweep that has a tile, and copies of the rest."""
        made: Made = {}
        notes: list[Note] = []
        split: set[int] = set()
        streamed: set[AnfNode] = set()
        refused: dict[int, str] = {}
        for task in plan.tasks:
            if not isinstance(task, Sweep):
                made[task] = copied(task, made)
                continue
            region = self.regions[task.lead]
            try:
                tiling = self._tiling_in(plan, task)
                results = emit(task, tiling, made)
            except (Refusal, IRError) as error:  # rules may fail on a piece, though not the whole
                made.update(_left_whole(task, made))
                may_be_whole = region is self.rest or self.names[task.lead] in region.sweeps
                if plan.tiles[task] or not may_be_whole:
                    refused[id(region)] = str(error)
                    notes.append((_span(task), "refused", str(error)))
            else:
                made.update(results)
                streamed.update(results.values())
                split.add(id(region))
                notes.append((_span(task), "streamed", _described(task, tiling)))
        self._require_named(split, refused)
        graph = self.source
        if split:
            output = made[self.graph.output]
            graph = FuncGraph(graph.name, self.graph.parameters, output, graph.attrs)
        elif not refused and self.home:
            notes.append((graph.name, "left whole", "no region would gain from streaming"))
        return Built(plan, graph, notes, made, streamed)

    def _tiling_in(self, plan: Plan, sweep: Sweep) -> Tiling:
        """Raises Refusal if the sweep is to run whole."""
        region, tile = self.regions[sweep.lead], plan.tiles[sweep]
        if not tile:
            raise Refusal("it is too small to divide")
        tiling = self.tiling(sweep, self.names[sweep.lead], tile, region)
        kernels, overshoot = region.kernels or "auto", self.context.target.overshoot
        return attrs.evolve(tiling, host=plan.parked, kernels=kernels, overshoot=overshoot)

    def tiling(self, sweep: Sweep, name: str, tile: Tile, region: RegionStrategy) -> Tiling:
        return entries.tiling(sweep, name, tile, region)

    def obstacles(self) -> Iterator[Note]:
        """The nodes that end a region, and why."""
        for node, region in self.regions.items():
            covered = node in self.home or node in self.partition.gathers
            if not covered and isinstance(node.callee, Op | FuncGraph):
                touches = any(arg in self.home for arg in node.args)
                asked = region is not self.rest or is_unfixed(node)
                if touches or (isinstance(node.callee, ConvBase) and asked):
                    yield node.name, "refused", self.reason(node)

    def settled(self, plan: Plan, region: RegionStrategy) -> RegionStrategy:
        """`region`, with all that the planner chose for it written out.

        Raises StrategyError if it gives a tile for a sweep that the plan does not have.
        """
        members = self.members[id(region)]
        sweeps = (sweep for sweep in plan.tiles if self.regions[sweep.lead] is region)
        tiles = {self.names[sweep.lead]: plan.tiles[sweep] for sweep in sweeps}
        for name in region.sweeps.keys() - tiles.keys():
            raise StrategyError(
                f"{region.place}: no sweep ends at {name!r}; remove it from `sweeps`"
            )
        if region.tile or region.ratio:
            tiles = dict(region.sweeps)
        host = tuple(self.names[node] for node in members if node in plan.parked)
        kept = (self.names[node] for node in members if node in plan.kept)
        keep = tuple(name for name in kept if name not in host)
        region = attrs.evolve(region, axis=self.direction) if region is self.rest else region
        return attrs.evolve(region, barriers="recompute", keep=keep, host=host, sweeps=tiles)

    def choices_in(self, regions: Sequence[RegionStrategy]) -> Choices:
        """The inverse of `settled`, as far as the planner is free. A node that only the other size
        has, such as a padding, is passed over."""
        host = {name for region in regions for name in region.host}
        keep = host.union(*(region.keep for region in regions))
        return Choices(
            self.start.difference(self.free).union(n for n in self.free if self.names[n] in keep),
            self.host.union(node for node in self.free if self.names[node] in host),
            {name: dict(tile) for region in regions for name, tile in region.sweeps.items()},
        )

    def tile_in(self, choices: Choices, sweep: Sweep) -> Tile | None:
        """Its tile there, along the axes that are longer than that. None if it has to be chosen."""
        tile = choices.tiles.get(self.names[sweep.lead])
        if tile is None or self._pin(sweep).tile is not None or tile.keys() - sweep.labels:
            return None
        return {axis: rows for axis, rows in tile.items() if rows < sweep.extent(axis)}

    def _picked(self, region: RegionStrategy, patterns: tuple[str, ...]) -> list[CNode]:
        nodes = self.members[id(region)]
        called = {node: {self.names[node], *node.origins} for node in nodes}
        known = [name for names in called.values() for name in names]
        names = {n for pattern in patterns for n in matching_names(pattern, known, region.place)}
        return [node for node in nodes if not names.isdisjoint(called[node])]

    def reason(self, node: CNode) -> str:
        if is_unfixed(node):
            return f"its shape is not fixed: {unfixed_shape_hint(self.graph)}"
        missing = (label for label in self.axes[node] if node not in self.partition.flows[label])
        return obstacle(node, next(missing, self.axes[node][0]))

    def _pin(self, sweep: Sweep) -> Pin:
        region, label = self.regions[sweep.lead], self.axes[sweep.lead][-1]
        pin = entries.pin(sweep, self.names[sweep.lead], label, region)
        return pin._replace(must_split=region is not self.rest)

    def _require_named(self, split: set[int], refused: Mapping[int, str]) -> None:
        """A region that is given by exact names must be split, at least in part."""
        for node, region in reversed(list(self.regions.items())):
            named = set(names_of(node)) & {*region.first, *region.last}
            if named and id(region) not in split and not region.sweeps:
                reason = refused.get(id(region)) or self.reason(node)
                raise StrategyError(f"{region.place}: cannot split {min(named)!r}: {reason}")


def _left_whole(sweep: Sweep, made: Made) -> Made:
    """Its results, from copies of its own: another sweep may compute the same nodes."""
    local = {source: made.get(source, source) for source in sweep.sources}
    results = [output.result for output in sweep.outputs]
    for node in dict.fromkeys((*sweep.nodes, *results)):
        local[node] = copied(node, local)
    return {result: local[result] for result in results}


def is_unfixed(node: CNode) -> bool:
    shapes = (n.abstract for n in (node, *node.args))
    return any(isinstance(shape, AbstractTensor) and not shape.is_static for shape in shapes)


def _unique_names(order: list[CNode]) -> dict[CNode, str]:
    seen: collections.Counter[str] = collections.Counter()
    names = {}
    for node in order:
        seen[node.name] += 1
        names[node] = node.name if seen[node.name] == 1 else f"{node.name}~{seen[node.name]}"
    return names


def _span(sweep: Sweep) -> str:
    first, last = sweep.nodes[0].name, sweep.lead.name
    return first if len(sweep.nodes) == 1 else f"{first} .. {last}"


def _described(sweep: Sweep, tiling: Tiling) -> str:
    strips = sum(len(share.borders) for share in tiling.shares)
    rows = math.ceil(sweep.extent(tiling.label) / strips)
    text = f"{len(sweep.nodes)} operators in {strips} strips of about {rows} along {tiling.label}"
    text += "".join(f", by {size} along {label}" for label, size in tiling.inner.items())
    text += f", halo {'kept' if tiling.keep else 'recomputed'}"
    if tiling.kernels != "auto":
        text += f", kernels {tiling.kernels}"
    if any(output.result in tiling.host for output in sweep.outputs):
        text += ", result parked on the host"
    devices = dict.fromkeys(share.device for share in tiling.shares if share.device)
    return f"{text}, on {', '.join(devices)}" if devices else text
