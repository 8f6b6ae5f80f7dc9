"""A model on data with holes.

Nodata goes in as NaN, which spreads to just the pixels that it reaches. Statistics over space
leave those out: else one hole would blank the whole output, or a filler would shift all of it.
Integers have no NaN, so a mask goes beside them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Sequence

import torch

from ..errors import ModelError
from ..ir import AbstractTensor, AnfNode, CNode, FuncGraph, MakeTuple, graph_of
from ..ops import (
    ArgReduce,
    Cast,
    Concat,
    Expand,
    Flip,
    GroupNorm,
    Loop,
    Moments,
    Normalize,
    NormTerms,
    Pad,
    Permute,
    Pointwise,
    Reduce,
    Reduction,
    Reshape,
    Slice,
    Upsample,
)
from .entering import Entered
from .grids import Followed
from .nodes import apply, call, cast, rows

_MOVES = (Concat, Expand, Flip, Pad, Permute, Reshape, Slice, Upsample)
_DROP_NAN = ("sign", "fmax", "fmin")
"""Not `nan_to_num`, with which a model fills its holes on purpose."""


class Holes:
    """One run of a model, whose inputs `holed` have nodata. `followed` has their spatial axes."""

    def __init__(self, followed: Followed, holed: Container[str]) -> None:
        self._followed, self._holed = followed, holed
        self._reached: set[AnfNode] = set()
        self._masks: dict[AnfNode, AnfNode] = {}

    def inlined(self, graph: FuncGraph, inputs: Sequence[Entered]) -> list[Entered]:
        """The outputs. Of those that nodata reaches, floats too say where."""
        new: dict[AnfNode, AnfNode] = {}
        for parameter, (value, missing) in zip(graph.parameters, inputs, strict=True):
            new[parameter] = value
            if parameter.name in self._holed:
                self._reached.add(value)
                self._masks |= {value: missing} if missing else {}
        for node in graph.cnodes():
            args = [new.get(arg, arg) for arg in node.args]
            new[node] = node.like(node.callee, args, node.abstract)
            if not self._reached.isdisjoint(args) and not isinstance(node.callee, MakeTuple):
                new[node] = self._guarded(node, args, new[node])
        outputs = [new.get(output, output) for output in graph.outputs]
        return [Entered(y, self._missing(y) if y in self._reached else None) for y in outputs]

    def _guarded(self, node: CNode, args: list[AnfNode], made: AnfNode) -> AnfNode:
        op, x = node.callee, args[0]
        spatial = self._followed.get(node.args[0], [{}])[0]
        if isinstance(op, Reduce | Moments) and spatial.keys() & op.axes and _is_float(x):
            return _moments(x, op.axes) if isinstance(op, Moments) else _reduced(op, x)
        if isinstance(op, GroupNorm):
            moments = _moments(x, tuple(range(2, x.tensor.rank)))
            terms = call(NormTerms(op.groups, op.eps), moments, *args[1:])
            made = node.like(Normalize(), [x, terms])
        elif isinstance(op, Loop) and _gathers(node):
            raise ModelError(
                "this model is already split, so its norms cannot leave nodata out: "
                "run the original, with --max-memory"
            )
        elif isinstance(op, Pointwise) and op.fn in _DROP_NAN and _is_float(made):
            made = apply("masked_fill", made, self._any(self._among(args)), math.nan)
        elif _is_float(made) and (whole := [*filter(_is_whole, self._among(args))]):
            if not isinstance(op, Cast | Pointwise):
                raise _lost(made)
            made = apply("masked_fill", made, self._any(whole), math.nan)
        self._reached.add(made)
        return made

    def _missing(self, node: AnfNode) -> AnfNode:
        if node not in self._masks:
            self._masks[node] = apply("isnan", node) if _is_float(node) else self._traced(node)
        return self._masks[node]

    def _traced(self, node: AnfNode) -> AnfNode:
        """The mask of integers, from the floats that they were made of."""
        op, args = (node.callee, node.args) if isinstance(node, CNode) else (None, ())
        reached = self._among(args)
        if isinstance(op, Cast | Pointwise):
            return self._any(reached)
        if isinstance(op, ArgReduce):
            return missing_along(self._missing(args[0]), op.axis)
        if isinstance(op, _MOVES) and len(reached) == len(args):
            op = Pad(op.pads) if isinstance(op, Pad) and op.value else op
            masks = [cast(self._missing(arg), torch.uint8) for arg in args]
            return cast(call(op, *masks), torch.bool)
        raise _lost(node)

    def _among(self, args: Sequence[AnfNode]) -> list[AnfNode]:
        return [arg for arg in args if arg in self._reached]

    def _any(self, nodes: Sequence[AnfNode]) -> AnfNode:
        return functools.reduce(functools.partial(apply, "logical_or"), map(self._missing, nodes))


def missing_along(mask: AnfNode, axis: int) -> AnfNode:
    return call(Reduce((axis,), "max"), mask)


def _valid(x: AnfNode, axes: tuple[int, ...], dtype: torch.dtype) -> tuple[AnfNode, AnfNode]:
    """`x` with 0 for NaN, and the share of it that is not."""
    share = call(Reduce(axes, "mean"), cast(apply("eq", x, x), dtype))
    return apply("masked_fill", x, apply("isnan", x), 0.0), share


def _reduced(op: Reduce, x: AnfNode) -> AnfNode:
    """A sum is scaled to all pixels, since their count is likely to divide it."""
    if op.kind in ("max", "min"):
        never = -math.inf if op.kind == "max" else math.inf
        return call(op, apply("masked_fill", x, apply("isnan", x), never))
    filled, share = _valid(x, op.axes, torch.promote_types(x.tensor.dtype, torch.float32))
    total = call(op, filled)
    return cast(apply("div", total, share), total.tensor.dtype)


def _moments(x: AnfNode, axes: tuple[int, ...]) -> AnfNode:
    """The Moments of as many values as `x` has, with the mean and variance of its valid ones."""
    filled, share = _valid(x, axes, torch.promote_types(x.tensor.dtype, torch.float32))
    moments, last = call(Moments(axes), filled), x.tensor.rank
    count, mean, squares = (rows(moments, last, i, i + 1) for i in range(3))
    share = cast(call(Reshape(count.tensor.sizes), share), count.tensor.dtype)
    valid_mean = apply("div", mean, share)
    of_zeros = apply("mul", apply("mul", count, mean), apply("sub", valid_mean, mean))
    squares = apply("div", apply("relu", apply("sub", squares, of_zeros)), share)
    return call(Concat(last), count, valid_mean, squares)


def _gathers(loop: CNode) -> bool:
    """Whether it takes statistics over more than channels."""
    inner = (node for arg in loop.args if (body := graph_of(arg)) for node in body.all_cnodes())
    return any(isinstance(op := node.callee, Reduction) and op.axes != (1,) for node in inner)


def _is_float(node: AnfNode) -> bool:
    return isinstance(node.abstract, AbstractTensor) and node.tensor.dtype.is_floating_point


def _is_whole(node: AnfNode) -> bool:
    return isinstance(node.abstract, AbstractTensor) and not _is_float(node)


def _lost(node: AnfNode) -> ModelError:
    return ModelError(
        f"nodata cannot be followed through the integers of {node.name!r}: export the model up to "
        "its scores and pass --argmax, or remove the input's nodata value"
    )
