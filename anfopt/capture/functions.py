"""A custom `autograd.Function` as one operator, which runs whole with its own derivative."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from ..errors import ModelError
from ..ops.tracers import is_traced
from .markers import LIBRARY
from .tracing import name_of

_IN_PLACE = ("iadd", "isub", "imul", "itruediv", "ipow", "imod", "ifloordiv", "setitem")

_functions: list[Callable[[Sequence[torch.Tensor]], Any]] = []
"""Like the graphs that they come from, they are never forgotten."""


def written_by(node: fx.Node) -> fx.Node | None:
    """The operand that a call in dynamo's graph changes in place, if there is one."""
    name = name_of(node)
    writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    target = node.args[0] if writes or node.kwargs.get("inplace") else node.kwargs.get("out")
    return target if isinstance(target, fx.Node) else None


def applied(node: fx.Node, args: Sequence[Any], kwargs: Any) -> Any:
    """In a trace, the value of dynamo's call of a Function, whose forward graph is `args[0]`."""
    for inner in args[0].graph.nodes:
        if (target := written_by(inner)) and target.op == "placeholder":
            raise ModelError(f"an autograd.Function changes its operand with {name_of(inner)}")
    places = [place for place, x in enumerate(args) if isinstance(x, torch.Tensor)]
    others = [None if place in places else x for place, x in enumerate(args)]
    kind = args[places[0]].device.type
    casts = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    apply: Any = node.target

    def function(tensors: Sequence[torch.Tensor]) -> Any:
        given = dict(zip(places, tensors, strict=True))
        with torch.autocast(*casts):
            return apply(*itertools.starmap(given.get, enumerate(others)), **kwargs)

    _functions.append(function)
    made = iter(_function([args[place] for place in places], len(_functions) - 1))
    example = node.meta["example_value"]
    return pytree.tree_map_only(torch.Tensor, lambda _: next(made).clone(), example)


def _run(tensors: Sequence[torch.Tensor], number: int) -> list[torch.Tensor]:
    results = pytree.tree_leaves(_functions[number](tensors))
    return [y for y in results if isinstance(y, torch.Tensor)]


def _run_unless_traced(tensors: Sequence[torch.Tensor], number: int) -> Any:
    if not is_traced():
        return _run(tensors, number)
    with torch._C._AutoDispatchBelowAutograd():
        return _function(tensors, number)


LIBRARY.define("function(Tensor[] tensors, int number) -> Tensor[]")
LIBRARY.impl("function", _run, "CompositeExplicitAutograd")
LIBRARY.impl("function", _run_unless_traced, "Autograd")
torch.library.register_fake(
    "anfopt::function", lambda *args: list(map(torch.empty_like, _run(*args))), lib=LIBRARY
)
_function = torch.ops.anfopt.function.default
