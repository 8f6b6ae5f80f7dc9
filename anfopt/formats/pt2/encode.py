"""Graphs as serialized ATen calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...errors import ModelError
from ...ir import Abstract, AbstractTuple, CNode, FuncGraph, Weight
from ...ops import Foreign, Loop, Op
from ...ops.evaluate import lowering
from ...ops.foreign import Operand, mapped
from ...ops.portable import Portable
from ...target.cost import has_convolution_kernels
from ..walking import translated
from .emitter import Emitter, Ref, Subgraph
from .filling import encode_filling
from .loops import encode_loop
from .tracing import recipe


def inline(out: Emitter, graph: FuncGraph, args: Sequence[Any]) -> Any:
    """Write the nodes of `graph`, and of the graphs that it calls, into one serialized graph."""
    return translated(graph, args, out.weight, lambda node, args: _node(out, node, args))


def _node(out: Emitter, node: CNode, args: list[Any]) -> Any:
    op = node.callee
    if isinstance(op, FuncGraph):
        return inline(out, op, args)
    if isinstance(op, Loop):
        fixed = type(op) is Loop and all(result.is_static for result in op.results)
        return (encode_loop if fixed and not out.lean else encode_filling)(out, op, args, inline)
    if not isinstance(op, Op):
        return lowering(op)(*args)
    try:
        if isinstance(op, Foreign):
            return _foreign(out, op, args)
        if isinstance(op, Portable) and (made := op.to_aten(out, node.tensor, *args)):
            return made
        return _primitive(out, op, args, node.abstract)
    except (ModelError, RuntimeError) as error:
        raise ModelError(
            f"cannot save {node.type_name} {node.name!r} in a .pt2: {error}"
        ) from error


def _foreign(out: Emitter, op: Foreign, operands: list[Any]) -> Any:
    if op.operand_layout != "any":
        operands = [out.compact(x, op.operand_layout == "copy") for x in operands]
    graphs = [operand for operand in operands if isinstance(operand, FuncGraph)]
    weights = list({weight: None for graph in graphs for weight in graph.weights()})
    operands = [_subgraph(out, x, weights) if isinstance(x, FuncGraph) else x for x in operands]
    args, kwargs = op.arguments(operands)
    # Higher-order operators end with what they pass on to their graphs.
    lifted = args[-1] if weights and isinstance(args[-1], list) else args
    lifted += [out.weights[weight] for weight in weights]
    return out.call(op.domain, op.name, args, kwargs, op.result)


def _subgraph(out: Emitter, graph: FuncGraph, weights: list[Weight]) -> Subgraph:
    inner, inputs = out.nested((p.abstract for p in graph.parameters), weights)
    return Subgraph(out.names.fresh("graph"), inner.finish(inline(inner, graph, inputs)))


def _primitive(out: Emitter, op: Op, operands: list[Any], result: Abstract) -> Any:
    kinds = [x.abstract if isinstance(x, Ref) else x for x in operands]
    key = (op, *(kind if isinstance(kind, Abstract) else repr(kind) for kind in kinds))
    if key not in out.recipes:
        out.recipes[key] = recipe(op, kinds)
    steps, output = out.recipes[key]
    values = list(operands)
    for step in steps:
        many = isinstance(step.result, AbstractTuple)
        abstract = result if not many and output == Operand(len(values)) else step.result
        name, (args, kwargs) = step.name, step.arguments(values)
        if out.lean and name == "conv3d.default" and has_convolution_kernels(args[0].tensor.dtype):
            name, args = "mkldnn_convolution.default", _for_onednn(*args)
        made = out.call(step.domain, name, args, kwargs, abstract)
        values += made if many else [made]
    return mapped(output, lambda item: values[item.index])


def _for_onednn(
    x: Ref,
    weight: Ref,
    bias: Ref | None = None,
    stride: Sequence[int] = (1, 1, 1),
    padding: Sequence[int] = (0, 0, 0),
    dilation: Sequence[int] = (1, 1, 1),
    groups: int = 1,
) -> list[Any]:
    """Torch takes a thin strip of a volume for a small input, and unfolds it into columns: 27
    copies of it, as a rule. These are the arguments that name oneDNN's kernel instead."""
    return [x, weight, bias, padding, stride, dilation, groups]
