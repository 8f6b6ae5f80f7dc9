"""Turns graphs into programs: places their nodes, and asks each device for its kernels."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

from ..analysis.bounds import is_fixed
from ..analysis.memory import storage_of
from ..analysis.storage import Storage, strip_rows
from ..errors import InputError
from ..ir import AnfNode, CNode, FuncGraph, MakeTuple, ValueNode, graph_of
from ..ops import Foreign, Loop, OnnxOp, Slice, Stage, composite
from ..ops.collectives import Collective
from ..ops.loop import holds_loop
from ..ops.state import UpdateState
from ..support.collector import uncollected
from ..support.progress import doing
from . import collectives
from .assembler import GIVEN, Assembler
from .device import Device, Kernel, Needs, Outlet, Role, Scope
from .devices import device_named, housed
from .execution import Body, placed_by_loops
from .inductor import CompiledStep
from .layouts import handed_on
from .lazy import sliced
from .loop import LoopRunner
from .program import Program
from .weights import Weights

_KERNELS = ("auto", "direct", "library")


def chosen_kernels() -> str:
    """What "auto" stands for in this environment."""
    chosen = os.environ.get("ANFOPT_KERNELS", "").strip().lower() or "auto"
    if chosen not in _KERNELS:
        raise InputError(f"ANFOPT_KERNELS must be one of {', '.join(_KERNELS)}, not {chosen!r}")
    return chosen


class Compiler:
    """Compiles the graphs of one module. If `traceable`, with torch's public operators alone."""

    def __init__(self, root: FuncGraph, weights: Weights, traceable: bool = False) -> None:
        self.root, self.weights, self.traceable = root, weights, traceable
        self._programs: dict[tuple[FuncGraph, Device, Role, str], Program] = {}
        self._auto = chosen_kernels()
        self._handed_on = {} if traceable else handed_on(root)

    def program(
        self, graph: FuncGraph, device: Device, role: Role, kernels: str = "auto"
    ) -> Program:
        """`device` takes the nodes that have none of their own. `kernels` are as a Loop's."""
        kernels = self._kernels(kernels)
        key = graph, device, role, kernels
        if key not in self._programs:
            scope = Scope(storage_of(graph), self.weights, device, role, kernels, self._handed_on)
            with doing("Choosing kernels and packing weights"), uncollected():
                self._programs[key] = self._compiled(graph, scope)
        return self._programs[key]

    def _kernels(self, asked: str) -> str:
        if asked not in _KERNELS:  # the steps that a compiled or replayed one leaves
            return "library"
        return self._auto if asked == "auto" else asked

    def _compiled(self, graph: FuncGraph, scope: Scope) -> Program:
        self.weights.add(scope.storage.order)
        places = _places(scope)
        kernels = {node: self._kernel(node, on, graph, scope) for node, on in places.items()}
        arena_bytes = 0
        for device in dict.fromkeys(places.values()):
            if not self.traceable:
                kernels, needed = device.tuned(kernels, scope)
                arena_bytes += needed
                if graph is self.root and (first := device.prologue(graph, scope.device)):
                    kernels = {CNode(MakeTuple(), []): Kernel(first, [GIVEN], device)} | kernels
            kernels = device.arranged(kernels, graph, scope)
        assembler = Assembler(graph, scope, functools.partial(self._constant, scope))
        for node, kernel in kernels.items():
            assembler.add(node, kernel)
        program = assembler.program(arena_bytes)
        is_outermost = graph is self.root and not self.traceable
        return housed(program, graph, scope.device) if is_outermost else program

    def _kernel(self, node: CNode, device: Device, graph: FuncGraph, scope: Scope) -> Kernel:
        if isinstance(loop := node.callee, Loop) and is_fixed(node.abstract):
            runner = self._loop(node, loop, device, scope.storage, graph is self.root)
            return Kernel(runner, [GIVEN, *node.args[loop.body_count :]], device)
        if isinstance(node.callee, OnnxOp):
            values = [arg for arg in node.args if not isinstance(arg, ValueNode)]
            return Kernel(OnnxOp.kernel(node, device.place), values, device)
        function = self._function(node, device, scope)
        if isinstance(node.callee, Slice) and scope.role == "root":
            function = functools.partial(sliced, node.callee, function)
        return Kernel(function, node.args, device)

    def _function(self, node: CNode, device: Device, scope: Scope) -> Callable[..., Any]:
        callee = node.callee
        if group := composite.Fusion.of(callee):
            return device.fused(group)
        if isinstance(callee, FuncGraph):
            return self.program(callee, device, "call", scope.kernels)
        if isinstance(callee, Collective):
            return collectives.starter(node, device.place, scope.storage)
        if isinstance(callee, UpdateState):
            return collectives.update_state
        if isinstance(callee, Foreign):
            return callee.on_device(device.place).lower
        index = scope.storage.overwritten(node)
        if index is not None and self.weights.is_constant(node.args[index]):  # it serves every call
            index = None
        return device.kernel(node, index)

    def _loop(
        self, node: CNode, loop: Loop, device: Device, storage: Storage, is_outermost: bool
    ) -> LoopRunner:
        sources = node.args[loop.body_count :]
        recycled = {
            result: source
            for result, source in storage.recycled(node).items()
            if not self.weights.is_constant(sources[source])
        }
        bodies, returned = self._bodies(node, loop, device), storage.returned(node)
        for number, body in bodies.items():
            stages = [stage for stage in loop.stages if stage.body == number]
            if body.nested:
                bodies[number] = body._replace(placed=placed_by_loops(loop, stages[0]))
            elif not body.steady:
                spared = returned.keys() | loop.host
                placed = _placed(device.outlets(body.program), node, stages, recycled, spared)
                bodies[number] = body._replace(placed=placed)
        arena_bytes = max(body.program.arena_bytes for body in bodies.values())
        step_bytes = device.step_bytes(node) if is_outermost else None
        is_tuned = not self.traceable and self._kernels(loop.kernels) != "library"
        needs = Needs(arena_bytes, step_bytes, is_tuned=is_tuned)
        shortcut = device.shortcut(node, bodies, returned.keys()) if is_tuned else None
        return LoopRunner(loop, bodies, device, needs, recycled, returned, shortcut)

    def _bodies(self, node: CNode, loop: Loop, device: Device) -> dict[int, Body]:
        bodies: dict[int, Body] = {}
        handed_over = loop.handed_over(node.args)
        # Weights are packed for the first shape that they meet: let that be the steady step's.
        for stage in sorted(loop.stages, key=lambda stage: -stage.count):
            graph = graph_of(node.args[stage.body])
            assert graph is not None
            nested = holds_loop(graph)
            program = self.program(graph, device, "root" if nested else "step", loop.kernels)
            rows = tuple(strip_rows(graph, i, loop.axes[r]) for i, r in enumerate(stage.writes))
            steady = None
            if stage is handed_over and loop.kernels == "graph":
                steady = device.replayed(graph.name, program.run, len(rows))
            elif stage is handed_over:
                steady = CompiledStep(graph, len(rows), device).stage
            bodies.setdefault(stage.body, Body(program, nested, rows, steady))
        return bodies

    def _constant(self, scope: Scope, node: AnfNode, device: Device) -> Any:
        if not isinstance(node, ValueNode):
            return self.weights.placed(node, device.place)
        graph = graph_of(node)
        return node.value if graph is None else self.program(graph, device, "call", scope.kernels)


def _placed(
    outlets: Mapping[int, Outlet],
    node: CNode,
    stages: Sequence[Stage],
    recycled: Mapping[int, int],
    spared: Set[int],
) -> dict[int, bool]:
    """`Body.placed`, for the step of these `stages`. A result that is `spared` may lie in memory of
    any kind. One that is `recycled` must not replace rows that the step has yet to read."""

    def may_write(stage: Stage, number: int) -> bool:
        if number >= len(stage.writes) or (result := stage.writes[number]) in spared:
            return False
        body = graph_of(node.args[stage.body])
        assert body is not None
        windows = enumerate(stage.windows, len(body.parameters) - len(stage.windows))
        replaced = {index for index, window in windows if window.source == recycled.get(result)}
        return replaced.isdisjoint(outlets[number].rereads)

    return {
        number: outlet.inner_channels
        for number, outlet in outlets.items()
        if all(may_write(stage, number) for stage in stages)
    }


def _places(scope: Scope) -> dict[CNode, Device]:
    """The nodes that run, in order, and where.

    A slice runs with its first user, so that it never waits for another device's work.
    """
    places: dict[CNode, Device] = {}
    for node in reversed(scope.storage.order):
        if scope.weights.is_constant(node):
            continue
        user = scope.storage.users[node][0]
        if isinstance(node.callee, Slice) and user in places:
            places[node] = places[user]
        else:
            places[node] = device_named(node.device) if node.device else scope.device
    return dict(reversed(places.items()))
