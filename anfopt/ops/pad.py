"""Padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from ..ir import Abstract, AbstractTensor
from .base import Op, Piece, extent, passed_through, put, require, tensors
from .window import Pads, clipped, padded, slid


@attrs.frozen
class Pad(Op):
    """Pads the last `len(pads)` axes with `value`."""

    pads: Pads
    value: float = 0.0

    is_view = True

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        (x,) = tensors(inputs, 1)
        first = x.rank - len(self.pads)
        require(first >= 0, "pads more axes than there are")
        grown = (slid(n, 1, 1, 1, pads) for n, pads in zip(x.dims[first:], self.pads, strict=True))
        return AbstractTensor(x.dtype, (*x.dims[:first], *grown))

    def lower(self, *args: Any) -> Any:
        return padded(args[0], self.pads, self.value)

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        i = axis - (output.rank - len(self.pads))
        if i < 0:
            return passed_through(self, axis, lo, hi, inputs)
        before = self.pads[i][0]
        need, pads = clipped(axis, lo - before, hi - before, extent(inputs[0], axis))
        return Piece(attrs.evolve(self, pads=put(self.pads, i, pads)), (need,), lo, hi)
