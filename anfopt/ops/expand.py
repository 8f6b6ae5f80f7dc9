"""Broadcasting as an operator."""

from __future__ import annotations

from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, Parameter, Shares
from .base import Inputs, Piece, put, require, tensors
from .foreign import Foreign, Literal
from .layout import Concat
from .pointwise import broadcast, broadcast_needs
from .portable import ATEN, ATEN_AS_ONNX, ONNX_AS_ATEN, Found, Portable, rule
from .reshape import reshaped
from .source import AtenCall, OnnxCall
from .writer import OnnxWriter, Value


@attrs.frozen
class Expand(Portable):
    """Broadcasts its operand to a fixed shape."""

    shape: tuple[int, ...]

    shares = Shares.FIRST
    aten_names = ("expand", "expand_as", "broadcast_to", "repeat")
    onnx_names = ("Expand",)

    def infer(self, inputs: Inputs) -> Abstract:
        (x,) = tensors(inputs, 1)
        fits = min(self.shape, default=0) >= 0 and broadcast([x.sizes, self.shape]) == self.shape
        require(fits, f"cannot make {self.shape} of {x.shape}")
        return AbstractTensor(x.dtype, self.shape)

    def lower(self, *args: Any) -> Any:
        return args[0].expand(self.shape)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        needs = broadcast_needs(axis, lo, hi, inputs, output.rank)
        return Piece(Expand(put(self.shape, axis, hi - lo)), needs, lo, hi)

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        if call.x.abstract == call.result and None not in call.result.dims:
            return call.x
        spread = call.emit(cls(call.result.sizes), call.x)
        # A repeat of axes with one row is a broadcast, but its result is dense.
        return call.emit(Concat(0), spread) if call.name == "repeat" else spread

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        if call.for_torch:
            return call.foreign("expand.default", call.x, [*map(call.size, call.result.dims)])
        same = call.x.tensor.shape == call.result.dims
        return call.x if same else call.emit(cls(call.result.sizes), call.x)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        return out.op("Expand", x, self.shape)


@rule(ATEN, "full_like zeros_like ones_like new_full new_zeros new_ones")
def _filled(call: AtenCall) -> Found:
    name = call.name
    value = call["fill_value"] if "full" in name else int("ones" in name)
    dense = call["layout"] in (None, Literal("layout", "strided"))
    if not isinstance(value, int | float) or not dense:
        return None
    one = torch.full((), value, dtype=call.result.dtype, device="cpu")
    return call.emit(Expand(call.result.sizes), Parameter.weight("constant", one))


@rule(ATEN, "repeat_interleave")
def _repeat_interleave(call: AtenCall) -> Found:
    axis, (times,), sizes = call.axis("dim") + 1, call.ints("repeats"), call.x.tensor.sizes
    single = reshaped(call, call.x, (*sizes[:axis], 1, *sizes[axis:]))
    spread = call.emit(Expand((*sizes[:axis], times, *sizes[axis:])), single)
    return reshaped(call, call.emit(Concat(0), spread), call.result.sizes)


@rule(ONNX_AS_ATEN, "Tile")
def _tile(call: OnnxCall) -> Found:
    return call.foreign("repeat.default", call.x, call.numbers(1))


@rule(ATEN_AS_ONNX, "expand.default")
def _expand(out: OnnxWriter, op: Foreign, x: Value, sizes: list[Any], implicit: bool) -> Value:
    return out.op("Expand", x, out.vector([1 if size == -1 else size for size in sizes]))


@rule(ATEN_AS_ONNX, "repeat.default")
def _repeat(out: OnnxWriter, op: Foreign, x: Value, counts: list[Any]) -> Value:
    added = range(len(counts) - x.tensor.rank)
    return out.op("Tile", out.with_axes("Unsqueeze", x, added) if added else x, out.vector(counts))
