"""The one interface of all formats.

Axes are named by letters: X, Y and Z for space, T for time or audio frames, C for channels.
Another letter, such as N for a batch, has no meaning here.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from ..errors import AnfoptError, InputError
from .meta import Meta

Array: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[slice, ...]
"""A slice for each axis, without a step. Axes that are left out at the end are whole."""

MOST_BYTES = 1 << 50
"""Of any source, decoded."""
MOST_AT_ONCE = 1 << 37
"""Of memory, to decode one chunk or a picture."""


class Scale(NamedTuple):
    """A stored number stands for `stored * slope + intercept`."""

    slope: float
    intercept: float = 0.0


class Windowed:
    """What sources and sinks have in common."""

    name: str
    """For messages."""
    shape: Shape
    dtype: DType
    """In native byte order."""
    axes: str | None = None
    """None where the file does not say."""
    chunks: Shape
    """What is decoded or encoded at once, on a grid from index 0: all ones where any box is as
    good as another, and the whole shape where the format has no windows."""
    order: Shape | None = None
    """The axes as they lie in the file, slowest first, where that is not their own order."""
    held_bytes: int = 0
    """The most that it and its library hold during one call, beside the caller's array.
    It is known before anything is decoded."""
    scale: Scale | None = None
    """The format's own rule. `read` and `write` do not apply it."""

    def _bounded(self, box: Box) -> Box:
        box = (*box, *[slice(None)] * (len(self.shape) - len(box)))
        spans = [range(size)[part] for part, size in zip(box, self.shape, strict=True)]
        if any(span.step != 1 for span in spans):
            raise ValueError(f"a box has no steps: {box}")
        return tuple(slice(span.start, span.start + len(span)) for span in spans)


class Source(Windowed):
    """An array to read. Only a format without windows keeps what it has decoded."""

    meta: Meta = Meta()
    assumed: tuple[str, ...] = ()
    """Sentences for the user."""

    def read(self, box: Box = ()) -> Array:
        """The values in `box`, in any memory order, not to be modified. Safe from any thread."""
        box = self._bounded(box)
        if 0 in extents(box):
            return np.empty(extents(box), self.dtype)
        with failing(f"cannot read {self.name}"):
            array = self._read(box)
            if array.shape != extents(box):
                raise ValueError("it holds other data than its header declares")
            # The view makes C's `long long` the `long` of the same size, which torch knows.
            return array.astype(self.dtype, copy=False).view(self.dtype.str)

    def _read(self, box: Box) -> Array:
        raise NotImplementedError

    def close(self) -> None:
        """May be called twice."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Sink(Windowed):
    """An array to fill. As a context manager it commits, or aborts on an exception."""

    def write(self, box: Box, array: Array) -> None:
        """Write whole chunks, each once, in any order and from any thread.

        `array` has the box's shape and the sink's dtype, in any memory order. It is not kept.
        """
        box = self._bounded(box)
        if (array.shape, array.dtype) != (extents(box), self.dtype):
            raise ValueError(f"{array.dtype}{array.shape} is not {self.dtype}{extents(box)}")
        if array.size:
            with failing(f"cannot write {self.name}"):
                self._write(box, array)

    def _write(self, box: Box, array: Array) -> None:
        raise NotImplementedError

    def commit(self) -> None:
        """Make the output appear, whole. Where that fails, nothing is left."""

    def abort(self) -> None:
        """Leave nothing, and an earlier output as it was. It does nothing after `commit`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.commit()
        else:
            self.abort()


@contextmanager
def failing(what: str) -> Iterator[None]:
    """Libraries raise anything on a damaged file or a full disk; it becomes an InputError."""
    try:
        yield
    except AnfoptError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        raise InputError(f"{what}: {cause or type(error).__name__}") from error


def extents(box: Box) -> Shape:
    return tuple(part.stop - part.start for part in box)


def nbytes(shape: Sequence[int], dtype: DType) -> int:
    return math.prod(shape) * dtype.itemsize


def pieces(box: Box, chunks: Shape) -> Iterator[tuple[Shape, Box, Box]]:
    """For each chunk that meets `box`: its index, and their overlap in the chunk and in `box`."""
    along = []
    for part, size in zip(box, chunks, strict=True):
        found = []
        for index in range(part.start // size, -(-part.stop // size)):
            first = index * size
            start, stop = max(part.start, first), min(part.stop, first + size)
            in_chunk = slice(start - first, stop - first)
            found.append((index, in_chunk, slice(start - part.start, stop - part.start)))
        along.append(found)
    for piece in product(*along):
        yield tuple(p[0] for p in piece), tuple(p[1] for p in piece), tuple(p[2] for p in piece)


def shifted(part: Box, box: Box) -> Box:
    """A part of `box`, in the indices of the whole."""
    return tuple(slice(b.start + p.start, b.start + p.stop) for p, b in zip(part, box, strict=True))
