"""The walk that both writers make over a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..ir import AnfNode, CNode, FuncGraph, Parameter, ValueNode, weight_of


def translated(
    graph: FuncGraph,
    args: Sequence[Any],
    weight: Callable[[Parameter], Any],
    call: Callable[[CNode, list[Any]], Any],
) -> Any:
    """What stands for the output, given what stands for the parameters, a weight and a call."""
    values: dict[AnfNode, Any] = dict(zip(graph.parameters, args, strict=True))

    def value(node: AnfNode) -> Any:
        if isinstance(node, ValueNode):
            return node.value
        return weight(node) if isinstance(node, Parameter) and weight_of(node) else values[node]

    for node in graph.cnodes():
        values[node] = call(node, [value(arg) for arg in node.args])
    return value(graph.output)
