"""Slices, concatenations and paddings that are never run, because their readers take the pieces."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from ...analysis.storage import Storage
from ...ir import AnfNode, CNode
from ...ops import Border, Collective, Concat, Loop, Pad, Permute, Reshape, Slice
from ...ops.base import put

MOST_PIECES = 64
"""Each task of a kernel looks through all pieces of its operands."""


class Piece(NamedTuple):
    """The box of `size` that starts `at` in an operand lies in `source`, from `start` on."""

    source: AnfNode
    at: tuple[int, ...]
    start: tuple[int, ...]
    size: tuple[int, ...]


Order = tuple[int, ...]
"""For each axis of a kernel's operand or result, that of the node's tensor; or -1 if it lacks one.
Kernels have their channels on axis 1, and at least three axes."""


def with_channels(axis: int, rank: int) -> Order:
    """The order in which a kernel takes a tensor whose channels lie along `axis`."""
    first, *rest = [-1] * (3 - rank) + [other for other in range(rank) if other != axis]
    return first, axis, *rest


def in_order(values: Sequence[int], order: Sequence[int], missing: int = 1) -> tuple[int, ...]:
    return tuple(missing if axis < 0 else values[axis] for axis in order)


class Pieces(NamedTuple):
    """`sizes` are in the kernel's `order`, and `pieces` in that of their sources. Along the
    axes that are `repeated`, those have a single row."""

    sizes: tuple[int, ...]
    pieces: list[Piece]
    order: Order
    repeated: Set[int] = frozenset()

    def broadcast(self, sizes: Sequence[int]) -> Pieces:
        """To these, in the kernel's order."""
        pairs = zip(self.order, self.sizes, sizes, strict=True)
        repeated = {axis: n for axis, own, n in pairs if own != n}
        pieces = [
            piece._replace(size=tuple(repeated.get(i, n) for i, n in enumerate(piece.size)))
            for piece in self.pieces
        ]
        return Pieces(tuple(sizes), pieces, self.order, repeated.keys())


def is_move(node: CNode) -> bool:
    op = node.callee
    if isinstance(op, Border):
        return op.start >= 0
    if isinstance(op, Pad):
        is_growth = all(min(pair) >= 0 for pair in op.pads)
        return op.mode != "constant" and is_growth and _most_pieces(op) <= MOST_PIECES
    return isinstance(op, Concat) or (isinstance(op, Slice) and op.step == 1)


def _most_pieces(op: Pad) -> int:
    return math.prod(1 + sum(pair) for pair in op.pads)


def dissolved(
    storage: Storage, moves: Set[CNode], readers: Mapping[CNode, CNode], joins: Set[CNode]
) -> set[CNode]:
    """Those of `moves` that need not run, since all their users take pieces.

    Such users are `readers`, each of which runs where the node given for it stands; `joins`, which
    copy pieces together if they do run; and moves that need not run themselves.
    """
    position = {node: i for i, node in enumerate(storage.order)}
    reads_at = {node: position[readers.get(node, node)] for node in (*joins, *readers)}
    overwritten_at = {
        arg: position[node]
        for node in storage.order
        if node not in readers
        for arg in overwrites(storage, node)
    }
    found = set[CNode]()
    for node in reversed(storage.order):
        users = storage.users[node]
        if node in moves and all(user in reads_at for user in users):
            last = max(reads_at[user] for user in users)
            intact = all(overwritten_at.get(arg, last) >= last for arg in node.args)
            if isinstance(node.callee, Slice) or (intact and _is_lean(node)):
                reads_at[node] = last
                found.add(node)
    return _in_few_pieces([node for node in storage.order if node in found])


def _is_lean(join: CNode) -> bool:
    """Pieces keep their buffers alive, so those may not be much larger than the copy would be."""
    held = {_buffer(arg) for arg in join.args}
    return sum(buffer.abstract.nbytes for buffer in held) <= 2 * join.abstract.nbytes


def _in_few_pieces(moves: Sequence[CNode]) -> set[CNode]:
    """A move that would have too many pieces runs after all, and is then one piece to its users."""
    counts: dict[AnfNode, int] = {}
    for node in moves:
        count = sum(counts.get(arg, 1) for arg in node.args)
        if isinstance(node.callee, Pad):
            count *= _most_pieces(node.callee)
        if count <= MOST_PIECES:
            counts[node] = count
    return {node for node in moves if node in counts}


def pieces_of(node: AnfNode, order: Order, through: Set[AnfNode], opened: bool = False) -> Pieces:
    """Where the value of `node` lies, if the nodes in `through` are not run, nor, if `opened`,
    the node itself."""
    sizes = node.tensor.sizes
    origin = (0,) * len(sizes)
    pending, pieces = [Piece(node, origin, origin, sizes)], []
    while pending:
        source, at, start, size = piece = pending.pop()
        if not isinstance(source, CNode) or not (source in through or (opened and source is node)):
            pieces.append(piece)
        elif isinstance(op := source.callee, Slice | Border):
            moved = put(start, op.axis, start[op.axis] + op.start)
            pending.append(Piece(source.args[0], at, moved, size))
        elif isinstance(op, Pad):
            pending += _padded(piece, op, source.args[0])
        else:
            assert isinstance(op, Concat)
            axis, first = op.axis, 0
            for part in source.args:
                end = first + part.tensor.sizes[axis]
                lo, hi = max(first, start[axis]), min(end, start[axis] + size[axis])
                if lo < hi:
                    place = put(at, axis, at[axis] + lo - start[axis])
                    inside = put(start, axis, lo - first)
                    pending.append(Piece(part, place, inside, put(size, axis, hi - lo)))
                first = end
    return Pieces(in_order(sizes, order), pieces, order)


def _padded(piece: Piece, op: Pad, x: AnfNode) -> Iterator[Piece]:
    """The pieces of `x` that make up a piece of its padding. Each added row is one of its own."""

    def runs(at: int, start: int, size: int, extent: int, before: int) -> list[tuple[int, ...]]:
        lo, hi, shift = start - before, start - before + size, at - start + before
        first, end = max(lo, 0), min(hi, extent)
        added = *range(lo, min(hi, 0)), *range(max(lo, extent), hi)
        inner = [(first + shift, first, end - first)] * (first < end)
        return inner + [(row + shift, _copied_row(op.mode, row, extent), 1) for row in added]

    befores = [0] * (x.tensor.rank - len(op.pads)) + [before for before, _ in op.pads]
    axes = map(runs, piece.at, piece.start, piece.size, x.tensor.sizes, befores)
    return (Piece(x, *zip(*box, strict=True)) for box in itertools.product(*axes))


def _copied_row(mode: str, row: int, extent: int) -> int:
    if mode == "circular":
        return row % extent
    edge = 0 if row < 0 else extent - 1
    return 2 * edge - row if mode == "reflect" else edge


def overwrites(storage: Storage, node: CNode) -> list[AnfNode]:
    """The operands that a call may write its results into."""
    if isinstance(op := node.callee, Loop):
        return [node.args[op.body_count + i] for i in storage.recycled(node).values()]
    if isinstance(op, Collective):
        return [arg for arg in node.args[:-1] if storage.is_spent(arg, node)]
    index = storage.overwritten(node)
    return [] if index is None else [node.args[index]]


def _buffer(node: AnfNode) -> AnfNode:
    while isinstance(node, CNode) and isinstance(node.callee, Slice | Permute | Reshape):
        node = node.args[0]
    return node
