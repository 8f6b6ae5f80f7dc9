"""Strings kernels into a program: gives values slots, moves and awaits them, and frees them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..ir import AnfNode, CNode, FuncGraph, MakeTuple, TupleGetItem, ValueNode, callee_of
from ..ops import Collective, Loop, Slice
from . import collectives
from .device import Device, Kernel, Scope
from .lazy import loaded
from .program import Instruction, Program

GIVEN = ValueNode(None)
"""Stands for the buffers that the caller gives for the outputs."""


class Assembler:
    """`constant` gives, for a device, the value of a node that is no argument and has no kernel."""

    def __init__(
        self, graph: FuncGraph, scope: Scope, constant: Callable[[AnfNode, Device], Any]
    ) -> None:
        self._output, self._scope, self._constant = graph.output, scope, constant
        self._is_root = scope.role == "root"
        self._instructions: list[Instruction] = []
        self._slot: dict[AnfNode, int] = {p: i for i, p in enumerate((*graph.parameters, GIVEN))}
        self._slots: list[Any] = [None] * len(self._slot)
        self._copies: dict[tuple[AnfNode, Device], int] = {}
        self._homes: dict[AnfNode, Device | None] = dict.fromkeys(
            graph.parameters, None if self._is_root else scope.device
        )
        """The device of each value, where that is known."""
        self._running: dict[AnfNode, Device] = {}
        """Collectives that nothing has waited for."""

    def add(self, node: CNode, kernel: Kernel) -> None:
        reads = tuple(
            self._slot[arg]
            if arg in self._slot and collectives.orders_only(node, arg)
            else self._read(arg, kernel.device, move=not self._reads_in_place(node))
            for arg in kernel.operands
        )
        self._slot[node] = self._emit(kernel.run, reads, kernel.device, node.type_name, node)
        self._homes[node] = self._home(node, kernel)
        if collectives.may_be_running(node):
            self._running[node] = kernel.device

    def program(self, arena_bytes: int) -> Program:
        device = self._scope.device
        output = self._read(self._output, device, move=not self._is_root)
        # Nothing is still on its way when a graph returns.
        if unused := [node for node in self._running if isinstance(callee_of(node), Collective)]:
            awaited = [self._read(node, device, move=False) for node in unused]
            output = self._emit(lambda value, *_: value, (output, *awaited), device)
        last = {slot: each for each in self._instructions for slot in each.reads if slot != output}
        instructions = [
            each._replace(frees=tuple(slot for slot in each.reads if last.get(slot) is each))
            for each in self._instructions
        ]
        return Program(self._slots, instructions, output, arena_bytes)

    def _reads_in_place(self, node: CNode) -> bool:
        """A slice is cut where its operand lies, and a loop fetches only what a step reads."""
        returns = self._is_root and isinstance(node.callee, MakeTuple)
        return returns or isinstance(node.callee, Slice | Loop | TupleGetItem)

    def _home(self, node: CNode, kernel: Kernel) -> Device | None:
        if isinstance(loop := node.callee, Loop):
            # Its results may lie on the host, or in the caller's buffers.
            return None if loop.host or self._scope.storage.returned(node) else kernel.device
        if self._reads_in_place(node) and kernel.operands:
            return self._homes.get(kernel.operands[0])
        return kernel.device

    def _read(self, node: AnfNode, device: Device, move: bool) -> int:
        """The slot that has the finished value of `node`: on `device`, if it must `move`."""
        if node in self._running:
            started = (self._slot[node],)
            self._slot[node] = self._emit(collectives.finished, started, self._running.pop(node))
        if node in self._slot and (not move or node is GIVEN or self._homes.get(node) == device):
            return self._slot[node]
        if (node, device) not in self._copies:
            self._copies[node, device] = self._copy(node, device)
        return self._copies[node, device]

    def _copy(self, node: AnfNode, device: Device) -> int:
        if node not in self._slot:
            return self._new_slot(self._constant(node, device))
        return self._emit(functools.partial(_moved, device), (self._slot[node],), device, "", node)

    def _emit(
        self,
        function: Callable[..., Any],
        reads: tuple[int, ...],
        device: Device,
        label: str = "",
        node: AnfNode | None = None,
    ) -> int:
        writes = self._new_slot(None)
        self._instructions.append(Instruction(function, reads, writes, (), device, label, node))
        return writes

    def _new_slot(self, value: Any) -> int:
        self._slots.append(value)
        return len(self._slots) - 1


def _moved(device: Device, value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_moved(device, item) for item in value)
    value = loaded(value)
    return device.received(value) if isinstance(value, torch.Tensor) else value
