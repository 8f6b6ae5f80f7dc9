"""Predicts working memory and work from shapes alone."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from .ir import AnfNode, CNode, FuncGraph, TupleGetItem, callee_of, graph_of
from .ops import Cast, Conv, ConvBase, Foreign, Loop, MaxPool, Op, Pad, Permute, Slice
from .storage import Storage, allocates


def own_bytes(node: CNode) -> int:
    """The size of the buffer that a call may allocate for its result."""
    op = node.callee
    if isinstance(op, TupleGetItem):
        return node.abstract.nbytes if allocates(node) else 0
    if isinstance(op, Slice | Permute) or not isinstance(op, Op | FuncGraph):
        return 0
    if isinstance(op, Op) and op.is_view and not isinstance(op, Cast | Pad | Foreign):
        return 0 if isinstance(callee_of(node.args[0]), Foreign) else node.abstract.nbytes
    return node.abstract.nbytes


def scratch_bytes(node: CNode, tuned: bool = True) -> int:
    """What a call's kernel allocates and frees again."""
    op, result = node.callee, node.abstract.nbytes
    if isinstance(op, ConvBase):
        x, weight = node.args[0].tensor, node.args[1].tensor
        if x.dtype == torch.float64:  # unfolded into columns
            columns = x.nbytes if not isinstance(op, Conv) else x.nbytes // math.prod(op.stride)
            return result + columns * math.prod(weight.sizes[2:])
        if not tuned:  # reordered to a blocked layout and back
            return x.nbytes + result
        reordered = 0 if allocates(node.args[0]) else x.nbytes
        plain = isinstance(op, Conv) and all(before == after for before, after in op.pads)
        return reordered + (0 if plain else result)
    if isinstance(op, MaxPool):
        return (
            2 * result
            if not tuned
            else node.args[0].abstract.nbytes * (1 + any(map(any, op.pads))) // 2
        )
    if isinstance(op, Foreign):
        return max((arg.abstract.nbytes for arg in node.args if isinstance(arg, CNode)), default=0)
    return 0


def timeline(graph: FuncGraph, tuned: bool = True, owned: int = 0) -> Iterator[tuple[CNode, int]]:
    """Each call, with the most memory in use while it runs.

    The first `owned` parameters count as working memory until their last use.
    """
    storage = Storage(graph)
    held: dict[AnfNode, int] = {p: p.abstract.nbytes for p in graph.parameters[:owned]}
    dying: dict[CNode, list[AnfNode]] = {}
    for root, last in storage.last.items():
        dying.setdefault(last, []).append(root)
    live = sum(held.values())
    for node in storage.order:
        op, size, extra = node.callee, own_bytes(node), scratch_bytes(node, tuned)
        if isinstance(op, Loop):
            sources = node.args[op.body_count :]
            for source in storage.recycled(node).values() if tuned else ():
                live -= held.pop(sources[source])
            step = max(_step_peak(node, op, number, tuned) for number in range(op.body_count))
            extra = step if tuned else max(step, size)
        elif isinstance(op, FuncGraph):
            extra = max(0, _peak(op, tuned) - size)
        elif isinstance(op, TupleGetItem) and size:
            held[node.args[0]] -= min(size, held[node.args[0]])
            live -= size
        elif tuned and (index := storage.overwritten(node)) is not None:
            live -= held.pop(node.args[index])
        held[node] = size
        live += size
        yield node, live + extra
        for root in dying.get(node, ()):
            live -= held.pop(root, 0)


def _peak(graph: FuncGraph, tuned: bool, owned: int = 0) -> int:
    return max((size for _, size in timeline(graph, tuned, owned)), default=0)


def _step_peak(node: CNode, loop: Loop, number: int, tuned: bool) -> int:
    body = graph_of(node.args[number])
    assert body is not None
    windows = next((len(stage.windows) for stage in loop.stages if stage.body == number), 0)
    return _peak(body, tuned, len(body.parameters) - windows)


def peak_memory(graph: FuncGraph, *, tuned: bool = True) -> int:
    """Working memory in bytes, on the tuned runtime or else under plain torch."""
    return _peak(graph, tuned)


def node_flops(node: CNode) -> int:
    op = node.callee
    if isinstance(op, Loop):
        bodies = [graph_of(arg) for arg in node.args[: op.body_count]]
        each = [total_flops(body) if body else 0 for body in bodies]
        return sum(stage.count * each[stage.body] for stage in op.stages)
    if isinstance(op, FuncGraph):
        return total_flops(op)
    return op.flops([arg.abstract for arg in node.args], node.abstract) if isinstance(op, Op) else 0


def total_flops(graph: FuncGraph) -> int:
    """Floating-point operations of one call, every step of every loop included."""
    return sum(map(node_flops, graph.cnodes()))
