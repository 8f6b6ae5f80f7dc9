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
from .base import (
    Inputs,
    Layout,
    Need,
    Piece,
    Site,
    extent,
    passed_through,
    put,
    require,
    spatial_axes,
    tensors,
)
from .portable import Found, Portable
from .reshape import reshaped
from .source import AtenCall, OnnxCall
from .window import (
    Pads,
    clipped,
    growth,
    halves,
    onnx_pads,
    onnx_window,
    padded,
    pads_of,
    slid,
    stated_pads,
    survives,
    symmetric_part,
    under_window,
    window_of,
    written_pad,
)
from .writer import OnnxWriter, Value

_BLOCK = 16
"""oneDNN's layouts round the channels up to a multiple of this."""

UNFOLDED_UP_TO = 20480
"""Torch unfolds one image whose first four axes have at most this many elements, in any type."""


@attrs.frozen
class ConvBase(Portable):
    """What ordinary and transposed convolutions share. Operands: input, weight, optional bias."""

    stride: tuple[int, ...]
    pads: Pads
    dilation: tuple[int, ...]
    groups: int = 1

    result_layout = Layout.MAY_BE_CHANNELS_LAST
    aten_names = ("conv{n}d", "conv_transpose{n}d", "convolution", "_convolution")

    def channels(self, weight: AbstractTensor) -> tuple[int, int]:
        """The numbers of input and output channels."""
        raise NotImplementedError

    def infer(self, inputs: Inputs) -> Abstract:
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

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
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

    def scratch_at(self, site: Site) -> int:
        x, weight, y = site.node.args[0].tensor, site.node.args[1].tensor, site.node.tensor
        if not site.packs_weights and y.dtype != torch.float64:
            return x.nbytes + y.nbytes  # reordered to a blocked layout and back
        if isinstance(self, ConvTranspose) and site.packs_weights and not site.is_tuned:
            # ONNX Runtime unfolds it. Its arena takes that once, but scratch is counted thrice.
            columns = convolution_scratch(x, weight, y, True, True) - x.nbytes - y.nbytes
            return max(self._packed_scratch(site, x, weight, y), columns // 3)
        return self._packed_scratch(site, x, weight, y)

    def _packed_scratch(
        self, site: Site, x: AbstractTensor, weight: AbstractTensor, y: AbstractTensor
    ) -> int:
        """On the tuned CPU runtime, which leaves some convolutions to plain torch."""
        even = all(before == after for before, after in self.pads)
        ordinary = isinstance(self, Conv) or (self.groups == 1 and max(self.dilation) == 1)
        unfolded = not site.has_convolution_kernels(y.dtype)
        if unfolded or not (ordinary and all(map(site.is_constant, site.node.args[1:]))):
            padded = 0 if even else x.nbytes if isinstance(self, Conv) else y.nbytes
            return padded + convolution_scratch(x, weight, y, not isinstance(self, Conv), unfolded)
        plain = isinstance(self, Conv) and even
        tiles = x.nbytes if x.dtype.itemsize == 2 else 0  # for the processor's matrix unit
        copy = x.nbytes if len(self.stride) == 1 else site.dense_copy()
        return copy + (0 if plain else y.nbytes) + tiles

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        kernel = call["weight"].tensor.sizes[2:]
        count = len(kernel)
        stride, dilation = call.ints("stride", count), call.ints("dilation", count)
        if isinstance(call["padding"], str):
            same = call["padding"] == "same"
            reach = [d * (k - 1) * same for d, k in zip(dilation, kernel, strict=True)]
            pads = tuple((n // 2, n - n // 2) for n in reach)
        else:
            pads = tuple((n, n) for n in call.ints("padding", count))
        op: ConvBase = Conv(stride, pads, dilation, call.ints("groups")[0])
        if call["transposed"] or "transpose" in call.op.name:
            extra = call.ints("output_padding", count)
            pads = tuple((a, b - n) for (a, b), n in zip(pads, extra, strict=True))
            op = ConvTranspose(stride, pads, dilation, op.groups)
        weights = [node for node in (call["weight"], call["bias"]) if node is not None]
        if call.x.tensor.rank == count + 2:
            return call.emit(op, call.x, *weights)
        batch = reshaped(call, call.x, (1, *call.x.tensor.sizes))
        return reshaped(call, call.emit(op, batch, *weights), call.result.sizes)

    def _attributes(self, weight: Value) -> dict[str, Any]:
        steps = {"strides": self.stride, "dilations": self.dilation}
        return {"kernel_shape": weight.tensor.sizes[2:], **steps, "group": self.groups}


@attrs.frozen
class Conv(ConvBase):
    """A convolution with zero padding. The weight is (out, in / groups, *kernel)."""

    onnx_names = ("Conv",)

    @property
    def type_name(self) -> str:
        return f"Conv{len(self.stride)}D"

    def channels(self, weight: AbstractTensor) -> tuple[int, int]:
        return weight.sizes[1] * self.groups, weight.sizes[0]

    def lower(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        op = self.for_width(x.shape[-1], weight.shape[-1], x.dtype)
        common, rest = symmetric_part(op.pads)
        convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[len(op.stride) - 1]
        x = x.contiguous() if is_single_slice(x.shape, weight.shape, x.dtype) else x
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

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        return 2 * as_tensor(output).numel * math.prod(as_tensor(inputs[1]).sizes[1:])

    def _extent(self, i: int, size: Dim, kernel: int) -> Dim:
        return slid(size, kernel, self.stride[i], self.dilation[i], self.pads[i])

    def _spatial_piece(self, axis: int, lo: int, hi: int, size: int, kernel: int) -> Piece:
        i = axis - 2
        rows = under_window(lo, hi, kernel, self.stride[i], self.dilation[i], self.pads[i][0])
        need, pads = clipped(axis, rows.start, rows.stop, size)
        op = Conv(self.stride, put(self.pads, i, pads), self.dilation, self.groups)
        return Piece(op, (need, None, None), lo, hi, self.stride[i])

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        kernel = call.args[1].tensor.sizes[2:]
        stride, dilation, _ = window_of(call, len(kernel))
        op = cls(stride, pads_of(call, kernel), dilation, call.get("group", 1))
        return call.emit(op, *call.given)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value, *terms: Value) -> Value:
        x, pads = onnx_window(out, x, self.pads, survives(x.tensor.dims, self.pads))
        return out.op("Conv", x, *map(out.own, terms), pads=pads, **self._attributes(terms[0]))


@attrs.frozen
class ConvTranspose(ConvBase):
    """A transposed convolution. The weight is (in, out / groups, *kernel).

    `pads` are cropped from the full result. A negative amount adds rows that hold only the bias,
    so torch's (padding p, output_padding q) is (p, p - q).
    """

    onnx_names = ("ConvTranspose",)

    @property
    def type_name(self) -> str:
        return f"ConvTranspose{len(self.stride)}D"

    def channels(self, weight: AbstractTensor) -> tuple[int, int]:
        return weight.sizes[0], weight.sizes[1] * self.groups

    def lower(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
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

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        return 2 * as_tensor(inputs[0]).numel * math.prod(as_tensor(inputs[1]).sizes[1:])

    def _extent(self, i: int, size: Dim, kernel: int) -> Dim:
        if size is None:
            return None
        rows = (size - 1) * self.stride[i] + self.dilation[i] * (kernel - 1) + 1 - sum(self.pads[i])
        require(not isinstance(rows, int) or rows > 0, "the padding leaves no output")
        return rows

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

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        kernel = call.args[1].tensor.sizes[2:]
        count = len(kernel)
        stride, dilation, mode = window_of(call, count)
        extra = call.get("output_padding") or (0,) * count
        wanted = (call.get("output_shape") or ())[-count:]
        pads = []
        for i, (before, after) in enumerate(stated_pads(call, count)):
            reach = dilation[i] * (kernel[i] - 1) + 1 + extra[i]
            if wanted:
                total = stride[i] * (call.extent(2 + i) - 1) + reach - wanted[i]
                before, after = halves(total, mode) if total >= 0 else (0, total)
            elif mode.startswith("SAME"):
                if reach < stride[i]:
                    return None  # runtimes disagree on the size of the result
                before, after = halves(reach - stride[i], mode)
            pads.append((before, after - extra[i]))
        op = cls(stride, tuple(pads), dilation, call.get("group", 1))
        return call.emit(op, *call.given)

    def to_onnx(
        self, out: OnnxWriter, result: AbstractTensor, x: Value, weight: Value, *bias: Value
    ) -> Value:
        window, extra = self._attributes(weight), [max(-after, 0) for _, after in self.pads]
        if all(self.pads[i][0] >= 0 and extra[i] < s for i, s in enumerate(self.stride)):
            how = {
                "pads": onnx_pads(growth(self.pads)),
                "output_padding": extra if any(extra) else None,
            }
            return out.op("ConvTranspose", x, weight, *bias, **how, **window)
        y = out.op("ConvTranspose", x, weight, **window)
        y = written_pad(out, y, [(-a, -b) for a, b in self.pads], result.rank)
        sizes = [-1, *[1] * len(self.pads)]
        return out.op("Add", y, out.op("Reshape", bias[0], sizes)) if bias else y


def is_depthwise(op: ConvBase, weight: AbstractTensor) -> bool:
    """Whether an ordinary convolution has several groups of one input channel each."""
    return isinstance(op, Conv) and op.groups > 1 and weight.sizes[1] == 1


def is_single_slice(x: Sequence[Dim], weight: Sequence[Dim], dtype: torch.dtype) -> bool:
    """Whether a volume of a half type has one slice, and each filter one channel. Channels-last,
    oneDNN then reads memory that is not the input's."""
    extents = (x[2], weight[1]) if len(x) == 5 and dtype.itemsize == 2 else (None,)
    return all(type(n) is int and n == 1 for n in extents)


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


def convolution_scratch(
    x: AbstractTensor, weight: AbstractTensor, y: AbstractTensor, transposed: bool, unfolded: bool
) -> int:
    """The scratch of a library's convolution on the CPU.

    It is `unfolded` into columns, or else oneDNN copies all three into its blocked layouts.
    """
    if not x.numel or not y.numel:
        return 0
    positions, channels = (x, y) if transposed else (y, x)
    taps = channels.sizes[1] * math.prod(weight.sizes[2:])
    columns = x.nbytes + y.nbytes + positions.nbytes // positions.sizes[1] * taps
    if unfolded:
        return columns
    copied = (x, weight, y, y) if transposed else (x, weight, y)
    blocked = (t.resized(1, -(-t.sizes[1] // _BLOCK) * _BLOCK) for t in copied)
    is_grouped = channels.sizes[1] != weight.sizes[1]  # torch always gives those to oneDNN
    is_small = not is_grouped and x.sizes[0] == 1 and math.prod(x.sizes[:4]) <= UNFOLDED_UP_TO
    return max(x.nbytes + sum(t.nbytes for t in blocked), columns * is_small)
