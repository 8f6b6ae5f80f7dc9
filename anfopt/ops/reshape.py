"""Operators that regroup or reorder axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, AnfNode, CNode, Dim, Parameter, Shares, as_tensor
from .base import Inputs, Need, Piece, Refusal, put, require, tensors
from .foreign import Foreign
from .portable import ATEN_AS_ONNX, Found, Portable, rule
from .source import AtenCall, OnnxCall, SourceCall
from .writer import OnnxWriter, Value


@attrs.frozen
class Permute(Portable):
    """Axis `i` of the result is axis `order[i]` of the operand."""

    order: tuple[int, ...]

    shares = Shares.FIRST
    rearranges = True
    aten_names = ("permute permute_copy transpose swapaxes swapdims t mT numpy_T movedim moveaxis",)
    onnx_names = ("Transpose",)

    def infer(self, inputs: Inputs) -> Abstract:
        (x,) = tensors(inputs, 1)
        require(sorted(self.order) == list(range(x.rank)), "must name each axis once")
        return AbstractTensor(x.dtype, tuple(x.dims[axis] for axis in self.order))

    def lower(self, *args: Any) -> Any:
        return args[0].permute(self.order)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        return Piece(self, (Need(self.order[axis], lo, hi),), lo, hi)

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        rank = call.x.tensor.rank
        require(len(call.args) == 1, "the axes are not fixed")
        # Each axis of the probe is told by its stride.
        probe = torch.empty_strided([2] * rank, list(range(1, rank + 1)), device="cpu")
        name = call.op.name.replace("_copy", "")
        order = tuple(n - 1 for n in attrs.evolve(call.op, name=name).lower(probe).stride())
        return call.x if order == tuple(range(rank)) else call.emit(cls(order), call.x)

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        order = call.get("perm") or tuple(reversed(range(call.x.tensor.rank)))
        return call.emit(cls(order), call.x)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        return out.transposed(x, self.order) if self.order else x


@attrs.frozen
class Reshape(Portable):
    """To a fixed shape, from a fixed shape."""

    shape: tuple[int, ...]

    shares = Shares.FIRST
    rearranges = True
    aten_names = (
        "view view_copy _unsafe_view reshape view_as reshape_as flatten unflatten ravel",
        "squeeze squeeze_copy unsqueeze unsqueeze_copy",
    )
    onnx_names = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")

    def infer(self, inputs: Inputs) -> Abstract:
        (x,) = tensors(inputs, 1)
        fits = min(self.shape, default=0) >= 0 and math.prod(x.sizes) == math.prod(self.shape)
        require(fits, f"cannot make {self.shape} of {x.shape}")
        return AbstractTensor(x.dtype, self.shape)

    def lower(self, *args: Any) -> Any:
        return args[0].reshape(self.shape)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        """An axis can be cut where an input axis starts at the same place in the flat order."""
        sizes, outer = as_tensor(inputs[0]).sizes, math.prod(self.shape[:axis])
        for source, size in enumerate(sizes):
            blocks = math.gcd(size, self.shape[axis])
            if blocks > 1 and math.prod(sizes[:source]) == outer:
                made, read = self.shape[axis] // blocks, size // blocks
                a, b = lo // made, -(-hi // made)
                op = Reshape(put(self.shape, axis, (b - a) * made))
                need = Need(source, a * read, b * read)
                return Piece(op, (need,), a * made, b * made, Fraction(read, made))
        raise Refusal(f"Reshape from {sizes} to {self.shape} does not keep axis {axis} intact")

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        if call.result.is_static and call.x.tensor.is_static:
            return reshaped(call, call.x, call.result.sizes)
        if call.op.name not in ("view.default", "_unsafe_view.default"):
            return None
        return call.emit(attrs.evolve(call.op, name="reshape.default"), *call.args)

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        is_fixed = call.x.tensor.is_static and call.result.is_static
        if call.name == "Reshape" and not (is_fixed or call.for_torch):
            return _with_constant_shape(call)
        return reshaped(call, call.x, call.result.dims)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        if 0 in self.shape and out.opset < 14:
            return out.table(torch.empty(self.shape, dtype=x.dtype))
        notes = x.tensor.sizes, self.shape
        return out.op("Reshape", x, self.shape, allowzero=0 in self.shape or None, notes=notes)


def reshaped(call: SourceCall[Any], x: AnfNode, dims: Sequence[Dim]) -> AnfNode:
    """`x` in another shape. Both must be fixed, unless the call is converted for torch."""
    result = AbstractTensor(x.tensor.dtype, tuple(dims))
    if call.for_torch:
        free = [n for n in dims if not isinstance(n, int)]
        unknown = [n for n in free if n not in call.extents] or free
        sizes = [-1 if [n] == unknown else call.size(n) for n in dims]
        return call.foreign("reshape.default", x, sizes, result=result)
    if isinstance(call.op, Foreign) and isinstance(x, CNode) and isinstance(x.callee, Reshape):
        x = x.args[0]  # torch's decompositions leave chains of views
    return x if x.tensor.shape == result.sizes else call.emit(Reshape(result.sizes), x)


def _with_constant_shape(call: OnnxCall) -> Found:
    """Where extents are not fixed, the shape often still is a constant: with 0 for an extent that
    stays, and -1 for the one that is left."""
    x, result = call.x.tensor, call.result
    if x.shape == result.dims:
        return call.x
    source = x.shape or ()
    shape = [
        n if isinstance(n, int) else 0 if n is not None and source[i : i + 1] == (n,) else -1
        for i, n in enumerate(result.dims)
    ]
    if not isinstance(call.args[1], CNode) or shape.count(-1) > 1 or 0 in result.dims:
        return None
    if 0 in shape and -1 in shape:  # a copied extent that is 0 would leave the open one undecided
        return None
    constant = Parameter.weight(call.args[1].name, torch.tensor(shape, dtype=torch.int64))
    return call.emit(attrs.evolve(call.op, attributes=()), call.x, constant)


@rule(ATEN_AS_ONNX, "reshape.default view.default _unsafe_view.default view_copy.default")
def _reshape(out: OnnxWriter, op: Foreign, x: Value, sizes: list[Any]) -> Value:
    dims = as_tensor(op.result).dims
    if sum(not isinstance(n, int) for n in dims) <= 1:
        sizes = [n if isinstance(n, int) else -1 for n in dims]
    return out.op("Reshape", x, out.vector(sizes), allowzero=0 in dims or None)


@rule(ATEN_AS_ONNX, "flatten.using_ints unflatten.int")
def _regroup(out: OnnxWriter, op: Foreign, x: Value, start: int, last: Any) -> Value:
    start, rank = start % max(x.tensor.rank, 1), x.tensor.rank
    middle, stop = (last, start + 1) if isinstance(last, list) else ([-1], last % max(rank, 1) + 1)
    extents = [
        n if isinstance(n, int) else out.size(x, axis) for axis, n in enumerate(x.tensor.dims)
    ]
    return _reshape(out, op, x, [*extents[:start], *middle, *extents[stop:]])


@rule(ATEN_AS_ONNX, "squeeze.default squeeze.dim squeeze.dims")
def _squeeze(out: OnnxWriter, op: Foreign, x: Value, axes: Any = None) -> Value:
    dims = x.tensor.dims
    named = range(len(dims)) if axes is None else [axes] if isinstance(axes, int) else axes
    ones = [axis for axis in named if dims and dims[axis] == 1]
    return out.with_axes("Squeeze", x, ones) if ones else x


@rule(ATEN_AS_ONNX, "unsqueeze.default")
def _unsqueeze(out: OnnxWriter, op: Foreign, x: Value, axis: int) -> Value:
    return out.with_axes("Unsqueeze", x, [axis])
