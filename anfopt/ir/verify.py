"""The verifier."""

from __future__ import annotations

from .abstract import compatible
from .errors import IRError
from .node import AnfNode, FuncGraph, Parameter
from .primitive import Primitive, Return


def verify(root: FuncGraph) -> None:
    """Raise IRError, naming the node, unless `root` and the graphs it calls are well formed.

    There is no cycle, recursion or closure, and every abstract agrees with its shape rule.
    """
    owners: dict[AnfNode, FuncGraph] = {}
    for graph in root.graphs():
        cnodes = graph.cnodes()
        for parameter in graph.parameters:
            if parameter.default is not None:
                raise IRError(
                    f"graph {graph.name!r} lists the weight {parameter.name!r} as an input"
                )
        for node in (*graph.parameters, *cnodes):
            if node in owners:
                raise IRError(
                    f"node {node.name!r} is in both graph {owners[node].name!r} "
                    f"and graph {graph.name!r}"
                )
            owners[node] = graph
        for user in (*cnodes, graph.return_node):
            for arg in user.args:
                if isinstance(arg, Parameter):
                    _verify_parameter(arg, graph, owners.get(arg) is graph)
        for cnode in cnodes:
            callee = cnode.callee
            if isinstance(callee, Return):
                raise IRError(f"a Return is used as a value in graph {graph.name!r}")
            inferred = cnode.infer()
            if not compatible(cnode.abstract, inferred):
                raise IRError(
                    f"node {cnode.name!r} is marked {cnode.abstract}, but computes {inferred}"
                )
            if isinstance(callee, Primitive):
                callee.check(cnode.args)


def _verify_parameter(node: Parameter, graph: FuncGraph, listed: bool) -> None:
    if node.default is None:
        if not listed:
            raise IRError(f"graph {graph.name!r} reads {node.name!r}, not one of its parameters")
    elif node.abstract != node.default.abstract:
        raise IRError(
            f"weight {node.name!r} is marked {node.abstract}, but holds {node.default.abstract}"
        )
