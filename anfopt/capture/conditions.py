"""Whether a graph that was captured on twins suits a call of other sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import sympy  # type: ignore[import-untyped]
import torch
from torch import fx
from torch.utils import _pytree as pytree

from ..errors import AnfoptError


class Unsuited(AnfoptError):
    """At these sizes the model's Python may go another way."""


def numbers_of(x: torch.Tensor) -> list[Any]:
    return [*x.shape, *x.stride(), x.storage_offset()]


class _Number(NamedTuple):
    """The symbol with this `serial` stands at `place` in the `numbers_of` a tensor."""

    place: int
    serial: int
    least: int
    most: float


class _Expected(NamedTuple):
    """Of one tensor. It has a `shape` if dynamo took that to be fixed."""

    rank: int
    numbers: list[_Number]
    shape: torch.Size | None


class Conditions:
    """`tests` and `ranges` speak of the symbols that the example values of `graph` have. The model
    has asked which of the nodes in `compared` are one and the same tensor.

    It is complete if each test can be decided from the graph's tensors.
    """

    def __init__(
        self,
        graph: fx.Graph,
        tests: Iterable[sympy.Basic],
        ranges: Mapping[sympy.Symbol, tuple[Any, Any]],
        compared: Iterable[fx.Node],
    ) -> None:
        self._serials = {symbol: serial for serial, symbol in enumerate(ranges)}
        self._bounds = [
            (int(least), int(most) if most.is_Integer else math.inf)
            for least, most in ranges.values()
        ]
        self._identities = {node: id(node.meta["example_value"]) for node in compared}
        self._expected: dict[fx.Node, list[_Expected | None]] = {}
        first: dict[int, fx.Node] = {}
        varying: set[fx.Node] = set()
        for node in graph.nodes:
            leaves = _leaves(node.meta.get("example_value"))
            found = [self._expected_of(x) if isinstance(x, torch.Tensor) else None for x in leaves]
            serials = [number.serial for each in found if each for number in each.numbers]
            if serials or any(isinstance(x, torch.SymInt) for x in leaves):
                varying.add(node)
            # An operator may hand back an operand of fixed size, but only at some sizes.
            if serials or (any(found) and not varying.isdisjoint(node.all_input_nodes)):
                self._expected[node] = found
                first |= {serial: node for serial in serials if serial not in first}
        self._tests: dict[fx.Node, list[sympy.Basic]] = {}
        self.is_complete = True
        for test in dict.fromkeys(tests):
            nodes = [first.get(self._serials.get(symbol, -1)) for symbol in test.free_symbols]
            if all(nodes):
                self._tests.setdefault(max(filter(None, nodes)), []).append(test)
            else:
                self.is_complete = False

    def _expected_of(self, x: torch.Tensor) -> _Expected:
        numbers = [
            _Number(place, serial, *self._bounds[serial])
            for place, n in enumerate(numbers_of(x))
            if isinstance(n, torch.SymInt)
            if (serial := self._serials.get(n.node._expr)) is not None
        ]
        is_fixed = all(type(n) is int for n in x.shape)
        return _Expected(x.dim(), numbers, x.shape if is_fixed else None)

    def checker(self) -> Callable[[fx.Node, Any], None]:
        """To be shown each node's value in turn. It raises Unsuited as soon as it can tell."""
        known: dict[int, int] = {}
        standing_for: dict[int, int] = {}

        def check(node: fx.Node, value: Any) -> None:
            if identity := self._identities.get(node):
                _require(standing_for.setdefault(identity, id(value)) == id(value))
                _require(standing_for.setdefault(id(value), identity) == identity)
            if node not in self._expected:
                return
            leaves = _leaves(value)
            _require(len(leaves) == len(self._expected[node]))
            for expected, x in zip(self._expected[node], leaves, strict=True):
                if expected is not None:
                    _require(isinstance(x, torch.Tensor) and x.dim() == expected.rank)
                    _require(expected.shape is None or expected.shape == x.shape)
                    numbers = numbers_of(x)
                    for place, serial, least, most in expected.numbers:
                        n = numbers[place]
                        is_in_range = type(n) is int and least <= n <= most
                        _require(is_in_range and known.setdefault(serial, n) == n)
            for test in self._tests.get(node, ()):
                values = {s: sympy.Integer(known[self._serials[s]]) for s in test.free_symbols}
                _require(test.xreplace(values).doit() is sympy.true)

        return check


def _leaves(value: Any) -> list[Any]:
    return [value] if isinstance(value, torch.Tensor) else pytree.tree_leaves(value)


def _require(holds: bool) -> None:
    if not holds:
        raise Unsuited("the graph was captured for other sizes")
