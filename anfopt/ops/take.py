"""Picking rows by a table, which is how torch decomposes most kinds of resizing."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor
from .base import Need, Op, Piece, extent, passed_through, require, tensors


@attrs.frozen
class Take(Op):
    """The `rows` of `axis`, which never decrease.

    The second operand holds `rows` as a tensor, give or take a constant. `phase` tells apart the
    pieces of a table that does not repeat, so that none is taken to continue a run of equal ones.
    """

    axis: int
    rows: tuple[int, ...]
    phase: int = 0

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        x, table = tensors(inputs, 2)
        require(0 <= self.axis < x.rank, f"has no axis {self.axis}")
        require(table == AbstractTensor(torch.int64, (len(self.rows),)), "needs one index per row")
        bounded = itertools.pairwise((0, *self.rows, x.sizes[self.axis] - 1))
        require(self.rows and all(a <= b for a, b in bounded), "the rows are not in order")
        return x.resized(self.axis, len(self.rows))

    def lower(self, *args: Any) -> Any:
        x, table = args
        return taken(x, self.axis, table - (table[:1] - self.rows[0]))

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        if axis != self.axis:
            return passed_through(self, axis, lo, hi, inputs)
        size, first = extent(inputs[0], axis), self.rows[lo]
        pace = Fraction(size, len(self.rows))
        phase = 0 if _repeats(self.rows, size) else lo
        op = Take(axis, tuple(row - first for row in self.rows[lo:hi]), phase)
        return Piece(op, (Need(axis, first, self.rows[hi - 1] + 1), Need(0, lo, hi)), lo, hi, pace)


def taken(x: torch.Tensor, axis: int, rows: torch.Tensor) -> torch.Tensor:
    """`index_select` that keeps a channels-last layout."""
    if axis > 1 and x.stride(1) == 1 and x.shape[1] > 1:
        return x.movedim(1, -1).index_select(axis - 1, rows).movedim(-1, 1)
    return x.index_select(axis, rows)


@functools.lru_cache(maxsize=256)
def _repeats(rows: tuple[int, ...], size: int) -> bool:
    """Whether the table keeps the pace of the two extents exactly, but for the ends."""
    read, made = Fraction(size, len(rows)).as_integer_ratio()
    pairs = [(a, b) for a, b in zip(rows, rows[made:], strict=False) if a > 0 and b < size - 1]
    return bool(pairs) and all(b - a == read for a, b in pairs)
