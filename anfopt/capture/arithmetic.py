"""The part of a dynamo graph that computes with Python numbers, which no plan holds."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import fx

from .tracing import SYMBOLIC, name_of


def numbers_in(graph: fx.Graph) -> dict[fx.Node, None]:
    """The nodes that are arithmetic on Python numbers alone. Dynamo boxes a float in a tensor."""
    found: dict[fx.Node, None] = {}
    for node in graph.nodes:
        is_tensor = isinstance(node.meta.get("example_value"), torch.Tensor)
        if node.op == "placeholder":
            is_number = not is_tensor or (
                bool(node.users) and all(name_of(user) == "item" for user in node.users)
            )
        else:
            operands = node.all_input_nodes
            is_scalar = isinstance(node.meta.get("example_value"), (int, float, *SYMBOLIC))
            is_number = is_scalar and bool(operands) and all(each in found for each in operands)
        if is_number:
            found[node] = None
    return found


def feeds_tensors(node: fx.Node, numbers: Collection[fx.Node]) -> bool:
    """Any other number, such as a count of calls, may change without a new plan."""
    return any(user not in numbers and user.op != "output" for user in node.users)


def evaluated(numbers: Collection[fx.Node], given: Mapping[fx.Node, Any]) -> dict[fx.Node, Any]:
    values: dict[fx.Node, Any] = {}
    for node in numbers:
        if node.op == "placeholder":
            values[node] = given[node]
            continue
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if isinstance(node.target, str):
            values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
        else:
            values[node] = node.target(*args, **kwargs)
    return values
