"""Operators that read some axes whole and treat each position along the others alone."""

from __future__ import annotations

import functools
from collections.abc import Container
from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, AnfNode, CNode, as_tensor
from .base import (
    Inputs,
    Layout,
    Op,
    Piece,
    Refusal,
    Site,
    part_of,
    passed_through,
    put,
    require,
    tensors,
    with_axis,
)
from .cast import cast
from .foreign import Foreign
from .norm import affine, filled, written_affine
from .pointwise import Pointwise, pointwise
from .portable import ATEN, ATEN_AS_ONNX, Found, Portable, rule
from .source import AtenCall, OnnxCall
from .statistics import Reduce, accumulator, is_positions, reduced_axes, squeezed
from .writer import OnnxWriter, Value


class Lanewise(Op):
    """Can be cut along every axis but those that it reads whole."""

    __slots__ = ()

    def whole_axes(self, rank: int) -> Container[int]:
        raise NotImplementedError

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        if axis in self.whole_axes(output.rank):
            raise Refusal(f"{self.type_name} reads the whole of axis {axis}")
        return passed_through(self, axis, lo, hi, inputs)

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        return 5 * as_tensor(inputs[0]).numel


@attrs.frozen
class LayerNorm(Lanewise, Portable):
    """Normalizes over the last `count` axes. Operands: input, weight, bias."""

    count: int = 1
    eps: float = 1e-5

    result_layout = Layout.ROW_MAJOR
    aten_names = ("layer_norm", "native_layer_norm")
    onnx_names = ("LayerNormalization",)

    def infer(self, inputs: Inputs) -> Abstract:
        x, *terms = tensors(inputs, 3)
        require(0 < self.count <= x.rank, f"has no {self.count} axes")
        shape = x.dims[-self.count :]
        require(all(t.shape == shape for t in terms), f"weight and bias need the shape {shape}")
        return x

    def lower(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Any:
        return torch.layer_norm(x, weight.shape, weight, bias, self.eps)

    def whole_axes(self, rank: int) -> Container[int]:
        return range(rank - self.count, rank)

    def scratch_at(self, site: Site) -> int:
        return site.contiguous_copy()

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        shape = call.ints("normalized_shape")
        op = cls(len(shape), call["eps"])
        return call.emit(op, call.x, *affine(call, shape))

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        x, weight, *bias = call.given
        bias = bias or [filled("zeros", weight.tensor.sizes, 0, x.tensor.dtype)]
        count = x.tensor.rank - call.axis("axis", -1)
        return call.emit(cls(count, call.get("epsilon", 1e-5)), x, weight, *bias)

    def to_onnx(
        self, out: OnnxWriter, result: AbstractTensor, x: Value, weight: Value, bias: Value
    ) -> Value:
        if out.has("LayerNormalization"):
            terms = out.cast(weight, x.dtype), out.cast(bias, x.dtype)
            return out.op("LayerNormalization", x, *terms, axis=-self.count, epsilon=self.eps)
        axes = range(-self.count, 0)
        centred = out.op("Sub", x, out.reduce("Mean", x, axes))
        variance = out.reduce("Mean", out.op("Pow", centred, 2), axes)
        y = out.op("Div", centred, out.op("Sqrt", out.op("Add", variance, self.eps)))
        return written_affine(out, y, weight, bias, weight.tensor.sizes)


@attrs.frozen
class RMSNorm(Lanewise, Portable):
    """Divides by the root mean square of the last `count` axes. Operands: input, optional weight.

    An `eps` of None is that of the type that the squares are summed in.
    """

    count: int = 1
    eps: float | None = None

    aten_names = ("rms_norm",)
    onnx_names = ("RMSNormalization",)

    def infer(self, inputs: Inputs) -> Abstract:
        x, *weight = tensors(inputs, 1, 2)
        require(0 < self.count <= x.rank, f"has no {self.count} axes")
        require(x.dtype.is_floating_point, "needs floats")
        lane = AbstractTensor(x.dtype, x.dims[-self.count :])
        require(lane.is_static, "the extents of its axes must be fixed")
        require(all(w == lane for w in weight), f"the weight must be {lane}")
        return x

    def lower(self, x: torch.Tensor, weight: torch.Tensor | None = None) -> Any:
        return torch.rms_norm(x, x.shape[-self.count :], weight, self._eps(x.dtype))

    def whole_axes(self, rank: int) -> Container[int]:
        return range(rank - self.count, rank)

    def scratch_bytes(self, inputs: Inputs, output: Abstract) -> int:
        x = as_tensor(output)
        wide = accumulator(x.dtype)
        return x.numel * wide.itemsize * (1 if wide == x.dtype else 3)

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        return call.emit(cls(len(call.ints("normalized_shape")), call["eps"]), *call.args)

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        x = call.x.tensor
        if call.get("stash_type", 1) != 1 or x.dtype == torch.float64:
            return None  # it would sum in another type than torch does
        count = x.rank - call.axis("axis", -1)
        return call.emit(cls(count, call.get("epsilon", 1e-5)), *call.given)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value, *weight: Value) -> Value:
        eps = self._eps(x.dtype)
        if weight and x.dtype != torch.float64 and out.used("RMSNormalization"):
            return out.op("RMSNormalization", x, *weight, axis=-self.count, epsilon=eps)
        wide = out.cast(x, accumulator(x.dtype))
        mean = out.reduce("Mean", out.op("Mul", wide, wide), range(-self.count, 0))
        y = out.cast(out.op("Div", wide, out.op("Sqrt", out.op("Add", mean, eps))), x.dtype)
        return out.op("Mul", y, *weight) if weight else y

    def _eps(self, dtype: torch.dtype) -> float:
        return torch.finfo(accumulator(dtype)).eps if self.eps is None else self.eps


@attrs.frozen
class _AlongAxis(Lanewise, Portable):
    axis: int

    def whole_axes(self, rank: int) -> Container[int]:
        return (self.axis,)


@attrs.frozen
class Softmax(_AlongAxis):
    """The softmax along `axis`, or its logarithm."""

    log: bool = False

    has_queries = True
    result_layout = Layout.ROW_MAJOR
    aten_names = ("softmax _softmax log_softmax _log_softmax special_softmax special_log_softmax",)
    onnx_names = ("Softmax", "LogSoftmax")

    @property
    def type_name(self) -> str:
        return "LogSoftmax" if self.log else "Softmax"

    def infer(self, inputs: Inputs) -> Abstract:
        x = with_axis(inputs, self.axis)
        require(x.dtype.is_floating_point, "needs floats")
        return x

    def lower(self, *args: Any) -> Any:
        return (torch.log_softmax if self.log else torch.softmax)(args[0], self.axis)

    def expand(self, node: CNode) -> AnfNode | None:
        """Over the positions of a map, the largest value and the sum are gathered first."""
        (x,), result = node.args, node.tensor
        if not result.is_static or result.rank < 3 or accumulator(result.dtype) != result.dtype:
            return None
        if not result.numel or not is_positions(
            result.sizes[self.axis], put(result.sizes, self.axis, 1)
        ):
            return None
        largest = part_of(node, "largest", Reduce((self.axis,), "max"), x)
        lowered = part_of(node, "lowered", Pointwise("sub"), x, largest)
        powers = part_of(node, "powers", Pointwise("exp"), lowered)
        total = part_of(node, "total", Reduce((self.axis,)), powers)
        if self.log:
            return node.like(
                Pointwise("sub"), [lowered, part_of(node, "log", Pointwise("log"), total)]
            )
        return node.like(Pointwise("div"), [powers, total])

    def scratch_at(self, site: Site) -> int:
        is_last = self.axis == site.node.tensor.rank - 1  # any other is copied from channels-last
        return site.contiguous_copy() if is_last else site.node.abstract.nbytes

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        op = cls(call.axis("dim"), "log" in call.op.name)
        return call.emit(op, cast(call, call.x, call.result.dtype))

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        old = call.op.version < 13  # then it spanned all axes from `axis` on
        axis = call.axis("axis", 1 if old else -1)
        if old and any(n != 1 for n in call.x.tensor.dims[axis + 1 :]):
            return _softmax_over(call, tuple(range(axis, call.x.tensor.rank)))
        op, dtype = cls(axis, call.name == "LogSoftmax"), call.result.dtype
        if op.log and dtype.itemsize == 2:  # torch's kernel rounds the sum, and small results to 0
            require(call.for_torch, "stays as it is for ONNX Runtime")
            return cast(call, call.emit(op, cast(call, call.x, torch.float32)), dtype)
        return call.emit(op, call.x)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        if out.opset >= 13 or all(n == 1 for n in result.dims[self.axis + 1 :]):
            return out.op(self.type_name, x, axis=self.axis)
        order = list(range(result.rank))
        order[self.axis], order[-1] = order[-1], order[self.axis]
        y = out.op(self.type_name, out.transposed(x, order), axis=result.rank - 1)
        return out.transposed(y, order)


def _softmax_over(call: OnnxCall, axes: tuple[int, ...]) -> AnfNode:
    """One softmax over several axes, from two reductions that sweeps can gather."""
    dtype, f = call.result.dtype, functools.partial(pointwise, call)
    require(0 not in call.result.dims, "is empty")
    x = cast(call, call.x, accumulator(dtype))
    shifted = f("sub", x, call.emit(Reduce(axes, "max"), x))
    powers = f("exp", shifted)
    total = call.emit(Reduce(axes), powers)
    if call.name == "LogSoftmax":
        return cast(call, f("sub", shifted, f("log", total)), dtype)
    return cast(call, f("div", powers, total), dtype)


@attrs.frozen
class ArgReduce(_AlongAxis):
    """The index of the first "max" or "min" along `axis`, which is left with an extent of 1."""

    kind: str = "max"

    aten_names = ("argmax", "argmin")
    onnx_names = ("ArgMax", "ArgMin")

    @property
    def type_name(self) -> str:
        return f"Arg{self.kind.title()}"

    def infer(self, inputs: Inputs) -> Abstract:
        require(self.kind in ("max", "min"), f"unknown kind {self.kind!r}")
        return AbstractTensor(torch.int64, with_axis(inputs, self.axis).resized(self.axis, 1).shape)

    def lower(self, *args: Any) -> Any:
        return (torch.argmax if self.kind == "max" else torch.argmin)(args[0], self.axis, True)

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        op = cls(call.axis("dim"), call.name.removeprefix("arg"))
        return squeezed(call, call.emit(op, call.x))

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        if call["select_last_index"]:
            return None
        if call.for_torch:
            how = call.get("axis", 0), bool(call.get("keepdims", 1))
            return call.foreign(f"{call.name.lower()}.default", call.x, *how)
        return squeezed(call, call.emit(cls(call.axis("axis", 0), call.name[3:].lower()), call.x))

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        return out.op(
            self.type_name, x, axis=self.axis, keepdims=1, dtype=torch.int64, notes=(self.axis,)
        )


@rule(ATEN, "max min")
def _extreme(call: AtenCall) -> Found:
    kind = call.name
    if call["other"] is not None:
        return call.emit(Pointwise(f"{kind}imum"), call.x, call["other"])
    values = squeezed(call, call.emit(Reduce(reduced_axes(call), kind), call.x))
    if len(call.results) == 1 or call.x.tensor.dtype == torch.bool:  # argmax takes no booleans
        return values
    return [values, squeezed(call, call.emit(ArgReduce(call.axis("dim"), kind), call.x))]


@rule(ATEN_AS_ONNX, "argmax.default argmin.default")
def _arg_reduce(out: OnnxWriter, op: Foreign, x: Value, axis: int | None, kept: bool) -> Value:
    name = f"Arg{op.base_name[3:].title()}"
    if axis is not None:
        return out.op(name, x, axis=axis, keepdims=int(kept), dtype=torch.int64)
    found = out.op(name, out.op("Reshape", x, [-1]), dtype=torch.int64)
    return out.op("Reshape", found, as_tensor(op.result).sizes)
