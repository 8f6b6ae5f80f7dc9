"""Recognition of normalizations and reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ...ir import AbstractTuple, AnfNode, Parameter, ValueNode, as_tensor
from ...ops import (
    ArgReduce,
    AvgPool,
    BatchNorm,
    Cast,
    GroupNorm,
    LayerNorm,
    MaxPool,
    Moments,
    Pointwise,
    Reduce,
    Slice,
    Softmax,
)
from ...ops.base import require
from ...ops.statistics import accumulator
from .call import Call
from .rules import Found, rule


def _first(call: Call, node: AnfNode) -> Found:
    """`node` as the result, or as the first item of a tuple."""
    return [node] if isinstance(call.op.result, AbstractTuple) else node


def _affine(call: Call, shape: Sequence[object]) -> list[AnfNode]:
    """The weight and the bias, with ones and zeros for those that are left out."""
    sizes = [n for n in shape if isinstance(n, int)]
    require(sizes and len(sizes) == len(shape), "the channels are not fixed")
    dtype = (call["weight"] or call["bias"] or call["running_mean"] or call.x).tensor.dtype
    return [
        call[name] or Parameter.weight(name, fill(sizes, dtype=dtype, device="cpu"))
        for name, fill in (("weight", torch.ones), ("bias", torch.zeros))
    ]


def _cast(call: Call, node: AnfNode, dtype: torch.dtype | None) -> AnfNode:
    return node if dtype in (None, node.tensor.dtype) else call.emit(Cast(dtype), node)


@rule("group_norm native_group_norm")
def _group_norm(call: Call) -> Found:
    (groups,) = call.ints("group" if "group" in call.arguments else "num_groups")
    affine = _affine(call, call.x.tensor.dims[1:2])
    return _first(call, call.emit(GroupNorm(groups, call["eps"]), call.x, *affine))


@rule("instance_norm batch_norm native_batch_norm _native_batch_norm_legit")
def _instance_norm(call: Call) -> Found:
    """Torch decomposes InstanceNorm into a BatchNorm that trains on a batch of one."""
    running, affine = (
        [call["running_mean"], call["running_var"]],
        _affine(call, call.x.tensor.dims[1:2]),
    )
    if call["use_input_stats"] is False and all(running):
        return call.emit(BatchNorm(call["eps"]), call.x, *running, *affine)
    alone = call["use_input_stats"] or (call["training"] and call.x.tensor.dims[0] == 1)
    if any(running) or not alone:
        return None
    op = GroupNorm(affine[0].tensor.numel, call["eps"])
    return _first(call, call.emit(op, call.x, *affine))


@rule("layer_norm native_layer_norm")
def _layer_norm(call: Call) -> Found:
    shape = call.ints("normalized_shape")
    op = LayerNorm(len(shape), call["eps"])
    return _first(call, call.emit(op, call.x, *_affine(call, shape)))


@rule("softmax _softmax log_softmax _log_softmax special_softmax special_log_softmax")
def _softmax(call: Call) -> Found:
    op = Softmax(call.axis("dim"), "log" in call.op.name)
    return call.emit(op, _cast(call, call.x, call.result.dtype))


def _axes(call: Call) -> tuple[int, ...]:
    """The axes that a reduction names; naming none means all."""
    rank = call.x.tensor.rank
    require(rank, "a scalar has no axes")
    named = () if call["dim"] is None else call.ints("dim")
    return tuple(sorted(axis % rank for axis in named or range(rank)))


def _squeezed(call: Call, node: AnfNode) -> AnfNode:
    """A reduction that has kept its axes, in the shape of the source's result."""
    result = call.op.result
    wanted = as_tensor(result.items[0] if isinstance(result, AbstractTuple) else result)
    return node if node.tensor.rank == wanted.rank else call.reshaped(node, wanted.sizes)


@rule("sum mean amax amin")
def _reduce(call: Call) -> Found:
    op = Reduce(_axes(call), call.op.base_name.removeprefix("a"))
    return _squeezed(call, call.emit(op, _cast(call, call.x, call.result.dtype)))


@rule("any all")
def _logical(call: Call) -> Found:
    if call["dim"] == [] or not call.x.tensor.numel:
        return None
    op = Reduce(_axes(call), "max" if call.op.base_name == "any" else "min")
    return _squeezed(call, call.emit(op, _cast(call, call.x, torch.bool)))


@rule("max min")
def _extreme(call: Call) -> Found:
    kind = call.op.base_name
    if call["other"] is not None:
        return call.emit(Pointwise(f"{kind}imum"), call.x, call["other"])
    values = _squeezed(call, call.emit(Reduce(_axes(call), kind), call.x))
    if not isinstance(call.op.result, AbstractTuple):
        return values
    if call.x.tensor.dtype == torch.bool:  # argmax takes none
        return [values]
    return [values, _squeezed(call, call.emit(ArgReduce(call.axis("dim"), kind), call.x))]


@rule("argmax argmin")
def _arg_reduce(call: Call) -> Found:
    op = ArgReduce(call.axis("dim"), call.op.base_name.removeprefix("arg"))
    return _squeezed(call, call.emit(op, call.x))


@rule("var std var_mean std_mean")
def _spread(call: Call) -> Found:
    x, axes = call.x.tensor, _axes(call)
    correction = next(n for n in (call["correction"], call["unbiased"], 1) if n is not None)
    count = math.prod(x.sizes[axis] for axis in axes)
    if not isinstance(correction, int | float) or count <= correction:
        return None
    moments = call.emit(Moments(axes), call.x)
    mean, squares = (
        call.reshaped(call.emit(Slice(x.rank, i, i + 1), moments), moments.tensor.sizes[:-1])
        for i in (1, 2)
    )
    spread = call.emit(Pointwise("div"), squares, ValueNode(count - correction))
    if call.op.name.startswith("std"):
        spread = call.emit(Pointwise("sqrt"), spread)
    results = [_squeezed(call, _cast(call, node, x.dtype)) for node in (spread, mean)]
    return results if isinstance(call.op.result, AbstractTuple) else results[0]


@rule("linalg_vector_norm norm")
def _length(call: Call) -> Found:
    if 2 not in (call["ord"], call["p"]) or not call.x.tensor.dtype.is_floating_point:
        return None
    dtype = call.result.dtype
    squares = call.emit(Pointwise("square"), _cast(call, call.x, accumulator(dtype)))
    length = call.emit(Pointwise("sqrt"), call.emit(Reduce(_axes(call)), squares))
    return _squeezed(call, _cast(call, length, dtype))


@rule("adaptive_avg_pool{n}d _adaptive_avg_pool{n}d adaptive_max_pool{n}d")
def _adaptive_pool(call: Call) -> Found:
    """Pooling of whole axes, or in windows that are all alike."""
    count, is_max, x = int(call.op.base_name[-2]), "max" in call.op.name, call.x.tensor
    pairs = list(zip(x.dims[-count:], call.ints("output_size", count), strict=True))
    if all(new in (1, old) for old, new in pairs):
        axes = tuple(i for i, (old, new) in enumerate(pairs, x.rank - count) if new != old)
        op = Reduce(axes, "max" if is_max else "mean")
        return _first(call, call.emit(op, call.x) if axes else call.x)
    kernel = tuple(
        old // new for old, new in pairs if isinstance(old, int) and new and not old % new
    )
    if len(kernel) < count or (count == 3 and x.dtype.itemsize == 2 and not is_max):
        return None  # the last has no kernel on the CPU
    pool = (MaxPool if is_max else AvgPool)(kernel, kernel, ((0, 0),) * count)
    return _first(call, call.emit(pool, call.x))
