"""Takes strips of any shape, and writes each chunk of a sink once, whole, on a thread.

Blocks are filled in memory. Those that the room cannot hold wait on disk: the ones at the edge
of a band, say, which the next band completes.
"""

from __future__ import annotations

import collections
import math
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from .base import Array, Box, Shape, Sink, extents, nbytes, pieces, shifted
from .blocks import block_of, box_of, is_blocked, whole
from .raw import BUFFER
from .scratch import Scratch
from .shelves import Shelf


def writer_bytes(sink: Sink) -> int:
    """What a Writer holds beside its room."""
    if not is_blocked(sink):
        return sink.held_bytes
    size = nbytes(block_of(sink), sink.dtype)
    return sink.held_bytes + size + min(size, BUFFER)


class Writer:
    """Waiting strips and open blocks take at most `room` bytes. It is to be given each element of
    `own`, a box of whole chunks, once."""

    def __init__(self, sink: Sink, room: int, scratch: Scratch, own: Box | None = None) -> None:
        self._sink, self._own = sink, own or whole(sink.shape)
        self._block = block_of(sink) if is_blocked(sink) else None
        self._room = room // 2
        self._waiting = collections.deque[tuple[Future[None], int]]()
        self._waiting_bytes = 0
        self._open = collections.OrderedDict[Shape, Array]()
        self._missing: dict[Shape, int] = {}
        """For each block that is begun, the elements that it lacks."""
        if self._block:
            self._shelf = Shelf(scratch, self._block, sink.dtype)
        self._thread = ThreadPoolExecutor(1, "anfopt-write")

    def write(self, box: Box, array: Array) -> None:
        """`array` is not kept. An earlier failure to write is raised here, or by `finish`."""
        if array.nbytes <= self._room:
            self._wait(self._room - array.nbytes)
            copy = np.array(array, self._sink.dtype)
            self._waiting.append((self._thread.submit(self._take, box, copy), array.nbytes))
            self._waiting_bytes += array.nbytes
            return
        axis = next(axis for axis, size in enumerate(array.shape) if size > 1)
        rows = max(1, array.shape[axis] * self._room // 2 // array.nbytes)
        unit = (*array.shape[:axis], rows, *array.shape[axis + 1 :])
        for _, _, part in pieces(whole(array.shape), unit):
            self.write(shifted(part, box), array[part])

    def finish(self) -> None:
        self._wait(-1)
        assert not self._missing

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._open.clear()

    def _wait(self, most: int) -> None:
        while self._waiting and (self._waiting_bytes > most or self._waiting[0][0].done()):
            done, size = self._waiting.popleft()
            done.result()
            self._waiting_bytes -= size

    def _take(self, box: Box, array: Array) -> None:
        if not self._block:
            self._sink.write(box, array)
            return
        local = tuple(
            slice(s.start - o.start, s.stop - o.start) for s, o in zip(box, self._own, strict=True)
        )
        for index, inside, part in pieces(local, self._block):
            place = shifted(box_of(index, self._block, extents(self._own)), self._own)
            self._add(index, place, inside, array[part])

    def _add(self, index: Shape, place: Box, inside: Box, values: Array) -> None:
        if index not in self._missing:
            if values.shape == extents(place):
                self._sink.write(place, values)
                return
            self._begin(index, extents(place))
        if index in self._open:
            self._open[index][inside] = values
            self._open.move_to_end(index)
        else:
            self._shelf.write(index, inside, values)
        self._missing[index] -= values.size
        if not self._missing[index]:
            del self._missing[index]
            block = self._open.pop(index) if index in self._open else self._shelf.read(index)
            self._shelf.drop(index)
            self._sink.write(place, block)

    def _begin(self, index: Shape, shape: Shape) -> None:
        assert self._block is not None
        most = self._room // nbytes(self._block, self._sink.dtype)
        if self._open and len(self._open) >= most:
            self._shelf.put(*self._open.popitem(last=False))
        self._missing[index] = math.prod(shape)
        block = np.zeros(shape, self._sink.dtype)
        if most:
            self._open[index] = block
        else:
            self._shelf.put(index, block)
