"""Resizing at any ratio."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, as_tensor
from .base import Inputs, Need, Piece, fixed, passed_through, put, require, spatial_axes, tensors
from .foreign import Foreign
from .portable import ATEN_AS_ONNX, Found, Portable, rule
from .resize_onnx import resized, written
from .sampling import COORDINATES, ROUNDINGS, TAPS, TF_CENTRED, Sampler, Sampling
from .source import AtenCall, OnnxCall
from .take import taken
from .writer import OnnxWriter, Value

_LONGEST_PERIOD = 64


@attrs.frozen
class Resize(Sampler, Portable):
    """Interpolates (batch, channel, *spatial), with no antialiasing."""

    aten_names = (
        "upsample_nearest{n}d",
        "_upsample_nearest_exact{n}d",
        "upsample_linear1d",
        "upsample_bilinear2d",
        "upsample_trilinear3d",
        "upsample_bicubic2d",
    )
    onnx_names = ("Resize",)

    def infer(self, inputs: Inputs) -> Abstract:
        (x,) = tensors(inputs, 1)
        require(3 <= x.rank == len(self.axes) + 2 <= 5, "needs one Sampling per spatial axis")
        require(self.mode in TAPS, f"unknown mode {self.mode!r}")
        require(self.coordinates in COORDINATES, f"unknown coordinates {self.coordinates!r}")
        require(self.rounding in ROUNDINGS, f"unknown rounding {self.rounding!r}")
        require(self.mode == "nearest" or x.dtype.is_floating_point, "needs floats")
        for size, s in zip(x.dims[2:], self.axes, strict=True):
            positive = min(s.size, s.resized, s.rows) > 0 and (s.scale is None or s.scale > 0)
            require(positive, "sizes and scales must be positive")
            require(isinstance(size, int), "the spatial extents must be fixed")
            require(s.window or size == s.size, f"takes {s.size} rows, not {size}")
        return AbstractTensor(x.dtype, (*x.dims[:2], *(s.rows for s in self.axes)))

    def lower(self, x: torch.Tensor) -> Any:
        """Torch's kernel does the axes that it can; the others gather their rows."""
        dtype, kernel = x.dtype, self.kernel(x.dtype)
        plans = self._plans(x.shape, dtype)
        for axis, s in enumerate(self.axes, 2):
            if axis not in plans:
                x = self._gathered(x, axis, s, dtype)
        if plans:
            every = (plans.get(axis, (x.shape[axis], None, 0)) for axis in range(2, x.dim()))
            sizes, scales, skips = zip(*every, strict=True)
            corners = [] if self.mode == "nearest" else [self.coordinates == "align_corners"]
            x = kernel(x, sizes, *corners, *scales)
            for axis, (s, skip) in enumerate(zip(self.axes, skips, strict=True), 2):
                x = x.narrow(axis, skip, s.rows) if x.shape[axis] > s.rows else x
        return x.to(dtype)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        if axis < 2:
            return passed_through(self, axis, lo, hi, inputs)
        s, taps = self.axes[axis - 2], TAPS[self.mode]
        start, _, offset = s.bounds
        alone = attrs.evolve(self, axes=(attrs.evolve(s, window=None),))
        rows, period = _table(alone, output.dtype)
        start, stop = start + lo, start + hi
        first, last = rows[start] + taps[0], rows[stop - 1] + taps[-1]
        if self.mode == "linear":  # as `taps` reads them
            last = last - 1 if self._keeps_rows(s) else max(last, offset + 1)
        if period and self.mode != "nearest":  # torch's kernel starts at the start of a period
            first -= first % period.numerator
        size = as_tensor(inputs[0]).sizes[axis]
        first, last = (min(max(row - offset, 0), size - 1) for row in (first, last))
        window = start, stop, offset + first
        if period:
            turns = start // period.denominator
            made, read = turns * period.denominator, turns * period.numerator
            window = start - made, stop - made, offset + first - read
        op = attrs.evolve(self, axes=put(self.axes, axis - 2, attrs.evolve(s, window=window)))
        pace = period or Fraction(s.size, s.resized)
        return Piece(op, (Need(axis, first, last + 1),), lo, hi, pace)

    def named_axes(self, output: AbstractTensor) -> dict[str, int]:
        return spatial_axes(output, len(self.axes))

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        taps: int = len(TAPS[self.mode]) ** len(self.axes)
        return 2 * taps * as_tensor(output).numel if taps > 1 else 0

    def scratch_bytes(self, inputs: Inputs, output: Abstract) -> int:
        if not (x := as_tensor(inputs[0])).numel:
            return 0
        sizes, plans = list(x.sizes), self._plans(x.sizes, x.dtype)
        mixes = self.mode != "nearest"
        width = max(x.dtype.itemsize, 4 * mixes)
        held = peak = x.numel * width * (width > x.dtype.itemsize and len(plans) < len(self.axes))
        for axis, s in enumerate(self.axes, 2):
            if axis not in plans:
                sizes[axis] = s.rows
                made = math.prod(sizes) * width
                peak, held = max(peak, held + made * (3 if mixes else 1)), made
        if plans:
            read = math.prod(sizes)
            made = math.prod(plans.get(axis, (n,))[0] for axis, n in enumerate(sizes))
            # With up to three channels the kernel works on channels-last copies.
            count = read + 2 * made if mixes and 1 < sizes[1] <= 3 else made
            peak = max(peak, held + count * (width if held else x.dtype.itemsize))
        return max(peak - output.nbytes, 0)

    def _plans(
        self, sizes: Sequence[int], dtype: torch.dtype
    ) -> dict[int, tuple[int, float | None, int]]:
        """The axes that torch's kernel does. One that mixes rows does all or none: along an axis
        that it kept, its weights of 0 would spread a NaN."""
        plans = {
            axis: plan
            for axis, s in enumerate(self.axes, 2)
            if self.kernel(dtype) and (plan := self._for_kernel(s, sizes[axis], dtype))
        }
        return plans if self.mode == "nearest" or len(plans) == len(self.axes) else {}

    def _gathered(
        self, x: torch.Tensor, axis: int, s: Sampling, dtype: torch.dtype
    ) -> torch.Tensor:
        picks, weights = zip(*self.taps(s, x.shape[axis], dtype, x.device), strict=True)
        if self.mode == "nearest":
            return taken(x, axis, picks[0])
        x = x.to(weights[0].dtype)
        shares = [weight.reshape(-1, *[1] * (x.dim() - axis - 1)) for weight in weights]
        total: torch.Tensor = taken(x, axis, picks[0]) * shares[0]
        for pick, share in zip(picks[1:], shares[1:], strict=True):
            total = torch.addcmul(total, taken(x, axis, pick), share)
        return total

    def kernel(self, dtype: torch.dtype) -> Any:
        """Torch's operator for these settings, if it has one."""
        count, name = len(self.axes), None
        if self.mode == "nearest":
            name = {
                ("asymmetric", "floor"): "upsample_nearest",
                ("half_pixel", "round_prefer_ceil"): "_upsample_nearest_exact",
                (TF_CENTRED, "floor"): "_upsample_nearest_exact",
            }.get((self.coordinates, self.rounding))
        elif self.coordinates in ("half_pixel", "pytorch_half_pixel", "align_corners"):
            if self.mode == "linear":
                name = f"upsample_{('', 'bi', 'tri')[count - 1]}linear"
            elif count == 2 and self.cubic_a == -0.75:
                name = "upsample_bicubic"
        if name is None or not dtype.is_floating_point:
            return None
        return getattr(torch.ops.aten, f"{name}{count}d").default

    def _for_kernel(
        self, s: Sampling, given: int, dtype: torch.dtype
    ) -> tuple[int, float | None, int] | None:
        """The size and scale with which torch's kernel makes the rows, and how many come before."""
        start, stop, offset = s.bounds
        if self.coordinates == "pytorch_half_pixel" and s.resized == 1:
            return None
        step = self._step(s)
        if self.divided and math.frexp(step)[0] != 0.5:
            return None  # only for a power of two is a product always the quotient
        if s.window is None:
            if self.mode == "nearest" and dtype == torch.float64 and not _is_short(step):
                return None  # which row wins a tie would depend on the memory layout
            plan = s.resized, s.scale, 0
        else:
            if self.coordinates == "align_corners" or not _is_short(step):
                return None
            skip = start - offset / step
            if skip < 0 or not skip.is_integer():
                return None
            plan = max(math.floor(given / step), int(skip) + stop - start), 1 / step, int(skip)
        # Kernels take these sizes to mean these ratios, whatever the scale says.
        shortcut = plan[0] in (given, 2 * given) and plan[0] * step != given
        return None if shortcut and self.coordinates != "align_corners" else plan

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        name, axes = call.name, []
        for old, new, scale in aten_axes(call):
            if not (isinstance(old, int) and isinstance(new, int) and old):
                return None
            require(isinstance(scale, int | float | None), "the scale is not fixed")
            if call["align_corners"] or not scale or 1 / scale == old / new:
                scale = None
            elif new == old or (new == 2 * old and "nearest" in name):
                return None  # some of torch's kernels then ignore the scale, and others do not
            axes.append(Sampling(old, new, scale))
        return call.emit(cls(tuple(axes), *torch_settings(name, call["align_corners"])), call.x)

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        scales, mode, coordinates, rounding = onnx_settings(call)
        samplings = tuple(
            Sampling(call.extent(i), fixed(call.result.dims[i]), scales.get(i))
            for i in range(2, call.x.tensor.rank)
        )
        if any(s.size == s.resized and s.scale not in (None, 1) for s in samplings):
            return None  # runtimes disagree on whether such an axis changes
        op = cls(samplings, mode, coordinates, rounding, call.get("cubic_coeff_a", -0.75), True)
        return call.emit(op, call.x)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        return written(self, out, result, x)


def _is_short(step: float) -> bool:
    """Whether multiples of `step` are free of rounding."""
    return (step * _LONGEST_PERIOD).is_integer()


@functools.lru_cache(maxsize=64)
def _table(op: Resize, dtype: torch.dtype) -> tuple[list[int], Fraction | None]:
    """For a Resize of one axis: the input row of each output row, and its pace if the positions
    repeat exactly, rounding included."""
    (s,) = op.axes
    rows, fractions = op.positions(s, dtype, torch.device("cpu"))
    pace = Fraction(op._step(s)).limit_denominator(_LONGEST_PERIOD)
    read, made = pace.as_integer_ratio()
    repeats = read > 0 and made < s.resized and torch.equal(rows[made:], rows[:-made] + read)
    if repeats and op.mode != "nearest":
        repeats = torch.equal(fractions[made:], fractions[:-made])
    return rows.tolist(), pace if repeats else None


def aten_axes(call: AtenCall) -> Iterator[tuple[Any, Any, Any]]:
    """For each spatial axis: its extent before and after, and its scale if one is given."""
    before, after = call.x.tensor.dims[2:], call.result.dims[2:]
    named = [value for name, value in call.arguments.items() if name.startswith("scales")]
    return zip(before, after, call["scale_factors"] or named or [None] * len(before), strict=True)


def onnx_settings(call: OnnxCall) -> tuple[dict[int, float], str, str, str]:
    """The scale of each axis (none, if it is told sizes), the mode, coordinates and rounding."""
    x, mode = call.x.tensor, call.get("mode", "nearest")
    reweighted = call["antialias"] or (call["exclude_outside"] and mode == "cubic")
    require(not reweighted, "has other weights")
    axes = map(call.axis, call["axes"] or range(x.rank))
    scales = dict(zip(axes, call.numbers(2, ()), strict=False))
    require(scales or call.get("keep_aspect_ratio_policy", "stretch") == "stretch", "picks a scale")
    kept = (scales.get(i, 1) == 1 if scales else call.result.dims[i] == x.dims[i] for i in (0, 1))
    require(all(kept), "resizes the batch or the channels")
    rounding = call.get("nearest_mode", "round_prefer_floor") if mode == "nearest" else "floor"
    coordinates = call.get("coordinate_transformation_mode", "half_pixel")
    require(coordinates != TF_CENTRED or (mode, rounding) == ("nearest", "floor"), "is shifted")
    return scales, mode, coordinates, rounding


def torch_settings(name: str, corners: bool) -> tuple[Any, ...]:
    """The mode, the coordinates and any rounding of an ATen operator."""
    if "exact" in name:
        return "nearest", "half_pixel", "round_prefer_ceil"
    if "nearest" in name:
        return "nearest", "asymmetric"
    return "cubic" if "cubic" in name else "linear", "align_corners" if corners else "half_pixel"


@rule(ATEN_AS_ONNX, *(f"{name}.vec" for name in Resize.aten_names if "exact" not in name))
def _dynamic(out: OnnxWriter, op: Foreign, x: Value, sizes: Any, *rest: Any) -> Value:
    *corners, scales = rest
    if sizes is not None:
        sizes = out.concat([out.rows(out.shape(x), 0, 0, 2), out.vector(sizes)], 0)
    return resized(out, x, scales, sizes, *torch_settings(op.name, any(corners)))
