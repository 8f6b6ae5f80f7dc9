"""Reads sizes from the tensors that decide them, so that no other has to be whole for its shape."""

from __future__ import annotations

import torch

from ...analysis.shapes import Shapes
from ...ir import AnfNode, CNode, FuncGraph, FuncGraphManager, ShapeError
from ...ops import OnnxOp
from ...ops.measures import Measures


def unpin(graph: FuncGraph, shapes: Shapes) -> None:
    """Replace what is computed from the shape of a tensor that could be streamed."""
    nodes = graph.cnodes()
    if not any(map(_reads_shape, nodes)):
        return
    measures, manager = Measures(), FuncGraphManager(graph)
    for parameter in graph.parameters:
        measures.note(parameter)
    pinning: set[AnfNode] = set()
    found: dict[CNode, CNode] = {}
    for node in nodes:
        measures.note(node)
        if _reads_shape(node):
            x = node.args[0]
            pins = _may_stream(x) and measures.would_pin(x)
        else:
            pins = not pinning.isdisjoint(node.args)
        if pins and (values := shapes.values(node)) is not None:
            pinning.add(node)
            if node.tensor.dtype == torch.int64 and values.ndim < 2:
                try:
                    op, *operands = measures.sizes(list(values.flat), scalar=not values.ndim)
                    found[node] = node.like(op, operands)
                except ShapeError:
                    continue
    for node in reversed(found):  # those that only led to a later one are gone by their turn
        if node in manager.node_users:
            manager.replace(node, found[node])


def _reads_shape(node: CNode) -> bool:
    return node.type_name in ("onnx.Shape", "onnx.Size")


def _may_stream(x: AnfNode) -> bool:
    """Whether it is a map or a sequence of features, which an operator with a region rule makes."""
    if not isinstance(x, CNode) or isinstance(x.callee, OnnxOp):
        return False
    return len(getattr(x.abstract, "shape", None) or ()) > 2
