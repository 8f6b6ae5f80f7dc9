"""Whether a graph that was captured on twins suits a call of other sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import fx
from torch.utils import _pytree as pytree

from ..errors import AnfoptError


class Unsuited(AnfoptError):
    """At these sizes the model's Python may go another way."""


def numbers_of(x: torch.Tensor) -> list[Any]:
    return [*x.shape, *x.stride(), x.storage_offset()]


class Conditions:
    """`tests` and `ranges` speak of the symbols that the example values of `graph` have.

    It is complete if each test can be decided from the graph's tensors.
    """

    def __init__(
        self,
        graph: fx.Graph,
        tests: Iterable[sympy.Basic],
        ranges: Mapping[sympy.Symbol, tuple[Any, Any]],
    ) -> None:
        self._ranges = {
            symbol: (int(least), int(most) if most.is_Integer else math.inf)
            for symbol, (least, most) in ranges.items()
        }
        self._symbols: dict[fx.Node, list[list[sympy.Symbol | None] | None]] = {}
        first: dict[sympy.Symbol | None, fx.Node] = {}
        for node in graph.nodes:
            leaves = pytree.tree_leaves(node.meta.get("example_value"))
            found = [self._symbols_of(x) if isinstance(x, torch.Tensor) else None for x in leaves]
            if symbols := [symbol for each in found for symbol in each or () if symbol is not None]:
                self._symbols[node] = found
                first |= {symbol: node for symbol in symbols if symbol not in first}
        self._tests: dict[fx.Node, list[sympy.Basic]] = {}
        self.is_complete = True
        for test in dict.fromkeys(tests):
            if test.free_symbols <= first.keys():
                last = max(first[symbol] for symbol in test.free_symbols)
                self._tests.setdefault(last, []).append(test)
            else:
                self.is_complete = False

    def _symbols_of(self, x: torch.Tensor) -> list[sympy.Symbol | None]:
        exprs = (n.node._expr if isinstance(n, torch.SymInt) else None for n in numbers_of(x))
        return [expr if expr in self._ranges else None for expr in exprs]

    def checker(self) -> Callable[[fx.Node, Any], None]:
        """To be shown each node's value in turn. It raises Unsuited as soon as it can tell."""
        known: dict[sympy.Symbol, int] = {}

        def check(node: fx.Node, value: Any) -> None:
            if node not in self._symbols:
                return
            leaves = pytree.tree_leaves(value)
            _require(len(leaves) == len(self._symbols[node]))
            for symbols, x in zip(self._symbols[node], leaves, strict=True):
                if symbols is not None:
                    _require(isinstance(x, torch.Tensor) and 2 * x.dim() + 1 == len(symbols))
                    for symbol, n in zip(symbols, numbers_of(x), strict=True):
                        if symbol is not None:
                            least, most = self._ranges[symbol]
                            _require(type(n) is int and least <= n <= most)
                            _require(known.setdefault(symbol, n) == n)
            for test in self._tests.get(node, ()):
                values = {symbol: sympy.Integer(known[symbol]) for symbol in test.free_symbols}
                _require(test.xreplace(values).doit() is sympy.true)

        return check


def _require(holds: bool) -> None:
    if not holds:
        raise Unsuited("the graph was captured for other sizes")
