"""An uncompressed array in a file, by positioned calls: a mapping would stay resident."""

from __future__ import annotations

import io
import math
import os
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import product

import numpy as np

from .base import Array, Box, DType, Shape, extents, nbytes
from .scratch import Scratch

BUFFER = 1 << 20
DEFLATE_RATIO = 1032
"""No Deflate stream expands more, so a header that needs more is wrong."""
_CALL = 1 << 14
"""Reading this many bytes more costs as much as another call."""


class Raw:
    """`file` is unbuffered. It copies at most `BUFFER` bytes at a time."""

    def __init__(
        self, file: io.RawIOBase, start: int, shape: Shape, dtype: DType, *, fortran: bool = False
    ) -> None:
        self._file, self._start, self._dtype, self._fortran = file, start, dtype, fortran
        self._shape = (1, *(shape[::-1] if fortran else shape))
        self._strides = [nbytes(self._shape[axis + 1 :], dtype) for axis in range(len(shape) + 1)]
        self._lock = threading.Lock()
        self.end = start + nbytes(shape, dtype)

    def check_length(self) -> None:
        if (size := os.fstat(self._file.fileno()).st_size) < self.end:
            raise ValueError(f"it is cut short: {size} bytes, where its header needs {self.end}")

    def reserve(self) -> None:
        """Have a full disk show before the work is done."""
        self._file.truncate(self.end)
        if hasattr(os, "posix_fallocate") and self.end:
            os.posix_fallocate(self._file.fileno(), 0, self.end)

    def read(self, box: Box) -> Array:
        result = np.empty(
            extents(box), self._dtype.newbyteorder("="), order="F" if self._fortran else "C"
        )
        box, array = self._stored(box, result)
        sizes = extents(box)

        def cost(axis: int) -> int:
            return math.prod(sizes[:axis]) * (_CALL + sizes[axis] * self._strides[axis])

        axis = min((a for a, stride in enumerate(self._strides) if stride <= BUFFER), key=cost)
        inner = self._shape[axis + 1 :]
        direct = inner == array.shape[axis + 1 :] and self._dtype.isnative
        for place, index in self._runs(box, axis):
            part = array[index]
            run = part if direct else np.empty((len(part), *inner), self._dtype)
            self._transfer(self._file.readinto, run, place)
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
            self._transfer(self._file.write, run, place)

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

    def _transfer(self, call: Callable[[memoryview], int | None], run: Array, place: int) -> None:
        left = run.data.cast("B")
        with self._lock:
            self._file.seek(place)
            while left:
                if not (count := call(left)):
                    raise ValueError("it is cut short")
                left = left[count:]


class Spool:
    """A stream that can only be decoded forwards, in a nameless scratch file from its first use."""

    def __init__(self, blocks: Callable[[], Iterable[bytes]], shape: Shape, dtype: DType) -> None:
        self._blocks, self._shape, self._dtype = blocks, shape, dtype
        self._raw: Raw | None = None
        self._lock, self._closing = threading.Lock(), ExitStack()

    def read(self, box: Box) -> Array:
        with self._lock:
            self._raw = self._raw or self._filled()
        return self._raw.read(box)

    def _filled(self) -> Raw:
        with ExitStack() as undo:
            scratch = Scratch()
            file = undo.enter_context(scratch.file(self))
            raw, size = Raw(file, 0, self._shape, self._dtype), 0
            stream = Raw(file, 0, (raw.end,), np.dtype(np.uint8))
            for block in self._blocks():  # to its end, where the checksum is
                values = np.frombuffer(block, np.uint8)[: raw.end - size]
                with scratch.failing():
                    stream.write((slice(size, size + len(values)),), values)
                size += len(values)
            raw.check_length()
            self._closing = undo.pop_all()
        return raw

    def close(self) -> None:
        self._closing.close()


def read_bytes(file: io.RawIOBase, offset: int, count: int) -> bytes:
    data = Raw(file, offset, (count,), np.dtype(np.uint8)).read((slice(0, count),))
    return data.tobytes()


def inflate(file: io.RawIOBase, offset: int, count: int, size: int, row: int) -> Iterator[bytes]:
    """The first `size` bytes of a zlib stream, in whole rows."""
    stream, end, step, ready = (
        zlib.decompressobj(),
        offset + count,
        max(1, BUFFER // row) * row,
        b"",
    )
    while not stream.eof:
        data = stream.unconsumed_tail or read_bytes(file, offset, min(BUFFER, end - offset))
        offset += 0 if stream.unconsumed_tail else len(data)
        more = stream.decompress(data, step - len(ready))
        if not (data or more):
            break
        ready += more[: size - len(ready)]
        if ready and len(ready) == min(step, size):
            yield ready
            size, ready = size - len(ready), b""
    if size or not stream.eof:
        raise ValueError("a strip is cut short")
