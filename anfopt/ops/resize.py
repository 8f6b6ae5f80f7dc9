"""Upsampling by whole factors. It is the special case of `interpolate`, and is read first."""

from __future__ import annotations

from typing import Any

import attrs
import torch
import torch.nn.functional as F

from ..ir import Abstract, AbstractTensor, Dim, ShapeError
from .base import Inputs, Piece, require, spatial_axes, tensors
from .interpolate import aten_axes, onnx_settings
from .portable import Found, Portable
from .resize_onnx import resized
from .sampling import TF_CENTRED
from .source import AtenCall, OnnxCall
from .window import in_blocks, times
from .writer import OnnxWriter, Value

_BLOCK = 1 << 16


@attrs.frozen
class Upsample(Portable):
    """Nearest-neighbour upsampling of (batch, channel, *spatial) by a whole factor per axis."""

    factors: tuple[int, ...]

    aten_names = ("upsample_nearest{n}d", "_upsample_nearest_exact{n}d")
    onnx_names = ("Resize",)

    def infer(self, inputs: Inputs) -> Abstract:
        (x,) = tensors(inputs, 1)
        require(3 <= x.rank == len(self.factors) + 2 <= 5, "needs one factor per spatial axis")
        require(min(self.factors) > 0, "factors must be positive")
        return AbstractTensor(x.dtype, (*x.dims[:2], *map(times, x.dims[2:], self.factors)))

    def lower(self, *args: Any) -> Any:
        # At the centres of cells, no rounding of 1 / factor can pick a neighbouring row.
        factors = [float(factor) for factor in self.factors]
        exact = all(factor & (factor - 1) == 0 for factor in self.factors)
        return F.interpolate(args[0], None, factors, "nearest" if exact else "nearest-exact")

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        return in_blocks(self, axis, lo, hi, (1, 1, *self.factors)[axis])

    def named_axes(self, output: AbstractTensor) -> dict[str, int]:
        return spatial_axes(output, len(self.factors))

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        factors = []
        for old, new, scale in aten_axes(call):
            known = isinstance(old, int) and isinstance(new, int)
            factor = ratio(old, new) if known or not scale else scale
            if not (known or call["scale_factors"] or ratio(old, new) == factor):
                return None
            if not isinstance(factor, int | float) or factor % 1 or scale not in (None, factor):
                return None
            rows = new if isinstance(new, int) else _BLOCK
            if not _repeats(rows, int(factor), "exact" in call.op.name):
                return None
            factors.append(int(factor))
        return call.emit(cls(tuple(factors)), call.x)

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        scales, mode, coordinates, rounding = onnx_settings(call)
        factors = [
            scales.get(i, 1.0) if scales else ratio(call.x.tensor.dims[i], call.result.dims[i])
            for i in range(2, call.x.tensor.rank)
        ]
        centred = "half_pixel" in coordinates and "prefer" in rounding
        floored = coordinates in ("asymmetric", TF_CENTRED) and rounding == "floor"
        repeats = mode == "nearest" and (centred or floored)
        if coordinates == "asymmetric" and set(factors) == {1}:
            return call.x
        if repeats and all(f.is_integer() for f in factors) and call.result.dtype.is_floating_point:
            return call.emit(cls(tuple(map(int, factors))), call.x)
        return None

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        return resized(out, x, list(self.factors), None, "nearest", "asymmetric")


def _repeats(count: int, factor: int, is_centred: bool) -> bool:
    """Torch finds each source row in float32, and may pick a neighbour: most of all far out."""
    for stop in range(count, 0, -_BLOCK) if factor > 1 else ():
        rows = torch.arange(max(stop - _BLOCK, 0), stop)
        picked = (rows + 0.5 * is_centred).float() * torch.tensor(1 / factor)
        if not torch.equal(picked.long(), rows // factor):
            return False
    return True


def ratio(old: Dim, new: Dim) -> float:
    """`new / old`. Raises ShapeError unless that is the same at every size."""
    if isinstance(old, int) and isinstance(new, int) and old:
        return new / old
    if old and new and isinstance(factor := new // old, int):
        return float(factor)
    raise ShapeError("the ratio of the extents depends on the size")
