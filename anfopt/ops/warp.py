"""Picking rows by a table that is computed at run time, for geometry that depends on sizes."""

from __future__ import annotations

from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor
from .base import Inputs, Need, Piece, extent, passed_through, require, tensors
from .measures import aten_arithmetic, aten_size
from .portable import Portable
from .take import taken
from .window import clipped
from .writer import AtenWriter, OnnxWriter, Value


@attrs.frozen
class Warp(Portable):
    """Row `i` along `axis` is row `i + shift + moves[i]` of the operand, or the nearest there is.

    `moves`, the second operand, has whole numbers in float64 along its first axis, and no other
    extent. In a long input they lie within `reach`, which is what lets it stream.
    """

    axis: int
    reach: tuple[int, int]
    shift: int = 0

    def infer(self, inputs: Inputs) -> Abstract:
        x, moves = tensors(inputs, 2)
        require(0 <= self.axis < x.rank, f"has no axis {self.axis}")
        is_column = moves.rank and set(moves.dims[1:]) <= {1}
        require(is_column and moves.dtype == torch.float64, "needs a move for each row")
        return x.resized(self.axis, moves.dims[0])

    def lower(self, x: torch.Tensor, moves: torch.Tensor) -> Any:
        rows = torch.arange(moves.shape[0], device=x.device) + moves.flatten().long() + self.shift
        return taken(x, self.axis, rows.clamp(0, x.shape[self.axis] - 1))

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        if axis != self.axis:
            return passed_through(self, axis, lo, hi, inputs)
        first, last = (row + self.shift + n for row, n in zip((lo, hi), self.reach, strict=True))
        need, _ = clipped(axis, first, last, extent(inputs[0], axis))
        op = attrs.evolve(self, shift=self.shift + lo - need.lo)
        return Piece(op, (need, Need(0, lo, hi)), lo, hi)

    def to_aten(self, out: AtenWriter, result: AbstractTensor, x: Any, moves: Any) -> Any:
        rows = _counted_in_aten(out, moves, torch.int64)
        last = aten_arithmetic(out, "Sub", aten_size(out, x, self.axis), 1)
        line = AbstractTensor(torch.float64, rows.abstract.dims)
        moves = out.call("aten", "flatten.using_ints", (moves,), {}, line)
        moves = out.call("aten", "to.dtype", (moves, torch.int64), {}, rows.abstract)
        for name, *args in (
            ("add.Tensor", moves),
            ("add.Scalar", self.shift),
            ("clamp.default", 0, last),
        ):
            rows = out.call("aten", name, (rows, *args), {}, rows.abstract)
        return out.call("aten", "index_select.default", (x, self.axis, rows), {}, result)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value, moves: Value) -> Value:
        rows = out.op("Add", _counted(out, moves, torch.float64), out.op("Reshape", moves, [-1]))
        last = out.op("Sub", out.cast(out.size(x, self.axis), torch.float64), 1)
        rows = out.op("Min", out.op("Max", out.op("Add", rows, self.shift), 0), last)
        return out.op("Gather", x, out.cast(rows, torch.int64), axis=self.axis)


@attrs.frozen
class Count(Portable):
    """0, 1, 2... for each element of a vector, in float64, with `after` more axes of extent 1."""

    after: int

    def infer(self, inputs: Inputs) -> Abstract:
        (ruler,) = tensors(inputs, 1)
        require(ruler.rank == 1 and self.after >= 0, "takes a vector")
        return AbstractTensor(torch.float64, (ruler.dims[0], *[1] * self.after))

    def lower(self, ruler: torch.Tensor) -> Any:
        rows = torch.arange(ruler.shape[0], dtype=torch.float64, device=ruler.device)
        return rows.reshape(-1, *[1] * self.after)

    def to_aten(self, out: AtenWriter, result: AbstractTensor, ruler: Any) -> Any:
        args = _counted_in_aten(out, ruler, torch.float64), [-1, *[1] * self.after]
        return out.call("aten", "reshape.default", args, {}, result)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, ruler: Value) -> Value:
        return out.op("Reshape", _counted(out, ruler, torch.float64), [-1, *[1] * self.after])


def _counted_in_aten(out: AtenWriter, x: Any, dtype: torch.dtype) -> Any:
    rows, how = AbstractTensor(dtype, x.abstract.dims[:1]), {"dtype": dtype}
    return out.call("aten", "arange.default", (aten_size(out, x, 0),), how, rows)


def _counted(out: OnnxWriter, x: Value, dtype: torch.dtype) -> Value:
    return out.cast(out.op("Range", 0, out.size(x, 0), 1), dtype)
