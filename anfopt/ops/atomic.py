"""A zeroed buffer that kernels add into, and the way back to a graph without one."""

from __future__ import annotations

from typing import Any

import attrs
import torch

from ..ir import (
    Abstract,
    AbstractState,
    AbstractTensor,
    AnfNode,
    CNode,
    Depend,
    FuncGraph,
    IRError,
    Parameter,
    Shares,
    ValueNode,
    graph_of,
)
from .base import Inputs, require, tensors
from .evaluate import inline
from .pointwise import Pointwise
from .state import StateOp


@attrs.frozen
class ZeroFill(StateOp):
    """A new buffer of zeros at every call. No two are the same value, and none is a constant."""

    result: AbstractTensor

    def infer(self, inputs: Inputs) -> Abstract:
        require(not inputs and self.result.is_static, "takes no operand, and a fixed shape")
        return self.result

    def lower(self, *args: Any) -> Any:
        return torch.zeros(self.result.sizes, dtype=self.result.dtype)


@attrs.frozen
class InplaceAssign(StateOp):
    """Adds its second operand into its first, a zeroed buffer. The result is a state."""

    def infer(self, inputs: Inputs) -> Abstract:
        buffer, value = tensors(inputs, 2)
        require(buffer == value and buffer.is_static, "the value must be like the buffer")
        return AbstractState()

    def lower(self, *args: Any) -> Any:
        args[0].add_(args[1])


@attrs.frozen
class Load(StateOp):
    """A buffer, once the effects that a state stands for have happened."""

    shares = Shares.FIRST

    def infer(self, inputs: Inputs) -> Abstract:
        require(list(inputs[1:]) == [AbstractState()], "takes a buffer and a state")
        return tensors(inputs[:1], 1)[0]

    def lower(self, *args: Any) -> Any:
        return args[0]


def without_buffers(root: FuncGraph) -> FuncGraph:
    """`root` for a format that has no state: each Load is the sum of what was added before it."""
    copies: dict[FuncGraph, FuncGraph] = {}
    for graph in root.graphs():
        nodes = graph.cnodes()
        calls_copy = any(graph_of(arg) in copies for node in nodes for arg in node.inputs)
        if calls_copy or any(isinstance(node.callee, Load) for node in nodes):
            copies[graph] = _functional(graph, copies)
    return copies.get(root, root)


def _functional(graph: FuncGraph, copies: dict[FuncGraph, FuncGraph]) -> FuncGraph:
    parameters = [Parameter(p.name, p.abstract) for p in graph.parameters]
    new: dict[AnfNode, AnfNode] = dict(zip(graph.parameters, parameters, strict=True))
    totals: dict[AnfNode, AnfNode] = {}
    for node in graph.cnodes():
        callee, args = node.callee, [new.get(arg, arg) for arg in node.args]
        if isinstance(callee, Load):
            if _buffer(args[0]) not in totals:
                raise IRError(f"Load {node.name!r} reads a buffer that no kernel adds into")
            new[node] = totals[_buffer(args[0])]
        elif isinstance(callee, FuncGraph) and assignments(callee):
            made = inline(callee, args)
            assert isinstance(made, CNode)
            new[node] = made.args[0]
            for assign in made.args[1:]:
                assert isinstance(assign, CNode)
                buffer, value = _buffer(assign.args[0]), assign.args[1]
                if buffer in totals:
                    value = node.like(Pointwise("add"), [totals[buffer], value])
                totals[buffer] = value
        else:
            args = [ValueNode(copies[g]) if (g := graph_of(a)) in copies else a for a in args]
            callee = copies.get(callee, callee) if isinstance(callee, FuncGraph) else callee
            new[node] = node.like(callee, args, node.abstract)
    return FuncGraph(graph.name, parameters, new.get(graph.output, graph.output), graph.attrs)


def assignments(graph: FuncGraph) -> tuple[CNode, ...]:
    """The InplaceAssigns of a graph that returns `Depend(results, assignments...)`."""
    output = graph.output
    if not isinstance(output, CNode) or not isinstance(output.callee, Depend):
        return ()
    waits = output.args[1:]
    found = [n for n in waits if isinstance(n, CNode) and isinstance(n.callee, InplaceAssign)]
    return tuple(found) if len(found) == len(waits) else ()


def _buffer(node: AnfNode) -> AnfNode:
    while isinstance(node, CNode) and isinstance(node.callee, Depend):
        node = node.args[0]
    return node
