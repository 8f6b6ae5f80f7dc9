"""Weights whose values may change after a graph has been planned.

A pass that makes a weight from others says how, with `derived`, and the result follows its
sources. What else it relies on is a *condition*, without which the graph does not hold: a test that
it made with `passes`, or the very value if it loaded a variable.

Before a graph runs, its variables are *settled* at their present values. Graphs that derive a
weight alike get the same settled one, so whatever is packed for one of them serves them all.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from .abstract import AbstractTensor
from .manager import FuncGraphManager
from .node import FuncGraph, Parameter, weight_of
from .weight import Weight

T = TypeVar("T")

_MOST_COMPARED = 1 << 14
"""A constant of up to this many numbers is known by them: each graph has a copy of its own."""


class Outdated(Exception):
    """The variables have taken values that the graph was not made for."""


class Recipe(functools.partial[Any]):
    """A function with its first arguments. Unlike a partial, it equals another of the same."""

    def _key(self) -> Hashable:
        return self.func, self.args, repr(self)  # the text tells 1 from 1.0, and 0.0 from -0.0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


class _Derivable(Weight):
    """A model's own tensor or, with `sources`, what `recipe` makes of their values."""

    def __init__(
        self,
        abstract: AbstractTensor,
        load: Callable[[], torch.Tensor],
        recipe: Recipe | None = None,
        sources: Sequence[Weight] = (),
    ) -> None:
        super().__init__(abstract, load)
        self.recipe, self.sources = recipe, tuple(sources)


class Settled(_Derivable):
    """One state of a variable. A derived one keeps no value, so a packed copy is the only one."""


class Variable(_Derivable):
    """A weight of a planned graph that follows the model's."""

    def __init__(self, abstract: AbstractTensor, family: Variables, *derivation: Any) -> None:
        super().__init__(abstract, self._pinned, *derivation)
        self.family = family

    def _pinned(self) -> torch.Tensor:
        value = peek(self).clone()
        self.family.conditions.append((value.equal, self))
        return value


class Variables:
    """The variables of one graph. `values` has the present state of each that has no sources."""

    def __init__(self) -> None:
        self.values: dict[Weight, Weight] = {}
        self.conditions: list[tuple[Callable[[torch.Tensor], bool], Variable]] = []
        self.derived = weakref.WeakValueDictionary[Hashable, Variable]()
        """Plans for several sizes get one variable for what they derive alike."""

    def add(self, value: torch.Tensor) -> Variable:
        variable = Variable(AbstractTensor.of(value), self)
        self.values[variable] = Settled.of(value)
        return variable

    def check_conditions(self) -> None:
        if not all(test(peek(variable)) for test, variable in self.conditions):
            raise Outdated


def derived(
    value: torch.Tensor | AbstractTensor, recipe: Recipe, sources: Sequence[Weight]
) -> Weight:
    """The weight that `recipe` makes of the values of `sources`. At present that is `value`.

    Given only its type, it is not computed before it has to be. The recipe raises Outdated for
    values that it does not suit.
    """
    abstract = value if isinstance(value, AbstractTensor) else AbstractTensor.of(value)
    for source in sources:
        if isinstance(source, Variable):
            made = Variable(abstract, source.family, recipe, sources)
            return source.family.derived.setdefault((recipe, *sources), made)
    if any(isinstance(source, Settled) for source in sources):
        return _shared(recipe, sources, abstract)
    return Weight.of(recipe(*_values(sources)) if isinstance(value, AbstractTensor) else value)


def passes(test: Callable[[torch.Tensor], bool], weight: Weight) -> bool:
    """Whether the value passes `test`, which it must then go on doing."""
    passed = test(peek(weight))
    if passed and isinstance(weight, Variable) and (test, weight) not in weight.family.conditions:
        weight.family.conditions.append((test, weight))
    return passed


def peek(weight: Weight) -> torch.Tensor:
    """The present value, for one who passes it to `derived` and decides nothing else by it."""
    return _values([weight])[0]


def settled(graph: FuncGraph) -> FuncGraph:
    """`graph` with the present state of each variable in its place."""
    variables = [weight for weight in graph.weights() if isinstance(weight, Variable)]
    if not variables:
        return graph
    states = _upwards([*variables], _state, _shared)
    return with_weights(graph.clone(), dict(zip(variables, states, strict=True)))


def with_weights(graph: FuncGraph, new: Mapping[Weight, Weight]) -> FuncGraph:
    """`graph`, edited to read the `new` weight in the place of each old one."""
    nodes = {
        old: Parameter.weight(node.name, new[old])
        for old, node in graph.weights().items()
        if old in new
    }
    manager = FuncGraphManager(graph)
    for node in list(manager.node_users):
        if (weight := weight_of(node)) and weight in nodes:
            manager.replace(node, nodes[weight])
    return manager.root


_derived: weakref.WeakValueDictionary[Hashable, Settled] = weakref.WeakValueDictionary()


def _shared(recipe: Recipe, sources: Sequence[Weight], abstract: AbstractTensor) -> Weight:
    """The one settled weight that is made in this way."""
    made = Settled(abstract, lambda: recipe(*_values(sources)), recipe, sources)
    return _derived.setdefault((recipe, *map(_identity, sources)), made)


def _identity(weight: Weight) -> Hashable:
    if isinstance(weight, Settled) or weight.abstract.numel > _MOST_COMPARED:
        return weight
    return weight.abstract, repr(weight.load().tolist())


def _state(weight: Weight) -> Weight:
    return weight.family.values[weight] if isinstance(weight, Variable) else weight


def _values(weights: Sequence[Weight]) -> list[torch.Tensor]:
    with torch.no_grad():
        return _upwards(weights, lambda root: _state(root).load(), lambda f, given, _: f(*given))


def _upwards(
    weights: Sequence[Weight],
    for_root: Callable[[Weight], T],
    for_derived: Callable[[Recipe, list[T], AbstractTensor], T],
) -> list[T]:
    """A result for each weight, from those for its sources. Each is visited once, at any depth."""
    known: dict[Weight, T] = {}
    stack = list(weights)
    while stack:
        top = stack[-1]
        if top in known:
            stack.pop()
        elif not isinstance(top, _Derivable) or top.recipe is None:
            known[top] = for_root(top)
        elif missing := [source for source in top.sources if source not in known]:
            stack += missing
        else:
            given = [known[source] for source in top.sources]
            known[top] = for_derived(top.recipe, given, top.abstract)
    return [known[weight] for weight in weights]
