"""Convolutions in one to three dimensions, on (batch, channel, *spatial) tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, Dim, as_tensor
from ..ir.abstract import dims_agree
from .base import Need, Op, Piece, extent, passed_through, put, require, spatial_axes, tensors
from .window import Pads, clipped, padded, slid, symmetric_part, under_window


@attrs.frozen
class ConvBase(Op):
    """What ordinary and transposed convolutions share. Operands: input, weight, optional bias."""

    stride: tuple[int, ...]
    pads: Pads
    dilation: tuple[int, ...]
    groups: int = 1

    def channels(self, weight: AbstractTensor) -> tuple[int, int]:
        """The numbers of input and output channels."""
        raise NotImplementedError

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        x, weight, *bias = tensors(inputs, 2, 3)
        count = len(self.stride)
        require(1 <= count <= 3, "needs one to three spatial axes")
        require(len(self.pads) == len(self.dilation) == count, "attributes differ in length")
        require(min(*self.stride, *self.dilation, self.groups) > 0, "attributes must be positive")
        require(x.rank == weight.rank == count + 2, f"input and weight must have rank {count + 2}")
        require(all(t.dtype == x.dtype for t in (weight, *bias)), "operands differ in dtype")
        require(weight.sizes[0] % self.groups == 0, "the groups do not divide the channels")
        cin, cout = self.channels(weight)
        require(dims_agree(x.dims[1], cin), f"takes {cin} channels, not {x.dims[1]}")
        require(all(b.shape == (cout,) for b in bias), f"the bias must have {cout} elements")
        spatial = (self._extent(i, x.dims[2 + i], weight.sizes[2 + i]) for i in range(count))
        return AbstractTensor(x.dtype, (x.dims[0], cout, *spatial))

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        if axis == 0:
            return passed_through(self, axis, lo, hi, inputs)
        if axis == 1:
            piece = self._channel_piece(lo, hi, as_tensor(inputs[1]))
        else:
            size, kernel = extent(inputs[0], axis), extent(inputs[1], axis)
            piece = self._spatial_piece(axis, lo, hi, size, kernel)
        return piece._replace(needs=piece.needs[: len(inputs)])

    def named_axes(self, output: AbstractTensor) -> dict[str, int]:
        return spatial_axes(output, len(self.stride))

    def _channel_piece(self, lo: int, hi: int, weight: AbstractTensor) -> Piece:
        """Whole groups around output channels `[lo, hi)`."""
        if self.groups == 1:
            rows = Need(int(isinstance(self, ConvTranspose)), lo, hi)
            return Piece(self, (None, rows, Need(0, lo, hi)), lo, hi)
        cin, cout = (n // self.groups for n in self.channels(weight))
        filters = weight.sizes[0] // self.groups
        a, b = lo // cout, -(-hi // cout)
        needs = (
            Need(1, a * cin, b * cin),
            Need(0, a * filters, b * filters),
            Need(0, a * cout, b * cout),
        )
        return Piece(attrs.evolve(self, groups=b - a), needs, a * cout, b * cout)

    def _extent(self, i: int, size: Dim, kernel: int) -> Dim:
        raise NotImplementedError

    def _spatial_piece(self, axis: int, lo: int, hi: int, size: int, kernel: int) -> Piece:
        raise NotImplementedError


@attrs.frozen
class Conv(ConvBase):
    """A convolution with zero padding. The weight is (out, in / groups, *kernel)."""

    @property
    def type_name(self) -> str:
        return f"Conv{len(self.stride)}D"

    def channels(self, weight: AbstractTensor) -> tuple[int, int]:
        return weight.sizes[1] * self.groups, weight.sizes[0]

    def lower(self, *args: Any) -> Any:
        x, weight, bias = args[0], args[1], (*args, None)[2]
        op = self.for_width(x.shape[-1], weight.shape[-1], x.dtype)
        common, rest = symmetric_part(op.pads)
        convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[len(op.stride) - 1]
        return convolve(padded(x, rest), weight, bias, op.stride, common, op.dilation, op.groups)

    def for_width(self, width: Dim, kernel: int, dtype: torch.dtype) -> Conv:
        """The same, but with no stride along the last axis if a half type makes one column.

        With one, oneDNN's kernels for AMX give wrong numbers there.
        """
        stride, dilation, (before, _) = self.stride[-1], self.dilation[-1], self.pads[-1]
        if dtype.itemsize != 2 or stride == 1 or not isinstance(width, int):
            return self
        if slid(width, kernel, stride, dilation, self.pads[-1]) != 1:
            return self
        pads = before, dilation * (kernel - 1) + 1 - width - before
        return attrs.evolve(self, stride=(*self.stride[:-1], 1), pads=(*self.pads[:-1], pads))

    def flops(self, inputs: Sequence[Abstract], output: Abstract) -> int:
        return 2 * as_tensor(output).numel * math.prod(as_tensor(inputs[1]).sizes[1:])

    def _extent(self, i: int, size: Dim, kernel: int) -> Dim:
        return slid(size, kernel, self.stride[i], self.dilation[i], self.pads[i])

    def _spatial_piece(self, axis: int, lo: int, hi: int, size: int, kernel: int) -> Piece:
        i = axis - 2
        rows = under_window(lo, hi, kernel, self.stride[i], self.dilation[i], self.pads[i][0])
        need, pads = clipped(axis, rows.start, rows.stop, size)
        op = Conv(self.stride, put(self.pads, i, pads), self.dilation, self.groups)
        return Piece(op, (need, None, None), lo, hi, self.stride[i])


@attrs.frozen
class ConvTranspose(ConvBase):
    """A transposed convolution. The weight is (in, out / groups, *kernel).

    `pads` are cropped from the full result. A negative amount adds rows that hold only the bias,
    so torch's (padding p, output_padding q) is (p, p - q).
    """

    @property
    def type_name(self) -> str:
        return f"ConvTranspose{len(self.stride)}D"

    def channels(self, weight: AbstractTensor) -> tuple[int, int]:
        return weight.sizes[0], weight.sizes[1] * self.groups

    def lower(self, *args: Any) -> Any:
        x, weight, bias = args[0], args[1], (*args, None)[2]
        count = len(self.stride)
        convolve = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
        common, rest = symmetric_part(self.pads)
        grows = any(min(pair) < 0 for pair in rest)
        early = None if grows else bias
        y = convolve[count - 1](
            x, weight, early, self.stride, common, [0] * count, self.groups, self.dilation
        )
        y = padded(y, [(-a, -b) for a, b in rest])
        return y + bias.reshape(-1, *[1] * count) if grows and bias is not None else y

    def flops(self, inputs: Sequence[Abstract], output: Abstract) -> int:
        return 2 * as_tensor(inputs[0]).numel * math.prod(as_tensor(inputs[1]).sizes[1:])

    def _extent(self, i: int, size: Dim, kernel: int) -> Dim:
        if not isinstance(size, int):
            return None
        result = (size - 1) * self.stride[i] + self.dilation[i] * (kernel - 1) + 1
        require(result > sum(self.pads[i]), "the padding leaves no output")
        return result - sum(self.pads[i])

    def _spatial_piece(self, axis: int, lo: int, hi: int, size: int, kernel: int) -> Piece:
        i = axis - 2
        stride, (before, after) = self.stride[i], self.pads[i]
        reach = self.dilation[i] * (kernel - 1)
        start = min(max(-((reach - lo - before) // stride), 0), size - 1)
        stop = min(max((hi - 1 + before) // stride, start) + 1, size)
        total = (size - 1) * stride + reach + 1 - before - after
        hi = max(hi, min(stop * stride - before, total))  # every row that these inputs complete
        crop = lo + before - start * stride
        pads = (crop, (stop - start - 1) * stride + reach + 1 - crop - (hi - lo))
        op = attrs.evolve(self, pads=put(self.pads, i, pads))
        return Piece(op, (Need(axis, start, stop), None, None), lo, hi, Fraction(1, stride))


def is_depthwise(op: ConvBase, weight: AbstractTensor) -> bool:
    """Whether an ordinary convolution has several groups of one input channel each."""
    return isinstance(op, Conv) and op.groups > 1 and weight.sizes[1] == 1


def is_exact(weight: torch.Tensor) -> bool:
    """Whether some filter holds only whole numbers or 256ths, as box sums, Sobel's and binomial
    filters do. Its sums of whole numbers are not rounded, and people compare them exactly."""
    unit = 256 if weight.itemsize > 2 else 1  # a half type makes 256ths of any larger number

    def whole(filters: torch.Tensor) -> torch.Tensor:
        return (filters * unit).frac().eq(0).all(1)

    filters = weight.flatten(1)
    likely = filters[whole(filters[:, :16])]  # spares a pass over all of a trained weight
    return bool(likely[whole(likely)].any())


def is_finite(weight: torch.Tensor) -> bool:
    """Only then does a zero of padding add nothing to a sum."""
    return bool(weight.sum().isfinite() or weight.isfinite().all())  # the first is much faster
