"""Follows time through a graph of one length: which nodes grow with it, and what they read."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from ..errors import ModelError
from ..ir import AbstractTensor, AnfNode, CNode, FuncGraph, MakeTuple, Parameter, ShapeError
from ..ops import Op, Piece, Refusal
from ..ops.endless import Padding, is_uniform, next_piece, only_moves, padding_of, stretched
from .reach import Probe, Reach


class TooShortError(ModelError):
    """Time has shrunk to one row, so what the model does along it cannot be seen."""


class CutError(ModelError):
    """A slice keeps little of the recording. In a longer one it may prove to be a crop."""

    cut: CNode


class Ends(NamedTuple):
    """How many of the first, and of the last rows of growing nodes something is made of."""

    heads: Mapping[AnfNode, int] = {}
    tails: Mapping[AnfNode, int] = {}

    def joined(self, other: Ends) -> Ends:
        pairs = zip(self, other, strict=True)
        return Ends(*({x: max(a.get(x, 0), b.get(x, 0)) for x in (*a, *b)} for a, b in pairs))


class Layer(NamedTuple):
    """A node that has `rate` rows along `axis` for each tick of the recording."""

    axis: int
    rate: Fraction
    reaches: tuple[Reach, ...] = ()
    padding: Padding | None = None
    is_kept: bool = True
    """If not, its rows are made from those of its operands whenever they are read."""
    ends: Ends = Ends()
    """What its own first and last rows read besides, as when a first frame is repeated."""
    spread: Mapping[int, int] = {}
    """The operands that are the same at all times, with the axis along which they are."""


class Layers:
    """`growing` has a layer for each node that grows with the recording, in order. `cuts` have the
    axis of each node that takes a few rows from an end of one. Raises ModelError, naming the first
    node that a stream cannot compute."""

    def __init__(self, graph: FuncGraph, inputs: Mapping[Parameter, Layer], length: int) -> None:
        self.length = length
        self.growing: dict[AnfNode, Layer] = dict(inputs.items())
        self.cuts: dict[CNode, int] = {}
        self._users = collections.Counter(x for node in graph.cnodes() for x in set(node.args))
        self._ends: dict[AnfNode, Ends] = {}
        """For the cuts, and for what is computed from them alone."""
        for node in graph.cnodes():
            try:
                if node is not graph.output or not isinstance(node.callee, MakeTuple):
                    self._follow(node)
            except (Refusal, ShapeError) as error:
                raise self._refusal(node, str(error)) from error
        for output in graph.outputs:
            if output not in self.growing:
                raise self._refusal(output, "this output does not grow with the recording")

    def stretched(self, node: CNode, axis: int, new: Mapping[AnfNode, AnfNode]) -> CNode:
        """`node`, whose time lies along `axis`, with the `new` operands for those that grow."""
        args = [new.get(arg, arg) for arg in node.args]
        first = next(arg for arg in node.args if arg in self.growing)
        source = self.growing[first]
        for index, along in self._spread(node, axis).items():
            rows = new[first].tensor.sizes[source.axis]
            args[index] = Parameter("", args[index].tensor.resized(along, rows))
        inputs = [arg.abstract for arg in args]
        return node.like(stretched(node, axis, inputs, source.rate * self.length), args)

    def _refusal(self, node: AnfNode, reason: str) -> ModelError:
        if not self.cuts:
            return ModelError(f"{refused(node)}: {reason}")
        error = CutError(f"{refused(node)}: {reason}")
        error.cut = max(self.cuts, key=lambda cut: cut.tensor.sizes[self.cuts[cut]])
        return error

    def _follow(self, node: CNode) -> None:
        sources = {i: arg for i, arg in enumerate(node.args) if arg in self.growing}
        ends = Ends()
        for arg in node.args:
            ends = ends.joined(self._ends[arg]) if arg in self._ends else ends
        if not sources:
            self._ends |= {node: ends} if any(ends) else {}
            return
        axis, piece = self._axis(node, sources)
        pace = Fraction(piece.pace)

        def longer(rows: int) -> CNode:
            new: dict[AnfNode, AnfNode] = {}
            for x in sources.values():
                along = self.growing[x].axis
                new[x] = Parameter("", x.tensor.resized(along, x.tensor.sizes[along] + rows))
            return self.stretched(node, axis, new)

        if (long := longer(pace.numerator)).abstract == node.abstract:
            self._cut(node, long, axis)
            return
        if node.tensor.sizes[axis] < 2:
            raise TooShortError(f"{refused(node)}: it makes one row of the whole recording")
        rate, *others = {self.growing[x].rate / pace for x in sources.values()}
        if others:
            raise Refusal("its operands grow at different rates")
        if any(ends):
            self._require_at_ends(node, longer(pace.numerator * sum(node.tensor.sizes)), axis)
        padding = padding_of(node, axis)
        probe = Probe(longer, axis, pace, padding)
        reaches = tuple(probe.reach(index, x) for index, x in sources.items())
        is_kept, spread = self._is_kept(node, [*sources.values()]), self._spread(node, axis)
        self.growing[node] = Layer(axis, rate, reaches, padding, is_kept, ends, spread)

    def _is_kept(self, node: CNode, sources: Sequence[AnfNode]) -> bool:
        """An activation at a fork is made again too: its operand is held for the other branch."""
        op = node.callee
        assert isinstance(op, Op)
        is_at_fork = len(sources) == 1 and self._users[sources[0]] > 1
        return not only_moves(op) and not (op.is_elementwise and is_at_fork)

    def _axis(self, node: CNode, sources: Mapping[int, AnfNode]) -> tuple[int, Piece]:
        """The axis of the result whose rows read rows along the time of every source."""
        reason = "it needs the whole recording"
        if not isinstance(node.abstract, AbstractTensor):
            raise Refusal(f"{reason} ({node.type_name} has no region rule)")
        for axis in range(node.tensor.rank):
            try:
                piece = next_piece(node, axis, 0, 1)
            except Refusal as refusal:
                if axis == self.growing[next(iter(sources.values()))].axis:
                    reason += f" ({refusal})"
                continue
            needs = ((piece.needs[i], self.growing[x].axis) for i, x in sources.items())
            if all(need and need.axis == along for need, along in needs):
                return axis, piece
        raise Refusal(reason)

    def _cut(self, node: CNode, long: CNode, axis: int) -> None:
        if len(node.args) > 1 or not getattr(node.callee, "rearranges", False):
            raise Refusal("it makes as many rows of a recording of any length")
        (x,), rows = node.args, node.tensor.sizes[axis]
        (need,), (later,) = (next_piece(each, axis, 0, rows).needs for each in (node, long))
        assert need is not None
        from_end = x.tensor.sizes[need.axis] - need.lo
        self._ends[node] = Ends(heads={x: need.hi}) if need == later else Ends(tails={x: from_end})
        self.cuts[node] = axis

    def _require_at_ends(self, node: CNode, long: CNode, axis: int) -> None:
        """Rows in the middle may read nothing of the ends, and the first ones not the last."""
        middle = long.tensor.sizes[axis] // 2
        inside, early = (next_piece(long, axis, lo, middle + 1).needs for lo in (middle, 0))
        for arg, *needs in zip(node.args, inside, early, strict=True):
            is_read, is_read_early = (need is None or need.lo < need.hi for need in needs)
            if arg in self._ends and (is_read or (is_read_early and self._ends[arg].tails)):
                raise Refusal(f"it reads {arg.name!r}, which is taken from an end of the recording")

    def _spread(self, node: CNode, axis: int) -> Mapping[int, int]:
        if node in self.growing:
            return self.growing[node].spread
        spread, rows = {}, node.tensor.sizes[axis]
        for index, need in enumerate(next_piece(node, axis, 0, 1).needs):
            x = node.args[index]
            if need and x not in self.growing and x.tensor.sizes[need.axis] == rows:
                if not is_uniform(x, need.axis):
                    raise Refusal(f"it reads {x.name!r}, which depends on the position in time")
                spread[index] = need.axis
        return spread


def refused(node: AnfNode) -> str:
    kind = node.type_name if isinstance(node, CNode) else "the value"
    return f"{kind} {node.name!r} cannot run live"
