"""A transposed convolution as an ordinary one that makes every phase of the stride as channels.

oneDNN's direct kernels are several times faster than its transposed ones.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

import torch

from ...ir import CNode
from ...ops import Conv, ConvBase, ConvTranspose
from ...ops.window import padded


def suits(node: CNode) -> bool:
    """Whether a convolution is an ordinary one, or can be run as one."""
    op = node.callee
    return not isinstance(op, ConvTranspose) or (op.groups == 1 and max(op.dilation) == 1)


def adds_taps(node: CNode) -> bool:
    """Whether the kernel gains taps of zero, which would spread a NaN or an infinity."""
    op, kernel = node.callee, node.args[1].tensor.sizes[2:]
    return isinstance(op, ConvTranspose) and any(map(operator.mod, kernel, op.stride))


def weights(
    op: ConvBase, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The ordinary convolution's weight and bias; its channels are (*phases, channel)."""
    count, (cin, cout, *kernel) = len(op.stride), weight.shape
    weight = padded(weight, [(0, -k % s) for k, s in zip(kernel, op.stride, strict=True)])
    taps = [n // s for n, s in zip(weight.shape[2:], op.stride, strict=True)]
    weight = weight.reshape(cin, cout, *(n for p in zip(taps, op.stride, strict=True) for n in p))
    tap_axes, phase_axes = range(2, 2 + 2 * count, 2), range(3, 2 + 2 * count, 2)
    weight = weight.flip(list(tap_axes)).permute(*phase_axes, 1, 0, *tap_axes)
    phases = math.prod(op.stride)
    return weight.reshape(phases * cout, cin, *taps), None if bias is None else bias.repeat(phases)


def blocks(
    op: ConvBase, sizes: Sequence[int], kernel: Sequence[int], result: Sequence[int]
) -> tuple[Conv, list[int], list[int], list[tuple[int, int, int]]]:
    """The ordinary convolution, its kernel size and its extents, and the crops of the result."""
    count = len(op.stride)
    taps = [-(-k // s) for k, s in zip(kernel, op.stride, strict=True)]
    pads, extents, crops = [], [], []
    for i, stride in enumerate(op.stride):
        start, rows = op.pads[i][0], result[2 + i]
        first, last = start // stride, (start + rows - 1) // stride
        pads.append((taps[i] - 1 - first, last + 1 - sizes[2 + i]))
        extents.append(last + 1 - first)
        if rows != extents[i] * stride:
            crops.append((2 + i, start - first * stride, rows))
    return Conv((1,) * count, tuple(pads), (1,) * count), taps, extents, crops


def cropped(y: torch.Tensor, crops: Sequence[tuple[int, int, int]]) -> torch.Tensor:
    for crop in crops:
        y = y.narrow(*crop)
    return y


def plan(
    op: ConvBase, sizes: Sequence[int], kernel: Sequence[int], result: Sequence[int]
) -> tuple[Conv, list[int], Callable[[torch.Tensor], torch.Tensor]]:
    """The ordinary convolution, its kernel size, and the function that interleaves its phases."""
    count, (conv, taps, extents, crops) = len(op.stride), blocks(op, sizes, kernel, result)
    apart = [result[0], *extents, *op.stride, result[1]]
    order = [0, *(1 + i + j for i in range(count) for j in (0, count)), 2 * count + 1]
    joined = [result[0], *(n * s for n, s in zip(extents, op.stride, strict=True)), result[1]]

    def shuffle(y: torch.Tensor) -> torch.Tensor:
        y = y.movedim(1, -1).reshape(apart).permute(order).reshape(joined).movedim(-1, 1)
        return cropped(y, crops)

    return conv, taps, shuffle
