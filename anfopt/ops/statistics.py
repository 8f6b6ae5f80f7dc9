"""Reductions that a region can gather strip by strip."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractScalar, AbstractTensor, AbstractTuple, AnfNode, CNode, as_tensor
from ..ir.errors import ModelError
from ..ir.size import may_be_zero, product
from .base import Inputs, Op, Piece, Refusal, part_of, passed_through, require, tensors
from .cast import cast
from .foreign import Foreign
from .layout import Slice
from .measures import aten_size
from .pointwise import Pointwise, pointwise
from .portable import ATEN, ATEN_AS_ONNX, ONNX, ONNX_AS_ATEN, Found, Portable, rule
from .reshape import reshaped
from .source import AtenCall, OnnxCall, SourceCall
from .writer import AtenWriter, OnnxWriter, Value

_ATEN_NAMES = {
    "ReduceMean": "mean.dim",
    "ReduceSum": "sum.dim_IntList",
    "ReduceMax": "amax.default",
    "ReduceMin": "amin.default",
}
_FEWEST_POSITIONS, _POSITIONS_PER_FEATURE = 1024, 16


def is_positions(extent: int, others: Iterable[int]) -> bool:
    """Whether an axis looks like the positions of a map, beside axes of features.

    Regions stream along such an axis, so what reads it whole has to be spelt with reductions.
    The keys of an ordinary attention never look so: there are about as many queries, or more.
    """
    return extent >= max(_FEWEST_POSITIONS, _POSITIONS_PER_FEATURE * max(others, default=1))


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type that sums of `dtype` are kept in: float32 or better."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


@attrs.frozen
class Reduction(Portable):
    """Reduces `axes` of its one operand to an extent of 1."""

    axes: tuple[int, ...]

    def partial(self, x: AbstractTensor) -> tuple[Reduction, Op]:
        """The second rule: what to compute of each strip of a reduced axis of `x`, and how to
        combine those results once they are concatenated along it."""
        raise NotImplementedError

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        if axis in self.axes or axis >= as_tensor(inputs[0]).rank:
            raise Refusal(f"{self.type_name} reads the whole of axis {axis}")
        return passed_through(self, axis, lo, hi, inputs)

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        return as_tensor(inputs[0]).numel

    def _reduced(self, inputs: Inputs) -> AbstractTensor:
        (x,) = tensors(inputs, 1)
        fits = self.axes and all(0 <= axis < x.rank for axis in self.axes)
        require(fits and len(set(self.axes)) == len(self.axes), f"cannot reduce axes {self.axes}")
        return AbstractTensor(
            x.dtype, tuple(1 if axis in self.axes else n for axis, n in enumerate(x.dims))
        )


@attrs.frozen
class Reduce(Reduction):
    """The "sum", "mean", "max" or "min" over `axes`. Sums are of floats or of int64.

    A sum is divided by `divisor` and then cast to `dtype`, where those are given. In a kernel,
    `enable_atomic_add` lets its parts be added in any order.
    """

    kind: str = "sum"
    divisor: int | None = None
    dtype: torch.dtype | None = None
    enable_atomic_add: bool = False

    aten_names = ("sum", "mean", "amax", "amin")
    onnx_names = (*_ATEN_NAMES, "GlobalAveragePool", "GlobalMaxPool")

    @property
    def type_name(self) -> str:
        return f"Reduce{self.kind.title()}"

    def infer(self, inputs: Inputs) -> Abstract:
        result = self._reduced(inputs)
        require(self.kind in ("sum", "mean", "max", "min"), f"unknown kind {self.kind!r}")
        counts = self.kind == "sum" and result.dtype == torch.int64 and not self.divisor
        any_type = self.kind in ("max", "min")
        require(any_type or counts or result.dtype.is_floating_point, "needs floats")
        require(self.kind == "sum" or not (self.divisor or self.dtype), "only sums have options")
        return AbstractTensor(self.dtype or result.dtype, result.shape)

    def lower(self, x: torch.Tensor) -> Any:
        if self.kind != "sum":
            reduce: Any = {"mean": torch.mean, "max": torch.amax, "min": torch.amin}[self.kind]
            return reduce(x, self.axes, True)
        total = torch.sum(x, self.axes, True, dtype=self.dtype and accumulator(x.dtype))
        return (total / self.divisor if self.divisor else total).to(self.dtype or x.dtype)

    def partial(self, x: AbstractTensor) -> tuple[Reduction, Op]:
        if self.kind in ("max", "min"):
            return self, self
        count = math.prod(x.sizes[axis] for axis in self.axes)
        divisor = count if self.kind == "mean" else self.divisor
        return (
            Reduce(self.axes, dtype=accumulator(x.dtype)),
            Reduce(self.axes, divisor=divisor, dtype=self.dtype or x.dtype),
        )

    def expand(self, node: CNode) -> AnfNode | None:
        """A mean of a number of elements that is not fixed counts them as it adds them."""
        (x,) = node.args
        if self.kind != "mean" or all(isinstance(x.tensor.dims[a], int) for a in self.axes):
            return None
        tally = part_of(node, "tally", Tally(self.axes), x)
        return node.like(Average(node.tensor.dtype), [tally])

    def scratch_bytes(self, inputs: Inputs, output: Abstract) -> int:
        x, adds = as_tensor(inputs[0]), self.kind in ("sum", "mean")
        return widened([x, as_tensor(output)]) if adds and x.dtype.itemsize < 4 else 0

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        op = cls(reduced_axes(call), call.name.removeprefix("a"))
        return squeezed(call, call.emit(op, cast(call, call.x, call.result.dtype)))

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        kinds = {"GlobalAveragePool": "mean", "GlobalMaxPool": "max"}
        axes, kind = _onnx_axes(call), kinds.get(call.name, call.name[len("Reduce") :].lower())
        if 0 in call.x.tensor.dims:
            return None
        return squeezed(call, call.emit(cls(axes, kind), call.x)) if axes else call.x

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        pool = {"mean": "GlobalAveragePool", "max": "GlobalMaxPool"}.get(self.kind)
        is_global = self.axes == tuple(range(2, result.rank)) and x.dtype != torch.float64
        if pool and is_global and out.used(pool):
            return out.op(pool, x)
        if self.dtype or self.divisor:
            x = out.cast(x, accumulator(x.dtype))
        y = out.reduce(self.kind.title(), x, self.axes)
        return out.cast(out.op("Div", y, self.divisor) if self.divisor else y, result.dtype)


@attrs.frozen
class Tally(Reduction):
    """The count and the sum over `axes`, along a new last axis."""

    def infer(self, inputs: Inputs) -> Abstract:
        result = self._reduced(inputs)
        require(result.dtype.is_floating_point, "needs floats")
        return AbstractTensor(accumulator(result.dtype), (*result.dims, 2))

    def lower(self, x: torch.Tensor) -> Any:
        total = torch.sum(x, self.axes, True, dtype=accumulator(x.dtype))
        count = math.prod(x.shape[axis] for axis in self.axes)
        return torch.stack([torch.ones_like(total) * count, total], -1)

    def to_aten(self, out: AtenWriter, result: AbstractTensor, x: Any) -> Any:
        each, how = AbstractTensor(result.dtype, result.dims[:-1]), {"dtype": result.dtype}
        total = out.call("aten", "sum.dim_IntList", (x, self.axes, True), how, each)
        parts = [_aten_counts(out, x, self.axes, total), total]
        return out.call("aten", "stack.default", (parts, -1), {}, result)

    def partial(self, x: AbstractTensor) -> tuple[Reduction, Op]:
        return self, Reduce(self.axes)

    def scratch_bytes(self, inputs: Inputs, output: Abstract) -> int:
        return Reduce(self.axes).scratch_bytes(inputs, output)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        mean = _mean(out, out.cast(x, result.dtype), self.axes)
        counts = _counts(out, x, self.axes, mean)
        return stacked(out, [counts, out.op("Mul", mean, counts)], result.rank - 1)


@attrs.frozen
class Average(Portable):
    """The mean that a Tally stands for."""

    dtype: torch.dtype

    def infer(self, inputs: Inputs) -> Abstract:
        (tally,) = tensors(inputs, 1)
        require(tally.dims[-1:] == (2,), "takes the result of Tally")
        return AbstractTensor(self.dtype, tally.dims[:-1])

    def lower(self, tally: torch.Tensor) -> Any:
        count, total = tally.unbind(-1)
        return (total / count).to(self.dtype)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, tally: Value) -> Value:
        count, total = unstacked(out, tally, result.rank, 2)
        return out.cast(out.op("Div", total, count), self.dtype)


@attrs.frozen
class Moments(Reduction):
    """The count, mean and sum of squared deviations (M2) over `axes`, along a new last axis."""

    aten_names = ("var", "std", "var_mean", "std_mean")

    def infer(self, inputs: Inputs) -> Abstract:
        result = self._reduced(inputs)
        require(result.dtype.is_floating_point, "needs floats")
        return AbstractTensor(accumulator(result.dtype), (*result.dims, 3))

    def lower(self, x: torch.Tensor) -> Any:
        count = math.prod(x.shape[axis] for axis in self.axes)
        wide = x.to(accumulator(x.dtype))
        variance, mean = torch.var_mean(wide, self.axes, correction=0, keepdim=True)
        return torch.stack([torch.full_like(mean, count), mean, variance * count], -1)

    def to_aten(self, out: AtenWriter, result: AbstractTensor, x: Any) -> Any:
        each = AbstractTensor(result.dtype, result.dims[:-1])
        widened = AbstractTensor(result.dtype, x.abstract.dims)
        wide = out.call("aten", "to.dtype", (x, result.dtype), {}, widened)
        how, pair = {"correction": 0, "keepdim": True}, AbstractTuple((each, each))
        variance, mean = out.call("aten", "var_mean.correction", (wide, self.axes), how, pair)
        counts = _aten_counts(out, x, self.axes, mean)
        squares = out.call("aten", "mul.Tensor", (variance, counts), {}, each)
        return out.call("aten", "stack.default", ([counts, mean, squares], -1), {}, result)

    def partial(self, x: AbstractTensor) -> tuple[Reduction, Op]:
        return self, MergeMoments(self.axes)

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        return 4 * as_tensor(inputs[0]).numel

    def scratch_bytes(self, inputs: Inputs, output: Abstract) -> int:
        x = as_tensor(inputs[0])  # its deviations, and before them a wider copy of a half type
        return widened([x]) * (1 if accumulator(x.dtype) == x.dtype else 2)

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        x, axes = call.x.tensor, reduced_axes(call)
        correction = next(n for n in (call["correction"], call["unbiased"], 1) if n is not None)
        count = product(x.dims[axis] for axis in axes)
        if not isinstance(correction, int | float):
            return None
        if isinstance(count, int) and count <= correction:
            return None
        moments = call.emit(cls(axes), call.x)
        counted, mean, squares = (
            reshaped(call, call.emit(Slice(x.rank, i, i + 1), moments), moments.tensor.dims[:-1])
            for i in range(3)
        )
        if isinstance(count, int):
            spread = pointwise(call, "div", squares, count - correction)
        else:
            freedom = pointwise(call, "relu", pointwise(call, "sub", counted, correction))
            spread = pointwise(call, "div", squares, freedom)
        if call.op.name.startswith("std"):
            spread = call.emit(Pointwise("sqrt"), spread)
        results = [squeezed(call, cast(call, node, x.dtype)) for node in (spread, mean)]
        return results[: len(call.results)]

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        wide = out.cast(x, result.dtype)
        mean = _mean(out, wide, self.axes)
        centred = out.op("Sub", wide, mean)
        last, *rest = sorted(self.axes, reverse=True)
        squares = out.reduce("SumSquare", centred, [last])
        squares = out.reduce("Sum", squares, rest) if rest else squares
        return stacked(out, [_counts(out, x, self.axes, mean), mean, squares], result.rank - 1)


@attrs.frozen
class MergeMoments(Reduction):
    """The Moments of a whole, from those of its parts along `axes`, weighted by their counts."""

    def infer(self, inputs: Inputs) -> Abstract:
        result = self._reduced(inputs)
        require(result.dims[-1] == 3, "takes the result of Moments")
        return result

    def lower(self, *args: Any) -> Any:
        counts, means, squares = args[0].unbind(-1)
        count = counts.sum(self.axes, True)
        mean = (means * (counts / count)).sum(self.axes, True)
        spread = (squares + counts * (means - mean).square()).sum(self.axes, True)
        return torch.stack([count, mean, spread], -1)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        raise Refusal("statistics are merged whole")

    def partial(self, x: AbstractTensor) -> tuple[Reduction, Op]:
        return self, self

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        last = result.rank - 1
        return stacked(out, merged(out, x, last, self.axes), last)


def reduced_axes(call: AtenCall) -> tuple[int, ...]:
    """The axes that a reduction names; naming none means all."""
    rank = call.x.tensor.rank
    require(rank, "a scalar has no axes")
    named = () if call["dim"] is None else call.ints("dim")
    return tuple(sorted(axis % rank for axis in named or range(rank)))


def _onnx_axes(call: OnnxCall) -> tuple[int, ...]:
    axes = call.get("axes") or call.numbers(1)
    if not axes and not call.get("noop_with_empty_axes"):
        axes = range(2 * call.name.startswith("Global"), call.x.tensor.rank)
    return tuple(sorted(map(call.axis, axes or ())))


def squeezed(call: SourceCall[Any], node: AnfNode) -> AnfNode:
    """A reduction that has kept its axes, in the shape of the source's result."""
    return node if node.tensor.rank == call.result.rank else reshaped(call, node, call.result.dims)


def stacked(out: OnnxWriter, parts: Sequence[Value], rank: int) -> Value:
    return out.concat([out.with_axes("Unsqueeze", part, [rank]) for part in parts], rank)


def unstacked(out: OnnxWriter, x: Value, axis: int, count: int = 3) -> list[Value]:
    return [out.op("Gather", x, out.constant(i, torch.int64), axis=axis) for i in range(count)]


def _mean(out: OnnxWriter, x: Value, axes: Sequence[int]) -> Value:
    """One axis at a time: ONNX Runtime adds in order, and so loses precision on long sums."""
    for axis in sorted(axes, reverse=True):
        x = out.reduce("Mean", x, [axis])
    return x


def _counts(out: OnnxWriter, x: Value, axes: Sequence[int], like: Value) -> Value:
    """How many elements of `x` lie along `axes`, in the shape and type of its reduction `like`."""
    dims = x.tensor.dims
    count = out.constant(math.prod(n for a in axes if isinstance(n := dims[a], int)), like.dtype)
    for axis in axes:
        if not isinstance(dims[axis], int):
            count = out.op("Mul", count, out.cast(out.size(x, axis), like.dtype))
    shape = [1 if axis in axes else n for axis, n in enumerate(dims)]
    return out.op("Expand", count, shape if x.tensor.is_static else out.shape(like))


def _aten_counts(out: AtenWriter, x: Any, axes: Sequence[int], like: Any) -> Any:
    """The same in a torch program."""
    count: Any = math.prod(n for a in axes if isinstance(n := x.abstract.dims[a], int))
    for size in (aten_size(out, x, axis) for axis in axes):
        if not isinstance(size, int):
            count = out.call("operator", "mul", (size, count), {}, AbstractScalar("int"))
    return out.call("aten", "full_like.default", (like, count), {}, like.abstract)


def merged(out: OnnxWriter, x: Value, last: int, axes: Sequence[int]) -> list[Value]:
    """MergeMoments in ONNX, with its three results apart. They lie along axis `last` of `x`."""
    counts, means, squares = unstacked(out, x, last)
    count = out.reduce("Sum", counts, axes)
    mean = out.reduce("Sum", out.op("Mul", means, out.op("Div", counts, count)), axes)
    apart = out.op("Sub", means, mean)
    between = out.op("Mul", counts, out.op("Mul", apart, apart))
    return [count, mean, out.reduce("Sum", out.op("Add", squares, between), axes)]


@rule(ATEN, "any all")
def _logical(call: AtenCall) -> Found:
    if call["dim"] == [] or any(n == 0 or may_be_zero(n) for n in call.x.tensor.dims):
        return None
    op = Reduce(reduced_axes(call), "max" if call.name == "any" else "min")
    return squeezed(call, call.emit(op, cast(call, call.x, torch.bool)))


def _norm(call: SourceCall[Any], order: Any, axes: tuple[int, ...]) -> Found:
    require(order in (1, 2) and axes and call.x.tensor.dtype.is_floating_point, "is another norm")
    dtype = call.result.dtype
    wide = cast(call, call.x, accumulator(dtype))
    total = call.emit(Reduce(axes), pointwise(call, "abs" if order == 1 else "square", wide))
    length = total if order == 1 else pointwise(call, "sqrt", total)
    return squeezed(call, cast(call, length, dtype))


@rule(ATEN, "linalg_vector_norm norm")
def _aten_norm(call: AtenCall) -> Found:
    return _norm(call, call.get("ord", call["p"]), reduced_axes(call))


@rule(ONNX, "ReduceL1 ReduceL2")
def _onnx_norm(call: OnnxCall) -> Found:
    """Of a feature map. Any other stays one node in a file for ONNX Runtime."""
    require(call.x.tensor.rank > 3 or call.for_torch, "is no feature map")
    require(0 not in call.x.tensor.dims, "there are no elements")
    return _norm(call, int(call.name[-1]), _onnx_axes(call))


@rule(ONNX_AS_ATEN, *_ATEN_NAMES, "ReduceSumSquare")
def _reduce_for_torch(call: OnnxCall) -> Found:
    axes, kept = list(_onnx_axes(call)), bool(call.get("keepdims", 1))
    if not axes or 0 in call.x.tensor.dims or not call.result.dtype.is_floating_point:
        return None
    if call.name in _ATEN_NAMES:
        return call.foreign(_ATEN_NAMES[call.name], call.x, axes, kept)
    x = cast(call, call.x, accumulator(call.result.dtype))
    total = call.emit(Reduce(tuple(axes)), pointwise(call, "mul", x, x))
    return squeezed(call, cast(call, total, call.result.dtype))


@rule(ATEN_AS_ONNX, *_ATEN_NAMES.values(), "linalg_vector_norm.default")
def _reduce_as_onnx(out: OnnxWriter, op: Foreign, x: Value, *args: Any) -> Value:
    kind = op.base_name.removeprefix("a").title()
    if op.base_name == "linalg_vector_norm":
        if args[0] not in (1, 2):
            raise ModelError(f"ONNX has no norm of order {args[0]}")
        kind, args = f"L{int(args[0])}", args[1:]
    x, (axes, kept) = out.cast(x, as_tensor(op.result).dtype), args[:2]
    return out.with_axes(f"Reduce{kind}", x, axes or range(x.tensor.rank), keepdims=int(kept))


def widened(tensors: Iterable[AbstractTensor], least_width: int = 1) -> int:
    """The bytes of a copy of each, in the type that it is summed in or a wider one."""
    return sum(t.numel * max(accumulator(t.dtype).itemsize, least_width) for t in tensors)
