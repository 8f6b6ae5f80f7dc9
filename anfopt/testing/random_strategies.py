"""Random split strategies that are valid for a graph."""

from __future__ import annotations

import glob
from collections.abc import Sequence

import attrs
from hypothesis import strategies as st

from ..ir import AbstractTensor, CNode, FuncGraph
from ..ops import ConvBase, Op, Slice, node_type
from ..strategy.model import RegionStrategy, SplitStrategy, Strategy
from .builder import Builder


@st.composite
def strategies(
    draw: st.DrawFn,
    graph: FuncGraph,
    *,
    ops: bool = True,
    nodes: bool = True,
    regions: bool = True,
    devices: Sequence[str] = ("cpu",),
) -> Strategy:
    """Strategies for a graph of fixed shape, with the kinds of entry that are switched on.

    Regions do not overlap, and an exact name asks only for what its node allows. An entry by
    type or glob may meet a node that has to stay whole.
    """
    return random_strategy(
        Builder.drawing(draw), graph, ops=ops, nodes=nodes, regions=regions, devices=devices
    )


def random_strategy(
    b: Builder,
    graph: FuncGraph,
    *,
    ops: bool = True,
    nodes: bool = True,
    regions: bool = True,
    devices: Sequence[str] = ("cpu",),
) -> Strategy:
    """One of `strategies`, by the choices of `b`."""
    order = [node for node in graph.cnodes() if node.origins]
    areas, covered = _regions(b, order, devices) if regions else ([], set())
    convs = [node for node in order if isinstance(node.callee, ConvBase)]
    by_type: dict[str, SplitStrategy | None] = {}
    by_name: dict[str, SplitStrategy | None] = {}
    for node in convs:
        if ops and node_type(node) not in by_type and not b.chance(4):
            by_type[node_type(node)] = _split(b, node, devices)
        if nodes and node not in covered and (not ops or b.chance()):
            name = node.origins[0]
            pattern = glob.escape(name) + "*" if b.chance(4) else name
            by_name[pattern] = None if b.chance(6) else _split(b, node, devices)
    return Strategy(ops=by_type, nodes=by_name, regions=tuple(areas))


def _ratio(b: Builder, extent: int, most: int) -> tuple[int, ...]:
    """Shares that leave no part of `extent` rows empty."""
    parts = b.integer(2, min(extent, most))
    uneven = tuple(b.integer(1, 3) for _ in range(parts)) if b.chance(3) else ()
    return uneven if 0 < sum(uneven) <= extent else (1,) * parts


def _devices(b: Builder, devices: Sequence[str]) -> tuple[str, ...]:
    return tuple(b.pick(devices) for _ in range(b.pick((0, 0, 1, 2))))


def _can_start(node: CNode) -> bool:
    """Whether it names its axes, and is sure to be there still after the clean-up."""
    kept = isinstance(node.callee, ConvBase) or all(a.abstract != node.abstract for a in node.args)
    return kept and bool(_extents(node))


def _extents(node: CNode, like: CNode | None = None) -> dict[str, int]:
    """By the node's own names for its axes, or else by those of a node `like` it in rank."""
    op, output = node.callee, node.abstract
    if not isinstance(op, Op) or not isinstance(output, AbstractTensor):
        return {}
    if like and isinstance(op, Slice) and op.step > 1:  # of tokens, into which any axis has gone
        return dict.fromkeys(_extents(like), output.sizes[op.axis])
    if like and not op.named_axes(output) and like.tensor.rank == output.rank:
        assert isinstance(like.callee, Op)
        op = like.callee
    return {name: output.sizes[axis] for name, axis in op.named_axes(output).items()}


def _split(b: Builder, node: CNode, devices: Sequence[str]) -> SplitStrategy | None:
    op, extents = node.callee, _extents(node)
    if isinstance(op, ConvBase):
        channels = op.channels(node.args[1].tensor) if op.groups == 1 else (op.groups,) * 2
        extents |= zip(("CIN", "COUT"), channels, strict=True)
    axes = [axis for axis, extent in extents.items() if extent > 1]
    if not axes:
        return None
    axis = b.pick(axes)
    return SplitStrategy(axis, _ratio(b, extents[axis], 5), _devices(b, devices))


def _regions(
    b: Builder, order: list[CNode], devices: Sequence[str]
) -> tuple[list[RegionStrategy], set[CNode]]:
    """Regions within separate stretches of the execution order, and the nodes in those."""
    found: list[RegionStrategy] = []
    covered: set[CNode] = set()
    whole = b.chance(3)
    while len(found) < 2 and (starts := [node for node in order if _can_start(node)]):
        if not whole and b.chance(3):
            break
        first = b.pick(starts)
        reached = {first: None}
        for node in order:
            if any(arg in reached for arg in node.args):
                reached[node] = None
        last = b.pick([n for n in reversed(reached) if isinstance(n.abstract, AbstractTensor)])
        stretch = order if whole else order[order.index(first) : order.index(last) + 1]
        order = order[order.index(stretch[-1]) + 1 :]
        extents = {
            axis: least
            for axis in reversed(_extents(first))
            if (least := min(_extents(node, first).get(axis, 1 << 62) for node in stretch)) > 1
        }
        if extents:
            bounds = ((), ()) if whole else (first.origins[:1], last.origins[:1])
            found.append(_region(b, *bounds, extents, _devices(b, devices)))
            covered.update(stretch)
    return found, covered


def _region(
    b: Builder,
    first: tuple[str, ...],
    last: tuple[str, ...],
    extents: dict[str, int],
    devices: tuple[str, ...],
) -> RegionStrategy:
    axes = sorted(extents, key=lambda axis: -extents[axis])
    axis = b.pick([axes[0], *axes])
    halo = b.pick((None, "recompute") if len(set(devices)) > 1 else (None, "keep", "recompute"))
    barriers = b.pick((None, "keep", "host", "recompute"))
    region = RegionStrategy(first, last, devices=devices, halo=halo, barriers=barriers)
    if b.chance(3):
        tiled = dict.fromkeys((axis, b.pick(axes)))
        tile = {each: max(1, extents[each] // b.integer(2, 6)) for each in tiled}
        return attrs.evolve(region, tile=tile)
    return attrs.evolve(region, axis=axis, ratio=_ratio(b, extents[axis], 16))
