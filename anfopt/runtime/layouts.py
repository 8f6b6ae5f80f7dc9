"""Which axis of a value is likely to be innermost in memory. Kernels are chosen by that, but they
give the same answer for any strides."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ..analysis.memory import storage_of
from ..ir import AbstractTensor, AnfNode, CNode, FuncGraph, TupleGetItem, graph_of
from ..ops import (
    BatchNorm,
    Border,
    Concat,
    ConvBase,
    LayerNorm,
    Linear,
    Loop,
    MatMul,
    Normalize,
    Pad,
    Permute,
    PixelShuffle,
    Pointwise,
    Reshape,
    Resize,
    Slice,
    Upsample,
)
from ..ops.pool import PoolBase

_KEEP_LAYOUT = Pointwise | Normalize | Slice | Border | Concat | PoolBase | Upsample | Pad
_KEEP_CHANNELS_LAST = BatchNorm | Resize | PixelShuffle


def handed_on(root: FuncGraph) -> dict[AnfNode, int]:
    """For the results of loops, and the arguments of their steps, where that is known."""
    found: dict[AnfNode, int] = {}
    _follow(root, found, is_root=True)
    return found


def _follow(
    graph: FuncGraph, found: dict[AnfNode, int], is_root: bool = False
) -> dict[AnfNode, int]:
    """Adds to `found`, and returns the axes of this graph's own values."""
    known: dict[AnfNode, int] = {x: found[x] for x in graph.parameters if x in found}
    storage, results = storage_of(graph), dict[AnfNode, Mapping[int, int]]()
    for node in storage.order:
        op, like = node.callee, node.abstract
        if isinstance(op, Loop):
            axes = _follow_steps(node, op, known, found)
            # One that is parked may lie in a file, of which only torch's slices read a part.
            results[node] = {index: axis for index, axis in axes.items() if index not in op.host}
        elif not isinstance(like, AbstractTensor) or not like.is_static:
            continue
        elif isinstance(op, TupleGetItem):
            axis = results.get(node.args[0], {}).get(op.index)
            if axis is not None and not (is_root and node in storage.outputs):
                known[node] = found[node] = axis
        elif isinstance(op, Linear | MatMul | LayerNorm):
            known[node] = like.rank - 1
        elif isinstance(op, ConvBase) or (
            isinstance(op, _KEEP_CHANNELS_LAST) and known.get(node.args[0]) == 1
        ):
            known[node] = 1
        elif (axis := inner_axis(node, known)) is not None:
            known[node] = axis
    return known


def _follow_steps(
    node: CNode, loop: Loop, known: Mapping[AnfNode, int], found: dict[AnfNode, int]
) -> dict[int, int]:
    """The axes of the loop's results."""
    sources = [known.get(x) for x in node.args[loop.body_count :]]
    kept, results = list[int | None](), dict[int, int]()
    for stage in loop.stages:
        body = graph_of(node.args[stage.body])
        assert body is not None
        given = zip(
            body.parameters, (*kept, *(sources[w.source] for w in stage.windows)), strict=False
        )
        found |= {x: axis for x, axis in given if axis is not None}
        made = list(map(_follow(body, found).get, body.outputs))
        for index, axis in zip(stage.writes, made, strict=False):
            if axis in (1, loop.results[index].rank - 1):  # a result has one of two layouts
                results.setdefault(index, axis)
        kept = made[len(stage.writes) :]
    return results


def inner_axis(node: CNode, known: Mapping[AnfNode, int]) -> int | None:
    """Where the channels of a result lie, from where they lie in the `known` operands."""
    x = next((arg for arg in node.args if arg in known), None)
    if x is None:
        return None
    op, axis = node.callee, known[x]
    if isinstance(op, Permute):
        return op.order.index(axis)
    if isinstance(op, Reshape):
        before = math.prod(x.tensor.sizes[:axis]), x.tensor.sizes[axis]
        places = [(math.prod(op.shape[:i]), extent) for i, extent in enumerate(op.shape)]
        return places.index(before) if before in places else None
    return axis if isinstance(op, _KEEP_LAYOUT) and node.tensor.rank == x.tensor.rank else None


def wanted_inner(nodes: Sequence[CNode]) -> dict[AnfNode, int]:
    """Where the channels lie in the values that flow into a convolution. Such a value either
    has them innermost already, or would be copied so for the convolution."""
    wanted: dict[AnfNode, int] = {}
    for node in reversed(nodes):
        if isinstance(node.callee, ConvBase):
            wanted[node.args[0]] = 1
        elif node in wanted and isinstance(node.callee, _KEEP_LAYOUT):
            rank = node.tensor.rank
            tensors = (a for a in node.args if isinstance(a.abstract, AbstractTensor))
            wanted |= {arg: wanted[node] for arg in tensors if arg.tensor.rank == rank}
    return wanted
