"""Opens called graphs, so that a region can lie in one or pass through it."""

from __future__ import annotations

from anfopt.ir import AnfNode, CNode, FuncGraph, MakeTuple, TupleGetItem, callee_of
from anfopt.ir.origins import names_of


def opened(graph: FuncGraph) -> FuncGraph:
    """A graph on the same parameters with the calls inlined; `graph` itself if it has none."""
    while any(map(_can_open, graph.cnodes())):
        made: dict[AnfNode, AnfNode] = {}
        for node in graph.cnodes():
            if isinstance(called := node.callee, FuncGraph) and _can_open(node):
                args = (made.get(arg, arg) for arg in node.args)
                local: dict[AnfNode, AnfNode] = dict(zip(called.parameters, args, strict=True))
                for inner in called.cnodes():
                    local[inner] = _copy(inner, local, node)
                made[node] = local.get(called.output, called.output)
            else:
                made[node] = _copy(node, made, node)
        graph = FuncGraph(graph.name, graph.parameters, made[graph.output], graph.attrs)
    return graph


def _can_open(node: CNode) -> bool:
    called, given = node.callee, [arg.abstract for arg in node.args]
    return isinstance(called, FuncGraph) and given == [p.abstract for p in called.parameters]


def _copy(node: CNode, made: dict[AnfNode, AnfNode], call: CNode) -> AnfNode:
    """The copy also answers to the names of `call`, and runs on its device."""
    op, args = node.callee, [made.get(arg, arg) for arg in node.args]
    if isinstance(op, TupleGetItem) and isinstance(callee_of(items := args[0]), MakeTuple):
        assert isinstance(items, CNode)
        return items.args[op.index]
    copy = node.like(op, args, node.abstract)
    copy.origins = tuple(dict.fromkeys((*names_of(node), *names_of(call))))
    copy.device = node.device or call.device
    return copy
