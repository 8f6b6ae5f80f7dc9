"""Takes back the NaNs that a library's kernel puts where they do not belong.

Some convolutions multiply pixels next to a window by weights of zero, and attention adds a mask to
the scores that it hides. That does no harm unless one of those is a NaN or an infinity, and then it
always leaves a NaN. So a result is looked through, and the parts of it that hold a NaN are made
again, from no more than they should read.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import torch

from ...ir import AbstractTensor, CNode
from ...ops import Attention, Conv, ConvBase, Op
from ...ops.statistics import accumulator
from ...ops.window import padded

_CHANNEL_BLOCK = 32
"""oneDNN reads channels of half types in blocks of up to this many, into the next pixel's."""

_BOX = 1 << 15
"""About how many numbers a box has, and its share of the weight: too few to matter to a budget."""

_KEY_BLOCK = 512
"""Torch's causal attention skips hidden values in blocks of this many."""


def reads_past_channels(conv: CNode) -> bool:
    op, weight = conv.callee, conv.args[1].tensor
    assert isinstance(op, ConvBase)
    depth = op.channels(weight)[0] // op.groups
    return weight.dtype in (torch.float16, torch.bfloat16) and depth % _CHANNEL_BLOCK != 0


def mended(op: ConvBase, kernel: Callable[..., torch.Tensor], *args: torch.Tensor) -> torch.Tensor:
    """The convolution of `args` by `kernel`, with only the NaNs that belong in it."""
    result = kernel(*args)
    if result.numel() and result.amax().isnan():
        steps = _box_sizes(op, args[0], args[1], result)
        starts = (range(0, n, step) for n, step in zip(result.shape, steps, strict=True))
        for corner in itertools.product(*starts):
            box = result[tuple(slice(a, a + n) for a, n in zip(corner, steps, strict=True))]
            if box.amax().isnan():
                box.copy_(_remade(op, args, corner, box.shape))
    return result


def _box_sizes(
    op: ConvBase, x: torch.Tensor, weight: torch.Tensor, result: torch.Tensor
) -> list[int]:
    batch, channels, *size = result.shape
    channels = min(channels, max(1, _BOX * channels // weight.numel()))
    for_each_pixel = channels + x.shape[1] * (math.prod(op.stride) if isinstance(op, Conv) else 1)
    extents = [batch, *size]
    while max(extents) > 1 and math.prod(extents) * for_each_pixel > _BOX:
        longest = extents.index(max(extents))
        extents[longest] = math.ceil(extents[longest] / 2)
    return [extents[0], channels, *extents[1:]]


def _remade(
    op: Op, args: Sequence[torch.Tensor], corner: Sequence[int], sizes: Sequence[int]
) -> torch.Tensor:
    """A box of the result, from torch's plain operator in float32 or better."""
    inside = []
    for axis, (start, rows) in enumerate(zip(corner, sizes, strict=True)):
        given = [AbstractTensor.of(arg) for arg in args]
        whole = op.infer(given)
        assert isinstance(whole, AbstractTensor)
        piece = op.region(axis, start, start + rows, given, whole)
        args = [
            arg if need is None else arg.narrow(need.axis, need.lo, need.hi - need.lo)
            for arg, need in zip(args, piece.needs, strict=True)
        ]
        op = piece.op
        inside.append(slice(start - piece.lo, start - piece.lo + rows))
    made: torch.Tensor = op.lower(*(arg.to(accumulator(arg.dtype)) for arg in args))
    return made[tuple(inside)]


def mended_attention(op: Attention, *args: torch.Tensor) -> torch.Tensor:
    """A later strip of causal attention, which torch can only be told of by a mask."""
    assert op.causal is not None
    q, k, v = args
    result: torch.Tensor = op.lower(q, k, v)
    if result.numel() and result.amax().isnan():
        scale = op.scale if op.scale is not None else q.shape[-1] ** -0.5
        for row, made in enumerate(result.split(1, -2)):
            if made.amax().isnan():
                seen = op.causal + row + 1
                values = v[..., : math.ceil(seen / _KEY_BLOCK) * _KEY_BLOCK, :]
                scores = (q[..., row : row + 1, :] * scale) @ k[..., :seen, :].mT
                shares = padded(scores.softmax(-1), [(0, values.shape[-2] - scores.shape[-1])])
                made.copy_(shares @ values)
    return result
