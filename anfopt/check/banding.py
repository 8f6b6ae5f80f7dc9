"""A reference for a graph too large to run whole: the same operators, on one band at a time.

Each band is computed alone from the region rules, halo and all. It shares no code with the
passes, so it can check them. Norms and global pooling get their statistics from every band of
their input, which is computed again where it is next needed unless it is small.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Set

from ..ir import AbstractTensor, AnfNode, CNode, FuncGraph, FuncGraphManager, toposort
from ..ops import Concat, Need, Op, Piece, Refusal, piece_of, rows_of
from ..ops.statistics import Reduction

_Pieces = dict[tuple[CNode, int], Piece]


def in_bands(graph: FuncGraph, count: int) -> FuncGraph:
    """A copy of `graph` that builds each tensor it needs whole from up to `count` bands."""
    graph = graph.clone()
    manager = FuncGraphManager(graph)
    for node in graph.cnodes():
        if isinstance(node.callee, Op) and (spelt := node.callee.expand(node)):
            manager.replace(node, spelt)
    order = graph.cnodes()
    axes = {node: _axes(node) for node in order}
    small = max((node.abstract.nbytes for node in order), default=0) // count
    gathers: dict[CNode, list[int]] = {}
    for node in order:
        if isinstance(op := node.callee, Reduction) and isinstance(x := node.args[0], CNode):
            cuts = [axis for axis in axes[x] if axis in op.axes]
            if cuts and x.abstract.nbytes > small:
                gathers[node] = cuts
            elif cuts:
                axes[node] = []
    whole = (node for node in order if not axes[node] and node not in gathers)
    kept = {*gathers, *(arg for node in whole for arg in node.args)}
    for node in reversed(order):
        if node not in manager.node_users:
            continue
        if node in gathers:
            op, x = node.callee, node.args[0]
            assert isinstance(op, Reduction) and isinstance(x, CNode)
            partial, combine = op.partial(x.tensor)
            axis, bands = _bands(x, gathers[node], count, kept)
            parts = [CNode(partial, [band]) for band in bands]
            manager.replace(node, CNode(combine, [CNode(Concat(axis), parts)]))
        elif axes[node]:
            axis, bands = _bands(node, axes[node], count, kept)
            manager.replace(node, CNode(Concat(axis), list(bands)))
    return graph


def _bands(
    node: CNode, axes: list[int], count: int, kept: Set[AnfNode]
) -> tuple[int, Iterator[AnfNode]]:
    """The best of `axes`, and the bands of `node` along it, each made when it is asked for."""
    cone = toposort([node])[::-1]
    axis = min(axes, key=lambda a: _bytes_held(cone, a, count, kept))
    size = node.tensor.sizes[axis]
    borders = sorted({size * i // count for i in range(count + 1)})
    return axis, (_band(cone, Need(axis, *rows), kept) for rows in itertools.pairwise(borders))


def _axes(node: CNode) -> list[int]:
    """The axes along which a node can be cut."""
    if not isinstance(node.abstract, AbstractTensor) or not node.abstract.numel:
        return []
    sizes = node.abstract.sizes
    return [axis for axis, size in enumerate(sizes) if size > 1 and _piece(node, Need(axis, 0, 1))]


def _piece(node: CNode, need: Need) -> Piece | None:
    try:
        return piece_of(node, *need)
    except Refusal:
        return None


def _pieces(cone: list[CNode], rows: Need, kept: Set[AnfNode]) -> _Pieces:
    """What to compute for `rows` of `cone[0]`, users first. The rest is read from whole tensors."""
    wanted: dict[AnfNode, dict[int, Need]] = {cone[0]: {rows.axis: rows}}
    pieces: _Pieces = {}
    for node in cone:
        for axis, need in wanted.get(node, {}).items():
            piece = _piece(node, need)
            if piece is None:
                continue
            pieces[node, axis] = piece
            for arg, part in zip(node.args, piece.needs, strict=True):
                if part is not None and part.lo < part.hi and arg not in kept:
                    had = wanted.setdefault(arg, {}).get(part.axis, part)
                    hull = Need(part.axis, min(had.lo, part.lo), max(had.hi, part.hi))
                    wanted[arg][part.axis] = hull
    return pieces


def _bytes_held(cone: list[CNode], axis: int, count: int, kept: Set[AnfNode]) -> int:
    """About what a middle band along `axis` holds: its largest piece, and what it reads whole."""
    size = cone[0].tensor.sizes[axis]
    pieces = _pieces(cone, Need(axis, size // 2, size // 2 + max(size // count, 1)), kept)
    whole = {
        arg
        for (node, _), piece in pieces.items()
        for arg, need in zip(node.args, piece.needs, strict=True)
        if isinstance(arg, CNode) and arg not in kept
        if need is None or (arg, need.axis) not in pieces
    }
    largest = max(n.tensor.resized(a, p.hi - p.lo).nbytes for (n, a), p in pieces.items())
    return largest + sum(node.abstract.nbytes for node in whole)


def _band(cone: list[CNode], rows: Need, kept: Set[AnfNode]) -> AnfNode:
    made: dict[tuple[AnfNode, int], tuple[CNode, int]] = {}

    def read(node: AnfNode, need: Need | None) -> AnfNode:
        if need is None or (node, need.axis) not in made:
            return rows_of(node, need)
        part, start = made[node, need.axis]
        return rows_of(part, Need(need.axis, need.lo - start, need.hi - start))

    for (node, axis), piece in reversed(_pieces(cone, rows, kept).items()):
        pairs = zip(node.args, piece.needs, strict=True)
        args = [read(arg, need) for arg, need in pairs if need is None or need.lo < need.hi]
        made[node, axis] = CNode(piece.op, args, name=node.name), piece.lo
    return read(cone[0], rows)
