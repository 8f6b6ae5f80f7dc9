"""Planning for several ranks, each of which streams its own share of every sweep.

The estimates are for the ranks together: a kept tensor exists once among them, while each has
strips of its own. So they weigh memory against time as one device would, and what sharding saves
is not spent on larger tiles or on recomputing less.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Set

import attrs

from anfopt.ir import AnfNode, CNode, FuncGraph
from anfopt.passbase import PassContext
from anfopt.strategy.model import RegionStrategy

from . import entries
from .emit import Share, Tiling
from .estimate import Estimator, Option, SweepEstimate
from .files import grain
from .job import Job
from .partition import Task
from .planner import Limits, Pin, Plan, Planner
from .schedule import MAX_UNEQUAL_STEPS
from .sweep import Sweep, Tile, nesting


class SharedJob(Job):
    """A job whose strategy has ranks for its `devices`."""

    def __init__(
        self,
        source: FuncGraph,
        regions: Mapping[CNode, RegionStrategy],
        rest: RegionStrategy | None,
        context: PassContext,
    ) -> None:
        super().__init__(source, regions, rest, context)
        assert context.ranks and context.strategy
        self.devices = context.strategy.devices
        self._chunks = self.planner.estimator.chunks
        self.planner = _Planner(self.planner, context.ranks.count)

    def tiling(self, sweep: Sweep, name: str, tile: Tile, region: RegionStrategy) -> Tiling:
        """Equal shares of the streamed axis, unless the region gives a ratio.

        Tensors of one extent are cut at the same rows, so a result can overwrite its source.
        """
        if region.ratio and name not in region.sweeps:
            return super().tiling(sweep, name, tile, region)
        *bands, label = nesting(tile)
        devices, size = region.devices or self.devices, sweep.extent(label)
        step = grain(sweep, label, self._chunks)
        count = -(-size // step)
        borders = [min(size, -(-count * i // len(devices)) * step) for i in range(len(devices) + 1)]
        shares = tuple(
            Share([lo] if bands else range(lo, hi, tile[label]), hi, device)
            for (lo, hi), device in zip(itertools.pairwise(borders), devices, strict=True)
            if lo < hi
        )
        return Tiling(label, shares, tile if bands else {}, entries.keeps_halo(region))

    def _pin(self, sweep: Sweep) -> Pin:
        return super()._pin(sweep)._replace(must_split=True)


class _Planner(Planner):
    """Takes limits, and gives plans, in figures for one rank."""

    def __init__(self, alone: Planner, count: int) -> None:
        self.count, target = count, alone.estimator.target
        # Where outputs are gathered, only the rank that gets them can write straight into a file.
        given = alone.given if target.files else frozenset()
        super().__init__(alone.partition, target, alone.pins, given, frozenset())
        self.libraries *= count if target.parks_on_disk else 1
        together = attrs.evolve(target.cost, cache=target.cost.cache * count)
        self.estimator = Estimator(attrs.evolve(target, cost=together))
        self.estimate = lambda sweep, _: _Estimate(sweep, alone.estimator, count)
        self.small *= count

    def _costed(
        self, kept: frozenset[CNode], tasks: list[Task], host: Set[AnfNode], limits: Limits
    ) -> Plan:
        n = self.count
        together = limits._replace(memory=limits.memory * n, elements=limits.elements * n)
        plan = super()._costed(kept, tasks, host, together)
        return plan._replace(seconds=plan.seconds / n, peak=plan.peak / n, excess=plan.excess / n)


class _Estimate(SweepEstimate):
    def __init__(self, sweep: Sweep, estimator: Estimator, count: int) -> None:
        super().__init__(sweep, estimator)
        self.count = count

    def tiles(self, label: str, banded: bool) -> list[Tile]:
        share = -(-self.sweep.extent(label) // self.count)
        tiles: list[Tile] = [{label: share}]
        # A short share can afford strips so thin that they are out of phase with a stride.
        if (half := self.along(label).unit // 2) < share <= half * MAX_UNEQUAL_STEPS:
            tiles.append({label: half})
        return tiles + [tile for tile in super().tiles(label, banded) if tile[label] < share]

    def option(self, tile: Tile, keep: bool = True) -> Option:
        one, n = super().option(tile, keep), self.count
        work, fetched = float(n), 0.0
        if tile:
            label = nesting(tile)[-1]
            work, fetched = 1 + (n - 1) * self.along(label).halo, self._fetched(label, tile)
        return one._replace(
            seconds=one.seconds * work, memory=(one.memory + fetched) * n, elements=one.elements * n
        )

    def _fetched(self, label: str, tile: Tile) -> float:
        """About the bytes that a rank holds of other ranks' rows: whole operands, halos, and
        the window of a step that joins a halo to its own rows."""
        sweep, widest, held = self.sweep, self.along(label).widest, dict[AnfNode, float]()
        parts = {axis: min(1, rows / sweep.extent(axis)) for axis, rows in tile.items()}
        width = math.prod(part for axis, part in parts.items() if axis != label)
        for node in sweep.nodes:
            for arg, axis, _, lo, hi in sweep.flows[label][node].edges:
                if isinstance(arg, CNode) and arg not in sweep.members:
                    size = fetched = float(arg.abstract.nbytes)
                    if axis is not None:
                        halo = min(1, max(widest, (hi - lo) / arg.tensor.sizes[axis]))
                        window = min(1, parts[label] + halo) * width * size if halo else 0
                        fetched = halo * size + self.cost.footprint(window)
                    held[arg] = max(held.get(arg, 0), fetched)
        return sum(held.values())
