"""How the primitives that compute on whole axes are written in ONNX, at any opset from 11."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from ... import ops
from ...errors import ModelError
from ...ir import AbstractTensor
from ...ops.portable import Portable, portable_operators
from ...ops.statistics import accumulator
from .emitter import Scope, Value, data_of

Spelling: TypeAlias = Callable[..., Value]
"""Takes the scope, the primitive, its result and its operands."""

SPELLINGS: dict[type, Spelling] = {}


def spells(*kinds: type) -> Callable[[Spelling], Spelling]:
    def register(function: Spelling) -> Spelling:
        SPELLINGS.update(dict.fromkeys(kinds, function))
        return function

    return register


@spells(*(kind for kind in portable_operators() if kind.to_onnx is not Portable.to_onnx))
def _portable(out: Scope, op: Portable, result: AbstractTensor, *operands: Any) -> Value:
    made: Value = op.to_onnx(out, result, *operands)
    return made


def transposed(out: Scope, x: Value, order: Sequence[int]) -> Value:
    return out.op("Transpose", x, perm=list(order), notes=tuple(order))


def _all(x: Value, value: float) -> bool:
    data = data_of(x)
    return data is not None and bool((data == value).all())


def _affine(out: Scope, y: Value, weight: Value, bias: Value, sizes: Sequence[int]) -> Value:
    y = y if _all(weight, 1) else out.op("Mul", y, out.shaped(out.cast(weight, y.dtype), sizes))
    return y if _all(bias, 0) else out.op("Add", y, out.shaped(out.cast(bias, y.dtype), sizes))


@spells(ops.Cast)
def _cast(out: Scope, op: ops.Cast, result: AbstractTensor, x: Value) -> Value:
    return out.cast(x, op.dtype)


@spells(ops.BatchNorm)
def _batch_norm(
    out: Scope, op: ops.BatchNorm, result: AbstractTensor, x: Value, *terms: Value
) -> Value:
    dtype = terms[0].dtype
    mean, variance, weight, bias = (out.own(out.cast(term, dtype)) for term in terms)
    y = out.op(
        "BatchNormalization", out.cast(x, dtype), weight, bias, mean, variance, epsilon=op.eps
    )
    return out.cast(y, x.dtype)


@spells(ops.GroupNorm)
def _group_norm(
    out: Scope, op: ops.GroupNorm, result: AbstractTensor, x: Value, weight: Value, bias: Value
) -> Value:
    (channels,), dims = weight.tensor.sizes, x.tensor.dims
    terms = out.cast(weight, x.dtype), out.cast(bias, x.dtype)
    if op.groups == channels and len(dims) > 2:
        return out.op("InstanceNormalization", x, *terms, epsilon=op.eps)
    if out.opset >= 21 and out.used("GroupNormalization"):
        return out.op("GroupNormalization", x, *terms, epsilon=op.eps, num_groups=op.groups)
    plain = (out.constant([value] * op.groups, x.dtype) for value in (1, 0))
    y = out.op(
        "InstanceNormalization", out.op("Reshape", x, [0, op.groups, -1]), *plain, epsilon=op.eps
    )
    sizes = [0, *(n if isinstance(n, int) else -1 for n in dims[1:])]
    y = out.op(
        "Reshape", y, sizes if sizes.count(-1) < 2 else out.op("Shape", x, dtype=torch.int64)
    )
    return _affine(out, y, *terms, [channels, *[1] * (len(dims) - 2)])


@spells(ops.LayerNorm)
def _layer_norm(
    out: Scope, op: ops.LayerNorm, result: AbstractTensor, x: Value, weight: Value, bias: Value
) -> Value:
    if out.has("LayerNormalization"):
        terms = out.cast(weight, x.dtype), out.cast(bias, x.dtype)
        return out.op("LayerNormalization", x, *terms, axis=-op.count, epsilon=op.eps)
    axes = range(-op.count, 0)
    centred = out.op("Sub", x, out.reduce("Mean", x, axes))
    variance = out.reduce("Mean", out.op("Pow", centred, 2), axes)
    y = out.op("Div", centred, out.op("Sqrt", out.op("Add", variance, op.eps)))
    return _affine(out, y, weight, bias, weight.tensor.sizes)


@spells(ops.Softmax)
def _softmax(out: Scope, op: ops.Softmax, result: AbstractTensor, x: Value) -> Value:
    if out.opset >= 13 or all(n == 1 for n in result.dims[op.axis + 1 :]):
        return out.op(op.type_name, x, axis=op.axis)
    order = list(range(result.rank))
    order[op.axis], order[-1] = order[-1], order[op.axis]
    y = out.op(op.type_name, transposed(out, x, order), axis=result.rank - 1)
    return transposed(out, y, order)


@spells(ops.ArgReduce)
def _arg_reduce(out: Scope, op: ops.ArgReduce, result: AbstractTensor, x: Value) -> Value:
    return out.op(op.type_name, x, axis=op.axis, keepdims=1, dtype=torch.int64, notes=(op.axis,))


@spells(ops.Reduce)
def _reduce(out: Scope, op: ops.Reduce, result: AbstractTensor, x: Value) -> Value:
    pool = {"mean": "GlobalAveragePool", "max": "GlobalMaxPool"}.get(op.kind)
    if pool and op.axes == tuple(range(2, result.rank)) and out.used(pool):
        return (
            out.op(pool, x) if x.dtype != torch.float64 else out.reduce(op.kind.title(), x, op.axes)
        )
    if op.dtype or op.divisor:
        x = out.cast(x, accumulator(x.dtype))
    y = out.reduce(op.kind.title(), x, op.axes)
    return out.cast(out.op("Div", y, op.divisor) if op.divisor else y, result.dtype)


def _stacked(out: Scope, parts: Sequence[Value], rank: int) -> Value:
    return out.concat([out.with_axes("Unsqueeze", part, [rank]) for part in parts], rank)


def _three(out: Scope, x: Value, axis: int) -> list[Value]:
    return [out.op("Gather", x, out.constant(i, torch.int64), axis=axis) for i in range(3)]


def _mean(out: Scope, x: Value, axes: Sequence[int]) -> Value:
    """One axis at a time: ONNX Runtime adds in order, and so loses precision on long sums."""
    for axis in sorted(axes, reverse=True):
        x = out.reduce("Mean", x, [axis])
    return x


@spells(ops.Moments)
def _moments(out: Scope, op: ops.Moments, result: AbstractTensor, x: Value) -> Value:
    count = math.prod(x.tensor.sizes[axis] for axis in op.axes)
    x = out.cast(x, result.dtype)
    mean = _mean(out, x, op.axes)
    centred = out.op("Sub", x, mean)
    last, *rest = sorted(op.axes, reverse=True)
    squares = out.reduce("SumSquare", centred, [last])
    squares = out.reduce("Sum", squares, rest) if rest else squares
    counts = out.op("Expand", out.constant(count, result.dtype), list(result.sizes[:-1]))
    return _stacked(out, [counts, mean, squares], result.rank - 1)


def _merged(out: Scope, parts: Sequence[Value], axes: Sequence[int]) -> list[Value]:
    counts, means, squares = parts
    count = out.reduce("Sum", counts, axes)
    mean = out.reduce("Sum", out.op("Mul", means, out.op("Div", counts, count)), axes)
    apart = out.op("Sub", means, mean)
    between = out.op("Mul", counts, out.op("Mul", apart, apart))
    return [count, mean, out.reduce("Sum", out.op("Add", squares, between), axes)]


@spells(ops.MergeMoments)
def _merge_moments(out: Scope, op: ops.MergeMoments, result: AbstractTensor, x: Value) -> Value:
    last = result.rank - 1
    return _stacked(out, _merged(out, _three(out, x, last), op.axes), last)


@spells(ops.NormTerms)
def _norm_terms(
    out: Scope, op: ops.NormTerms, result: AbstractTensor, x: Value, weight: Value, bias: Value
) -> Value:
    batch, channels = result.sizes[:2]
    shape = [batch, op.groups, channels // op.groups]
    count, mean, squares = _merged(out, _three(out, out.op("Reshape", x, [*shape, 3]), 3), [2])
    deviation = out.op("Sqrt", out.op("Add", out.op("Div", squares, count), op.eps))
    weight, bias = (out.op("Reshape", out.cast(v, x.dtype), shape[1:]) for v in (weight, bias))
    terms = [out.op("Expand", v, shape) for v in (mean, out.op("Div", weight, deviation), bias)]
    return out.op("Reshape", _stacked(out, terms, 3), list(result.sizes))


@spells(ops.Normalize)
def _normalize(
    out: Scope, op: ops.Normalize, result: AbstractTensor, x: Value, terms: Value
) -> Value:
    mean, scale, shift = _three(out, terms, result.rank)
    centred = out.op("Sub", out.cast(x, terms.dtype), mean)
    return out.cast(out.op("Add", out.op("Mul", centred, scale), shift), x.dtype)


@spells(ops.MatMul)
def _matmul(out: Scope, op: ops.MatMul, result: AbstractTensor, a: Value, b: Value) -> Value:
    return out.op("MatMul", a, b)


@spells(ops.Linear)
def _linear(
    out: Scope, op: ops.Linear, result: AbstractTensor, x: Value, weight: Value, *bias: Value
) -> Value:
    if result.rank == 2 or out.opset >= 29:  # from then on, Gemm takes any rank
        return out.op("Gemm", x, weight, *bias, transB=1)
    y = out.op("MatMul", x, transposed(out, weight, (1, 0)))
    return out.op("Add", y, *bias) if bias else y


@spells(ops.Attention)
def _attention(
    out: Scope,
    op: ops.Attention,
    result: AbstractTensor,
    q: Value,
    k: Value,
    v: Value,
    *masks: Value,
) -> Value:
    alike = q.tensor.rank == 4 and q.tensor.dims[:2] == k.tensor.dims[:2] == v.tensor.dims[:2]
    if out.used("Attention") and alike and not masks and not op.causal:
        return out.op("Attention", q, k, v, scale=op.scale, is_causal=int(op.causal == 0))
    rank = k.tensor.rank
    scale: Any = op.scale
    if scale is None:
        features = q.tensor.dims[-1]
        if not isinstance(features, int):
            raise ModelError("the number of features is not fixed")
        scale = features**-0.5
    keys = transposed(out, k, [*range(rank - 2), rank - 1, rank - 2])
    scores = out.op("MatMul", q if scale == 1 else out.op("Mul", q, scale), keys)
    if op.causal is not None:
        rows, columns = (_positions(out, x) for x in (q, k))
        last = out.with_axes("Unsqueeze", out.op("Add", rows, op.causal), [1])
        scores = out.op(
            "Where", out.op("Greater", columns, last, dtype=torch.bool), -math.inf, scores
        )
    for mask in masks:
        if mask.dtype == torch.bool:
            mask = out.op("Where", mask, out.constant(0, q.dtype), -math.inf)
        scores = out.op("Add", scores, out.cast(mask, q.dtype))
    weights = out.op("Softmax", scores, axis=-1)
    if masks:
        weights = out.op("Where", out.op("IsNaN", weights, dtype=torch.bool), 0, weights)
    return out.op("MatMul", weights, v)


def _positions(out: Scope, x: Value) -> Value:
    count = out.op("Gather", out.op("Shape", x, dtype=torch.int64), -2)
    return out.op("Range", 0, count, 1)
