"""The geometry that convolutions, pooling and padding share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import torch
import torch.nn.functional as F

from ..ir import Dim
from .base import Need, require

Pads: TypeAlias = tuple[tuple[int, int], ...]
"""(before, after) for each of the last axes. A negative amount crops."""


def slid(size: Dim, kernel: int, stride: int, dilation: int, pads: tuple[int, int]) -> Dim:
    """How many positions a window takes along an axis."""
    growth = sum(pads) - dilation * (kernel - 1)
    if not isinstance(size, int):
        return size if (growth, stride) == (0, 1) else None
    require(size + growth > 0, f"a window of {kernel} does not fit an extent of {size}")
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
