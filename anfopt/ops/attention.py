"""Attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch
import torch.nn.functional as F

from ..ir import Abstract, AbstractTensor, AnfNode, CNode, ValueNode, as_tensor
from ..ir.abstract import dims_agree
from ..ir.errors import ModelError
from .base import Inputs, Piece, Site, part_of, require, tensors
from .gram import gathered_product, transposed
from .lanes import Softmax
from .matrix import MatMul, tiled_halves
from .pointwise import Pointwise, broadcast, broadcast_needs
from .portable import Found, Portable
from .source import AtenCall, OnnxCall
from .statistics import accumulator
from .writer import OnnxWriter, Value

_LANES = 16
"""The floats in the widest vector of a CPU."""


@attrs.frozen
class Attention(Portable):
    """Scaled dot-product attention. Operands: query, key, value, and optionally a mask.

    `scale` is 1 / sqrt(features) where it is None. Where `causal` is not None, query `i` sees the
    keys up to `causal + i`.
    """

    scale: float | None = None
    causal: int | None = None

    has_queries = True
    aten_names = ("scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu")
    onnx_names = ("Attention",)

    def infer(self, inputs: Inputs) -> Abstract:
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
        q, k, v = map(_with_dense_features, args[:3])
        mask = args[3] if len(args) > 3 else None
        if self.causal:
            mask = q.new_ones((q.shape[-2], k.shape[-2]), dtype=torch.bool).tril(self.causal)
        rank = max(t.dim() for t in (q, k, v))
        if rank < 4:
            q, k, v = (t[(None,) * (4 - t.dim())] for t in (q, k, v))
        # They also need one batch for all three, and a mask of two axes or four.
        if not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
            batch = torch.broadcast_shapes(*(t.shape[:-2] for t in (q, k, v)))
            q, k, v = (_spread(t, batch) for t in (q, k, v))
        if mask is not None and mask.dim() == 3:
            mask = mask[None]
        result = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=self.causal == 0, scale=self.scale
        )
        if self._drops_nans(q.shape[-2], k.shape[-2]):
            lost = q.isnan().any(-1, keepdim=True) | k[..., :1, :].isnan().any(-1, keepdim=True)
            result = result.masked_fill(lost, math.nan)
        return result[(0,) * (4 - rank)] if rank < 4 else result

    def _drops_nans(self, queries: Any, keys: Any) -> bool:
        """Torch's fused CPU kernel gives zeros where all scores are NaN and fill no vector."""
        seen = (keys, queries) if self.causal == 0 else (keys,)
        return any(isinstance(count, int) and count < _LANES for count in seen)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        q, k, v, *mask = broadcast_needs(axis, lo, hi, inputs, output.rank)
        if axis == output.rank - 1:
            return Piece(self, (None, None, v, *[None] * len(mask)), lo, hi)
        if axis < output.rank - 2:
            return Piece(self, (q, k, v, *mask), lo, hi)
        op = self if self.causal is None else attrs.evolve(self, causal=self.causal + lo)
        return Piece(op, (q, None, None, *mask), lo, hi)

    def expand(self, node: CNode) -> AnfNode | None:
        """Attention between channels, whose features are the positions of a map."""
        q, k, v, *masks = node.args
        if masks or self.causal is not None or accumulator(q.tensor.dtype) != q.tensor.dtype:
            return None
        if not (scores := gathered_product(node, q, transposed(node, k))):
            return None
        scale = q.tensor.sizes[-1] ** -0.5 if self.scale is None else self.scale
        scaled = part_of(node, "scaled", Pointwise("mul"), scores, ValueNode(scale))
        weights = part_of(node, "weights", Softmax(scaled.tensor.rank - 1), scaled)
        return node.like(MatMul(), [weights, v])

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        result, key = as_tensor(output), as_tensor(inputs[1])
        if not result.numel or not key.numel:
            return 0
        scores = result.numel // result.sizes[-1] * key.sizes[-2]
        return 2 * scores * (key.sizes[-1] + result.sizes[-1])

    def scratch_at(self, site: Site) -> int:
        node = site.node
        if not all(arg.tensor.numel for arg in node.args):
            return 0  # empty, or not fixed
        q, k, v, *masks = (arg.tensor for arg in node.args)
        copies = sum(map(site.contiguous_copy, range(3)))
        if self._drops_nans(q.sizes[-2], k.sizes[-2]):
            copies += node.abstract.nbytes + q.numel
        width = accumulator(q.dtype).itemsize
        # A boolean mask is turned into one that is added.
        flags = sum(mask.numel for mask in masks if mask.dtype == torch.bool)
        made = q.sizes[-2] * k.sizes[-2] if self.causal else 0
        copies += site.contiguous_copy(3) if masks and not flags else 0
        masking = (flags + made) * q.dtype.itemsize + made
        if site.fuses_attention and node.tensor.rank <= 4 and q.sizes[-1] == v.sizes[-1]:
            return copies + masking + tiled_halves(node.args[1:3])
        # No fused kernel applies: all scores are held before and after the softmax, with flags.
        scores = math.prod(node.tensor.sizes[:-1]) * k.sizes[-2]
        # Its operands are widened, spread over the batch and scaled.
        batch = math.prod(node.tensor.sizes[:-2])
        spread = sum(batch * math.prod(t.sizes[-2:]) for t in (q, k, v, node.tensor))
        spread *= 2 if q.dtype.itemsize < 4 else 1
        return copies + masking + scores * (2 * width + 1) + spread * width

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        if call["dropout_p"] or not isinstance(call["scale"], int | float | None):
            return None
        require(isinstance(call["is_causal"], bool), "is not fixed")
        return call.emit(cls(call["scale"], 0 if call["is_causal"] else None), *call.args)

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        plain = {name for name, value in call.arguments.items() if value} <= {"scale", "is_causal"}
        if not plain or len(call.given) != 3:
            return None
        q, k, _ = (arg.tensor for arg in call.given)
        require(q.rank == 4 and q.dims[1] == k.dims[1], "the heads are packed or shared")
        return call.emit(cls(call["scale"], 0 if call["is_causal"] else None), *call.given)

    def to_onnx(
        self, out: OnnxWriter, result: AbstractTensor, q: Value, k: Value, v: Value, *masks: Value
    ) -> Value:
        alike = q.tensor.rank == 4 and q.tensor.dims[:2] == k.tensor.dims[:2] == v.tensor.dims[:2]
        if out.used("Attention") and alike and not masks and not self.causal:
            return out.op("Attention", q, k, v, scale=self.scale, is_causal=int(self.causal == 0))
        rank = k.tensor.rank
        scale: Any = self.scale
        if scale is None:
            features = q.tensor.dims[-1]
            if not isinstance(features, int):
                raise ModelError("the number of features is not fixed")
            scale = features**-0.5
        keys = out.transposed(k, [*range(rank - 2), rank - 1, rank - 2])
        scores = out.op("MatMul", q if scale == 1 else out.op("Mul", q, scale), keys)
        if self.causal is not None:
            rows, columns = (out.op("Range", 0, out.size(x, -2), 1) for x in (q, k))
            last = out.with_axes("Unsqueeze", out.op("Add", rows, self.causal), [1])
            unseen = out.op("Greater", columns, last, dtype=torch.bool)
            scores = out.op("Where", unseen, -math.inf, scores)
        for mask in masks:
            if mask.dtype == torch.bool:
                mask = out.op("Where", mask, out.constant(0, q.dtype), -math.inf)
            scores = out.op("Add", scores, out.cast(mask, q.dtype))
        weights = out.op("Softmax", scores, axis=-1)
        if masks:
            weights = out.op("Where", out.op("IsNaN", weights, dtype=torch.bool), 0, weights)
        return out.op("MatMul", weights, v)


def _with_dense_features(x: torch.Tensor) -> torch.Tensor:
    """`contiguous` would leave the stride of a single feature as it is."""
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def _spread(x: torch.Tensor, batch: Sequence[int]) -> torch.Tensor:
    """`x` with these leading axes. Extents that it has are not named, as they may be dynamic."""
    x = x[(None,) * (len(batch) + 2 - x.dim())]
    return x.expand(*(-1 if m == n else n for m, n in zip(x.shape, batch, strict=False)), -1, -1)
