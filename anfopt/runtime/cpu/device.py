"""The kernel table of the CPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch

from ...analysis.memory import step_bytes
from ...ir import CNode
from ...ops import Loop, composite
from ...target import CPU
from ..device import Call, Device, Kernel, Needs, Outlet, Scope, Shortcut, Workspace
from . import arena, calls, heap, kernels
from .blocks import BlockRunner
from .launches import launches
from .native.batch import Batch
from .picking import Picker
from .placing import placed
from .replay import Replay
from .storing import NativeWorkspace
from .taping import taped


class Cpu(Device):
    def kernel(self, node: CNode, overwritten: int | None) -> Callable[..., Any]:
        return kernels.select(node, overwritten)

    def fused(self, group: composite.Fusion) -> Callable[..., Any]:
        return BlockRunner(group)

    def tuned(self, plain: dict[CNode, Kernel], scope: Scope) -> tuple[dict[CNode, Kernel], int]:
        picker = Picker([n for n, kernel in plain.items() if kernel.device == self], self, scope)
        picked = plain | picker.kernels | launches(picker, scope.storage)
        return placed({node: each for node, each in picked.items() if each}, self, scope)

    def outlets(self, step: Any) -> Mapping[int, Outlet]:
        batches = (each.function for each in step.instructions if isinstance(each.function, Batch))
        return dict(pair for batch in batches for pair in batch.outlets.values())

    def shortcut(self, loop: CNode, bodies: Any, contiguous: Set[int]) -> Shortcut | None:
        return taped(loop, bodies, contiguous)

    def repeated(self, step: Any) -> Callable[[list[Any]], Sequence[Any]]:
        return Replay(step, self.workspace(Needs(step.arena_bytes, None)))

    def step_bytes(self, loop: CNode) -> int:
        assert isinstance(loop.callee, Loop)
        return step_bytes(loop, loop.callee, CPU)

    def workspace(self, needs: Needs) -> Workspace:
        calls.drop_kept()
        return (NativeWorkspace if needs.is_tuned else arena.ArenaWorkspace)(needs)

    def caller(self, program: Any, has_loops: bool) -> Call:
        return calls.Caller(program, has_loops)

    def reserve(self, nbytes: int) -> None:
        calls.drop_kept()

    def warm(self) -> None:
        """After a module has been built."""
        heap.warm()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return arena.empty(shape, dtype)
