"""A model that was exported at one size, at another. That is sound if it is fully convolutional."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import attrs

from ..errors import InputError, IRError, ModelError
from ..ir import (
    AbstractTensor,
    AnfNode,
    CNode,
    FuncGraph,
    MakeTuple,
    Parameter,
    Primitive,
)
from ..ops import (
    ArgReduce,
    BatchNorm,
    Cast,
    Concat,
    Conv,
    ConvBase,
    Flip,
    GroupNorm,
    Linear,
    Moments,
    Pad,
    Permute,
    PixelShuffle,
    PixelUnshuffle,
    Pointwise,
    Reduce,
    Refusal,
    Reshape,
    Resize,
    Sampling,
    Slice,
    Upsample,
    piece_of,
)
from ..ops.lanes import Lanewise
from ..ops.pool import PoolBase

_ANY_SIZE = (
    *(ArgReduce, BatchNorm, Cast, Concat, ConvBase, Flip, GroupNorm, Lanewise, Linear, MakeTuple),
    *(Pad, Permute, PixelShuffle, PixelUnshuffle, Pointwise, Upsample),
)
_WIDEST_POOL = 4
"""Larger windows that do not overlap are likely to be those of an adaptive pool."""
_LARGEST_FACTOR = 8
"""Of a resize that is taken to be by a factor, and not to a size."""


class Rigid(ModelError):
    """A node may hold the size at export, so that the model's answer at another is not known."""


def for_sizes(graph: FuncGraph, shapes: Mapping[str, Sequence[int]]) -> FuncGraph:
    """Raises Rigid if no other size will do, and InputError if this one will not."""
    new: dict[AnfNode, AnfNode] = {}
    for p in graph.parameters:
        given = p.name in shapes
        abstract = AbstractTensor(p.tensor.dtype, tuple(shapes[p.name])) if given else p.abstract
        new[p] = Parameter(p.name, abstract)
    parameters = [each for each in new.values() if isinstance(each, Parameter)]
    resizes = any(isinstance(node.callee, Resize | Upsample) for node in graph.cnodes())
    for node in graph.cnodes():
        args = [new.get(arg, arg) for arg in node.args]
        if all(a.abstract == b.abstract for a, b in zip(args, node.args, strict=True)):
            new[node] = node.like(node.callee, args, node.abstract)
            continue
        op = _operator(node, args[0]) if not isinstance(node.callee, _ANY_SIZE) else node.callee
        if op is None or _has_table(node, args, new):
            raise Rigid(f"{node.type_name} {node.name!r} may depend on that size")
        try:
            _require_same_phase(node, args[0], resizes)
            new[node] = node.like(op, args)
        except IRError as error:
            raise InputError(f"its nodes do not fit: {error}") from error
    return FuncGraph(graph.name, parameters, new.get(graph.output, graph.output), dict(graph.attrs))


def _has_table(node: CNode, args: Sequence[AnfNode], new: Mapping[AnfNode, AnfNode]) -> bool:
    """Whether an operand that keeps its size, such as a position code, lies along an axis that
    does not."""
    if not isinstance(node.callee, Pointwise | Concat):
        return False
    pairs = [
        (old.tensor.sizes[::-1], arg.tensor.sizes[::-1])
        for old, arg in zip(node.args, args, strict=True)
        if isinstance(old.abstract, AbstractTensor)
    ]
    changed = {i for a, b in pairs for i in range(len(a)) if a[i] != b[i]}
    constants = (x for x in node.args if x not in new and isinstance(x.abstract, AbstractTensor))
    return any(
        n > 1 and i in changed for x in constants for i, n in enumerate(x.tensor.sizes[::-1])
    )


def _require_same_phase(node: CNode, x: AnfNode, resizes: bool) -> None:
    """Lopsided padding before a stride was worked out from the size's remainder. So was the factor
    of a resize, in a model that `resizes` back to an earlier size."""
    if not isinstance(op := node.callee, Conv | PoolBase):
        return
    before = node.args[0].callee if isinstance(node.args[0], CNode) else None
    pads = [*op.pads, *(before.pads if isinstance(before, Pad) else ())]
    if resizes or any(a != b for a, b in pads):
        sizes = zip(
            op.stride[::-1], x.tensor.sizes[::-1], node.args[0].tensor.sizes[::-1], strict=False
        )
        if any((now - then) % stride for stride, now, then in sizes):
            raise IRError(f"the stride of {node.name!r} leaves another remainder")


def _operator(node: CNode, x: AnfNode) -> Primitive | None:
    """That of `node` for the operand `x`, where its attributes hold sizes."""
    op = node.callee
    if not all(isinstance(a, AbstractTensor) and a.is_static for a in (node.abstract, x.abstract)):
        return None
    then, now = node.args[0].tensor.sizes, x.tensor.sizes
    changed = {axis for axis in range(len(now)) if then[axis] != now[axis]}
    match op:
        case Reduce() | Moments():
            is_count = isinstance(op, Moments) or op.kind == "sum"  # a constant may divide it
            return None if is_count and changed & {*op.axes} else op
        case PoolBase():
            windows = zip(op.kernel[::-1], op.stride[::-1], then[::-1], strict=False)
            is_adaptive = any(k > _WIDEST_POOL and k in (s, n) for k, s, n in windows)
            return None if is_adaptive else op
        case Slice() if op.axis in changed:
            is_crop = 2 * (op.stop - op.start) > then[op.axis]
            is_even = abs(op.start - (then[op.axis] - op.stop)) <= 2 * op.step
            grown = op.stop + now[op.axis] - then[op.axis]
            return attrs.evolve(op, stop=grown) if is_crop and is_even else None
        case Slice():
            return op
        case Resize():
            axes = tuple(map(_resampled, op.axes, now[2:]))
            return attrs.evolve(op, axes=tuple(filter(None, axes))) if all(axes) else None
        case Reshape():
            return _reshape(node, now, changed)
    return None


def _resampled(sampling: Sampling, size: int) -> Sampling | None:
    if size == sampling.size:
        return sampling
    if sampling.scale:
        return Sampling(size, math.floor(size * sampling.scale), sampling.scale)
    factor, rest = divmod(sampling.resized, sampling.size)
    return None if rest or factor > _LARGEST_FACTOR else Sampling(size, size * factor)


def _reshape(node: CNode, now: Sequence[int], changed: set[int]) -> Reshape | None:
    """Each axis that changes must become one of the result, and grow it in proportion."""
    then, shape = node.args[0].tensor.sizes, list(node.tensor.sizes)
    if 0 in changed and shape and shape[0] == then[0]:  # a batch, which may have been 1
        shape[0], changed = now[0], changed - {0}
    for axis, size in enumerate(node.tensor.sizes):
        try:
            (need,) = piece_of(node, axis, 0, 1).needs
        except Refusal:
            continue
        if need and need.axis in changed:
            changed = changed - {need.axis}
            shape[axis] = math.ceil(Fraction(size * now[need.axis], then[need.axis]))
    return None if changed else Reshape(tuple(shape))
