"""Trading channels for resolution."""

from __future__ import annotations

from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor
from ..ir.errors import ModelError
from .base import (
    Inputs,
    Need,
    Piece,
    Refusal,
    Site,
    operands_of,
    passed_through,
    require,
    spatial_axes,
    tensors,
)
from .portable import ATEN, Found, Portable, rule
from .reshape import Permute, Reshape, reshaped
from .source import AtenCall, OnnxCall
from .window import in_blocks, over, times
from .writer import OnnxWriter, Value


@attrs.frozen
class _Shuffle(Portable):
    factor: int

    def named_axes(self, output: AbstractTensor) -> dict[str, int]:
        return spatial_axes(output, 2)

    def scratch_at(self, site: Site) -> int:
        return site.dense_copy()

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        """ONNX's default order of channels is not torch's: it is a transpose between reshapes."""
        if call["mode"] == "CRD":
            return call.emit(cls(call["blocksize"]), call.x)
        f, n, (c, h, w) = call["blocksize"], call.x.tensor.dims[0], map(call.extent, (1, 2, 3))
        if cls is PixelShuffle:
            blocks, order = (n, f, f, c // f**2, h, w), (0, 3, 4, 1, 5, 2)
        else:
            blocks, order = (n, c, h // f, f, w // f, f), (0, 3, 5, 1, 2, 4)
        moved = call.emit(Permute(order), reshaped(call, call.x, blocks))
        return reshaped(call, moved, call.result.dims)


@attrs.frozen
class PixelShuffle(_Shuffle):
    """(..., C * factor^2, H, W) to (..., C, H * factor, W * factor)."""

    aten_names = ("pixel_shuffle",)
    onnx_names = ("DepthToSpace",)

    def infer(self, inputs: Inputs) -> Abstract:
        (x,) = tensors(inputs, 1)
        require(x.rank >= 3 and self.factor > 0, "needs three axes and a positive factor")
        spatial = (times(size, self.factor) for size in x.dims[-2:])
        return AbstractTensor(x.dtype, (*x.dims[:-3], over(x.dims[-3], self.factor**2), *spatial))

    def lower(self, *args: Any) -> Any:
        return torch.pixel_shuffle(args[0], self.factor)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        if axis == output.rank - 3:
            raise Refusal("PixelShuffle is not split along its channels")
        if axis < output.rank - 3:
            return passed_through(self, axis, lo, hi, inputs)
        return in_blocks(self, axis, lo, hi, self.factor)

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        return call.emit(cls(call.ints("upscale_factor")[0]), call.x)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        y = out.op("DepthToSpace", _batched(out, x), blocksize=self.factor, mode="CRD")
        return y if result.rank == 4 else out.op("Reshape", y, result.sizes)


@attrs.frozen
class PixelUnshuffle(_Shuffle):
    """(..., C, H * factor, W * factor) to (..., C * factor^2, H, W)."""

    aten_names = ("pixel_unshuffle",)
    onnx_names = ("SpaceToDepth",)

    def infer(self, inputs: Inputs) -> Abstract:
        (x,) = tensors(inputs, 1)
        require(x.rank >= 3 and self.factor > 0, "needs three axes and a positive factor")
        spatial = (over(size, self.factor) for size in x.dims[-2:])
        return AbstractTensor(x.dtype, (*x.dims[:-3], times(x.dims[-3], self.factor**2), *spatial))

    def lower(self, *args: Any) -> Any:
        return torch.pixel_unshuffle(args[0], self.factor)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        if axis == output.rank - 3:
            return in_blocks(self, axis, lo, hi, self.factor**2)
        pace = 1 if axis < output.rank - 3 else self.factor
        return Piece(self, (Need(axis, lo * pace, hi * pace),), lo, hi, pace)

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        return call.emit(cls(call.ints("downscale_factor")[0]), call.x)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        y, f, channels = _batched(out, x), self.factor, x.tensor.dims[-3]
        if out.has("SpaceToDepth", "mode"):
            y = out.op("SpaceToDepth", y, blocksize=f, mode="CRD")
        elif isinstance(channels, int):
            order = [i * channels + c for c in range(channels) for i in range(f * f)]
            y = out.op("Gather", out.op("SpaceToDepth", y, blocksize=f), order, axis=1)
        else:
            raise ModelError("the number of channels is not fixed")
        return y if result.rank == 4 else out.op("Reshape", y, result.sizes)


def _batched(out: OnnxWriter, x: Value) -> Value:
    return x if x.tensor.rank == 4 else out.op("Reshape", x, [-1, *x.tensor.sizes[-3:]])


@rule(ATEN, *Reshape.aten_names)
def _shuffled(call: AtenCall) -> Found:
    """The PixelShuffle that a reshape ends, as torch decomposes it."""
    rank = call.result.rank
    lead = rank - 2
    order = (*range(lead), lead + 2, lead, lead + 3, lead + 1)
    for cells in operands_of(call.x, Permute(order)) if rank >= 3 else ():
        *outer, channels, factor, again, height, width = cells.tensor.sizes
        shuffled = (*outer, channels, height * factor, width * factor)
        if factor == again and call.result.shape == shuffled:
            packed = reshaped(call, cells, (*outer, channels * factor**2, height, width))
            return call.emit(PixelShuffle(factor), packed)
    return None
