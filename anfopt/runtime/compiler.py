"""Turns graphs into programs: places nodes, folds constants, and picks kernels."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

import torch

from ..analysis.memory import own_bytes, step_bytes
from ..analysis.storage import Storage, strip_rows
from ..errors import InputError
from ..ir import (
    AnfNode,
    CNode,
    FuncGraph,
    MakeTuple,
    TupleGetItem,
    ValueNode,
    callee_of,
    graph_of,
    weight_of,
)
from ..ops import Cast, Concat, Foreign, Loop, Op, Permute, Reshape, Slice
from ..ops.collectives import Collective
from ..ops.composite import Kernel
from ..ops.loop import holds_loop
from ..ops.state import UpdateState
from ..target import CPU
from . import collectives, devices, kernels
from .cpu import heap
from .cpu.fusing import Call, Fuser
from .cpu.native.launch import Launch
from .cpu.placing import batched
from .fused import kernel_runner
from .loop import Body, LoopRunner
from .program import Instruction, Program
from .steady import with_steady_step

Role = Literal["root", "call", "step"]
"""The inputs and outputs of a root may lie on any device; those of others, on the program's.
A step is the body of a loop that holds no other loop."""

_GIVEN = ValueNode(None)
"""Stands for the buffers that the caller gives for the outputs."""

_CPU_KERNELS = ("auto", "direct", "library")


class Compiler:
    """Compiles the graphs of one module. They share one copy of each weight per device.

    With `traceable`, it picks only torch's public operators.
    """

    def __init__(self, root: FuncGraph, traceable: bool = False) -> None:
        self.root, self.traceable = root, traceable
        self.kernels = os.environ.get("ANFOPT_KERNELS", "").strip().lower() or "auto"
        if self.kernels not in _CPU_KERNELS:
            known = ", ".join(_CPU_KERNELS)
            raise InputError(f"ANFOPT_KERNELS must be one of {known}, not {self.kernels!r}")
        self._programs: dict[tuple[FuncGraph, str, str, Role], Program] = {}
        self._cache: dict[Hashable, Any] = {}
        self._storages: set[torch.UntypedStorage] = set()

    def for_tracers(self) -> Compiler:
        """A traceable compiler that shares these weights."""
        other = Compiler(self.root, traceable=True)
        other._cache, other._storages, other.kernels = self._cache, self._storages, self.kernels
        return other

    def program(self, graph: FuncGraph, device: str, role: Role, kernels: str = "auto") -> Program:
        if self.traceable or kernels not in _CPU_KERNELS:
            kernels = "library"
        key = graph, device, self.kernels if kernels == "auto" else kernels, role
        if key not in self._programs:
            self._programs[key] = _Builder(self, *key).program()
        return self._programs[key]

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` lies in a constant that the programs read on every call."""
        return tensor.untyped_storage() in self._storages

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._cache:
            made = self._cache[key] = make()
            if isinstance(made, torch.Tensor):
                self._storages.add(made.untyped_storage())
        return self._cache[key]


class _Builder:
    def __init__(
        self, compiler: Compiler, graph: FuncGraph, device: str, kernels: str, role: Role
    ) -> None:
        is_root, self.is_step = role == "root", role == "step"
        self.compiler, self.graph, self.default, self.is_root = compiler, graph, device, is_root
        self.storage, self.kernels = Storage(graph), kernels
        self.slots: list[Any] = [None] * (len(graph.parameters) + 1)
        self.slot: dict[AnfNode, int] = {p: i for i, p in enumerate((*graph.parameters, _GIVEN))}
        self.copies: dict[tuple[AnfNode, str], int] = {}
        self.calls: list[tuple[Callable[..., Any], tuple[int, ...], int, str]] = []
        # The device of each value, where that is known.
        self.home: dict[AnfNode, str] = {} if is_root else dict.fromkeys(graph.parameters, device)
        self.keys: dict[AnfNode, Hashable] = {}
        self.running: dict[AnfNode, str] = {}
        self.labels: dict[int, str] = {}
        for node in self.storage.order:
            keys = [self._key(arg) for arg in node.args]
            if isinstance(node.callee, Slice | Permute | Reshape | Cast | Concat) and all(keys):
                self.keys[node] = (node.callee, *keys)

    def program(self) -> Program:
        order = [node for node in self.storage.order if node not in self.keys]
        places = self._places(order)
        fuser = Fuser(
            self.storage,
            {} if self.compiler.traceable else places,
            self._key,
            self._once,
            self.kernels,
            self.is_step,
        )
        found = (fuser.calls[n] if n in fuser.calls else self._call(n, places[n]) for n in order)
        chosen = {node: call for node, call in zip(order, found, strict=True) if call}
        in_turn = self.is_step and set(places.values()) == {"cpu"}
        calls, arena_bytes = batched(chosen, self.storage, in_turn)
        unchecked = 0
        for node, (function, args) in calls.items():
            device = places.get(node, "cpu")
            self._add(node, function, args, device)
            is_mapped = arena_bytes and isinstance(chosen.get(node), Launch)
            unchecked += 0 if is_mapped else own_bytes(node)
            if unchecked >= heap.CHECK_EVERY and device == "cpu" and not self.is_root:
                self.calls.append((heap.check, (), self._new_slot(), "cpu"))
                unchecked = 0
        output = self._read(self.graph.output, self.default, move=not self.is_root)
        if unused := [node for node in self.running if isinstance(callee_of(node), Collective)]:
            reads = output, *(self._read(node, self.default, move=False) for node in unused)
            output = self._new_slot()  # nothing is still on its way when a graph returns
            self.calls.append((lambda value, *_: value, reads, output, self.default))
        last = {slot: i for i, (_, reads, _, _) in enumerate(self.calls) for slot in reads}
        return Program(
            self.slots,
            [
                Instruction(
                    function,
                    reads,
                    writes,
                    tuple(slot for slot in reads if last[slot] == i and slot != output),
                    device,
                    self.labels.get(writes, ""),
                )
                for i, (function, reads, writes, device) in enumerate(self.calls)
            ],
            output,
            arena_bytes,
        )

    def _places(self, order: Sequence[CNode]) -> dict[CNode, str]:
        """A slice runs with its first user, so that it never waits for another device's work."""
        places: dict[CNode, str] = {}
        for node in reversed(order):
            user = self.storage.users[node][0]
            follows = isinstance(node.callee, Slice) and user in places
            places[node] = places[user] if follows else node.device or self.default
        return places

    def _once(
        self, key: Hashable, nodes: Sequence[AnfNode], make: Callable[..., Any], given: bool
    ) -> Any:
        def build() -> Any:
            return make(*(self._loaded(node).cpu() for node in nodes if given))

        return self.compiler.once((key, *map(self._key, nodes)), build)

    def _call(self, node: CNode, device: str) -> Call:
        callee, target = node.callee, devices.torch_device(device)
        if kernel := Kernel.of(callee):
            return kernel_runner(kernel, target), node.args
        if isinstance(callee, FuncGraph):
            return self.compiler.program(callee, device, "call", self.kernels), node.args
        if isinstance(callee, Loop):
            return self._loop(node, callee, device), [_GIVEN, *node.args[callee.body_count :]]
        if isinstance(callee, Collective):
            return collectives.starter(node, target, self.storage), node.args
        if isinstance(callee, UpdateState):
            return collectives.update_state, node.args
        if isinstance(callee, Foreign):
            return callee.on_device(target).lower, node.args
        index = self.storage.overwritten(node)
        if index is not None and node.args[index] in self.keys:  # it serves every call
            index = None
        return kernels.select(node, target, index), node.args

    def _loop(self, node: CNode, loop: Loop, device: str) -> LoopRunner:
        bodies = {}
        # Weights are packed for the first shape that they meet: let that be the steady step's.
        for stage in sorted(loop.stages, key=lambda stage: -stage.count):
            body = graph_of(node.args[stage.body])
            assert body is not None
            nested = holds_loop(body)
            rows = tuple(strip_rows(body, i, loop.axes[r]) for i, r in enumerate(stage.writes))
            program = self.compiler.program(
                body, device, "root" if nested else "step", loop.kernels
            )
            bodies[stage.body] = Body(program, nested, rows)
        target = devices.torch_device(device)
        bodies = with_steady_step(node, bodies, target)
        sources, returned = node.args[loop.body_count :], self.storage.returned(node)
        spent = self.storage.recycled(node).items()
        recycled = {result: i for result, i in spent if sources[i] not in self.keys}
        outermost = self.graph is self.compiler.root and device == "cpu"
        step = step_bytes(node, loop, CPU) if outermost else None
        return LoopRunner(loop, bodies, target, recycled, returned, step)

    def _add(
        self, node: CNode, function: Callable[..., Any], args: Sequence[AnfNode], device: str
    ) -> None:
        callee = node.callee
        # A slice is cut where its operand lies, and a loop fetches only the rows that a step reads.
        stays = isinstance(callee, Slice | Loop | TupleGetItem)
        stays = stays or (isinstance(callee, MakeTuple) and self.is_root)
        reads = tuple(
            self.slot[arg]
            if arg in self.slot and collectives.orders_only(node, arg)
            else self._read(arg, device, move=not stays)
            for arg in args
        )
        self.slot[node] = self._new_slot()
        self.calls.append((function, reads, self.slot[node], device))
        self.labels[self.slot[node]] = node.type_name
        if collectives.may_be_running(node):
            self.running[node] = device
        if isinstance(callee, Loop):  # its results may lie on the host, or in the caller's buffers
            device = "" if callee.host or self.storage.returned(node) else device
        elif stays and args:
            device = self.home.get(args[0], "")
        self.home[node] = device

    def _read(self, node: AnfNode, device: str, move: bool) -> int:
        if node in self.running:
            started, self.slot[node] = self.slot[node], self._new_slot()
            wait = collectives.finished, (started,), self.slot[node], self.running.pop(node)
            self.calls.append(wait)
        if node in self.slot and (not move or self.home.get(node) == device):
            return self.slot[node]
        if (node, device) not in self.copies:
            slot = self.copies[node, device] = self._new_slot()
            if node in self.slot:
                send = functools.partial(_moved, device=devices.torch_device(device))
                self.calls.append((send, (self.slot[node],), slot, device))
            else:
                self.slots[slot] = self._constant(node, device)
        return self.copies[node, device]

    def _new_slot(self) -> int:
        self.slots.append(None)
        return len(self.slots) - 1

    def _key(self, node: AnfNode) -> Hashable:
        """What identifies a constant tensor across graphs; None for any other node."""
        return weight_of(node) or self.keys.get(node)

    def _constant(self, node: AnfNode, device: str) -> Any:
        if isinstance(node, ValueNode):
            graph = graph_of(node)
            return (
                node.value
                if graph is None
                else self.compiler.program(graph, device, "call", self.kernels)
            )

        def make() -> torch.Tensor:
            return self._loaded(node).to(devices.torch_device(device)).contiguous()

        return self.compiler.once((self._key(node), device), make)

    def _loaded(self, node: AnfNode) -> torch.Tensor:
        if weight := weight_of(node):
            return weight.load()
        assert isinstance(node, CNode) and isinstance(node.callee, Op)
        result: torch.Tensor = node.callee.lower(*map(self._loaded, node.args))
        return result


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, tuple):
        return tuple(_moved(item, device) for item in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value
