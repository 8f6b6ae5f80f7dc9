"""Reductions that a region can gather strip by strip."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, as_tensor
from .base import Op, Piece, Refusal, passed_through, require, tensors


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type that sums of `dtype` are kept in: float32 or better."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


@attrs.frozen
class Reduction(Op):
    """Reduces `axes` of its one operand to an extent of 1."""

    axes: tuple[int, ...]

    def partial(self, x: AbstractTensor) -> tuple[Reduction, Op]:
        """The second rule: what to compute of each strip of a reduced axis of `x`, and how to
        combine those results once they are concatenated along it."""
        raise NotImplementedError

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        if axis in self.axes or axis >= as_tensor(inputs[0]).rank:
            raise Refusal(f"{self.type_name} reads the whole of axis {axis}")
        return passed_through(self, axis, lo, hi, inputs)

    def flops(self, inputs: Sequence[Abstract], output: Abstract) -> int:
        return as_tensor(inputs[0]).numel

    def _reduced(self, inputs: Sequence[Abstract]) -> AbstractTensor:
        (x,) = tensors(inputs, 1)
        fits = self.axes and all(0 <= axis < x.rank for axis in self.axes)
        require(fits and len(set(self.axes)) == len(self.axes), f"cannot reduce axes {self.axes}")
        return AbstractTensor(
            x.dtype, tuple(1 if axis in self.axes else n for axis, n in enumerate(x.dims))
        )


@attrs.frozen
class Reduce(Reduction):
    """The "sum", "mean", "max" or "min" over `axes`. Sums are of floats or of int64.

    A sum is divided by `divisor` and then cast to `dtype`, where those are given. In a kernel,
    `enable_atomic_add` lets its parts be added in any order.
    """

    kind: str = "sum"
    divisor: int | None = None
    dtype: torch.dtype | None = None
    enable_atomic_add: bool = False

    @property
    def type_name(self) -> str:
        return f"Reduce{self.kind.title()}"

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        result = self._reduced(inputs)
        require(self.kind in ("sum", "mean", "max", "min"), f"unknown kind {self.kind!r}")
        counts = self.kind == "sum" and result.dtype == torch.int64 and not self.divisor
        any_type = self.kind in ("max", "min")
        require(any_type or counts or result.dtype.is_floating_point, "needs floats")
        require(self.kind == "sum" or not (self.divisor or self.dtype), "only sums have options")
        return AbstractTensor(self.dtype or result.dtype, result.shape)

    def lower(self, *args: Any) -> Any:
        (x,) = args
        if self.kind != "sum":
            reduce: Any = {"mean": torch.mean, "max": torch.amax, "min": torch.amin}[self.kind]
            return reduce(x, self.axes, True)
        total = torch.sum(x, self.axes, True, dtype=self.dtype and accumulator(x.dtype))
        return (total / self.divisor if self.divisor else total).to(self.dtype or x.dtype)

    def partial(self, x: AbstractTensor) -> tuple[Reduction, Op]:
        if self.kind in ("max", "min"):
            return self, self
        count = math.prod(x.sizes[axis] for axis in self.axes)
        divisor = count if self.kind == "mean" else self.divisor
        return (
            Reduce(self.axes, dtype=accumulator(x.dtype)),
            Reduce(self.axes, divisor=divisor, dtype=self.dtype or x.dtype),
        )


@attrs.frozen
class Moments(Reduction):
    """The count, mean and sum of squared deviations (M2) over `axes`, along a new last axis."""

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        result = self._reduced(inputs)
        require(result.dtype.is_floating_point, "needs floats")
        return AbstractTensor(accumulator(result.dtype), (*result.dims, 3))

    def lower(self, *args: Any) -> Any:
        (x,) = args
        count = math.prod(x.shape[axis] for axis in self.axes)
        wide = x.to(accumulator(x.dtype))
        variance, mean = torch.var_mean(wide, self.axes, correction=0, keepdim=True)
        return torch.stack([torch.full_like(mean, count), mean, variance * count], -1)

    def partial(self, x: AbstractTensor) -> tuple[Reduction, Op]:
        return self, MergeMoments(self.axes)

    def flops(self, inputs: Sequence[Abstract], output: Abstract) -> int:
        return 4 * as_tensor(inputs[0]).numel


@attrs.frozen
class MergeMoments(Reduction):
    """The Moments of a whole, from those of its parts along `axes`, weighted by their counts."""

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        result = self._reduced(inputs)
        require(result.dims[-1] == 3, "takes the result of Moments")
        return result

    def lower(self, *args: Any) -> Any:
        counts, means, squares = args[0].unbind(-1)
        count = counts.sum(self.axes, True)
        mean = (means * (counts / count)).sum(self.axes, True)
        spread = (squares + counts * (means - mean).square()).sum(self.axes, True)
        return torch.stack([count, mean, spread], -1)

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        raise Refusal("statistics are merged whole")

    def partial(self, x: AbstractTensor) -> tuple[Reduction, Op]:
        return self, self
