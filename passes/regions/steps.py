"""What one step of a sweep computes, worked out from the region rules alone."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from anfopt.ir import AbstractTensor, AnfNode, CNode, ValueNode, weight_of
from anfopt.ops import Concat, Need, Op, Piece, Reduction, Slice, piece_of

from .sweep import Sweep

Rows = tuple[int, int]
Ref = tuple[str, int] | AnfNode
"""("kept", i), ("window", i) or ("part", i) within a step; or a constant."""


class Part(NamedTuple):
    """`op` yields rows of `node`: by computing them, or (`moves`) by cutting or joining them."""

    node: CNode
    op: Op
    args: tuple[Ref, ...]
    moves: bool = False


class Recipe(NamedTuple):
    """A step without its position, so that equal steps compare equal."""

    takes: tuple[AbstractTensor, ...]
    """The chunks of rows that the step before it kept."""
    windows: tuple[tuple[AnfNode, int | None, int], ...]
    """Source, axis and size."""
    parts: tuple[Part, ...]
    writes: tuple[tuple[int, Ref], ...]
    """An index into the sweep's outputs, and its strip."""
    keeps: tuple[Ref, ...]


class Step(NamedTuple):
    recipe: Recipe
    starts: tuple[int, ...]
    """The first row of each window."""


class Progress(NamedTuple):
    """How far each node has been computed, and the chunks of its rows that are kept."""

    done: Mapping[CNode, int]
    kept: Mapping[CNode, tuple[Rows, ...]]

    def extrapolated(self, earlier: Progress, steps: int) -> Progress:
        """Where `steps` more steps lead, if each moves as the one from `earlier` did."""
        shift = {node: (row - earlier.done[node]) * steps for node, row in self.done.items()}
        return Progress(
            {node: row + shift[node] for node, row in self.done.items()},
            {n: tuple((a + shift[n], b + shift[n]) for a, b in c) for n, c in self.kept.items()},
        )


class Stream:
    """Makes rows `[lo, hi)` of a sweep's lead along one axis, each row of each node only once."""

    def __init__(self, sweep: Sweep, label: str, lo: int, hi: int, tile: int) -> None:
        self.sweep, self.label, self.tile = sweep, label, tile
        self.axis = {node: sweep.flows[label][node].axis for node in sweep.nodes}
        self.scale = sweep.scales(label)
        self.owned = {node: (self.row(node, lo), self.row(node, hi)) for node, _ in sweep.outputs}
        self.span = self._spans()
        self._stride = {node: max(1, math.ceil(tile * self.scale[node])) for node in self.span}
        self.start = Progress({node: rows[0] for node, rows in self.span.items()}, {})

    def row(self, node: CNode, lead_row: int) -> int:
        """The row of `node` that corresponds to a row of the lead."""
        size = self.sweep.extent(self.label, node)
        if lead_row >= self.sweep.extent(self.label):
            return size
        return min(math.floor(lead_row * self.scale[node]), size)

    def goals(self, lead_row: int) -> dict[CNode, int]:
        return {node: self.row(node, lead_row) for node in self.owned}

    def step(self, progress: Progress, goals: Mapping[CNode, int]) -> tuple[Step, Progress]:
        """The step that computes each node up to its goal, and whatever that needs."""
        pieces = self._pieces(progress, goals)
        done = {**progress.done, **{node: piece.hi for node, piece in pieces.items()}}
        wanted = self._still_wanted(done)
        writer = _Writer(self, progress)
        kept: dict[CNode, dict[Rows, Ref]] = {}
        writes: list[tuple[int, Ref]] = []
        for node in self.span:
            if node in pieces:
                writer.compute(node, pieces[node], progress.done[node])
                writes += self._writes(node, progress.done[node], done[node], writer)
            first = wanted.get(node, done[node])
            if first < done[node] and (chunks := writer.keep(node, first, self._stride[node])):
                kept[node] = chunks
        step = writer.step(writes, [ref for chunks in kept.values() for ref in chunks.values()])
        return step, Progress(done, {node: tuple(chunks) for node, chunks in kept.items()})

    def _inner_needs(self, node: CNode, piece: Piece) -> list[tuple[CNode, Need]]:
        return [
            (arg, need)
            for arg, need in zip(node.args, piece.needs, strict=True)
            if need and need.lo < need.hi and isinstance(arg, CNode) and arg in self.axis
        ]

    def _spans(self) -> dict[CNode, Rows]:
        """The rows of each node that are needed at all."""
        spans = {node: rows for node, rows in self.owned.items() if rows[0] < rows[1]}
        for node in reversed(self.sweep.nodes):
            if node in spans:
                piece = piece_of(node, self.axis[node], *spans[node])
                for arg, need in self._inner_needs(node, piece):
                    lo, hi = spans.get(arg, (need.lo, need.hi))
                    spans[arg] = min(lo, need.lo), max(hi, need.hi)
        return {node: spans[node] for node in self.sweep.nodes if node in spans}

    def _pieces(self, progress: Progress, goals: Mapping[CNode, int]) -> dict[CNode, Piece]:
        """From the outputs backwards, each piece raises the goals of its operands."""
        goals, pieces = dict(goals), {}
        for node, (_, end) in reversed(self.span.items()):
            goal = min(goals.get(node, 0), end)
            if goal > progress.done[node]:
                pieces[node] = piece_of(node, self.axis[node], progress.done[node], goal)
                for arg, need in self._inner_needs(node, pieces[node]):
                    goals[arg] = max(goals.get(arg, 0), need.hi)
        return pieces

    def _still_wanted(self, done: Mapping[CNode, int]) -> dict[CNode, int]:
        """The first row of each node that a later step will read."""
        wanted: dict[CNode, int] = {}
        for node, (_, end) in self.span.items():
            if done[node] < end:
                rest = piece_of(node, self.axis[node], done[node], end)
                for arg, need in self._inner_needs(node, rest):
                    wanted[arg] = min(wanted.get(arg, need.lo), need.lo)
        return wanted

    def _writes(self, node: CNode, lo: int, hi: int, writer: _Writer) -> list[tuple[int, Ref]]:
        """The new rows go to each output of the node, but for halo rows, which a neighbour owns."""
        first, last = self.owned.get(node, (0, 0))
        lo, hi = max(lo, first), min(hi, last)
        if lo >= hi:
            return []
        strip, writes = writer.rows(node, lo, hi), []
        for index, (made, reduction) in enumerate(self.sweep.outputs):
            if made is node and not reduction:
                writes.append((index, strip))
            elif made is node and reduction:
                op, _ = partial(reduction, self.axis[node])
                writes.append((index, writer.add(Part(reduction, op, (strip,)))))
        return writes


def partial(reduction: CNode, axis: int) -> tuple[Op, Op | None]:
    """What to compute of each strip along `axis`, and what to apply to the joined results."""
    op = reduction.callee
    assert isinstance(op, Reduction)
    return op.partial(reduction.args[0].tensor) if axis in op.axes else (op, None)


class _Writer:
    """Collects the parts of one step, and knows which value holds which rows of each node."""

    def __init__(self, stream: Stream, progress: Progress) -> None:
        self.axis = stream.axis
        self.parts: dict[Part, Ref] = {}
        self.reads: dict[tuple[AnfNode, Need | None], Ref] = {}
        self.chunks: dict[CNode, dict[Rows, Ref]] = {node: {} for node in stream.span}
        takes: list[AbstractTensor] = []
        for node, chunks in progress.kept.items():
            for lo, hi in chunks:
                self.chunks[node][lo, hi] = ("kept", len(takes))
                takes.append(node.tensor.resized(self.axis[node], hi - lo))
        self.takes = tuple(takes)

    def add(self, part: Part) -> Ref:
        """Equal parts are computed once."""
        return self.parts.setdefault(part, ("part", len(self.parts)))

    def step(self, writes: list[tuple[int, Ref]], keeps: list[Ref]) -> Step:
        windows = tuple((source, n and n.axis, n.hi - n.lo if n else 0) for source, n in self.reads)
        recipe = Recipe(self.takes, windows, tuple(self.parts), tuple(writes), tuple(keeps))
        return Step(recipe, tuple(need.lo if need else 0 for _, need in self.reads))

    def compute(self, node: CNode, piece: Piece, first: int) -> None:
        args = tuple(
            self._operand(arg, need)
            for arg, need in zip(node.args, piece.needs, strict=True)
            if need is None or need.lo < need.hi
        )
        made = self.add(Part(node, piece.op, args))
        self.chunks[node][first, piece.hi] = self._cut(
            node, made, (piece.lo, piece.hi), first, piece.hi
        )

    def rows(self, node: CNode, lo: int, hi: int) -> Ref:
        """One value with these rows, which may lie in several chunks."""
        parts = tuple(
            self._cut(node, ref, rows, lo, hi)
            for rows, ref in self.chunks[node].items()
            if rows[0] < hi and lo < rows[1]
        )
        return parts[0] if len(parts) == 1 else self._join(node, parts)

    def keep(self, node: CNode, first: int, stride: int) -> dict[Rows, Ref]:
        """The rows from `first` on, in chunks of at most a step's worth.

        Chunks move through the steps uncopied. One that is kept only in part is copied, so that
        the rest of it can be freed.
        """
        kept: dict[Rows, Ref] = {}
        for (lo, hi), ref in self.chunks[node].items():
            if lo < first < hi:
                ref, lo = self._join(node, (self._cut(node, ref, (lo, hi), first, hi),)), first
            for end in reversed(range(hi, lo, -stride)) if first < hi else ():
                rows = max(lo, end - stride), end
                kept[rows] = self._cut(node, ref, (lo, hi), *rows)
        return kept

    def _operand(self, arg: AnfNode, need: Need | None) -> Ref:
        if need and isinstance(arg, CNode) and arg in self.axis:
            return self.rows(arg, need.lo, need.hi)
        if need is None and (isinstance(arg, ValueNode) or weight_of(arg)):
            return arg
        return self.reads.setdefault((arg, need), ("window", len(self.reads)))

    def _cut(self, node: CNode, ref: Ref, rows: Rows, lo: int, hi: int) -> Ref:
        """The part of `[lo, hi)` that lies in a value which holds `rows`."""
        lo, hi = max(lo, rows[0]), min(hi, rows[1])
        if (lo, hi) == rows:
            return ref
        op = Slice(self.axis[node], lo - rows[0], hi - rows[0])
        return self.add(Part(node, op, (ref,), moves=True))

    def _join(self, node: CNode, parts: tuple[Ref, ...]) -> Ref:
        return self.add(Part(node, Concat(self.axis[node]), parts, moves=True))
