"""An uncompressed array in a file, by positioned calls: a mapping would stay resident."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from itertools import product
from typing import IO

import numpy as np

from .base import Array, Box, DType, Shape, extents, nbytes

BUFFER = 1 << 20
_CALL = 1 << 14
"""Reading this many bytes more costs as much as another call."""


class Raw:
    """It holds at most `BUFFER` bytes in a call."""

    def __init__(
        self, file: IO[bytes], start: int, shape: Shape, dtype: DType, *, fortran: bool = False
    ) -> None:
        self._file, self._start, self._dtype, self._fortran = file, start, dtype, fortran
        self._shape = (1, *(shape[::-1] if fortran else shape))
        self._strides = [nbytes(self._shape[axis + 1 :], dtype) for axis in range(len(shape) + 1)]
        self.end = start + nbytes(shape, dtype)

    def check_length(self) -> None:
        if (size := os.fstat(self._file.fileno()).st_size) < self.end:
            raise ValueError(f"it is cut short: {size} bytes, where its header needs {self.end}")

    def reserve(self) -> None:
        """Have a full disk show before the work is done."""
        self._file.flush()
        os.ftruncate(self._file.fileno(), self.end)
        if hasattr(os, "posix_fallocate") and self.end:
            os.posix_fallocate(self._file.fileno(), 0, self.end)

    def read(self, box: Box) -> Array:
        result = np.empty(
            extents(box), self._dtype.newbyteorder("="), order="F" if self._fortran else "C"
        )
        box, array = self._stored(box, result)

        def cost(axis: int) -> int:
            return math.prod(array.shape[:axis]) * (_CALL + array.shape[axis] * self._strides[axis])

        axis = min((a for a, stride in enumerate(self._strides) if stride <= BUFFER), key=cost)
        inner = self._shape[axis + 1 :]
        direct = inner == array.shape[axis + 1 :] and self._dtype.isnative
        for place, index in self._runs(box, axis):
            part = array[index]
            run = part if direct else np.empty((len(part), *inner), self._dtype)
            read_into(self._file, run.data.cast("B"), place)
            if not direct:
                part[...] = run[(slice(None), *box[axis + 1 :])]
        return result

    def write(self, box: Box, array: Array) -> None:
        box, array = self._stored(box, array)
        axis = next(
            axis
            for axis, stride in enumerate(self._strides)
            if stride <= BUFFER and array.shape[axis + 1 :] == self._shape[axis + 1 :]
        )
        for place, index in self._runs(box, axis):
            run = np.ascontiguousarray(array[index], self._dtype)
            write_at(self._file, run.data.cast("B"), place)

    def _stored(self, box: Box, array: Array) -> tuple[Box, Array]:
        if self._fortran:
            box, array = box[::-1], array.T
        return (slice(0, 1), *box), array[None]

    def _runs(self, box: Box, axis: int) -> Iterator[tuple[int, tuple[int | slice, ...]]]:
        """Stretches along `axis`, whole on later axes: their place in the file and in the box."""
        sizes, strides = extents(box), self._strides
        first = self._start + sum(box[a].start * strides[a] for a in range(axis + 1))
        most = BUFFER // strides[axis]
        for outer in product(*map(range, sizes[:axis])):
            place = first + sum(map(int.__mul__, outer, strides))
            for start in range(0, sizes[axis], most):
                yield place + start * strides[axis], (*outer, slice(start, start + most))


def read_into(file: IO[bytes], buffer: memoryview, place: int) -> None:
    while buffer:
        if not (count := os.preadv(file.fileno(), [buffer], place)):
            raise ValueError("it is cut short")
        buffer, place = buffer[count:], place + count


def write_at(file: IO[bytes], buffer: memoryview, place: int) -> None:
    while buffer:
        count = os.pwrite(file.fileno(), buffer, place)
        buffer, place = buffer[count:], place + count
