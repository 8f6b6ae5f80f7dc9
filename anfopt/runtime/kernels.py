"""Faster ways than the plain lowering to compute one node. All keep channels-last layouts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ..ir import CNode, Primitive
from ..ops import Concat, ConvBase, MaxPool, Moments, Normalize, Pad, Pointwise, Slice, Upsample
from ..ops.atomic import ZeroFill
from ..ops.evaluate import lowering
from ..ops.statistics import accumulator
from ..ops.window import Pads
from .buffers import channels_last, concat, is_channels_last
from .cpu.arena import lasting_copy


def select(node: CNode, device: torch.device, overwritten: int | None) -> Callable[..., Any]:
    """The function for a node. It may write its result into operand `overwritten`."""
    op = node.callee
    assert isinstance(op, Primitive)
    match op:
        case Pointwise() if overwritten is not None:
            return _in_place(op, overwritten)
        case Normalize() if node.tensor.is_static and node.abstract == node.args[0].abstract:
            return functools.partial(_normalize, overwritten == 0)
        case Moments(axes) if device.type == "cpu":
            return functools.partial(_moments, axes)
        case ZeroFill(result):
            return functools.partial(torch.zeros, result.sizes, dtype=result.dtype, device=device)
        case Slice(axis, start, stop, 1):
            return lambda x: x.narrow(axis, start, stop - start)
        case Concat() if len(node.args) == 1 and device.type == "cpu":
            return lasting_copy
        case Concat(axis):
            return lambda *parts: concat(parts, axis)
        case Pad(pads, value, "constant") if min(map(min, pads), default=-1) >= 0:
            return functools.partial(pad, pads=pads, value=value)
        case MaxPool() if device.type == "cpu" and node.tensor.is_static and max(op.kernel) < 8:
            if min(map(min, op.pads)) >= 0 and node.tensor.dtype.is_floating_point:
                sizes = node.args[0].tensor.sizes[-len(op.kernel) :]
                return functools.partial(_max_pool, op.floored(sizes), node.tensor.sizes)
        case Upsample(factors) if device.type == "cpu" and node.tensor.is_static:
            return functools.partial(_upsample, factors)
        case ConvBase() if device.type == "cuda" and len(op.stride) > 1:
            if node.tensor.dtype.itemsize == 2:  # the layout that tensor cores work in
                return lambda x, *rest: op.lower(channels_last(x), *rest)
    return lowering(op)


def _in_place(op: Pointwise, index: int) -> Callable[..., Any]:
    function = functools.partial(getattr(torch.ops.aten, f"{op.fn}_"), **dict(op.options))
    return (lambda a, b: function(b, a)) if index else function


def _normalize(in_place: bool, x: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
    mean, scale, shift = terms.movedim(-1, 0).contiguous().unbind(0)
    offset = torch.addcmul(shift, mean, scale, value=-1)
    return torch.addcmul(offset, x, scale, out=x if in_place else torch.empty_like(x))


def _moments(axes: tuple[int, ...], x: torch.Tensor) -> torch.Tensor:
    """In two vectorized passes, ten times as fast as torch's one-pass `var_mean`."""
    mean = x.mean(axes, True, dtype=accumulator(x.dtype))
    squares = (x - mean).square_().sum(axes, True)
    return torch.stack([torch.full_like(mean, x.numel() // mean.numel()), mean, squares], -1)


def pad(x: torch.Tensor, pads: Pads, value: float = 0) -> torch.Tensor:
    """Constant padding that fills only the border. No amount is negative."""
    if not any(map(any, pads)):
        return x
    first = x.dim() - len(pads)
    shape = [*x.shape[:first], *(n + sum(p) for n, p in zip(x.shape[first:], pads, strict=True))]
    if is_channels_last(x):
        result = x.new_empty([shape[0], *shape[2:], shape[1]]).movedim(-1, 1)
    else:
        result = x.new_empty(shape)
    inside = result
    for axis, (before, after) in enumerate(pads, first):
        size = x.shape[axis]
        for start, rows in ((0, before), (before + size, after)):
            if rows:
                inside.narrow(axis, start, rows).fill_(value)
        inside = inside.narrow(axis, before, size)
    inside.copy_(x)
    return result


def _max_pool(op: MaxPool, shape: tuple[int, ...], x: torch.Tensor) -> torch.Tensor:
    """One axis at a time, as maxima of strided views: torch's kernel also builds int64 indices."""
    x = pad(x, op.pads, -math.inf)
    for i, axis in enumerate(range(len(shape) - len(op.kernel), len(shape))):
        reach = (shape[axis] - 1) * op.stride[i] + 1
        starts = range(0, op.kernel[i] * op.dilations[i], op.dilations[i])
        x, *others = (torch.ops.aten.slice(x, axis, a, a + reach, op.stride[i]) for a in starts)
        for count, other in enumerate(others):
            x = torch.maximum(x, other, out=x if count else None)
    return x if max(op.kernel) > 1 else x.clone()


def _upsample(factors: tuple[int, ...], x: torch.Tensor) -> torch.Tensor:
    if not is_channels_last(x) or x.shape[1] < 8:
        result: torch.Tensor = Upsample(factors).lower(x)
        return result
    batch, channels, *sizes = x.shape
    pairs = list(zip(sizes, factors, strict=True))
    result = x.new_empty([batch, *(n for pair in pairs for n in pair), channels])
    spread = x.movedim(1, -1)
    for axis in range(len(sizes)):
        spread = spread.unsqueeze(2 * axis + 2)
    result.copy_(spread)
    return result.view(batch, *(n * factor for n, factor in pairs), channels).movedim(-1, 1)
