"""Weights whose values may change after a graph has been planned.

A pass that makes a weight from others says how, with `derived`, and the result follows its
sources. What else it relies on is a *condition*, without which the graph does not hold: a test that
it made with `passes`, or the very value if it loaded a variable.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from .abstract import AbstractTensor
from .manager import FuncGraphManager
from .node import FuncGraph, Parameter, weight_of
from .weight import Weight


class Outdated(Exception):
    """The variables have taken values that the graph was not made for."""


class Variables:
    """The variables of one graph. `values` has the present value of each that has no sources."""

    def __init__(self) -> None:
        self.values: dict[Weight, torch.Tensor] = {}
        self.conditions: list[tuple[Callable[[torch.Tensor], bool], Variable]] = []

    def add(self, value: torch.Tensor) -> Variable:
        variable = Variable(AbstractTensor.of(value), self)
        self.values[variable] = value.detach()
        return variable

    def check_conditions(self) -> None:
        if not all(test(peek(variable)) for test, variable in self.conditions):
            raise Outdated


class Variable(Weight):
    """A model's own tensor or, with `sources`, what `recipe` makes of their values."""

    __slots__ = ("family", "recipe", "sources")

    def __init__(
        self,
        abstract: AbstractTensor,
        family: Variables,
        recipe: Callable[..., torch.Tensor] | None = None,
        sources: Sequence[Weight] = (),
    ) -> None:
        super().__init__(abstract, self._pinned)
        self.family, self.recipe, self.sources = family, recipe, tuple(sources)

    def _pinned(self) -> torch.Tensor:
        value = peek(self).clone()
        self.family.conditions.append((value.equal, self))
        return value


def derived(
    value: torch.Tensor, recipe: Callable[..., torch.Tensor], sources: Sequence[Weight]
) -> Weight:
    """The weight that `recipe` makes of the values of `sources`. At present that is `value`.

    The recipe raises Outdated for values that it does not suit.
    """
    for source in sources:
        if isinstance(source, Variable):
            return Variable(AbstractTensor.of(value), source.family, recipe, sources)
    return Weight.of(value)


def passes(test: Callable[[torch.Tensor], bool], weight: Weight) -> bool:
    """Whether the value passes `test`, which it must then go on doing."""
    passed = test(peek(weight))
    if passed and isinstance(weight, Variable):
        weight.family.conditions.append((test, weight))
    return passed


def peek(weight: Weight) -> torch.Tensor:
    """The present value, for one who passes it to `derived` and decides nothing else by it."""
    return _value(weight, weight.family.values) if isinstance(weight, Variable) else weight.load()


def settled(graph: FuncGraph) -> FuncGraph:
    """`graph` with an ordinary weight for each variable, which keeps its present sources."""
    variables = {w: node for w, node in graph.weights().items() if isinstance(w, Variable)}
    if not variables:
        return graph
    values = dict(next(iter(variables)).family.values)
    fixed = {
        variable: Parameter.weight(
            node.name, Weight(variable.abstract, functools.partial(_value, variable, values))
        )
        for variable, node in variables.items()
    }
    manager = FuncGraphManager(graph.clone())
    for node in list(manager.node_users):
        if isinstance(weight := weight_of(node), Variable):
            manager.replace(node, fixed[weight])
    return manager.root


def _value(weight: Weight, given: dict[Weight, torch.Tensor]) -> torch.Tensor:
    """Computes each source once, and keeps none: a packed weight is then the only copy."""
    known: dict[Weight, torch.Tensor] = {}
    stack = [weight]
    while stack:
        top = stack[-1]
        if top in known:
            stack.pop()
        elif not isinstance(top, Variable):
            known[top] = top.load()
        elif top.recipe is None:
            known[top] = given[top]
        elif missing := [source for source in top.sources if source not in known]:
            stack += missing
        else:
            with torch.no_grad():
                known[top] = top.recipe(*(known[source] for source in top.sources))
    return known[weight]
