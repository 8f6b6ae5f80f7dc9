"""Broadcasting as an operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from ..ir import Abstract, AbstractTensor, Shares
from .base import Op, Piece, put, require, tensors
from .pointwise import broadcast, broadcast_needs


@attrs.frozen
class Expand(Op):
    """Broadcasts its operand to a fixed shape."""

    shape: tuple[int, ...]

    shares = Shares.FIRST

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        (x,) = tensors(inputs, 1)
        fits = min(self.shape, default=0) >= 0 and broadcast([x.sizes, self.shape]) == self.shape
        require(fits, f"cannot make {self.shape} of {x.shape}")
        return AbstractTensor(x.dtype, self.shape)

    def lower(self, *args: Any) -> Any:
        return args[0].expand(self.shape)

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        needs = broadcast_needs(axis, lo, hi, inputs, output.rank)
        return Piece(Expand(put(self.shape, axis, hi - lo)), needs, lo, hi)
