"""The geometry that convolutions, pooling and padding share, and how ONNX says it."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import TypeAlias, TypeVar

import torch
import torch.nn.functional as F

from ..ir import Dim, Extent, ShapeError
from .base import Need, Op, Piece, require
from .source import OnnxCall
from .writer import END, OnnxWriter, Value

Pads: TypeAlias = tuple[tuple[int, int], ...]
"""(before, after) for each of the last axes. A negative amount crops."""

Amount = TypeVar("Amount", int, Extent)


def slid(size: Dim, kernel: int, stride: int, dilation: int, pads: tuple[int, int]) -> Dim:
    """How many positions a window takes along an axis."""
    growth = sum(pads) - dilation * (kernel - 1)
    if isinstance(size, int):
        require(size + growth > 0, f"a window of {kernel} does not fit an extent of {size}")
    if size is None or (growth, stride) == (0, 1):
        return size
    return (size + growth - 1) // stride + 1


def clipped(axis: int, lo: int, hi: int, size: int) -> tuple[Need, tuple[int, int]]:
    """The rows of `[lo, hi)` that exist, and the padding that stands for the rest.

    Rows that are all padding still read the nearest real row, and crop it.
    """
    if hi <= 0:
        return Need(axis, 0, 1), (hi - lo, -1)
    if lo >= size:
        return Need(axis, size - 1, size), (-1, hi - lo)
    start, stop = max(lo, 0), min(hi, size)
    return Need(axis, start, stop), (start - lo, hi - stop)


def under_window(lo: int, hi: int, kernel: int, stride: int, dilation: int, pad: int) -> range:
    """The input rows, padding included, that output rows `[lo, hi)` read."""
    return range(lo * stride - pad, (hi - 1) * stride - pad + dilation * (kernel - 1) + 1)


def flat_pads(pads: Sequence[tuple[int, int]]) -> list[int]:
    """Pads as torch lists them: last axis first."""
    return [amount for pair in reversed(pads) for amount in pair]


def padded(x: torch.Tensor, pads: Sequence[tuple[int, int]], value: float = 0) -> torch.Tensor:
    amounts = flat_pads(pads)
    if min(amounts, default=0) < 0 < max(amounts):  # torch crops first, and may run out of rows
        x = F.pad(x, [max(amount, 0) for amount in amounts], value=value)
        amounts = [min(amount, 0) for amount in amounts]
    return F.pad(x, amounts, value=value) if any(amounts) else x


def symmetric_part(pads: Pads) -> tuple[list[int], list[tuple[int, int]]]:
    """The padding that a torch operator can apply itself, and what remains."""
    common = [max(0, min(pair)) for pair in pads]
    return common, [(a - c, b - c) for (a, b), c in zip(pads, common, strict=True)]


def paired(flat: Sequence[int]) -> Pads:
    """The inverse of `onnx_pads`."""
    return tuple(zip(flat[: len(flat) // 2], flat[len(flat) // 2 :], strict=True))


def onnx_pads(pads: Sequence[tuple[int, int]]) -> list[int]:
    """Pads as ONNX lists them: all that come before, then all that come after."""
    return [pair[side] for side in (0, 1) for pair in pads]


def window_of(call: OnnxCall, count: int) -> tuple[tuple[int, ...], tuple[int, ...], str]:
    """Strides, dilations and `auto_pad`."""
    ones = (1,) * count
    mode = call.get("auto_pad") or "NOTSET"
    return call.get("strides") or ones, call.get("dilations") or ones, mode


def stated_pads(call: OnnxCall, count: int) -> Pads:
    """The attribute `pads`, which counts only without `auto_pad`."""
    return paired((window_of(call, count)[2] == "NOTSET" and call["pads"]) or (0,) * 2 * count)


def halves(total: Amount, mode: str) -> tuple[Amount, Amount]:
    """Padding before and after, as `auto_pad` shares it out."""
    small = total // 2
    return (small, total - small) if mode == "SAME_UPPER" else (total - small, small)


def pads_of(call: OnnxCall, kernel: Sequence[int], first: int = 2) -> Pads:
    """The padding of a convolution or a pool over the axes from `first` on, with `auto_pad`
    resolved for the whole input."""
    stride, dilation, mode = window_of(call, len(kernel))
    if not mode.startswith("SAME"):
        return stated_pads(call, len(kernel))
    pads = []
    for axis, (k, s, d) in enumerate(zip(kernel, stride, dilation, strict=False), first):
        last = 1 if s == 1 else (call.extent(axis) - 1) % s + 1
        total = d * (k - 1) + 1 - last
        if total < -1 or (total < 0 and call.name != "Conv"):
            raise ShapeError("runtimes disagree on padding that would be negative")
        pads.append(halves(max(total, 0), mode))
    return tuple(pads)


def growth(pads: Sequence[tuple[int, int]]) -> Pads:
    """The amounts that add rows."""
    return tuple((max(a, 0), max(b, 0)) for a, b in pads)


def cropped(out: OnnxWriter, x: Value, pads: Sequence[tuple[int, int]], rank: int) -> Value:
    """Without the rows that the negative amounts stand for."""
    ranges = {
        axis: (max(-a, 0), b if b < 0 else END, 1)
        for axis, (a, b) in enumerate(pads, rank - len(pads))
        if min(a, b) < 0
    }
    return out.cut(x, ranges) if ranges else x


def written_pad(
    out: OnnxWriter,
    x: Value,
    pads: Sequence[tuple[int, int]],
    rank: int,
    value: float = 0,
    mode: str = "constant",
) -> Value:
    """Pads, and then crops."""
    amounts = onnx_pads([*[(0, 0)] * (rank - len(pads)), *growth(pads)])
    if any(amounts):
        x = out.op("Pad", x, amounts, value or None, mode=mode)
    return cropped(out, x, pads, rank)


def survives(dims: Sequence[Dim], pads: Sequence[tuple[int, int]]) -> bool:
    """Whether cropping first leaves a row on every axis."""
    pairs = zip(dims[len(dims) - len(pads) :], pads, strict=True)
    return all(not isinstance(n, int) or n + min(a, 0) + min(b, 0) > 0 for n, (a, b) in pairs)


def onnx_window(
    out: OnnxWriter, x: Value, pads: Pads, inside: bool, value: float = 0
) -> tuple[Value, list[int]]:
    """The operand and the `pads` of an ONNX operator that pads for itself only if `inside`."""
    if inside:
        return cropped(out, x, pads, x.tensor.rank), onnx_pads(growth(pads))
    return written_pad(out, x, pads, x.tensor.rank, value), [0] * 2 * len(pads)


def times(size: Dim, factor: int) -> Dim:
    return size if size is None or factor == 1 else size * factor


def over(size: Dim, divisor: int) -> Dim:
    """An extent that `divisor` must divide."""
    require(not isinstance(size, int) or size % divisor == 0, f"{divisor} does not divide {size}")
    return size if size is None or divisor == 1 else size // divisor


def in_blocks(op: Op, axis: int, lo: int, hi: int, factor: int) -> Piece:
    """The piece of an operator that makes `factor` rows of each input row."""
    start, stop = lo // factor, -(-hi // factor)
    return Piece(op, (Need(axis, start, stop),), start * factor, stop * factor, Fraction(1, factor))
