"""Picking rows by a constant table, which is how torch decomposes most kinds of resizing."""

from __future__ import annotations

import functools
import itertools
from fractions import Fraction
from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, AnfNode, CNode, Parameter, callee_of, weight_of
from ..ir.errors import ModelError
from .base import Inputs, Need, Piece, Refusal, extent, fixed, passed_through, require, tensors
from .foreign import Foreign
from .layout import Slice, sliced
from .pad import Pad, rolled
from .portable import ATEN_AS_ONNX, ONNX_AS_ATEN, Found, Portable, rule
from .reshape import Permute, reshaped
from .source import AtenCall, OnnxCall, SourceCall
from .unfold import Unfold
from .writer import OnnxWriter, Value


@attrs.frozen
class Take(Portable):
    """The `rows` of `axis`. It is cut along that axis only if they never decrease.

    The second operand holds `rows` as a tensor, give or take a constant. `phase` tells apart the
    pieces of a table that does not repeat, so that none is taken to continue a run of equal ones.
    """

    axis: int
    rows: tuple[int, ...]
    phase: int = 0

    aten_names = ("index", "_unsafe_index", "index_select")
    onnx_names = ("Gather",)

    def infer(self, inputs: Inputs) -> Abstract:
        x, table = tensors(inputs, 2)
        require(0 <= self.axis < x.rank, f"has no axis {self.axis}")
        require(table == AbstractTensor(torch.int64, (len(self.rows),)), "needs one index per row")
        inside = self.rows and 0 <= min(self.rows) <= max(self.rows) < fixed(x.dims[self.axis])
        require(inside, "the rows are not in the tensor")
        return x.resized(self.axis, len(self.rows))

    def lower(self, x: torch.Tensor, table: torch.Tensor) -> Any:
        return taken(x, self.axis, table - (table[:1] - self.rows[0]))

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        if axis != self.axis:
            return passed_through(self, axis, lo, hi, inputs)
        if not _is_ordered(self.rows):
            raise Refusal(f"Take reads the rows of axis {axis} out of order")
        size, first = extent(inputs[0], axis), self.rows[lo]
        pace = Fraction(size, len(self.rows))
        phase = 0 if _repeats(self.rows, size) else lo
        op = Take(axis, tuple(row - first for row in self.rows[lo:hi]), phase)
        return Piece(op, (Need(axis, first, self.rows[hi - 1] + 1), Need(0, lo, hi)), lo, hi, pace)

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        if call.name != "index_select":
            return _indexed(call)
        weight = weight_of(call["index"])
        if weight is None or not weight.abstract.numel:
            return None
        return _picked(call, call.x, call.axis("dim"), weight.load().flatten().long())

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        """By a constant table. Integers are left alone: they may be arithmetic on shapes."""
        x, axis, table = call.x, call.axis("axis", 0), weight_of(call.args[1])
        if table is None or weight_of(x) or not x.tensor.dtype.is_floating_point:
            return None
        require(x.tensor.rank > 2 or table.abstract.rank == 1, "would take two nodes, for no map")
        size, rows = call.extent(axis), table.load().long()
        require(rows.numel() and -size <= rows.min() <= rows.max() < size, "has no such rows")
        rows = rows % size
        if rows.numel() == 1:
            return reshaped(call, sliced(call, axis, int(rows), int(rows) + 1), call.result.dims)
        return _as_windows(call, axis, rows) or reshaped(
            call, _picked(call, x, axis, rows.flatten()), call.result.dims
        )

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value, table: Value) -> Value:
        return out.op("Gather", x, list(self.rows), axis=self.axis)


def taken(x: torch.Tensor, axis: int, rows: torch.Tensor) -> torch.Tensor:
    """`index_select` that keeps a channels-last layout."""
    if axis > 1 and x.stride(1) == 1 and x.shape[1] > 1:
        return x.movedim(1, -1).index_select(axis - 1, rows).movedim(-1, 1)
    return x.index_select(axis, rows)


@functools.lru_cache(maxsize=256)
def _is_ordered(rows: tuple[int, ...]) -> bool:
    return all(a <= b for a, b in itertools.pairwise(rows))


@functools.lru_cache(maxsize=256)
def _repeats(rows: tuple[int, ...], size: int) -> bool:
    """Whether the table keeps the pace of the two extents exactly, but for the ends."""
    read, made = Fraction(size, len(rows)).as_integer_ratio()
    pairs = [(a, b) for a, b in zip(rows, rows[made:], strict=False) if a > 0 and b < size - 1]
    return bool(pairs) and all(b - a == read for a, b in pairs)


def _indexed(call: AtenCall) -> Found:
    """A constant list of rows for each of some adjacent axes: decomposed padding or resizing."""
    picks = {axis: index for axis, index in enumerate(call["indices"]) if index is not None}
    if not picks or max(picks) - min(picks) >= len(picks):
        return None
    x = call.x
    for axis, index in picks.items():
        weight, after = weight_of(index), max(picks) - axis
        if weight is None or index.tensor.dtype != torch.int64:
            return None
        rows = weight.load().flatten()
        lengthwise = (*[1] * (index.tensor.rank - after - 1), len(rows), *[1] * after)
        require(index.tensor.shape == lengthwise and len(rows), "the indices are not a grid")
        start = int(rows[0])
        consecutive = rows.equal(torch.arange(start, start + len(rows)))
        if consecutive and len(picks) == index.tensor.rank == 1:  # a pad that adds nothing
            return sliced(call, axis, start, start + len(rows))
        x = _picked(call, x, axis, rows)
    return x


def _as_windows(call: OnnxCall, axis: int, rows: torch.Tensor) -> AnfNode | None:
    """A table with a line for each tap of a sliding window, as `F.unfold` is exported."""
    if rows.dim() != 2 or min(rows.shape) < 2:
        return None
    (taps, count), first, last = rows.shape, int(rows[0, 0]), int(rows[-1, -1])
    dilation, step = int(rows[1, 0]) - first, int(rows[0, 1]) - first
    regular = first + dilation * torch.arange(taps)[:, None] + step * torch.arange(count)
    if min(dilation, step) < 1 or not rows.equal(regular):
        return None
    span, rank = dilation * (taps - 1) + 1, call.x.tensor.rank
    windows = call.emit(Unfold(axis, span, step), sliced(call, axis, first, last + 1))
    if dilation > 1:
        windows = call.emit(Slice(rank, 0, span, dilation), windows)
    return call.emit(Permute((*range(axis), rank, *range(axis, rank))), windows)


def _picked(call: SourceCall[Any], x: AnfNode, axis: int, rows: torch.Tensor) -> AnfNode:
    size = fixed(x.tensor.dims[axis])
    whole = torch.arange(size)
    if rows.equal(whole.roll(-int(rows[0]))):
        return rolled(call, x, axis, int(rows[0]))
    for mode, before in (("reflect", int(rows[0])), ("replicate", int((rows == 0).sum()) - 1)):
        pair = before, len(rows) - size - before
        fits = min(pair) >= 0 and (mode == "replicate" or max(pair) < size)
        if fits and Pad((pair,), mode=mode).lower(whole).equal(rows):
            pads = (pair, *[(0, 0)] * (x.tensor.rank - axis - 1))
            inner = callee_of(x)
            if isinstance(x, CNode) and isinstance(inner, Pad) and inner.mode == mode:
                outer, rest = inner.pads[: -len(pads)], inner.pads[-len(pads) :]
                if outer and not any(map(any, rest)):
                    x, pads = x.args[0], (*outer, *pads)
            return call.emit(Pad(pads, mode=mode), x)
    op = Take(axis, tuple(rows.tolist()))
    require(_is_ordered(op.rows) or not weight_of(x), "is a constant's long table, not a map's")
    return call.emit(op, x, Parameter.weight("rows", rows))


@rule(ONNX_AS_ATEN, "Gather")
def _gather(call: OnnxCall) -> Found:
    skipped = [None] * call.axis("axis", 0)
    return call.foreign("index.Tensor", call.x, [*skipped, call.args[1]])


@rule(ATEN_AS_ONNX, "select.int index_select.default")
def _select(out: OnnxWriter, op: Foreign, x: Value, axis: int, index: Any) -> Value:
    index = index if isinstance(index, Value) else out.constant(index, torch.int64)
    return out.op("Gather", x, index, axis=axis)


@rule(ATEN_AS_ONNX, "embedding.default")
def _embedding(out: OnnxWriter, op: Foreign, table: Value, index: Value, *_: Any) -> Value:
    return out.op("Gather", table, index)


@rule(ATEN_AS_ONNX, "index.Tensor")
def _index(out: OnnxWriter, op: Foreign, x: Value, indices: list[Value | None]) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype not in (torch.int32, torch.int64):
        raise ModelError("only one tensor of integers can index")
    return _select(out, op, x, *given[0])
