"""Large tensors, on pages of their own."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
from collections.abc import Sequence

import torch

from ...ops.tracers import is_traced

_PAGE = 2 << 20
_HUGE = 2 * _PAGE


def pages(size: int) -> memoryview:
    """Memory outside the heap, so that freeing it gives it back at once.

    It is on huge pages, which fault in several times faster, or else is faulted in with one call.
    """
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return memoryview(mmap.mmap(-1, size))
    if size < _PAGE:
        return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
    whole = mmap.mmap(-1, size + _PAGE, mmap.MAP_PRIVATE)
    skip = -ctypes.addressof(ctypes.c_char.from_buffer(whole)) % _PAGE
    with contextlib.suppress(OSError):  # a kernel built without huge pages
        whole.madvise(mmap.MADV_HUGEPAGE, skip, size - size % mmap.PAGESIZE)
    return memoryview(whole)[skip : skip + size]


def mapped(size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(pages(size), dtype=dtype)


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size >= _HUGE and not is_traced():
        return mapped(size, dtype).view(shape)
    return torch.empty(shape, dtype=dtype, device="cpu")
