"""Removes what nothing needs. A call with no user at all is never part of a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, cast

import attrs

from anfopt.editor import called_by, is_pure
from anfopt.ir import (
    AbstractTuple,
    AnfNode,
    CNode,
    Depend,
    FuncGraph,
    MakeTuple,
    Parameter,
    TupleGetItem,
    ValueNode,
    callee_of,
    graph_of,
    toposort,
)
from anfopt.ops import Foreign, inline
from anfopt.ops.foreign_onnx import OnnxOp
from anfopt.passbase import PassContext, register_pass
from anfopt.pattern import Match, Rule, call, rule

from ..rewriting import RewritePass

_BRANCHING = ("Call", "onnx.If", "higher_order.cond")


@register_pass
@attrs.frozen
class RemoveDeadCode(RewritePass):
    """Remove tuples that are only taken apart, and unused results and parameters of subgraphs."""

    name: ClassVar[str] = "remove_dead_code"

    def rules(self, context: PassContext) -> Sequence[Rule]:
        return [_item, _repacked, _idle_wait, _unused_results, _unused_parameters]


@rule(call(TupleGetItem, call(MakeTuple, name="items")), "tuple items")
def _item(m: Match) -> AnfNode | None:
    return m.call("items").args[cast(TupleGetItem, m.node.callee).index]


@rule(call(MakeTuple, call(TupleGetItem, "whole"), ...), "tuples")
def _repacked(m: Match) -> AnfNode | None:
    same = m.node is not m.graph.output and all(
        callee_of(arg) == TupleGetItem(index) and cast(CNode, arg).args[0] is m["whole"]
        for index, arg in enumerate(m.node.args)
    )
    return m["whole"] if same else None


def _with_effects(m: Match) -> dict[AnfNode, bool]:
    """For each call, whether it or one that it depends on is impure."""
    found: dict[AnfNode, bool] = {}
    for node in m.graph.cnodes():
        found[node] = not is_pure(node) or any(found.get(arg) for arg in node.args)
    return found


@rule(call(Depend, "value", ...), "unused results")
def _idle_wait(m: Match) -> AnfNode | None:
    effects, waits = m.memo(_with_effects), m.node.args[1:]
    needed = [arg for arg in waits if effects.get(arg, isinstance(arg, CNode))]
    if needed and len(needed) == len(waits):
        return None
    return m.node.like(Depend(), [m["value"], *needed]) if needed else m["value"]


def _passed(node: CNode) -> Sequence[object]:
    """What a call hands to the last parameters of each of its graphs."""
    op = node.callee
    if isinstance(op, OnnxOp):
        return node.args[op.subgraphs.stop :]
    return op.arguments(node.args)[0][-1] if isinstance(op, Foreign) else node.args


def _rebuilt(node: CNode, dropped: Sequence[int], results: Sequence[int] | None) -> CNode:
    """The call without the `dropped` ones of what it passes, and with only these `results`."""
    op, passed, abstract = node.callee, _passed(node), node.abstract
    kept = [each for index, each in enumerate(passed) if index not in dropped]
    if results is not None:
        abstract = AbstractTuple(tuple(cast(AbstractTuple, abstract).items[i] for i in results))

    def pruned(graph: FuncGraph) -> FuncGraph:
        parameters = [Parameter(p.name, p.abstract) for p in graph.parameters]
        output, own = inline(graph, parameters), len(parameters) - len(passed)
        if results is not None and isinstance(output, CNode):
            output = output.like(MakeTuple(), [output.args[i] for i in results])
        parameters = [p for index, p in enumerate(parameters, -own) if index not in dropped]
        return FuncGraph(graph.name, parameters, output, dict(graph.attrs))

    if isinstance(op, FuncGraph):
        return node.like(pruned(op), cast(list[AnfNode], kept), abstract)
    args = [ValueNode(pruned(graph)) if (graph := graph_of(arg)) else arg for arg in node.args]
    if isinstance(op, OnnxOp):
        args[op.subgraphs.stop :] = cast(list[AnfNode], kept)
        return node.like(attrs.evolve(op, result=abstract), args)
    assert isinstance(op, Foreign)
    given, keywords = op.arguments(args)
    return node.like(
        *Foreign.of(op.domain, op.name, [*given[:-1], kept], keywords, abstract, AnfNode)
    )


def _is_sole_caller(m: Match) -> bool:
    """A graph that several calls share is not copied for one of them."""
    return all(m.editor.manager.references(graph) == 1 for graph in called_by(m.node))


@rule(call((*_BRANCHING, "onnx.Loop", "onnx.Scan")), "unused parameters")
def _unused_parameters(m: Match) -> AnfNode | None:
    graphs, count = called_by(m.node), len(_passed(m.node))
    dropped = [i for i in range(count) if not any(m.uses(g.parameters[i - count]) for g in graphs)]
    if not dropped or not _is_sole_caller(m):
        return None
    return _rebuilt(m.node, dropped, None)


@rule(call(_BRANCHING), "unused results")
def _unused_results(m: Match) -> AnfNode | None:
    node, readers = m.node, m.editor.manager.users(m.node)
    outputs = [graph.output for graph in called_by(node)]
    if not all(isinstance(reader.callee, TupleGetItem) for reader in readers):
        return None
    if not all(isinstance(callee_of(output), MakeTuple) for output in outputs):
        return None
    indices = {reader: cast(TupleGetItem, reader.callee).index for reader in readers}
    used = sorted(set(indices.values()))
    if len(used) == len(cast(AbstractTuple, node.abstract).items) or not _is_sole_caller(m):
        return None
    inside = toposort(outputs)
    needed = set(toposort(cast(CNode, output).args[i] for output in outputs for i in used))
    gone = [node, *(each for each in inside if each not in needed)]
    if not all(map(is_pure, inside)) or any(map(m.editor.is_frozen, readers)):
        return None
    if all(m.editor.permits(each, reader) for each in gone for reader in readers):
        new = _rebuilt(node, (), used)
        for reader, index in indices.items():
            m.replace(reader, reader.like(TupleGetItem(used.index(index)), [new], reader.abstract))
    return None
