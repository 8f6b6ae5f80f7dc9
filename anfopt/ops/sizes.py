"""Sizes that are computed at run time, and the checks on them. They stay opaque."""

from __future__ import annotations

from typing import Any

import torch

from ..ir import AbstractTensor, Parameter, ValueNode
from .foreign import Foreign
from .layout import Slice
from .portable import ATEN, ATEN_AS_ONNX, ONNX_AS_ATEN, Found, rule
from .source import AtenCall, OnnxCall
from .writer import OnnxWriter, Value

_ARITHMETIC = {"add": "Add", "sub": "Sub", "mul": "Mul", "mod": "Mod", "neg": "Neg"}
_ARITHMETIC |= {"sym_max": "Max", "sym_min": "Min"}
_TESTS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}


@rule(ATEN, "_assert_tensor_metadata")
def _metadata_check(call: AtenCall) -> Found:
    return ValueNode(None)


@rule(ATEN, "_assert_scalar sym_constrain_range sym_constrain_range_for_size")
def _size_check(call: AtenCall) -> Found:
    return None if call.args else ValueNode(None)


@rule(ATEN, "_shape_as_tensor")
def _fixed_shape(call: AtenCall) -> Found:
    x = call.x.tensor
    sizes = torch.tensor(x.sizes, dtype=torch.int64, device="cpu") if x.is_static else None
    return None if sizes is None else Parameter.weight("shape", sizes)


@rule(ONNX_AS_ATEN, "Shape")
def _shape(call: OnnxCall) -> Found:
    rank = call.x.tensor.rank
    start, stop, _ = slice(call.get("start"), call.get("end")).indices(rank)
    sizes = call.foreign(
        "_shape_as_tensor.default", call.x, result=AbstractTensor(torch.int64, (rank,))
    )
    return call.emit(Slice(0, start, stop), sizes) if start < stop else None


@rule(ATEN_AS_ONNX, "sym_size.int")
def _size(out: OnnxWriter, op: Foreign, x: Value, axis: int) -> Value:
    return out.size(x, axis)


@rule(ATEN_AS_ONNX, *_ARITHMETIC, *_TESTS, "floordiv ne")
def _arithmetic(out: OnnxWriter, op: Foreign, *args: Any) -> Value:
    if op.name == "floordiv":
        made = out.op("Div", out.op("Sub", args[0], out.op("Mod", *args)), args[1])
    elif op.name == "ne":
        made = out.op("Not", out.op("Equal", *args, dtype=torch.bool))
    else:
        dtype = torch.bool if op.name in _TESTS else None
        made = out.op((_ARITHMETIC | _TESTS)[op.name], *args, dtype=dtype)
    made.abstract = AbstractTensor(made.dtype, ())
    return made


@rule(ATEN_AS_ONNX, "_assert_scalar.default _assert_async.default _assert_async.msg")
def _assertion(out: OnnxWriter, op: Foreign, test: Any, message: str = "") -> Value:
    return out.asserted(test, message or "an assertion of the model")


@rule(ATEN_AS_ONNX, "sym_constrain_range.default sym_constrain_range_for_size.default")
def _in_range(out: OnnxWriter, op: Foreign, size: Any, low: int | None, high: int | None) -> Value:
    low = 0 if low is None and "for_size" in op.name else low
    inside = out.op("Equal", size, out.op("Clip", size, low, high), dtype=torch.bool)
    return out.asserted(inside, f"the model requires a size from {low} to {high}")


@rule(ATEN_AS_ONNX, "_assert_tensor_metadata.default")
def _no_check(out: OnnxWriter, op: Foreign, *_: Any) -> None:
    """Types are fixed in ONNX, and it has no layouts or devices."""
