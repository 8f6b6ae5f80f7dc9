"""Where the values of a placed graph lie, and which boxes of them each rank needs."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from anfopt.ir import AbstractTensor, AnfNode, CNode, FuncGraph
from anfopt.ops import Concat, Foreign, Loop, Pointwise, Slice
from anfopt.ops.base import put
from anfopt.ops.collectives import REDUCIBLE
from anfopt.target.devices import rank_of

MAX_NESTING = 8
"""Deeper concats of slices of concats are computed, like any other node."""

Box: TypeAlias = tuple[tuple[int, int], ...]
"""Rows `[lo, hi)` along each axis."""


class Leaf(NamedTuple):
    node: AnfNode
    box: Box


class Join(NamedTuple):
    axis: int
    parts: tuple[Leaf | Join, ...]


Tree: TypeAlias = Leaf | Join


def whole(node: AnfNode) -> Box:
    return tuple((0, size) for size in node.tensor.sizes)


def leaves(tree: Tree, corner: tuple[int, ...] = ()) -> Iterator[tuple[Leaf, tuple[int, ...]]]:
    """Each leaf, and where it starts in the tensor that the tree makes."""
    corner = corner or (0,) * len(sizes_of(tree))
    if isinstance(tree, Leaf):
        yield tree, corner
        return
    for part in tree.parts:
        yield from leaves(part, corner)
        corner = put(corner, tree.axis, corner[tree.axis] + sizes_of(part)[tree.axis])


def sizes_of(tree: Tree) -> tuple[int, ...]:
    if isinstance(tree, Leaf):
        return tuple(hi - lo for lo, hi in tree.box)
    parts = [sizes_of(part) for part in tree.parts]
    return put(parts[0], tree.axis, sum(sizes[tree.axis] for sizes in parts))


class Placement:
    """Sorts the nodes of a graph into three kinds.

    A node with an `owner` runs on that rank. A `virtual` node, a slice or a concat of such nodes,
    is never made whole: its readers take the boxes that they need of its pieces. Any other node
    runs on each rank that reads it.
    """

    def __init__(self, graph: FuncGraph) -> None:
        self.owner: dict[AnfNode, int] = {}
        self.virtual: dict[AnfNode, int] = {}
        """How deeply each is nested."""
        self.terms: dict[AnfNode, list[AnfNode]] = {}
        """The sums of values that lie on ranks. The rank of the first term owns the sum."""
        nodes = graph.cnodes()
        uses = collections.Counter(arg for n in (*nodes, graph.return_node) for arg in n.args)
        absorbed: set[AnfNode] = set()
        for node in nodes:
            op, rank = node.callee, rank_of(node.device)
            if isinstance(op, Slice) or (isinstance(op, Concat) and rank is None):
                depth = 1 + max(self.virtual.get(arg, 0) for arg in node.args)
                plain = getattr(op, "step", 1) == 1 and _is_fixed(node)
                if plain and depth <= MAX_NESTING and any(map(self.is_spread, node.args)):
                    self.virtual[node] = depth
            elif rank is not None:
                self.owner[node] = rank
            elif self._is_sum(node):
                first, second = node.args
                self.terms[node] = [first]
                if first in self.terms and uses[first] == 1:
                    self.terms[node] = self.terms.pop(first)
                    absorbed.add(first)
                self.terms[node].append(second)
                self.owner[node] = self.owner[first]
            elif isinstance(op, Foreign) and op.is_random and _is_fixed(node):
                self.owner[node] = 0  # the ranks must all see the same draw
        self.order = [node for node in nodes if node not in absorbed]

    def is_spread(self, node: AnfNode) -> bool:
        """Whether a rank may have to ask others for it."""
        return node in self.owner or node in self.virtual

    def resolve(self, node: AnfNode, box: Box) -> Tree:
        """A box of `node`, in terms of nodes that are computed."""
        if not isinstance(node, CNode) or node not in self.virtual:
            return Leaf(node, box)
        op = node.callee
        assert isinstance(op, Slice | Concat)
        lo, hi = box[op.axis]
        if isinstance(op, Slice):
            return self.resolve(node.args[0], put(box, op.axis, (lo + op.start, hi + op.start)))
        parts = tuple(
            self.resolve(arg, put(box, op.axis, (max(lo, a) - a, min(hi, b) - a)))
            for arg, a, b in _spans(node, op.axis)
            if max(lo, a) < min(hi, b)
        )
        return parts[0] if len(parts) == 1 else Join(op.axis, parts)

    def needed(self, user: CNode, arg: AnfNode, rank: int) -> tuple[int | None, Box]:
        """The axis along which `user` reads only some rows of `arg`, if any, and the box."""
        loop = user.callee
        if not isinstance(loop, Loop):
            return None, whole(arg)
        sources = user.args[loop.body_count :]
        reads = [(w, s.count) for s in loop.stages for w in s.windows if sources[w.source] is arg]
        axis, *others = {window.axis for window, _ in reads}
        if axis is None or others:
            return None, whole(arg)
        lo = min(window.start for window, _ in reads)
        hi = max(w.start + (count - 1) * w.stride + w.size for w, count in reads)
        # A loop can write over a piece only if it is given all of that piece.
        if isinstance(arg, CNode) and arg in self.virtual and arg.callee == Concat(axis):
            for piece, a, b in _spans(arg, axis):
                if self.owner.get(piece) == rank and a < hi and lo < b:
                    lo, hi = min(lo, a), max(hi, b)
        return axis, put(whole(arg), axis, (lo, hi))

    def _is_sum(self, node: CNode) -> bool:
        return (
            node.callee == Pointwise("add")
            and all(arg in self.owner and arg.abstract == node.abstract for arg in node.args)
            and _is_fixed(node)
            and node.tensor.dtype in REDUCIBLE
        )


def _spans(concat: CNode, axis: int) -> Iterator[tuple[AnfNode, int, int]]:
    ends = list(itertools.accumulate(arg.tensor.sizes[axis] for arg in concat.args))
    return zip(concat.args, (0, *ends), ends, strict=False)


def _is_fixed(node: AnfNode) -> bool:
    tensor = node.abstract
    return isinstance(tensor, AbstractTensor) and tensor.is_static and tensor.numel > 0
