"""Normalization by statistics of a whole tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, AnfNode, CNode, as_tensor
from .base import Op, Piece, Refusal, dense, passed_through, per_channel, require, tensors
from .pointwise import broadcast, broadcast_needs
from .statistics import MergeMoments, Moments


@attrs.frozen
class GroupNorm(Op):
    """Operands: input, weight, bias. With a group per channel it is InstanceNorm."""

    groups: int
    eps: float = 1e-5

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        x, weight, _ = per_channel(inputs, "weight", "bias")
        divides = self.groups > 0 and weight.sizes[0] % self.groups == 0
        require(divides, "the groups do not divide the channels")
        return x

    def lower(self, *args: Any) -> Any:
        x, weight, bias = args
        # Torch's channels-last kernel loses the variance of data that is far from zero.
        return torch.group_norm(dense(x), self.groups, weight, bias, self.eps)

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        if axis:
            raise Refusal("GroupNorm needs statistics of the whole tensor")
        return passed_through(self, axis, lo, hi, inputs)

    def expand(self, node: CNode) -> AnfNode | None:
        x, weight, bias = node.args
        if x.tensor.rank < 3 or not x.tensor.numel:
            return None
        axes = tuple(range(2, x.tensor.rank))
        moments = CNode(Moments(axes), [x], name=f"{node.name}.moments", device=node.device)
        terms = CNode(
            NormTerms(self.groups, self.eps),
            [moments, weight, bias],
            name=f"{node.name}.terms",
            device=node.device,
        )
        return node.like(Normalize(), [x, terms])

    def flops(self, inputs: Sequence[Abstract], output: Abstract) -> int:
        return 7 * as_tensor(output).numel


@attrs.frozen
class NormTerms(Op):
    """From the Moments of each channel, a weight and a bias: the operand of Normalize."""

    groups: int
    eps: float = 1e-5

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        moments, *vectors = tensors(inputs, 3)
        require(moments.rank > 2 and math.prod(moments.sizes[2:]) == 3, "takes channels' Moments")
        channels = moments.sizes[1]
        require(all(v.shape == (channels,) for v in vectors), "needs one weight per channel")
        require(self.groups > 0 and channels % self.groups == 0, "the groups do not divide")
        return moments

    def lower(self, *args: Any) -> Any:
        moments, weight, bias = args
        grouped = moments.reshape(moments.shape[0], self.groups, -1, 3)
        merged = MergeMoments((2,)).lower(grouped).expand(grouped.shape)
        count, mean, squares = merged.reshape(moments.shape[0], -1, 3).unbind(-1)
        scale = torch.rsqrt(squares / count + self.eps) * weight.to(mean.dtype)
        shift = bias.to(mean.dtype).expand(mean.shape)
        return torch.stack([mean, scale, shift], -1).reshape(moments.shape)


@attrs.frozen
class Normalize(Op):
    """`(x - mean) * scale + shift`, computed in the dtype of the second operand, which holds the
    three terms along an extra last axis."""

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        x, terms = tensors(inputs, 2)
        require(terms.rank == x.rank + 1 and terms.dims[-1] == 3, "takes the result of NormTerms")
        return AbstractTensor(x.dtype, broadcast([x.dims, terms.dims[:-1]]))

    def lower(self, *args: Any) -> Any:
        x, terms = args
        mean, scale, shift = terms.movedim(-1, 0).contiguous().unbind(0)
        return ((x - mean) * scale + shift).to(x.dtype)

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        x, terms = tensors(inputs, 2)
        operands = [x, AbstractTensor(terms.dtype, terms.dims[:-1])]
        return Piece(self, broadcast_needs(axis, lo, hi, operands, output.rank), lo, hi)

    def flops(self, inputs: Sequence[Abstract], output: Abstract) -> int:
        return 3 * as_tensor(output).numel

    def can_overwrite(self, index: int) -> bool:
        return index == 0
