"""A graph that was read from ONNX, with torch's operators for those that stayed opaque."""

from __future__ import annotations

import math
from collections.abc import Callable

import attrs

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
    callee_of,
    verify,
)
from ...ops import Foreign, OnnxOp, Pointwise
from ...ops.loop import rewritten
from ...ops.onnx_local import localized
from ...ops.portable import recognized
from ...ops.source import SourceCall
from ...signature.model import shape_flags
from .decode import OWN
from .header import KEY, bare_model
from .kernels import with_functions
from .simplify import is_readable, simplify

_Extents = dict[Dim, tuple[AnfNode, int]]
"""Which axis of which earlier value has each symbolic extent."""


def for_torch(source: FuncGraph) -> FuncGraph:
    """A copy in which torch computes what it can. The rest is left to ONNX Runtime, as is a
    feature map that can be streamed only there. An input that has a default takes it."""

    def loses_strips(node: CNode, made: AnfNode) -> bool:
        is_opaque = isinstance(callee_of(made), Foreign)
        return is_opaque and localized(node) is not None and node.args[0].tensor.rank > 3

    graph = _converted(source, loses_strips)
    called = {(op.domain, op.op_type) for op in _foreign(graph)}
    if called and any((f.domain, f.name) in called for f in bare_model(graph).functions):
        manager = FuncGraphManager(graph)  # `read` inlines them, but stored graphs may not have
        for node in graph.cnodes():
            if isinstance(op := node.callee, OnnxOp) and (op.domain or op.subgraphs):
                manager.set_edge(node, 0, ValueNode(with_functions(op, graph.attrs[KEY])))
    return graph


def without_onnx(source: FuncGraph) -> FuncGraph:
    """A copy with no ONNX operator. Raises ModelError, listing those that torch lacks."""
    graph = _converted(source, lambda node, made: False)
    if left := sorted({op.type_name for op in _foreign(graph)}):
        flags = shape_flags(graph)
        advice = f"; fixed shapes may help: pass {flags}" if flags else ""
        raise ModelError(f"these operators cannot be converted to torch: {', '.join(left)}{advice}")
    for parameter in graph.parameters:
        if "{" in getattr(parameter.abstract, "name", ""):
            raise ModelError(f"torch has no type for input {parameter.name!r}")
    return graph


def _foreign(root: FuncGraph) -> list[OnnxOp]:
    return [node.callee for node in root.all_cnodes() if isinstance(node.callee, OnnxOp)]


def _converted(source: FuncGraph, is_worse: Callable[[CNode, AnfNode], bool]) -> FuncGraph:
    graph = source.clone()
    manager = FuncGraphManager(graph)
    for node in graph.cnodes():
        if isinstance(op := node.callee, OnnxOp) and (op.domain, op.op_type) == (OWN, "Default"):
            manager.set_edge(node, 0, ValueNode(OnnxOp("", "Identity", 13, (), op.result)))
    graph = simplify(graph, math.inf, unroll=True)
    shapes, extents = Shapes(graph), _Extents()

    def note(value: AnfNode) -> None:
        if not isinstance(callee_of(value), OnnxOp):
            for axis, dim in enumerate(shapes.dims(value) or ()):
                extents.setdefault(dim, (value, axis))

    def spelt(node: CNode, within: FuncGraph) -> AnfNode | None:
        made = _in_torch(node, extents if within is graph else {})
        if made is None or is_worse(node, made):
            made = node
        if within is graph:
            note(made)
            return made
        # A step is typed anew for each size, and an opaque operator would keep its old type.
        return made if node.abstract.nbytes or isinstance(callee_of(made), Pointwise) else None

    for parameter in graph.parameters:
        note(parameter)
    converted = rewritten(graph, spelt)
    verify(converted)
    return converted


def _in_torch(node: CNode, extents: _Extents) -> AnfNode | None:
    op = node.callee
    if not isinstance(op, OnnxOp) or isinstance(op.result, AbstractTuple):
        return None
    op = attrs.evolve(op, result=node.abstract)
    if not is_readable(op, node.args):
        return None
    made = recognized(
        SourceCall(op, node.args, lambda op, *args: node.like(op, args), extents), {0}
    )
    if made and made[0] not in node.args:
        made[0].abstract = node.abstract
    return made[0] if made else None
