"""Arrays that wait in scratch files."""

from __future__ import annotations

import io

from .base import Array, Box, DType, Shape, extents, nbytes
from .blocks import whole
from .raw import Raw
from .scratch import Scratch


class Shelf:
    """Blocks of at most `shape` that wait on disk. The room of a dropped one is used again."""

    def __init__(self, scratch: Scratch, shape: Shape, dtype: DType) -> None:
        self._scratch, self._size, self._dtype = scratch, nbytes(shape, dtype), dtype
        self._file: io.FileIO | None = None
        self._slots: dict[Shape, tuple[int, Shape]] = {}
        self._vacant: list[int] = []

    def __contains__(self, index: Shape) -> bool:
        return index in self._slots

    def put(self, index: Shape, block: Array) -> None:
        self._slots[index] = self._vacant.pop() if self._vacant else len(self._slots), block.shape
        self.write(index, whole(block.shape), block)

    def write(self, index: Shape, box: Box, array: Array) -> None:
        with self._scratch.failing():
            self._raw(index).write(box, array)

    def read(self, index: Shape, box: Box | None = None) -> Array:
        with self._scratch.failing():
            return self._raw(index).read(box or whole(self._slots[index][1]))

    def drop(self, index: Shape) -> None:
        if index in self._slots:
            self._vacant.append(self._slots.pop(index)[0])

    def _raw(self, index: Shape) -> Raw:
        self._file = self._file or self._scratch.file(self)
        slot, shape = self._slots[index]
        return Raw(self._file, slot * self._size, shape, self._dtype)


class Parked:
    """A whole array on disk. The first box that is written decides how it lies there: the axes
    that it cuts are the slowest, and axis 1, which mostly has the channels, is the fastest."""

    def __init__(self, scratch: Scratch, shape: Shape, dtype: DType) -> None:
        self._scratch, self._shape, self._dtype = scratch, shape, dtype
        self._raw: Raw | None = None
        self._order: list[int] = []

    def write(self, box: Box, array: Array) -> None:
        with self._scratch.failing():
            if self._raw is None:
                self._raw = self._begun(extents(box))
            self._raw.write(tuple(box[axis] for axis in self._order), array.transpose(self._order))

    def read(self, box: Box, axis: int | None = None) -> Array:
        assert self._raw is not None
        with self._scratch.failing():
            array = self._raw.read(tuple(box[axis] for axis in self._order))
        return array.transpose([self._order.index(axis) for axis in range(len(box))])

    def _begun(self, first: Shape) -> Raw:
        shape = self._shape
        self._order = sorted(range(len(shape)), key=lambda a: (first[a] == shape[a], a == 1))
        stored = tuple(shape[axis] for axis in self._order)
        raw = Raw(self._scratch.file(self), 0, stored, self._dtype)
        raw.reserve()
        return raw
