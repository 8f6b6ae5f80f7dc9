"""Broadcasting as an operator."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractTensor, AnfNode, CNode, Dim, Parameter, Shares
from ..ir.abstract import dims_agree
from ..ir.size import dims_equal
from .base import Inputs, Need, Piece, fixed, put, require, tensors
from .foreign import Foreign, Literal
from .layout import Concat
from .measures import aten_size
from .pointwise import broadcast, broadcast_needs
from .portable import ATEN, ATEN_AS_ONNX, ONNX_AS_ATEN, Found, Portable, rule
from .reshape import REST, RULED, reshaped
from .source import AtenCall, OnnxCall, SourceCall
from .writer import AtenWriter, OnnxWriter, Value


@attrs.frozen
class Expand(Portable):
    """Broadcasts its operand to a fixed shape."""

    shape: tuple[int, ...]

    shares = Shares.FIRST
    aten_names = ("expand", "expand_as", "broadcast_to")
    onnx_names = ("Expand",)

    def infer(self, inputs: Inputs) -> Abstract:
        (x,) = tensors(inputs, 1)
        fits = min(self.shape, default=0) >= 0 and broadcast([x.sizes, self.shape]) == self.shape
        require(fits, f"cannot make {self.shape} of {x.shape}")
        return AbstractTensor(x.dtype, self.shape)

    def lower(self, *args: Any) -> Any:
        return args[0].expand(self.shape)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        needs = broadcast_needs(axis, lo, hi, inputs, output.rank)
        return Piece(Expand(put(self.shape, axis, hi - lo)), needs, lo, hi)

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        if call.x.abstract == call.result and None not in call.result.dims:
            return call.x
        return expanded(call, call.x, call.result.dims)

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        if call.for_torch:
            return call.foreign("expand.default", call.x, [*map(call.size, call.result.dims)])
        same = call.x.tensor.shape == call.result.dims
        return call.x if same else expanded(call, call.x, call.result.dims)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        return out.op("Expand", x, self.shape)


@attrs.frozen
class ExpandTo(Portable):
    """An Expand that holds no dynamic extent. Operands: input, and a Ruler for each RULED.

    Where `shape` has REST, the operand's extent stays.
    """

    shape: tuple[int, ...]

    shares = Shares.FIRST
    type_name = "Expand"

    def _sizes(self, rulers: Iterable[Any], kept: Any) -> list[Any]:
        given = iter(rulers)
        return [next(given) if n == RULED else kept if n == REST else n for n in self.shape]

    def infer(self, inputs: Inputs) -> Abstract:
        x, *rulers = tensors(inputs, 1 + self.shape.count(RULED))
        added = len(self.shape) - x.rank
        fits = added >= 0 and REST not in self.shape[:added] and min((0, *self.shape)) >= RULED
        require(fits and all(r.rank == 1 for r in rulers), f"cannot expand {x.shape}")
        dims = self._sizes((ruler.dims[0] for ruler in rulers), None)
        for axis, size in enumerate(x.dims, added):
            dims[axis] = size if self.shape[axis] == REST else dims[axis]
            require(size == 1 or dims_agree(size, dims[axis]), f"cannot expand {x.shape}")
        return AbstractTensor(x.dtype, tuple(dims))

    def lower(self, x: torch.Tensor, *rulers: torch.Tensor) -> Any:
        return x.expand(self._sizes((ruler.shape[0] for ruler in rulers), -1))

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        needs = [*broadcast_needs(axis, lo, hi, inputs[:1], output.rank)]
        ruled = (i for i, n in enumerate(self.shape) if n == RULED)
        needs += [Need(0, lo, hi) if i == axis else None for i in ruled]
        op = ExpandTo(put(self.shape, axis, hi - lo)) if self.shape[axis] >= 0 else self
        return Piece(op, tuple(needs), lo, hi)

    def settled(self, node: CNode) -> AnfNode | None:
        is_fixed = node.tensor.is_static and node.args[0].tensor.is_static
        return node.like(Expand(node.tensor.sizes), node.args[:1]) if is_fixed else None

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value, *rulers: Value) -> Value:
        return out.op("Expand", x, out.vector(self._sizes((out.extent(r, 0) for r in rulers), 1)))

    def to_aten(self, out: AtenWriter, result: AbstractTensor, x: Any, *rulers: Any) -> Any:
        sizes = self._sizes((aten_size(out, ruler, 0) for ruler in rulers), -1)
        return out.call("aten", "expand.default", (x, sizes), {}, result)


def expanded(call: SourceCall[Any], x: AnfNode, dims: Sequence[Dim]) -> AnfNode:
    """`x`, broadcast to another shape."""
    if x.tensor.is_static and all(isinstance(n, int) for n in dims):
        return call.emit(Expand(tuple(map(fixed, dims))), x)
    own = (*[None] * (len(dims) - x.tensor.rank), *x.tensor.dims)
    shape = tuple(
        REST if dims_equal(old, new) else new if isinstance(new, int) else RULED
        for old, new in zip(own, dims, strict=True)
    )
    rulers = (call.ruler(n) for n, mark in zip(dims, shape, strict=True) if mark == RULED)
    return call.emit(ExpandTo(shape), x, *rulers)


@rule(ATEN, "full_like zeros_like ones_like new_full new_zeros new_ones")
def _filled(call: AtenCall) -> Found:
    name = call.name
    value = call["fill_value"] if "full" in name else int("ones" in name)
    dense = call["layout"] in (None, Literal("layout", "strided"))
    if not isinstance(value, int | float) or not dense:
        return None
    one = torch.full((), value, dtype=call.result.dtype, device="cpu")
    return expanded(call, Parameter.weight("constant", one), call.result.dims)


@rule(ATEN, "full zeros ones")
def _new(call: AtenCall) -> Found:
    return _filled(call) if call.result.is_static and call.result.numel else None


@rule(ATEN, "repeat")
def _repeated(call: AtenCall) -> Found:
    """A broadcast, made dense. An axis with several rows gets one for its copies before it."""
    x, result = call.x, call.result
    if x.abstract == result and None not in result.dims:
        return x
    single, spread = list[Dim](), list[Dim]()
    own = (*[1] * (result.rank - x.tensor.rank), *x.tensor.dims)
    for size, count, total in zip(own, call["repeats"], result.dims, strict=True):
        is_broadcast = 1 in (size, count)
        single += [size] if is_broadcast else [1, size]
        spread += [total] if is_broadcast else [fixed(count), size]
    if len(single) == result.rank:
        return call.emit(Concat(0), expanded(call, x, spread))
    copies = call.emit(Concat(0), expanded(call, reshaped(call, x, single), spread))
    return reshaped(call, copies, result.dims)


@rule(ATEN, "repeat_interleave")
def _repeat_interleave(call: AtenCall) -> Found:
    axis, (times,), sizes = call.axis("dim") + 1, call.ints("repeats"), call.x.tensor.dims
    single = reshaped(call, call.x, (*sizes[:axis], 1, *sizes[axis:]))
    spread = expanded(call, single, (*sizes[:axis], times, *sizes[axis:]))
    return reshaped(call, call.emit(Concat(0), spread), call.result.dims)


@rule(ONNX_AS_ATEN, "Tile")
def _tile(call: OnnxCall) -> Found:
    return call.foreign("repeat.default", call.x, call.numbers(1))


@rule(ATEN_AS_ONNX, "expand.default")
def _expand(out: OnnxWriter, op: Foreign, x: Value, sizes: list[Any], implicit: bool) -> Value:
    return out.op("Expand", x, out.vector([1 if size == -1 else size for size in sizes]))


@rule(ATEN_AS_ONNX, "repeat.default")
def _repeat(out: OnnxWriter, op: Foreign, x: Value, counts: list[Any]) -> Value:
    added = range(len(counts) - x.tensor.rank)
    return out.op("Tile", out.with_axes("Unsqueeze", x, added) if added else x, out.vector(counts))
