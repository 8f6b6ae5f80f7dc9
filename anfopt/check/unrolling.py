"""Writing out the steps of loops, so that what they compute can be reached from outside."""

from __future__ import annotations

from ..ir import (
    AbstractTuple,
    AnfNode,
    CNode,
    FuncGraph,
    FuncGraphManager,
    MakeTuple,
    TupleGetItem,
    graph_of,
)
from ..ops import Concat, Loop, Need, OpenLoop, Window, inline, rows_of


def unrolled(source: FuncGraph) -> FuncGraph:
    """A copy of `source` that calls no Loop."""
    graph = source.clone()
    manager = FuncGraphManager(graph)
    while loops := [node for node in graph.cnodes() if isinstance(node.callee, Loop)]:
        manager.replace(loops[0], _steps_of(loops[0]))
    for node in graph.cnodes():
        if isinstance(op := node.callee, TupleGetItem) and node in manager.node_users:
            manager.replace(node, items_of(node.args[0])[op.index])
    return graph


def items_of(node: AnfNode) -> list[AnfNode]:
    """A node for each item of a tuple; any other value is its own only item."""
    if not isinstance(node.abstract, AbstractTuple):
        return [node]
    if isinstance(node, CNode) and isinstance(node.callee, MakeTuple):
        return list(node.args)
    return [CNode(TupleGetItem(i), [node]) for i in range(len(node.abstract.items))]


def _steps_of(node: CNode) -> CNode:
    """What `Loop.lower` computes, as nodes."""
    loop = node.callee
    assert isinstance(loop, Loop)
    sources = node.args[loop.body_count :]
    if isinstance(loop, OpenLoop):  # its last step computes all of it
        whole = graph_of(node.args[3])
        assert whole is not None
        made = items_of(inline(whole, [sources[w.source] for w in loop.stages[3].windows]))
        return CNode(MakeTuple(), made)
    strips: list[list[AnfNode]] = [[] for _ in loop.results]
    kept: list[AnfNode] = []
    for stage in loop.stages:
        body = graph_of(node.args[stage.body])
        assert body is not None
        for step in range(stage.count):
            windows = [_read(w, sources[w.source], step) for w in stage.windows]
            made = items_of(inline(body, [*kept, *windows]))
            for index, strip in zip(stage.writes, made, strict=False):
                strips[index].append(strip)
            kept = made[len(stage.writes) :]
    joined = (CNode(Concat(axis), parts) for axis, parts in zip(loop.axes, strips, strict=True))
    return CNode(MakeTuple(), joined)


def _read(window: Window, source: AnfNode, step: int) -> AnfNode:
    if window.axis is None:
        return source
    start = window.start + step * window.stride
    return rows_of(source, Need(window.axis, start, start + window.size))
