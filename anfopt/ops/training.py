"""Operators that only the graphs of a training step hold. No file stores them."""

from __future__ import annotations

import functools
from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, AbstractTuple, Shares, as_tensor
from ..ir.abstract import items_of
from .base import Inputs, Need, Op, Piece, passed_through, tensors
from .pointwise import broadcast, broadcast_needs
from .statistics import Moments, Reduce, Reduction, accumulator, widened

_MIXERS = (0x3F58476D1CE4E5B9, 0x14D049BB133111EB)
"""Odd numbers with well-spread bits."""


@attrs.frozen
class Alias(Op):
    """Its operand. It lets a sweep of its own read a tensor that is kept."""

    shares = Shares.FIRST

    def infer(self, inputs: Inputs) -> Abstract:
        return tensors(inputs, 1)[0]

    def lower(self, x: torch.Tensor) -> Any:
        return x

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        return passed_through(self, axis, lo, hi, inputs)


@attrs.frozen
class Detach(Alias):
    """Its operand, to which it passes no gradient."""

    def lower(self, x: torch.Tensor) -> Any:
        return x.detach()


@attrs.frozen
class Root(Op):
    """The square root in a length or a deviation, whose gradient torch takes to be 0 at 0."""

    def infer(self, inputs: Inputs) -> Abstract:
        return tensors(inputs, 1)[0]

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        return passed_through(self, axis, lo, hi, inputs)

    def lower(self, x: torch.Tensor) -> Any:
        is_zero = x == 0
        return x.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)

    def scratch_bytes(self, inputs: Inputs, output: Abstract) -> int:
        return 3 * output.nbytes


@attrs.frozen
class Seed(Op):
    """Where a backward pass enters a sweep. It gives pairs of a tensor and its gradient.

    The operands are a tensor, the gradient of the sweep's result and, for Moments, that result.
    The result is the tensor itself, or a `reduction` that took in `count` elements for each of its
    own. A reduction is a sum of one term for each element, so every strip can be seeded alone.
    """

    reduction: Reduction | None = None
    count: int = 1

    shares = Shares.FIRST

    def infer(self, inputs: Inputs) -> Abstract:
        return tensors(inputs, 2, 3)[0]

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        needs = (Need(axis, lo, hi) if as_tensor(x).sizes[axis] > 1 else None for x in inputs[1:])
        return Piece(self, (Need(axis, lo, hi), *needs), lo, hi)

    def lower(self, y: torch.Tensor, gradient: Any, *result: torch.Tensor) -> Any:
        if not isinstance(gradient, torch.Tensor) or not y.requires_grad:
            return []
        match op := self.reduction:
            case Moments():  # deviations add up to zero, so their squares do not move with the mean
                mean, of_mean, of_squares = (
                    each.detach().contiguous()
                    for each in (result[0][..., 1], gradient[..., 1], gradient[..., 2])
                )
                gradient = (y.detach() - mean).mul_(2 * of_squares).add_(of_mean / self.count)
            case Reduce():
                gradient = gradient / (self.count if op.kind == "mean" else op.divisor or 1)
            case Reduction():
                y = op.lower(y)
        return [(y, gradient.to(y.dtype).expand_as(y))]

    def scratch_bytes(self, inputs: Inputs, output: Abstract) -> int:
        y = as_tensor(output)
        if isinstance(self.reduction, Moments):
            return widened([y]) * (1 if accumulator(y.dtype) == y.dtype else 2)
        return 0 if isinstance(self.reduction, Reduce | None) else 3 * widened([y])


@attrs.frozen
class Draw(Op):
    """A random operator as a pure function, which can be computed again.

    It takes the state of the generator before the operands of `op`, and gives the next state after
    the results.
    """

    op: Op

    def infer(self, inputs: Inputs) -> Abstract:
        return AbstractTuple((*items_of(self.op.infer(inputs[1:])), inputs[0]))


@attrs.frozen
class DropoutMask(Op):
    """Which elements torch's own dropout keeps of a tensor `like` this, with these strides.

    Only a device can draw it, and only whole.
    """

    p: float
    like: AbstractTensor
    strides: tuple[int, ...]
    in_place: bool

    def infer(self, inputs: Inputs) -> Abstract:
        return AbstractTensor(torch.bool, self.like.shape)


@attrs.frozen
class HashedMask(Op):
    """A mask that drops each element with probability `p`, and can be made in strips.

    Each operand holds a random int64 for every row of one axis. An element hashes their sum.
    """

    p: float

    def infer(self, inputs: Inputs) -> Abstract:
        return AbstractTensor(torch.bool, broadcast([as_tensor(x).dims for x in inputs]))

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        return Piece(self, broadcast_needs(axis, lo, hi, inputs, output.rank), lo, hi)

    def lower(self, *tables: torch.Tensor) -> Any:
        bits = functools.reduce(torch.add, tables, tables[0].new_zeros(()))
        for mixer in _MIXERS:
            bits = bits.bitwise_xor_(bits >> 29).mul_(mixer)
        return bits >= int((self.p - 0.5) * 2**64)

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        return 64 * as_tensor(output).numel  # eight passes over eight bytes

    def scratch_bytes(self, inputs: Inputs, output: Abstract) -> int:
        return 16 * as_tensor(output).numel
