"""How far each node has come after any number of ticks, and which of its rows are still wanted.

A tick is one row of the input or, of several inputs, the fewest rows that go together. A row is
made as soon as it is determined: it exists and has that value however the recording goes on, and
if it ends now.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from ..ir import (
    Abstract,
    AbstractTensor,
    AnfNode,
    CNode,
    FuncGraph,
    MakeTuple,
    Parameter,
    ShapeError,
)
from ..ops import Upsample, evaluate
from ..ops.endless import first_row, only_moves
from .layers import Layer, Layers

Counts: TypeAlias = dict[AnfNode, Any]
"""A number of rows for each layer, or an array of them."""

Twin: TypeAlias = Mapping[AnfNode, AnfNode]
"""The nodes that depend on time, typed for another length."""

_FAR = 1 << 30
"""A row that no border reaches."""

_BLOCK = 4096
"""How many ticks are worked out at once."""


class Frontier(NamedTuple):
    """The rows `[first, done)` that are held of each kept layer, and how many each output has."""

    held: tuple[tuple[int, int], ...]
    given: tuple[int, ...]


class Timeline(Layers):
    """`graph` is for a recording of `length` ticks. Everything repeats after `period` ticks."""

    def __init__(self, graph: FuncGraph, inputs: Mapping[Parameter, Layer], length: int) -> None:
        super().__init__(graph, inputs, length)
        self.graph, self.inputs = graph, list(inputs)
        self.kept = [node for node, layer in self.growing.items() if layer.is_kept]
        self.period = math.lcm(*(layer.rate.denominator for layer in self.growing.values()))
        self._waits = np.zeros(self.period, int)
        """By the remainder of a length: the ticks until one at which the recording can end."""
        self.spare = 0
        """The ticks that each layer holds at least, for an ending that reflects them."""

    def rule_out_lengths(self) -> None:
        """Take it that no recording ends where a skip would not fit. That frees rows sooner."""
        ticks = np.arange(2 * self.period)
        counts, fits = self.extents(ticks), np.ones(len(ticks), bool)
        for node, layer in self.growing.items():
            for reach in layer.reaches:
                fits &= reach.extent(counts[reach.source]) == counts[node]
        ends, starts = ticks[fits], ticks[: self.period]
        self._waits = ends[np.searchsorted(ends, starts)] - starts

    def at(self, length: int) -> Twin:
        """Raises ShapeError if the model cannot take so many ticks."""
        twin: dict[AnfNode, AnfNode] = {}
        for x in self.inputs:
            axis, rate, *_ = self.growing[x]
            twin[x] = Parameter(x.name, x.tensor.resized(axis, int(length * rate)))
        for node in self.graph.cnodes():
            if node in self.growing or node in self.cuts:
                axis = self.cuts[node] if node in self.cuts else self.growing[node].axis
                twin[node] = self.stretched(node, axis, twin)
        return twin

    def extents(self, ticks: Any) -> Counts:
        """The rows of a recording that ends then, or as soon afterwards as it can."""
        counts: Counts = {}
        ticks = ticks + self._waits[ticks % self.period]
        for node, layer in self.growing.items():
            each = [reach.extent(counts[reach.source]) for reach in layer.reaches]
            counts[node] = functools.reduce(np.maximum, each or [ticks * int(layer.rate)])
        return counts

    def determined(self, ticks: Any) -> Counts:
        done: Counts = {}
        for node, extent in self.extents(ticks).items():
            layer = self.growing[node]
            rows = extent if layer.reaches else ticks * int(layer.rate)
            for reach in layer.reaches:
                there = done[reach.source]
                rows = np.minimum(rows, reach.ready(there) * (there >= reach.least))
            for source, count in layer.ends.heads.items():
                rows = rows * (done[source] >= count)
            done[node] = np.maximum(rows, 0) * (ticks > 0)
        return done

    def frontier(self, ticks: int, length: int | None = None) -> Frontier:
        """Once the `length` is known, further ticks stand for the padding after it."""
        done, extents = self.determined(ticks), self.extents(length or ticks)
        done = {node: max(0, min(rows, extents[node])) for node, rows in done.items()}
        first = self._wanted(done, extents)
        held = tuple((int(first[node]), int(done[node])) for node in self.kept)
        return Frontier(held, tuple(int(done[node]) for node in self.graph.outputs))

    def _wanted(self, done: Counts, extents: Counts) -> Counts:
        """The first row of each layer that may still be read."""
        first = dict(done)
        for node, layer in reversed(self.growing.items()):
            row = done[node] if layer.is_kept else first[node]
            reads = [(x, extents[x] - count) for x, count in layer.ends.tails.items()]
            reads += [(node, row - math.ceil(self.spare * layer.rate))] if layer.is_kept else []
            for reach in layer.reaches:
                reads += [(reach.source, lo := reach.lo(row))]
                reads += [(reach.source, extents[reach.source] - reach.back)]
                reads += [(x, 0) for x in layer.ends.heads if lo < 0]
            for source, lo in reads:
                first[source] = max(0, min(first[source], lo))
        return first

    @functools.cached_property
    def settled(self) -> int:
        """The ticks after which nothing is read of the start, so that steps repeat."""

        def is_settled(ticks: int) -> bool:
            return all(self._wanted(self.determined(ticks), self.extents(ticks)).values())

        most = 1
        while not is_settled(most):
            most *= 2
        return bisect.bisect_left(range(most), True, most // 2, key=is_settled)

    def given(self, stop: int) -> np.ndarray[Any, Any]:
        """For each output, the rows that it has after each number of ticks below `stop`."""
        blocks = (np.arange(lo, min(lo + _BLOCK, stop)) for lo in range(0, stop, _BLOCK))
        done = map(self.determined, blocks)
        return np.hstack([[each[node] for node in self.graph.outputs] for each in done])

    def difference(self, other: Timeline) -> AnfNode | None:
        """The first node that does something else in `other`, other than at the recording's end."""
        pairs = zip(self._conduct(), other._conduct(), strict=False)
        for (node, mine, values), (_, theirs, others) in pairs:
            if mine != theirs or not all(map(_are_equal, values, others)):
                return node
        return None if len(self.kept) == len(other.kept) else self.graph.outputs[0]

    def misfit(self, other: Timeline) -> AnfNode | None:
        """A node whose length in `other` is not what this timeline says."""
        try:
            twin = self.at(other.length)
        except ShapeError:
            return self.graph.outputs[0]
        mine, theirs = ([*each.kept, *each.graph.outputs] for each in (self, other))
        pairs = zip(mine, theirs, strict=False)
        return next((a for a, b in pairs if twin[a].abstract != b.abstract), None)

    def _conduct(self) -> Iterator[tuple[AnfNode, Hashable, list[Any]]]:
        """Each node that computes and each output, with what it reads far from the ends, and its
        `_constants`. Last, the values other than 0 that anything pads with."""
        numbers = {node: number for number, node in enumerate(self.kept)}

        def reads(node: AnfNode, row: int) -> frozenset[tuple[int, int]]:
            if node in numbers:
                return frozenset([(numbers[node], row)])
            return operands(node, row)

        def operands(node: AnfNode, row: int) -> frozenset[tuple[int, int]]:
            reaches = self.growing[node].reaches
            return frozenset().union(*(reads(each.source, int(each.lo(row))) for each in reaches))

        for node, layer in self.growing.items():
            if isinstance(node, CNode) and (layer.is_kept or not only_moves(node.callee)):
                kind = "Resize" if isinstance(node.callee, Upsample) else node.type_name
                yield node, (kind, operands(node, _FAR)), self._constants(node)
        for node in self.graph.outputs:
            yield node, reads(node, _FAR), []
        paddings = (layer.padding for layer in self.growing.values())
        yield node, frozenset(repr(each.value) for each in paddings if each and each.value), []

    def _constants(self, node: CNode) -> list[Any]:
        """The values that it reads beside the recording, where other inputs are all ones."""
        layer, args = self.growing[node], list[AnfNode]()
        for index, x in enumerate(node.args):
            if x not in self.growing and x not in self._ends:
                axis = layer.spread.get(index)
                args.append(x if axis is None else first_row(x, axis, lambda x: x))
        others = [x for x in self.graph.parameters if x not in self.growing]
        ones = [_ones(x.abstract) for x in others]
        return [*evaluate(FuncGraph("", others, CNode(MakeTuple(), args)), ones)]


def _ones(like: Abstract) -> Any:
    return torch.ones(like.sizes, dtype=like.dtype) if isinstance(like, AbstractTensor) else 1


def _are_equal(a: Any, b: Any) -> bool:
    """But for rounding: a constant may be folded at one length and not at another."""
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return repr(a) == repr(b)
    is_alike = (a.shape, a.dtype) == (b.shape, b.dtype)
    return is_alike and (a.equal(b) or a.allclose(b, 1e-6, 0, equal_nan=True))
