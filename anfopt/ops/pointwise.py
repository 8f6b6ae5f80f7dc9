"""Operators that compute each element from the same element of each broadcast operand."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from ..ir import (
    Abstract,
    AbstractScalar,
    AbstractTensor,
    AnfNode,
    Dim,
    ShapeError,
    ValueNode,
    as_tensor,
    weight_of,
)
from ..ir.size import dims_equal
from .base import Inputs, Layout, Need, Piece, extent, fixed, operands_of, require
from .functions import MASKS, ONNX_ATTRIBUTES, ONNX_NAMES, POINTWISE_FUNCTIONS, written
from .layout import Slice
from .portable import ATEN, ONNX, ONNX_AS_ATEN, Found, Portable, rule
from .reshape import reshaped
from .source import AtenCall, OnnxCall, SourceCall
from .tracers import unwatched
from .writer import OnnxWriter, Value

_ALIASES = {
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "__xor__": "bitwise_xor",
    "absolute": "abs",
    "clip": "clamp",
    "divide": "div",
    "multiply": "mul",
    "negative": "neg",
    "special_erf": "erf",
    "special_expit": "sigmoid",
    "subtract": "sub",
    "true_divide": "div",
}
_TEMPORARIES = {"isfinite": 2, "isinf": 1, "log_sigmoid": 2}
"""How many tensors of its operand's size a function makes on the way."""


def broadcast(shapes: Sequence[tuple[Dim, ...]]) -> tuple[Dim, ...]:
    result: list[Dim] = []
    for back in range(max(map(len, shapes), default=0), 0, -1):
        dims = list(dict.fromkeys(s[-back] for s in shapes if len(s) >= back and s[-back] != 1))
        known = [n for n in dims if isinstance(n, int)]
        require(len(known) <= 1, f"shapes {', '.join(map(str, shapes))} do not broadcast")
        # Of two sizes that may differ, either could be 1.
        agree = all(dims_equal(dims[0], other) for other in dims[1:])
        result.append(known[0] if known else (*dims, 1)[0] if agree else None)
    return tuple(result)


def broadcast_needs(
    axis: int, lo: int, hi: int, inputs: Inputs, rank: int
) -> tuple[Need | None, ...]:
    """The same rows of each operand that spans `axis` of a result of this rank."""
    needs: list[Need | None] = []
    for operand in inputs:
        own = axis - rank + operand.rank if isinstance(operand, AbstractTensor) else -1
        needs.append(Need(own, lo, hi) if own >= 0 and extent(operand, own) != 1 else None)
    return tuple(needs)


@attrs.frozen
class Pointwise(Portable):
    """The ATen function `fn`, with torch's broadcasting and type promotion.

    Operands are its positional arguments, scalars and None included: `hardtanh(x, 0.0, 6.0)`.
    `options` are its keyword-only arguments: `(("alpha", 2),)`.
    """

    fn: str
    options: tuple[tuple[str, bool | int | float | str | None], ...] = ()

    result_layout = Layout.KEPT
    is_elementwise = True
    aten_names = (*POINTWISE_FUNCTIONS, *_ALIASES)
    onnx_names = (*ONNX_NAMES, *ONNX_ATTRIBUTES)

    @property
    def type_name(self) -> str:
        return "PReLU" if self.fn == "_prelu_kernel" else self.fn.title().replace("_", "")

    @property
    def function(self) -> Callable[..., torch.Tensor]:
        return functools.partial(getattr(torch.ops.aten, self.fn), **dict(self.options))

    def infer(self, inputs: Inputs) -> Abstract:
        require(self.fn in POINTWISE_FUNCTIONS, f"{self.fn!r} is not a pointwise function")
        shapes = [t.dims for t in inputs if isinstance(t, AbstractTensor)]
        require(shapes, "needs a tensor operand")
        return AbstractTensor(_result_dtype(self, _kinds(inputs)), broadcast(shapes))

    def lower(self, *args: Any) -> Any:
        return self.function(*args)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        return Piece(self, broadcast_needs(axis, lo, hi, inputs, output.rank), lo, hi)

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        return as_tensor(output).numel

    def scratch_bytes(self, inputs: Inputs, output: Abstract) -> int:
        """The CPU's kernels first convert each operand to the type that they compute in."""
        operands = [t for i, t in enumerate(inputs) if i != MASKS.get(self.fn)]
        given = [t for t in operands if isinstance(t, AbstractTensor)]
        dtype = as_tensor(output).dtype
        if dtype == torch.bool and len(operands) == 2:  # it compares in the type of a product
            dtype = _result_dtype(Pointwise("mul"), _kinds(operands))
        elif dtype == torch.bool and given:
            dtype = given[0].dtype
        converted = sum(t.numel for t in given if t.dtype != dtype) * dtype.itemsize
        tests_numbers = self.fn.startswith("logical") and dtype != torch.bool
        temporaries = _TEMPORARIES.get(self.fn, int(tests_numbers))
        return converted + temporaries * as_tensor(output).numel * dtype.itemsize

    def can_overwrite(self, index: int) -> bool:
        """Whether torch has a form of the function that puts the result in this operand."""
        commutes = self.fn in ("add", "mul") and not self.options
        return hasattr(torch.ops.aten, f"{self.fn}_") and (not index or commutes)

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        name = _ALIASES.get(call.name, call.name)
        operands: list[AnfNode] = []
        options = []
        for formal in call.op.schema.arguments:
            value = call[formal.name]
            is_option = formal.kwarg_only or (
                formal.name == "alpha" and name in ("add", "sub", "rsub")
            )
            if isinstance(value, AnfNode) and isinstance(value.abstract, AbstractTensor):
                operands.append(value)
            elif not isinstance(value, int | float | str | None):
                return None
            elif not is_option:
                operands.append(ValueNode(value))
            elif value != formal.default_value:
                options.append((formal.name, value))
        fused = _recomposed(name, operands) or (cls(name, tuple(options)), *operands)
        return call.emit(*fused)

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        if call.name in ONNX_ATTRIBUTES:
            fn, defaults = ONNX_ATTRIBUTES[call.name]
            return pointwise(call, fn, call.x, *itertools.starmap(call.get, defaults.items()))
        if (
            call.name == "Where"
            and (test := weight_of(call.x))
            and test.load().unique().numel() == 1
        ):
            chosen = call.args[1 if test.load().all() else 2]
            if chosen.abstract == call.result:
                return chosen
        return pointwise(call, ONNX_NAMES[call.name], *call.args)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, *operands: Any) -> Value:
        return written(out, self.fn, dict(self.options), result, *operands)


def _kinds(inputs: Inputs) -> tuple[tuple[torch.dtype, int] | Abstract, ...]:
    """All that type promotion looks at."""
    return tuple((t.dtype, min(t.rank, 1)) if isinstance(t, AbstractTensor) else t for t in inputs)


@functools.lru_cache(maxsize=4096)
def _result_dtype(
    op: Pointwise, kinds: tuple[tuple[torch.dtype, int] | Abstract, ...]
) -> torch.dtype:
    """Ask torch, on operands of one element."""
    ones = {"bool": True, "int": 1, "float": 1.0}
    with unwatched():
        operands = [
            torch.ones([1] * kind[1], dtype=kind[0], device="cpu")
            if isinstance(kind, tuple)
            else ones.get(kind.kind if isinstance(kind, AbstractScalar) else "")
            for kind in kinds
        ]
        try:
            return op.function(*operands).dtype
        except (RuntimeError, TypeError) as error:
            raise ShapeError(str(error).splitlines()[0]) from error


def pointwise(call: SourceCall[Any], fn: str, *operands: Any, **options: Any) -> AnfNode:
    """Emit a function of nodes and plain values."""
    nodes = (x if isinstance(x, AnfNode) else ValueNode(x) for x in operands)
    return call.emit(Pointwise(fn, tuple(options.items())), *nodes)


def _recomposed(name: str, operands: list[AnfNode]) -> tuple[Any, ...] | None:
    """SiLU and PReLU, from the operators that torch decomposes them into."""
    if name == "mul":
        for x, other in (operands, operands[::-1]):
            if operands_of(other, Pointwise("sigmoid")) == (x,):
                return Pointwise("silu"), x
    if name == "where" and len(operands) == 3:
        test, x, scaled = operands
        match operands_of(test, Pointwise("gt")), operands_of(scaled, Pointwise("mul")):
            case (tested, ValueNode(value=0)), (slope, factor) if tested is x is factor:
                if weight_of(slope) and slope.tensor.dtype == x.tensor.dtype:
                    return Pointwise("_prelu_kernel"), x, slope
    return None


@rule(ATEN, "prelu")
def _prelu(call: AtenCall) -> Found:
    weight, rank = call["weight"], call.x.tensor.rank
    sizes = (1, weight.tensor.numel, *[1] * (rank - 2)) if rank > 1 else (1,) * rank
    return call.emit(Pointwise("_prelu_kernel"), call.x, reshaped(call, weight, sizes))


@rule(ATEN, "glu")
def _glu(call: AtenCall) -> Found:
    axis = call.axis("dim")
    half = fixed(call.result.dims[axis])
    value, gate = (call.emit(Slice(axis, start, start + half), call.x) for start in (0, half))
    return call.emit(Pointwise("mul"), value, call.emit(Pointwise("sigmoid"), gate))


@rule(ONNX, "Max Min Sum")
@rule(ONNX_AS_ATEN, "Mean")
def _variadic(call: OnnxCall) -> Found:
    if len(call.args) > 2 and not call.for_torch:
        return None
    fn = {"Max": "maximum", "Min": "minimum"}.get(call.name, "add")
    y = functools.reduce(functools.partial(pointwise, call, fn), call.args)
    return pointwise(call, "div", y, len(call.args)) if call.name == "Mean" else y


@rule(ONNX, "Div Mod Pow")
def _arithmetic(call: OnnxCall) -> Found:
    (a, b), floats = call.args, call.x.tensor.dtype.is_floating_point
    match call.name:
        case "Div":
            return pointwise(call, "div", a, b, **{} if floats else {"rounding_mode": "trunc"})
        case "Mod" if call["fmod"] or not floats:
            return pointwise(call, "fmod" if call["fmod"] else "remainder", a, b)
        case "Pow" if floats and weight_of(b) and b.tensor.shape == ():
            return pointwise(call, "pow", a, call.numbers(1)[0])
        case "Pow" if floats and (a.tensor.dtype == b.tensor.dtype or call.for_torch):
            return pointwise(call, "pow", a, b)
    return None


@rule(ONNX, "Clip")
def _clip(call: OnnxCall) -> Found:
    bounds = [call.args[i] if call.has(i) else None for i in (1, 2)]
    if bounds == [None, None]:
        return call.x
    if all(bound is None or weight_of(bound) for bound in bounds):
        (low,), (high,) = (call.numbers(i, [None]) for i in (1, 2))
        both = call.x.tensor.dtype.is_floating_point and None not in (low, high) and low <= high
        return pointwise(call, "hardtanh" if both else "clamp", call.x, low, high)
    return pointwise(call, "clamp", call.x, *bounds)


@rule(ONNX, "Gelu HardSigmoid Swish ThresholdedRelu")
@rule(ONNX_AS_ATEN, "IsInf Shrink Softsign")
def _with_attributes(call: OnnxCall) -> Found:
    """The operators whose attributes decide which functions they are."""
    x, f = call.x, functools.partial(pointwise, call)
    match call.name:
        case "Gelu":
            return (
                f("gelu", x, approximate="tanh") if call["approximate"] == "tanh" else f("gelu", x)
            )
        case "HardSigmoid":
            alpha, beta = call.get("alpha", 0.2), call.get("beta", 0.5)
            if math.isclose(alpha, 1 / 6, rel_tol=1e-7) and beta == 0.5:
                return f("hardsigmoid", x)
            if call.for_torch:
                return f("hardtanh", f("add", f("mul", x, alpha), beta), 0.0, 1.0)
        case "IsInf" if call.get("detect_negative", 1) and call.get("detect_positive", 1):
            return f("isinf", x)
        case "Shrink" if call.get("bias", 0) in (0, limit := call.get("lambd", 0.5)):
            return f("softshrink" if call.get("bias", 0) == limit else "hardshrink", x, limit)
        case "Softsign":
            return f("div", x, f("add", f("abs", x), 1))
        case "Swish" if call.get("alpha", 1.0) == 1:
            return f("silu", x)
        case "ThresholdedRelu":
            return f("threshold", x, call.get("alpha", 1.0), 0.0)
    return None
