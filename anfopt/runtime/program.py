"""A graph as a flat list of kernels on numbered slots."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..ir import AnfNode
from ..ops.tracers import is_traced
from .device import Device
from .lanes import Schedule


class Instruction(NamedTuple):
    function: Callable[..., Any]
    reads: tuple[int, ...]
    writes: int
    frees: tuple[int, ...]
    device: Device
    label: str = ""
    """The type of the node that it computes, or of the last one if it computes several."""
    node: AnfNode | None = None
    """That node, or the one whose value it brings from another device."""


class Program:
    """`slots` start with one for each argument, then one for the caller's output buffers; those
    of constants are filled. A step's strips take `arena_bytes` of its loop's block."""

    def __init__(
        self,
        slots: list[Any],
        instructions: Sequence[Instruction],
        output: int,
        arena_bytes: int = 0,
    ) -> None:
        self.arena_bytes = arena_bytes
        self.slots, self.instructions, self.output = slots, instructions, output
        self.devices = {instruction.device for instruction in instructions}

    @property
    def is_concurrent(self) -> bool:
        return len(self.devices) > 1

    def __call__(self, *args: Any) -> Any:
        return self.run(list(args))

    def run(self, args: list[Any], given: Mapping[int, torch.Tensor] | None = None) -> Any:
        """Empties `args`, so that each can be freed after its last use.

        A loop that makes output `i` writes it into `given[i]`, if there is one.
        """
        slots = self.slots.copy()
        slots[: len(args) + 1] = *args, {} if given is None else given
        args.clear()
        if self.is_concurrent and not is_traced():  # a tracer sees only its own thread
            return self._run_concurrently(slots)
        for function, reads, writes, frees, _, _, _ in self.instructions:
            slots[writes] = function(*[slots[slot] for slot in reads])
            for slot in frees:
                slots[slot] = None
        return slots[self.output]

    def _run_concurrently(self, slots: list[Any]) -> Any:
        schedule = Schedule()
        for function, reads, writes, frees, device, _, _ in self.instructions:
            slots[writes] = schedule.add(device, function, [slots[slot] for slot in reads])
            for slot in frees:
                slots[slot] = None
        return schedule.run(slots[self.output])
