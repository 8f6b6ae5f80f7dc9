"""The order in which a kernel visits its elements, and the buffers for its results."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def memory_order(shape: Sequence[int], operands: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """The axes, outermost first, as the largest operand lies in memory."""
    strides = max(
        (x.expand(*shape).stride() for x in operands),
        key=lambda own: [n > 1 and step > 0 for n, step in zip(shape, own, strict=True)].count(
            True
        ),
    )
    moving = [axis for axis, n in enumerate(shape) if n > 1 and strides[axis]]
    ranked = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return tuple(next(ranked) if axis in moving else axis for axis in range(len(shape)))


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)
