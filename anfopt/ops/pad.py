"""Padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import torch
import torch.nn.functional as F

from ..ir import Abstract, AbstractTensor, AnfNode, CNode, Shares
from .base import Need, Op, Piece, Refusal, extent, passed_through, put, require, tensors
from .layout import Concat, Slice
from .window import Pads, clipped, flat_pads, padded, slid


@attrs.frozen
class Pad(Op):
    """Pads the last `len(pads)` axes, and then crops where an amount is negative.

    `mode` is "constant" (with `value`), "reflect", "replicate" or "circular".
    """

    pads: Pads
    value: float = 0.0
    mode: str = "constant"

    @property
    def shares(self) -> Shares:
        """A crop is a view. So is padding by nothing."""
        amounts = flat_pads(self.pads)
        return Shares.NONE if any(amounts) and min(amounts) >= 0 else Shares.FIRST

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        (x,) = tensors(inputs, 1)
        first = x.rank - len(self.pads)
        require(first >= 0, "pads more axes than there are")
        known = self.mode in ("constant", "reflect", "replicate", "circular")
        require(known, f"unknown mode {self.mode!r}")
        require(self.mode == "constant" or self.value == 0, "only constant padding has a value")
        for size, pair in zip(x.dims[first:], self.pads, strict=True):
            if isinstance(size, int) and self.mode in ("reflect", "circular"):
                most = size - (self.mode == "reflect")
                require(max(pair) <= most, f"{self.mode} padding {pair} exceeds {size} rows")
        require(self.mode != "circular" or min(flat_pads(self.pads), default=0) >= 0, "cannot crop")
        grown = (slid(n, 1, 1, 1, pads) for n, pads in zip(x.dims[first:], self.pads, strict=True))
        return AbstractTensor(x.dtype, (*x.dims[:first], *grown))

    def lower(self, *args: Any) -> Any:
        (x,) = args
        if self.mode == "constant":
            return padded(x, self.pads, self.value)
        first = x.dim() - len(self.pads)
        growth = [(0, 0)] * first + [(max(a, 0), max(b, 0)) for a, b in self.pads]
        native = self.mode != "circular" and 3 <= x.dim() <= 5 and x.is_floating_point()
        if native and any(flat_pads(growth)) and not any(flat_pads(growth[:2])):
            x = F.pad(x, flat_pads(growth[2:]), self.mode)
        else:
            for axis, pair in enumerate(growth):
                x = self._extended(x, axis, *pair) if any(pair) else x
        for axis, (before, after) in enumerate(self.pads, first):
            if min(before, after) < 0:
                x = torch.ops.aten.slice.Tensor(x, axis, max(-before, 0), min(after, 0) or None)
        return x

    def _extended(self, x: torch.Tensor, axis: int, before: int, after: int) -> torch.Tensor:
        if self.mode == "circular":
            head, tail = [x.narrow(axis, -before, before)], [x.narrow(axis, 0, after)]
        elif self.mode == "reflect":
            head = [x.narrow(axis, 1, before).flip(axis)]
            tail = [x.narrow(axis, -1 - after, after).flip(axis)]
        else:
            head, tail = [x.narrow(axis, 0, 1)] * before, [x.narrow(axis, -1, 1)] * after
        return torch.cat([*(head if before else ()), x, *(tail if after else ())], axis)

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        i = axis - (output.rank - len(self.pads))
        if i < 0 or not any(self.pads[i]):
            return passed_through(self, axis, lo, hi, inputs)
        if self.mode == "circular":
            raise Refusal(f"rows wrap around the ends of axis {axis}")
        a, b, size = lo - self.pads[i][0], hi - self.pads[i][0], extent(inputs[0], axis)
        if self.mode == "reflect":
            need = Need(axis, max(0, min(a, 2 * size - 1 - b)), min(size, max(b, 1 - a)))
            pads = need.lo - a, b - need.hi
        else:
            need, pads = clipped(axis, a, b, size)
        return Piece(attrs.evolve(self, pads=put(self.pads, i, pads)), (need,), lo, hi)

    def expand(self, node: CNode) -> AnfNode | None:
        """Take the rows that wrap around first; then no padded copy has to be whole."""
        (x,) = node.args
        i = next((i for i, pair in enumerate(self.pads) if any(pair)), None)
        if self.mode != "circular" or i is None or not x.tensor.numel:
            return None
        axis, (before, after) = x.tensor.rank - len(self.pads) + i, self.pads[i]
        size = x.tensor.sizes[axis]
        head = [node.like(Border(axis, size - before, size), [x])] if before else []
        tail = [node.like(Border(axis, 0, after), [x])] if after else []
        joined, rest = node.like(Concat(axis), [*head, x, *tail]), self.pads[i + 1 :]
        return node.like(Pad(rest, mode=self.mode), [joined]) if any(map(any, rest)) else joined


@attrs.frozen
class Border(Op):
    """A copy of rows `[start, stop)` that are wanted far from where they lie."""

    axis: int
    start: int
    stop: int

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        return Slice(self.axis, self.start, self.stop).infer(inputs)

    def lower(self, *args: Any) -> Any:
        return args[0].narrow(self.axis, self.start, self.stop - self.start).clone()

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        if axis == self.axis:
            raise Refusal(f"rows wrap around the ends of axis {axis}")
        return passed_through(self, axis, lo, hi, inputs)
