"""Operators that read some axes whole and treat each position along the others alone."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, as_tensor
from .base import Op, Piece, Refusal, passed_through, require, tensors


class Lanewise(Op):
    """Can be cut along every axis but those that it reads whole."""

    __slots__ = ()

    def whole_axes(self, rank: int) -> Container[int]:
        raise NotImplementedError

    def region(
        self, axis: int, lo: int, hi: int, inputs: Sequence[Abstract], output: AbstractTensor
    ) -> Piece:
        if axis in self.whole_axes(output.rank):
            raise Refusal(f"{self.type_name} reads the whole of axis {axis}")
        return passed_through(self, axis, lo, hi, inputs)

    def flops(self, inputs: Sequence[Abstract], output: Abstract) -> int:
        return 5 * as_tensor(inputs[0]).numel


@attrs.frozen
class LayerNorm(Lanewise):
    """Normalizes over the last `count` axes. Operands: input, weight, bias."""

    count: int = 1
    eps: float = 1e-5

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        x, *terms = tensors(inputs, 3)
        require(0 < self.count <= x.rank, f"has no {self.count} axes")
        shape = x.dims[-self.count :]
        require(all(t.shape == shape for t in terms), f"weight and bias need the shape {shape}")
        return x

    def lower(self, *args: Any) -> Any:
        x, weight, bias = args
        return torch.layer_norm(x, weight.shape, weight, bias, self.eps)

    def whole_axes(self, rank: int) -> Container[int]:
        return range(rank - self.count, rank)


@attrs.frozen
class _AlongAxis(Lanewise):
    axis: int

    def whole_axes(self, rank: int) -> Container[int]:
        return (self.axis,)

    def _operand(self, inputs: Sequence[Abstract]) -> AbstractTensor:
        (x,) = tensors(inputs, 1)
        require(0 <= self.axis < x.rank, f"has no axis {self.axis}")
        return x


@attrs.frozen
class Softmax(_AlongAxis):
    log: bool = False

    @property
    def type_name(self) -> str:
        return "LogSoftmax" if self.log else "Softmax"

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        x = self._operand(inputs)
        require(x.dtype.is_floating_point, "needs floats")
        return x

    def lower(self, *args: Any) -> Any:
        return (torch.log_softmax if self.log else torch.softmax)(args[0], self.axis)


@attrs.frozen
class ArgReduce(_AlongAxis):
    """The index of the first "max" or "min" along `axis`, which is left with an extent of 1."""

    kind: str = "max"

    @property
    def type_name(self) -> str:
        return f"Arg{self.kind.title()}"

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        require(self.kind in ("max", "min"), f"unknown kind {self.kind!r}")
        return AbstractTensor(torch.int64, self._operand(inputs).resized(self.axis, 1).shape)

    def lower(self, *args: Any) -> Any:
        return (torch.argmax if self.kind == "max" else torch.argmin)(args[0], self.axis, True)


@attrs.frozen
class Flip(_AlongAxis):
    """Reverses `axis`. Rows stream in one direction only, so it is not cut along that axis."""

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        return self._operand(inputs)

    def lower(self, *args: Any) -> Any:
        return args[0].flip(self.axis)

    def flops(self, inputs: Sequence[Abstract], output: Abstract) -> int:
        return 0
