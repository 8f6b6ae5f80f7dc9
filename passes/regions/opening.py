"""The steps of a sweep along an axis of any extent: fill, steady steps, drain, and the whole.

The fill and the steady step are those of a sweep so long that neither meets its end. The drain
cannot be cut by the region rules, since its extents are not known. It applies each node's own
operator to the rest of its operands instead, and drops the rows that the false border has spoilt.
"""

from __future__ import annotations

from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from anfopt.errors import IRError, ShapeError
from anfopt.ir import AbstractTensor, AnfNode, CNode, Parameter, ValueNode, weight_of
from anfopt.ops import Concat, Pad, Piece, Refusal, piece_of

from .axes import Flow
from .schedule import Run
from .steps import Part, Progress, Recipe, Ref, Step, Stream, partial
from .sweep import Output, Sweep

_FAR = 256
"""An operator that slides alike this many periods from its border is taken to do so anywhere."""

_MAX_DOUBLINGS = 24


class Opened(NamedTuple):
    """The four runs of an OpenLoop, and the least extent of each source that its drain reads."""

    runs: tuple[Run, Run, Run, Run]
    least: tuple[int, ...]


def slides(node: CNode, flow: Flow) -> bool:
    """Whether the node does the same at every place along the axis, whatever the extent."""
    read, made = _pace(flow).as_integer_ratio()
    args = [
        Parameter("", _longer(edge.arg, edge.axis, 2 * _FAR * read))
        if edge.axis is not None
        else edge.arg
        for edge in flow.edges
    ]
    try:
        long = node.like(node.callee, args)
        if long.abstract != _longer(node, flow.axis, 2 * _FAR * made):
            return False
        row = _FAR * made
        here, there = (piece_of(long, flow.axis, lo, lo + made) for lo in (row, row + made))
    except (ShapeError, Refusal):
        return False
    moved = tuple(n and n._replace(lo=n.lo + read, hi=n.hi + read) for n in here.needs)
    return (here.op, moved) == (there.op, there.needs)


def opened(sweep: Sweep, label: str, tile: int, keep: bool) -> Opened:
    """For a sweep at its largest whose nodes all slide. `tile` is a multiple of its unit."""
    first = sweep.unit(label)
    for _ in range(_MAX_DOUBLINGS):
        # The fill grows until the step after it is clear of the padding.
        long = _Lengthened(sweep, label, 4 * (first + tile))
        if found := _opened(long, label, first, tile, keep):
            return long.shortened(found)
        first *= 2
    raise IRError(f"the strips that end at {sweep.lead.name!r} never become equal")


def _pace(flow: Flow) -> Fraction:
    return Fraction(next((edge.pace for edge in flow.edges if edge.axis is not None), 1))


def _longer(node: AnfNode, axis: int, rows: int | Fraction) -> AbstractTensor:
    return node.tensor.resized(axis, node.tensor.sizes[axis] + int(rows))


class _Lengthened:
    """A copy of a sweep with `rows` more of its lead."""

    def __init__(self, short: Sweep, label: str, rows: int) -> None:
        self.short, self.label, self.rows = short, label, rows
        self.old: dict[AnfNode, AnfNode] = {}
        new: dict[tuple[AnfNode, int | None], AnfNode] = {}
        flows: dict[CNode, Flow] = {}
        for node in short.nodes:
            flow, added = short.flows[label][node], rows * short.scales(label)[node]
            for arg, axis, pace, *_ in flow.edges:
                if axis is not None and (arg, axis) not in new:  # a source, along that axis
                    new[arg, axis] = Parameter(arg.name, _longer(arg, axis, added * pace))
                    self.old[new[arg, axis]] = arg
            edges = tuple(e._replace(arg=new.get((e.arg, e.axis), e.arg)) for e in flow.edges)
            twin = node.like(node.callee, [e.arg for e in edges], _longer(node, flow.axis, added))
            new[node, flow.axis], self.old[twin], flows[twin] = twin, node, Flow(flow.axis, edges)
        twins = dict(zip(short.nodes, flows, strict=True))
        outputs = tuple(Output(twins[node], reduction) for node, reduction in short.outputs)
        self.sweep = Sweep(tuple(flows), outputs, {label: flows})

    def largest(self, node: AnfNode, axis: int) -> int:
        """The extent that it has in the sweep itself."""
        return self.old[node].tensor.sizes[axis]

    def shortened(self, found: Opened) -> Opened:
        """In terms of the sweep's own nodes."""
        nodes = dict(zip(self.sweep.nodes, self.short.nodes, strict=True))

        def run(long: Run) -> Run:
            windows = tuple((self.old.get(w[0], w[0]), *w[1:]) for w in long.recipe.windows)
            parts = tuple(p._replace(node=nodes.get(p.node, p.node)) for p in long.recipe.parts)
            return long._replace(recipe=long.recipe._replace(windows=windows, parts=parts))

        fill, steady, drain, whole = map(run, found.runs)
        return Opened((fill, steady, drain, whole), found.least)


def _opened(long: _Lengthened, label: str, first: int, tile: int, keep: bool) -> Opened | None:
    """None unless the steps are steady once the lead has `first` rows."""
    sweep = long.sweep
    end = sweep.extent(label)
    stream = Stream(sweep, label, 0, end, tile)
    steps: list[Step] = []
    states = [stream.start]
    for lo, hi in zip(
        (0, first, first + tile), (first, first + tile, first + 2 * tile), strict=True
    ):
        mine = stream if keep else Stream(sweep, label, lo, hi, tile)
        step, state = mine.step(states[-1] if keep else mine.start, mine.goals(hi))
        steps.append(step)
        states.append(state)
    fill, steady, again = steps
    filled, later, latest = states[1:]
    stride = {node: int(tile * scale) for node, scale in sweep.scales(label).items()}
    moves = all(
        [filled.done.get(node), latest.done.get(node)] == [row - stride[node], row + stride[node]]
        for node, row in later.done.items()
    )
    strides = _source_strides(sweep, label, stride)
    paces = tuple(b - a for a, b in zip(steady.starts, again.starts, strict=False))
    moves &= paces == tuple(strides.get(source, 0) for source, _, _ in steady.recipe.windows)
    if steady.recipe != again.recipe or not moves or len(later.done) < len(sweep.nodes):
        return None

    written = {
        node: filled.done[node] if keep else stream.row(node, first) for node in stream.owned
    }
    before = filled if keep else Stream(sweep, label, first, end, tile).start
    drain = _Rest(sweep, label, before, written)
    least = _least(sweep, label, drain, filled, fill)
    reads = [(source, axis) for source, axis, _ in drain.windows if axis is not None]
    count = min((long.largest(*read) - least[read[0]]) // strides[read[0]] for read in reads)
    most = _most(long, reads, least, strides, tile // sweep.unit(label))

    whole = _Rest(sweep, label, Progress(dict.fromkeys(sweep.nodes, 0), {}), None)
    runs = (
        Run(fill.recipe, fill.starts, (0,) * len(fill.starts)),
        Run(steady.recipe, steady.starts, paces, max(count, 1)),
        drain.run(most, strides, 1),
        whole.run({s: min(most[s], long.largest(s, axis)) for s, axis in reads}, {}, 0),
    )
    return Opened(runs, tuple(least.get(source, 0) for source, _, _ in drain.windows))


def _source_strides(sweep: Sweep, label: str, stride: Mapping[CNode, int]) -> dict[AnfNode, int]:
    return {
        edge.arg: int(stride[node] * edge.pace)
        for node in sweep.nodes
        for edge in sweep.flows[label][node].edges
        if edge.axis is not None and edge.arg not in sweep.members
    }


def _most(
    long: _Lengthened,
    reads: list[tuple[AnfNode, int]],
    least: Mapping[AnfNode, int],
    strides: Mapping[AnfNode, int],
    units: int,
) -> dict[AnfNode, int]:
    """Extents of the sources that go together, and at which one more steady step would fit.

    They bound both the drain and the whole. They differ from the largest by whole units.
    """
    spare = min(
        (long.largest(source, axis) - least[source] - strides[source]) // (strides[source] // units)
        for source, axis in reads
    )
    return {s: long.largest(s, axis) - spare * (strides[s] // units) for s, axis in reads}


def _least(
    sweep: Sweep, label: str, drain: _Rest, filled: Progress, fill: Step
) -> dict[AnfNode, int]:
    """The extent of each value at which the fill is clear of the end, and the drain has rows."""
    least: dict[AnfNode, int] = {node: row + 1 for node, row in filled.done.items()}
    for (source, axis, size), start in zip(fill.recipe.windows, fill.starts, strict=True):
        if axis is not None:
            least[source] = max(least.get(source, 0), start + size)
    for node in reversed(sweep.nodes):
        flow, extent = sweep.flows[label][node], sweep.extent(label, node)
        read, made = _pace(flow).as_integer_ratio()
        periods = (extent - least[node]) // made
        top, bottom = (piece_of(node, flow.axis, row, row + 1) for row in (0, extent - 1))
        borders = zip(top.needs, bottom.needs, drain.pieces[node].needs, strict=True)
        for arg, (at_top, at_bottom, rest) in zip(node.args, borders, strict=True):
            if at_top and at_bottom and rest:
                size = arg.tensor.sizes[rest.axis]
                # A reflection reads rows that lie some way from either border.
                reach = max(at_top.hi, size - at_bottom.lo)
                least[arg] = max(least.get(arg, 0), size - periods * read, rest.lo + reach)
    return least


class _Rest:
    """The step that makes all rows from `progress` on, and writes those from `written` on.

    With nothing `written`, it starts at the true border, and is the unsplit sweep.
    """

    def __init__(
        self, sweep: Sweep, label: str, progress: Progress, written: Mapping[CNode, int] | None
    ) -> None:
        self.flows = sweep.flows[label]
        self.windows: dict[tuple[AnfNode, int | None, int], Ref] = {}
        """By source, axis and first row."""
        self.parts: dict[Part, Ref] = {}
        self.pieces: dict[CNode, Piece] = {}
        self.takes: list[AbstractTensor] = []
        self.chunks: dict[CNode, list[tuple[int, Ref]]] = {node: [] for node in sweep.nodes}
        """The values that hold a node's rows, one after the other, each with its first row."""
        for node, kept in progress.kept.items():
            for lo, hi in kept:
                self.chunks[node].append((lo, ("kept", len(self.takes))))
                self.takes.append(node.tensor.resized(self.flows[node].axis, hi - lo))
        for node in sweep.nodes:
            self._compute(node, progress.done[node], is_whole=written is None)
        self.writes: list[tuple[int, Ref]] = []
        for index, (node, reduction) in enumerate(sweep.outputs):
            strip = self._rows_from(node, written[node] if written else 0)
            if reduction:
                op, _ = partial(reduction, self.flows[node].axis)
                strip = self._add(Part(reduction, op, (strip,)))
            self.writes.append((index, strip))

    def run(self, ends: Mapping[AnfNode, int], strides: Mapping[AnfNode, int], times: int) -> Run:
        """For sources with these extents."""
        windows = tuple(
            (source, axis, 0 if axis is None else ends[source] - start)
            for source, axis, start in self.windows
        )
        recipe = Recipe(tuple(self.takes), windows, tuple(self.parts), tuple(self.writes), ())
        starts = tuple(start for _, _, start in self.windows)
        return Run(recipe, starts, tuple(strides.get(s, 0) for s, _, _ in windows), times)

    def _compute(self, node: CNode, done: int, is_whole: bool) -> None:
        flow = self.flows[node]
        read, made = _pace(flow).as_integer_ratio()
        periods = 0
        if not is_whole:  # it starts in phase, and no later than the first row that it needs
            piece = self.pieces[node] = piece_of(node, flow.axis, done, done + 1)
            periods = min(done // made, *(need.lo // read for need in piece.needs if need))
        args = tuple(self._operand(edge.arg, edge.axis, periods * read) for edge in flow.edges)
        result = self._add(Part(node, node.callee, args))  # type: ignore[arg-type]
        self.chunks[node].append((done, self._moved(node, result, periods * made - done)))

    def _operand(self, arg: AnfNode, axis: int | None, start: int) -> Ref:
        if isinstance(arg, CNode) and arg in self.chunks:
            return self._rows_from(arg, start)
        if axis is None and (isinstance(arg, ValueNode) or weight_of(arg)):
            return arg
        key = arg, axis, 0 if axis is None else start
        return self.windows.setdefault(key, ("window", len(self.windows)))

    def _rows_from(self, node: CNode, start: int) -> Ref:
        """Zeros stand for rows that were not kept. They reach only rows that are dropped."""
        chunks = self.chunks[node]
        first = max((i for i, (lo, _) in enumerate(chunks) if lo <= start), default=0)
        (lo, head), *others = chunks[first:]
        parts = (self._moved(node, head, lo - start), *(ref for _, ref in others))
        if len(parts) == 1:
            return parts[0]
        return self._add(Part(node, Concat(self.flows[node].axis), parts, moves=True))

    def _moved(self, node: CNode, ref: Ref, rows: int) -> Ref:
        """With so many rows more at its start, or fewer."""
        after = [(0, 0)] * (node.tensor.rank - self.flows[node].axis - 1)
        return self._add(Part(node, Pad(((rows, 0), *after)), (ref,), moves=True)) if rows else ref

    def _add(self, part: Part) -> Ref:
        return self.parts.setdefault(part, ("part", len(self.parts)))
