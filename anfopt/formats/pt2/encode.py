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
from ..walking import translated
from .emitter import Emitter, Ref, Subgraph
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
        return encode_loop(out, op, args, inline)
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
        made = out.call(step.domain, step.name, *step.arguments(values), abstract)
        values += made if many else [made]
    return mapped(output, lambda item: values[item.index])
