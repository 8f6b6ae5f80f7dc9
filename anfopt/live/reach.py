"""Which rows of a growing operand the rows of a node read, as arithmetic for any length.

The region rule is asked about one period of rows, far from both ends, and about the ends.
"""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ..ir import AnfNode, CNode, ShapeError
from ..ops import Need, Refusal
from ..ops.endless import Padding, next_piece

_FAR = (1 << 6, 1 << 12, 1 << 18, 1 << 24)
"""How many periods from its start a node may be clear of its padding."""


class Periodic:
    """A function of whole numbers, or of arrays of them, that has `values` from `start` on and
    rises by `rise` whenever they repeat."""

    def __init__(self, start: int, values: Sequence[int], rise: int) -> None:
        self._start, self._values, self._rise = start, np.array(values), rise

    def __call__(self, x: Any) -> Any:
        turns, phase = divmod(x - self._start, len(self._values))
        return self._values[phase] + turns * self._rise


class Reach(NamedTuple):
    """How a node reads `source`. The functions run on past both ends, as if there were none."""

    source: AnfNode
    lo: Periodic
    """The first row that the node's rows from this one on read."""
    ready: Periodic
    """How many rows so many of the source decide."""
    extent: Periodic
    """How many rows there are if the source has so many, or the next number that it can have."""
    least: int
    """How many rows the first one reads, which by a reflection may be more than the next do."""
    back: int
    """How far from the source's end the last rows read, if further than `lo` says."""
    overhang: int
    """The most rows of padding at either end."""


class Probe:
    """Questions about a node. `longer(n)` is that node with `n` more rows in growing operands."""

    def __init__(
        self, longer: Callable[[int], CNode], axis: int, pace: Fraction, padding: Padding | None
    ) -> None:
        self._longer, self._axis = longer, axis
        self._read, self._made = pace.as_integer_ratio()
        self._is_filled = padding is not None and padding.mode == "constant"

    def reach(self, index: int, source: AnfNode) -> Reach:
        """That of operand `index`. Raises Refusal unless the node does the same at every place."""
        read, made = self._read, self._made
        far, node = self._clear(index)
        rows = range(far * made, (far + 1) * made)
        los = [self._need(node, index, row, row + made).lo for row in rows]
        his = [self._need(node, index, row - made, row + 1).hi for row in rows]
        lo, hi = Periodic(rows.start, los, read), Periodic(rows.start, his, read)
        counts = [rows.start + bisect.bisect(his, his[0] + n) for n in range(read)]
        first = self._need(node, index, 0, 1)
        size = node.args[index].tensor.sizes[first.axis]
        extents, back, overhang = list[int](), 0, max(0, -int(lo(0)))
        for extra in range(read):
            with contextlib.suppress(ShapeError):
                other = self._longer(2 * far * read + extra)
                end = other.tensor.sizes[self._axis]
                extents += [end] * (extra + 1 - len(extents))
                last = self._need(other, index, end - 1, end)
                if last.lo < min(last.hi, lo(end - 1)) and not self._is_filled:
                    back = max(back, size + extra - last.lo)
                overhang = max(overhang, int(hi(end - 1)) - size - extra)
        extents += [extents[0] + made] * (read - len(extents))
        least = 0 if self._is_filled else first.hi
        ready, extent = Periodic(his[0], counts, made), Periodic(size, extents, made)
        return Reach(source, lo, ready, extent, least, back, overhang)

    def _clear(self, index: int) -> tuple[int, CNode]:
        """A number of periods after which the needs move evenly, and the node that much longer at
        both ends."""
        read, made = self._read, self._made
        rows = self._longer(0).tensor.sizes[self._axis]
        for far in _FAR:
            node = self._longer(2 * far * read)
            if node.tensor.sizes[self._axis] != rows + 2 * far * made:
                break
            starts = ((far + turn) * made for turn in (-1, 0, 1, far // 2))
            needs = [self._need(node, index, row, row + 1) for row in starts]
            if needs[0].lo > 0 and all(
                (need.lo, need.hi) == (needs[1].lo + turn * read, needs[1].hi + turn * read)
                for need, turn in zip(needs, (-1, 0, 1, far // 2), strict=True)
            ):
                return far, node
            if needs[0].lo > rows * read // made + far * read // 2:  # padding is not the reason
                break
        raise Refusal("what it does at one time depends on the length of the recording")

    def _need(self, node: CNode, index: int, lo: int, hi: int) -> Need:
        need = next_piece(node, self._axis, lo, hi).needs[index]
        assert need is not None
        return need
