"""Max and average pooling."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import attrs
import torch
import torch.nn.functional as F

from ..ir import Abstract, AbstractTensor, Dim, as_tensor
from .base import Inputs, Piece, Site, extent, passed_through, put, require, spatial_axes, tensors
from .portable import ATEN, Found, Portable, rule
from .source import AtenCall, OnnxCall
from .statistics import Reduce, accumulator
from .window import (
    Pads,
    clipped,
    cropped,
    growth,
    onnx_pads,
    onnx_window,
    padded,
    pads_of,
    slid,
    survives,
    under_window,
    window_of,
    written_pad,
)
from .writer import OnnxWriter, Value


@attrs.frozen
class PoolBase(Portable):
    """A window over the last axes.

    With `ceil_mode` a last window may overhang the padding, if it starts before that padding.
    """

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    pads: Pads
    ceil_mode: bool = False

    aten_names = ("max_pool{n}d", "max_pool{n}d_with_indices", "avg_pool{n}d")
    onnx_names = ("MaxPool", "AveragePool")

    @property
    def type_name(self) -> str:
        return f"{type(self).__name__}{len(self.kernel)}D"

    @property
    def dilations(self) -> tuple[int, ...]:
        return (1,) * len(self.kernel)

    @property
    def is_native(self) -> bool:
        """Whether torch's operator takes this padding."""
        pairs = zip(self.pads, self.kernel, strict=True)
        return all(0 <= before == after <= kernel // 2 for (before, after), kernel in pairs)

    def infer(self, inputs: Inputs) -> Abstract:
        (x,) = tensors(inputs, 1)
        count = len(self.kernel)
        require(1 <= count <= 3 and 1 <= x.rank - count <= 2, "the window does not suit the rank")
        lengths = {len(self.stride), len(self.pads), len(self.dilations)}
        require(lengths == {count}, "attributes differ in length")
        require(min(*self.kernel, *self.stride, *self.dilations) > 0, "attributes must be positive")
        spatial = (self._extent(i, size) for i, size in enumerate(x.dims[-count:]))
        return AbstractTensor(x.dtype, (*x.dims[:-count], *spatial))

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        count = len(self.kernel)
        i = axis - (output.rank - count)
        if i < 0:
            return passed_through(self, axis, lo, hi, inputs)
        size = extent(inputs[0], axis)
        op = self._overhanging(put((0,) * count, i, self._overhang(i, size) * self.ceil_mode))
        rows = under_window(lo, hi, op.kernel[i], op.stride[i], op.dilations[i], op.pads[i][0])
        need, pads = clipped(axis, rows.start, rows.stop, size)
        return Piece(op._repadded(i, pads, rows.stop - size), (need,), lo, hi, op.stride[i])

    def named_axes(self, output: AbstractTensor) -> dict[str, int]:
        return spatial_axes(output, len(self.kernel))

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        return as_tensor(output).numel * math.prod(self.kernel)

    def floored(self, sizes: Sequence[Dim] = ()) -> Self:
        """The same pooling, with the overhang of `ceil_mode` made padding: for these extents, or
        else for any."""
        if not self.ceil_mode:
            return self
        extra = [self._overhang(i, n) for i, n in enumerate(sizes or [None] * len(self.kernel))]
        return attrs.evolve(self._overhanging(extra), ceil_mode=False)

    def _overhanging(self, extra: Sequence[int]) -> Self:
        """With this much of the overhang on each axis made padding."""
        pads = tuple((a, b + e) for (a, b), e in zip(self.pads, extra, strict=True))
        return attrs.evolve(self, pads=pads)

    def _repadded(self, i: int, pads: tuple[int, int], beyond: int) -> Self:
        """With other padding on axis `i`, for windows that end `beyond` rows past the input."""
        return attrs.evolve(self, pads=put(self.pads, i, pads))

    def _room(self, i: int, size: int) -> int:
        """How far the window can move."""
        return size + sum(self.pads[i]) - self.dilations[i] * (self.kernel[i] - 1) - 1

    def _overhang(self, i: int, size: Dim) -> int:
        """How far the last window ends past the padding; for a dynamic extent, at most."""
        if not isinstance(size, int):
            reach = self.dilations[i] * (self.kernel[i] - 1)
            return min(max(reach - self.pads[i][1], 0), self.stride[i] - 1)
        extra = -(room := self._room(i, size)) % self.stride[i]
        return extra if room + extra < size + self.pads[i][0] else 0

    def _extent(self, i: int, size: Dim) -> Dim:
        before, after = self.pads[i]
        after += self._overhang(i, None) if self.ceil_mode else 0
        return slid(size, self.kernel[i], self.stride[i], self.dilations[i], (before, after))

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        count = int(call.op.name[len("max_pool")])
        kernel = call.ints("kernel_size", count)
        pads = tuple((n, n) for n in call.ints("padding", count))
        window = (kernel, call.ints("stride", count) or kernel, pads, bool(call["ceil_mode"]))
        if call.op.name.startswith("avg"):
            return call.emit(
                AvgPool(*window, bool(call["count_include_pad"]), call["divisor_override"]), call.x
            )
        dilation = call.ints("dilation", count)
        return call.emit(MaxPool(*window, dilation if max(dilation) > 1 else ()), call.x)

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        kernel = call.get("kernel_shape")
        stride, dilation, mode = window_of(call, len(kernel))
        dilated, ceil_mode = max(dilation) > 1, bool(call.get("ceil_mode"))
        if mode != "NOTSET" and (dilated or (ceil_mode and mode == "VALID")):
            return None  # runtimes disagree
        window = kernel, stride, pads_of(call, kernel), ceil_mode and mode == "NOTSET"
        if call.name == "MaxPool":
            return call.emit(MaxPool(*window, dilation if dilated else ()), call.x)
        counted = bool(call.get("count_include_pad"))
        return None if dilated else call.emit(AvgPool(*window, counted), call.x)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        count, dims = len(self.kernel), x.tensor.dims
        if len(dims) == count + 1:
            batched = out.with_axes("Unsqueeze", x, [0])
            batched.abstract = AbstractTensor(x.dtype, (1, *dims))
            y = self.to_onnx(out, AbstractTensor(x.dtype, (1, *result.dims)), batched)
            return out.with_axes("Squeeze", y, [0])
        op = self if self._rounds_up(dims[2:], result) else self.floored(dims[2:])
        inside = op._fits() and survives(dims, op.pads)
        window = {"kernel_shape": op.kernel, "strides": op.stride}
        return op._written(out, x, inside, **window, ceil_mode=op.ceil_mode or None)

    def _written(self, out: OnnxWriter, x: Value, inside: bool, **window: Any) -> Value:
        """The pooling of a batch. Only if `inside` can ONNX's operator do the padding itself."""
        raise NotImplementedError

    def _fits(self) -> bool:
        """ONNX Runtime wants less padding than kernel."""
        return all(max(pair) < kernel for pair, kernel in zip(self.pads, self.kernel, strict=True))

    def _rounds_up(self, sizes: Sequence[Dim], result: AbstractTensor) -> bool:
        """Whether `ceil_mode` can be written as it is: early opsets do not drop a last window that
        starts in the padding."""
        keeps_all = (
            -(-self._room(i, n) // self.stride[i]) + 1 == result.dims[2 + i]
            if isinstance(n, int)
            else self._overhang(i, n) == self.stride[i] - 1
            for i, n in enumerate(sizes)
        )
        special = getattr(self, "divisor", None) or any(getattr(self, "uncounted", ()))
        return all(keeps_all) and min(onnx_pads(self.pads)) >= 0 and not special and self._fits()


@attrs.frozen
class MaxPool(PoolBase):
    """Padding never wins. An empty `dilation` is 1 on every axis."""

    dilation: tuple[int, ...] = ()

    @property
    def dilations(self) -> tuple[int, ...]:
        return self.dilation or (1,) * len(self.kernel)

    def lower(self, x: torch.Tensor) -> Any:
        count = len(self.kernel)
        pool = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[count - 1]
        if self.is_native:
            pads = [before for before, _ in self.pads]
            return pool(x, self.kernel, self.stride, pads, self.dilations, self.ceil_mode)
        x = padded(x, self.floored().pads, _lowest(x.dtype))
        return pool(x, self.kernel, self.stride, 0, self.dilations)

    def scratch_at(self, site: Site) -> int:
        x, y, count = site.node.args[0].tensor, site.node.tensor, len(self.kernel)
        if not x.numel:
            return 0
        pads = self.floored().pads
        sizes = [n + a + b for n, (a, b) in zip(x.sizes[-count:], growth(pads), strict=True)]
        lanes = x.nbytes // math.prod(x.sizes[-count:])
        grown = lanes * math.prod(sizes) if any(map(any, pads)) else 0
        if not site.packs_weights:
            return 8 * y.numel
        if max(self.kernel) >= 8 or not x.dtype.is_floating_point:
            return max(grown, x.nbytes) + 8 * y.numel  # torch's kernel, with its indices
        # One axis at a time: each stage is held until the next is made.
        stages = [grown]
        for axis in range(count):
            sizes[axis] = y.sizes[axis - count]
            stages.append(lanes * math.prod(sizes))
        return max(map(sum, itertools.pairwise(stages))) - y.nbytes

    def _written(self, out: OnnxWriter, x: Value, inside: bool, **window: Any) -> Value:
        x, pads = onnx_window(out, x, self.pads, inside, _lowest(x.dtype))
        return out.op("MaxPool", x, pads=pads, dilations=self.dilation or None, **window)


@attrs.frozen
class AvgPool(PoolBase):
    """The sum over a window, divided by `divisor` or else by the cells that count.

    Padding counts if `count_include_pad`, except for the last `uncounted` rows of each axis
    (empty for none), which stand for the overhang of `ceil_mode`.
    """

    count_include_pad: bool = True
    divisor: int | None = None
    uncounted: tuple[int, ...] = ()

    def infer(self, inputs: Inputs) -> Abstract:
        require(len(self.uncounted) in (0, len(self.kernel)), "attributes differ in length")
        require(self.divisor != 0, "the divisor is zero")
        return super().infer(inputs)

    @property
    def _is_one_kernel(self) -> bool:
        """Torch's 3-D operator wants the window to fit the input without its padding, which the
        last rows of a saved loop need not do."""
        pads_volume = len(self.kernel) == 3 and any(map(any, self.pads))
        return self.is_native and not pads_volume and not any(self.uncounted)

    def lower(self, x: torch.Tensor) -> Any:
        count = len(self.kernel)
        sizes = x.shape[-count:]
        fits = count < 3 or all(n >= k for n, k in zip(sizes, self.kernel, strict=True))
        if self._is_one_kernel and fits:
            return self._pool(x, [before for before, _ in self.pads], self.ceil_mode)
        op = self.floored()
        mean = op._pool(padded(x, op.pads), [0] * count, False)
        if op.divisor or (op.count_include_pad and not any(op.uncounted)):
            return mean
        for i in range(count):
            line = x
            for axis in {*range(x.dim())} - {x.dim() - count + i}:
                line = torch.ops.aten.slice.Tensor(line, axis, 0, 1)
            mean = mean / op._share(i, torch.ones_like(line, dtype=accumulator(x.dtype)))
        return mean.to(x.dtype)

    def _share(self, i: int, ones: torch.Tensor) -> torch.Tensor:
        """The part of each window that counts along axis `i`, given a line of ones along it."""
        flat = (1,) * len(self.kernel)
        counted, rest = (put(((0, 0),) * len(flat), i, pads[i]) for pads in self._parted())
        along = AvgPool(put(flat, i, self.kernel[i]), put(flat, i, self.stride[i]), ())
        return along._pool(padded(padded(ones, counted, 1), rest), [0] * len(flat), False)

    def _parted(self) -> tuple[Pads, Pads]:
        """The padding that counts, and what is added to it (or cropped) after that."""
        lost = self.uncounted or (0,) * len(self.pads)
        counted = growth([(a, b - n) for (a, b), n in zip(self.pads, lost, strict=True)])
        counted = counted if self.count_include_pad else ((0, 0),) * len(lost)
        pairs = zip(self.pads, counted, strict=True)
        return counted, tuple((a - c, b - d) for (a, b), (c, d) in pairs)

    def _overhanging(self, extra: Sequence[int]) -> Self:
        if not any(extra):
            return self
        lost = itertools.zip_longest(self.uncounted, extra, fillvalue=0)
        return attrs.evolve(super()._overhanging(extra), uncounted=tuple(map(sum, lost)))

    def _repadded(self, i: int, pads: tuple[int, int], beyond: int) -> Self:
        op = super()._repadded(i, pads, beyond)
        if not self.uncounted:
            return op
        counted = self.pads[i][1] - self.uncounted[i]
        return attrs.evolve(op, uncounted=put(self.uncounted, i, max(0, beyond - counted)))

    def _pool(self, x: torch.Tensor, pads: list[int], ceil_mode: bool) -> torch.Tensor:
        options = (self.kernel, self.stride, pads, ceil_mode, self.count_include_pad)
        if len(self.kernel) == 1 and self.divisor:  # torch's 1-D operator takes no divisor
            row = AvgPool((1, *self.kernel), (1, *self.stride), (), divisor=self.divisor)
            return row._pool(x.unsqueeze(-2), [0, *pads], ceil_mode).squeeze(-2)
        if len(self.kernel) == 1:
            return F.avg_pool1d(x, *options)
        return (F.avg_pool2d, F.avg_pool3d)[len(self.kernel) - 2](x, *options, self.divisor)

    def scratch_at(self, site: Site) -> int:
        if self._is_one_kernel:
            return site.dense_copy()
        return site.node.args[0].abstract.nbytes + site.node.abstract.nbytes

    def _written(self, out: OnnxWriter, x: Value, inside: bool, **window: Any) -> Value:
        counted = self.count_include_pad or bool(self.divisor)
        if self.divisor or (counted and not any(self.uncounted)):
            y, pads = onnx_window(out, x, self.pads, inside)
            y = out.op("AveragePool", y, pads=pads, count_include_pad=1, **window)
            return out.op("Mul", y, math.prod(self.kernel) / self.divisor) if self.divisor else y
        zeros, rest = self._parted()
        if inside:
            y = cropped(out, written_pad(out, x, zeros, x.tensor.rank), rest, x.tensor.rank)
            pads = onnx_pads(growth(rest))
            return out.op("AveragePool", y, pads=pads, count_include_pad=0, **window)
        sizes = (out.extent(x, axis) for axis in range(2, x.tensor.rank))
        ones = out.op("Expand", out.constant(1, x.dtype), out.vector([1, 1, *sizes]))
        cells = written_pad(
            out, written_pad(out, ones, zeros, x.tensor.rank, 1), rest, x.tensor.rank
        )
        y = written_pad(out, x, self.pads, x.tensor.rank)
        return out.op("Div", *(out.op("AveragePool", each, **window) for each in (y, cells)))


def _lowest(dtype: torch.dtype) -> float:
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


@rule(ATEN, "adaptive_avg_pool{n}d _adaptive_avg_pool{n}d adaptive_max_pool{n}d")
def _adaptive_pool(call: AtenCall) -> Found:
    """Pooling of whole axes, or in windows that are all alike."""
    count, is_max, x = int(call.name[-2]), "max" in call.op.name, call.x.tensor
    pairs = list(zip(x.dims[-count:], call.ints("output_size", count), strict=True))
    if all(new in (1, old) for old, new in pairs):
        axes = tuple(i for i, (old, new) in enumerate(pairs, x.rank - count) if new != old)
        op = Reduce(axes, "max" if is_max else "mean")
        return call.emit(op, call.x) if axes else call.x
    kernel = tuple(
        old // new for old, new in pairs if isinstance(old, int) and new and not old % new
    )
    if len(kernel) < count or (count == 3 and x.dtype.itemsize == 2 and not is_max):
        return None  # the last has no kernel on the CPU
    pool = (MaxPool if is_max else AvgPool)(kernel, kernel, ((0, 0),) * count)
    return call.emit(pool, call.x)
