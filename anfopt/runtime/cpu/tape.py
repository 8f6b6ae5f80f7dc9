"""All the steps of a loop as one list of calls of the library, with the address of every strip.

Python takes as long for a step as a small layer does: it comes back to caches that the kernels have
emptied, while all other threads wait. So steps that have only native kernels and views are walked
through once, without running them. What outlives a step gets a place in the loop's block.
"""

from __future__ import annotations

import array
import collections
import math
import operator
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import torch

from ...ir import AbstractTensor, CNode, MakeTuple
from ...ops import Loop, Stage, Window
from ..execution import Body
from ..program import Instruction
from .arena import spaced
from .native.batch import Batch, perform
from .native.library import Library
from .storing import storer
from .views import View, dense_strides, has_inner_channels, has_strides, view_of

NOWHERE, BLOCK, FIRST_TENSOR = range(3)
"""What an address is counted from. The loop's sources follow, and then its results."""

_AT_ONCE = 32
"""Calls, between which Python can see a Ctrl-C."""

_SLIGHT = 4 << 20


class Place(NamedTuple):
    """A tensor that starts `offset` bytes after its `base`. One that outlives the kernels of its
    step lies in the `buffer` of the block that starts at that offset."""

    base: int
    offset: int
    strides: Sequence[int]
    buffer: int | None = None

    def moved(self, axis: int, rows: int, dtype: torch.dtype) -> Place:
        return self._replace(offset=self.offset + rows * self.strides[axis] * dtype.itemsize)


class Untaped(Exception):
    """Something in the loop needs torch."""


class Tape(NamedTuple):
    """`calls` are rows of abi.Call. A word is its offset plus the address of its base."""

    library: Library
    calls: Any
    bases: Any
    offsets: Any
    block_bytes: int
    inner_channels: Mapping[int, bool]
    """For each result that has to be allocated."""
    batches: Mapping[Batch, int]
    """With how often each is called. The calls point into them."""

    def play(self, block: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
        addresses = np.array([0, block.data_ptr(), *(x.data_ptr() for x in tensors)], np.int64)
        words = addresses[self.bases] + self.offsets
        first, size, count = self.calls.ctypes.data, self.calls.strides[0], len(self.calls)
        at = words.ctypes.data
        for done in range(0, count, _AT_ONCE):
            perform(self.library, first + done * size, min(count - done, _AT_ONCE), at)


class _Buffers:
    """Places in the block from `start` on. Each takes one that a buffer of its size has had,
    whose lines lie with the same threads, or else the lowest gap that holds it."""

    def __init__(self, start: int) -> None:
        self._start = self.end = start
        self._sizes: dict[int, int] = {}
        self._gaps: list[tuple[int, float]] = []
        self._used = collections.defaultdict[int, dict[int, None]](dict)
        self._most = 0
        """The bytes that were taken at once."""

    def take(self, size: int) -> int:
        size = spaced(size)
        fits = [gap for gap in self._gaps if gap[0] + size <= gap[1]]
        used = (
            (at, gap) for at in self._used[size] for gap in fits if gap[0] <= at <= gap[1] - size
        )
        start, gap = next(used, (fits[0][0], fits[0]))
        place = self._gaps.index(gap)
        self._gaps[place : place + 1] = (gap[0], start), (start + size, gap[1])
        self._sizes[start], self._used[size][start] = size, None
        self.end = max(self.end, start + size)
        return start

    def keep_only(self, values: Sequence[Any]) -> None:
        self._most = max(self._most, sum(self._sizes.values()))
        live = sorted({x.buffer for x in values if isinstance(x, Place) and x.buffer is not None})
        self._sizes = {start: self._sizes[start] for start in live}
        ends = self._start, *(start + size for start, size in self._sizes.items())
        self._gaps = [gap for gap in zip(ends, (*live, math.inf), strict=True) if gap[0] < gap[1]]

    def is_wasteful(self) -> bool:
        """Whether its gaps take more than a loop may add to its prediction."""
        self.keep_only(())
        return self.end - self._start - self._most > max(self.end // 8, _SLIGHT)


class Recorder:
    """Walks through a loop whose sources, and then results, have these `strides`. A result that has
    none will be dense: channels-last if its first strip is, unless it must be `contiguous`."""

    def __init__(
        self,
        library: Library,
        node: CNode,
        bodies: Mapping[int, Body],
        strides: Sequence[Sequence[int] | None],
        contiguous: Set[int],
    ) -> None:
        assert isinstance(node.callee, Loop)
        self._library, self._loop, self._bodies = library, node.callee, bodies
        self._sources = [x.tensor for x in node.args[self._loop.body_count :]]
        self._contiguous, self._inner_channels = contiguous, dict[int, bool]()
        self._unwritten = {
            base: Place(base, 0, each)
            for base, each in enumerate(strides, FIRST_TENSOR)
            if each is not None
        }
        """By its base: a source, or the rest of a result."""
        self._buffers = _Buffers(spaced(max(body.program.arena_bytes for body in bodies.values())))
        self._calls: list[tuple[int, ...]] = []
        self._bases, self._offsets = array.array("i"), array.array("q")
        self._batches = collections.Counter[Batch]()
        self._stores: dict[tuple[object, ...], Batch] = {}

    def record(self) -> Tape:
        """Raises Untaped."""
        kept: Sequence[Place] = ()
        for stage in self._loop.stages:
            for step in range(stage.count):
                kept = self._step(stage, [*kept, *(self._window(w, step) for w in stage.windows)])
        if self._buffers.is_wasteful():
            raise Untaped
        words = np.array(self._calls, np.int64), np.array(self._bases), np.array(self._offsets)
        return Tape(self._library, *words, self._buffers.end, self._inner_channels, self._batches)

    def _window(self, window: Window, step: int) -> Place:
        whole = self._unwritten[FIRST_TENSOR + window.source]
        if window.axis is None:
            return whole
        start = window.start + step * window.stride
        return whole.moved(window.axis, start, self._sources[window.source].dtype)

    def _rest(self, index: int, inner_channels: bool) -> Place:
        """Of a result. If that has no layout yet, it takes this one where it may."""
        base, sizes = FIRST_TENSOR + len(self._sources) + index, self._loop.results[index].sizes
        if base not in self._unwritten:
            inner_channels &= index not in self._contiguous
            order = (0, *range(2, len(sizes)), 1) if inner_channels else range(len(sizes))
            self._unwritten[base] = Place(base, 0, dense_strides(sizes, order))
            self._inner_channels[index] = inner_channels
        return self._unwritten[base]

    def _step(self, stage: Stage, args: list[Place]) -> Sequence[Place]:
        """Returns what it keeps."""
        body = self._bodies[stage.body]
        given = {i: self._rest(stage.writes[i], layout) for i, layout in body.placed.items()}
        slots = body.program.slots.copy()
        slots[: len(args) + 1] = *args, given
        for each in body.program.instructions:
            if isinstance(each.function, Batch):
                self._buffers.keep_only(slots)
            slots[each.writes] = self._made(each, [slots[slot] for slot in each.reads])
            for slot in each.frees:
                slots[slot] = None
        made = [_placed(value) for value in slots[body.program.output]]
        for strip, index, rows in zip(made, stage.writes, body.rows, strict=False):
            axis = self._loop.axes[index]
            like = self._loop.results[index].resized(axis, rows)
            rest = self._rest(index, has_inner_channels(like.sizes, strip.strides))
            if strip is not rest:
                self._store(strip, rest, like)
            self._unwritten[rest.base] = rest.moved(axis, rows, like.dtype)
        return made[len(stage.writes) :]

    def _made(self, instruction: Instruction, operands: list[Any]) -> Any:
        function, node = instruction.function, instruction.node
        if isinstance(function, Batch):
            return self._results(function, operands)
        if isinstance(function, operator.itemgetter):
            return function(*operands)
        assert isinstance(node, CNode)
        if isinstance(node.callee, MakeTuple):
            return operands
        place = _placed(operands[0])
        if not (view := view_of(node, View(node, 0, place.strides))):
            raise Untaped
        offset = place.offset + view.offset * node.tensor.dtype.itemsize
        return place._replace(offset=offset, strides=view.strides)

    def _results(self, batch: Batch, operands: list[Any]) -> Any:
        given = operands.pop(0) if batch.outlets else {}
        starts, results = [], []
        for result, offset, number in batch.results:
            if number in given and has_strides(result.shape, given[number].strides, result.strides):
                place = given[number]
            elif offset is None:
                buffer = self._buffers.take(result.nbytes)
                place = Place(BLOCK, buffer, result.strides, buffer)
            else:
                place = Place(BLOCK, offset, result.strides)
            starts.append(place)
            for axis, start, _ in result.crops:
                place = place.moved(axis, start, result.dtype)
            results.append(place)
        self._call(batch, [_placed(x) for x in operands], starts)
        return results[0] if len(results) == 1 else results

    def _store(self, strip: Place, place: Place, like: AbstractTensor) -> None:
        key = like, tuple(strip.strides), tuple(place.strides)
        if key not in self._stores:
            adjacent = (dim for dim, n in enumerate(like.sizes) if n > 1 == strip.strides[dim])
            if not (store := storer(self._library, like, next(adjacent, None), place.strides)):
                raise Untaped
            self._stores[key] = store
        self._call(self._stores[key], [strip], [place])

    def _call(self, batch: Batch, inputs: Sequence[Place], results: Sequence[Place]) -> None:
        """With its words in the order that Batch gives them."""
        self._batches[batch] += 1
        self._calls.append(batch.call(len(self._offsets)))
        bases, offsets = [BLOCK], [0]
        for base, offset, strides, _ in inputs:
            bases += base, *[NOWHERE] * len(strides)
            offsets += offset, *strides
        self._bases.extend([*bases, *(place.base for place in results)])
        self._offsets.extend([*offsets, *(place.offset for place in results)])


def _placed(value: Place | torch.Tensor) -> Place:
    """A tensor is a constant, which its program holds."""
    return value if isinstance(value, Place) else Place(NOWHERE, value.data_ptr(), value.stride())
