"""Copying an example into a random graph: at other sizes, with near misses and extra users."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from ..errors import IRError
from ..ir import (
    AbstractTensor,
    AnfNode,
    CNode,
    FuncGraph,
    Parameter,
    Primitive,
    ValueNode,
    weight_of,
)
from ..ops import Foreign, Loop, OnnxOp, Pointwise
from .builder import Builder
from .layers import activation

Made = dict[AnfNode, AnfNode]
"""For each node of an example, its copy."""

_MOST_COPIES = 4
_BINARY = ("add", "sub", "mul", "maximum", "minimum")


def varied(b: Builder, example: FuncGraph, dtypes: Sequence[torch.dtype]) -> FuncGraph:
    """The example in one of the dtypes, with a larger batch and more rows if it can take them."""
    nodes = example.cnodes()
    if any(isinstance(node.callee, Foreign | OnnxOp | Loop | FuncGraph) for node in nodes):
        return example  # these state their types, rather than work them out
    dtype, growth = b.pick(dtypes), [b.integer(0, 2), 0, *(b.integer(0, 5) for _ in range(3))]

    def retyped(tensor: AbstractTensor, growth: Sequence[int]) -> AbstractTensor:
        more = [*growth, *[0] * tensor.rank] if tensor.rank > 2 else [0] * tensor.rank
        sizes = tuple(size + extra for size, extra in zip(tensor.sizes, more, strict=False))
        return AbstractTensor(dtype if tensor.dtype.is_floating_point else tensor.dtype, sizes)

    for amounts in (growth, ()):
        inputs = [Parameter(p.name, retyped(p.tensor, amounts)) for p in example.parameters]
        made: Made = dict(zip(example.parameters, inputs, strict=True))
        for weight, holder in example.weights().items():
            values = weight.load().to(retyped(holder.tensor, ()).dtype)
            made[holder] = Parameter.weight(holder.name, values)
        with contextlib.suppress(IRError):
            for node in nodes:
                made[node] = node.like(node.callee, [made.get(arg, arg) for arg in node.args])
            return FuncGraph(example.name, inputs, made.get(example.output, example.output))
    return example


def plant_in(b: Builder, example: FuncGraph, args: Sequence[AnfNode]) -> list[AnfNode]:
    """The results of a copy of the example on `args`, and of a few more with the same weights.

    Those are mostly near misses, since Hypothesis varies a single choice too seldom.
    Among the results may be inner nodes and their readers, which a pass must then leave alone.
    """
    outputs: list[AnfNode] = []
    for index in range(b.integer(1, _MOST_COPIES)):
        is_miss = not b.chance(5) if index else b.chance(4)
        made = _near_miss(b, example, args) if is_miss else _copy_but(b, example, args, None)
        results = [made.get(node, node) for node in example.outputs]
        inner = [made[n] for n in example.cnodes() if _is_float(n) and n not in example.outputs]
        if inner and b.chance(3):
            shared = b.pick(inner)
            outputs.append(activation(b, shared) if b.chance() else shared)
        outputs += results
        args = [activation(b, arg) if _is_float(arg) else arg for arg in args]
    return outputs


def _is_float(node: AnfNode) -> bool:
    return isinstance(node.abstract, AbstractTensor) and node.tensor.dtype.is_floating_point


def _near_miss(b: Builder, example: FuncGraph, args: Sequence[AnfNode]) -> Made:
    """A copy with one node changed, unless a node would then refuse its operands."""
    nodes = [node for node in example.cnodes() if _is_float(node) and node.args]
    if nodes:
        with contextlib.suppress(IRError, ValueError):
            return _copy_but(b, example, args, b.pick(nodes))
    return _copy_but(b, example, args, None)


def _copy_but(b: Builder, example: FuncGraph, args: Sequence[AnfNode], odd: CNode | None) -> Made:
    made: Made = dict(zip(example.parameters, args, strict=True))
    for node in example.cnodes():
        callee, operands = node.callee, [made.get(arg, arg) for arg in node.args]
        states_types = isinstance(callee, Foreign | OnnxOp | Loop | FuncGraph)
        if states_types and [x.abstract for x in operands] != [x.abstract for x in node.args]:
            raise IRError("the near miss has changed a type that is stated")
        if node is odd:
            miss = _other_operand if states_types else b.pick(_MISSES)
            callee, operands = miss(b, callee, operands)
        name = b.name(node.name.rstrip("0123456789_"))
        copy = made[node] = node.like(callee, operands)
        copy.name, copy.origins = name, (name,)
    return made


_Call = tuple[Any, list[AnfNode]]


def _other_operand(b: Builder, op: Any, args: list[AnfNode]) -> _Call:
    """Another number, a weight of the other sign, or a step before a tensor."""
    place = b.integer(0, len(args) - 1)
    old = new = args[place]
    if isinstance(old, ValueNode) and isinstance(number := old.value, int | float):
        new = ValueNode(b.pick((-number, number + 1, 0 * number, number / 2)))
    elif (weight := weight_of(old)) and _is_float(old):
        new = Parameter.weight(b.name("w"), -weight.load())
    elif _is_float(old):
        new = activation(b, old)
    return op, [*args[:place], new, *args[place + 1 :]]


def _other_order(b: Builder, op: Primitive, args: list[AnfNode]) -> _Call:
    if len(args) != 2 or not isinstance(op, Pointwise):
        return _other_operator(b, op, args)
    return op, args[::-1]


def _other_operator(b: Builder, op: Primitive, args: list[AnfNode]) -> _Call:
    """Another function, or another member of the family, as AvgPool is to MaxPool."""
    if isinstance(op, Pointwise):
        if len(args) == 2:
            return Pointwise(b.pick([fn for fn in _BINARY if fn != op.fn])), args
        other = activation(b, args[0])
        assert isinstance(other, CNode)
        return other.callee, list(other.args)
    family: Any = type(op).__mro__[1]
    # attrs makes each class twice, and the registry has the one that is in use.
    kin = [k for k in Primitive.registry.values() if k.__base__ is family and k is not type(op)]
    if kin and attrs.has(family):
        with contextlib.suppress(TypeError):
            return b.pick(kin)(**{f.name: getattr(op, f.name) for f in attrs.fields(family)}), args
    return _other_attribute(b, op, args)


def _other_attribute(b: Builder, op: Any, args: list[AnfNode]) -> _Call:
    if isinstance(op, Pointwise) and op.fn in ("add", "sub"):
        return Pointwise(op.fn, (("alpha", 2),)), args
    if isinstance(op, Pointwise) or not attrs.fields(type(op)):
        return _other_operand(b, op, args)
    name = b.pick(attrs.fields(type(op))).name
    return attrs.evolve(op, **{name: _nudged(b, getattr(op, name))}), args


def _nudged(b: Builder, value: Any) -> Any:
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value + 1
    if isinstance(value, tuple) and value:
        place = b.integer(0, len(value) - 1)
        return (*value[:place], _nudged(b, value[place]), *value[place + 1 :])
    return value


_MISSES: tuple[Callable[[Builder, Any, list[AnfNode]], _Call], ...] = (
    _other_operator,
    _other_attribute,
    _other_operand,
    _other_order,
)
