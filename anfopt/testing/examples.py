"""The examples that are planted in random graphs: given as they are, or built to fit a pattern.

A pattern names kinds of call, but not their attributes or weights. Those are borrowed from a node
of that kind which one of the random layers makes.
"""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from ..editor import Editor
from ..errors import InputError, IRError
from ..ir import (
    AbstractTensor,
    AnfNode,
    CNode,
    FuncGraph,
    FuncGraphManager,
    MakeTuple,
    Parameter,
    ValueNode,
    parse,
    toposort,
)
from ..ops import Op, Pointwise
from ..ops.functions import POINTWISE_FUNCTIONS
from ..pattern import Pattern, Rule, _Call, _Const, _Either, rewrite
from .builder import Builder
from .layers import LAYERS, activation

Plant: TypeAlias = FuncGraph | str | Pattern | Rule

_SEEDS = 200
"""How many examples a pattern has."""

_TRIES = 30
"""At a whole pattern. Each tries every layer once for each call."""

_FUNCTIONS = {Pointwise(fn).type_name: Pointwise(fn) for fn in sorted(POINTWISE_FUNCTIONS)}


def examples_of(plant: Plant, dims: Sequence[int]) -> Callable[[Builder], FuncGraph]:
    """What draws an example. Raises InputError for a pattern of which none can be built."""
    if isinstance(plant, str | FuncGraph):
        example = parse(plant) if isinstance(plant, str) else plant
        if not all(getattr(p.abstract, "is_static", False) for p in example.parameters):
            raise InputError("the inputs of an example to plant must be tensors of fixed shape")
        return lambda b: example
    if not isinstance(plant, Pattern | Rule):
        raise InputError(f"expected a graph, its text, a pattern or a rule to plant, not {plant!r}")
    pattern = plant.pattern if isinstance(plant, Rule) else plant
    build = functools.cache(functools.partial(_example, pattern, dims))
    if (first := build(0)) is None:
        raise InputError("no random layer fits the pattern to plant: give an example graph instead")
    return lambda b: build(b.integer(0, _SEEDS - 1)) or first


def _example(pattern: Pattern, dims: Sequence[int], seed: int) -> FuncGraph | None:
    b = Builder(random.Random(seed).randint)
    for _ in range(_TRIES):
        sizes = (1, b.integer(2, 4), *(b.integer(4, 8) for _ in range(b.pick(dims))))
        x = Parameter("x", AbstractTensor(torch.float32, sizes))
        with contextlib.suppress(IRError):
            graph = FuncGraph("example", [x], CNode(MakeTuple(), [_Fitter(b, x).node(pattern)]))
            if _holds(graph, pattern):
                return graph
    return None


def _holds(graph: FuncGraph, pattern: Pattern) -> bool:
    matches: list[Any] = []
    rewrite(Editor(FuncGraphManager(graph)), [Rule(pattern, matches.append, "")])
    return any(match.node is graph.outputs[0] for match in matches)


class _Fitter:
    """Builds the nodes of a pattern on `x`. Raises IRError where its choices do not work out."""

    def __init__(self, b: Builder, x: AnfNode) -> None:
        self.b, self.x = b, x
        self.named: dict[str, AnfNode] = {}
        self._is_read = False

    def node(self, pattern: Pattern | str) -> AnfNode:
        name = pattern if isinstance(pattern, str) else getattr(pattern, "name", None)
        if name in self.named:
            return self.named[name]
        node: AnfNode
        match pattern:
            case _Either(options):
                node = self.node(self.b.pick(options))
            case _Call():
                node = self._call(pattern)
            case _Const():
                node = self._constant(self.x)
            case _:
                node = self._tensor()
        return self.named.setdefault(name, node) if name else node

    def _tensor(self) -> AnfNode:
        """The input, and then others of its type."""
        node = activation(self.b, self.x) if self._is_read else self.x
        self._is_read = True
        return node

    def _constant(self, like: AnfNode) -> AnfNode:
        if self.b.chance():
            return ValueNode(self.b.pick((0.5, -1.5, 0.0, 1, 2, 3.0)))
        return self.b.weight(like, (*like.tensor.sizes[1:2], *[1] * (like.tensor.rank - 2)))

    def _call(self, pattern: _Call) -> CNode:
        given = [None if isinstance(p, _Const) else self.node(p) for p in pattern.operands]
        given = given or [self._tensor()]
        first = next(filter(None, given), self.x)
        for op, spare in self._donors(pattern, first):
            args = [own or other for own, other in zip(given, spare, strict=False)]
            args += [own or self._constant(first) for own in given[len(args) :]]
            args += spare[len(args) :] if pattern.more else ()
            with contextlib.suppress(IRError):
                node = self.b.add(
                    op, *(args[::-1] if pattern.commutes and self.b.chance() else args)
                )
                if pattern.admits(node) and (not pattern.where or pattern.where(node)):
                    return node
        raise IRError("no call fits")

    def _donors(self, pattern: _Call, x: AnfNode) -> Iterator[tuple[Op, Sequence[AnfNode]]]:
        """Operators that may be of the pattern's kind, each with operands that it could take."""
        functions = [_FUNCTIONS[kind] for kind in pattern.kinds if kind in _FUNCTIONS]
        if functions:
            op, low, high = self.b.pick(functions), ValueNode(-0.5), ValueNode(1.0)
            yield from ((op, args) for args in ([x], [x, self._constant(x)], [x, low, high]))
        if not isinstance(x.abstract, AbstractTensor) or not 3 <= x.tensor.rank <= 5:
            return
        layers, old = list(LAYERS.values()), set(toposort([x]))
        for index in self.b.order(len(layers)):
            self.b.tensors = [x]
            for node in toposort([layers[index](self.b, x)]):
                if node not in old and isinstance(node.callee, Op) and pattern.admits(node):
                    yield node.callee, node.args
