"""Quick estimates of a sweep's time and memory for each way to tile it, with nothing built."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

from anfopt.analysis.memory import node_flops, own_bytes
from anfopt.analysis.scratch import scratch_bytes
from anfopt.ir import AnfNode, CNode, weight_of
from anfopt.ops import Normalize, Pointwise
from anfopt.target import Target

from .axes import SPATIAL
from .schedule import MAX_UNEQUAL_STEPS, RAMP
from .sweep import Sweep, Tile, nesting


class Option(NamedTuple):
    """A way to run a sweep. `memory` is beside its sources and results, `elements` is the size
    of its largest intermediate, and results may overwrite the `consumed` sources."""

    tile: Tile
    seconds: float
    memory: float
    elements: float
    consumed: frozenset[AnfNode] = frozenset()


class _Along(NamedTuple):
    """A sweep's geometry along one axis. Fractions are of the lead's extent."""

    unit: int
    lag: float
    """How far the earliest nodes run ahead of the lead."""
    halo: float
    """What a piece computed alone adds, averaged over the work."""
    widest: float
    """The most that it adds to any node."""
    kept: float
    """The bytes of rows that pass from step to step."""
    halos: int
    """The bytes of the operands that are joined to kept rows."""
    consumed: frozenset[AnfNode]
    whole: int
    """The most bytes of computed operands that one node needs whole, and may copy."""
    tiled: Mapping[int, float]
    """The seconds of the convolutions whose Winograd tiles are cut, by their extents."""


class Estimator:
    """Estimates for the nodes of one graph on one kind of device."""

    def __init__(self, target: Target) -> None:
        self.target, self.cost = target, target.cost
        self._nodes: dict[CNode, tuple[float, int, int, int]] = {}

    def facts(self, node: CNode) -> tuple[float, int, int, int]:
        """Seconds of arithmetic, and bytes of result, scratch and weights."""
        if node not in self._nodes:
            weights = sum(arg.abstract.nbytes for arg in node.args if weight_of(arg))
            seconds = node_flops(node) / self.cost.flops
            seconds *= self.cost.tiled_share() if self.cost.is_tiled(node) else 1
            scratch = scratch_bytes(node, self.target)
            self._nodes[node] = seconds, own_bytes(node), scratch, weights
        return self._nodes[node]

    def whole_seconds(self, node: CNode) -> float:
        seconds, size, _, _ = self.facts(node)
        fresh = not isinstance(node.callee, Pointwise | Normalize)
        return seconds + self.cost.call_seconds + size * self.cost.byte_seconds(size, fresh)


class SweepEstimate:
    def __init__(self, sweep: Sweep, estimator: Estimator) -> None:
        self.sweep, self.estimator = sweep, estimator
        self.target, self.cost = estimator.target, estimator.cost
        facts = [estimator.facts(node) for node in sweep.nodes]
        gathered = [output.node for output in sweep.outputs if output.reduction]
        self.arithmetic = sum(fact[0] for fact in facts)
        self.sizes = collections.Counter(fact[1] for fact in facts)
        self.sizes.update(node.abstract.nbytes for node in gathered * 3)
        weights = sum(fact[3] for fact in facts)
        calls = len(facts) + 4 * len(gathered) + 1
        self.step_seconds = calls * self.cost.call_seconds
        self.step_seconds += weights * self.cost.byte_seconds(weights, False) / 2
        self.results = sum(output.result.abstract.nbytes for output in sweep.outputs)
        self.crossing = self.results + sum(
            source.abstract.nbytes for source in sweep.sources if not weight_of(source)
        )
        self.elements = max(node.tensor.numel for node in sweep.nodes)
        self.live = self._live()
        self._along: dict[str, _Along] = {}

    def option(self, tile: Tile, keep: bool = True) -> Option:
        if not tile:
            seconds = sum(map(self.estimator.whole_seconds, self.sweep.nodes))
            seconds += sum(self.estimator.whole_seconds(r) for _, r in self.sweep.outputs if r)
            memory = self.cost.footprint(self.live, max(self.sizes))
            memory -= self.target.stored(self.results)
            return Option(tile, seconds, max(0, memory), self.elements)
        *bands, streamed = nesting(tile)
        if not keep:
            bands.append(streamed)
        steps, work, width = 1, 1.0, 1.0
        for label in bands:
            along, part = self.along(label), min(1, tile[label] / self.sweep.extent(label))
            count = math.ceil(1 / part)
            steps, work = steps * count, work * (1 + (count - 1) * along.halo)
            width *= min(1, part + along.widest)
        arithmetic, share = self.arithmetic, self.cost.tiled_share
        for label, size in tile.items():
            for extent, seconds in self.along(label).tiled.items():
                arithmetic += seconds * (
                    share(size * extent / self.sweep.extent(label)) / share() - 1
                )
        height, tallest, kept, joined = 1.0, 1.0, 0.0, 0
        consumed: frozenset[AnfNode] = frozenset()
        if keep:
            along = self.along(streamed)
            height = min(1, tile[streamed] / self.sweep.extent(streamed))
            depth = math.ceil(along.lag / height) + 1
            tallest = min(1, height * math.ceil(depth / RAMP))
            steps *= math.ceil(1 / height)
            kept, joined = along.kept, along.halos
            consumed = along.consumed if self.target.is_tuned and not bands else consumed
        piece = width * height
        moved = sum(
            n * size * self.cost.byte_seconds(size * piece) for size, n in self.sizes.items()
        )
        moved += joined * self.cost.byte_seconds(max(self.sizes) * piece)
        seconds = work * (arithmetic + moved) + steps * self.step_seconds
        seconds += self.results * self.cost.byte_seconds(self.results, False)
        working = (self.live + (max(self.sizes) if joined else 0)) * tallest + kept
        if self.cost.host_bandwidth:  # two steps' windows and strips may be on their way
            working += 2 * self.crossing * tallest
        memory = self.cost.footprint(working * width, max(self.sizes) * width * tallest)
        memory += self.cost.footprint(self.along(streamed).whole)
        if len(tile) > 1 and not self.target.is_tuned:
            memory += self.target.stored(int(self.results * width))
        return Option(tile, seconds, memory, self.elements * width * tallest, consumed)

    def tiles(self, label: str, banded: bool) -> list[Tile]:
        """Tiles worth trying that stream along `label`; if `banded`, cut on other axes too."""
        rows = self._sizes(label)
        if not banded:
            return [{label: size} for size in rows]
        later = SPATIAL[SPATIAL.index(label) + 1 :] if label in SPATIAL else ()
        others = [other for other in ("N", *later) if other in self.sweep.labels and other != label]
        choices = [
            [None, *self._sizes(other, 1 if other == "N" else 16)[::-1][:6]] for other in others
        ]
        tiles: list[Tile] = [{label: size} for size in rows]
        return tiles + [
            {label: size, **{other: n for other, n in zip(others, bands, strict=True) if n}}
            for bands in itertools.product(*choices)
            if any(bands)
            for size in rows[:5]
        ]

    def _sizes(self, label: str, least: int = 1) -> list[int]:
        extent, unit = self.sweep.extent(label), self.along(label).unit
        if 2 * unit > extent:
            unit = math.ceil(extent / MAX_UNEQUAL_STEPS)
        counts = [2**power for power in range(1, extent.bit_length() + 1)]
        # With this many units, even the coarsest of those convolutions fills its tiles.
        fill = math.ceil(4 * extent / min(self.along(label).tiled, default=4 * extent) / unit)
        units = {unit, unit * 2 ** round(math.log2(fill))}
        sizes = {n * math.ceil(extent / count / n) for count in counts for n in units}
        return sorted(size for size in sizes if least <= size < extent)

    def along(self, label: str) -> _Along:
        if label not in self._along:
            self._along[label] = self._measure(label)
        return self._along[label]

    def _measure(self, label: str) -> _Along:
        sweep, flows = self.sweep, self.sweep.flows[label]
        ahead: dict[AnfNode, float] = {node: 0.0 for node, _ in sweep.outputs}
        behind, read_from = dict(ahead), dict[AnfNode, float]()
        lag = halo = widest = kept = work = 0.0
        halos, unsafe, tiled = 0, set[AnfNode](), collections.defaultdict[int, float](float)
        for node in reversed(sweep.nodes):
            extent = sweep.extent(label, node)
            extra = min(1, (ahead[node] - behind[node]) / extent)
            seconds = self.estimator.whole_seconds(node)
            lag, widest = max(lag, min(1, ahead[node] / extent)), max(widest, extra)
            halo, work = halo + seconds * extra, work + seconds
            if flows[node].axis == node.tensor.rank - 2 and self.cost.is_tiled(node):
                tiled[extent] += self.estimator.facts(node)[0]
            if (rows := ahead[node] - read_from.get(node, ahead[node])) > 0:
                kept += node.abstract.nbytes * min(1, rows / extent)
            for arg, axis, pace, lo, hi in flows[node].edges:
                if axis is None:
                    unsafe.add(arg)
                    continue
                rate = float(pace)
                ahead[arg] = max(ahead.get(arg, -math.inf), ahead[node] * rate + hi)
                behind[arg] = min(behind.get(arg, math.inf), behind[node] * rate + lo)
                read_from[arg] = min(read_from.get(arg, math.inf), ahead[node] * rate + lo)
                halos += arg.abstract.nbytes if hi > lo and arg in sweep.members else 0
        written = max(ahead[node] for node, _ in sweep.outputs)
        consumed = (s for s in sweep.sources if s not in unsafe and read_from[s] >= written)
        whole = max(
            sum(e.arg.abstract.nbytes for e in edges if e.axis is None and not weight_of(e.arg))
            for edges in (flows[node].edges for node in sweep.nodes)
        )
        unit = sweep.unit(label)
        return _Along(
            unit, lag, halo / work, widest, kept, halos, frozenset(consumed), whole, tiled
        )

    def _live(self) -> int:
        """The most bytes alive at once if the sweep ran whole."""
        last: Mapping[AnfNode, CNode | None] = {
            **{arg: node for node in self.sweep.nodes for arg in node.args},
            **{node: None for node, _ in self.sweep.outputs},
        }
        live = peak = 0
        for node in self.sweep.nodes:
            _, size, scratch, _ = self.estimator.facts(node)
            spent = [
                a for a in dict.fromkeys(node.args) if a in self.sweep.members and last[a] is node
            ]
            freed = sum(arg.abstract.nbytes for arg in spent)
            in_place = not size or isinstance(node.callee, Pointwise | Normalize)
            grown = node.abstract.nbytes
            peak = max(peak, live + scratch + (max(0, grown - freed) if in_place else grown))
            live += grown - freed
        gathered = (node.abstract.nbytes for node, reduction in self.sweep.outputs if reduction)
        return max(peak, live + max(gathered, default=0))
