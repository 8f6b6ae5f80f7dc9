"""The plain reference evaluator, and the inliner."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..ir import (
    AnfNode,
    CNode,
    Depend,
    FuncGraph,
    IRError,
    MakeTuple,
    Primitive,
    TupleGetItem,
    ValueNode,
    Weight,
    weight_of,
)
from .base import Op
from .foreign_onnx import OnnxOp


def lowering(primitive: Primitive) -> Callable[..., Any]:
    """A function that computes a primitive. Operands that are graphs come as functions."""
    match primitive:
        case Op():
            return primitive.lower
        case MakeTuple():
            return lambda *items: items
        case TupleGetItem(index):
            return lambda items: items[index]
        case Depend():
            return lambda value, *_: value
    raise IRError(f"{primitive.type_name} cannot be computed")


def last_uses(order: Sequence[CNode], output: AnfNode) -> dict[CNode, list[AnfNode]]:
    """For each call in `order`, the arguments that nothing needs afterwards."""
    last = {arg: node for node in order for arg in node.args if arg is not output}
    dying: dict[CNode, list[AnfNode]] = {node: [] for node in order}
    for arg, node in last.items():
        dying[node].append(arg)
    return dying


def evaluate(
    graph: FuncGraph,
    args: Sequence[Any],
    *,
    load: Callable[[Weight], Any] = lambda weight: weight.load(),
    lower: Callable[[Primitive], Callable[..., Any]] = lowering,
) -> Any:
    """Call `graph`, one operator at a time, with no tuning and no placement."""
    values: dict[AnfNode, Any] = dict(zip(graph.parameters, args, strict=True))

    def call(callee: FuncGraph, *args: Any) -> Any:
        return evaluate(callee, args, load=load, lower=lower)

    def value(node: AnfNode) -> Any:
        if isinstance(node, ValueNode):
            if isinstance(node.value, FuncGraph):
                return functools.partial(call, node.value)
            return lower(node.value) if isinstance(node.value, Primitive) else node.value
        weight = weight_of(node)
        return values[node] if weight is None else load(weight)

    for node, dying in last_uses(graph.cnodes(), graph.output).items():
        site = [node] if isinstance(node.callee, OnnxOp) else []
        values[node] = value(node.inputs[0])(*site, *map(value, node.args))
        for arg in dying:
            values.pop(arg, None)
    return value(graph.output)


def inline(graph: FuncGraph, args: Sequence[AnfNode]) -> AnfNode:
    """A copy of the nodes of `graph` that reads `args` for its parameters; returns its output."""
    new: dict[AnfNode, AnfNode] = dict(zip(graph.parameters, args, strict=True))
    for node in graph.cnodes():
        new[node] = node.like(node.callee, [new.get(arg, arg) for arg in node.args], node.abstract)
    return new.get(graph.output, graph.output)
