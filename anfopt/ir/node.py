"""Nodes and graphs in A-normal form."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeAlias, TypeVar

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

P = ParamSpec("P")
T = TypeVar("T")

_serials = itertools.count()
_set = object.__setattr__


class _Seal:
    """Shared by a graph and its nodes, and broken by a change to any of them.

    It holds nothing, so that nodes and weights are freed without waiting for the cycle collector.
    """

    is_whole = True


class _Known(NamedTuple):
    """What has been worked out about a graph. It holds while the seal is whole."""

    seal: _Seal
    order: list[CNode]
    callees: list[FuncGraph]
    answers: dict[Hashable, Any]


class AnfNode:
    """A value in a graph. Nodes compare by identity; `name` is a label and need not be unique."""

    __slots__ = ("_seal", "abstract", "counted", "name")

    abstract: Abstract
    name: str
    counted: dict[int, str]
    """Only on nodes as they were read: the axes whose extent a source operator gives as a
    number, with its name."""
    _seal: _Seal | None

    def __init__(self, abstract: Abstract, name: str) -> None:
        _set(self, "_seal", None)
        _set(self, "abstract", abstract)
        _set(self, "name", name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("inputs", "callee", "args") and hasattr(self, name):
            raise AttributeError(f"only a FuncGraphManager changes the {name} of a call")
        self._reseal(None)
        _set(self, name, value)

    def _reseal(self, seal: _Seal | None) -> None:
        """Makes whichever graph last listed the node forget what it knows."""
        if old := getattr(self, "_seal", None):
            old.is_whole = False
        _set(self, "_seal", seal)

    @property
    def tensor(self) -> AbstractTensor:
        """The abstract, where it must be a tensor's."""
        abstract = self.abstract
        return abstract if isinstance(abstract, AbstractTensor) else as_tensor(abstract)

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

    value: Value

    def __init__(self, value: Value) -> None:
        abstract: Abstract
        if isinstance(value, _CALLEES):
            abstract = _FUNCTION
        elif isinstance(value, bool | int | float):
            abstract = AbstractScalar(type(value).__name__)
        else:
            abstract = AbstractOpaque("none" if value is None else "str")
        super().__init__(abstract, "value")
        _set(self, "value", value)


class CNode(AnfNode):
    """A call. Input 0 is the callee, a primitive or a graph; the arguments follow.

    `origins` are the names in the source model that the node stands for, its own first; they
    survive folding, splitting and saving. `device` is where it runs, None for the default.
    `is_split` says that a split made it, so that no pass splits or simplifies it again.
    Only a FuncGraphManager changes the inputs.
    """

    __slots__ = ("_inferred", "args", "callee", "device", "inputs", "is_split", "origins", "serial")

    inputs: tuple[AnfNode, ...]
    callee: Primitive | FuncGraph
    args: tuple[AnfNode, ...]
    origins: tuple[str, ...]
    device: str | None
    is_split: bool
    serial: int
    _inferred: tuple[Primitive, list[Abstract], Abstract] | None
    """What the shape rule was last asked, and its answer."""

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
        self._wire((ValueNode(callee), *args))
        _set(self, "origins", origins)
        _set(self, "device", device)
        _set(self, "is_split", is_split)
        _set(self, "serial", next(_serials))
        _set(self, "_inferred", None)
        super().__init__(abstract or _FUNCTION, name or (origins[0] if origins else self.type_name))
        if abstract is None:
            _set(self, "abstract", self.infer())

    def _wire(self, inputs: tuple[AnfNode, ...]) -> None:
        callee = getattr(inputs[0], "value", None)
        if not isinstance(callee, _CALLEES):
            raise IRError(f"input 0 of a call is {callee!r}, neither a primitive nor a graph")
        _set(self, "inputs", inputs)
        _set(self, "callee", callee)
        _set(self, "args", inputs[1:])

    def _rewire(self, index: int, new: AnfNode) -> None:
        self._wire((*self.inputs[:index], new, *self.inputs[index + 1 :]))
        self._reseal(None)

    @property
    def type_name(self) -> str:
        callee = self.callee
        return callee.type_name if isinstance(callee, Primitive) else "Call"

    def infer(self) -> Abstract:
        """The abstract that the callee gives for the present arguments."""
        callee, inputs = self.callee, [arg.abstract for arg in self.args]
        try:
            if isinstance(callee, FuncGraph):
                callee.check_call(inputs)
                return callee.output.abstract
            last = self._inferred
            if not last or last[0] is not callee or last[1] != inputs:
                _set(self, "_inferred", last := (callee, inputs, callee.infer(inputs)))
        except ShapeError as error:
            raise ShapeError(f"{self.type_name} {self.name!r}: {error}") from error
        return last[2]

    def like(
        self,
        callee: Primitive | FuncGraph,
        args: Iterable[AnfNode],
        abstract: Abstract | None = None,
    ) -> CNode:
        """A new call with this one's name, origins and device, and split if this one is."""
        new = CNode(
            callee,
            args,
            name=self.name,
            origins=self.origins,
            device=self.device,
            abstract=abstract,
            is_split=self.is_split,
        )
        _set(new, "_inferred", new._inferred or self._inferred)
        return new


class FuncGraph:
    """A function: parameters, and the nodes that its output depends on.

    A graph reads only its own parameters and constants; there are no closures. `attrs` holds
    JSON data that travels with the graph, such as the source's call signature.
    """

    __slots__ = ("__weakref__", "_known", "attrs", "name", "parameters", "return_node")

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
        self._known: _Known | None = None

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
        return self._knowledge().order.copy()

    def graphs(self) -> list[FuncGraph]:
        """This graph and all that it calls, callees first."""
        done: dict[FuncGraph, None] = {}
        path = {self: iter(self._knowledge().callees)}
        while path:
            graph = next(reversed(path))
            callee = next(path[graph], None)
            if callee is None:
                path.popitem()
                done[graph] = None
            elif callee in path:
                raise IRError(f"graph {callee.name!r} calls itself")
            elif callee not in done:
                path[callee] = iter(callee._knowledge().callees)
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

    def _knowledge(self) -> _Known:
        if not self._known or not self._known.seal.is_whole:
            order, seal = toposort([self.output]), _Seal()
            for node in (*order, self.return_node):
                node._reseal(seal)
            held = (arg.value for n in order for arg in n.inputs if isinstance(arg, ValueNode))
            self._known = _Known(seal, order, [g for g in held if isinstance(g, FuncGraph)], {})
        return self._known

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """A copy works out anew what is known of it."""
        return None, {name: getattr(self, name) for name in self.__slots__[2:]} | {"_known": None}

    def __repr__(self) -> str:
        return f"<FuncGraph {self.name}>"


Value: TypeAlias = Primitive | FuncGraph | bool | int | float | str | None
_CALLEES = Primitive, FuncGraph
_FUNCTION = AbstractOpaque("function")


def remembered(
    function: Callable[Concatenate[FuncGraph, P], T],
) -> Callable[Concatenate[FuncGraph, P], T]:
    """Decorates a question about a graph, such as a loop's step, whose answer nobody changes.

    The graph keeps the answer until one of its nodes changes, unless it calls other graphs.
    """

    @functools.wraps(function)
    def ask(graph: FuncGraph, /, *args: P.args, **kwargs: P.kwargs) -> T:
        known = graph._knowledge()
        answers = {} if known.callees else known.answers
        key = ask, tuple(p.abstract for p in graph.parameters), args, *kwargs.items()
        if key not in answers:
            answers[key] = function(graph, *args, **kwargs)
        answer: T = answers[key]
        return answer

    return ask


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
    waiting: set[CNode] = set()
    stack = list(roots)
    while stack:
        node = stack.pop()
        if isinstance(node, CNode) and node not in waiting:
            waiting.add(node)
            stack.extend(node.args)

    order: dict[CNode, None] = {}
    for start in sorted(waiting, key=operator.attrgetter("serial")):
        if waiting.isdisjoint(start.args):
            order[start] = None
            waiting.discard(start)
        path = {} if start in order else {start: iter(start.args)}
        while path:
            user = next(reversed(path))
            arg = next(path[user], None)
            if arg is None:
                path.popitem()  # `del` would leave gaps for each `reversed` to walk over
                order[user] = None
                waiting.discard(user)
            elif arg in path:
                raise IRError(f"node {arg.name!r} depends on itself")
            elif isinstance(arg, CNode) and arg in waiting:
                path[arg] = iter(arg.args)
    return list(order)
