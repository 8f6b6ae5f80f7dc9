"""Normalization of channels, by stored statistics or by those of a whole tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, AnfNode, CNode, Dim, Parameter, as_tensor
from ..ir.size import product
from .base import (
    Inputs,
    Layout,
    Need,
    Piece,
    Refusal,
    dense,
    fixed,
    part_of,
    passed_through,
    per_channel,
    require,
    tensors,
)
from .expand import Expand
from .pointwise import broadcast, broadcast_needs
from .portable import Found, Portable
from .reshape import Reshape
from .source import AtenCall, OnnxCall
from .statistics import MergeMoments, Moments, merged, stacked, unstacked
from .writer import OnnxWriter, Value


@attrs.frozen
class GroupNorm(Portable):
    """Operands: input, weight, bias. With a group per channel it is InstanceNorm."""

    groups: int
    eps: float = 1e-5

    result_layout = Layout.ROW_MAJOR
    aten_names = ("group_norm", "native_group_norm")
    onnx_names = ("InstanceNormalization", "GroupNormalization")

    def infer(self, inputs: Inputs) -> Abstract:
        x, weight, _ = per_channel(inputs, "weight", "bias")
        divides = self.groups > 0 and weight.sizes[0] % self.groups == 0
        require(divides, "the groups do not divide the channels")
        return x

    def lower(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Any:
        # Torch's channels-last kernel loses the variance of data that is far from zero.
        x = dense(x)
        if x.dim() > 3 and x.shape[1] == 1:  # it is dense in both layouts, so its strides decide
            x = x.squeeze(1).unsqueeze(1)
        return torch.group_norm(x, self.groups, weight, bias, self.eps)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        if axis:
            raise Refusal("GroupNorm needs statistics of the whole tensor")
        return passed_through(self, axis, lo, hi, inputs)

    def expand(self, node: CNode) -> AnfNode | None:
        x, weight, bias = node.args
        if x.tensor.rank < 3 or 0 in x.tensor.dims:
            return None
        axes = tuple(range(2, x.tensor.rank))
        moments = part_of(node, "moments", Moments(axes), x)
        terms = part_of(node, "terms", NormTerms(self.groups, self.eps), moments, weight, bias)
        return node.like(Normalize(), [x, terms])

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        return 7 * as_tensor(output).numel

    def scratch_bytes(self, inputs: Inputs, output: Abstract) -> int:
        return inputs[0].nbytes

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        (groups,) = call.ints("group" if "group" in call.arguments else "num_groups")
        terms = affine(call, call.x.tensor.dims[1:2])
        return call.emit(cls(groups, call["eps"]), call.x, *terms)

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        groups = call.get("num_groups") or call.args[1].tensor.sizes[0]
        x, *terms = call.args
        if call.name == "GroupNormalization" and call.op.version < 21:  # a term for each group
            channels = call.extent(1)
            spreading = Reshape((groups, 1)), Expand((groups, channels // groups))
            for op in (*spreading, Reshape((channels,))):
                terms = [call.emit(op, term) for term in terms]
        return call.emit(cls(groups, call.get("epsilon", 1e-5)), x, *terms)

    def to_onnx(
        self, out: OnnxWriter, result: AbstractTensor, x: Value, weight: Value, bias: Value
    ) -> Value:
        (channels,), dims = weight.tensor.sizes, x.tensor.dims
        terms = out.cast(weight, x.dtype), out.cast(bias, x.dtype)
        if self.groups == channels and len(dims) > 2:
            return out.op("InstanceNormalization", x, *terms, epsilon=self.eps)
        if out.opset >= 21 and out.used("GroupNormalization"):
            return out.op("GroupNormalization", x, *terms, epsilon=self.eps, num_groups=self.groups)
        plain = (out.constant([value] * self.groups, x.dtype) for value in (1, 0))
        grouped = out.op("Reshape", x, [0, self.groups, -1])
        y = out.op("InstanceNormalization", grouped, *plain, epsilon=self.eps)
        sizes = [0, *(n if isinstance(n, int) else -1 for n in dims[1:])]
        y = out.op("Reshape", y, sizes if sizes.count(-1) < 2 else out.shape(x))
        return written_affine(out, y, *terms, [channels, *[1] * (len(dims) - 2)])


@attrs.frozen
class NormTerms(Portable):
    """From the Moments of each channel, a weight and a bias: the operand of Normalize."""

    groups: int
    eps: float = 1e-5

    def infer(self, inputs: Inputs) -> Abstract:
        moments, *vectors = tensors(inputs, 3)
        require(moments.rank > 2 and product(moments.dims[2:]) == 3, "takes channels' Moments")
        channels = fixed(moments.dims[1])
        require(all(v.shape == (channels,) for v in vectors), "needs one weight per channel")
        require(self.groups > 0 and channels % self.groups == 0, "the groups do not divide")
        return moments

    def lower(self, moments: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Any:
        grouped = moments.flatten(1).unflatten(1, (self.groups, -1, 3))
        whole = MergeMoments((2,)).lower(grouped).expand_as(grouped)
        count, mean, squares = whole.flatten(1, 2).unbind(-1)
        scale = torch.rsqrt(squares / count + self.eps) * weight.to(mean.dtype)
        shift = bias.to(mean.dtype).expand_as(mean)
        return torch.stack([mean, scale, shift], -1).reshape_as(moments)

    def to_onnx(
        self, out: OnnxWriter, result: AbstractTensor, x: Value, weight: Value, bias: Value
    ) -> Value:
        batch, *rest = result.dims
        shape = [self.groups, fixed(rest[0]) // self.groups]
        count, mean, squares = merged(out, out.op("Reshape", x, [0, *shape, 3]), 3, [2])
        deviation = out.op("Sqrt", out.op("Add", out.op("Div", squares, count), self.eps))
        weight, bias = (out.op("Reshape", out.cast(v, x.dtype), shape) for v in (weight, bias))
        scale = out.op("Div", weight, deviation)
        spread = [batch, *shape] if isinstance(batch, int) else out.shape(scale)
        terms = [out.op("Expand", mean, spread), scale, out.op("Expand", bias, spread)]
        return out.op("Reshape", stacked(out, terms, 3), [0, *map(fixed, rest)])


@attrs.frozen
class Normalize(Portable):
    """`(x - mean) * scale + shift`, computed in the dtype of the second operand, which holds the
    three terms along an extra last axis."""

    result_layout = Layout.KEPT
    is_elementwise = True

    def infer(self, inputs: Inputs) -> Abstract:
        x, terms = tensors(inputs, 2)
        require(terms.rank == x.rank + 1 and terms.dims[-1] == 3, "takes the result of NormTerms")
        return AbstractTensor(x.dtype, broadcast([x.dims, terms.dims[:-1]]))

    def lower(self, x: torch.Tensor, terms: torch.Tensor) -> Any:
        mean, scale, shift = terms.movedim(-1, 0).contiguous().unbind(0)
        return ((x - mean) * scale + shift).to(x.dtype)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        x, terms = tensors(inputs, 2)
        operands = [x, AbstractTensor(terms.dtype, terms.dims[:-1])]
        return Piece(self, broadcast_needs(axis, lo, hi, operands, output.rank), lo, hi)

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        return 3 * as_tensor(output).numel

    def can_overwrite(self, index: int) -> bool:
        return index == 0

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value, terms: Value) -> Value:
        mean, scale, shift = unstacked(out, terms, result.rank)
        centred = out.op("Sub", out.cast(x, terms.dtype), mean)
        return out.cast(out.op("Add", out.op("Mul", centred, scale), shift), x.dtype)


@attrs.frozen
class BatchNorm(Portable):
    """Inference-time batch normalization. Operands: input, mean, variance, weight, bias."""

    eps: float = 1e-5

    aten_names = (
        "batch_norm native_batch_norm cudnn_batch_norm _native_batch_norm_legit instance_norm",
        "_native_batch_norm_legit_no_training _batch_norm_no_update",
    )
    onnx_names = ("BatchNormalization",)

    def infer(self, inputs: Inputs) -> Abstract:
        return per_channel(inputs, "mean", "variance", "weight", "bias")[0]

    def lower(self, x: torch.Tensor, *terms: torch.Tensor) -> Any:
        mean, variance, weight, bias = terms
        return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, self.eps, True)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        if axis != 1:
            return passed_through(self, axis, lo, hi, inputs)
        return Piece(self, (Need(1, lo, hi), *[Need(0, lo, hi)] * 4), lo, hi)

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        return 2 * as_tensor(output).numel

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        """Torch decomposes InstanceNorm into a BatchNorm that trains on a batch of one."""
        running = [call["running_mean"], call["running_var"]]
        eps = call["epsilon"] if call["eps"] is None else call["eps"]
        if all(running) and not (call["training"] or call["use_input_stats"]):
            return call.emit(cls(eps), call.x, *running, *affine(call, running[0].tensor.dims))
        alone = call["use_input_stats"] or (call["training"] and call.x.tensor.dims[0] == 1)
        if any(running) or not alone or call.name == "cudnn_batch_norm":
            return None
        terms = affine(call, call.x.tensor.dims[1:2])
        return call.emit(GroupNorm(terms[0].tensor.numel, eps), call.x, *terms)

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        x, weight, bias, mean, variance = call.args
        one_type = len({arg.tensor.dtype for arg in call.args}) == 1
        if call.get("training_mode") or len(call.results) > 1 or not one_type:
            return None
        return call.emit(cls(call.get("epsilon", 1e-5)), x, mean, variance, weight, bias)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value, *terms: Value) -> Value:
        dtype = terms[0].dtype
        mean, variance, weight, bias = (out.own(out.cast(term, dtype)) for term in terms)
        y = out.op(
            "BatchNormalization", out.cast(x, dtype), weight, bias, mean, variance, epsilon=self.eps
        )
        return out.cast(y, x.dtype)


def filled(name: str, shape: Sequence[int], value: float, dtype: torch.dtype) -> Parameter:
    return Parameter.weight(name, torch.full(tuple(shape), value, dtype=dtype, device="cpu"))


def affine(call: AtenCall, shape: Sequence[Dim]) -> list[AnfNode]:
    """The weight and the bias, with ones and zeros for those that are left out."""
    require(shape, "has no channels")
    sizes = [fixed(n) for n in shape]
    dtype = (call["weight"] or call["bias"] or call["running_mean"] or call.x).tensor.dtype
    return [call[name] or filled(name, sizes, n, dtype) for name, n in (("weight", 1), ("bias", 0))]


def written_affine(
    out: OnnxWriter, y: Value, weight: Value, bias: Value, sizes: Sequence[int]
) -> Value:
    """`y * weight + bias`, without a step that changes nothing."""
    for op_type, term, idle in (("Mul", weight, 1), ("Add", bias, 0)):
        if (data := term.data()) is None or not (data == idle).all():
            y = out.op(op_type, y, out.shaped(out.cast(term, y.dtype), sizes))
    return y
