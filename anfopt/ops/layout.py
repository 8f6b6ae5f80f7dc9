"""Operators that move elements without changing them. Axes are never negative."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, Shares, as_tensor, compatible
from .base import Need, Op, Piece, Refusal, extent, passed_through, put, require, tensors


@attrs.frozen
class Slice(Op):
    """Every `step`-th row of `[start, stop)` along `axis`; the bounds lie within the tensor."""

    axis: int
    start: int
    stop: int
    step: int = 1

    shares = Shares.FIRST

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        (x,) = tensors(inputs, 1)
        require(0 <= self.axis < x.rank, f"has no axis {self.axis}")
        size = x.dims[self.axis]
        inside = 0 <= self.start < self.stop and (not isinstance(size, int) or self.stop <= size)
        require(inside and self.step > 0, f"rows {self.start} to {self.stop} are not in {size}")
        return x.resized(self.axis, -((self.start - self.stop) // self.step))

    def lower(self, *args: Any) -> Any:
        return torch.ops.aten.slice.Tensor(args[0], self.axis, self.start, self.stop, self.step)

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        if axis != self.axis:
            return passed_through(self, axis, lo, hi, inputs)
        need = Need(axis, self.start + lo * self.step, self.start + (hi - 1) * self.step + 1)
        return Piece(Slice(axis, 0, need.hi - need.lo, self.step), (need,), lo, hi, self.step)


@attrs.frozen
class Concat(Op):
    """Joins tensors into a new one. With one operand it is a compact copy."""

    axis: int

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        parts = tensors(inputs, 1, len(inputs))
        require(all(0 <= self.axis < part.rank for part in parts), f"has no axis {self.axis}")
        outline = parts[0].resized(self.axis, None)
        require(all(compatible(outline, part) for part in parts), "operands do not line up")
        known = [n for part in parts if isinstance(n := part.dims[self.axis], int)]
        return outline.resized(self.axis, sum(known) if len(known) == len(parts) else None)

    def lower(self, *args: Any) -> Any:
        return torch.cat(args, self.axis)

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        if axis != self.axis:
            return Piece(self, (Need(axis, lo, hi),) * len(inputs), lo, hi)
        needs, offset = [], 0
        for part in inputs:
            size = extent(part, axis)
            needs.append(Need(axis, *(min(max(row - offset, 0), size) for row in (lo, hi))))
            offset += size
        return Piece(self, tuple(needs), lo, hi)


@attrs.frozen
class Permute(Op):
    """Axis `i` of the result is axis `order[i]` of the operand."""

    order: tuple[int, ...]

    shares = Shares.FIRST

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        (x,) = tensors(inputs, 1)
        require(sorted(self.order) == list(range(x.rank)), "must name each axis once")
        return AbstractTensor(x.dtype, tuple(x.dims[axis] for axis in self.order))

    def lower(self, *args: Any) -> Any:
        return args[0].permute(self.order)

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        return Piece(self, (Need(self.order[axis], lo, hi),), lo, hi)


@attrs.frozen
class Reshape(Op):
    """To a fixed shape, from a fixed shape."""

    shape: tuple[int, ...]

    shares = Shares.FIRST

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        (x,) = tensors(inputs, 1)
        fits = min(self.shape, default=0) >= 0 and math.prod(x.sizes) == math.prod(self.shape)
        require(fits, f"cannot make {self.shape} of {x.shape}")
        return AbstractTensor(x.dtype, self.shape)

    def lower(self, *args: Any) -> Any:
        return args[0].reshape(self.shape)

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        """An axis can be cut where an input axis starts at the same place in the flat order."""
        sizes, outer = as_tensor(inputs[0]).sizes, math.prod(self.shape[:axis])
        for source, size in enumerate(sizes):
            blocks = math.gcd(size, self.shape[axis])
            if blocks > 1 and math.prod(sizes[:source]) == outer:
                made, read = self.shape[axis] // blocks, size // blocks
                a, b = lo // made, -(-hi // made)
                op = Reshape(put(self.shape, axis, (b - a) * made))
                need = Need(source, a * read, b * read)
                return Piece(op, (need,), a * made, b * made, Fraction(read, made))
        raise Refusal(f"Reshape from {sizes} to {self.shape} does not keep axis {axis} intact")
