"""Sliding windows, laid out along an axis of their own."""

from __future__ import annotations

from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, Shares
from .base import Inputs, Need, Piece, Refusal, passed_through, put, require, with_axis
from .layout import Slice
from .pad import Pad
from .portable import ATEN, Found, Portable, rule
from .reshape import Permute, reshaped
from .source import AtenCall
from .window import slid, under_window
from .writer import OnnxWriter, Value


@attrs.frozen
class Unfold(Portable):
    """Row `i` along `axis` holds `size` rows from `i * step` on, along a new last axis."""

    axis: int
    size: int
    step: int = 1

    shares = Shares.FIRST
    aten_names = ("unfold", "unfold_copy")

    def infer(self, inputs: Inputs) -> Abstract:
        x = with_axis(inputs, self.axis)
        require(min(self.size, self.step) > 0, "the size and the step must be positive")
        count = slid(x.dims[self.axis], self.size, self.step, 1, (0, 0))
        return AbstractTensor(x.dtype, (*put(x.dims, self.axis, count), self.size))

    def lower(self, x: torch.Tensor) -> Any:
        return x.unfold(self.axis, self.size, self.step)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        if axis == output.rank - 1:
            raise Refusal("Unfold is not cut within its windows")
        if axis != self.axis:
            return passed_through(self, axis, lo, hi, inputs)
        rows = under_window(lo, hi, self.size, self.step, 1, 0)
        return Piece(self, (Need(axis, rows.start, rows.stop),), lo, hi, self.step)

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        op = cls(call.axis("dimension"), *call.ints("size"), *call.ints("step"))
        return call.emit(op, call.x)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        stop = out.op("Sub", out.size(x, self.axis), self.size - 1)
        firsts = out.with_axes("Unsqueeze", out.op("Range", 0, stop, self.step), [1])
        rows = out.op("Add", firsts, out.op("Range", 0, self.size, 1))
        windows, inner = out.op("Gather", x, rows, axis=self.axis), self.axis + 1
        order = [*range(inner), *range(inner + 1, result.rank), inner]
        return windows if inner == result.rank - 1 else out.transposed(windows, order)


@rule(ATEN, "im2col")
def _patches(call: AtenCall) -> Found:
    """`F.unfold`: windows along the last two axes, which then join the channels."""
    x, down = call.x, call.x.tensor.rank - 2
    if any(padding := call.ints("padding", 2)):
        x = call.emit(Pad(tuple((n, n) for n in padding)), x)
    windows = zip(*(call.ints(n, 2) for n in ("kernel_size", "stride", "dilation")), strict=True)
    for axis, (kernel, stride, dilation) in enumerate(windows, down):
        span = dilation * (kernel - 1) + 1
        x = call.emit(Unfold(axis, span, stride), x)
        if span > kernel:
            x = call.emit(Slice(x.tensor.rank - 1, 0, span, dilation), x)
    order = (*range(down), down + 2, down + 3, down, down + 1)
    return reshaped(call, call.emit(Permute(order), x), call.result.dims)
