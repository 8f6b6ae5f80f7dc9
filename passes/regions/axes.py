"""Which axis of each node a strategy's N, D, H or W means, and how rows flow along it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from anfopt.ir import AbstractTensor, AnfNode, CNode
from anfopt.ops import Op, Refusal, piece_of
from anfopt.ops.base import put

SPATIAL = ("D", "H", "W")
LABELS = ("N", *SPATIAL)


class Edge(NamedTuple):
    """Rows `[a, b)` of a node need about `[a * pace + lo, b * pace + hi)` along `axis` of `arg`."""

    arg: AnfNode
    axis: int | None
    pace: Fraction | int = 1
    lo: float = 0
    hi: float = 0


class Flow(NamedTuple):
    """A node can be cut along `axis`. An edge without an axis needs its whole argument."""

    axis: int
    edges: tuple[Edge, ...]


Flows = dict[CNode, Flow]


def probe(node: CNode, axis: int) -> Flow:
    """Ask the region rule about a row in the middle. Raises Refusal."""
    shapes = [n.abstract for n in (node, *node.args) if isinstance(n.abstract, AbstractTensor)]
    if not all(shape.is_static for shape in shapes):
        raise Refusal("its shape is not fixed")
    if not isinstance(node.abstract, AbstractTensor) or not all(shape.numel for shape in shapes):
        raise Refusal(f"{node.type_name} has no region rule")
    middle = node.abstract.sizes[axis] // 2
    piece = piece_of(node, axis, middle, middle + 1)
    pace, edges = float(piece.pace), []
    for arg, need in zip(node.args, piece.needs, strict=True):
        if need is None:
            edges.append(Edge(arg, None))
        elif need.lo == need.hi:
            edges.append(Edge(arg, need.axis, piece.pace))
        else:
            lo, hi = need.lo - piece.lo * pace, need.hi - piece.hi * pace
            edges.append(Edge(arg, need.axis, piece.pace, lo, hi))
    return Flow(axis, tuple(edges))


def repeats(node: CNode, flow: Flow) -> bool:
    """Whether a node that resamples does the same one period on, as few with aligned corners do."""
    period, extent = flow.edges[0].pace.denominator, node.tensor.sizes[flow.axis]
    if period == 1 or extent < 8 * period:  # a few periods are few steps, and near the borders
        return True
    rows = extent // 2, extent // 2 + period
    here, there = (piece_of(node, flow.axis, row, row + 1) for row in rows)
    return here.op == there.op


def all_flows(order: Sequence[CNode]) -> dict[str, Flows]:
    """The flows for each label. Attention that no spatial axis reaches takes its queries for H."""
    flows = {label: follow(order, label) for label in LABELS}
    rest = [node for node in order if not any(node in flows[label] for label in SPATIAL)]
    queries = {
        node: node.tensor.rank - 2
        for node in rest
        if isinstance(node.callee, Op)
        and node.callee.has_queries
        and node.tensor.is_static
        and node.tensor.rank > 2
    }
    if queries:
        flows["H"] |= follow(rest, "H", queries)
    return flows


def follow(order: Sequence[CNode], label: str, seeds: Mapping[CNode, int] | None = None) -> Flows:
    """The nodes that can be cut along `label`, which `seeds` says the axis of for some.

    Convolutions and the like name their axes; the region rules carry those names through
    whatever lies before, between and after them. A name also survives a node that cannot be cut
    along it but leaves the other axes as they are, as a roll does. A window that leaves a single
    row still names the axis of what it reads, so a small input streams where a larger one does.
    """
    flows: Flows = {}
    naming: Flows = {}
    known: dict[AnfNode, int] = {}

    def adopt(node: CNode, axis: int | None, joining: bool = False) -> bool:
        if axis is None or node.tensor.dims[axis] == 1:
            return False
        try:
            flow = probe(node, axis)
        except Refusal:
            return False
        if joining and not any(known.get(edge.arg, -1) == edge.axis for edge in flow.edges):
            return False
        flows[node], known[node] = flow, axis
        return True

    def forward(bridging: bool = False) -> None:
        for node in open_nodes:
            if node not in known and any(arg in known for arg in node.args):
                cut = any(adopt(node, axis, joining=True) for axis in range(node.tensor.rank))
                if bridging and not cut and (axis := known.get(x := node.args[0])) is not None:
                    before, after = x.tensor.sizes, node.tensor.sizes
                    if len(before) == len(after) and put(before, axis, after[axis]) == after:
                        known[node] = axis

    def backward() -> None:
        for node in reversed(order):
            flow = flows.get(node) or naming.get(node)
            for edge in flow.edges if flow else ():
                if isinstance(edge.arg, CNode) and edge.arg in open_nodes and edge.arg not in flows:
                    adopt(edge.arg, edge.axis)

    open_nodes: dict[CNode, None] = {}
    for node in order:
        op, result = node.callee, node.abstract
        if isinstance(op, Op) and isinstance(result, AbstractTensor) and result.is_static:
            if named := op.named_axes(result):
                axis = named.get(label)
                if not adopt(node, axis) and axis is not None and label in SPATIAL:
                    with contextlib.suppress(Refusal):
                        naming[node] = probe(node, axis)
            elif not (seeds and adopt(node, seeds.get(node))):
                open_nodes[node] = None
    forward()
    backward()
    forward(bridging=True)
    backward()
    return flows


def outermost(node: CNode, flows: Mapping[str, Flows]) -> str | None:
    """The first spatial axis that the node can be cut along."""
    return next((label for label in SPATIAL if node in flows[label]), None)


def joins(edge: Edge, flows: Flows) -> bool:
    """Whether the edge reads rows along the axis that its argument is cut on."""
    return isinstance(edge.arg, CNode) and edge.arg in flows and flows[edge.arg].axis == edge.axis


def obstacle(node: CNode, label: str) -> str:
    """Why a node cannot be cut along `label`."""
    op, result = node.callee, node.abstract
    if not isinstance(op, Op) or not isinstance(result, AbstractTensor) or not result.shape:
        return f"{node.type_name} has no region rule"
    named = op.named_axes(result)
    if named and label not in named:
        return f"{node.type_name} has no axis {label}"
    reasons = []
    for axis in [named[label]] if named else range(result.rank):
        try:
            probe(node, axis)
        except Refusal as refusal:
            reasons.append(str(refusal))
    if reasons:
        return reasons[-1]
    return f"its extent along {label} is 1" if named else f"no axis of it lines up with {label}"
