"""One reading for what our primitives, ONNX and torch each spell in their own way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..ir import AbstractTensor, AnfNode, CNode, Parameter, ValueNode, callee_of, weight_of
from ..ir.variables import Variable
from ..ops import Cast, Concat, Foreign, Permute, Pointwise, Reshape, Slice
from ..ops.foreign_onnx import OnnxOp

Kinds = tuple[type | str, ...]
Cut = tuple[int, int, int, int]
"""The axis, start, stop and step of a slice, as ONNX reads them."""

FEW = 64
"""The most elements of a tensor whose values the rules look at one by one."""

ARITHMETIC: Kinds = (Pointwise, "onnx.Add", "onnx.Sub", "onnx.Mul", "onnx.Div", "onnx.Pow")
CASTS: Kinds = (Cast, "onnx.Cast", "onnx.CastLike")
CONCATS: Kinds = (Concat, "onnx.Concat")
PERMUTES: Kinds = (Permute, "onnx.Transpose")
SLICES: Kinds = (Slice, "onnx.Slice")
RESHAPES: Kinds = (
    Reshape,
    *(f"onnx.{name}" for name in ("Reshape", "Flatten", "Squeeze", "Unsqueeze")),
    *(f"aten.{name}" for name in ("reshape", "view", "_unsafe_view", "flatten", "unflatten")),
    *(f"aten.{name}" for name in ("squeeze", "unsqueeze")),
)

_FUNCTIONS = {"Equal": "eq", "Max": "maximum", "Min": "minimum"} | {
    name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Where")
}


def onnx_of(node: AnfNode) -> OnnxOp | None:
    """The operator of a call, if it is one of ONNX's own."""
    op = callee_of(node)
    return op if isinstance(op, OnnxOp) and not op.domain else None


def tensor_of(node: AnfNode) -> AbstractTensor | None:
    return node.abstract if isinstance(node.abstract, AbstractTensor) else None


def dtype_of(node: AnfNode) -> torch.dtype | None:
    return node.abstract.dtype if isinstance(node.abstract, AbstractTensor) else None


def operand(node: CNode, index: int) -> AnfNode | None:
    """An optional operand."""
    arg = node.args[index] if index < len(node.args) else None
    return None if isinstance(arg, ValueNode) and arg.value is None else arg


def constant(node: AnfNode | None, most: int = FEW) -> torch.Tensor | None:
    """The value of a Python number, or of an unchanging weight with at most this many elements."""
    if isinstance(node, ValueNode) and isinstance(node.value, int | float):
        wide = torch.float64 if isinstance(node.value, float) else torch.int64
        fits = isinstance(node.value, float) or abs(node.value) < 2**63
        return torch.tensor(node.value, dtype=wide) if fits else None
    weight = weight_of(node) if node else None
    if weight is None or isinstance(weight, Variable) or weight.abstract.numel > most:
        return None
    return weight.load()


def integers(node: CNode, name: str, index: int, default: Any = None) -> tuple[int, ...] | None:
    """What ONNX holds in an attribute or, in later opsets, an input. None if it is computed."""
    op, given = onnx_of(node), operand(node, index)
    if given is None:
        found = op.get(name, default) if op else default
        return None if found is None else tuple(found)
    value = constant(given)
    return None if value is None else tuple(value.flatten().tolist())


def listed(name: str, values: Sequence[int]) -> Parameter:
    return Parameter.weight(name, torch.tensor(values, dtype=torch.int64))


def function_of(node: CNode) -> str | None:
    """The ATen name of a pointwise call that has no options. Integers divide towards zero."""
    op = node.callee
    if isinstance(op, Pointwise):
        whole = not node.tensor.dtype.is_floating_point
        plain = ("rounding_mode", "trunc") if op.fn == "div" and whole else ("alpha", 1)
        return op.fn if all(option == plain for option in op.options) else None
    return _FUNCTIONS.get(onnx.op_type) if (onnx := onnx_of(node)) else None


def order_of(node: CNode, rank: int | None = None) -> tuple[int, ...] | None:
    """The order of the axes after a transposition."""
    op = node.callee
    if isinstance(op, Permute):
        return op.order
    if not isinstance(op, OnnxOp) or node.type_name != "onnx.Transpose":
        return None
    order = op.get("perm", None if rank is None else range(rank - 1, -1, -1))
    return None if order is None else tuple(order)


def axis_of(node: CNode) -> int:
    """The axis of a Concat or a Gather. It may be negative."""
    op = node.callee
    return op.axis if isinstance(op, Concat) else op.get("axis", 0) if isinstance(op, OnnxOp) else 0


def cuts_of(node: CNode) -> list[Cut] | None:
    """The cuts of a slice, if they are constant."""
    if isinstance(op := node.callee, Slice):
        return [(op.axis, op.start, op.stop, op.step)]
    starts, stops = integers(node, "starts", 1), integers(node, "ends", 2)
    if starts is None or stops is None:
        return None
    axes = integers(node, "axes", 3, range(len(starts)))
    steps = integers(node, "steps", 4, [1] * len(starts))
    if axes is None or steps is None or len({*map(len, (axes, starts, stops, steps))}) > 1:
        return None
    return list(zip(axes, starts, stops, steps, strict=True))


def is_reshape(node: AnfNode) -> bool:
    op = callee_of(node)
    if not isinstance(node, CNode) or not isinstance(op, Reshape | OnnxOp | Foreign):
        return False
    named = isinstance(op, Reshape) or node.type_name in RESHAPES
    return named and dtype_of(node) is not None and dtype_of(node) == dtype_of(node.args[0])
