"""How values lie in the results of native kernels, whose strides are known before they run."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...ir import AbstractTensor, AnfNode, CNode
from ...ops import (
    Border,
    Concat,
    ConvBase,
    Normalize,
    Pad,
    Permute,
    Pointwise,
    Reshape,
    Slice,
    Upsample,
)
from ...ops.base import put
from ...ops.pool import PoolBase

_KEEP_LAYOUT = Pointwise | Normalize | Slice | Border | Concat | PoolBase | Upsample | Pad


class View(NamedTuple):
    """A value that starts `offset` elements into that of `base`."""

    base: AnfNode
    offset: int
    strides: Sequence[int]


class Run(NamedTuple):
    """Adjacent axes that step through memory as one."""

    extent: int
    stride: int


def dense_strides(shape: Sequence[int], outermost_first: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(outermost_first):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


def has_strides(shape: Sequence[int], strides: Sequence[int], wanted: Sequence[int]) -> bool:
    """Those of an axis with one row do not count."""
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, wanted, strict=True))


def has_inner_channels(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return len(shape) > 2 and strides[1] == 1 < min(shape[1], strides[-1])


def runs_of(shape: Sequence[int], strides: Sequence[int]) -> list[Run]:
    runs: list[Run] = []
    for extent, stride in zip(shape, strides, strict=True):
        if runs and runs[-1].stride == extent * stride:
            runs[-1] = Run(runs[-1].extent * extent, stride)
        elif extent > 1:
            runs.append(Run(extent, stride))
    return runs


def view_of(node: CNode, operand: View) -> View | None:
    """The value of a node whose first operand is that view, if it needs no copy."""
    base, offset, strides = operand
    match node.callee:
        case Permute(order):
            return View(base, offset, [strides[axis] for axis in order])
        case Slice(axis, start, _, step):
            stride = strides[axis]
            return View(base, offset + start * stride, put(tuple(strides), axis, step * stride))
        case Reshape(shape):
            found = _split(runs_of(node.args[0].tensor.sizes, strides), shape)
            return None if found is None else View(base, offset, found)
    return None


def _split(runs: list[Run], shape: Sequence[int]) -> list[int] | None:
    """The strides of `shape`, unless one of its axes reaches from one run into the next."""
    strides, (left, stride) = list[int](), Run(1, 1)
    for extent in reversed(shape):
        if left == 1 and runs:
            left, stride = runs.pop()
        if left % extent:
            return None
        strides.insert(0, stride)
        left, stride = left // extent, stride * extent
    return strides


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


def joined_alike(nodes: Sequence[CNode], known: Mapping[AnfNode, int]) -> dict[AnfNode, int]:
    """Where the channels lie in rows that a step only joins or keeps. Nothing says how its
    arguments lie, but mostly that is as the `known` values do whose rows have the same shape."""

    def rows(node: AnfNode, axis: int) -> tuple[object, ...]:
        return axis, node.tensor.dims[:axis], node.tensor.dims[axis + 1 :]

    joins = {
        node: rows(node, op.axis)
        for node in nodes
        if isinstance(op := node.callee, Concat | Border) and node not in known
    }
    axes = {axis for axis, *_ in joins.values()}
    inner = {
        rows(n, axis): at
        for n, at in known.items()
        for axis in range(n.tensor.rank)
        if axis in axes and axis != at
    }
    return {node: inner[shape] for node, shape in joins.items() if shape in inner}
