"""The backend of `torch.compile(module, backend="anfopt", options={...})`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import fx, nn

from .errors import InputError
from .plans import Plans, Settings
from .suggest import did_you_mean


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are the keywords of `anfopt.compile`. Each shape is planned when it is first met.

    Dynamo passes weights and sizes as arguments, and may use one graph for several modules.
    """
    known = attrs.fields_dict(Settings)
    for name in (*(options or ()), *(["mode"] if mode else ())):
        if name not in known:
            hint = did_you_mean(name, known) or f"; its options are {', '.join(known)}"
            raise InputError(f"the anfopt backend has no option {name!r}{hint}")
    plans = Plans(Settings(**(options or {})))
    nodes = graph.graph.find_nodes(op="placeholder")
    roles = [_role(*pair) for pair in zip(nodes, example_inputs, strict=True)]
    if any(role == "weight" and _is_written(n) for n, role in zip(nodes, roles, strict=True)):
        raise InputError("anfopt is for inference, but the model updates its weights: call .eval()")

    def run(*args: Any) -> Any:
        values = [a.item() if role == "boxed" else a for a, role in zip(args, roles, strict=True)]

        def having(*wanted: str) -> list[Any]:
            return [value for value, role in zip(values, roles, strict=True) if role in wanted]

        numbers = repr(having("number", "boxed"))
        source = functools.partial(_Bound, graph, roles, values)
        return plans.call(source, having("weight"), numbers, having("input"), {})

    return run


def _is_written(node: fx.Node) -> bool:
    """Whether tracing changed the argument in place."""
    traced = node.meta.get("example_value")
    return isinstance(traced, torch.Tensor) and not traced.is_inference() and traced._version > 0


def _role(node: fx.Node, example: Any) -> str:
    """A "boxed" argument is a Python float that dynamo has wrapped in a tensor."""
    if not isinstance(example, torch.Tensor):
        return "number"
    if isinstance(example, nn.Parameter) or hasattr(example, "_dynamo_static_input_type"):
        return "weight"
    unwrapped = node.users and all(user.target == "item" for user in node.users)
    return "boxed" if unwrapped else "input"


class _Box(NamedTuple):
    value: float

    def item(self) -> float:
        return self.value


class _Bound(nn.Module):
    """A dynamo graph as a function of its inputs alone."""

    def __init__(self, graph: fx.GraphModule, roles: Sequence[str], values: Sequence[Any]) -> None:
        super().__init__()
        self.graph, self.roles = graph, roles
        for place, (role, value) in enumerate(zip(roles, values, strict=True)):
            if role == "weight":
                self.register_buffer(f"arg{place}", value.detach())
            elif role != "input":
                setattr(self, f"arg{place}", _Box(value) if role == "boxed" else value)

    def forward(self, *inputs: torch.Tensor) -> Any:
        rest = iter(inputs)
        args = [
            next(rest) if role == "input" else getattr(self, f"arg{place}")
            for place, role in enumerate(self.roles)
        ]
        return self.graph(*args)
