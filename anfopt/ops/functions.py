"""The pointwise functions of torch that anfopt knows, and how ONNX says each.

A new function is one entry of `ONNX_NAMES` or `_FORMS`. The forms are those that runtimes fuse.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ..ir import AbstractTensor
from ..ir.errors import ModelError
from .writer import OnnxWriter, Value

_SAME_NAME = """
    Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Mish Mul Neg Reciprocal
    Relu Round Sigmoid Sin Sinh Softplus Sqrt Sub Tan Tanh Where
""".split()  # noqa: SIM905

ONNX_NAMES = {name: name.lower() for name in _SAME_NAME} | {
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseNot": "bitwise_not",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Equal": "eq",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "HardSwish": "hardswish",
    "IsNaN": "isnan",
    "Less": "lt",
    "LessOrEqual": "le",
    "Not": "logical_not",
    "Or": "logical_or",
    "PRelu": "_prelu_kernel",
    "Sign": "sign",
    "Xor": "logical_xor",
}
"""The operators that are one function of torch's, with the same operands."""

ONNX_ATTRIBUTES = {
    "Celu": ("celu", {"alpha": 1.0}),
    "Elu": ("elu", {"alpha": 1.0}),
    "LeakyRelu": ("leaky_relu", {"alpha": 0.01}),
    "Selu": ("elu", {"alpha": 1.6732631921768188, "gamma": 1.0507010221481323}),
}
"""Those whose attributes, here with their defaults, are the function's further operands."""

MASKS = {"where": 0, "masked_fill": 1}
"""The operand that stays boolean."""

_NAMES = {fn: name for name, fn in ONNX_NAMES.items()} | {
    "maximum": "Max",
    "minimum": "Min",
    "pow": "Pow",
}
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isfinite")
_TO_BOOL = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf")


class _Writer:
    """`o.Add(x, 1)` writes a node."""

    def __init__(self, out: OnnxWriter) -> None:
        self.out = out

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        dtype = torch.bool if op_type in _TO_BOOL else None
        return functools.partial(self.out.op, op_type, dtype=dtype)


def _scaled(o: _Writer, x: Any, factor: float) -> Any:
    return x if factor == 1 else o.Mul(x, factor) if isinstance(x, Value) else x * factor


def _clamp(o: _Writer, x: Value, low: Any = None, high: Any = None) -> Value:
    scalars = all(not isinstance(b, Value) or b.tensor.shape == () for b in (low, high))
    # Before opset 12, ONNX Runtime clips neither integers nor float64.
    if scalars and (x.dtype in (torch.float32, torch.float16) or o.out.opset >= 12):
        return o.Clip(x, low, high)
    x = x if low is None else o.Where(o.Less(x, low), low, x)
    return x if high is None else o.Where(o.Greater(x, high), high, x)


def _remainder(o: _Writer, a: Any, b: Any) -> Value:
    if not (a if isinstance(a, Value) else b).dtype.is_floating_point:
        return o.Mod(a, b)
    rest = o.Mod(a, b, fmod=1)
    return o.Where(o.Less(o.Mul(o.Sign(rest), b), 0), o.Add(rest, b), rest)


def _div(o: _Writer, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    floats = (a if isinstance(a, Value) else b).dtype.is_floating_point
    if rounding_mode == "floor":
        whole = o.Div(o.Sub(a, _remainder(o, a, b)), b)
        return o.Round(whole) if floats else whole
    return _trunc(o, o.Div(a, b)) if rounding_mode and floats else o.Div(a, b)


def _trunc(o: _Writer, x: Value) -> Value:
    return o.Where(o.Less(x, 0), o.Ceil(x), o.Floor(x))


def _gelu(o: _Writer, x: Value, approximate: str = "none") -> Value:
    if o.out.has("Gelu"):
        return o.Gelu(x, approximate=approximate)
    if approximate == "tanh":
        cubic = o.Add(x, o.Mul(o.Pow(x, 3), 0.044715))
        return o.Mul(o.Mul(x, 0.5), o.Add(o.Tanh(o.Mul(cubic, math.sqrt(2 / math.pi))), 1))
    return o.Mul(o.Mul(x, o.Add(o.Erf(o.Div(x, math.sqrt(2))), 1)), 0.5)


def _elu(o: _Writer, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    if input_scale != 1:
        x = o.Where(o.Greater(x, 0), x, o.Mul(x, input_scale))
    if scale == 1:
        return o.Elu(x, alpha=float(alpha))
    return o.Selu(x, alpha=float(alpha), gamma=float(scale))


def _softplus(o: _Writer, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    scaled = _scaled(o, x, beta)
    y = _scaled(o, o.Softplus(scaled), 1 / beta)
    return y if threshold >= 20 else o.Where(o.Greater(scaled, threshold), x, y)


def _threshold(o: _Writer, x: Value, threshold: float, value: float) -> Value:
    if value == 0 and x.dtype == torch.float32:
        return o.ThresholdedRelu(x, alpha=float(threshold))
    return o.Where(_ordered(o, "Less", x, threshold), value, x)


def _ordered(o: _Writer, name: str, a: Any, b: Any) -> Value:
    if o.out.has(f"{name}OrEqual"):
        return getattr(o, f"{name}OrEqual")(a, b)  # type: ignore[no-any-return]
    return o.Or(getattr(o, name)(a, b), o.Equal(a, b))


def _log1p(o: _Writer, x: Value) -> Value:
    """Corrected for the rounding of 1 + x."""
    total = o.Add(x, 1)
    kept = o.Sub(total, 1)
    y = o.Where(o.Equal(kept, x), o.Log(total), o.Mul(o.Log(total), o.Div(x, kept)))
    return o.Where(o.Equal(kept, 0), x, y)


def _expm1(o: _Writer, x: Value) -> Value:
    series = o.Mul(x, o.Add(o.Mul(x, o.Add(o.Mul(x, o.Add(o.Div(x, 24), 1 / 6)), 0.5)), 1))
    small = 1e-3 if x.dtype == torch.float64 else 0.1
    return o.Where(o.Less(o.Abs(x), small), series, o.Sub(o.Exp(x), 1))


def _atan2(o: _Writer, y: Value, x: Value) -> Value:
    turn = o.Where(o.Less(y, 0), o.out.constant(-math.pi, y.dtype), math.pi)
    angle = o.Where(o.And(o.Equal(x, 0), o.Equal(y, 0)), 0, o.Atan(o.Div(y, x)))
    return o.Where(o.Less(x, 0), o.Add(angle, turn), angle)


def _logit(o: _Writer, x: Value, eps: float | None = None) -> Value:
    x = x if eps is None else o.Clip(x, eps, 1 - eps)
    return o.Log(o.Div(x, o.Sub(1, x)))


def _nan_to_num(o: _Writer, x: Value, nan: Any = None, high: Any = None, low: Any = None) -> Value:
    most = torch.finfo(x.dtype).max
    y = o.Where(o.Greater(x, most), most if high is None else high, x)
    y = o.Where(o.Less(x, -most), -most if low is None else low, y)
    return o.Where(o.IsNaN(x), nan or 0, y)


def _hardsigmoid(o: _Writer, x: Value) -> Value:
    return o.HardSigmoid(x, alpha=1 / 6, beta=0.5)


def _isinf(o: _Writer, x: Value) -> Value:
    return o.IsInf(x if x.dtype == torch.float64 else o.out.cast(x, torch.float32))


def _ignoring_nan(o: _Writer, a: Value, b: Value, both: Value) -> Value:
    return o.Where(o.IsNaN(a), b, o.Where(o.IsNaN(b), a, both))


_FORMS: dict[str, Callable[..., Value]] = {
    "add": lambda o, a, b, alpha=1: o.Add(a, _scaled(o, b, alpha)),
    "addcdiv": lambda o, x, a, b, value=1: o.Add(x, _scaled(o, o.Div(a, b), value)),
    "addcmul": lambda o, x, a, b, value=1: o.Add(x, _scaled(o, o.Mul(a, b), value)),
    "atan2": _atan2,
    "celu": lambda o, x, alpha=1: (
        _elu(o, x, alpha, 1, 1 / alpha) if not o.out.has("Celu") else o.Celu(x, alpha=float(alpha))
    ),
    "clamp": _clamp,
    "clamp_max": lambda o, x, high: _clamp(o, x, None, high),
    "clamp_min": _clamp,
    "div": _div,
    "elu": _elu,
    "erfc": lambda o, x: o.Sub(1, o.Erf(x)),
    "exp2": lambda o, x: o.Pow(2, x),
    "expm1": _expm1,
    "floor_divide": lambda o, a, b: _div(o, a, b, "floor"),
    "fmax": lambda o, a, b: _ignoring_nan(o, a, b, o.Max(a, b)),
    "fmin": lambda o, a, b: _ignoring_nan(o, a, b, o.Min(a, b)),
    "fmod": lambda o, a, b: o.Mod(a, b, fmod=1),
    "frac": lambda o, x: o.Sub(x, _trunc(o, x)),
    "ge": lambda o, a, b: _ordered(o, "Greater", a, b),
    "gelu": _gelu,
    "hardshrink": lambda o, x, limit=0.5: o.Shrink(x, lambd=float(limit)),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda o, x: (
        o.HardSwish(x) if o.out.has("HardSwish") else o.Mul(x, _hardsigmoid(o, x))
    ),
    "hardtanh": lambda o, x, low=-1, high=1: _clamp(o, x, low, high),
    "hypot": lambda o, a, b: o.Sqrt(o.Add(o.Mul(a, a), o.Mul(b, b))),
    "isfinite": lambda o, x: o.Not(o.Or(_isinf(o, x), o.IsNaN(x))),
    "isinf": _isinf,
    "le": lambda o, a, b: _ordered(o, "Less", a, b),
    "leaky_relu": lambda o, x, slope=0.01: o.LeakyRelu(x, alpha=float(slope)),
    "lerp": lambda o, a, b, share: o.Add(a, o.Mul(o.Sub(b, a), share)),
    "log10": lambda o, x: o.Div(o.Log(x), math.log(10)),
    "log1p": _log1p,
    "log2": lambda o, x: o.Div(o.Log(x), math.log(2)),
    "log_sigmoid": lambda o, x: o.Neg(o.Softplus(o.Neg(x))),
    "logaddexp": lambda o, a, b: o.Add(o.Max(a, b), o.Softplus(o.Neg(o.Abs(o.Sub(a, b))))),
    "logit": _logit,
    "masked_fill": lambda o, x, mask, value: o.Where(mask, value, x),
    "mish": lambda o, x: o.Mish(x) if o.out.has("Mish") else o.Mul(x, o.Tanh(o.Softplus(x))),
    "nan_to_num": _nan_to_num,
    "ne": lambda o, a, b: o.Not(o.Equal(a, b)),
    "relu6": lambda o, x: _clamp(o, x, 0, 6),
    "remainder": _remainder,
    "round": lambda o, x, decimals=0: _scaled(
        o, o.Round(_scaled(o, x, 10**decimals)), 10**-decimals
    ),
    "rsqrt": lambda o, x: o.Reciprocal(o.Sqrt(x)),
    "rsub": lambda o, a, b, alpha=1: o.Sub(b, _scaled(o, a, alpha)),
    "selu": lambda o, x: o.Selu(x),
    "silu": lambda o, x: o.Swish(x) if o.out.used("Swish") else o.Mul(x, o.Sigmoid(x)),
    "sinc": lambda o, x: o.Where(o.Equal(x, 0), 1, o.Div(o.Sin(y := o.Mul(x, math.pi)), y)),
    "softplus": _softplus,
    "softshrink": lambda o, x, limit=0.5: o.Shrink(x, lambd=float(limit), bias=float(limit)),
    "square": lambda o, x: o.Mul(x, x),
    "sub": lambda o, a, b, alpha=1: o.Sub(a, _scaled(o, b, alpha)),
    "threshold": _threshold,
    "trunc": _trunc,
}
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and", "ne": "xor"}
_ON_BOOLS |= {f"bitwise_{name}": name for name in ("and", "or", "xor", "not")}
_NOTHING_ON_INTEGERS = ("ceil", "floor", "round", "trunc", "nan_to_num")


POINTWISE_FUNCTIONS = frozenset({*_NAMES, *_FORMS})


def written(
    out: OnnxWriter, fn: str, options: dict[str, Any], result: AbstractTensor, *operands: Any
) -> Value:
    """The function in ONNX, whose operators promote no types."""
    dtype = result.dtype
    if fn in _TESTS:
        samples = [
            torch.ones([1] * min(x.tensor.rank, 1), dtype=x.dtype) if isinstance(x, Value) else x
            for x in operands
        ]
        dtype = torch.result_type(samples[0], samples[-1])
        if (dtype == torch.bool and fn not in ("eq", "ne")) or fn.startswith("is"):
            dtype = dtype if dtype.is_floating_point else torch.float32
    if dtype == torch.bool and fn in _ON_BOOLS:
        fn = f"logical_{_ON_BOOLS[fn]}"
    args = [
        out.cast(x, torch.bool if i == MASKS.get(fn) else dtype) if isinstance(x, Value) else x
        for i, x in enumerate(operands)
    ]
    if fn in _NOTHING_ON_INTEGERS and not dtype.is_floating_point:
        return args[0]
    if fn == "where" and not isinstance(args[1], Value):
        args[1] = out.constant(args[1], dtype)
    writer = _Writer(out)
    if fn == "_prelu_kernel" and not _spans(args[0], result):
        return writer.Where(writer.Greater(args[0], 0), args[0], writer.Mul(*args))
    if fn in _FORMS:
        return _FORMS[fn](writer, *args, **options)
    if fn not in _NAMES or options:
        raise ModelError(f"ONNX has no operator for {fn}")
    return getattr(writer, _NAMES[fn])(*args)  # type: ignore[no-any-return]


def _spans(x: Value, result: AbstractTensor) -> bool:
    """Whether no other operand adds to the shape of `x`."""
    pairs = zip(x.tensor.dims, result.dims, strict=False)
    return x.tensor.rank == result.rank and all(m != 1 or n == 1 for m, n in pairs)
