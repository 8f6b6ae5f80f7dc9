"""Cancels and merges operators that only move elements."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import ClassVar, cast

import attrs

from anfopt.analysis.shapes import Dims
from anfopt.analysis.spellings import (
    CONCATS,
    FEW,
    PERMUTES,
    RESHAPES,
    SLICES,
    axis_of,
    cuts_of,
    integers,
    is_reshape,
    listed,
    onnx_of,
    order_of,
)
from anfopt.ir import AnfNode, CNode, ShapeError
from anfopt.ops import Cast, Foreign, Permute, Pointwise, Regroup, Reshape, Slice
from anfopt.ops.foreign_onnx import Attribute, OnnxOp
from anfopt.passbase import PassContext, register_pass
from anfopt.pattern import Match, Rule, call, rule

from ..rewriting import RewritePass
from .shapes import shapes_of


@register_pass
@attrs.frozen
class MergeLayouts(RewritePass):
    """Cancel or merge consecutive transposes, reshapes, slices and concats."""

    name: ClassVar[str] = "merge_layouts"

    def rules(self, context: PassContext) -> Sequence[Rule]:
        return [_transposes, _transposes_around, _reshapes, _slices, _concats]


def _both_orders(m: Match) -> tuple[int, ...] | None:
    """The order of the axes after the transposes `inner` and then the matched one."""
    dims = shapes_of(m).dims(m.node)
    first, second = (
        order_of(n, None if dims is None else len(dims)) for n in (m.call("inner"), m.node)
    )
    if first is None or second is None or sorted(second) != list(range(len(first))):
        return None
    return tuple(first[axis] for axis in second)


@rule(call(PERMUTES, call(PERMUTES, "x", name="inner")), "transposes")
def _transposes(m: Match) -> AnfNode | None:
    order, inner = _both_orders(m), m.call("inner").callee
    if order is None or order == tuple(range(len(order))):
        return None if order is None else m["x"]
    if isinstance(inner, Permute):
        return m.node.like(Permute(order), [m["x"]], m.node.abstract)
    attributes = (Attribute("perm", "ints", order),)
    op = attrs.evolve(cast(OnnxOp, inner), attributes=attributes, result=m.node.abstract)
    return m.node.like(op, [m["x"]])


_BETWEEN = call((Pointwise, Cast), call(Permute, "x", name="inner"), ..., name="step", once=True)


@rule(call(Permute, _BETWEEN), "transposes")
def _transposes_around(m: Match) -> AnfNode | None:
    """Two that cancel, around an operator that treats every element alike."""
    step, order = m.call("step"), _both_orders(m)
    scalars = all(getattr(arg.abstract, "shape", ()) == () for arg in step.args[1:])
    if not scalars or order is None or order != tuple(range(len(order))):
        return None
    return step.like(step.callee, [m["x"], *step.args[1:]], m.node.abstract)


def _keeps_order(m: Match, node: CNode) -> bool:
    """Whether it is a reshape, or a transpose that moves only axes of one element."""
    if is_reshape(node):
        return True
    order = order_of(node)
    dims = shapes_of(m).dims(node.args[0]) if order else None
    if order is None or dims is None or len(dims) != len(order):
        return False
    moved = [axis for axis in order if dims[axis] != 1]
    return moved == sorted(moved)


_MOVES = (*RESHAPES, *PERMUTES)


@rule(call(_MOVES, call(_MOVES, "x", ..., name="inner"), ...), "reshapes")
def _reshapes(m: Match) -> AnfNode | None:
    node, inner, shapes = m.node, m.call("inner"), shapes_of(m)
    if not (_keeps_order(m, node) and _keeps_order(m, inner)):
        return None
    if shapes.dims(node) is not None and shapes.dims(node) == shapes.dims(m["x"]):
        return m["x"]
    if merged := reshaped(m, m["x"], [node, inner]):
        return merged
    op = node.callee
    if isinstance(op, Foreign):
        free = op.base_name in ("reshape", "view", "_unsafe_view")
    else:  # an extent of 0 copies the operand's, which would be another
        target = integers(node, "shape", 1) if node.type_name == "onnx.Reshape" else None
        free = target is not None and 0 not in target
    return node.like(op, [m["x"], *node.args[1:]], node.abstract) if free else None


def reshaped(m: Match, x: AnfNode, replaced: Sequence[CNode]) -> AnfNode | None:
    """One call that gives `x` the shape of the matched node and reads no computed shape."""
    node, shapes = m.node, shapes_of(m)
    source, dims = shapes.dims(x), shapes.dims(node)
    if dims is not None and node.tensor.is_static and x.tensor.is_static:
        fits = node.tensor.numel == x.tensor.numel
        return node.like(Reshape(node.tensor.sizes), [x]) if fits else None
    if any(isinstance(each.callee, Regroup) for each in replaced):
        with contextlib.suppress(ShapeError):
            regroup, ruled = Regroup.between(x.tensor.dims, node.tensor.dims)
            if not ruled:
                return node.like(regroup, [x], node.abstract)
    like = next(filter(None, map(onnx_of, replaced)), None)
    if like is None or dims is None or like.version < 5:
        return None

    def made(op_type: str, name: str, values: Sequence[int]) -> CNode:
        op = OnnxOp("", op_type, like.version, (), node.abstract)
        if name == "axes" and like.version < 13:
            axes = Attribute(name, "ints", tuple(values))
            return node.like(attrs.evolve(op, attributes=(axes,)), [x])
        return node.like(op, [x, listed(name, values)])

    if source is not None and (axes := _extra_ones(source, dims)):
        return made("Unsqueeze", "axes", axes)
    if source is not None and (axes := _extra_ones(dims, source)):
        return made("Squeeze", "axes", axes)
    target = [
        size if isinstance(size, int) else 0 if source and source[i : i + 1] == (size,) else -1
        for i, size in enumerate(dims)
    ]
    if target.count(-1) > 1 or 0 in dims:
        return None
    # The extent that is left open cannot be worked out for a tensor with no elements.
    if -1 in target and any(
        shapes.is_scarce(n) for n, t in zip(dims, target, strict=True) if not t
    ):
        return None
    return made("Reshape", "shape", target)


def _extra_ones(short: Dims, long: Dims) -> list[int]:
    """The axes of one element that `long` has besides those of `short`, if that is all."""
    axes: list[int] = []
    for axis, size in enumerate(long):
        if short[axis - len(axes) :][:1] != (size,):
            axes.append(axis)
    fits = len(long) - len(axes) == len(short) and all(long[axis] == 1 for axis in axes)
    return axes if fits else []


@rule(call(SLICES, call(SLICES, "x", ..., name="inner", once=True), ...), "slices")
def _slices(m: Match) -> AnfNode | None:
    node, inner = m.node, m.call("inner")
    a, b = inner.callee, node.callee
    if isinstance(a, Slice) and isinstance(b, Slice):
        rows = range(a.start, a.stop, a.step)[b.start : b.stop : b.step]
        if a.axis != b.axis:
            return None
        return node.like(Slice(a.axis, rows[0], rows[-1] + 1, rows.step), [m["x"]], node.abstract)
    like, dims = onnx_of(node) or onnx_of(inner), shapes_of(m).dims(node)
    first, second = cuts_of(inner), cuts_of(node)
    if like is None or like.version < 10 or not dims or not first or not second:
        return None
    axes, starts, stops, steps = zip(*first, *second, strict=True)
    if len({axis % len(dims) for axis in axes}) < len(axes):
        return None
    lists = map(listed, ("starts", "ends", "axes", "steps"), (starts, stops, axes, steps))
    return node.like(attrs.evolve(like, result=node.abstract), [m["x"], *lists])


@rule(call(CONCATS), "concats")
def _concats(m: Match) -> AnfNode | None:
    node = m.node
    args: list[AnfNode] = []
    for arg in node.args:
        nested = isinstance(arg, CNode) and arg.type_name == node.type_name and m.uses(arg) == 1
        if nested and axis_of(inner := cast(CNode, arg)) == axis_of(node):
            few = len(node.args) + len(args) + len(inner.args) <= FEW
            args += inner.args if few and not m.editor.is_frozen(inner) else [arg]
        elif not _is_empty(arg, axis_of(node)):
            args.append(arg)
    if not args or args == list(node.args):
        return None
    return node.like(node.callee, args, node.abstract)


def _is_empty(node: AnfNode, axis: int) -> bool:
    shape = getattr(node.abstract, "shape", None) or ()
    return -len(shape) <= axis < len(shape) and shape[axis] == 0
