"""Computing a node ahead: weights take the place of a call on constants."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..ir import (
    Abstract,
    AbstractScalar,
    AbstractTensor,
    AbstractTuple,
    AnfNode,
    CNode,
    MakeTuple,
    Parameter,
    ValueNode,
    Weight,
    compatible,
    graph_of,
    weight_of,
)
from ..ir.variables import Recipe, Variable, derived, peek
from .base import Op
from .foreign_onnx import OnnxOp

_FAULTS = (ArithmeticError, LookupError, RuntimeError, ValueError)
"""What operators raise for values that they cannot take, as an index that is out of range."""


def reads_constants(node: CNode) -> bool:
    """Whether weights and plain values alone decide the result."""
    plain = (weight_of(a) or (isinstance(a, ValueNode) and not graph_of(a)) for a in node.args)
    return isinstance(node.callee, Op) and all(plain) and node.callee.is_pure


def folded(
    node: CNode,
    fits: Callable[[Abstract], bool],
    evaluate_onnx: Callable[[Any, Sequence[Any]], Any] | None = None,
    name: str | None = None,
    compact: bool = False,
) -> AnfNode | None:
    """The value of a call on constants, if it can be computed and `fits` accepts its abstract.

    `evaluate_onnx` gives None for what it cannot compute or bound. Weights are named after the
    largest operand, unless `name` is given. With `compact`, they keep no larger tensor alive.
    A call that fails has no value: the fault is the model's to raise, if it ever runs that node.
    """
    if not reads_constants(node):
        return None
    op, wanted = node.callee, node.infer()
    evaluate = evaluate_onnx if isinstance(op, OnnxOp) else _lowered
    is_fixed = elements_in(wanted) < math.inf
    if evaluate is None or not (fits(wanted) if is_fixed else isinstance(op, OnnxOp)):
        return None
    folding = Folding(Recipe(_evaluated, evaluate, op, compact), node.args)
    try:
        value = folding.value()
    except _FAULTS:
        return None
    weights = [arg for arg in node.args if weight_of(arg)]
    if isinstance(wanted, AbstractScalar):
        varies = any(isinstance(weight_of(weight), Variable) for weight in weights)
        return ValueNode(value) if isinstance(value, int | float) and not varies else None
    if not all(isinstance(t, torch.Tensor) and t.layout == torch.strided for t in _tensors(value)):
        return None
    items = tuple(map(AbstractTensor.of, _tensors(value)))
    found = AbstractTuple(items) if isinstance(value, list) else items[0]
    if not (compatible(found, wanted) and fits(found)):
        return None  # under autocast, say
    if name is None:
        name = max(weights, key=lambda w: w.abstract.nbytes).name if weights else "constant"
    made = [Parameter.weight(name, weight) for weight in folding.weights(value)]
    return node.like(MakeTuple(), made) if isinstance(value, list) else made[0]


def fault_of(node: CNode) -> Exception | None:
    """What a call on constants raises in torch, where its result would be a single number."""
    op = node.callee
    if reads_constants(node) and not isinstance(op, OnnxOp) and elements_in(node.abstract) == 1:
        try:
            Folding(Recipe(_evaluated, _lowered, op, False), node.args).value()
        except _FAULTS as error:
            return error
    return None


def elements_in(abstract: Abstract) -> float:
    """How many numbers a value holds; infinity where that is not known."""
    if isinstance(abstract, AbstractTuple):
        return sum(map(elements_in, abstract.items))
    if isinstance(abstract, AbstractTensor) and abstract.is_static:
        return abstract.numel
    return 1 if isinstance(abstract, AbstractScalar) else math.inf


def _lowered(op: Any, operands: Sequence[Any]) -> Any:
    return op.lower(*operands)


def _evaluated(evaluate: Callable[..., Any], op: Op, compact: bool, operands: list[Any]) -> Any:
    return _plain(evaluate(op, operands), compact)


def _plain(value: Any, compact: bool) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(item, compact) for item in value]
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return value
    value = value.resolve_conj().resolve_neg()
    return value.clone(memory_format=torch.contiguous_format) if compact else value


class Folding:
    """`compute`, applied to a list of weights and plain values. It gives a tensor or several."""

    def __init__(self, compute: Recipe, args: Sequence[AnfNode]) -> None:
        self._sources = [weight for arg in args if (weight := weight_of(arg))]
        operands = (Weight if weight_of(arg) else getattr(arg, "value", None) for arg in args)
        self._recipe = Recipe(_result, compute, tuple(operands))

    def value(self) -> Any:
        return self._recipe(*map(peek, self._sources))

    def weights(self, value: Any) -> list[Weight]:
        """A weight for each tensor of `value`, which is what `self.value()` gave."""
        return [
            derived(tensor, Recipe(_item, index, self._recipe), self._sources)
            for index, tensor in enumerate(_tensors(value))
        ]


def _result(compute: Recipe, operands: Sequence[Any], *values: torch.Tensor) -> Any:
    """Among `operands`, the class Weight stands for the next of `values`."""
    rest = iter(values)
    with torch.no_grad():
        return compute([next(rest) if x is Weight else x for x in operands])


def _item(index: int, recipe: Recipe, *values: torch.Tensor) -> torch.Tensor:
    return _tensors(recipe(*values))[index]


def _tensors(value: Any) -> Sequence[torch.Tensor]:
    return value if isinstance(value, tuple | list) else [value]
