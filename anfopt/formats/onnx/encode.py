"""Graphs as ONNX nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import onnx

from ...errors import ModelError, ShapeError
from ...ir import (
    AbstractTensor,
    AbstractTuple,
    CNode,
    Depend,
    FuncGraph,
    callee_of,
    items_of,
)
from ...ops import Foreign, Loop, OnnxOp, Op
from ...ops.evaluate import lowering
from ...ops.onnx_local import OnnxWindow
from ...ops.portable import ATEN_AS_ONNX, RULES, Portable
from ...ops.writer import Value
from ..walking import translated
from .assertions import after
from .decode import OWN
from .emitter import Initializer, Scope
from .loops import encode_loop
from .values import ABSENT, attribute_proto, type_of, unpacked


def require_convertible(root: FuncGraph) -> None:
    missing = sorted({n.type_name for n in root.all_cnodes() if not _has_form(n.callee)})
    if missing:
        raise ModelError(f"these operators cannot be converted to ONNX: {', '.join(missing)}")


def _has_form(op: object) -> bool:
    if isinstance(op, Foreign):
        on_sizes = getattr(op.result, "kind", None) in ("int", "bool")
        return (op.domain == "aten" or on_sizes) and op.name in RULES[ATEN_AS_ONNX]
    if isinstance(op, Portable):
        return type(op).to_onnx is not Portable.to_onnx
    return isinstance(op, Loop | OnnxOp) or not isinstance(op, Op)


def inline(out: Scope, graph: FuncGraph, args: Sequence[Any]) -> Any:
    return translated(graph, args, out.weight, lambda node, args: _node(out, node, args))


def _node(out: Scope, node: CNode, args: list[Any]) -> Any:
    op, out.shared.place = node.callee, node.name
    if isinstance(op, FuncGraph):
        return inline(out, op, args)
    if isinstance(op, Loop):
        return encode_loop(out, op, args, inline)
    if isinstance(op, OnnxOp):
        return _initializer(op, node, args) if op.domain == OWN else _foreign(out, op, node, args)
    if isinstance(op, Depend):
        return _waiting(out, node, args)
    if not isinstance(op, Portable | Foreign):
        return lowering(op)(*args)
    try:
        if isinstance(op, Foreign):
            *_, form = RULES[ATEN_AS_ONNX][op.name].values()
            made = form(out, op, *(op.named(args).values() if op.schema else op.arguments(args)[0]))
        else:
            made = op.to_onnx(out, node.tensor, *args)
    except (ModelError, ShapeError) as error:
        raise ModelError(f"cannot save {node.type_name} {node.name!r} as ONNX: {error}") from error
    for item, abstract in zip(
        made if isinstance(made, tuple) else [made], items_of(node.abstract), strict=False
    ):
        if isinstance(item, Value) and isinstance(abstract, AbstractTensor) and item not in args:
            item.abstract = abstract
    return made


def _waiting(out: Scope, node: CNode, args: list[Any]) -> Any:
    """The first operand of a Depend, tied to the assertions among the others."""
    pairs = zip(node.args[1:], args[1:], strict=True)
    effects = [(callee_of(arg), x) for arg, x in pairs if isinstance(x, Value)]
    assertions = [x for op, x in effects if isinstance(op, Foreign) and op.has_effect]
    if not assertions:
        return args[0]
    first, *rest = args[0] if isinstance(args[0], tuple) else (args[0],)
    if not isinstance(first, Value):
        raise ModelError(f"ONNX cannot tie the model's assertions to the constant {first!r}")
    first = after(out, first, assertions)
    return (first, *rest) if isinstance(args[0], tuple) else first


def _foreign(out: Scope, op: OnnxOp, node: CNode, args: list[Any]) -> Any:
    captured = args[op.subgraphs.stop :] if op.subgraphs else []
    attributes: dict[str, Any] = {}
    place = out.shared.place
    for attribute in op.attributes:
        if attribute.kind == "graph":
            body = args[attribute.value]
            inner = attributes[attribute.name] = Scope(out.shared, body.name)
            own = body.parameters[: len(body.parameters) - len(captured)]
            inputs = [inner.input(p.name, p.abstract) for p in own]
            inner.outputs = list(inline(inner, body, [*inputs, *captured]))
        else:
            attributes[attribute.name] = attribute_proto(attribute)
    out.shared.place = place
    inputs = args[: op.subgraphs.start] if op.subgraphs else args
    fields = {"attributes": attributes, "domain": op.domain, "overload": op.overload}
    if isinstance(op, OnnxWindow):
        inputs = [x and out.own(x) for x in inputs]
    made = out.add(op.op_type, inputs, items_of(node.abstract), **fields)
    for value in made:
        value.declared = True
    out.nodes[-1].outputs = [None if value.abstract == ABSENT else value for value in made]
    return tuple(made) if isinstance(op.result, AbstractTuple) else made[0]


def _initializer(op: OnnxOp, node: CNode, args: list[Any]) -> Value:
    if op.op_type == "Default":
        stored: Initializer = args[0]
        return attrs.evolve(stored, name=op.get("name"), abstract=op.result, is_input=True)
    proto: onnx.TensorProto | onnx.SparseTensorProto
    if op.op_type == "Packed":
        kind = type_of(op.result).tensor_type
        proto = onnx.TensorProto(
            data_type=kind.elem_type, dims=[n.dim_value for n in kind.shape.dim]
        )
        return attrs.evolve(args[0], abstract=op.result, proto=proto)  # type: ignore[no-any-return]
    if op.get("sparse"):
        proto = unpacked(onnx.SparseTensorProto, op.get("sparse"))
    else:
        proto = unpacked(onnx.TensorProto, op.get("tensor"))
    return Initializer(node.name, op.result, proto=proto)
