"""Layouts and allocation."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Sequence

import torch

from ..ir import AbstractTensor

_HUGE = 4 << 20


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


def allocate(like: AbstractTensor, device: torch.device, inner_channels: bool) -> torch.Tensor:
    """An uninitialized whole tensor.

    A large one on the CPU is mapped on huge pages, which fault in several times faster, and
    outside the heap, so that freeing it gives the memory back at once.
    """
    shape = list(like.sizes)
    if inner_channels:
        shape.append(shape.pop(1))
    if device.type == "cpu" and like.nbytes >= _HUGE and hasattr(mmap, "MADV_HUGEPAGE"):
        pages = mmap.mmap(-1, like.nbytes, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
        result = torch.frombuffer(pages, dtype=like.dtype).view(shape)
    else:
        result = torch.empty(shape, dtype=like.dtype, device=device)
    return result.movedim(-1, 1) if inner_channels else result
