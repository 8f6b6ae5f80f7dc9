"""Floats as whole steps of a scale, as ONNX's QuantizeLinear and DequantizeLinear define them."""

from __future__ import annotations

from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, as_tensor
from ..ir.abstract import dims_agree
from .base import Inputs, Layout, Need, Piece, Site, require, tensors
from .portable import Found, Portable
from .source import OnnxCall
from .tracers import is_traced
from .writer import OnnxWriter, Value

_FLOATS = (torch.float32, torch.float16)
_STEPS = (torch.uint8, torch.int8, torch.int16)


@attrs.frozen
class Stepped(Portable):
    """Operands: input, scale, optional zero point. The last two hold one number, or else one for
    each row of `axis`. The arithmetic is in float32, as ONNX Runtime's is."""

    axis: int | None = None

    result_layout = Layout.KEPT
    is_folded = False  # runtimes look for these to pick their integer kernels

    def _operands(self, inputs: Inputs) -> list[AbstractTensor]:
        x, *terms = tensors(inputs, 2, 3)
        if self.axis is None:
            require(all(t.numel == 1 for t in terms), "needs one scale and one zero point")
        else:
            require(0 <= self.axis < x.rank, f"has no axis {self.axis}")
            fits = all(t.rank == 1 and dims_agree(t.dims[0], x.dims[self.axis]) for t in terms)
            require(fits, "needs a scale and a zero point for each row of its axis")
        require(terms[0].dtype in _FLOATS, "the scale must be float32 or float16")
        return [x, *terms]

    def _spread(self, term: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        shape = [] if self.axis is None else [-1, *[1] * (x.dim() - self.axis - 1)]
        return term.reshape(shape).float()

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        term = Need(0, lo, hi) if axis == self.axis else None
        return Piece(self, (Need(axis, lo, hi), *[term] * (len(inputs) - 1)), lo, hi)

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        return 2 * as_tensor(output).numel

    def scratch_at(self, site: Site) -> int:
        """Torch goes through float32, and a recorded program holds two such tensors at once."""
        if site.packs_weights and not site.is_tuned:  # ONNX Runtime has one kernel
            return 0
        x, y = site.node.args[0].tensor, site.node.tensor
        copies = 1 if site.is_tuned and x.dtype != torch.float16 else 2
        return (copies - (y.dtype == torch.float32)) * y.numel * torch.float32.itemsize

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        require(not (call["block_size"] or call["precision"]), "has other steps")
        axis = None if call.args[1].tensor.numel == 1 else call.axis("axis", 1)
        return call.emit(cls(axis), *call.given)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, *operands: Value) -> Value:
        """ONNX Runtime picks integer kernels only for constants that lie in the node's graph."""
        own = map(out.own, operands)
        return out.op(self.onnx_names[0], *own, axis=self.axis, dtype=result.dtype)


@attrs.frozen
class Quantize(Stepped):
    """`x / scale`, rounded to even, plus the zero point, and held within that one's type."""

    onnx_names = ("QuantizeLinear",)

    def infer(self, inputs: Inputs) -> Abstract:
        x, scale, *zero = self._operands(inputs)
        dtype = zero[0].dtype if zero else torch.uint8
        require(x.dtype == scale.dtype and dtype in _STEPS, "takes other types")
        return AbstractTensor(dtype, x.shape)

    def lower(self, x: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor | None = None) -> Any:
        dtype = torch.uint8 if zero is None else zero.dtype
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        steps = x.float() / self._spread(scale, x)
        steps = _updated(steps, "round")
        if zero is not None:
            steps = _updated(steps, "add", self._spread(zero, x))
        steps = _updated(steps, "nan_to_num", low)  # as ONNX Runtime has it
        steps = _updated(steps, "clamp", low, high)
        return steps.to(dtype)


@attrs.frozen
class Dequantize(Stepped):
    """`(x - zero point) * scale`, in the type of the scale."""

    rearranges = True
    onnx_names = ("DequantizeLinear",)

    def infer(self, inputs: Inputs) -> Abstract:
        x, scale, *zero = self._operands(inputs)
        alike = all(z.dtype == x.dtype for z in zero)
        require(alike and x.dtype in (*_STEPS, torch.int32), "takes other types")
        return AbstractTensor(scale.dtype, x.shape)

    def lower(self, x: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor | None = None) -> Any:
        steps = x.float()
        if zero is not None:
            steps = _updated(steps, "sub", self._spread(zero, x))
        steps = _updated(steps, "mul", self._spread(scale, x))
        return steps.to(scale.dtype)


def _updated(own: torch.Tensor, function: str, *args: Any) -> torch.Tensor:
    """A function of a tensor that nothing else holds: in place, unless a program is recorded."""
    name = function if is_traced() or own.requires_grad else f"{function}_"
    result: torch.Tensor = getattr(own, name)(*args)
    return result
