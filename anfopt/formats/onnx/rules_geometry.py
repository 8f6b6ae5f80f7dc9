"""Rules for the operators that move elements, or slide a window."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from ... import ops
from ...ir import CNode, Parameter, ShapeError, as_tensor
from ...ops.window import Pads
from .inference import sliced
from .rules import Call, Found, rule
from .values import items_of

PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def _pairs(flat: Sequence[int]) -> Pads:
    return tuple(zip(flat[: len(flat) // 2], flat[len(flat) // 2 :], strict=True))


def _window(call: Call, count: int) -> tuple[tuple[int, ...], tuple[int, ...], str]:
    """Strides, dilations and `auto_pad`."""
    ones = (1,) * count
    mode = call.get("auto_pad") or "NOTSET"
    return call.get("strides") or ones, call.get("dilations") or ones, mode


def _halves(total: int, mode: str) -> tuple[int, int]:
    small = total // 2
    return (small, total - small) if mode == "SAME_UPPER" else (total - small, small)


def _size(call: Call, axis: int) -> int:
    return _extent(call.x.tensor.dims[axis])


def _pads(call: Call, kernel: Sequence[int]) -> Pads:
    """The padding of a convolution or a pool, with `auto_pad` resolved for the whole input."""
    stride, dilation, mode = _window(call, len(kernel))
    if not mode.startswith("SAME"):
        return _pairs((mode == "NOTSET" and call.get("pads")) or (0,) * 2 * len(kernel))
    pads = []
    for axis, (k, s, d) in enumerate(zip(kernel, stride, dilation, strict=False), 2):
        last = 1 if s == 1 else (_size(call, axis) - 1) % s + 1
        total = d * (k - 1) + 1 - last
        if total < -1 or (total < 0 and call.op.op_type != "Conv"):
            raise ShapeError("runtimes disagree on padding that would be negative")
        pads.append(_halves(max(total, 0), mode))
    return tuple(pads)


@rule("Conv")
def _conv(call: Call) -> Found:
    kernel = call.args[1].tensor.sizes[2:]
    stride, dilation, _ = _window(call, len(kernel))
    op = ops.Conv(stride, _pads(call, kernel), dilation, call.get("group", 1))
    return call.emit(op, *call.given)


@rule("ConvTranspose")
def _conv_transpose(call: Call) -> Found:
    kernel = call.args[1].tensor.sizes[2:]
    count = len(kernel)
    stride, dilation, mode = _window(call, count)
    extra = call.get("output_padding") or (0,) * count
    wanted = (call.get("output_shape") or ())[-count:]
    given = _pairs((mode == "NOTSET" and call.get("pads")) or (0,) * 2 * count)
    pads = []
    for i, (before, after) in enumerate(given):
        reach = dilation[i] * (kernel[i] - 1) + 1 + extra[i]
        if wanted:
            total = stride[i] * (_size(call, 2 + i) - 1) + reach - wanted[i]
            before, after = _halves(total, mode) if total >= 0 else (0, total)
        elif mode.startswith("SAME"):
            if reach < stride[i]:
                return None  # runtimes disagree on the size of the result
            before, after = _halves(reach - stride[i], mode)
        pads.append((before, after - extra[i]))
    op = ops.ConvTranspose(stride, tuple(pads), dilation, call.get("group", 1))
    return call.emit(op, *call.given)


@rule("MaxPool AveragePool")
def _pool(call: Call) -> Found:
    kernel = call.get("kernel_shape")
    stride, dilation, mode = _window(call, len(kernel))
    dilated, ceil_mode = max(dilation) > 1, bool(call.get("ceil_mode"))
    if mode != "NOTSET" and (dilated or (ceil_mode and mode == "VALID")):
        return None  # runtimes disagree
    window = kernel, stride, _pads(call, kernel), ceil_mode and mode == "NOTSET"
    if call.op.op_type == "MaxPool":
        return call.emit(ops.MaxPool(*window, dilation if dilated else ()), call.x)
    counted = bool(call.get("count_include_pad"))
    return None if dilated else call.emit(ops.AvgPool(*window, counted), call.x)


@rule("Pad")
def _pad(call: Call) -> Found:
    rank, mode = call.x.tensor.rank, PAD_MODES[call.get("mode", "constant")]
    amounts = _pairs(call.numbers(1))
    given = dict(zip(map(call.axis, call.numbers(3, range(rank))), amounts, strict=False))
    pairs = (given.get(axis, (0, 0)) for axis in range(rank))
    pads = tuple(itertools.dropwhile(lambda pair: not any(pair), pairs))
    (value,) = (mode == "constant" and call.numbers(2)) or [0]
    if mode != "constant" and min(map(min, pads), default=0) < 0:
        return None  # ONNX crops first
    sizes = call.x.tensor.dims[rank - len(pads) :]
    if any(
        isinstance(n, int) and n + min(*pair, sum(pair)) <= 0
        for n, pair in zip(sizes, pads, strict=True)
    ):
        return None  # nothing of the input is left
    if abs(value) > 1 << 53 and isinstance(value, int):
        return None
    return call.emit(ops.Pad(pads, float(value), mode), call.x) if pads else call.x


@rule("Resize")
def _resize(call: Call) -> Found:
    x, mode = call.x.tensor, call.get("mode", "nearest")
    if call.get("antialias") or (call.get("exclude_outside") and mode == "cubic"):
        return None
    axes = [call.axis(axis) for axis in call.get("axes") or range(x.rank)]
    scales = dict(zip(axes, call.numbers(2, ()), strict=False))
    coordinates = call.get("coordinate_transformation_mode", "half_pixel")
    rounding = call.get("nearest_mode", "round_prefer_floor") if mode == "nearest" else "floor"
    if not scales and call.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    if any(scales.get(i, 1) != 1 if scales else call.result.dims[i] != x.dims[i] for i in (0, 1)):
        return None
    spatial = range(2, x.rank)
    factors = [
        scales.get(i, 1.0) if scales else _extent(call.result.dims[i]) / _size(call, i)
        for i in spatial
    ]
    centred = "half_pixel" in coordinates and coordinates[:2] != "tf" and "prefer" in rounding
    repeats = mode == "nearest" and (centred or (coordinates, rounding) == ("asymmetric", "floor"))
    if repeats and all(factor.is_integer() for factor in factors) and x.dtype.is_floating_point:
        return call.emit(ops.Upsample(tuple(map(int, factors))), call.x)
    samplings = tuple(
        ops.Sampling(_size(call, i), _extent(call.result.dims[i]), scales.get(i)) for i in spatial
    )
    if any(s.size == s.resized and s.scale not in (None, 1) for s in samplings):
        return None  # runtimes disagree on whether such an axis changes
    cubic_a = call.get("cubic_coeff_a", -0.75)
    return call.emit(ops.Resize(samplings, mode, coordinates, rounding, cubic_a, True), call.x)


def _extent(dim: object) -> int:
    if not isinstance(dim, int):
        raise ShapeError("an extent is not fixed")
    return dim


@rule("DepthToSpace SpaceToDepth")
def _depth_and_space(call: Call) -> Found:
    factor, spreads = call.get("blocksize"), call.op.op_type == "DepthToSpace"
    if call.get("mode") == "CRD":
        return call.emit((ops.PixelShuffle if spreads else ops.PixelUnshuffle)(factor), call.x)
    blocks, order = depth_blocks(call.x.tensor.sizes, factor, spreads)
    moved = call.emit(ops.Permute(order), call.reshaped(call.x, blocks))
    return call.reshaped(moved, call.result.sizes)


def depth_blocks(
    dims: Sequence[Any], factor: int, spreads: bool
) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """The reshape and the transpose of DepthToSpace, if `spreads`, or of SpaceToDepth."""
    n, c, h, w = dims
    if spreads:
        return (n, factor, factor, c // factor**2, h, w), (0, 3, 4, 1, 5, 2)
    return (n, c, h // factor, factor, w // factor, factor), (0, 3, 5, 1, 2, 4)


@rule("Transpose")
def _transpose(call: Call) -> Found:
    order = call.get("perm") or tuple(reversed(range(call.x.tensor.rank)))
    return call.emit(ops.Permute(order), call.x)


@rule("Concat")
def _concat(call: Call) -> Found:
    axis = call.axis(call.get("axis"))
    parts = [part for part in call.args if part.tensor.dims[axis] != 0] or call.args[:1]
    return call.emit(ops.Concat(axis), *parts) if len(parts) > 1 else parts[0]


@rule("Flatten Squeeze Unsqueeze")
def _regroup(call: Call) -> Found:
    return call.reshaped(call.x, call.result.sizes)


@rule("Reshape")
def _reshape(call: Call) -> Found:
    """Where extents are not fixed, the shape often still is a constant: with 0 for an extent that
    stays, and -1 for the one that is left."""
    x, result = call.x.tensor, call.result
    if x.is_static and result.is_static:
        return call.reshaped(call.x, result.sizes)
    if x.shape == result.dims:
        return call.x
    source = x.shape or ()
    shape = [
        n if isinstance(n, int) else 0 if n is not None and source[i : i + 1] == (n,) else -1
        for i, n in enumerate(result.dims)
    ]
    if not isinstance(call.args[1], CNode) or shape.count(-1) > 1 or 0 in result.dims:
        return None
    if 0 in shape and -1 in shape:  # a copied extent that is 0 would leave the open one undecided
        return None
    constant = Parameter.weight(call.args[1].name, torch.tensor(shape, dtype=torch.int64))
    return call.emit(attrs.evolve(call.op, attributes=()), call.x, constant)


@rule("Expand")
def _expand(call: Call) -> Found:
    if call.x.tensor.shape == call.result.dims:
        return call.x
    return call.emit(ops.Expand(call.result.sizes), call.x)


@rule("Slice")
def _slice(call: Call) -> Found:
    starts, stops, x = call.numbers(1), call.numbers(2), call.x
    axes, steps = call.numbers(3, range(len(starts))), call.numbers(4, [1] * len(starts))
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=False):
        if (start, step) == (0, 1) and stop >= (1 << 31) - 1:
            continue
        size = _size(call, axis)
        rows = sliced(size, start, stop, step) if step else range(0)
        if rows == range(size):
            continue
        if rows == range(size)[::-1]:
            x = call.emit(ops.Flip(call.axis(axis)), x)
        else:
            x = call.emit(ops.Slice(call.axis(axis), rows[0], rows[-1] + 1, step), x)
    return x


@rule("Split")
def _split(call: Call) -> Found:
    axis = call.axis(call.get("axis", 0))
    sizes = [_extent(as_tensor(part).dims[axis]) for part in items_of(call.op.result)]
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [call.emit(ops.Slice(axis, a, b), call.x) for a, b in bounds]
