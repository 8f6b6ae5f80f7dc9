"""Nodes and graphs in A-normal form."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from .abstract import (
    Abstract,
    AbstractOpaque,
    AbstractScalar,
    AbstractTensor,
    as_tensor,
    compatible,
)
from .errors import IRError, ShapeError
from .primitive import MakeTuple, Primitive, Return
from .weight import Weight

_serials = itertools.count()


class AnfNode:
    """A value in a graph. Nodes compare by identity; `name` is a label and need not be unique."""

    __slots__ = ("abstract", "name")

    def __init__(self, abstract: Abstract, name: str) -> None:
        self.abstract = abstract
        self.name = name

    @property
    def tensor(self) -> AbstractTensor:
        """The abstract, where it must be a tensor's."""
        return as_tensor(self.abstract)

    @property
    def fullname_with_scope(self) -> str:
        """MindSpore's word for `name`."""
        return self.name

    @fullname_with_scope.setter
    def fullname_with_scope(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


class Parameter(AnfNode):
    """An input of one graph or, with a `default`, a weight: a constant that any graph may read."""

    __slots__ = ("default",)

    def __init__(self, name: str, abstract: Abstract, default: Weight | None = None) -> None:
        super().__init__(abstract, name)
        self.default = default

    @classmethod
    def weight(cls, name: str, data: Weight | torch.Tensor) -> Parameter:
        default = data if isinstance(data, Weight) else Weight.of(data)
        return cls(name, default.abstract, default)


class ValueNode(AnfNode):
    """A constant owned by no graph: a primitive, a graph, a Python scalar, a string or None."""

    __slots__ = ("value",)

    def __init__(self, value: Value) -> None:
        abstract: Abstract
        if isinstance(value, Primitive | FuncGraph):
            abstract = _FUNCTION
        elif isinstance(value, bool | int | float):
            abstract = AbstractScalar(type(value).__name__)
        else:
            abstract = AbstractOpaque("none" if value is None else "str")
        super().__init__(abstract, "value")
        self.value = value


class CNode(AnfNode):
    """A call. Input 0 is the callee, a primitive or a graph; the arguments follow.

    `origins` are the names in the source model that the node stands for, its own first; they
    survive folding, splitting and saving. `device` is where it runs, None for the default.
    `is_split` says that a split made it, so that no pass splits or simplifies it again.
    Only a FuncGraphManager changes the inputs.
    """

    __slots__ = ("_inputs", "device", "is_split", "origins", "serial")

    def __init__(
        self,
        callee: Primitive | FuncGraph,
        args: Iterable[AnfNode],
        *,
        name: str | None = None,
        origins: tuple[str, ...] = (),
        device: str | None = None,
        abstract: Abstract | None = None,
        is_split: bool = False,
    ) -> None:
        self._inputs: tuple[AnfNode, ...] = (ValueNode(callee), *args)
        self.origins = origins
        self.device = device
        self.is_split = is_split
        self.serial = next(_serials)
        self.name = name or (origins[0] if origins else self.type_name)
        self.abstract = self.infer() if abstract is None else abstract

    @property
    def inputs(self) -> tuple[AnfNode, ...]:
        return self._inputs

    @property
    def args(self) -> tuple[AnfNode, ...]:
        return self._inputs[1:]

    @property
    def callee(self) -> Primitive | FuncGraph:
        value = getattr(self._inputs[0], "value", None)
        if not isinstance(value, Primitive | FuncGraph):
            raise IRError(f"input 0 of {self.name!r} is neither a primitive nor a graph")
        return value

    @property
    def type_name(self) -> str:
        callee = self.callee
        return callee.type_name if isinstance(callee, Primitive) else "Call"

    def infer(self) -> Abstract:
        """The abstract that the callee gives for the present arguments."""
        callee, inputs = self.callee, [arg.abstract for arg in self.args]
        try:
            if isinstance(callee, Primitive):
                return callee.infer(inputs)
            callee.check_call(inputs)
        except ShapeError as error:
            raise ShapeError(f"{self.type_name} {self.name!r}: {error}") from error
        return callee.output.abstract

    def like(
        self,
        callee: Primitive | FuncGraph,
        args: Iterable[AnfNode],
        abstract: Abstract | None = None,
    ) -> CNode:
        """A new call with this one's name, origins and device, and split if this one is."""
        return CNode(
            callee,
            args,
            name=self.name,
            origins=self.origins,
            device=self.device,
            abstract=abstract,
            is_split=self.is_split,
        )


class FuncGraph:
    """A function: parameters, and the nodes that its output depends on.

    A graph reads only its own parameters and constants; there are no closures. `attrs` holds
    JSON data that travels with the graph, such as the source's call signature.
    """

    __slots__ = ("__weakref__", "attrs", "name", "parameters", "return_node")

    def __init__(
        self,
        name: str,
        parameters: Iterable[Parameter],
        output: AnfNode,
        attrs: dict[str, Any] | None = None,
    ) -> None:
        self.name = name
        self.parameters = tuple(parameters)
        self.return_node = CNode(Return(), [output])
        self.attrs = attrs or {}

    @property
    def output(self) -> AnfNode:
        return self.return_node.inputs[1]

    @property
    def outputs(self) -> tuple[AnfNode, ...]:
        """The items of the tuple that the graph builds to return, or else its one output."""
        node = self.output
        return node.args if isinstance(node, CNode) and node.callee == MakeTuple() else (node,)

    def cnodes(self) -> list[CNode]:
        """This graph's calls in execution order, without the Return."""
        return toposort([self.output])

    def graphs(self) -> list[FuncGraph]:
        """This graph and all that it calls, callees first."""
        done: dict[FuncGraph, None] = {}
        path = {self: self._callees()}
        while path:
            graph = next(reversed(path))
            callee = next(path[graph], None)
            if callee is None:
                path.popitem()
                done[graph] = None
            elif callee in path:
                raise IRError(f"graph {callee.name!r} calls itself")
            elif callee not in done:
                path[callee] = callee._callees()
        return list(done)

    def weights(self) -> dict[Weight, Parameter]:
        """Each weight read here or in a callee, with the first node that holds it."""
        found: dict[Weight, Parameter] = {}
        for graph in self.graphs():
            for node in (*graph.cnodes(), graph.return_node):
                for arg in node.args:
                    if isinstance(arg, Parameter) and arg.default is not None:
                        found.setdefault(arg.default, arg)
        return found

    def check_call(self, inputs: Sequence[Abstract]) -> None:
        """Raise ShapeError unless the graph can be called with these."""
        if len(inputs) != len(self.parameters):
            raise ShapeError(
                f"graph {self.name!r} takes {len(self.parameters)} arguments, not {len(inputs)}"
            )
        for parameter, given in zip(self.parameters, inputs, strict=True):
            if not compatible(parameter.abstract, given):
                raise ShapeError(
                    f"parameter {parameter.name!r} of graph {self.name!r} is "
                    f"{parameter.abstract}, but is given {given}"
                )

    def clone(self) -> FuncGraph:
        """A copy of this graph and its callees. Weights are shared."""
        copies: dict[FuncGraph, FuncGraph] = {}
        for graph in self.graphs():
            parameters = [Parameter(p.name, p.abstract) for p in graph.parameters]
            new: dict[AnfNode, AnfNode] = dict(zip(graph.parameters, parameters, strict=True))
            for node in graph.cnodes():
                for arg in node.args:
                    if called := graph_of(arg):
                        new[arg] = ValueNode(copies[called])
                callee = node.callee
                new[node] = node.like(
                    copies[callee] if isinstance(callee, FuncGraph) else callee,
                    [new.get(arg, arg) for arg in node.args],
                    node.abstract,
                )
            output = new.get(graph.output, graph.output)
            copies[graph] = FuncGraph(graph.name, parameters, output, dict(graph.attrs))
        return copies[self]

    def all_cnodes(self) -> list[CNode]:
        """The calls of every graph that this one reaches, callees first and its own last."""
        return [node for graph in self.graphs() for node in graph.cnodes()]

    def _callees(self) -> Iterator[FuncGraph]:
        return (g for node in self.cnodes() for arg in node.inputs if (g := graph_of(arg)))

    def __repr__(self) -> str:
        return f"<FuncGraph {self.name}>"


Value: TypeAlias = Primitive | FuncGraph | bool | int | float | str | None
_FUNCTION = AbstractOpaque("function")


def graph_of(node: AnfNode) -> FuncGraph | None:
    """The graph that a ValueNode holds, if it holds one."""
    value = node.value if isinstance(node, ValueNode) else None
    return value if isinstance(value, FuncGraph) else None


def weight_of(node: AnfNode) -> Weight | None:
    return node.default if isinstance(node, Parameter) else None


def callee_of(node: AnfNode) -> Primitive | FuncGraph | None:
    return node.callee if isinstance(node, CNode) else None


def toposort(roots: Iterable[AnfNode]) -> list[CNode]:
    """The calls that `roots` depend on, producers first.

    They keep the order in which they were made, so a model runs in its source's order and with
    its source's peak memory; a later replacement runs just before its first user.
    """
    found: set[CNode] = set()
    stack = list(roots)
    while stack:
        node = stack.pop()
        if isinstance(node, CNode) and node not in found:
            found.add(node)
            stack.extend(node.args)

    order: dict[CNode, None] = {}
    for start in sorted(found, key=lambda node: node.serial):
        path = {} if start in order else {start: iter(start.args)}
        while path:
            user = next(reversed(path))
            arg = next(path[user], None)
            if arg is None:
                path.popitem()  # `del` would leave gaps for each `reversed` to walk over
                order[user] = None
            elif arg in path:
                raise IRError(f"node {arg.name!r} depends on itself")
            elif isinstance(arg, CNode) and arg not in order:
                path[arg] = iter(arg.args)
    return list(order)
