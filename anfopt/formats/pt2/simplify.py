"""Rebuilds a graph: recognizes foreign operators, folds constants and drops what does nothing."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ...analysis.storage import shared
from ...errors import InputError
from ...ir import (
    Abstract,
    AbstractScalar,
    AbstractTensor,
    AbstractTuple,
    AnfNode,
    CNode,
    Depend,
    Dim,
    FuncGraph,
    MakeTuple,
    Parameter,
    Primitive,
    TupleGetItem,
    ValueNode,
    callee_of,
    graph_of,
    items_of,
    with_extents,
)
from ...ir.symbolic import value_of
from ...ops import Foreign, Loop, Op, inline
from ...ops.base import operands_of
from ...ops.counted import mark_counted
from ...ops.folding import elements_in, folded, reads_constants
from ...ops.foreign import Operand
from ...ops.measures import Measures
from ...ops.open_loop import refitted
from ...ops.portable import ATEN, RULES, recognized
from ...ops.source import AtenCall, SourceCall
from .decode import snapshot
from .expressions import substituted
from .tracing import decomposition

_SMALL = 1 << 18
"""A constant is computed ahead if it has at most this many elements, or no more than it reads."""


def simplify(
    root: FuncGraph,
    known: Mapping[str, int] | None = None,
    inputs: Mapping[str, Abstract] | None = None,
) -> FuncGraph:
    """A simplified copy, with `known` values for symbols and new abstracts for some `inputs`."""
    done: dict[FuncGraph, FuncGraph] = {}
    for graph in root.graphs():
        builder = _Builder(known or {}, done, is_root=graph is root)
        done[graph] = builder.build(graph, (graph is root and inputs) or {})
    return done[root]


class _Builder:
    def __init__(
        self, known: Mapping[str, int], graphs: Mapping[FuncGraph, FuncGraph], is_root: bool
    ) -> None:
        self.known, self.graphs, self.is_root = known, graphs, is_root
        self.new: dict[AnfNode, AnfNode] = {}
        self.measures = Measures()

    def build(self, graph: FuncGraph, inputs: Mapping[str, Abstract]) -> FuncGraph:
        parameters = [
            Parameter(p.name, inputs.get(p.name) or self._fixed(p.abstract))
            for p in graph.parameters
        ]
        for old, parameter in zip(graph.parameters, parameters, strict=True):
            self.new[old] = _constant(parameter.abstract) or parameter
            self.measures.note(parameter)
        nodes = graph.cnodes()
        used: dict[AnfNode, set[int | None]] = {graph.output: {None}}
        for node in nodes:
            index = node.callee.index if isinstance(node.callee, TupleGetItem) else None
            for arg in node.args:
                used.setdefault(arg, set()).add(index)
        for node in nodes:
            args = [self._mapped(arg) for arg in node.args]
            if node is graph.output and isinstance(node.callee, MakeTuple):
                args = _kept_apart(node.args, args)
            self.new[node] = self._rebuilt(node, args, used[node])
            self.measures.note(self.new[node])
            mark_counted(node, args, self.new[node])
        return FuncGraph(graph.name, parameters, self._mapped(graph.output), dict(graph.attrs))

    def _mapped(self, node: AnfNode) -> AnfNode:
        called = graph_of(node)
        return ValueNode(self.graphs[called]) if called else self.new.get(node, node)

    def _fixed(self, abstract: Abstract) -> Abstract:
        known = self.known
        if known and isinstance(abstract, AbstractScalar) and abstract.symbol:
            return AbstractScalar(abstract.kind, str(substituted(abstract.symbol, known)))
        if isinstance(abstract, AbstractTuple):
            return AbstractTuple(tuple(map(self._fixed, abstract.items)))
        return with_extents(abstract, lambda n: n and substituted(n, known)) if known else abstract

    def _rebuilt(self, node: CNode, args: list[AnfNode], used: set[int | None]) -> AnfNode:
        callee, wanted = node.callee, self._fixed(node.abstract)
        if isinstance(callee, FuncGraph):
            return node.like(self.graphs[callee], args)
        if isinstance(callee, TupleGetItem) and isinstance(callee_of(args[0]), MakeTuple):
            assert isinstance(args[0], CNode)
            return args[0].args[callee.index]
        if isinstance(callee, Depend):
            waits = [arg for arg in args[1:] if isinstance(arg, CNode)]
            return node.like(callee, [args[0], *waits]) if waits else args[0]
        if isinstance(callee, Foreign):
            return self._foreign(node, callee, args, wanted, used)
        made = refitted(node, args) if isinstance(callee, Loop) else node.like(callee, args)
        made.abstract = _sharper(made.abstract, wanted)
        found = (isinstance(callee, Op) and callee.settled(made)) or made
        if isinstance(found, CNode) and reads_constants(found) and not reads_constants(node):
            return _emit(node, found.callee, found.args)
        return found

    def _foreign(
        self, node: CNode, op: Foreign, args: list[AnfNode], wanted: Abstract, used: set[int | None]
    ) -> AnfNode:
        if constant := _constant(wanted):
            return constant
        values = [a.value if isinstance(a, ValueNode) and not graph_of(a) else a for a in args]
        op, args = Foreign.of(op.domain, op.name, *op.arguments(values), wanted, AnfNode)
        if op.domain == "higher_order" and op.name == "cond" and isinstance(op.args[0], int):
            test, *branches, operands = op.arguments(args)[0]
            return _inlined(branches[not test], operands)
        if op.name == "wrap_with_autocast" and self.is_root and not op.args[2]:
            # It only turns autocast off, and around the root graph none is on.
            body, *operands = op.arguments(args)[0][4:]
            return _inlined(body, operands)
        if op.base_name == "_assert_scalar" and not args and not op.args[0]:
            raise InputError(f"the model rules out these sizes: {op.args[-1]}")
        if op.base_name.startswith("sym_constrain_range") and not args:
            op.lower()  # raises for a size outside the range
        made = None
        if op.domain == "aten":
            rulers = self.measures.ruler
            call = SourceCall(op, args, lambda op, *xs: _emit(node, op, xs), rulers=rulers)
            made = self._size(call) or recognized(call, used) or self._decomposed(node, op, args)
        if made is None:
            return _emit(node, op, args)
        for found, item in zip(made, items_of(wanted), strict=False):
            if isinstance(found, CNode):
                found.abstract = _sharper(found.abstract, item)
        return node.like(MakeTuple(), made) if isinstance(wanted, AbstractTuple) else made[0]

    def _decomposed(self, node: CNode, op: Foreign, args: list[AnfNode]) -> list[AnfNode] | None:
        """The results of a composite operator, if all that torch makes of it is recognized."""
        if op.base_name in RULES[ATEN]:  # a rule that declines a call has a reason
            return None
        if (recipe := decomposition(op, [arg.abstract for arg in args])) is None:
            return None
        values = list(args)
        for step in recipe.steps:
            made = self._foreign(node, step, values, step.result, {None})
            if isinstance(callee_of(made), Foreign):
                return None
            values += operands_of(made, MakeTuple()) or [made]
        outputs = recipe.output if isinstance(recipe.output, tuple) else [recipe.output]
        results = [values[each.index] for each in outputs if isinstance(each, Operand)]
        return results if [r.abstract for r in results] == [*items_of(op.result)] else None

    def _size(self, call: AtenCall) -> list[AnfNode] | None:
        """An extent of an intermediate tensor, read from those that decide it."""
        if call.op.name != "sym_size.int" or not isinstance(axis := call["dim"], int):
            return None
        dim = call.x.tensor.dims[axis]
        if not self.measures.would_pin(call.x) or not self.measures.knows(dim):
            return None
        if isinstance(dim, int):
            return [ValueNode(dim)]
        place = self.measures.place(dim, call.ruler)
        return [call.foreign("sym_size.int", *place, result=call.op.result)]


def _inlined(body: Any, operands: Sequence[Any]) -> AnfNode:
    """The graph that the ValueNode `body` holds, on nodes and plain values."""
    return inline(body.value, [a if isinstance(a, AnfNode) else ValueNode(a) for a in operands])


def _constant(abstract: Abstract) -> ValueNode | None:
    """The value of a symbolic integer that reads no symbol."""
    if isinstance(abstract, AbstractScalar) and abstract.kind == "int" and abstract.symbol:
        value = value_of(abstract.symbol, {})
        return ValueNode(value) if isinstance(value, int) else None
    return None


def _sharper(inferred: Abstract, source: Abstract) -> Abstract:
    """`inferred`, with the source's expressions for all but its numbers and plain symbols.

    A saved program then spells its sizes as torch did.
    """
    if not (isinstance(inferred, AbstractTensor) and isinstance(source, AbstractTensor)):
        return inferred
    if inferred.shape is None or source.shape is None or inferred.rank != source.rank:
        return inferred
    pairs = zip(inferred.shape, source.shape, strict=True)
    return AbstractTensor(inferred.dtype, tuple(itertools.starmap(_better, pairs)))


def _better(inferred: Dim, source: Dim) -> Dim:
    is_plain = isinstance(inferred, int) or (inferred is not None and inferred.isidentifier())
    return inferred if source is None or (is_plain and not isinstance(source, int)) else source


def _emit(source: CNode, op: Primitive | FuncGraph, args: Sequence[AnfNode]) -> AnfNode:
    """A call in the place of `source`, or its value if that is a constant worth keeping."""
    node = source.like(op, args)
    if args and isinstance(node.abstract, AbstractScalar):
        return node
    limit = max(_SMALL, 2 * sum(getattr(arg.abstract, "numel", 0) for arg in args))
    return folded(node, lambda made: elements_in(made) <= limit) or node


def _owner(node: AnfNode) -> AnfNode:
    """The node whose memory a value may be a view of."""
    while operands := shared(node):
        node = operands[0]
    return node


def _kept_apart(old: Sequence[AnfNode], new: Sequence[AnfNode]) -> list[AnfNode]:
    """Outputs, with a copy of each that now shares memory with an input, weight or output."""
    owners: dict[AnfNode, AnfNode] = {}
    outputs = []
    for before, after in zip(old, new, strict=True):
        was, now = _owner(before), _owner(after)
        shares = owners.setdefault(now, was) is not was or (
            isinstance(now, Parameter) and not isinstance(was, Parameter)
        )
        if shares and isinstance(before, CNode) and isinstance(after.abstract, AbstractTensor):
            copy = snapshot(after)
            after = before.like(copy.callee, copy.args)
        outputs.append(after)
    return outputs
