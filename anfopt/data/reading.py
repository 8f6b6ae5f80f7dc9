"""Serves the windows of a source, and decodes each of its chunks once.

Windows are cut from slabs: runs of rows of one band, which a thread reads ahead. What will be
read is known beforehand, so a block that a later slab needs too waits on disk until then.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from .base import Array, Box, Shape, Source, extents, nbytes, pieces, shifted
from .blocks import block_of, box_of, fastest_first, grid_of, is_blocked
from .raw import BUFFER
from .scratch import Scratch
from .shelves import Shelf

_SLAB = 1 << 20
"""Slabs have about these bytes, or more to hold whole chunks."""

_SLABS = 4
"""So many fit in the room: a window may lie across two, and more are read ahead."""

Spans = tuple[tuple[int, int], ...]


class Walk(NamedTuple):
    """`box` is read from start to end along `axis`, or at once where that is None."""

    box: Box
    axis: int | None


class _Band(NamedTuple):
    """All rows along `axis` of a box, whose `spans` have nothing for that axis."""

    axis: int
    spans: Spans

    @classmethod
    def of(cls, box: Box, axis: int) -> _Band:
        spans = ((0, 0) if at == axis else (part.start, part.stop) for at, part in enumerate(box))
        return cls(axis, tuple(spans))

    def box(self, lo: int, hi: int) -> Box:
        return tuple(
            slice(lo, hi) if at == self.axis else slice(*span) for at, span in enumerate(self.spans)
        )


def reader_bytes(source: Source) -> int:
    """What a Reader holds beside its room."""
    if not is_blocked(source):
        return source.held_bytes
    block = block_of(source)
    counts = 4 * math.prod(grid_of(block, source.shape))
    size = nbytes(block, source.dtype)
    return source.held_bytes + size + min(2 * size, BUFFER) + counts


class Reader:
    """Its slabs take at most `room` bytes. A read that `walks` lacks may decode chunks again."""

    def __init__(self, source: Source, walks: Iterable[Walk], room: int, scratch: Scratch) -> None:
        self._source, self._room = source, room
        self._slabs = collections.OrderedDict[tuple[_Band, int], tuple[Future[Array], int]]()
        self._ends: dict[_Band, tuple[int, int]] = {}
        self._block = block_of(source) if is_blocked(source) else None
        walks = list(walks)
        for box, axis in walks:
            if axis is not None:
                band, rows = _Band.of(box, axis), box[axis]
                lo, hi = self._ends.get(band, (rows.start, rows.stop))
                self._ends[band] = min(lo, rows.start), max(hi, rows.stop)
        if self._block:
            self._shelf = Shelf(scratch, self._block, source.dtype)
            self._uses = np.zeros(grid_of(self._block, source.shape), np.int32)
            """For each block, the slabs that are still to be cut from it."""
            for box in (box for walk in walks for box in self._loads(walk)):
                spans = zip(box, self._block, strict=True)
                self._uses[tuple(slice(s.start // n, -(-s.stop // n)) for s, n in spans)] += 1
        self._thread = ThreadPoolExecutor(1, "anfopt-read")

    def read(self, box: Box, axis: int | None = None) -> Array:
        """A new array. `axis` is the one along which the next windows follow."""
        result = np.empty(extents(box), self._source.dtype)
        if axis is None or not (height := self._height(band := _Band.of(box, axis))):
            for part in self._parts(box):
                self._thread.submit(self._fill, shifted(part, box), result[part]).result()
            return result
        rows, before = box[axis], (slice(None),) * axis
        first, last = self._ends.get(band, (0, 0))
        if not first <= rows.start <= rows.stop <= last:
            return self.read(box)
        for number in range(rows.start // height, -(-rows.stop // height)):
            slab, start = self._slab(band, number), max(number * height, first)
            if (number + 1) * height < last:
                self._slab(band, number + 1)
            lo, hi = max(start, rows.start), min((number + 1) * height, rows.stop)
            into = result[(*before, slice(lo - rows.start, hi - rows.start))]
            into[...] = slab.result()[(*before, slice(lo - start, hi - start))]
        return result

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._slabs.clear()

    def _height(self, band: _Band) -> int:
        """The rows in each of its slabs. None fit if it is 0."""
        row = nbytes(extents(band.box(0, 1)), self._source.dtype)
        most, unit = self._room // _SLABS // row, self._block[band.axis] if self._block else 1
        return most if unit > most else max(unit, min(most, _SLAB // row) // unit * unit)

    def _parts(self, box: Box) -> Iterator[Box]:
        """A box that is read at once, in parts that an interrupt can wait for."""
        unit = self._block or _grown(self._source, self._room // _SLABS)
        return (part for _, _, part in pieces(box, unit))

    def _loads(self, walk: Walk) -> Iterator[Box]:
        box, axis = walk
        if axis is None or not (height := self._height(band := _Band.of(box, axis))):
            yield box
        else:
            numbers = range(box[axis].start // height, -(-box[axis].stop // height))
            yield from (self._box(band, number) for number in numbers)

    def _box(self, band: _Band, number: int) -> Box:
        (first, last), height = self._ends[band], self._height(band)
        return band.box(max(first, number * height), min(last, (number + 1) * height))

    def _slab(self, band: _Band, number: int) -> Future[Array]:
        if (key := (band, number)) not in self._slabs:
            box = self._box(band, number)
            size = nbytes(extents(box), self._source.dtype)
            spent = None
            while sum(held for _, held in self._slabs.values()) + size > self._room:
                spent = self._slabs.popitem(last=False)[1][0].result()
            if spent is not None and (spent.shape != extents(box) or not self._block):
                spent = None
            self._slabs[key] = self._thread.submit(self._load, box, spent), size
        self._slabs.move_to_end(key)
        return self._slabs[key][0]

    def _load(self, box: Box, spent: Array | None) -> Array:
        """Into a `spent` slab if there is one: new memory costs as much as decoding does."""
        if not self._block:
            return self._source.read(box)
        slab = np.empty(extents(box), self._source.dtype) if spent is None else spent
        self._fill(box, slab)
        return slab

    def _fill(self, box: Box, into: Array) -> None:
        if not self._block:
            into[...] = self._source.read(box)
            return
        for index, inside, part in pieces(box, self._block):
            self._uses[index] -= 1
            if index in self._shelf:
                into[part] = self._shelf.read(index, inside)
                if self._uses[index] <= 0:
                    self._shelf.drop(index)
                continue
            block = self._source.read(box_of(index, self._block, self._source.shape))
            into[part] = block[inside]
            if self._uses[index] > 0:
                self._shelf.put(index, block)
            del block


def _grown(source: Source, most: int) -> Shape:
    """A run of the file of at most so many bytes."""
    sizes = [1] * len(source.shape)
    for axis in fastest_first(source):
        sizes[axis] = min(
            source.shape[axis], sizes[axis] * max(1, most // nbytes(sizes, source.dtype))
        )
    return tuple(sizes)
