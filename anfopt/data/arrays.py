"""Objects with a shape, a dtype and slicing: NumPy, torch, HDF5, Zarr, dask and others."""

from __future__ import annotations

import math
import mmap
import sys
import threading
from typing import Any

import numpy as np

from ..errors import InputError
from .base import Array, Box, DType, Shape, Sink, Source, Windowed, nbytes, pieces

_MAPPED = 1 << 22
"""How much of a mapped file is touched before its pages are let go."""


class ArraySource(Source):
    def __init__(self, array: Any) -> None:
        _describe(self, array, "__getitem__", "an input")
        self._array, self._lock = array, threading.Lock()

    def _read(self, box: Box) -> Array:
        if mapping := _mapping(self._array):
            window = self._array[(*box, ...)]
            copy = np.empty(window.shape, self.dtype)
            _copy_mapped(copy, window, window, mapping)
            return copy
        with self._lock:
            part = self._array[box]
            if _is_tensor(part):
                return np.asarray(_widened(part).numpy(force=True))
            return np.asarray(part)


class ArraySink(Sink):
    """The caller's array is filled in place, so `abort` cannot bring its values back."""

    def __init__(self, array: Any, shape: Shape, dtype: DType, axes: str | None) -> None:
        _describe(self, array, "__setitem__", "an output")
        if self.shape != shape:
            raise InputError(f"the output has the shape {shape}, and {self.name} has {self.shape}")
        if not np.can_cast(dtype, self.dtype, "same_kind" if dtype.kind in "fc" else "safe"):
            raise InputError(
                f"the output is {dtype}, which {self.name} of {self.dtype} cannot hold"
            )
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            raise InputError(f"cannot write {self.name}: it is read-only")
        self.dtype, self.axes = dtype, axes
        self._array, self._lock = array, threading.Lock()

    def _write(self, box: Box, array: Array) -> None:
        if mapping := _mapping(self._array):
            window = self._array[(*box, ...)]
            _copy_mapped(window, array, window, mapping)
            return
        with self._lock:
            if _is_tensor(self._array):
                self._array.data[box] = sys.modules["torch"].from_numpy(np.array(array))
            elif isinstance(self._array, np.ndarray):
                self._array[box] = array
            else:  # a lazy array would keep the caller's buffer
                self._array[box] = array.copy()

    def commit(self) -> None:
        if isinstance(self._array, np.memmap):
            self._array.flush()


def dtype_of(array: Any) -> DType:
    """In NumPy's terms and native byte order. bfloat16 is float32."""
    if _is_tensor(array):
        array = _widened(sys.modules["torch"].empty(0, dtype=array.dtype)).numpy()
    dtype: DType = np.dtype(array.dtype)
    return dtype.newbyteorder("=")


def _describe(windowed: Windowed, array: Any, method: str, role: str) -> None:
    kind = type(array).__name__
    if not all(hasattr(array, name) for name in ("shape", "dtype", method)):
        raise InputError(f"{role} must be a path, or have a shape, a dtype and slicing: not {kind}")
    windowed.name = f"the given {kind}"
    try:
        windowed.shape, windowed.dtype = tuple(map(int, array.shape)), dtype_of(array)
    except (TypeError, ValueError) as error:
        raise InputError(f"{windowed.name} has no fixed shape and NumPy dtype: {error}") from error
    if windowed.dtype.kind not in "biufc":
        raise InputError(f"{windowed.name} holds {windowed.dtype}, which is not numbers")
    chunks = getattr(array, "chunks", None) or (1,) * len(windowed.shape)
    if method == "__setitem__":  # a shard is rewritten for each chunk in it
        chunks = getattr(array, "shards", None) or chunks
    # dask lists each chunk's extent.
    windowed.chunks = tuple(max(1, int(np.max(each))) for each in chunks)
    if _mapping(array):
        windowed.held_bytes = 2 * _MAPPED
    elif math.prod(windowed.chunks) > 1:
        windowed.held_bytes = 3 * nbytes(windowed.chunks, windowed.dtype)


def _is_tensor(array: object) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def _widened(tensor: Any) -> Any:
    return tensor.float() if tensor.dtype == sys.modules["torch"].bfloat16 else tensor


def _mapping(array: object) -> mmap.mmap | None:
    """That of a file, unless it is private: then its pages may hold the only copy of a change."""
    if isinstance(array, np.memmap) and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        return getattr(array, "_mmap", None)
    return None


def _copy_mapped(into: Array, values: Array, mapped: Array, mapping: mmap.mmap) -> None:
    """Copy in pieces that each span little of the file, and drop their pages."""
    sizes = tuple(max(1, _MAPPED // max(1, abs(stride))) for stride in mapped.strides)
    for _, _, part in pieces(tuple(slice(0, size) for size in mapped.shape), sizes):
        into[part] = values[part]
        mapping.madvise(mmap.MADV_DONTNEED)
