"""One call of a planned graph whose tensors lie in files: it gives the runtime lazy ones."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
import torch

from ..analysis.files import is_streamed, walks
from ..analysis.memory import storage_of
from ..analysis.storage import is_parked
from ..data import Array, Box, Sink, Source, dtype_of
from ..data.base import extents, nbytes, pieces, shifted
from ..data.blocks import whole
from ..data.reading import Reader, Walk, reader_bytes
from ..data.scratch import Scratch
from ..data.shelves import Parked
from ..data.writing import Writer, writer_bytes
from ..ir import AbstractTensor, AnfNode, FuncGraph
from ..ops import Foreign
from ..runtime.lazy import Given, Lazy, loaded
from ..runtime.program import Program
from ..support.host import available_memory
from ..support.internals import without_autocast

Progress: TypeAlias = Callable[[float], None]
"""Is told the share of a run that is done, from 0 to 1."""

LEAST_ROOM, MOST_ROOM = 1 << 18, 1 << 24
"""For the slabs of a source, or the blocks of a sink."""


def is_held_whole(source: Source) -> bool:
    """A small source, or one whose format has no windows."""
    is_one_chunk = all(map(int.__ge__, source.chunks, source.shape))
    return is_one_chunk or nbytes(source.shape, source.dtype) <= LEAST_ROOM


def held_by(data: Source | Sink) -> int:
    """The least memory that it takes throughout a run."""
    if isinstance(data, Sink):
        return writer_bytes(data) + LEAST_ROOM
    if is_held_whole(data):
        return nbytes(data.shape, data.dtype)
    return reader_bytes(data) + LEAST_ROOM


class Transfer:
    """Each source and sink gets `room` bytes for its buffers. What a loop parks goes to disk; with
    `on_host`, only what the host has no memory for. Leaving the context ends its threads."""

    def __init__(
        self,
        graph: FuncGraph,
        scratch: Scratch,
        room: int,
        progress: Progress | None,
        *,
        on_host: bool,
    ) -> None:
        self._graph, self._storage = graph, storage_of(graph)
        self._scratch, self._room, self._on_host = scratch, room, on_host
        self._writers: list[Writer] = []
        self._closing = contextlib.ExitStack()
        self._closing.callback(scratch.close)
        self._progress, self._lock = progress, threading.Lock()
        self._moved = self._to_move = 0
        """Elements, by which progress is told."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with self._closing:
            if kind is None:
                for writer in self._writers:
                    writer.finish()
                if self._progress:
                    self._progress(1.0)

    def writing(self, sink: Sink, own: Box | None = None) -> Lazy:
        """The sink, or its box `own`, which is made of whole chunks. It cannot be read back."""
        writer = Writer(sink, self._room, self._scratch, own)
        self._closing.callback(writer.close)
        self._writers.append(writer)
        box = own or whole(sink.shape)
        self._to_move += math.prod(extents(box))

        def write(box: Box, values: torch.Tensor) -> None:
            writer.write(box, _array(values.float() if values.dtype == torch.bfloat16 else values))

        return self._lazy(box, _unreadable, write)

    def parked(self, like: AbstractTensor) -> Lazy:
        """A tensor on disk, which goes when nothing refers to it any more."""
        stored = torch.int16 if like.dtype == torch.bfloat16 else like.dtype
        file = Parked(self._scratch, like.sizes, dtype_of(torch.empty(0, dtype=stored)))
        return self._lazy(
            whole(like.sizes),
            lambda box, _: torch.from_numpy(file.read(box)).view(like.dtype),
            lambda box, values: file.write(box, _array(values.view(stored))),
        )

    def run(self, program: Program, inputs: Sequence[Any], places: Mapping[int, Any]) -> list[Any]:
        """The flat outputs. Those that have `places` are put there, and are None here."""
        pairs = zip(self._graph.parameters, inputs, strict=True)
        args = [self._reading(p, x) if isinstance(x, Source) else x for p, x in pairs]
        given = {}
        for node, place in self._storage.outputs.items():
            if is_streamed(node) and place in places:
                is_read = len(self._storage.users[node]) > 1 and isinstance(places[place], Lazy)
                given[place] = self.parked(node.tensor) if is_read else places[place]
        for node in filter(is_parked, self._storage.order):
            self._to_move += node.tensor.numel + _elements(self._walks(node))
        with torch.no_grad(), without_autocast():  # kernels suit their operands' types
            result = program.run(args, Given(given, self._park))
            outputs = list(result) if isinstance(result, tuple) else [result]
            for place, target in places.items():
                if outputs[place] is not target:
                    copy(outputs[place], target)
                outputs[place] = None
            return [x.clone() if torch.is_tensor(x) else loaded(x) for x in outputs]  # or a weight

    def _park(self, like: AbstractTensor) -> Lazy | None:
        fits = self._on_host and like.nbytes < available_memory() / 2
        return None if fits else self.parked(like)

    def _walks(self, node: AnfNode) -> list[Walk]:
        found = [Walk(*walk) for walk in walks(self._storage, node)]
        return found + [Walk(whole(node.tensor.sizes), None)] * (node in self._storage.outputs)

    def _reading(self, parameter: AnfNode, source: Source) -> Lazy | torch.Tensor:
        dtype = parameter.tensor.dtype
        if is_held_whole(source):
            array = np.require(source.read(), requirements=["C", "W"])
            ops = (node.callee for node in self._storage.order)
            writes = any(isinstance(op, Foreign) and op.writes for op in ops)
            return torch.from_numpy(array).to(dtype, copy=writes)  # it may be the caller's own
        found = self._walks(parameter)
        reader = Reader(source, found, self._room, self._scratch)
        self._closing.callback(reader.close)
        self._to_move += _elements(found)
        return self._lazy(
            whole(source.shape),
            lambda box, axis: torch.from_numpy(reader.read(box, axis)).to(dtype),
            _unwritable,
        )

    def _lazy(self, box: Box, read: Callable[..., Any], write: Callable[..., Any]) -> Lazy:
        read, write = (functools.partial(self._counted, move) for move in (read, write))
        return Lazy(box, read, write)

    def _counted(self, move: Callable[..., Any], box: Box, *args: Any) -> Any:
        with self._lock:  # devices have a thread each
            result = move(box, *args)
            self._moved += math.prod(extents(box))
            if self._progress:
                self._progress(min(0.999, self._moved / max(1, self._to_move)))
        return result


def copy(value: Any, target: Any) -> None:
    """Between tensors, of which either may be lazy."""
    if not isinstance(value, Lazy):
        target.copy_(torch.as_tensor(value))
        return
    for part in parts(extents(value.box), LEAST_ROOM // 4):
        values = value.read(shifted(part, value.box), None)
        if isinstance(target, Lazy):
            target.write(shifted(part, target.box), values)
        else:
            target[part].copy_(values)


def parts(shape: Sequence[int], most: int) -> Iterable[Box]:
    """Boxes of at most so many elements that cover `shape`, as near to cubes as can be."""
    unit = [max(1, size) for size in shape]
    while math.prod(unit) > most:
        unit[unit.index(max(unit))] = -(-max(unit) // 2)
    return (part for _, _, part in pieces(whole(tuple(shape)), tuple(unit)))


def _elements(found: Iterable[Walk]) -> int:
    return sum(math.prod(extents(walk.box)) for walk in found)


def _array(values: torch.Tensor) -> Array:
    return values.numpy(force=True)


def _unreadable(box: Box, axis: int | None) -> torch.Tensor:
    raise AssertionError("an output that is read again has to be parked")


def _unwritable(box: Box, values: torch.Tensor) -> None:
    raise AssertionError("an input is never written")
