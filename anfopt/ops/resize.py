"""Changes of resolution by whole factors."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import attrs
import torch
import torch.nn.functional as F

from ..ir import Abstract, AbstractTensor, Dim
from .base import Need, Op, Piece, Refusal, passed_through, require, spatial_axes, tensors


def _times(size: Dim, factor: int) -> Dim:
    return size * factor if isinstance(size, int) else size if factor == 1 else None


def _blocks(op: Op, axis: int, lo: int, hi: int, factor: int) -> Piece:
    """The piece of an operator that makes `factor` rows of each input row."""
    start, stop = lo // factor, -(-hi // factor)
    return Piece(op, (Need(axis, start, stop),), start * factor, stop * factor, Fraction(1, factor))


@attrs.frozen
class Upsample(Op):
    """Nearest-neighbour upsampling of (batch, channel, *spatial) by a whole factor per axis."""

    factors: tuple[int, ...]

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        (x,) = tensors(inputs, 1)
        require(3 <= x.rank == len(self.factors) + 2 <= 5, "needs one factor per spatial axis")
        require(min(self.factors) > 0, "factors must be positive")
        return AbstractTensor(x.dtype, (*x.dims[:2], *map(_times, x.dims[2:], self.factors)))

    def lower(self, *args: Any) -> Any:
        # At the centres of cells, no rounding of 1 / factor can pick a neighbouring row.
        factors = [float(factor) for factor in self.factors]
        exact = all(factor & (factor - 1) == 0 for factor in self.factors)
        return F.interpolate(args[0], None, factors, "nearest" if exact else "nearest-exact")

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        return _blocks(self, axis, lo, hi, (1, 1, *self.factors)[axis])

    def named_axes(self, output: AbstractTensor) -> dict[str, int]:
        return spatial_axes(output, len(self.factors))


@attrs.frozen
class PixelShuffle(Op):
    """(..., C * factor^2, H, W) to (..., C, H * factor, W * factor)."""

    factor: int

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        (x,) = tensors(inputs, 1)
        require(x.rank >= 3 and self.factor > 0, "needs three axes and a positive factor")
        channels, area = x.dims[-3], self.factor**2
        if isinstance(channels, int):
            require(channels % area == 0, f"{area} does not divide {channels} channels")
        fewer = channels // area if isinstance(channels, int) else None
        spatial = (_times(size, self.factor) for size in x.dims[-2:])
        return AbstractTensor(x.dtype, (*x.dims[:-3], fewer, *spatial))

    def lower(self, *args: Any) -> Any:
        return torch.pixel_shuffle(args[0], self.factor)

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        if axis == output.rank - 3:
            raise Refusal("PixelShuffle is not split along its channels")
        if axis < output.rank - 3:
            return passed_through(self, axis, lo, hi, inputs)
        return _blocks(self, axis, lo, hi, self.factor)

    def named_axes(self, output: AbstractTensor) -> dict[str, int]:
        return spatial_axes(output, 2)


@attrs.frozen
class PixelUnshuffle(Op):
    """(..., C, H * factor, W * factor) to (..., C * factor^2, H, W)."""

    factor: int

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        (x,) = tensors(inputs, 1)
        require(x.rank >= 3 and self.factor > 0, "needs three axes and a positive factor")
        fits = all(n % self.factor == 0 for n in x.dims[-2:] if isinstance(n, int))
        require(fits, f"{self.factor} does not divide {x.dims[-2:]}")
        spatial = (n // self.factor if isinstance(n, int) else None for n in x.dims[-2:])
        return AbstractTensor(x.dtype, (*x.dims[:-3], _times(x.dims[-3], self.factor**2), *spatial))

    def lower(self, *args: Any) -> Any:
        return torch.pixel_unshuffle(args[0], self.factor)

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        if axis == output.rank - 3:
            return _blocks(self, axis, lo, hi, self.factor**2)
        pace = 1 if axis < output.rank - 3 else self.factor
        return Piece(self, (Need(axis, lo * pace, hi * pace),), lo, hi, pace)

    def named_axes(self, output: AbstractTensor) -> dict[str, int]:
        return spatial_axes(output, 2)
