"""Which tensors share memory.

A plan returns fresh, dense tensors. Eager torch may return a view of an argument or of another
result, in any layout, and a caller can tell. So each output is rebuilt as the same view.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense


class View(NamedTuple):
    """A tensor within `base`, which counts the function's arguments and then its results."""

    base: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        base = tensors[self.base]
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


class Results:
    """Finds each output within an argument or a larger output, or else makes it a result."""

    def __init__(self, args: Sequence[torch.Tensor]) -> None:
        self._bases, self._arguments = list(args), len(args)
        self.dense: list[torch.Tensor] = []

    def find(self, output: torch.Tensor) -> View | int:
        for place, base in enumerate(self._bases):
            if base is output and (place < self._arguments or base.is_contiguous()):
                return place
            if (place < self._arguments or is_dense(base)) and _lies_within(output, base):
                offset = output.storage_offset() - base.storage_offset()
                return View(place, tuple(output.shape), output.stride(), int(offset))
        place = len(self._bases)
        self._bases.append(output)
        if not all(type(n) is int for n in output.shape) or output.is_contiguous():
            self.dense.append(output)
        elif is_dense(output):  # channels-last, say: the plan makes it in the order of its memory
            self.dense.append(output.permute(output.dim_order()))
            return View(place, tuple(output.shape), output.stride(), 0)
        else:
            self.dense.append(output)
        return place

    def add(self, number: Any) -> int:
        """A result that is no tensor. These come after all that are."""
        self.dense.append(number)
        return self._arguments + len(self.dense) - 1


def extent(x: torch.Tensor) -> int:
    """How many elements of memory it spans; 0 if that depends on the data."""
    if not all(type(n) is int for n in (*x.shape, *x.stride(), x.storage_offset())):
        return 0
    spans = ((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
    return 1 + sum(spans) if x.numel() else 0


def _lies_within(x: torch.Tensor, base: torch.Tensor) -> bool:
    if x.untyped_storage() is not base.untyped_storage() or x.dtype != base.dtype:
        return False
    if not extent(x) or not extent(base) or x.is_conj() or x.is_neg():
        return False
    start = x.storage_offset() - base.storage_offset()
    return bool(0 <= start <= extent(base) - extent(x))


def overlap(tensors: Sequence[torch.Tensor], written: Collection[int]) -> bool:
    """Whether a write to one of the tensors at the places `written` may show in another."""
    spans = [(x.data_ptr(), x.data_ptr() + extent(x) * x.itemsize) for x in tensors if written]
    return any(
        other != place and start < spans[place][1] and spans[place][0] < stop
        for place in written
        for other, (start, stop) in enumerate(spans)
    )
