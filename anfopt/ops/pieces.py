"""The region rule, applied to nodes."""

from __future__ import annotations

from ..ir import AbstractTensor, AnfNode, CNode
from .base import Need, Op, Piece, Refusal
from .conv import ConvBase, is_depthwise
from .layout import Slice


def node_type(node: CNode) -> str:
    """The type that `show` prints and strategies select by, such as DepthwiseConv2D."""
    op = node.callee
    depthwise = isinstance(op, ConvBase) and is_depthwise(op, node.args[1].tensor)
    return f"Depthwise{node.type_name}" if depthwise else node.type_name


def piece_of(node: CNode, axis: int, lo: int, hi: int) -> Piece:
    """Ask the node's region rule for rows `[lo, hi)` along `axis`. Raises Refusal."""
    op = node.callee
    if not isinstance(op, Op) or not isinstance(node.abstract, AbstractTensor):
        raise Refusal(f"{node.type_name} has no region rule")
    return op.region(axis, lo, hi, [arg.abstract for arg in node.args], node.abstract)


def rows_of(node: AnfNode, need: Need | None, device: str | None = None) -> AnfNode:
    """A node for those rows of `node`: itself, if they are all of it."""
    if need is None or (need.lo, need.hi) == (0, node.tensor.dims[need.axis]):
        return node
    return CNode(Slice(*need), [node], device=device)
