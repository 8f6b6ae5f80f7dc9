"""The ATen calls that a primitive or a composite operator makes, found on meta tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...errors import ModelError
from ...ir import Abstract, AbstractScalar, AbstractTensor, AbstractTuple
from ...ops import Foreign, Op
from ...ops.foreign import Literal, Operand, mapped

STAND_INS = (720, 1440)
"""Two values for every dynamic extent. What differs between the two runs is dynamic too."""

_RECURRENT = ("gru", "lstm", "rnn_relu", "rnn_tanh")
"""These would make calls for every step of their sequence."""


class Recipe(NamedTuple):
    """Operands count the primitive's own, then the tensors that the steps make, in turn."""

    steps: list[Foreign]
    output: Any


class _Recorder(TorchDispatchMode):
    def __init__(self, operands: Sequence[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.values = list(operands)
        self.steps: list[Foreign] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper would import the whole compiler

    def template(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return Operand(max(i for i, value in enumerate(self.values) if value is item))
        if isinstance(item, torch.device):
            return Literal("device", "cpu")
        if isinstance(item, torch.layout | torch.memory_format):
            return Literal(type(item).__name__, str(item).removeprefix("torch."))
        return item

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        many = isinstance(result, tuple | list)
        items = tuple(map(AbstractTensor.of, result if many else [result]))
        positional, keywords = mapped((args, list((kwargs or {}).items())), self.template)
        abstract = AbstractTuple(items) if many else items[0]
        self.steps.append(Foreign(func.namespace, func.__name__, positional, keywords, abstract))
        self.values += result if many else [result]
        return result


def recipe(op: Op, operands: Sequence[Any]) -> Recipe:
    """How `op` computes on these operands, each an abstract or a constant."""
    if any(isinstance(operand, AbstractScalar) for operand in operands):
        raise ModelError("it takes a number that is computed at run time")
    first = _recorded(op.lower, operands, STAND_INS[0])
    if all(t.is_static for t in operands if isinstance(t, AbstractTensor)):
        return first
    second = _recorded(op.lower, operands, STAND_INS[1])
    calls = [[(s.name, s.args, s.kwargs) for s in run.steps] for run in (first, second)]
    if calls[0] != calls[1]:
        raise ModelError("it needs fixed sizes; give them with --shape")
    pairs = zip(first.steps, second.steps, strict=True)
    steps = [attrs.evolve(a, result=_common(a.result, b.result)) for a, b in pairs]
    return Recipe(steps, first.output)


def decomposition(op: Foreign, operands: Sequence[Abstract]) -> Recipe | None:
    """The calls that torch itself makes for an operator that has no kernel of its own."""

    def decomposed(*values: Any) -> Any:
        args, kwargs = mapped(
            (op.args, op.kwargs),
            lambda item: values[item.index] if isinstance(item, Operand) else _value(item),
            list,
        )
        return op.function.decompose(*args, **dict(kwargs))

    fixed = all(isinstance(each, AbstractTensor) and each.is_static for each in operands)
    if not (operands and fixed and op.is_pure) or op.base_name in _RECURRENT:
        return None
    try:
        found = _recorded(decomposed, operands, 0)
    except Exception:  # it reads values, which meta tensors lack, or makes more than tensors
        return None
    if found.output is NotImplemented or any("empty" in step.base_name for step in found.steps):
        return None  # what fills an empty tensor need not be a call that is seen here
    return found


def _value(item: Any) -> Any:
    return item.value if isinstance(item, Literal) else item


def _recorded(function: Callable[..., Any], operands: Sequence[Any], stand_in: int) -> Recipe:
    # In inference mode, operators such as conv2d reach the recorder before they are decomposed.
    with torch.inference_mode():
        values = [
            torch.empty(
                [n if isinstance(n, int) else stand_in for n in t.dims],
                dtype=t.dtype,
                device="meta",
            )
            if isinstance(t, AbstractTensor)
            else t
            for t in operands
        ]
        recorder = _Recorder(values)
        with recorder:
            result = function(*values)
    return Recipe(recorder.steps, mapped(result, recorder.template))


def _common(a: Abstract, b: Abstract) -> Abstract:
    if isinstance(a, AbstractTuple) and isinstance(b, AbstractTuple):
        return AbstractTuple(tuple(map(_common, a.items, b.items)))
    assert isinstance(a, AbstractTensor) and isinstance(b, AbstractTensor)
    dims = (m if m == n else None for m, n in zip(a.dims, b.dims, strict=True))
    return AbstractTensor(a.dtype, tuple(dims))
