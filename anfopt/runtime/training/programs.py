"""The programs of a training step's graphs. Backward, a loop is the same execution as forward,
but its windows carry the places of their gradients, and its steps add to those."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Set
from typing import Any

import attrs
import torch

from ...analysis.training import unread
from ...ir import AnfNode, CNode, FuncGraph, ValueNode, Weight, graph_of, weight_of
from ...ops import Loop
from ...ops.evaluate import last_uses
from ...ops.loop import holds_loop
from ..device import Device, Needs, Workspace
from ..execution import Body, Execution, Rows, Sink, placed_by_loops
from ..loop import LoopRunner
from ..program import Instruction, Program
from .kernels import forward_kernel, kernel

_INNER = Needs(0, None)
"""A loop runs within the workspace of its action."""


@attrs.define(eq=False)
class Gradient:
    """The sum so far. One that nothing has `reached` is None to autograd, not zero."""

    total: torch.Tensor
    reached: bool = False


@attrs.frozen
class Paired:
    """Rows of a tensor, and the same rows of its `gradient`."""

    value: torch.Tensor
    rows: torch.Tensor
    gradient: Gradient

    def narrow(self, axis: int, start: int, size: int) -> Paired:
        value, rows = (each.narrow(axis, start, size) for each in (self.value, self.rows))
        return Paired(value, rows, self.gradient)

    def add(self, part: torch.Tensor) -> None:
        self.rows.add_(part.to(self.rows.device) if not part.is_sparse else part.to_dense())
        self.gradient.reached = True


class Absent:
    """The gradient of a result that the loss does not depend on."""

    def narrow(self, axis: int, start: int, size: int) -> Absent:
        return self


class Programs:
    """Compiles the graphs of one plan."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._constant = functools.cache(self._loaded)

    def forward(self, graph: FuncGraph, dense: Set[AnfNode] = frozenset()) -> Program:
        """A loop makes those outputs of the graph that are in `dense` contiguous."""

        def pick(node: CNode) -> Callable[..., Any]:
            if not isinstance(loop := node.callee, Loop):
                return forward_kernel(node, self._device)
            items = (y.callee for y in dense if isinstance(y, CNode) and y.args == (node,))
            returned = {item.index: item.index for item in items}  # type: ignore[union-attr]
            bodies = self._bodies(node, loop, self.forward)
            return functools.partial(
                LoopRunner(loop, bodies, self._device, _INNER, {}, returned), {}
            )

        return self._program(graph, pick)

    def backward(self, graph: FuncGraph) -> Program:
        """It gives None for each output, having added to the gradients of its Paired operands."""
        if holds_loop(graph):
            return self._program(graph, self._around_steps)
        spared = unread(graph.cnodes()[:-1])
        program = self._program(graph, lambda n: kernel(n, self._device, n not in spared))
        step = functools.partial(_differentiated, program)
        count = len(graph.parameters)
        only = Instruction(step, tuple(range(count)), count + 1, (), self._device)
        return Program([None] * (count + 2), [only], count + 1)

    def _around_steps(self, node: CNode) -> Callable[..., Any]:
        if not isinstance(loop := node.callee, Loop):
            return kernel(node, self._device)
        bodies = self._bodies(node, loop, self.backward)
        return functools.partial(_swept, loop, bodies, self._device)

    def _bodies(
        self, call: CNode, loop: Loop, compiled: Callable[[FuncGraph], Program]
    ) -> dict[int, Body]:
        bodies = {}
        for stage in {stage.body: stage for stage in loop.stages}.values():
            graph = graph_of(call.args[stage.body])
            assert graph is not None
            strips = zip(stage.writes, graph.outputs, strict=True)
            rows = tuple(strip.tensor.sizes[loop.axes[result]] for result, strip in strips)
            nested = holds_loop(graph)
            placed = placed_by_loops(loop, stage) if nested else {}
            bodies[stage.body] = Body(compiled(graph), nested, rows, placed=placed)
        return bodies

    def _program(self, graph: FuncGraph, pick: Callable[[CNode], Callable[..., Any]]) -> Program:
        slots: list[Any] = [None] * (len(graph.parameters) + 1)
        places: dict[AnfNode, int] = {x: place for place, x in enumerate(graph.parameters)}

        def slot(node: AnfNode) -> int:
            if node not in places:
                places[node], weight = len(slots), weight_of(node)
                value = node.value if isinstance(node, ValueNode) else None
                slots.append(self._constant(weight) if weight else value)
            return places[node]

        instructions = []
        for node, dying in last_uses(graph.cnodes(), graph.output).items():
            reads = tuple(slot(arg) for arg in node.args if not graph_of(arg))
            frees = tuple(places[arg] for arg in dying if arg in places)
            instructions.append(Instruction(pick(node), reads, slot(node), frees, self._device))
        return Program(slots, instructions, slot(graph.output))

    def _loaded(self, weight: Weight) -> torch.Tensor:
        return weight.load().to(self._device.place)


class _Nowhere(Sink):
    def write(self, rows: Rows, strip: torch.Tensor) -> None:
        pass


def _swept(loop: Loop, bodies: Mapping[int, Body], device: Device, *sources: Any) -> Any:
    workspace = device.workspace(_INNER)
    is_innermost = not any(body.nested for body in bodies.values())

    def source(rows: Rows) -> Any:
        window = rows.of(sources[rows.tensor])
        return fetched(window, workspace) if is_innermost else window

    with contextlib.closing(Execution(loop, bodies, source, _Nowhere(), workspace)) as execution:
        while not execution.done:
            execution.step()
    return (None,) * len(loop.results)


def fetched(value: Any, workspace: Workspace) -> Any:
    """On the workspace's device. A gradient is added up where it lies."""
    if isinstance(value, Paired):
        return Paired(workspace.fetch(value.value), value.rows, value.gradient)
    return workspace.fetch(value)


def _differentiated(step: Program, *operands: Any) -> tuple[None, ...]:
    """Compute a step under autograd, and go back from its Seeds."""
    values = [x.value.detach().requires_grad_() if isinstance(x, Paired) else x for x in operands]
    leaves = {i: value for i, value in enumerate(values) if isinstance(operands[i], Paired)}
    with torch.enable_grad():
        seeds = step.run(values)
    if pairs := [pair for seed in seeds for pair in seed]:
        ends, given = zip(*pairs, strict=True)
        found = torch.autograd.grad(ends, list(leaves.values()), given, allow_unused=True)
        for place, part in zip(leaves, found, strict=True):
            if part is not None:
                operands[place].add(part)
    return (None,) * len(seeds)
