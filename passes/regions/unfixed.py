"""Planning a graph whose extents are not fixed, for a runtime that cannot plan again.

The plan is made for a twin of the graph at its largest size, and its loops are then typed for the
graph itself. Along an axis that may change they are open, so the result is right at any size.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import attrs

from anfopt.analysis.bounds import worst_case
from anfopt.ir import AnfNode, CNode, FuncGraph, ValueNode
from anfopt.ops import Loop, Reduction, Refusal
from anfopt.ops.open_loop import refitted
from anfopt.passbase import PassContext
from anfopt.strategy.model import RegionStrategy

from . import entries
from .axes import Flow, Flows, all_flows
from .emit import Made, Tiling
from .estimate import Cut, Estimator, SweepEstimate
from .job import Built, Job
from .opening import slides
from .respell import respelt
from .sweep import Sweep, Tile, nesting
from .warp_rules import warped


class UnfixedJob(Job):
    def __init__(
        self,
        source: FuncGraph,
        regions: Mapping[CNode, RegionStrategy],
        rest: RegionStrategy | None,
        context: PassContext,
    ) -> None:
        self.real: dict[AnfNode, AnfNode] = {}
        """For each node of the twin, the one that it stands for."""
        self._slides = functools.cache(slides)
        super().__init__(source, regions, rest, context)
        self.planner.estimate = lambda sweep, estimator: _Estimate(sweep, estimator, self)

    def spelt(
        self, regions: Mapping[CNode, RegionStrategy]
    ) -> tuple[FuncGraph, dict[CNode, RegionStrategy]]:
        """Nodes are expanded before they get sizes, which would otherwise be written into them.
        So is a mean outside all regions: one may still gather it."""
        graph, origin = warped(self.source)
        chosen = {
            new: regions.get(old)
            for new, old in origin.items()
            if old in regions or isinstance(old.callee, Reduction)
        }
        graph, owners = respelt(graph, chosen, lambda _: False)
        graph.attrs = self.source.attrs
        twin = worst_case(graph, self.context.largest_result, self.context.max_shape)
        pairs = ((*each.parameters, *each.cnodes()) for each in (twin, graph))
        self.real = dict(zip(*pairs, strict=True))
        owned = {node: owners.get(self.real[node]) for node in twin.cnodes()}  # type: ignore[call-overload]
        return twin, {node: region for node, region in owned.items() if region}

    def flows(self) -> dict[str, Flows]:
        return {
            label: {
                node: flow
                for node, flow in flows.items()
                if not self._is_open(node, flow) or self._slides(node, flow)
            }
            for label, flows in all_flows(self.graph.cnodes()).items()
        }

    def open_labels(self, sweep: Sweep, tile: Tile) -> frozenset[str]:
        return frozenset(
            label
            for label in tile
            if any(self._is_open(node, sweep.flows[label][node]) for node in sweep.nodes)
        )

    def _is_open(self, node: CNode, flow: Flow) -> bool:
        along = [(node, flow.axis), *((e.arg, e.axis) for e in flow.edges if e.axis is not None)]
        return any(not isinstance(self.real.get(n, n).tensor.dims[axis], int) for n, axis in along)

    def tiling(self, sweep: Sweep, name: str, tile: Tile, region: RegionStrategy) -> Tiling:
        """Along an open axis all steps are equal, and on one device."""
        unfixed = self.open_labels(sweep, tile)
        for label in unfixed:
            for node in sweep.nodes:
                if not self._slides(node, sweep.flows[label][node]):
                    raise Refusal(f"{node.name!r} needs a fixed extent along {label}")
        tile = {a: _in_units(sweep, a, rows) if a in unfixed else rows for a, rows in tile.items()}
        if nesting(tile)[0] in unfixed:
            tiling = Tiling.of(sweep, tile, entries.keeps_halo(region), *region.devices[:1])
        else:
            tiling = super().tiling(sweep, name, tile, region)
        return attrs.evolve(tiling, unfixed=unfixed)

    def finished(self, built: Built) -> FuncGraph:
        """The twin's plan, for the graph itself."""
        if built.graph is self.source:
            return self.source
        stands_for = {new: self.real[old] for old, new in built.made.items()}
        typed: Made = {parameter: self.real[parameter] for parameter in self.graph.parameters}
        for node in built.graph.cnodes():
            args = [typed.get(arg, arg) for arg in node.args]
            real = stands_for.get(node)
            if isinstance(real, CNode) and node not in built.streamed:  # it was only copied
                tensors = (arg for arg in args if not isinstance(arg, ValueNode))
                args = [old if isinstance(old, ValueNode) else next(tensors) for old in real.args]
                typed[node] = real.like(real.callee, args, real.abstract)
            elif isinstance(node.callee, Loop):
                typed[node] = refitted(node, args)
            else:
                typed[node] = node.like(node.callee, args, real.abstract if real else None)
        source = self.source
        return FuncGraph(source.name, source.parameters, typed[built.graph.output], source.attrs)

    def reason(self, node: CNode) -> str:
        label = self.axes[node][0]
        if node in all_flows([node])[label] and node not in self.partition.flows[label]:
            return f"what it does along {label} depends on the extent, which is not fixed"
        return super().reason(node)


def _in_units(sweep: Sweep, label: str, rows: int) -> int:
    unit = sweep.unit(label)
    return math.ceil(rows / unit) * unit


class _Estimate(SweepEstimate):
    """The drain of an open loop is one step, and so is an input too short for the loop."""

    def __init__(self, sweep: Sweep, estimator: Estimator, job: UnfixedJob) -> None:
        super().__init__(sweep, estimator)
        self.unfixed = job.open_labels(sweep, dict.fromkeys(sweep.labels, 1))

    def cut(self, tile: Tile, keep: bool) -> Cut:
        cut = super().cut(tile, keep)
        *bands, label = nesting(tile)
        for band in self.unfixed.intersection(bands if keep else tile):
            part = tile[band] / self.sweep.extent(band) + self.along(band).widest
            cut = cut._replace(width=cut.width * min(1, part + self._slack(band)) / min(1, part))
        if keep and label in self.unfixed:
            tallest = min(1, cut.height + self.along(label).lag + self._slack(label))
            # Those steps join few rows to kept ones, so no copy of that size comes on top.
            cut = cut._replace(tallest=tallest * self.live / (self.live + max(self.sizes)))
        return cut

    def _slack(self, label: str) -> float:
        """The first strip, and the rounding of the drain: a unit each."""
        return 2 * self.along(label).unit / self.sweep.extent(label)
