"""Kernels that beat the plain lowering on any device. All keep channels-last layouts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..ir import CNode, Primitive
from ..ops import Concat, Normalize, Pad, Pointwise, Slice
from ..ops.atomic import ZeroFill
from ..ops.evaluate import lowering
from ..ops.window import Pads
from .buffers import concat, is_channels_last


def select(node: CNode, device: torch.device, overwritten: int | None) -> Callable[..., Any]:
    """The function for a node. It may write its result into operand `overwritten`."""
    op = node.callee
    assert isinstance(op, Primitive)
    match op:
        case Pointwise() if overwritten is not None:
            return _in_place(op, overwritten)
        case Normalize() if node.tensor.is_static and node.abstract == node.args[0].abstract:
            return functools.partial(_normalize, overwritten == 0)
        case ZeroFill(result):
            return functools.partial(torch.zeros, result.sizes, dtype=result.dtype, device=device)
        case Slice(axis, start, stop, 1):
            return lambda x: x.narrow(axis, start, stop - start)
        case Concat(axis):
            return lambda *parts: concat(parts, axis)
        case Pad(pads, value, "constant") if min(map(min, pads), default=-1) >= 0:
            return functools.partial(pad, pads=pads, value=value)
    return lowering(op)


def _in_place(op: Pointwise, index: int) -> Callable[..., Any]:
    function = functools.partial(getattr(torch.ops.aten, f"{op.fn}_"), **dict(op.options))
    return (lambda a, b: function(b, a)) if index else function


def _normalize(in_place: bool, x: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
    mean, scale, shift = terms.movedim(-1, 0).contiguous().unbind(0)
    offset = torch.addcmul(shift, mean, scale, value=-1)
    return torch.addcmul(offset, x, scale, out=x if in_place else torch.empty_like(x))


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
