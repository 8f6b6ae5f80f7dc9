"""Text to graph."""

from __future__ import annotations

import functools
import json
import math
import re
import zlib
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from .abstract import Abstract, AbstractTensor, AbstractTuple, compatible
from .errors import AnfoptError
from .limits import MAX_DEPTH, MAX_TUPLE_ITEMS, require_small_tensor
from .node import AnfNode, CNode, FuncGraph, Parameter, ValueNode
from .origins import SPLIT_MARK
from .primitive import MakeTuple, Primitive, Return
from .printer import type_text
from .reader import Reader, hint, shown
from .syntax import VERSION, weight_key
from .weight import Weight

T = TypeVar("T")
_Label = tuple[str, int]


def parse(text: str, weights: Mapping[str, Weight] | None = None) -> FuncGraph:
    """The last graph of a text, verified. Raises ParseError with the line and column.

    `weights` has the keys that `weight_names` gives. Without it, each declared weight gets
    random values that depend only on its key and type.
    """
    return _Parser(text, weights).module()


def _random_weight(key: str, abstract: AbstractTensor) -> Weight:
    """Vectors are positive, so they can be variances; filters keep the scale of their input."""

    @functools.cache
    def load() -> torch.Tensor:
        seed = zlib.crc32(key.encode(errors="surrogatepass"))
        generator, sizes = torch.Generator().manual_seed(seed), abstract.sizes
        if not (abstract.dtype.is_floating_point or abstract.dtype.is_complex):
            return torch.randint(2, sizes, generator=generator).to(abstract.dtype)
        if len(sizes) < 2:
            return (torch.rand(sizes, generator=generator) + 0.5).to(abstract.dtype)
        values = torch.randn(sizes, generator=generator) / math.sqrt(math.prod(sizes[1:]) or 1)
        return values.to(abstract.dtype)

    return Weight(abstract, load)


def _has_split_name(node: CNode) -> bool:
    """Whether the name has the mark more often than the source's own name, which may have it."""
    own = node.origins[0] if node.origins else ""
    return node.name.count(SPLIT_MARK) > (own.count(SPLIT_MARK) if own in node.name else 0)


class _Parser(Reader):
    def __init__(self, text: str, stored: Mapping[str, Weight] | None) -> None:
        super().__init__(text)
        self._stored, self._version = stored, VERSION
        self._weights: dict[_Label, Parameter] = {}
        self._graphs: dict[_Label, FuncGraph] = {}
        self._nodes: dict[_Label, AnfNode] = {}
        self._depths: dict[FuncGraph, int] = {}
        self._depth = 0
        self._tuples: dict[int, tuple[Abstract, int, int]] = {}

    def module(self) -> FuncGraph:
        if self.accept("anf"):
            if not self.token.isdecimal():
                self.expected("a version number")
            if self.token not in map(str, range(1, VERSION + 1)):
                self.fail(f"this is version {self.token[:9]}; anfopt reads 1 to {VERSION}")
            self._version = int(self.token)
            self.take()
        while self.token or not self._graphs:
            if self.accept("weight"):
                self._weight()
            elif self.accept("graph"):
                self._graph()
            else:
                self.expected("'graph' or 'weight'")
        return next(reversed(self._graphs.values()))

    def _label(self, sigil: str) -> _Label:
        """The name and count that the next token spells."""
        token = self.token
        if len(token) < 2 or token[0] != sigil:
            self.expected(f"a name that starts with {sigil!r}")
        name, count = token[1:], "1"
        if "~" in name and not name.endswith('"'):
            name, _, count = name.rpartition("~")
        return self.unquote(name) if name[0] == '"' else name, int(count)

    def _new(self, sigil: str, scope: Mapping[_Label, object]) -> _Label:
        label = self._label(sigil)
        if label in scope:
            self.fail(f"{shown(self.token)} is defined twice")
        self.take()
        return label

    def _known(self, sigil: str, scope: Mapping[_Label, T]) -> T:
        label = self._label(sigil)
        if label not in scope:
            near = hint(self.token, (sigil + weight_key(*other) for other in scope))
            self.fail(f"{shown(self.token)} is not defined above{near}")
        self.take()
        return scope[label]

    def _weight(self) -> None:
        mark, label = self.mark, self._new("@", self._weights)
        if self.accept("="):
            twin = self._known("@", self._weights)
            self._weights[label] = Parameter(label[0], twin.abstract, twin.default)
            return
        self.expect(":")
        key, abstract = weight_key(*label), self.abstract()
        if not isinstance(abstract, AbstractTensor) or not abstract.is_static:
            self.fail("a weight must be a tensor of fixed shape", mark)
        weight = _random_weight(key, abstract) if self._stored is None else self._stored.get(key)
        if weight is None:
            self.fail(f"weight {shown(key)} is not among the stored weights", mark)
        if weight.abstract != abstract:
            declared, stored = type_text(abstract), type_text(weight.abstract)
            self.fail(f"weight {shown(key)} is declared {declared}, but stored as {stored}", mark)
        self._weights[label] = Parameter.weight(label[0], weight)

    def _graph(self) -> None:
        label = self._new("$", self._graphs)
        self._nodes, self._depth = {}, 0
        parameters = []
        self.expect("(")
        for _ in self.items(")"):
            name = self._new("%", self._nodes)
            self.expect(":")
            parameters.append(Parameter(name[0], self.abstract()))
            self._nodes[name] = parameters[-1]
        self.expect("{")
        attrs = self._attrs() if self.token.startswith("attrs") else None
        while not self.accept("return"):
            if not self.token.startswith("%"):
                self.expected("'%name = ...' or 'return'")
            self._statement()
        mark = self.mark
        if self.accept("("):
            output: AnfNode = self._call(MakeTuple(), self._operands(), None, mark)
        else:
            output = self._operand()
        self.expect("}")
        graph = self._graphs[label] = FuncGraph(label[0], parameters, output, attrs)
        self._depths[graph] = self._depth + 1

    def _attrs(self) -> dict[str, Any]:
        text = self.token.removeprefix("attrs").lstrip()
        if not text.startswith("{"):
            self.expected("'attrs {...}' on one line")
        try:
            attrs, end = json.JSONDecoder().raw_decode(text)
        except (ValueError, RecursionError) as error:
            self.fail(f"attrs must be a JSON object on one line: {getattr(error, 'msg', error)}")
        if text[end:].lstrip()[:1] not in ("", "#"):
            self.fail("attrs must be alone on their line")
        self.take()
        return dict(attrs)

    def _statement(self) -> None:
        label = self._new("%", self._nodes)
        self.expect("=")
        mark = self.mark
        callee = getattr(self._operand(), "value", None)
        if not isinstance(callee, Primitive | FuncGraph) or isinstance(callee, Return):
            self.fail("expected an operator or a graph to call", mark)
        self.expect("(")
        args = self._operands()
        node = self._call(callee, args, self.abstract() if self.accept(":") else None, mark)
        node.name, node.origins = label[0], (label[0],)
        if self.accept("from"):
            listed = self.items(")") if self.accept("(") else [None]
            node.origins = tuple([self.string() for _ in listed])
        if self.accept("on"):
            node.device = self.string()
        node.is_split = _has_split_name(node) if self._version == 1 else self.accept("split")
        self._nodes[label] = node

    def _operands(self) -> list[AnfNode]:
        return [self._operand() for _ in self.items(")")]

    def _operand(self) -> AnfNode:
        mark, sigil = self.mark, self.token[:1]
        if sigil == "%":
            return self._known("%", self._nodes)
        if sigil == "@":
            return self._known("@", self._weights)
        if sigil == "$":
            graph = self._known("$", self._graphs)
            self._depth = max(self._depth, self._depths[graph])
            if self._depth > MAX_DEPTH:
                self.fail(f"graphs call each other more than {MAX_DEPTH} deep", mark)
            return ValueNode(graph)
        value = self.value()
        if not isinstance(value, Primitive | bool | int | float | str | None):
            self.fail("an operand is a name, a number, a string, true, false or none", mark)
        return ValueNode(value)

    def _call(
        self,
        callee: Primitive | FuncGraph,
        args: list[AnfNode],
        declared: Abstract | None,
        mark: re.Match[str],
    ) -> CNode:
        inputs = [arg.abstract for arg in args]
        try:
            if isinstance(callee, Primitive):
                inferred = callee.infer(inputs)
                callee.check(args)
            else:
                callee.check_call(inputs)
                inferred = callee.output.abstract
            require_small_tensor("its result", inferred)
            node = CNode(callee, args, abstract=declared or inferred)
        except AnfoptError as error:
            self.fail(f"{mark[1][:60]}: {error}", mark)
        except Exception as error:  # a shape rule, perhaps a plugin's, met what it did not expect
            self.fail(f"{mark[1][:60]} cannot take these attributes and operands: {error!r}", mark)
        depth, items = self._measure(inferred)
        if depth > MAX_DEPTH or items > MAX_TUPLE_ITEMS:
            self.fail(f"a tuple is over {MAX_DEPTH} deep or {MAX_TUPLE_ITEMS:,} items long", mark)
        if declared is not None and not compatible(declared, inferred):
            self.fail(f"the result is {type_text(inferred)}, not {type_text(declared)}", mark)
        return node

    def _measure(self, abstract: Abstract) -> tuple[int, int]:
        """The depth and size of a type. A few lines can double a tuple many times over."""
        if not isinstance(abstract, AbstractTuple):
            return 0, 1
        if id(abstract) not in self._tuples:
            depths, sizes = zip((0, 1), *map(self._measure, abstract.items), strict=True)
            self._tuples[id(abstract)] = abstract, max(depths) + 1, sum(sizes)
        return self._tuples[id(abstract)][1:]
