"""Trading channels for resolution."""

from __future__ import annotations

from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor
from ..ir.errors import ModelError
from ..ir.size import dims_equal
from .base import (
    Inputs,
    Need,
    Piece,
    Refusal,
    Site,
    fixed,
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
        require(call.x.tensor.rank == 4, "needs four axes")
        f, c, (n, _, h, w) = call["blocksize"], call.extent(1), call.x.tensor.dims
        if cls is PixelShuffle:
            blocks, order = (n, f, f, c // f**2, h, w), (0, 3, 4, 1, 5, 2)
            shape = n, c // f**2, times(h, f), times(w, f)
        else:
            blocks, order = (n, c, over(h, f), f, over(w, f), f), (0, 3, 5, 1, 2, 4)
            shape = n, c * f**2, over(h, f), over(w, f)
        moved = call.emit(Permute(order), reshaped(call, call.x, blocks))
        return reshaped(call, moved, shape)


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
        return torch.pixel_shuffle(_readable(args[0]), self.factor)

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
        return _unbatched(out, y, x, result)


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
        return torch.pixel_unshuffle(_readable(args[0]), self.factor)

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
        return _unbatched(out, y, x, result)


def _readable(x: torch.Tensor) -> torch.Tensor:
    """Torch's shuffles refuse a volume whose channels are innermost."""
    return x.contiguous() if x.dim() == 5 else x


def _batched(out: OnnxWriter, x: Value) -> Value:
    if x.tensor.rank == 4:
        return x
    return out.op("Reshape", x, out.vector([-1, *(out.extent(x, axis) for axis in (-3, -2, -1))]))


def _unbatched(out: OnnxWriter, y: Value, x: Value, result: AbstractTensor) -> Value:
    """`y`, with the leading axes of `x`."""
    if result.rank == 4:
        return y
    sizes = [
        n if isinstance(n, int) else out.size(x if axis < -3 else y, axis)
        for axis, n in enumerate(result.dims, -result.rank)
    ]
    return out.op("Reshape", y, out.vector(sizes))


@rule(ATEN, "channel_shuffle")
def _channel_shuffle(call: AtenCall) -> Found:
    (groups,), (batch, _, *size) = call.ints("groups"), call.x.tensor.dims
    grouped = reshaped(call, call.x, (batch, groups, call.extent(1) // groups, *size))
    order = (0, 2, 1, *range(3, 3 + len(size)))
    return reshaped(call, call.emit(Permute(order), grouped), call.result.dims)


@rule(ATEN, *Reshape.aten_names)
def _shuffled(call: AtenCall) -> Found:
    """The PixelShuffle that a reshape ends, as torch decomposes it."""
    rank = call.result.rank
    lead = rank - 2
    order = (*range(lead), lead + 2, lead, lead + 3, lead + 1)
    for cells in operands_of(call.x, Permute(order)) if rank >= 3 else ():
        *outer, channels, factor, again, height, width = cells.tensor.dims
        factor = fixed(factor)
        shuffled = (*outer, channels, times(height, factor), times(width, factor))
        if factor == again and all(map(dims_equal, call.result.dims, shuffled)):
            packed = reshaped(call, cells, (*outer, times(channels, factor**2), height, width))
            return call.emit(PixelShuffle(factor), packed)
    return None
