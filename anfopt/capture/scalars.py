"""Capturing a model whose sizes follow from whole numbers that it keeps in tensors.

Dynamo would break its graph wherever such a number is asked for. Here each is a constant in the
graph, under a guard on its value, and a branch on what follows from constants is taken.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo import config
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy

from ..formats.pt2.scalars import Scalar
from .dynamo import guard_on
from .unsized import NeedsSizes

_ASKS_TRUTH = re.compile(r"POP_JUMP_(\w+_)?IF_(TRUE|FALSE)|TO_BOOL")
"""The instructions that use up a value for its truth, in any version of Python."""


@contextlib.contextmanager
def known(scalars: Sequence[Scalar]) -> Iterator[None]:
    """Around dynamo's conversion of one frame, which holds its lock. It is for fixed sizes."""
    tensors = {id(scalar.tensor) for scalar in scalars}
    wrap, step = VariableBuilder._wrap, InstructionTranslatorBase.step
    constants: dict[int, Any] = {}

    def wrapped(builder: Any, x: Any) -> Any:
        if id(x) not in tensors:
            return wrap(builder, x)
        install_guard(builder.source.make_guard(GuardBuilder.ID_MATCH))
        if id(x) not in constants:
            value, like = x.item(), {"dtype": x.dtype, "device": x.device}
            guard_on(lambda: bool(x.item() == value), f"{builder.source.name} is {value}")
            made = builder.tx.output.create_proxy("call_function", torch.tensor, (value,), like)
            made.node.meta[__name__] = True
            constants[id(x)] = wrap_fx_proxy(builder.tx, made)
        return constants[id(x)]

    def stepped(tx: Any) -> Any:
        at = tx.instruction_pointer
        if at is not None and _ASKS_TRUTH.fullmatch(tx.instructions[at].opname):
            test = tx.stack[-1].realize()
            if type(test) is TensorVariable and (value := _value(test.as_proxy().node)) is not None:
                tx.stack[-1] = ConstantVariable.create(bool(value))
        return step(tx)

    with (
        config.patch(automatic_dynamic_shapes=False),
        mock.patch.object(VariableBuilder, "_wrap", wrapped),
        mock.patch.object(InstructionTranslatorBase, "step", stepped),
    ):
        yield


def only_reading(backend: Callable[..., Any]) -> Callable[..., Any]:
    """`backend`, for graphs that read scalars and change none: a write would go to the constant."""

    def checked(graph: fx.GraphModule, examples: Sequence[Any]) -> Any:
        read = [node for node in graph.graph.nodes if node.meta.get(__name__)]
        if not read:
            raise NeedsSizes("no whole number that the model keeps is read")
        is_written = any(node.meta["example_value"]._version for node in read)
        results = graph.graph.output_node().all_input_nodes
        if is_written or any(_value(node) is not None for node in results):
            raise NeedsSizes("a whole number that the model keeps may change")
        return backend(graph, examples)

    return checked


def _value(node: fx.Node) -> torch.Tensor | None:
    """The one number that a node makes, if constants and sizes alone decide it."""
    value = getattr(node.meta.get("example_value"), "constant", None)
    return value if value is not None and value.numel() == 1 else None
