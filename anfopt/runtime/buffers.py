"""Layouts and allocation."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from collections.abc import Sequence

import torch

from ..ir import AbstractTensor
from ..ops.tracers import is_traced

_PAGE = 2 << 20
_HUGE = 2 * _PAGE


def is_opaque(x: object) -> bool:
    """Whether `x` is a tensor whose numbers are not at its address: a fake or a wrapper, say."""
    return isinstance(x, torch.Tensor) and (
        torch._C._dispatch_isTensorSubclassLike(x) or x._is_zerotensor()
    )


def is_channels_last(x: torch.Tensor) -> bool:
    return x.dim() > 2 and x.stride(1) == 1 and x.shape[1] > 1 and x.stride(-1) > 1


def channels_last(x: torch.Tensor) -> torch.Tensor:
    """`x`, dense, with axis 1 innermost. Torch's own formats cover only ranks 4 and 5."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def concat(parts: Sequence[torch.Tensor], axis: int) -> torch.Tensor:
    """Channels-last if any part is; torch falls back to channels-first unless all of them are."""
    if not any(map(is_channels_last, parts)):
        return torch.cat(list(parts), axis)
    moved = -1 if axis == 1 else max(axis - 1, 0)
    return torch.cat([part.movedim(1, -1) for part in parts], moved).movedim(-1, 1)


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


def allocate(like: AbstractTensor, device: torch.device, inner_channels: bool) -> torch.Tensor:
    """An uninitialized whole tensor."""
    shape = list(like.sizes)
    if inner_channels:
        shape.append(shape.pop(1))
    if device.type == "cpu" and like.nbytes >= _HUGE and not is_traced():
        result = mapped(like.nbytes, like.dtype).view(shape)
    else:
        result = torch.empty(shape, dtype=like.dtype, device=device)
    return result.movedim(-1, 1) if inner_channels else result
