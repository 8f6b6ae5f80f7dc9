"""Resizing of dynamic extents by a constant scale."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, AnfNode, CNode, Shares, as_tensor
from .base import Inputs, Need, Piece, extent, passed_through, put, require, spatial_axes, tensors
from .foreign_onnx import Attribute
from .interpolate import Resize, aten_axes, onnx_settings, torch_settings
from .portable import ATEN, ONNX, Found, Portable, recognized, rule
from .reshape import Permute
from .resize import Upsample, ratio
from .resize_onnx import resized
from .sampling import COORDINATES, ROUNDINGS, TAPS, TF_CENTRED, Sampling
from .source import AtenCall, OnnxCall, SourceCall
from .window import Pads, cropped
from .writer import END, OnnxWriter, Value


@attrs.frozen
class Rescale(Portable):
    """A Resize that holds no extent. Each scale is a power of two: only then are positions free of
    rounding, so that a row's weights do not depend on how far along the axis it lies.

    `crops` are the rows to drop from each end of each spatial axis. The rest is as in Resize.
    """

    scales: tuple[float, ...]
    crops: Pads
    mode: str = "linear"
    coordinates: str = "half_pixel"
    rounding: str = "floor"
    cubic_a: float = -0.75
    divided: bool = False

    type_name = "Resize"

    @property
    def shares(self) -> Shares:
        return Shares.PART if any(map(any, self.crops)) else Shares.NONE

    def infer(self, inputs: Inputs) -> Abstract:
        (x,) = tensors(inputs, 1)
        fits = 3 <= x.rank == len(self.scales) + 2 <= 5 and len(self.crops) == len(self.scales)
        require(fits and min(map(min, self.crops)) >= 0, "needs one scale per spatial axis")
        require(all(math.frexp(s)[0] == 0.5 for s in self.scales), "scales must be powers of two")
        known = self.mode in TAPS and self.coordinates in COORDINATES and self.rounding in ROUNDINGS
        require(known and self.coordinates != "align_corners", "has unknown settings")
        require(self.mode == "nearest" or x.dtype.is_floating_point, "needs floats")
        dims = list(x.dims)
        for axis, (scale, crop) in enumerate(zip(self.scales, self.crops, strict=True), 2):
            if (size := dims[axis]) is not None:
                made, read = scale.as_integer_ratio()
                dims[axis] = size = size * made // read - sum(crop)
                require(not isinstance(size, int) or size > 0, "no rows are left")
        return AbstractTensor(x.dtype, tuple(dims))

    def at(self, sizes: tuple[int, ...]) -> Resize:
        """The same operator for an operand of this shape."""
        axes = []
        for size, scale, (before, after) in zip(sizes[2:], self.scales, self.crops, strict=True):
            rows = math.floor(size * scale)
            is_implied = rows == size * scale and not self.divided
            window = (before, rows - after, 0) if before or after else None
            axes.append(Sampling(size, rows, None if is_implied else scale, window))
        how = self.mode, self.coordinates, self.rounding, self.cubic_a, self.divided
        return Resize(tuple(axes), *how)

    def lower(self, x: torch.Tensor) -> Any:
        resize = self.at(tuple(x.shape))
        if not (kernel := resize.kernel(x.dtype)):
            return resize.lower(x)
        corners = [] if self.mode == "nearest" else [False]
        x = kernel.overloadpacket.vec(x, None, *corners, self.scales)
        for axis, (before, after) in enumerate(self.crops, 2):
            if before or after:
                x = torch.ops.aten.slice.Tensor(x, axis, before, -after or END)
        return x

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        """The same resizing of the rows around those wanted, without what its borders spoil."""
        if axis < 2:
            return passed_through(self, axis, lo, hi, inputs)
        step, taps = 1 / Fraction(self.scales[axis - 2]), TAPS[self.mode]
        start, stop = (row + self.crops[axis - 2][0] for row in (lo, hi))
        shifts = {"asymmetric": Fraction(0), TF_CENTRED: step / 2}
        shift = shifts.get(self.coordinates, (step - 1) / 2)
        first = math.floor(min(start * step + shift + taps[0], start * step))
        reach = math.floor((stop - 1) * step + shift) + max(taps[-1], 1) + 1
        first = max(first - first % step.numerator, 0)
        last = min(max(reach, math.ceil(stop * step)), extent(inputs[0], axis))
        crop = start - first // step, last // step - stop
        op = attrs.evolve(self, crops=put(self.crops, axis - 2, crop))
        return Piece(op, (Need(axis, first, last),), lo, hi, step)

    def settled(self, node: CNode) -> AnfNode | None:
        spatial = node.args[0].tensor.dims[2:]
        sizes = tuple(n for n in spatial if isinstance(n, int))
        return node.like(self.at((1, 1, *sizes)), node.args) if sizes == spatial else None

    def named_axes(self, output: AbstractTensor) -> dict[str, int]:
        return spatial_axes(output, len(self.scales))

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        x = as_tensor(inputs[0])
        return self.at(x.sizes).flops(inputs, output) if x.numel else 0

    def scratch_bytes(self, inputs: Inputs, output: Abstract) -> int:
        if not (x := as_tensor(inputs[0])).numel:
            return 0
        whole = attrs.evolve(self, crops=((0, 0),) * len(self.crops)).at(x.sizes)
        made = whole.infer(inputs)
        return whole.scratch_bytes(inputs, made) + made.nbytes - output.nbytes

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        how = self.mode, self.coordinates, self.rounding, float(self.cubic_a)
        y = resized(out, x, list(self.scales), None, *how)
        return cropped(out, y, [(-before, -after) for before, after in self.crops], result.rank)


def _rescaled(call: SourceCall[Any], scales: list[float], *settings: Any) -> Found:
    if all(isinstance(n, int) for n in call.x.tensor.dims[2:]):
        return None
    op = Rescale(tuple(map(float, scales)), ((0, 0),) * len(scales), *settings)
    # These two place the rows of a smaller result by its extent.
    by_extent = op.coordinates in ("pytorch_half_pixel", "half_pixel_symmetric")
    return None if by_extent and min(scales) < 1 else call.emit(op, call.x)


@rule(ATEN, *Resize.aten_names)
def _from_aten(call: AtenCall) -> Found:
    if "nearest" in call.name and (made := Upsample.from_aten(call)):
        return made
    scales = []
    for old, new, scale in aten_axes(call):
        scales.append(scale if call["scale_factors"] else ratio(old, new))
        require(isinstance(scales[-1], int | float) and scale in (None, scales[-1]), "has no scale")
    return _rescaled(call, scales, *torch_settings(call.name, call["align_corners"]))


@rule(ONNX, "Resize")
def _from_onnx(call: OnnxCall) -> Found:
    if made := Upsample.from_onnx(call):
        return made
    given, *settings = onnx_settings(call)
    scales = [
        given.get(i, 1.0) if given else ratio(call.x.tensor.dims[i], call.result.dims[i])
        for i in range(2, call.x.tensor.rank)
    ]
    return _rescaled(call, scales, *settings, call.get("cubic_coeff_a", -0.75), True)


@rule(ONNX, "Resize")
def _channels_last(call: OnnxCall) -> Found:
    """One of (batch, *spatial, channel), as an ordinary one between two transpositions."""
    x, result, last = call.x.tensor, call.result, call.result.rank - 1
    if last < 2 or x.dims[1] == result.dims[1] or x.dims[last] != result.dims[last]:
        return None
    order = (0, last, *range(1, last))
    back = tuple(map(order.index, range(last + 1)))
    axes = Attribute("axes", "ints", tuple(back[a] for a in call["axes"] or range(last + 1)))
    attributes = (*(each for each in call.op.attributes if each.name != "axes"), axes)
    op = attrs.evolve(call.op, attributes=attributes, result=Permute(order).infer([result]))
    inner = SourceCall(op, [call.emit(Permute(order), call.x), *call.args[1:]], call.emit)
    made = recognized(inner, {0})
    return made and call.emit(Permute(back), *made)
