"""How the primitives that move elements or slide a window are written in ONNX."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ... import ops
from ...errors import ModelError
from ...ir import AbstractTensor, Dim
from ...ops.window import Pads
from .emitter import END, Scope, Value
from .rules_geometry import PAD_MODES
from .spellings import spells, transposed

_MODES = {ours: theirs for theirs, ours in PAD_MODES.items()}


def _flat(pads: Sequence[tuple[int, int]]) -> list[int]:
    return [pair[side] for side in (0, 1) for pair in pads]


def _growth(pads: Sequence[tuple[int, int]]) -> Pads:
    return tuple((max(a, 0), max(b, 0)) for a, b in pads)


def _cropped(out: Scope, x: Value, pads: Sequence[tuple[int, int]], rank: int) -> Value:
    """Without the rows that the negative amounts stand for."""
    ranges = {
        axis: (max(-a, 0), b if b < 0 else END, 1)
        for axis, (a, b) in enumerate(pads, rank - len(pads))
        if min(a, b) < 0
    }
    return out.cut(x, ranges) if ranges else x


def _padded(
    out: Scope,
    x: Value,
    pads: Sequence[tuple[int, int]],
    rank: int,
    value: float = 0,
    mode: str = "constant",
) -> Value:
    """Pads, and then crops."""
    amounts = _flat([*[(0, 0)] * (rank - len(pads)), *_growth(pads)])
    if any(amounts):
        x = out.op("Pad", x, amounts, value or None, mode=mode)
    return _cropped(out, x, pads, rank)


def _survives(dims: Sequence[Dim], pads: Sequence[tuple[int, int]]) -> bool:
    """Whether cropping first leaves a row on every axis."""
    pairs = zip(dims[len(dims) - len(pads) :], pads, strict=True)
    return all(not isinstance(n, int) or n + min(a, 0) + min(b, 0) > 0 for n, (a, b) in pairs)


@spells(ops.Conv)
def _conv(out: Scope, op: ops.Conv, result: AbstractTensor, x: Value, *terms: Value) -> Value:
    if _survives(x.tensor.dims, op.pads):
        x, pads = _cropped(out, x, op.pads, result.rank), _growth(op.pads)
    else:
        x, pads = _padded(out, x, op.pads, result.rank), ((0, 0),) * len(op.pads)
    return out.op("Conv", x, *map(out.own, terms), pads=_flat(pads), **_window(op, terms[0]))


def _window(op: ops.ConvBase, weight: Value) -> dict[str, object]:
    kernel = weight.tensor.sizes[2:]
    return {
        "kernel_shape": kernel,
        "strides": op.stride,
        "dilations": op.dilation,
        "group": op.groups,
    }


@spells(ops.ConvTranspose)
def _conv_transpose(
    out: Scope, op: ops.ConvTranspose, result: AbstractTensor, x: Value, weight: Value, *bias: Value
) -> Value:
    window, extra = _window(op, weight), [max(-after, 0) for _, after in op.pads]
    if all(a >= 0 and e < s for (a, _), e, s in zip(op.pads, extra, op.stride, strict=True)):
        pads, more = _flat(_growth(op.pads)), extra if any(extra) else None
        return out.op("ConvTranspose", x, weight, *bias, pads=pads, output_padding=more, **window)
    y = out.op("ConvTranspose", x, weight, **window)
    y = _padded(out, y, [(-a, -b) for a, b in op.pads], result.rank)
    sizes = [-1, *[1] * len(op.pads)]
    return out.op("Add", y, out.op("Reshape", bias[0], sizes)) if bias else y


@spells(ops.MaxPool, ops.AvgPool)
def _pool(out: Scope, op: ops.MaxPool | ops.AvgPool, result: AbstractTensor, x: Value) -> Value:
    count, dims = len(op.kernel), x.tensor.dims
    if len(dims) == count + 1:
        batched = out.with_axes("Unsqueeze", x, [0])
        batched.abstract = AbstractTensor(x.dtype, (1, *dims))
        y = _pool(out, op, AbstractTensor(x.dtype, (1, *result.dims)), batched)
        return out.with_axes("Squeeze", y, [0])
    sizes = [n for n in dims[2:] if isinstance(n, int)]
    if op.ceil_mode and len(sizes) == count and not _rounds_up(op, sizes, result):
        op = op.floored(sizes)
    window = {"kernel_shape": op.kernel, "strides": op.stride, "ceil_mode": op.ceil_mode or None}
    inside = _fits(op, op.pads) and _survives(dims, op.pads)
    if op.ceil_mode and not inside:
        raise ModelError("the padding exceeds the window, and the extents are not fixed")
    nothing = [0] * 2 * count
    if isinstance(op, ops.MaxPool):
        lowest = -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
        x = (
            _cropped(out, x, op.pads, len(dims))
            if inside
            else _padded(out, x, op.pads, len(dims), lowest)
        )
        pads = _flat(_growth(op.pads)) if inside else nothing
        return out.op("MaxPool", x, pads=pads, dilations=op.dilation or None, **window)
    counted = op.count_include_pad or bool(op.divisor)
    if (
        inside
        and not (op.divisor and op.ceil_mode)
        and (op.divisor or not (counted and any(op.uncounted)))
    ):
        x, pads = _cropped(out, x, op.pads, len(dims)), _flat(_growth(op.pads))
        y = out.op("AveragePool", x, pads=pads, count_include_pad=int(counted), **window)
        return out.op("Mul", y, math.prod(op.kernel) / op.divisor) if op.divisor else y
    if op.ceil_mode:
        raise ModelError("it has a divisor and ceil_mode, and the extents are not fixed")
    y = out.op("AveragePool", _padded(out, x, op.pads, len(dims)), pads=nothing, **window)
    for axis, factor in enumerate(_shares(op, x.tensor.sizes[2:]), 2):
        if not torch.allclose(factor, torch.ones_like(factor), rtol=1e-12, atol=0):
            y = out.op(
                "Mul", y, out.table(factor.reshape(-1, *[1] * (len(dims) - axis - 1)).to(y.dtype))
            )
    return y


def _shares(op: ops.AvgPool, sizes: Sequence[int]) -> list[torch.Tensor]:
    """For each axis, what turns the mean over whole windows into the mean that `op` takes."""
    if op.divisor:
        return [torch.tensor([math.prod(op.kernel) / op.divisor], dtype=torch.float64)]
    factors = []
    for i, size in enumerate(sizes):
        window = (op.kernel[i],), (op.stride[i],), (op.pads[i],)
        row = torch.ones(1, 1, size, dtype=torch.float64)
        wanted = ops.AvgPool(*window, False, op.count_include_pad, None, op.uncounted[i : i + 1])
        factors.append(
            (wanted.lower(row) / ops.AvgPool(*window).lower(row)).nan_to_num(1).flatten()
        )
    return factors


def _fits(op: ops.MaxPool | ops.AvgPool, pads: Pads) -> bool:
    """ONNX Runtime wants less padding than kernel."""
    return all(max(pair) < kernel for pair, kernel in zip(pads, op.kernel, strict=True))


def _rounds_up(op: ops.MaxPool | ops.AvgPool, sizes: Sequence[int], result: AbstractTensor) -> bool:
    """Whether `ceil_mode` can be written as it is: early opsets do not drop a last window that
    starts in the padding."""
    rooms = (
        (n + sum(pair) - d * (k - 1) - 1, s)
        for n, pair, d, k, s in zip(sizes, op.pads, op.dilations, op.kernel, op.stride, strict=True)
    )
    same = tuple(-(-room // s) + 1 for room, s in rooms) == result.dims[2:]
    plain = _fits(op, op.pads) and min(_flat(op.pads)) >= 0 and not getattr(op, "divisor", None)
    return same and plain


@spells(ops.Pad)
def _pad(out: Scope, op: ops.Pad, result: AbstractTensor, x: Value) -> Value:
    rank = result.rank
    if (
        op.mode == "constant"
        and max(_flat(op.pads), default=0) > 0
        and _survives(x.tensor.dims, op.pads)
    ):
        return out.op(
            "Pad", x, _flat([*[(0, 0)] * (rank - len(op.pads)), *op.pads]), op.value or None
        )
    if op.mode != "circular" or out.opset >= 19:
        return _padded(out, x, op.pads, rank, op.value, _MODES[op.mode])
    for axis, (before, after) in enumerate(op.pads, rank - len(op.pads)):
        head = [out.rows(x, axis, -before, END)] if before else []
        x = out.concat([*head, x, *([out.rows(x, axis, 0, after)] if after else [])], axis)
    return x


@spells(ops.Slice, ops.Border)
def _slice(out: Scope, op: ops.Slice | ops.Border, result: AbstractTensor, x: Value) -> Value:
    return out.rows(x, op.axis, op.start, op.stop, getattr(op, "step", 1))


@spells(ops.Flip)
def _flip(out: Scope, op: ops.Flip, result: AbstractTensor, x: Value) -> Value:
    return out.rows(x, op.axis, -1, -END, -1)


@spells(ops.Take)
def _take(out: Scope, op: ops.Take, result: AbstractTensor, x: Value, table: Value) -> Value:
    return out.op("Gather", x, list(op.rows), axis=op.axis)


@spells(ops.Concat)
def _concat(out: Scope, op: ops.Concat, result: AbstractTensor, *parts: Value) -> Value:
    return out.concat(parts, op.axis)


@spells(ops.Permute)
def _permute(out: Scope, op: ops.Permute, result: AbstractTensor, x: Value) -> Value:
    return transposed(out, x, op.order) if op.order else x


@spells(ops.Reshape)
def _reshape(out: Scope, op: ops.Reshape, result: AbstractTensor, x: Value) -> Value:
    if 0 in op.shape and out.opset < 14:
        return out.table(torch.empty(op.shape, dtype=x.dtype))
    notes = x.tensor.sizes, op.shape
    return out.op("Reshape", x, op.shape, allowzero=0 in op.shape or None, notes=notes)


@spells(ops.Expand)
def _expand(out: Scope, op: ops.Expand, result: AbstractTensor, x: Value) -> Value:
    return out.op("Expand", x, op.shape)


@spells(ops.PixelShuffle, ops.PixelUnshuffle)
def _shuffle(
    out: Scope, op: ops.PixelShuffle | ops.PixelUnshuffle, result: AbstractTensor, x: Value
) -> Value:
    f, channels = op.factor, x.tensor.dims[-3]
    y = x if result.rank == 4 else out.op("Reshape", x, [-1, *x.tensor.sizes[-3:]])
    if isinstance(op, ops.PixelShuffle):
        y = out.op("DepthToSpace", y, blocksize=f, mode="CRD")
    elif "mode" in out.attributes_of("SpaceToDepth"):
        y = out.op("SpaceToDepth", y, blocksize=f, mode="CRD")
    elif isinstance(channels, int):
        order = [i * channels + c for c in range(channels) for i in range(f * f)]
        y = out.op("Gather", out.op("SpaceToDepth", y, blocksize=f), order, axis=1)
    else:
        raise ModelError("the number of channels is not fixed")
    return y if result.rank == 4 else out.op("Reshape", y, result.sizes)
