"""The torch operators that no primitive stands for, as ONNX's. Most are here for dynamic sizes.

A size that is computed at run time is a tensor of rank 0.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from ...errors import ModelError
from ...ir import AbstractTensor, as_tensor
from ...ops import Foreign
from .assertions import asserted
from .emitter import END, Scope, Value
from .values import items_of

Form = Callable[..., Any]
"""Takes the scope, the operator, and every argument of its schema in order."""

F = TypeVar("F", bound=Form)

_FORMS: dict[str, Form] = {}

_ARITHMETIC = {"add": "Add", "sub": "Sub", "mul": "Mul", "mod": "Mod", "neg": "Neg"}
_ARITHMETIC |= {"sym_max": "Max", "sym_min": "Min"}
_TESTS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}


def _form(names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        _FORMS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def is_convertible(op: Foreign) -> bool:
    if op.domain == "aten":
        return op.name in _FORMS
    on_sizes = getattr(op.result, "kind", None) in ("int", "bool")
    return on_sizes and op.name in (*_ARITHMETIC, *_TESTS, "floordiv", "ne")


def encode_foreign(out: Scope, op: Foreign, operands: list[Any]) -> Any:
    args, kwargs = op.arguments(operands)
    if op.domain != "aten":
        return _arithmetic(out, op.name, args)
    rest = op.schema.arguments[len(args) :]
    return _FORMS[op.name](out, op, *args, *(kwargs.get(a.name, a.default_value) for a in rest))


def _arithmetic(out: Scope, name: str, args: list[Any]) -> Value:
    if name == "floordiv":
        made = out.op("Div", out.op("Sub", args[0], out.op("Mod", *args)), args[1])
    elif name == "ne":
        made = out.op("Not", out.op("Equal", *args, dtype=torch.bool))
    else:
        dtype = torch.bool if name in _TESTS else None
        made = out.op((_ARITHMETIC | _TESTS)[name], *args, dtype=dtype)
    made.abstract = AbstractTensor(made.dtype, ())
    return made


def _vector(out: Scope, sizes: Sequence[Any]) -> Value:
    parts: list[Value] = []
    for computed, group in itertools.groupby(sizes, lambda size: isinstance(size, Value)):
        if computed:
            parts += [out.with_axes("Unsqueeze", size, [0]) for size in group]
        else:
            parts.append(out.constant(list(group), torch.int64))
    return out.concat(parts, 0) if parts else out.constant([], torch.int64)


@_form("_assert_scalar.default _assert_async.default _assert_async.msg")
def _assertion(out: Scope, op: Foreign, test: Any, message: str = "") -> Value:
    return asserted(out, test, message or "an assertion of the model")


@_form("sym_constrain_range.default sym_constrain_range_for_size.default")
def _in_range(out: Scope, op: Foreign, size: Any, low: int | None, high: int | None) -> Value:
    low = 0 if low is None and "for_size" in op.name else low
    inside = out.op("Equal", size, out.op("Clip", size, low, high), dtype=torch.bool)
    return asserted(out, inside, f"the model requires a size from {low} to {high}")


@_form("_assert_tensor_metadata.default")
def _metadata_check(out: Scope, op: Foreign, *_: Any) -> None:
    """Types are fixed in ONNX, and it has no layouts or devices."""


@_form("sym_size.int")
def _size(out: Scope, op: Foreign, x: Value, axis: int) -> Value:
    made = out.op("Gather", out.op("Shape", x, dtype=torch.int64), axis)
    made.abstract = AbstractTensor(torch.int64, ())
    return made


@_form("alias.default alias_copy.default clone.default contiguous.default detach.default")
def _same(out: Scope, op: Foreign, x: Value, *_: Any) -> Value:
    return x


@_form("reshape.default view.default _unsafe_view.default view_copy.default")
def _reshape(out: Scope, op: Foreign, x: Value, sizes: list[Any]) -> Value:
    dims = as_tensor(op.result).dims
    if sum(not isinstance(n, int) for n in dims) <= 1:
        sizes = [n if isinstance(n, int) else -1 for n in dims]
    return out.op("Reshape", x, _vector(out, sizes), allowzero=0 in dims or None)


@_form("flatten.using_ints unflatten.int")
def _regroup(out: Scope, op: Foreign, x: Value, start: int, last: Any) -> Value:
    start, rank = start % max(x.tensor.rank, 1), x.tensor.rank
    middle, stop = (last, start + 1) if isinstance(last, list) else ([-1], last % max(rank, 1) + 1)
    extents = [
        n if isinstance(n, int) else _size(out, op, x, axis) for axis, n in enumerate(x.tensor.dims)
    ]
    return _reshape(out, op, x, [*extents[:start], *middle, *extents[stop:]])


@_form("squeeze.default squeeze.dim squeeze.dims")
def _squeeze(out: Scope, op: Foreign, x: Value, axes: Any = None) -> Value:
    dims = x.tensor.dims
    named = range(len(dims)) if axes is None else [axes] if isinstance(axes, int) else axes
    ones = [axis for axis in named if dims and dims[axis] == 1]
    return out.with_axes("Squeeze", x, ones) if ones else x


@_form("unsqueeze.default")
def _unsqueeze(out: Scope, op: Foreign, x: Value, axis: int) -> Value:
    return out.with_axes("Unsqueeze", x, [axis])


@_form("expand.default")
def _expand(out: Scope, op: Foreign, x: Value, sizes: list[Any], implicit: bool) -> Value:
    return out.op("Expand", x, _vector(out, [1 if size == -1 else size for size in sizes]))


@_form("repeat.default")
def _repeat(out: Scope, op: Foreign, x: Value, counts: list[Any]) -> Value:
    added = range(len(counts) - x.tensor.rank)
    return out.op(
        "Tile", out.with_axes("Unsqueeze", x, added) if added else x, _vector(out, counts)
    )


@_form("stack.default")
def _stack(out: Scope, op: Foreign, parts: list[Value], axis: int) -> Value:
    dtype = as_tensor(op.result).dtype
    return out.concat([_unsqueeze(out, op, out.cast(x, dtype), axis) for x in parts], axis)


@_form("slice.Tensor")
def _slice(out: Scope, op: Foreign, x: Value, axis: int, start: Any, stop: Any, step: Any) -> Value:
    items = (start or 0, END if stop is None else stop, axis, step)
    return out.op("Slice", x, *(_vector(out, [item]) for item in items))


@_form("select.int index_select.default")
def _select(out: Scope, op: Foreign, x: Value, axis: int, index: Any) -> Value:
    index = index if isinstance(index, Value) else out.constant(index, torch.int64)
    return out.op("Gather", x, index, axis=axis)


@_form("embedding.default")
def _embedding(out: Scope, op: Foreign, table: Value, index: Value, *_: Any) -> Value:
    return out.op("Gather", table, index)


@_form("index.Tensor")
def _index(out: Scope, op: Foreign, x: Value, indices: list[Value | None]) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype not in (torch.int32, torch.int64):
        raise ModelError("only one tensor of integers can index")
    return _select(out, op, x, *given[0])


@_form("split.Tensor split_with_sizes.default chunk.default")
def _split(out: Scope, op: Foreign, x: Value, sizes: Any, axis: int) -> tuple[Value, ...]:
    extents = [as_tensor(item).dims[axis] for item in items_of(op.result)]
    if not all(isinstance(n, int) for n in extents):
        raise ModelError("it needs fixed sizes; give them with --shape")
    split = [x, out.constant(extents, torch.int64)]
    return tuple(out.add("Split", split, items_of(op.result), attributes={"axis": axis}))


@_form("mean.dim sum.dim_IntList amax.default amin.default")
def _reduce(out: Scope, op: Foreign, x: Value, axes: Any, kept: bool, dtype: Any = None) -> Value:
    kind = op.base_name.removeprefix("a").title()
    x, axes = out.cast(x, as_tensor(op.result).dtype), axes or range(x.tensor.rank)
    return out.with_axes(f"Reduce{kind}", x, axes, keepdims=int(kept))


@_form("linalg_vector_norm.default")
def _norm(out: Scope, op: Foreign, x: Value, order: float, axes: Any, kept: bool, _: Any) -> Value:
    if order not in (1, 2):
        raise ModelError(f"ONNX has no norm of order {order}")
    x, axes = out.cast(x, as_tensor(op.result).dtype), axes or range(x.tensor.rank)
    return out.with_axes(f"ReduceL{int(order)}", x, axes, keepdims=int(kept))


@_form("argmax.default argmin.default")
def _arg_reduce(out: Scope, op: Foreign, x: Value, axis: int | None, kept: bool) -> Value:
    name = f"Arg{op.base_name[3:].title()}"
    if axis is not None:
        return out.op(name, x, axis=axis, keepdims=int(kept), dtype=torch.int64)
    found = out.op(name, out.op("Reshape", x, [-1]), dtype=torch.int64)
    return out.op("Reshape", found, as_tensor(op.result).sizes)


@_form("matmul.default bmm.default mm.default")
def _matmul(out: Scope, op: Foreign, a: Value, b: Value) -> Value:
    return out.op("MatMul", a, b)


@_form("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")
def _nearest(out: Scope, op: Foreign, x: Value, sizes: Any, scales: Any) -> Value:
    how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return _resize(out, x, sizes, scales, mode="nearest", **how)


@_form(
    "upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec upsample_bicubic2d.vec"
)
def _interpolate(
    out: Scope, op: Foreign, x: Value, sizes: Any, corners: bool, scales: Any
) -> Value:
    mode = "cubic" if "cubic" in op.name else "linear"
    coordinates = "align_corners" if corners else "half_pixel"
    return _resize(out, x, sizes, scales, mode=mode, coordinate_transformation_mode=coordinates)


def _resize(out: Scope, x: Value, sizes: Any, scales: Any, **how: str) -> Value:
    if sizes is None:
        return out.op("Resize", x, None, out.constant([1, 1, *scales], torch.float32), **how)
    leading = out.rows(out.op("Shape", x, dtype=torch.int64), 0, 0, 2)
    return out.op("Resize", x, None, None, out.concat([leading, _vector(out, sizes)], 0), **how)
