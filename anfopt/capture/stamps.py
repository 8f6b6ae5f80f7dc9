"""Noticing that weights have changed, however they were written.

Writes through `.data` or NumPy leave no mark on a tensor, so its bytes are read.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .views import extent

_COLUMNS = 4093
"""A prime, so that no axis of a layer's weights runs straight down a column."""


class Stamp:
    """Where some tensors lie, and a summary of their bytes.

    A small tensor is copied. A large one is read as a table of 64-bit integers, whose columns are
    summed. The sums are exact, so they show the smallest change, and a mere reordering too.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._places = _places(tensors)
        # On each device, the views to read: making them costs more than reading most weights.
        self._views: dict[torch.device, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
        for tensor in tensors:
            self._add(tensor.detach().as_strided((extent(tensor),), (1,)).view(torch.uint8))
        self._summaries = self._summarize()

    def matches(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self._places == _places(tensors) and all(
            map(torch.equal, self._summaries, self._summarize())
        )

    def _add(self, data: torch.Tensor) -> None:
        copied, tables = self._views.setdefault(data.device, ([], []))
        start = -data.storage_offset() % 8
        rows = (len(data) - start) // (8 * _COLUMNS)
        rows -= 1 - rows % 2  # in an even number of rows, flips of the top bit would cancel
        if rows < 3:
            copied.append(data)
            return
        stop = start + 8 * _COLUMNS * rows
        copied += data[:start], data[stop:]
        tables.append(data[start:stop].view(torch.int64).view(rows, _COLUMNS))

    def _summarize(self) -> list[torch.Tensor]:
        summaries = []
        for copied, tables in self._views.values():
            size = sum(map(torch.Tensor.numel, copied))
            parts = [table.sum(0).view(torch.uint8) for table in tables]
            parts += *copied, copied[0].new_zeros(-size % 8)
            summaries.append(torch.cat(parts).view(torch.int64))
        return summaries


def _places(tensors: Sequence[torch.Tensor]) -> list[object]:
    return [(tensor.data_ptr(), tensor.stride()) for tensor in tensors]
