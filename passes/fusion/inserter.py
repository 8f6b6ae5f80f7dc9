"""Rewrites sums as additions into zeroed buffers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from anfopt.ir import (
    AbstractTensor,
    AnfNode,
    CNode,
    Depend,
    FuncGraph,
    FuncGraphManager,
    MakeTuple,
    Parameter,
    Primitive,
    TupleGetItem,
    ValueNode,
)
from anfopt.ops import Cast, Pointwise, Reduce, inline
from anfopt.ops.atomic import InplaceAssign, Load, ZeroFill
from anfopt.ops.composite import ATOMIC_CLEAN, COMPOSITE_TYPE, FUSED, as_sum
from anfopt.ops.state import InitialState, UpdateState
from anfopt.ops.statistics import accumulator

from .checkers import readers_of


def insert_for_sums(manager: FuncGraphManager, call: CNode, sums: Mapping[int, CNode]) -> None:
    """Make the composite add the outputs in `sums` into buffers instead of returning them."""
    graph = call.callee
    assert isinstance(graph, FuncGraph)
    parameters = [Parameter(p.name, p.abstract) for p in graph.parameters]
    copy = FuncGraph(graph.name, parameters, inline(graph, parameters))
    outputs = copy.outputs
    buffers: dict[int, CNode] = {}
    assigns = []
    for index, node in sums.items():
        old = outputs[index]
        assert isinstance(old, CNode)
        wide = accumulator(old.args[0].tensor.dtype)
        total = old.like(Reduce(as_sum(node).axes, dtype=wide, enable_atomic_add=True), old.args)
        parameters.append(Parameter("buffer", total.abstract))
        assigns.append(CNode(InplaceAssign(), [parameters[-1], total]))
        buffers[index] = _clean(call, total.tensor)
    kept = [index for index in range(len(outputs)) if index not in sums]
    body = _adding(graph.name, parameters, [outputs[index] for index in kept], assigns)
    kernel = call.like(body, [*call.args, *buffers.values()])
    kernel.serial = call.serial
    state = _beside(call, UpdateState(), _beside(call, InitialState()), kernel)
    for reader, index in readers_of(manager, call).items():
        if index in sums:
            new = reader.like(Load(), [buffers[index], state])
            if divisor := as_sum(sums[index]).divisor:
                new = reader.like(Pointwise("div"), [new, ValueNode(divisor)])
            if new.tensor.dtype != reader.tensor.dtype:
                new = reader.like(Cast(reader.tensor.dtype), [new])
        else:
            new = reader.like(TupleGetItem(kept.index(index)), [kernel])
        manager.replace(reader, new)


def insert_for_parts(manager: FuncGraphManager, adds: Sequence[CNode]) -> None:
    """Make a chain of additions add each operand into one buffer, as soon as it is computed."""
    last = adds[-1]
    buffer = _clean(last, last.tensor)
    state = _beside(last, InitialState())
    for add, part in [(None, adds[0].args[0]), *((add, add.args[1]) for add in adds)]:
        value, target = Parameter("part", part.abstract), Parameter("buffer", buffer.abstract)
        body = _adding("accumulate", [value, target], [], [CNode(InplaceAssign(), [target, value])])
        ready = _beside(last, Depend(), buffer, state) if add else buffer
        kernel = last.like(body, [part, ready])
        state = _beside(last, UpdateState(), state, kernel)
        if add:
            state.serial = add.serial
    manager.replace(last, last.like(Load(), [buffer, state]))


def _adding(
    name: str, parameters: Iterable[Parameter], outputs: Iterable[AnfNode], assigns: Iterable[CNode]
) -> FuncGraph:
    """A composite with no fake output: it returns an empty tuple if it only adds."""
    output = CNode(Depend(), [CNode(MakeTuple(), outputs), *assigns])
    return FuncGraph(name, parameters, output, {COMPOSITE_TYPE: FUSED})


def _clean(like: CNode, buffer: AbstractTensor) -> CNode:
    zeros = CNode(ZeroFill(buffer), [])
    return _beside(like, FuncGraph(ATOMIC_CLEAN, [], zeros, {COMPOSITE_TYPE: ATOMIC_CLEAN}))


def _beside(like: CNode, callee: Primitive | FuncGraph, *args: AnfNode) -> CNode:
    return CNode(callee, args, device=like.device)
