"""Conversion of type, and the source operators that give their operand back."""

from __future__ import annotations

from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, AnfNode, Shares
from .base import Inputs, Layout, Piece, passed_through, tensors
from .foreign import Foreign, Literal
from .portable import ATEN, ATEN_AS_ONNX, ONNX, Found, Portable, rule
from .source import AtenCall, OnnxCall, SourceCall
from .writer import OnnxWriter, Value


@attrs.frozen
class Cast(Portable):
    """Converts to `dtype`."""

    dtype: torch.dtype

    shares = Shares.FIRST
    result_layout = Layout.KEPT
    rearranges = True
    aten_names = ("to", "_to_copy", "type_as")
    onnx_names = ("Cast", "CastLike")

    def infer(self, inputs: Inputs) -> Abstract:
        return AbstractTensor(self.dtype, tensors(inputs, 1)[0].shape)

    def lower(self, *args: Any) -> Any:
        return args[0].to(self.dtype)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        return passed_through(self, axis, lo, hi, inputs)

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        dense = call["layout"] in (None, Literal("layout", "strided"))
        return cast(call, call.x, call.result.dtype) if dense else None

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        return cast(call, call.x, call.result.dtype)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        return out.cast(x, self.dtype)


def cast(call: SourceCall[Any], x: AnfNode, dtype: torch.dtype) -> AnfNode:
    return x if dtype == x.tensor.dtype else call.emit(Cast(dtype), x)


@rule(ATEN, "alias clone contiguous detach lift_fresh lift_fresh_copy positive requires_grad")
def _identity(call: AtenCall) -> Found:
    return call.x


@rule(ATEN, "dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout")
def _aten_dropout(call: AtenCall) -> Found:
    return call.x if call["train"] is False or call["p"] == 0 else None


@rule(ONNX, "Dropout")
def _onnx_dropout(call: OnnxCall) -> Found:
    return None if any(call.numbers(2, ())) else call.x


@rule(ATEN, "copy")
def _copy(call: AtenCall) -> Found:
    source = call["src"]
    return source if source.abstract == call.result and None not in call.result.dims else None


@rule(
    ATEN_AS_ONNX, "alias.default alias_copy.default clone.default contiguous.default detach.default"
)
def _same(out: OnnxWriter, op: Foreign, x: Value, *_: Any) -> Value:
    return x
