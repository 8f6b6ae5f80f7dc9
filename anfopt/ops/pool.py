"""Max and average pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

import attrs
import torch
import torch.nn.functional as F

from ..ir import Abstract, AbstractTensor, Dim, as_tensor
from .base import Op, Piece, extent, passed_through, put, require, spatial_axes, tensors
from .window import Pads, clipped, padded, slid, under_window


@attrs.frozen
class PoolBase(Op):
    """A window over the last axes.

    With `ceil_mode` a last window may overhang the padding, if it starts before that padding.
    """

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    pads: Pads
    ceil_mode: bool = False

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

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        (x,) = tensors(inputs, 1)
        count = len(self.kernel)
        require(1 <= count <= 3 and 1 <= x.rank - count <= 2, "the window does not suit the rank")
        lengths = {len(self.stride), len(self.pads), len(self.dilations)}
        require(lengths == {count}, "attributes differ in length")
        require(min(*self.kernel, *self.stride, *self.dilations) > 0, "attributes must be positive")
        spatial = (self._extent(i, size) for i, size in enumerate(x.dims[-count:]))
        return AbstractTensor(x.dtype, (*x.dims[:-count], *spatial))

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        count = len(self.kernel)
        i = axis - (output.rank - count)
        if i < 0:
            return passed_through(self, axis, lo, hi, inputs)
        size = extent(inputs[0], axis)
        sizes = as_tensor(inputs[0]).sizes[-count:] if self.ceil_mode else ()
        op = self.floored(sizes)
        rows = under_window(lo, hi, op.kernel[i], op.stride[i], op.dilations[i], op.pads[i][0])
        need, pads = clipped(axis, rows.start, rows.stop, size)
        return Piece(op._repadded(i, pads, rows.stop - size), (need,), lo, hi, op.stride[i])

    def named_axes(self, output: AbstractTensor) -> dict[str, int]:
        return spatial_axes(output, len(self.kernel))

    def flops(self, inputs: Sequence[Abstract], output: Abstract) -> int:
        return as_tensor(output).numel * math.prod(self.kernel)

    def floored(self, sizes: Sequence[int]) -> Self:
        """The same pooling of these extents, with the overhang of `ceil_mode` made padding."""
        if not self.ceil_mode:
            return self
        extra = [self._overhang(i, size) for i, size in enumerate(sizes)]
        pads = tuple((a, b + e) for (a, b), e in zip(self.pads, extra, strict=True))
        return attrs.evolve(self, pads=pads, ceil_mode=False)

    def _repadded(self, i: int, pads: tuple[int, int], beyond: int) -> Self:
        """With other padding on axis `i`, for windows that end `beyond` rows past the input."""
        return attrs.evolve(self, pads=put(self.pads, i, pads))

    def _overhang(self, i: int, size: int) -> int:
        (before, after), stride = self.pads[i], self.stride[i]
        room = size + before + after - self.dilations[i] * (self.kernel[i] - 1) - 1
        extra = -room % stride
        return extra if room + extra < size + before else 0

    def _extent(self, i: int, size: Dim) -> Dim:
        before, after = self.pads[i]
        if self.ceil_mode and isinstance(size, int):
            after += self._overhang(i, size)
        return slid(size, self.kernel[i], self.stride[i], self.dilations[i], (before, after))


@attrs.frozen
class MaxPool(PoolBase):
    """Padding never wins. An empty `dilation` is 1 on every axis."""

    dilation: tuple[int, ...] = ()

    @property
    def dilations(self) -> tuple[int, ...]:
        return self.dilation or (1,) * len(self.kernel)

    def lower(self, *args: Any) -> Any:
        (x,) = args
        count = len(self.kernel)
        pool = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[count - 1]
        if self.is_native:
            pads = [before for before, _ in self.pads]
            return pool(x, self.kernel, self.stride, pads, self.dilations, self.ceil_mode)
        lowest = -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
        x = padded(x, self.floored(x.shape[-count:]).pads, lowest)
        return pool(x, self.kernel, self.stride, 0, self.dilations)


@attrs.frozen
class AvgPool(PoolBase):
    """The sum over a window, divided by `divisor` or else by the cells that count.

    Padding counts if `count_include_pad`, except for the last `uncounted` rows of each axis
    (empty for none), which stand for the overhang of `ceil_mode`.
    """

    count_include_pad: bool = True
    divisor: int | None = None
    uncounted: tuple[int, ...] = ()

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        require(len(self.uncounted) in (0, len(self.kernel)), "attributes differ in length")
        require(self.divisor != 0, "the divisor is zero")
        return super().infer(inputs)

    def lower(self, *args: Any) -> Any:
        (x,) = args
        count = len(self.kernel)
        sizes = x.shape[-count:]
        # torch's 3-D operator wants the kernel to fit the input without its padding.
        fits = count < 3 or all(n >= k for n, k in zip(sizes, self.kernel, strict=True))
        if self.is_native and fits and not any(self.uncounted):
            return self._pool(x, [before for before, _ in self.pads], self.ceil_mode)
        op = self.floored(sizes)
        mean = op._pool(padded(x, op.pads), [0] * count, False)
        if op.divisor or (op.count_include_pad and not any(op.uncounted)):
            return mean
        for i, (size, (before, after)) in enumerate(zip(sizes, op.pads, strict=True)):
            first, last = before, before + size
            if op.count_include_pad:
                first, last = 0, last + after - op.uncounted[i]
            starts = torch.arange(mean.shape[i - count], device=x.device) * op.stride[i]
            cells = (starts + op.kernel[i]).clamp(max=last) - starts.clamp(min=first)
            mean = mean * op.kernel[i] / cells.reshape(-1, *[1] * (count - 1 - i)).to(x.dtype)
        return mean

    def floored(self, sizes: Sequence[int]) -> Self:
        if not self.ceil_mode:
            return self
        extra = tuple(self._overhang(i, size) for i, size in enumerate(sizes))
        return attrs.evolve(super().floored(sizes), uncounted=extra)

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
