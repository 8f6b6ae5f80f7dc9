"""Noticing that weights have changed, however they were written.

Writes through `.data` or NumPy leave no mark on a tensor, so its bytes are read.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

_COLUMNS = 509
"""A prime, so that no pattern in a layer's weights repeats from one row to the next."""

_ROW_BYTES = 8 * _COLUMNS


class Stamp:
    """Where some tensors lie, and a summary of their bytes.

    A large tensor is read as a table of 64-bit integers, and summed along its rows and along its
    columns. The sums are exact, so they show the smallest change, and a mere reordering too.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._places = [(tensor.data_ptr(), tensor.stride()) for tensor in tensors]
        parts: dict[torch.device, list[torch.Tensor]] = {}
        for tensor in tensors:
            parts.setdefault(tensor.device, []).extend(_summary(tensor))
        self._summaries = [torch.cat(found) for found in parts.values()]

    def matches(self, other: Stamp) -> bool:
        return self._places == other._places and all(
            map(torch.equal, self._summaries, other._summaries)
        )


def _summary(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    data = _bytes(tensor)
    start = -data.storage_offset() % 8
    rows = (len(data) - start) // _ROW_BYTES
    if rows < 8:
        yield data
        return
    stop = start + rows * _ROW_BYTES
    table = data[start:stop].view(torch.int64).view(rows, _COLUMNS)
    yield from (data[:start], data[stop:])
    yield from (table.sum(axis).view(torch.uint8) for axis in (0, 1))


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """In the order of memory, so that a channels-last weight is not copied."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(tensor.dim_order()).contiguous()
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
