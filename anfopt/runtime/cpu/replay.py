"""A small step that runs again and again on the same memory, with little Python between kernels."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...ir import CNode, Shares
from ..device import Workspace
from ..program import Instruction, Program
from .native.batch import Batch


class Replay:
    """The first call records the step, and keeps every value that it makes. A later one copies its
    arguments to where the first ones lay, skips the views, and calls the kernels again."""

    def __init__(self, program: Program, workspace: Workspace) -> None:
        self._program, self._workspace = program, workspace
        self._slots: list[Any] = []
        self._calls: list[Callable[[], None]] = []
        self._tensors: list[int] = []

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        if self._slots:
            places, values = ([each[i] for i in self._tensors] for each in (self._slots, args))
            torch._foreach_copy_(places, values)
            for call in self._calls:
                call()
        else:
            with torch.inference_mode(False), torch.no_grad():  # later calls write to these
                self._workspace.run(self._record, args, {})
        outputs: Sequence[Any] = self._slots[self._program.output]
        return outputs

    def _record(self, args: list[Any], given: object) -> Sequence[Any]:
        self._tensors = [i for i, x in enumerate(args) if isinstance(x, torch.Tensor)]
        slots, calls = self._program.slots.copy(), []
        slots[: len(args) + 1] = *map(_placed, args), given
        for each in self._program.instructions:
            operands = [slots[slot] for slot in each.reads]
            if isinstance(each.function, Batch):
                slots[each.writes], call = each.function.bound(operands)
                call()
                calls.append(call)
                continue
            made = slots[each.writes] = each.function(*operands)
            if not _is_view(each, made, operands):
                calls.append(functools.partial(_again, each.function, operands, _leaves(made)))
        self._slots, self._calls = slots, calls
        return ()


def _placed(x: Any) -> Any:
    """A copy in the layout that the native kernels read and write."""
    if not isinstance(x, torch.Tensor):
        return x
    if x.dim() < 3:
        return x.clone(memory_format=torch.contiguous_format)
    return x.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)


def _is_view(instruction: Instruction, made: Any, operands: Sequence[Any]) -> bool:
    node = instruction.node
    may_be = isinstance(node, CNode) and getattr(node.callee, "shares", None) is not Shares.NONE
    if not may_be and not isinstance(instruction.function, operator.itemgetter):
        return False
    read = {x.untyped_storage() for x in _leaves(operands)}
    return all(x.untyped_storage() in read for x in _leaves(made))


def _again(
    function: Callable[..., Any], operands: Sequence[Any], places: Sequence[torch.Tensor]
) -> None:
    for place, value in zip(places, _leaves(function(*operands)), strict=True):
        if value is not place:
            place.copy_(value)


def _leaves(value: Any) -> list[torch.Tensor]:
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value] if isinstance(value, torch.Tensor) else []
