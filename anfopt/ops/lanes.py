"""Operators that read some axes whole and treat each position along the others alone."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, AnfNode, as_tensor
from .base import Op, Piece, Refusal, passed_through, require, tensors
from .portable import AtenCall, OnnxCall, OnnxWriter, Portable
from .statistics import accumulator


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
class RMSNorm(Lanewise, Portable):
    """Divides by the root mean square of the last `count` axes. Operands: input, optional weight.

    An `eps` of None is that of the type that the squares are summed in.
    """

    count: int = 1
    eps: float | None = None

    aten_names = ("rms_norm",)
    onnx_names = ("RMSNormalization",)

    def infer(self, inputs: Sequence[Abstract]) -> Abstract:
        x, *weight = tensors(inputs, 1, 2)
        require(0 < self.count <= x.rank, f"has no {self.count} axes")
        require(x.dtype.is_floating_point, "needs floats")
        lane = AbstractTensor(x.dtype, x.dims[-self.count :])
        require(lane.is_static, "the extents of its axes must be fixed")
        require(all(w == lane for w in weight), f"the weight must be {lane}")
        return x

    def lower(self, *args: Any) -> Any:
        x, weight = args[0], (*args, None)[1]
        return torch.rms_norm(x, x.shape[-self.count :], weight, self._eps(x.dtype))

    def whole_axes(self, rank: int) -> Container[int]:
        return range(rank - self.count, rank)

    def scratch_bytes(self, inputs: Sequence[Abstract], output: Abstract) -> int:
        x = as_tensor(output)
        wide = accumulator(x.dtype)
        return x.numel * wide.itemsize * (1 if wide == x.dtype else 3)

    @classmethod
    def from_aten(cls, call: AtenCall) -> AnfNode | None:
        weight = [] if call["weight"] is None else [call["weight"]]
        return call.emit(cls(len(call.ints("normalized_shape")), call["eps"]), call.x, *weight)

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> AnfNode | None:
        x = call.x.tensor
        if call.get("stash_type", 1) != 1 or x.dtype == torch.float64:
            return None  # it would sum in another type than torch does
        count = x.rank - call.axis(call.get("axis", -1))
        return call.emit(cls(count, call.get("epsilon", 1e-5)), *call.given)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, *operands: Any) -> Any:
        x, *weight = operands
        eps = self._eps(x.dtype)
        if weight and x.dtype != torch.float64 and out.used("RMSNormalization"):
            return out.op("RMSNormalization", *operands, axis=-self.count, epsilon=eps)
        wide = out.cast(x, accumulator(x.dtype))
        mean = out.reduce("Mean", out.op("Mul", wide, wide), range(-self.count, 0))
        y = out.cast(out.op("Div", wide, out.op("Sqrt", out.op("Add", mean, eps))), x.dtype)
        return out.op("Mul", y, *weight) if weight else y

    def _eps(self, dtype: torch.dtype) -> float:
        return torch.finfo(accumulator(dtype)).eps if self.eps is None else self.eps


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
    """The softmax along `axis`, or its logarithm."""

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
