"""The pointwise operators that a kernel can hold, each as an expression in Triton's language."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..ir import AbstractTensor, AnfNode, CNode, ValueNode
from .cast import Cast
from .expand import Expand
from .pointwise import Pointwise

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_STORED = (*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

# `{0}`, `{1}`... are the operands, all of one type. After the expression come the defaults of
# the last operands. `expm1`, `log1p`, `tanh`, `sigmoid`, `root`, `larger` and `smaller` are
# defined beside each kernel; the last two pass NaN on, as torch does.
_ARITHMETIC: dict[str, tuple[str, *tuple[float, ...]]] = {
    "abs": ("tl.abs({0})",),
    "add": ("{0} + {1}",),
    "addcdiv": ("{0} + {1} / {2}",),
    "addcmul": ("{0} + {1} * {2}",),
    "ceil": ("tl.ceil({0})",),
    "clamp": ("smaller(larger({0}, {1}), {2})", -torch.inf, torch.inf),
    "clamp_max": ("smaller({0}, {1})",),
    "clamp_min": ("larger({0}, {1})",),
    "cos": ("tl.cos({0})",),
    "div": ("{0} / {1}",),
    "elu": ("{2} * tl.where({0} > 0, {0}, {1} * expm1({0} * {3}))", 1, 1, 1),
    "erf": ("tl.erf({0})",),
    "exp": ("tl.exp({0})",),
    "exp2": ("tl.exp2({0})",),
    "expm1": ("expm1({0})",),
    "floor": ("tl.floor({0})",),
    "gelu": ("0.5 * {0} * (1 + tl.erf({0} * 0.7071067811865476))",),
    "hardsigmoid": ("tl.where({0} <= -3, 0.0, tl.where({0} >= 3, 1.0, ({0} + 3) / 6))",),
    "hardswish": ("{0} * tl.where({0} <= -3, 0.0, tl.where({0} >= 3, 1.0, ({0} + 3) / 6))",),
    "hardtanh": ("smaller(larger({0}, {1}), {2})", -1, 1),
    "leaky_relu": ("tl.where({0} > 0, {0}, {0} * {1})", 0.01),
    "log": ("tl.log({0})",),
    "log1p": ("log1p({0})",),
    "log2": ("tl.log2({0})",),
    "maximum": ("larger({0}, {1})",),
    "minimum": ("smaller({0}, {1})",),
    "mish": ("{0} * tanh(log1p(tl.exp({0})))",),
    "mul": ("{0} * {1}",),
    "neg": ("{0} * -1",),
    "reciprocal": ("1 / {0}",),
    "relu": ("tl.where({0} < 0, 0.0, {0})",),
    "relu6": ("tl.where({0} < 0, 0.0, tl.where({0} > 6, 6.0, {0}))",),
    "rsqrt": ("1 / root({0})",),
    "rsub": ("{1} - {0}",),
    "sigmoid": ("sigmoid({0})",),
    "silu": ("{0} * sigmoid({0})",),
    "sin": ("tl.sin({0})",),
    "softplus": ("tl.where({0} * {1} > {2}, {0}, log1p(tl.exp({0} * {1})) / {1})", 1, 20),
    "sqrt": ("root({0})",),
    "square": ("{0} * {0}",),
    "sub": ("{0} - {1}",),
    "tanh": ("tanh({0})",),
    "_prelu_kernel": ("tl.where({0} > 0, {0}, {0} * {1})",),
}
_COMPARISONS = {"eq": "==", "ge": ">=", "gt": ">", "le": "<=", "lt": "<", "ne": "!="}
_LOGIC = {"and": "{0} & {1}", "not": "~{0}", "or": "{0} | {1}", "xor": "{0} ^ {1}"}
_POWERS = {
    -2: "1 / ({0} * {0})",
    -1: "1 / {0}",
    -0.5: "1 / root({0})",
    0.5: "root({0})",
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    4: "{0} * {0} * {0} * {0}",
}
_TANH_GELU = "{0} * sigmoid(1.5957691216057308 * ({0} + 0.044715 * {0} * {0} * {0}))"


class Formula(NamedTuple):
    """`text` reads `operands`, each converted to the type beside it."""

    text: str
    operands: tuple[tuple[AnfNode | float, torch.dtype], ...]


def formula(node: CNode) -> Formula | None:
    """How a kernel computes one element of `node`; None if it cannot."""
    op, args = node.callee, node.args
    if not isinstance(op, Pointwise | Cast | Expand) or not is_storable(node):
        return None
    if not all(is_storable(arg) or isinstance(arg, ValueNode) for arg in args):
        return None
    dtype = node.tensor.dtype
    if dtype not in (*FLOATS, torch.bool):
        return None
    if not isinstance(op, Pointwise):
        return Formula("{0}", ((args[0], dtype),))
    given: list[AnfNode | float | None] = []
    for arg in args:
        value = arg.value if isinstance(arg, ValueNode) else arg
        if not isinstance(value, AnfNode | int | float | None):
            return None
        given.append(value)
    options = {key: value for key, value in op.options if value is not None}
    if options.get("approximate") == "none":
        del options["approximate"]
    text, types = None, [dtype] * len(given)
    if dtype == torch.bool:
        if op.fn in _COMPARISONS and (compared := _promoted(given)) in FLOATS:
            # Unlike arithmetic, a comparison rounds its scalar to the type of its tensor.
            given = [_rounded(each, compared) for each in given]
            text, types = f"{{0}} {_COMPARISONS[op.fn]} {{1}}", [compared] * 2
        elif op.fn.startswith(("logical_", "bitwise_")):
            text = _LOGIC[op.fn.partition("_")[2]]
    elif op.fn == "where":
        text, types[0] = "tl.where({0}, {1}, {2})", torch.bool
    elif op.fn == "masked_fill":
        text, types[1] = "tl.where({1}, {2}, {0})", torch.bool
    elif op.fn == "pow" and isinstance(given[1], int | float):
        text = _POWERS.get(given[1])
    elif op.fn == "gelu" and options == {"approximate": "tanh"}:
        text, options = _TANH_GELU, {}
    elif op.fn in ("add", "sub") and isinstance(alpha := options.pop("alpha", None), int | float):
        text, given, types = _ARITHMETIC[op.fn][0] + " * {2}", [*given, alpha], [dtype] * 3
    elif op.fn in _ARITHMETIC:
        text, *defaults = _ARITHMETIC[op.fn]
        count = next(i for i in range(5) if f"{{{i}}}" not in text)
        if len(given) > count:
            return None
        given += [None] * (count - len(given))
        for index, default in enumerate(defaults, count - len(defaults)):
            given[index] = default if given[index] is None else given[index]
        types = [dtype] * count
    known = [each for each in given if each is not None]
    if text is None or options or len(known) < len(given):
        return None
    return Formula(text, tuple(zip(known, types, strict=True)))


def is_storable(node: AnfNode) -> bool:
    """Whether a kernel can read or write the value: a tensor of a fixed shape that is not empty."""
    tensor = node.abstract
    return isinstance(tensor, AbstractTensor) and tensor.numel > 0 and tensor.dtype in _STORED


def _promoted(operands: list[AnfNode | float | None]) -> torch.dtype:
    first, second = (
        torch.empty([1] * min(each.tensor.rank, 1), dtype=each.tensor.dtype, device="cpu")
        if isinstance(each, AnfNode)
        else each
        for each in operands
    )
    return torch.result_type(first, second)  # type: ignore[arg-type]


def _rounded(operand: AnfNode | float | None, dtype: torch.dtype) -> AnfNode | float | None:
    if not isinstance(operand, int | float):
        return operand
    return torch.tensor(float(operand), dtype=torch.float64, device="cpu").to(dtype).item()
