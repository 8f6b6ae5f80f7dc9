"""Convolutions on the CPU through oneDNN: channels-last, weights packed once, epilogue fused.

`torch.ops.mkldnn` is private to torch, and its kernels are called in this file alone.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from ...ir import AnfNode, CNode
from ...ops import Conv, ConvBase, Pointwise
from ...ops.conv import is_single_slice
from ...ops.window import padded
from ...support.internals import private
from ...target.cost import has_convolution_kernels
from ..kernels import pad
from ..weights import Weights
from . import subpixel
from .chains import added_to, scalars_of

Activation = tuple[str, list[float], str]
"""oneDNN's name for it, its scalars and its algorithm."""

Packed = Callable[[Hashable, Callable[..., Any]], Any]
"""Applies a function to a convolution's weight and bias, once per key."""

LONGEST_ROW = 2048
"""oneDNN caches tables for each shape that grow with the row: gigabytes, for minutes of audio."""

_NEEDED = "_reorder_convolution_weight", "_convolution_pointwise"
_NONE: Activation = ("none", [], "")
_PLAIN = {"sigmoid": "sigmoid", "tanh": "tanh", "silu": "swish", "hardswish": "hardswish"}
"""ReLU and the other clamps are not fused, since oneDNN's turn a NaN into one of their bounds."""


class Epilogue(NamedTuple):
    """The `length` nodes after a convolution: the addition of `operands`, or an activation."""

    length: int = 0
    operands: tuple[AnfNode, ...] = ()
    activation: Activation = _NONE


def supports(node: CNode) -> bool:
    if not all(private(f"torch:ops.mkldnn.{name}") for name in _NEEDED):
        return False  # torch's public convolution runs instead
    if is_single_slice(node.args[0].tensor.dims, node.args[1].tensor.dims, node.tensor.dtype):
        return False
    fixed = node.args[0].tensor.numel and node.tensor.numel
    return bool(fixed) and subpixel.suits(node) and has_convolution_kernels(node.tensor.dtype)


def epilogue(chain: Sequence[CNode]) -> Epilogue:
    """How much of a convolution's chain of sole users the kernel can apply."""
    conv, *rest = chain
    op = conv.callee
    if rest and isinstance(op, Conv) and (operands := added_to(conv, rest[0])):
        width, kernel = (arg.tensor.sizes[-1] for arg in conv.args[:2])
        pads = op.for_width(width, kernel, conv.tensor.dtype).pads
        if any(before != after or before < 0 for before, after in pads):
            return Epilogue()
        if 1 in (conv.tensor.sizes[1], math.prod(conv.tensor.sizes[2:])):
            return Epilogue()  # torch 2.11 fails to add to a result that is dense in both layouts
        return Epilogue(1, operands)
    activation = _activation(rest[0], conv) if rest else None
    return Epilogue(1, (), activation) if activation else Epilogue()


def _activation(node: CNode, operand: CNode) -> Activation | None:
    op, scalars = node.callee, scalars_of(node, operand)
    if not isinstance(op, Pointwise) or scalars is None:
        return None
    match op.fn, scalars:
        case fn, [] if fn in _PLAIN:
            return _PLAIN[fn], [], ""
        case "gelu", []:
            return "gelu", [], str(dict(op.options).get("approximate", "none"))
        case "leaky_relu", [] | [_] if all(scalars):  # with a slope of 0 it is a ReLU
            return "leaky_relu", scalars or [0.01], ""
    return None


def convolution(node: CNode, after: Epilogue, weights: Weights) -> Callable[..., torch.Tensor]:
    """A function of the input and the epilogue's operands."""

    def packed(how: Hashable, make: Callable[..., Any]) -> Any:
        return weights.made(how, node.args[1:], make)

    op = node.callee
    assert isinstance(op, ConvBase)
    sizes, kernel = node.args[0].tensor.sizes, node.args[1].tensor.sizes[2:]
    if isinstance(op, Conv):
        op = op.for_width(sizes[-1], kernel[-1], node.tensor.dtype)
        return _direct(op, sizes, kernel, after, packed)

    def rearranged(key: Hashable, make: Callable[..., Any]) -> Any:
        return packed((key, op.stride), lambda *given: make(*subpixel.weights(op, *given)))

    conv, taps, shuffle = subpixel.plan(op, sizes, kernel, node.tensor.sizes)
    convolve = _direct(conv, sizes, taps, after, rearranged)
    return lambda x: shuffle(convolve(x))


def _direct(
    op: Conv, sizes: Sequence[int], kernel: Sequence[int], after: Epilogue, packed: Packed
) -> Callable[..., torch.Tensor]:
    if len(kernel) == 1 and sizes[2] > 2 * LONGEST_ROW * op.stride[0] + _reach(op, kernel, 0):
        return _segmented(op, sizes, kernel, after, packed)
    flat = len(kernel) == 1  # oneDNN's fast layouts start at two spatial axes
    stride, dilation = [1] * flat + list(op.stride), [1] * flat + list(op.dilation)
    pads, crops, explicit = _symmetric(op, sizes[2:], kernel)
    pads = [0] * flat + pads
    grown = [n + sum(pair) for n, pair in zip(sizes[2:], explicit, strict=True)]
    shape = [*sizes[:2], *[1] * flat, *grown]
    prepare: Callable[..., torch.Tensor] | None = None
    if any(map(any, explicit)):
        prepare = functools.partial(pad if min(map(min, explicit)) >= 0 else padded, pads=explicit)
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d

    def pack(weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        weight = weight.unsqueeze(2) if flat else weight
        reorder = torch.ops.mkldnn._reorder_convolution_weight
        return reorder(weight.contiguous(), pads, stride, dilation, op.groups, shape), bias

    weight, bias = packed((op.stride, op.dilation, op.groups), pack)
    name, scalars, algorithm = after.activation
    options: tuple[Any, ...] = (weight, bias, pads, stride, dilation, op.groups)
    if after.operands:
        call = torch.ops.mkldnn._convolution_pointwise.binary
        options += ("add", 1.0, None, [], None)
    else:
        call = torch.ops.mkldnn._convolution_pointwise.default
        options += (name, scalars, algorithm)

    def convolve(x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        operands = (x if prepare is None else prepare(x), *others)
        dense = [(t.unsqueeze(2) if flat else t).contiguous(memory_format=layout) for t in operands]
        y: torch.Tensor = call(*dense, *options)
        return subpixel.cropped(y.squeeze(2) if flat else y, crops)

    return convolve


def _segmented(
    op: Conv, sizes: Sequence[int], kernel: Sequence[int], after: Epilogue, packed: Packed
) -> Callable[..., torch.Tensor]:
    """A long 1-D convolution as a batch of short, overlapping ones."""
    (batch, channels, length), (stride,), ((before, behind),) = sizes, op.stride, op.pads
    rows = (length + before + behind - _reach(op, kernel, 0) - 1) // stride + 1
    count = math.ceil(rows / LONGEST_ROW)
    count = next((n for n in range(count, 4 * count) if rows % n == 0), count)
    size = math.ceil(rows / count)
    window = (size - 1) * stride + _reach(op, kernel, 0) + 1
    end = max(0, (count - 1) * size * stride + window - length - before)
    unpadded = attrs.evolve(op, pads=((0, 0),))
    convolve = _direct(unpadded, (batch * count, channels, window), kernel, after, packed)

    def segments(x: torch.Tensor, width: int, step: int) -> torch.Tensor:
        cut = x.unfold(2, width, step)[:, :, :count].permute(0, 2, 3, 1)
        return cut.reshape(batch * count, width, -1).transpose(1, 2)

    def run(x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        x = pad(x[:, :, max(0, -before) :], ((max(0, before), end),))
        added = (segments(pad(t, ((0, count * size - rows),)), size, size) for t in others)
        y = convolve(segments(x, window, size * stride), *added)
        return y.transpose(1, 2).reshape(batch, count * size, -1)[:, :rows].transpose(1, 2)

    return run


def _reach(op: Conv, kernel: Sequence[int], axis: int) -> int:
    return op.dilation[axis] * (kernel[axis] - 1)


def _symmetric(
    op: Conv, sizes: Sequence[int], kernel: Sequence[int]
) -> tuple[list[int], list[tuple[int, int, int]], tuple[tuple[int, int], ...]]:
    """The kernel pads both ends alike. Uneven padding becomes more of it and a crop of the result
    or, where that would waste much work, a padded copy of the input.

    Returns the kernel's padding, the crops, and the padding of the copy.
    """
    pads, crops, explicit = [], [], []
    for i, (before, after) in enumerate(op.pads):
        stride, reach = op.stride[i], _reach(op, kernel, i)
        skipped = max(0, math.ceil((after - before) / stride))
        both = before + skipped * stride
        wanted = (sizes[i] + before + after - reach - 1) // stride + 1
        made = (sizes[i] + 2 * both - reach - 1) // stride + 1
        # Padding far beyond the input can crash oneDNN's bfloat16 kernels: ask for none of our own.
        most = reach if before == after else min(reach, sizes[i])
        if min(before, after) >= 0 and both <= most and 16 * (made - wanted) <= wanted:
            pads.append(both)
            explicit.append((0, 0))
            crops += [(2 + i, skipped, wanted)] * (made != wanted)
        else:
            pads.append(0)
            explicit.append((before, after))
    return pads, crops, tuple(explicit)
