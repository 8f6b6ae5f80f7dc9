"""Spells pads, crops and resizing by amounts that depend on sizes so that open loops can cut them.

Each moves rows by a few places, which differ from size to size: a tensor is padded to a multiple,
or resized to the extent of a skip. The moves become a table, which is computed whole and read
strip by strip. How far they can reach is found from the expressions of the sizes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from anfopt.analysis.shapes import Shapes
from anfopt.ir import AbstractScalar, AnfNode, CNode, Dim, Extent, Size, ValueNode
from anfopt.ops import Cast, Pointwise, Upsample
from anfopt.ops.base import put, require
from anfopt.ops.measures import Measures
from anfopt.ops.sampling import ROUNDINGS, TAPS, TF_CENTRED, Sampler
from anfopt.ops.warp import Count, Warp

from .periods import period_of

_LONG = range(4096, 4096 + 1), range(10**6, 10**6 + 1)
"""Extents of a long input, and of a far longer one, at which a slow drift shows."""

_LONGEST_PERIOD = 1 << 13
"""Sizes repeat with the product of a model's strides. Each case of a period is computed."""

_FARTHEST = 256
"""A table that reaches further would keep too many rows."""


class Warper:
    """Makes the nodes that stand for `source`. Those in `tables` are to stay whole."""

    def __init__(self, measures: Measures, shapes: Shapes) -> None:
        self.measures, self.shapes = measures, shapes
        self.tables: set[CNode] = set()
        self.source: CNode

    def extents(self, value: Any) -> list[Extent]:
        """What a number, a size that torch computes or a small ONNX tensor holds."""
        if isinstance(value, int):
            return [value]
        require(isinstance(value, AnfNode), "is not a size")
        if isinstance(scalar := value.abstract, AbstractScalar):
            require(scalar.symbol, "has no expression")
            return [Size(scalar.symbol) + 0]
        found = self.shapes.values(value)
        require(found is not None, "has no expression")
        return list(found.flat)  # type: ignore[union-attr]

    def placed(
        self, x: AnfNode, axis: int, before: Extent, rows: Dim, mode: str = "", value: float = 0
    ) -> AnfNode:
        """`rows` rows in which `x` starts at `before`. Without a padding `mode`, it covers them."""
        size = x.tensor.dims[axis]
        if before == 0 and rows == size:
            return x
        cases = self.sampled(before, size, rows)
        lo, hi = min(-a for a, _, _ in cases), max(-a for a, _, _ in cases)
        ahead, past = max(-lo, 0), max(0, *(n - a - old for a, old, n in cases))
        require(max(abs(n - old) for _, old, n in cases) < _FARTHEST, "keeps no pace")
        f, count = self.table, self._count(x, axis, rows)
        wanted = f("sub", count, self._number(before))
        last = f("sub", self._number(size), 1)
        picked = wanted
        if mode == "reflect":
            picked = f("sub", last, f("abs", f("sub", last, f("abs", wanted))))
        # The rows of a border are read from further away, by as much as the padding is wide.
        away = {"reflect": 2, "": 0}.get(mode, 1)
        reach = lo - away * past, hi + away * ahead
        y = self.emit(Warp(axis, reach), x, f("sub", picked, count))
        if mode != "constant":
            return y
        outside = f("gt", f("abs", f("sub", f("add", wanted, wanted), last)), last)
        return self.emit(Pointwise("masked_fill"), y, outside, ValueNode(value))

    def resized(self, x: AnfNode, axis: int, rows: Dim, how: Sampler, scale: Any) -> AnfNode:
        """Along one axis, from one row or by a nearly whole ratio, which a `scale` must be."""
        size = x.tensor.dims[axis]
        if size == rows:
            return x
        if size == 1:  # a pooled feature, spread over the map
            ones = self.table("add", self.table("mul", self._count(x, axis, rows), 0), 1)
            return self.emit(Pointwise("mul"), x, self._cast(ones, x.tensor.dtype))
        cases = self.sampled(size, rows)
        factor = round(cases[-1][1] / cases[-1][0])
        require(factor > 0 and scale in (None, factor), "has no whole ratio")
        # An exact ratio reads within a row of `i / factor`. The rest is how far the ends differ.
        drifts = [0.0, *(old - new / factor for old, new in cases)]
        near, taps = 1.1 - 1 / factor, TAPS[how.mode]
        lo = math.floor(min(drifts) - near) + taps[0]
        rounds_up = how.rounding != "floor" or how.coordinates == TF_CENTRED
        hi = math.floor(max(drifts) + near) + taps[-1] + rounds_up
        require((hi - lo) * factor < _FARTHEST, "keeps no pace")

        f, count = self.table, self._count(x, axis, rows)
        old, new = self._number(size), self._number(rows)
        if factor > 1:
            x = self.emit(Upsample(put((1,) * (x.tensor.rank - 2), axis - 2, factor)), x)
        total = None
        for row, weight in self._taps(count, old, new, how, scale, x.tensor.dtype):
            first = f("mul", f("minimum", f("clamp", row, 0.0, None), f("sub", old, 1)), factor)
            nearest = f("minimum", f("maximum", count, first), f("add", first, factor - 1))
            term = self.emit(Warp(axis, (lo * factor, hi * factor)), x, f("sub", nearest, count))
            if weight:
                term = self.emit(Pointwise("mul"), term, self._cast(weight, x.tensor.dtype))
            total = self.emit(Pointwise("add"), total, term) if total else term
        assert total is not None
        return total

    def _taps(
        self, count: CNode, old: CNode, new: CNode, how: Sampler, scale: Any, dtype: torch.dtype
    ) -> list[tuple[CNode, CNode | None]]:
        """As `Sampler.taps`, with each rounding that decides a row."""
        f, position = self.table, self._positions(count, old, new, how, scale, dtype)
        if how.mode == "nearest":
            shift, rounded = ROUNDINGS[how.rounding]
            if how.divided and shift:  # ONNX Runtime takes what is this near to be a tie
                tie = f("add", f("floor", position), 0.5)
                is_off = f("gt", f("abs", f("sub", position, tie)), 1e-6)
                position = f("where", is_off, position, tie)
            row = f(rounded.__name__, self._cast(f("add", position, shift), torch.float32))
            return [(self._cast(row, torch.float64), None)]
        if how.mode == "linear":
            position = f("clamp", position, 0.0, None)
        t = f("sub", position, row := f("floor", position))
        rest, row = f("add", f("neg", t), 1), self._cast(row, torch.float64)
        weights = [rest, t]
        if how.mode == "cubic":
            a = how.cubic_a
            near = [self._polynomial(d, a + 2, -a - 3, 0, 1) for d in (t, rest)]
            far = [self._polynomial(f("add", d, 1), a, -5 * a, 8 * a, -4 * a) for d in (t, rest)]
            weights = [far[0], *near, far[1]]
        return [(f("add", row, tap), w) for tap, w in zip(TAPS[how.mode], weights, strict=True)]

    def _positions(
        self, count: CNode, old: CNode, new: CNode, how: Sampler, scale: Any, dtype: torch.dtype
    ) -> CNode:
        """As `Sampler.positions`: ONNX Runtime divides in float32, and torch rounds a product."""
        require(how.coordinates != "half_pixel_symmetric", "has no table")
        f = self.table
        wide = torch.float64 if dtype == torch.float64 and not how.divided else torch.float32
        corners, centred = how.coordinates == "align_corners", "half_pixel" in how.coordinates
        is_shifted = how.coordinates == TF_CENTRED
        several = f("clamp", f("sub", new, 1), None, 1.0)
        if corners:
            old, new = f("sub", old, 1), f("clamp", f("sub", new, 1), 1.0, None)
        old, new = self._cast(old, wide), self._cast(new, wide)
        rows = f("add", self._cast(count, wide) if how.divided else count, 0.5 * centred)
        if not how.divided:
            position = f("mul", rows, self._cast(f("div", old, new), torch.float64))
        elif corners:
            position = f("div", f("mul", rows, old), new)
        else:
            position = f("div", rows, scale or f("div", new, old))
        position = self._cast(f("sub", position, 0.5 * (centred and not is_shifted)), wide)
        if how.coordinates == "pytorch_half_pixel":
            return f("mul", position, self._cast(several, wide))
        return position

    def _polynomial(self, x: CNode, first: float, *others: float) -> CNode:
        total = self.table("mul", x, first)
        for coefficient in others[:-1]:
            total = self.table("mul", self.table("add", total, coefficient), x)
        return self.table("add", total, others[-1])

    def sampled(self, *dims: Dim, at: Sequence[range] = _LONG) -> list[list[int]]:
        """Their values as the one extent that decides them takes the values `at`, and a whole
        period more after each run of those, so that every case shows."""
        sizes, *deciders = self.measures.sizes(dims, scalar=False)
        require(len(deciders) == 1, "depends on several extents, or on none")
        period = period_of(sizes)
        require(period <= _LONGEST_PERIOD, "repeats too seldom")
        return [sizes.values([n]) for run in at for n in range(run.start, run.stop + period)]

    def emit(self, op: Any, *args: AnfNode) -> CNode:
        return self.source.like(op, args)

    def table(self, fn: str, *operands: Any) -> CNode:
        nodes = (x if isinstance(x, AnfNode) else ValueNode(x) for x in operands)
        return self._whole(Pointwise(fn), *nodes)

    def _whole(self, op: Any, *args: AnfNode) -> CNode:
        self.tables.add(made := CNode(op, args, name=f"{self.source.name}.rows"))
        return made

    def _cast(self, x: CNode, dtype: torch.dtype) -> CNode:
        return x if x.tensor.dtype == dtype else self._whole(Cast(dtype), x)

    def _count(self, x: AnfNode, axis: int, rows: Dim) -> CNode:
        ruler = self._whole(*self.measures.ruler(rows))
        ruler.abstract = ruler.tensor.resized(0, rows)
        return self._whole(Count(x.tensor.rank - axis - 1), ruler)

    def _number(self, size: Dim) -> Any:
        if isinstance(size, int):
            return size
        return self._cast(self._whole(*self.measures.sizes([size], scalar=True)), torch.float64)
