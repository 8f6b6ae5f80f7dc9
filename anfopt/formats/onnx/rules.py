"""Rules that turn an ONNX operator into primitives of exactly its meaning, or decline."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs
import torch

from ... import ops
from ...ir import (
    AbstractTensor,
    AnfNode,
    Parameter,
    ShapeError,
    ValueNode,
    Weight,
    as_tensor,
    weight_of,
)
from ...ops import OnnxOp, Pointwise
from ...ops.portable import portable_operators
from .inference import Dims
from .values import FLOATS, items_of


@attrs.frozen
class Call:
    """A node to recognize. Asking for what is not known raises ShapeError, which declines."""

    op: OnnxOp
    args: list[AnfNode]
    known: list[Dims | None]
    emit: Callable[..., AnfNode]

    @property
    def x(self) -> AnfNode:
        return self.args[0]

    @property
    def result(self) -> AbstractTensor:
        return as_tensor(items_of(self.op.result)[0])

    @property
    def given(self) -> list[AnfNode]:
        """The operands that are not left out."""
        return [arg for arg in self.args if not isinstance(arg, ValueNode)]

    def get(self, name: str, default: Any = None) -> Any:
        return self.op.get(name, default)

    def has(self, index: int) -> bool:
        return index < len(self.args) and not isinstance(self.args[index], ValueNode)

    def numbers(self, index: int, default: Any = None) -> Any:
        """The elements of a constant operand, as a list."""
        if not self.has(index):
            return default
        weight = weight_of(self.args[index])
        if weight is None:
            raise ShapeError("an operand is not constant")
        return weight.load().reshape(-1).tolist()

    def axis(self, axis: int) -> int:
        return range(self.x.tensor.rank)[axis]

    def pointwise(self, fn: str, *operands: Any, **options: Any) -> AnfNode:
        nodes = (x if isinstance(x, AnfNode) else ValueNode(x) for x in operands)
        return self.emit(Pointwise(fn, tuple(options.items())), *nodes)

    def reshaped(self, x: AnfNode, shape: Sequence[int]) -> AnfNode:
        same = x.tensor.shape == tuple(shape)
        return x if same else self.emit(ops.Reshape(tuple(shape)), x)


Found: TypeAlias = AnfNode | Sequence[AnfNode] | None
Rule: TypeAlias = Callable[[Any], Found]
RULES: dict[str, Rule] = {}


def rule(names: str, table: dict[str, Rule] = RULES) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        table.update(dict.fromkeys(names.split(), function))
        return function

    return register


for _kind in portable_operators():
    _reader: Callable[[Call], Found] = _kind.from_onnx
    rule(" ".join(_kind.onnx_names))(_reader)


def filled(name: str, shape: Sequence[int], value: float, dtype: torch.dtype) -> Parameter:
    return Parameter.weight(name, torch.full(tuple(shape), value, dtype=dtype))


SAME_NAME = """
    Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Mish Mul Neg Reciprocal
    Relu Round Sigmoid Sin Sinh Softplus Sqrt Sub Tan Tanh Where
""".split()  # noqa: SIM905
FUNCTIONS = {name: name.lower() for name in SAME_NAME} | {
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


def _is_float(call: Call) -> bool:
    return call.x.tensor.dtype in FLOATS


@rule(" ".join(FUNCTIONS))
def _function(call: Call) -> Found:
    name = call.op.op_type
    if name == "Where" and (test := weight_of(call.x)) and test.load().unique().numel() == 1:
        chosen = call.args[1 if test.load().all() else 2]
        if chosen.abstract == call.result:
            return chosen
    return call.pointwise(FUNCTIONS[name], *call.args)


@rule("Max Min Sum")
def _variadic(call: Call) -> Found:
    fn = {"Max": "maximum", "Min": "minimum", "Sum": "add"}[call.op.op_type]
    if len(call.args) == 1:
        return call.x
    return call.pointwise(fn, *call.args) if len(call.args) == 2 else None


@rule("Div")
def _div(call: Call) -> Found:
    return call.pointwise(
        "div", *call.args, **{} if _is_float(call) else {"rounding_mode": "trunc"}
    )


@rule("Mod")
def _mod(call: Call) -> Found:
    if call.get("fmod"):
        return call.pointwise("fmod", *call.args)
    return None if _is_float(call) else call.pointwise("remainder", *call.args)


@rule("Pow")
def _pow(call: Call) -> Found:
    if not _is_float(call) or call.args[1].tensor.dtype != call.x.tensor.dtype:
        return None
    if weight_of(call.args[1]) and call.args[1].tensor.shape == ():
        return call.pointwise("pow", call.x, *call.numbers(1))
    return call.pointwise("pow", *call.args)


@rule("Clip")
def _clip(call: Call) -> Found:
    bounds = [call.args[i] if call.has(i) else None for i in (1, 2)]
    if bounds == [None, None]:
        return call.x
    if all(bound is None or weight_of(bound) for bound in bounds):
        (low,), (high,) = (call.numbers(i, [None]) for i in (1, 2))
        both = _is_float(call) and None not in (low, high) and low <= high
        return call.pointwise("hardtanh" if both else "clamp", call.x, low, high)
    return call.pointwise("clamp", call.x, *bounds)


@rule("LeakyRelu")
def _leaky_relu(call: Call) -> Found:
    return call.pointwise("leaky_relu", call.x, call.get("alpha", 0.01))


@rule("Elu Celu")
def _elu(call: Call) -> Found:
    return call.pointwise(call.op.op_type.lower(), call.x, call.get("alpha", 1.0))


@rule("Selu")
def _selu(call: Call) -> Found:
    alpha, gamma = call.get("alpha", 1.6732631921768188), call.get("gamma", 1.0507010221481323)
    return call.pointwise("elu", call.x, alpha, gamma)


@rule("HardSigmoid")
def _hard_sigmoid(call: Call) -> Found:
    sixth = math.isclose(call.get("alpha", 0.2), 1 / 6, rel_tol=1e-7)
    return call.pointwise("hardsigmoid", call.x) if sixth and call.get("beta", 0.5) == 0.5 else None


@rule("ThresholdedRelu")
def _thresholded_relu(call: Call) -> Found:
    return call.pointwise("threshold", call.x, call.get("alpha", 1.0), 0.0)


@rule("Gelu")
def _gelu(call: Call) -> Found:
    tanh = call.get("approximate") == "tanh"
    return call.pointwise("gelu", call.x, **{"approximate": "tanh"} if tanh else {})


@rule("Swish")
def _swish(call: Call) -> Found:
    return call.pointwise("silu", call.x) if call.get("alpha", 1.0) == 1 else None


@rule("Cast CastLike")
def _cast(call: Call) -> Found:
    dtype = call.result.dtype
    return call.x if dtype == call.x.tensor.dtype else call.emit(ops.Cast(dtype), call.x)


@rule("Dropout")
def _dropout(call: Call) -> Found:
    return None if any(call.numbers(2, ())) else call.x


@rule("BatchNormalization")
def _batch_norm(call: Call) -> Found:
    x, weight, bias, mean, variance = call.args
    one_type = len({arg.tensor.dtype for arg in call.args}) == 1
    if call.get("training_mode") or len(items_of(call.op.result)) > 1 or not one_type:
        return None
    return call.emit(ops.BatchNorm(call.get("epsilon", 1e-5)), x, mean, variance, weight, bias)


@rule("InstanceNormalization GroupNormalization")
def _group_norm(call: Call) -> Found:
    groups = call.get("num_groups") or call.args[1].tensor.sizes[0]
    return call.emit(ops.GroupNorm(groups, call.get("epsilon", 1e-5)), *call.args)


@rule("LayerNormalization")
def _layer_norm(call: Call) -> Found:
    x, weight, *bias = call.given
    bias = bias or [filled("zeros", weight.tensor.sizes, 0, x.tensor.dtype)]
    count = x.tensor.rank - call.axis(call.get("axis", -1))
    return call.emit(ops.LayerNorm(count, call.get("epsilon", 1e-5)), x, weight, *bias)


@rule("Softmax LogSoftmax")
def _softmax(call: Call) -> Found:
    old = call.op.version < 13  # then it spanned all axes from `axis` on
    axis = call.axis(call.get("axis", 1 if old else -1))
    if old and any(n != 1 for n in call.x.tensor.dims[axis + 1 :]):
        return None
    return call.emit(ops.Softmax(axis, call.op.op_type == "LogSoftmax"), call.x)


def _dropped(call: Call, reduced: AnfNode) -> AnfNode:
    return reduced if call.get("keepdims", 1) else call.reshaped(reduced, call.result.sizes)


def reduced_axes(call: Call) -> tuple[int, ...]:
    axes = call.get("axes") or call.numbers(1)
    if not axes and not call.get("noop_with_empty_axes"):
        axes = range(2 * call.op.op_type.startswith("Global"), call.x.tensor.rank)
    return tuple(sorted(map(call.axis, axes or ())))


@rule("ReduceMean ReduceSum ReduceMax ReduceMin GlobalAveragePool GlobalMaxPool")
def _reduce(call: Call) -> Found:
    name, axes = call.op.op_type, reduced_axes(call)
    kind = {"GlobalAveragePool": "mean", "GlobalMaxPool": "max"}.get(name, name[6:].lower())
    if 0 in call.x.tensor.dims:
        return None
    return _dropped(call, call.emit(ops.Reduce(axes, kind), call.x)) if axes else call.x


@rule("ArgMax ArgMin")
def _arg_reduce(call: Call) -> Found:
    op = ops.ArgReduce(call.axis(call.get("axis", 0)), call.op.op_type[3:].lower())
    return None if call.get("select_last_index") else _dropped(call, call.emit(op, call.x))


@rule("MatMul")
def _matmul(call: Call) -> Found:
    return call.emit(ops.MatMul(), *call.args)


@rule("Gemm")
def _gemm(call: Call) -> Found:
    x, matrix, *bias = call.given
    if call.get("transA") or call.get("alpha", 1) != 1 or (bias and call.get("beta", 1) != 1):
        return None
    if call.get("transB"):
        return call.emit(ops.Linear(), x, matrix, *bias)
    if not bias:
        return call.emit(ops.MatMul(), x, matrix)
    if (stored := weight_of(matrix)) is None:
        return call.emit(ops.Linear(), x, call.emit(ops.Permute((1, 0)), matrix), *bias)
    turned = AbstractTensor(matrix.tensor.dtype, matrix.tensor.dims[::-1])
    weight = Parameter.weight(matrix.name, Weight(turned, lambda: stored.load().T))
    return call.emit(ops.Linear(), x, weight, *bias)


@rule("Attention")
def _attention(call: Call) -> Found:
    q, k, v = call.given if len(call.given) == 3 else (None,) * 3
    plain = {a.name for a in call.op.attributes if a.value} <= {"scale", "is_causal"}
    if not (
        q and k and v and plain and q.tensor.rank == 4 and q.tensor.dims[1] == k.tensor.dims[1]
    ):
        return None
    return call.emit(
        ops.Attention(call.get("scale"), 0 if call.get("is_causal") else None), q, k, v
    )
