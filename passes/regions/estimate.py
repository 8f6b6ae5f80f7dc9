"""Quick estimates of a sweep's time and memory for each way to tile it, with nothing built."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from anfopt.analysis.memory import node_flops, own_bytes, step_scratch
from anfopt.analysis.scratch import scratch_bytes
from anfopt.ir import AnfNode, CNode, Parameter, weight_of
from anfopt.ops import Conv, Op
from anfopt.target import Target

from .axes import SPATIAL, Flow, repeats
from .files import grain
from .schedule import MAX_UNEQUAL_STEPS, RAMP
from .sweep import Sweep, Tile, nesting

_NARROWEST_BAND = 16
"""A narrower band would be mostly halo. After strides, down to a quarter as many rows will do."""

_WIDTHS, _HEIGHTS = 6, 5
"""Only the widest bands and the thinnest strips are combined: bands are a last resort."""

_FILE_BANDS = [4096, 2048, 1024, 512, 256, 128]

_FEW_GRAPHS = 256
"""Where steps all differ, each is a graph to build. Bands may make this many, or one for a row."""

_FEW_STRIPS = (3, 5, 6, 7, 9, 10, 12, 14, 20, 24, 28, 40, 48, 96)
"""Where each strip costs launches, these numbers of them are tried between the powers of two."""


class Option(NamedTuple):
    """A way to run a sweep. `memory` is beside its sources and results, `elements` is the size
    of its largest intermediate, and results may overwrite the `consumed` sources. Its largest
    step reads and writes this `share` of the sources and results."""

    tile: Tile
    seconds: float
    memory: float
    elements: float
    consumed: frozenset[AnfNode] = frozenset()
    share: float = 0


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
    """The most bytes that one node may copy of the operands that it needs whole."""
    tiled: Mapping[int, float]
    """The seconds of the convolutions whose Winograd tiles are cut, by their extents."""
    repeats: bool
    """Whether steps that are in phase are equal."""
    wasted: float
    """The seconds that each cut adds, in nodes that compute their halo even where it is kept."""


class _Rows(NamedTuple):
    """What the sweeps that hold a node all need to know of it along one axis."""

    extent: int
    reads: list[tuple[AnfNode, float, float, float]]
    """The operands that it reads by rows: each with its edge's pace, `lo` and `hi`."""
    haloed: list[AnfNode]
    """Those of them of which it reads more rows than it moves on by."""
    whole: list[AnfNode]
    """The computed operands that it needs whole."""
    copied: int
    """The bytes of those that its kernel may copy, for every strip."""
    is_tiled: bool
    """Whether the axis cuts its Winograd tiles."""
    repeats: bool


class _Reach:
    """Which rows of each value a piece of the sweep's outputs needs, from the piece's own."""

    def __init__(self, sweep: Sweep, rows: Mapping[CNode, _Rows]) -> None:
        ahead: dict[AnfNode, float] = {node: 0.0 for node, _ in sweep.outputs}
        behind, read_from = dict(ahead), dict[AnfNode, float]()
        for node in reversed(sweep.nodes):
            front, back = ahead[node], behind[node]
            for arg, pace, lo, hi in rows[node].reads:
                last, first, next_first = front * pace + hi, back * pace + lo, front * pace + lo
                if arg in ahead:
                    last, first = max(last, ahead[arg]), min(first, behind[arg])
                    next_first = min(next_first, read_from.get(arg, math.inf))
                ahead[arg], behind[arg], read_from[arg] = last, first, next_first
        self.ahead, self.behind = ahead, behind
        """The last row past its end, and the first before its start."""
        self.read_from = read_from
        """The first row past its end that the next step reads. Those up to `ahead` are kept."""


class Facts(NamedTuple):
    """What one node costs. Sizes are in bytes."""

    arithmetic: float
    """The seconds that it computes for."""
    seconds: float
    """Those, and the time to call it and write its result, if it runs whole."""
    size: int
    scratch: int
    strip_scratch: int
    """Its scratch in steps, as if one made all the rows."""
    weights: int
    reuses: bool
    """Whether its result takes the place of an operand that it is the last to read."""


class Estimator:
    """Estimates for the nodes of one graph on one target."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.chunks: Mapping[AnfNode, Sequence[int]] = {}
        """Of the outputs that go to files."""
        self.facts = functools.cache(self._facts)
        self._rows: dict[tuple[CNode, int], _Rows] = {}

    def rows(self, node: CNode, flow: Flow) -> _Rows:
        if (key := (node, flow.axis)) not in self._rows:
            whole = [e.arg for e in flow.edges if e.axis is None and not weight_of(e.arg)]
            self._rows[key] = _Rows(
                node.tensor.sizes[flow.axis],
                [(e.arg, float(e.pace), e.lo, e.hi) for e in flow.edges if e.axis is not None],
                [e.arg for e in flow.edges if e.hi > e.lo],
                whole,
                self._copied(node, whole),
                flow.axis == node.tensor.rank - 2 and self.target.cost.is_tiled(node),
                repeats(node, flow),
            )
        return self._rows[key]

    def _copied(self, node: CNode, whole: Sequence[AnfNode]) -> int:
        """In a step they are parameters, of whose layout nothing is known."""
        size = sum(arg.abstract.nbytes for arg in whole)
        if not size:
            return 0
        args = [Parameter(arg.name, arg.abstract) if arg in whole else arg for arg in node.args]
        return min(size, scratch_bytes(node.like(node.callee, args, node.abstract), self.target))

    def _facts(self, node: CNode) -> Facts:
        cost, size = self.target.cost, own_bytes(node)
        # It overwrites its operand, or the kernel before applies it. The built graph tells which.
        in_place = isinstance(node.callee, Op) and node.callee.is_elementwise
        arithmetic = node_flops(node) / cost.rate(node)
        arithmetic *= cost.tiled_share() if cost.is_tiled(node) else 1
        seconds = arithmetic + cost.call_seconds + size * cost.byte_seconds(size, not in_place)
        weights = sum(arg.abstract.nbytes for arg in node.args if weight_of(arg))
        scratch = in_strips = scratch_bytes(node, self.target)
        if self.target.writes_to_places:
            has_halo = isinstance(node.callee, Conv) and node.args[1].tensor.sizes[2] > 1
            in_strips = step_scratch(node, self.target, has_halo)
        reuses = in_place or not size
        return Facts(arithmetic, seconds, size, scratch, in_strips, weights, reuses)


class Cut(NamedTuple):
    """What a tile makes of a sweep. Fractions are of the whole tensors."""

    steps: int = 1
    work: float = 1.0
    """More than 1 where halos are recomputed."""
    width: float = 1.0
    """The fraction in a band, with its halo."""
    height: float = 1.0
    """The fraction of a band's rows in a strip."""
    tallest: float = 1.0
    """The same for the largest step, which is one of those that fill the stream."""
    kept: float = 0.0
    halos: int = 0


class SweepEstimate:
    def __init__(self, sweep: Sweep, estimator: Estimator) -> None:
        self.sweep, self.facts, self._rows = sweep, estimator.facts, estimator.rows
        self.target, self.cost = estimator.target, estimator.target.cost
        self._chunks = estimator.chunks
        facts = [self.facts(node) for node in sweep.nodes]
        self.arithmetic = sum(each.arithmetic for each in facts)
        # Gathering a statistic of a strip is taken to cost four calls and three passes over it.
        gathered = [output.node for output in sweep.outputs if output.reduction]
        self.sizes = collections.Counter(each.size for each in facts)
        self.sizes.update(node.abstract.nbytes for node in gathered * 3)
        self.step_seconds = (len(facts) + 4 * len(gathered) + 1) * self.cost.call_seconds
        weights = sum(each.weights for each in facts)  # each step reads them, and writes none
        self.step_seconds += weights * self.cost.byte_seconds(weights, False) / 2
        self.results = sum(output.result.abstract.nbytes for output in sweep.outputs)
        self.elements = max(node.tensor.numel for node in sweep.nodes)
        self.live = self.strip_live = self._live()
        if self.target.writes_to_places:
            self.strip_live = self._live(in_places=True)
        self.along = functools.cache(self._measure)

    def option(self, tile: Tile, keep: bool = True) -> Option:
        """With `keep`, the innermost axis passes halo rows on; the others make bands."""
        if not tile:
            return self._whole()
        cut, along = self.cut(tile, keep), self.along(nesting(tile)[-1])
        # A second band would read the rows that the first has overwritten.
        consumes = keep and len(tile) == 1 and self.target.is_tuned
        return Option(
            tile,
            self.seconds(tile, cut),
            self._memory(tile, cut) + self.cost.footprint(along.whole),
            self.elements * cut.width * cut.tallest,
            along.consumed if consumes else frozenset(),
            cut.width * cut.tallest,
        )

    def _whole(self) -> Option:
        seconds = sum(self.facts(node).seconds for node in self.sweep.nodes)
        seconds += sum(self.facts(r).seconds for _, r in self.sweep.outputs if r)
        memory = self.cost.footprint(self.live, max(self.sizes)) - self.target.stored(self.results)
        return Option({}, seconds, max(0, memory), self.elements)

    def cut(self, tile: Tile, keep: bool) -> Cut:
        labels = nesting(tile)
        parts = {label: min(1, tile[label] / self.sweep.extent(label)) for label in labels}
        steps = math.prod(math.ceil(1 / part) for part in parts.values())
        work = width = 1.0
        for label in labels[:-1] if keep else labels:
            work *= 1 + (math.ceil(1 / parts[label]) - 1) * self.along(label).halo
            width *= min(1, parts[label] + self.along(label).widest)
        if not keep:
            return Cut(steps, work, width)
        along, height = self.along(labels[-1]), parts[labels[-1]]
        depth = math.ceil(along.lag / height) + 1  # the strips that fill the stream
        tallest = min(1, height * math.ceil(depth / RAMP))
        if along.lag <= self.target.overshoot * height:  # the first strip fills it
            tallest = min(1, height + along.lag)
        return Cut(steps, work, width, height, tallest, along.kept, along.halos)

    def seconds(self, tile: Tile, cut: Cut) -> float:
        cost, arithmetic, piece = self.cost, self.arithmetic, cut.width * cut.height
        for label, size in tile.items():
            arithmetic += self.along(label).wasted * (self.sweep.extent(label) // size)
            # Thin strips leave Winograd's tiles part empty.
            for extent, seconds in self.along(label).tiled.items():
                rows = size * extent / self.sweep.extent(label)
                arithmetic += seconds * (cost.tiled_share(rows) / cost.tiled_share() - 1)
        moved = sum(n * size * cost.byte_seconds(size * piece) for size, n in self.sizes.items())
        moved += cut.halos * cost.byte_seconds(max(self.sizes) * piece)
        seconds = cut.work * (arithmetic + moved) + cut.steps * self.step_seconds
        return seconds + self.results * cost.byte_seconds(self.results, False)

    def _memory(self, tile: Tile, cut: Cut) -> int:
        largest = max(self.sizes)
        # Joining kept rows to new ones copies both. A GPU does not, but loses as much to a gap.
        joined = largest if cut.halos or self.target.writes_to_places else 0
        working = (self.strip_live + joined) * cut.tallest + cut.kept
        memory = self.cost.footprint(working * cut.width, largest * cut.width * cut.tallest)
        if self.target.is_lean:  # it holds the rows of two earlier steps as well
            memory += int(2 * cut.kept * cut.width)
        if len(tile) > 1 and not self.target.is_tuned:  # a band's results are made, then joined
            memory += self.target.stored(int(self.results * cut.width))
        return memory

    def tiles(self, label: str, banded: bool) -> list[Tile]:
        """Tiles worth trying that stream along `label`; if `banded`, cut on other axes too."""
        rows = self._sizes(label)
        counts = () if self.target.gains_from_strips else _FEW_STRIPS
        tiles: list[Tile] = [{label: size} for size in self._sizes(label, more_counts=counts)]
        if not banded:
            return tiles
        later = SPATIAL[SPATIAL.index(label) + 1 :] if label in SPATIAL else ()
        others = [other for other in ("N", *later) if self.sweep.crosses(label, other)]
        widths = [[None, *self._widths(other)] for other in others]
        with_bands = (
            {label: size, **{other: n for other, n in zip(others, bands, strict=True) if n}}
            for bands in itertools.product(*widths)
            if any(bands)
            for size in rows[:_HEIGHTS]
        )
        most = max(_FEW_GRAPHS, self.sweep.extent(label))
        return tiles + [tile for tile in with_bands if self._graphs(tile) <= most]

    def _graphs(self, tile: Tile) -> int:
        """About how many different steps it takes, beside those at the borders."""
        uneven = (label for label in tile if not self.along(label).repeats)
        return math.prod(math.ceil(self.sweep.extent(label) / tile[label]) for label in uneven)

    def _widths(self, label: str) -> list[int]:
        """Of bands. In a file they end with its chunks, and are narrow however wide it is."""
        finest = min(max(self.sweep.scales(label).values()), 4)
        widths = self._sizes(label, 1 if label == "N" else _NARROWEST_BAND // finest)[::-1]
        if not self.target.files or label == "N":
            return widths[:_WIDTHS]
        unit, extent = self.along(label).unit, self.sweep.extent(label)
        step = math.lcm(unit, grain(self.sweep, label, self._chunks))
        counts = {math.ceil(extent / width) for width in widths[:_WIDTHS] + _FILE_BANDS}
        even = (math.ceil(extent / count) for count in counts)
        rounded = {-(-n // by) * by for n in even for by in [step if step <= n else unit]}
        return sorted((width for width in rounded if width < extent), reverse=True)

    def _sizes(self, label: str, least: int = 1, more_counts: Sequence[int] = ()) -> list[int]:
        """About a half, a quarter and so on of the extent, in multiples that keep steps equal."""
        extent, unit = self.sweep.extent(label), self.along(label).unit
        if 2 * unit > extent:  # no two steps can be equal, so there must be few
            unit = math.ceil(extent / MAX_UNEQUAL_STEPS)
        counts = [*(2**power for power in range(1, extent.bit_length() + 1)), *more_counts]
        # With this many units, even the coarsest convolution fills Winograd's tiles of four rows.
        fill = math.ceil(4 * extent / min(self.along(label).tiled, default=4 * extent) / unit)
        units = {unit, unit * 2 ** round(math.log2(fill))}
        sizes = {n * math.ceil(extent / count / n) for count in counts for n in units}
        return sorted(size for size in sizes if least <= size < extent)

    def _measure(self, label: str) -> _Along:
        sweep, flows = self.sweep, self.sweep.flows[label]
        rows = {node: self._rows(node, flows[node]) for node in reversed(sweep.nodes)}
        reach = _Reach(sweep, rows)
        lags, extras, halo, kept, work = [0.0], [0.0], 0.0, 0.0, 0.0
        tiled = collections.defaultdict[int, float](float)
        for node, each in rows.items():
            extent, ahead, facts = each.extent, reach.ahead[node], self.facts(node)
            lags.append(ahead / extent)
            extras.append(extra := min(1, (ahead - reach.behind[node]) / extent))
            halo, work = halo + facts.seconds * extra, work + facts.seconds
            if each.is_tiled:
                tiled[extent] += facts.arithmetic
            if (waiting := ahead - reach.read_from.get(node, ahead)) > 0:
                kept += node.abstract.nbytes * min(1, waiting / extent)
        lag, widest = min(1, max(lags)), max(extras)
        halos = sum(arg.abstract.nbytes for r in rows.values() for arg in r.haloed if arg in rows)
        # A result may overwrite a source that is only ever read ahead of the rows written.
        written = max(reach.ahead[node] for node, _ in sweep.outputs)
        uncut = [each.whole for each in rows.values() if each.whole]
        by_rows = (reach.read_from.keys() - sweep.members).difference(*uncut)
        consumed = frozenset(source for source in by_rows if reach.read_from[source] >= written)
        whole = max(each.copied for each in rows.values())
        even = all(each.repeats for each in rows.values())
        wasted = sum(
            self.facts(node).seconds * (hi - lo) / pace / each.extent
            for node, each in rows.items()
            if isinstance(node.callee, Op) and node.callee.computes_halo
            for _, pace, lo, hi in each.reads[:1]
        )
        unit = sweep.unit(label)
        return _Along(
            unit, lag, halo / work, widest, kept, halos, consumed, whole, tiled, even, wasted
        )

    def _live(self, in_places: bool = False) -> int:
        """The most bytes alive at once if the sweep ran whole; or as one step, `in_places`, where
        an activation writes beside its operand."""
        last = {arg: node for node in self.sweep.nodes for arg in node.args}
        outputs = {node for node, _ in self.sweep.outputs}
        spent = dict.fromkeys(self.sweep.nodes, 0)
        live = peak = 0
        for node in self.sweep.nodes:
            facts, grown, freed = self.facts(node), node.abstract.nbytes, spent[node]
            if node in last and node not in outputs:
                spent[last[node]] += grown
            scratch = facts.strip_scratch if in_places else facts.scratch
            added = max(0, grown - freed) if facts.reuses and not in_places else grown
            peak = max(peak, live + scratch + added)
            live += grown - freed
        gathered = (
            self.facts(reduction).scratch if self.target.writes_to_places else node.abstract.nbytes
            for node, reduction in self.sweep.outputs
            if reduction
        )
        return max(peak, live + max(gathered, default=0))
