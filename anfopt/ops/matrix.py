"""Matrix products, and attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import torch
import torch.nn.functional as F

from ..ir import Abstract, AbstractTensor, as_tensor
from ..ir.abstract import dims_agree
from .base import Need, Op, Piece, dense, passed_through, require, tensors
from .pointwise import broadcast, broadcast_needs


@attrs.frozen
class Linear(Op):
    """Operands: input (..., in), weight (out, in), and optionally a bias (out)."""

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        x, weight, *bias = tensors(inputs, 2, 3)
        require(x.rank >= 1 and weight.rank == 2, "needs an axis of features, and a matrix")
        made, read = weight.dims
        require(dims_agree(x.dims[-1], read), f"takes {read} features, not {x.dims[-1]}")
        require(all(b.shape == (made,) for b in bias), f"the bias must have {made} elements")
        require(all(t.dtype == x.dtype for t in (weight, *bias)), "the dtypes differ")
        return x.resized(x.rank - 1, made)

    def lower(self, *args: Any) -> Any:
        # On any other layout torch rounds the product before it adds the bias.
        return F.linear(dense(args[0]), *args[1:])

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        if axis < output.rank - 1:
            return passed_through(self, axis, lo, hi, inputs)
        return Piece(self, (None, *[Need(0, lo, hi)] * (len(inputs) - 1)), lo, hi)

    def flops(self, inputs: Sequence[Abstract], output: Abstract) -> int:
        return _product_flops(as_tensor(output).numel, inputs[0])


@attrs.frozen
class MatMul(Op):
    """(..., n, k) times (..., k, m). The leading axes broadcast."""

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        a, b = tensors(inputs, 2)
        require(min(a.rank, b.rank) >= 2, "multiplies matrices")
        require(dims_agree(a.dims[-1], b.dims[-2]), f"cannot multiply {a.shape} by {b.shape}")
        require(a.dtype == b.dtype, "the dtypes differ")
        batch = broadcast([a.dims[:-2], b.dims[:-2]])
        return AbstractTensor(a.dtype, (*batch, a.dims[-2], b.dims[-1]))

    def lower(self, *args: Any) -> Any:
        return torch.matmul(*args)

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        a, b = broadcast_needs(axis, lo, hi, inputs, output.rank)
        needs = (None if axis == output.rank - 1 else a, None if axis == output.rank - 2 else b)
        return Piece(self, needs, lo, hi)

    def flops(self, inputs: Sequence[Abstract], output: Abstract) -> int:
        return _product_flops(as_tensor(output).numel, inputs[0])


@attrs.frozen
class Attention(Op):
    """Scaled dot-product attention. Operands: query, key, value, and optionally a mask.

    `scale` is 1 / sqrt(features) where it is None. Where `causal` is not None, query `i` sees the
    keys up to `causal + i`.
    """

    scale: float | None = None
    causal: int | None = None

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        q, k, v, *masks = tensors(inputs, 3, 4)
        require(min(q.rank, k.rank, v.rank) >= 2, "needs an axis of positions and one of features")
        require(q.dtype == k.dtype == v.dtype, "the dtypes differ")
        require(dims_agree(q.dims[-1], k.dims[-1]), "queries and keys differ in their features")
        require(dims_agree(k.dims[-2], v.dims[-2]), "needs as many values as keys")
        require(self.causal is None or not masks, "is causal or has a mask, not both")
        scores = (*broadcast([t.dims[:-2] for t in (q, k, v)]), q.dims[-2], k.dims[-2])
        for mask in masks:
            spread = broadcast([scores, mask.dims])
            fits = len(spread) == len(scores) and all(map(dims_agree, spread, scores))
            require(fits and mask.rank >= 2, f"a mask of {mask.shape} does not fit {scores}")
        return AbstractTensor(q.dtype, (*scores[:-1], v.dims[-1]))

    def lower(self, *args: Any) -> Any:
        # The fused kernels, which never hold all scores, need four axes and dense features.
        q, k, v = (t if t.stride(-1) == 1 else t.contiguous() for t in args[:3])
        mask = args[3] if len(args) > 3 else None
        if self.causal:
            mask = q.new_ones((q.shape[-2], k.shape[-2]), dtype=torch.bool).tril(self.causal)
        rank = max(t.dim() for t in (q, k, v))
        if rank < 4:
            q, k, v = (t[(None,) * (4 - t.dim())] for t in (q, k, v))
        result = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=self.causal == 0, scale=self.scale
        )
        return result[(0,) * (4 - rank)] if rank < 4 else result

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        q, k, v, *mask = broadcast_needs(axis, lo, hi, inputs, output.rank)
        if axis == output.rank - 1:
            return Piece(self, (None, None, v, *[None] * len(mask)), lo, hi)
        if axis < output.rank - 2:
            return Piece(self, (q, k, v, *mask), lo, hi)
        op = self if self.causal is None else attrs.evolve(self, causal=self.causal + lo)
        return Piece(op, (q, None, None, *mask), lo, hi)

    def flops(self, inputs: Sequence[Abstract], output: Abstract) -> int:
        result, key = as_tensor(output), as_tensor(inputs[1])
        if not result.numel or not key.numel:
            return 0
        scores = result.numel // result.sizes[-1] * key.sizes[-2]
        return 2 * scores * (key.sizes[-1] + result.sizes[-1])


def _product_flops(elements: int, left: Abstract) -> int:
    depth = as_tensor(left).dims[-1]
    return 2 * elements * depth if isinstance(depth, int) else 0
