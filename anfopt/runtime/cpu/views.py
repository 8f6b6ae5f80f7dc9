"""How values lie in the results of native kernels, whose strides are known before they run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...ir import AnfNode, CNode
from ...ops import Permute, Reshape, Slice
from ...ops.base import put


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
