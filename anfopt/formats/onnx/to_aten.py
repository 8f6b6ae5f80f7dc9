"""A graph that was read from ONNX, with torch's operators for those that stayed opaque."""

from __future__ import annotations

import math

from ...analysis.shapes import Shapes
from ...errors import ModelError
from ...ir import (
    AbstractTuple,
    AnfNode,
    CNode,
    Dim,
    FuncGraph,
    FuncGraphManager,
    ValueNode,
    verify,
)
from ...ops import OnnxOp
from ...ops.portable import recognized
from ...ops.source import SourceCall
from ...signature.model import shape_flags
from .decode import OWN
from .simplify import is_readable, simplify


def for_torch(source: FuncGraph) -> FuncGraph:
    """A copy with no ONNX operator. An input that has a default takes it."""
    graph = source.clone()
    manager = FuncGraphManager(graph)
    for node in graph.cnodes():
        if isinstance(op := node.callee, OnnxOp) and (op.domain, op.op_type) == (OWN, "Default"):
            manager.set_edge(node, 0, ValueNode(OnnxOp("", "Identity", 13, (), op.result)))
    graph = simplify(graph, math.inf, unroll=True)
    manager, shapes = FuncGraphManager(graph), Shapes(graph)
    extents: dict[Dim, tuple[AnfNode, int]] = {}
    values: list[AnfNode] = [*graph.parameters, *graph.cnodes()]
    for value in values:
        live = value in manager.node_users
        if isinstance(value, CNode) and live and (made := _converted(value, extents)):
            manager.replace(value, made)
            value = made
        if not isinstance(getattr(value, "callee", None), OnnxOp):
            for axis, dim in enumerate(shapes.dims(value) or ()):
                extents.setdefault(dim, (value, axis))
    _require_converted(graph)
    verify(graph)
    return graph


def _require_converted(root: FuncGraph) -> None:
    left = sorted({n.type_name for n in root.all_cnodes() if isinstance(n.callee, OnnxOp)})
    if left:
        flags = shape_flags(root)
        advice = f"; fixed shapes may help: pass {flags}" if flags else ""
        raise ModelError(f"these operators cannot be converted to torch: {', '.join(left)}{advice}")
    for parameter in root.parameters:
        if "{" in getattr(parameter.abstract, "name", ""):
            raise ModelError(f"torch has no type for input {parameter.name!r}")


def _converted(node: CNode, extents: dict[Dim, tuple[AnfNode, int]]) -> AnfNode | None:
    op = node.callee
    if (
        not isinstance(op, OnnxOp)
        or not is_readable(op, node.args)
        or isinstance(op.result, AbstractTuple)
    ):
        return None
    made = recognized(
        SourceCall(op, node.args, lambda op, *args: node.like(op, args), extents), {0}
    )
    if made and made[0] not in node.args:
        made[0].abstract = node.abstract
    return made[0] if made else None
