"""Which loops run from a tape, and on which tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch

from ...ir import AbstractTensor, CNode, MakeTuple
from ...ops import Loop, Permute, Reshape, Slice
from ...support.recent import Recent
from ..device import Workspace
from ..execution import Body
from ..program import Instruction
from .arena import ArenaWorkspace
from .native import layers
from .native.batch import Batch, is_addressable
from .native.library import Library, library
from .tape import Recorder, Tape, Untaped

_MOST_READS = 1 << 16
"""Of all the instructions of a loop's steps. This many make a tape of about 2 MiB."""

_LAYOUTS = 4
"""A loop keeps the tapes for so many layouts of its sources and results."""


def taped(node: CNode, bodies: Mapping[int, Body], contiguous: Set[int]) -> TapedLoop | None:
    loop = node.callee
    assert isinstance(loop, Loop)
    for body in bodies.values():
        if body.nested or body.steady or not all(map(_is_native, body.program.instructions)):
            return None
    steps = ((stage.count, bodies[stage.body].program) for stage in loop.stages)
    reads = sum(count * len(each.reads) for count, step in steps for each in step.instructions)
    if reads > _MOST_READS or not all(map(layers.is_plain, node.args[loop.body_count :])):
        return None
    found = library()
    return found and TapedLoop(found, node, bodies, contiguous)


def _is_native(instruction: Instruction) -> bool:
    if isinstance(instruction.function, Batch | operator.itemgetter):
        return True
    node = instruction.node
    if not isinstance(node, CNode) or not instruction.label or instruction.device.name != "cpu":
        return False
    if isinstance(node.callee, MakeTuple):  # or a look at the heap, which a tape leaves alone
        return all(map(layers.is_plain, node.args))
    return isinstance(node.callee, Permute | Reshape | Slice) and layers.is_plain(node)


class TapedLoop:
    """A Shortcut. The tape for tensors of some strides is recorded when they first come."""

    def __init__(
        self, found: Library, node: CNode, bodies: Mapping[int, Body], contiguous: Set[int]
    ) -> None:
        loop = node.callee
        assert isinstance(loop, Loop)
        self._types = [*(x.tensor for x in node.args[loop.body_count :]), *loop.results]
        self._recorder = functools.partial(Recorder, found, node, bodies, contiguous=contiguous)
        self.tapes = Recent[Tape | None](_LAYOUTS)

    def __call__(
        self,
        sources: Sequence[Any],
        results: Sequence[Any],
        allocate: Callable[[int, bool], torch.Tensor],
        workspace: Workspace,
    ) -> bool:
        tensors = [*sources, *results]
        pairs = zip(tensors, self._types, strict=True)
        if not all(x is None or _is_like(x, like) for x, like in pairs):
            return False
        if any(x is not None and 0 in x.stride() for x in results):  # torch refuses to write to it
            return False
        strides = tuple(None if x is None else x.stride() for x in tensors)
        if not (tape := self.tapes.get(strides, lambda: self._recorded(strides))):
            return False
        for index, inner_channels in tape.inner_channels.items():
            tensors[len(sources) + index] = allocate(index, inner_channels)
        assert isinstance(workspace, ArenaWorkspace)
        tape.play(workspace.block(tape.block_bytes), tensors)
        written = tensors[len(sources) :]
        torch.autograd.graph.increment_version(written)  # a backward pass may have saved one
        return True

    def _recorded(self, strides: Sequence[Sequence[int] | None]) -> Tape | None:
        try:
            return self._recorder(strides).record()
        except Untaped:
            return None


def _is_like(x: Any, like: AbstractTensor) -> bool:
    return is_addressable(x) and x.shape == like.sizes and x.dtype is like.dtype
