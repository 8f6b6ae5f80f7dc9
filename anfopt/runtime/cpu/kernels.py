"""Kernels of torch's operators that beat the plain lowering on the CPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ...ir import CNode
from ...ops import Concat, MaxPool, Moments, Upsample
from ...ops.statistics import accumulator
from .. import kernels
from ..buffers import is_channels_last
from .arena import lasting_copy


def select(node: CNode, overwritten: int | None) -> Callable[..., Any]:
    match op := node.callee:
        case Moments(axes):
            return functools.partial(_moments, axes)
        case Concat() if len(node.args) == 1:
            return lasting_copy
        case MaxPool() if node.tensor.is_static and max(op.kernel) < 8:
            if min(map(min, op.pads)) >= 0 and node.tensor.dtype.is_floating_point:
                sizes = node.args[0].tensor.sizes[-len(op.kernel) :]
                return functools.partial(_max_pool, op.floored(sizes), node.tensor.sizes)
        case Upsample(factors) if node.tensor.is_static:
            return functools.partial(_upsample, factors)
    return kernels.select(node, torch.device("cpu"), overwritten)


def _moments(axes: tuple[int, ...], x: torch.Tensor) -> torch.Tensor:
    """In vectorized passes, several times as fast as torch's one-pass `var_mean`. The first mean is
    rough, and a norm of flat data magnifies its error, so the deviations from it correct it."""
    rough = x.mean(axes, True, dtype=accumulator(x.dtype))
    count, away = x.numel() // rough.numel(), x - rough
    error = away.mean(axes, True).nan_to_num_(0, 0, 0)
    squares = (away.square_().sum(axes, True) - count * error * error).clamp_min_(0)
    return torch.stack([torch.full_like(rough, count), rough + error, squares], -1)


def _max_pool(op: MaxPool, shape: tuple[int, ...], x: torch.Tensor) -> torch.Tensor:
    """One axis at a time, as maxima of strided views: torch's kernel also builds int64 indices."""
    x = kernels.pad(x, op.pads, -math.inf)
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
