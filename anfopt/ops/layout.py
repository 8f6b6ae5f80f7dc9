"""Operators that cut, reverse and join rows. Axes are never negative."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import attrs
import torch

from ..ir import (
    Abstract,
    AbstractScalar,
    AbstractTensor,
    AbstractTuple,
    AnfNode,
    CNode,
    Shares,
    as_tensor,
    compatible,
)
from ..ir.errors import ModelError
from ..ir.size import greatest
from .base import (
    Inputs,
    Layout,
    Need,
    Piece,
    Refusal,
    extent,
    fixed,
    passed_through,
    require,
    tensors,
    with_axis,
)
from .foreign import Foreign
from .portable import ATEN, ATEN_AS_ONNX, ONNX, ONNX_AS_ATEN, Found, Portable, rule
from .reshape import reshaped
from .source import AtenCall, OnnxCall, SourceCall
from .writer import END, OnnxWriter, Value

OPEN_ENDS = (2**31 - 1, END)
"""The stops by which ONNX files mean no stop."""


@attrs.frozen
class Slice(Portable):
    """Every `step`-th row of `[start, stop)` along `axis`; the bounds lie within the tensor."""

    axis: int
    start: int
    stop: int
    step: int = 1

    shares = Shares.FIRST
    rearranges = True
    aten_names = ("slice", "slice_copy", "narrow")
    onnx_names = ("Slice",)

    def infer(self, inputs: Inputs) -> Abstract:
        x = with_axis(inputs, self.axis)
        size = x.dims[self.axis]
        inside = 0 <= self.start < self.stop and (not isinstance(size, int) or self.stop <= size)
        require(inside and self.step > 0, f"rows {self.start} to {self.stop} are not in {size}")
        return x.resized(self.axis, -((self.start - self.stop) // self.step))

    def lower(self, *args: Any) -> Any:
        return torch.ops.aten.slice.Tensor(args[0], self.axis, self.start, self.stop, self.step)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        if axis != self.axis:
            return passed_through(self, axis, lo, hi, inputs)
        need = Need(axis, self.start + lo * self.step, self.start + (hi - 1) * self.step + 1)
        return Piece(Slice(axis, 0, need.hi - need.lo, self.step), (need,), lo, hi, self.step)

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        axis = call.axis("dim")
        if call.name == "narrow":
            start = _row(call, axis, "start")
            return sliced(call, axis, start, start + call.ints("length")[0])
        rows = aten_slice(call)
        if not rows.start and rows.stop in (None, END) and rows.step == 1:
            return call.x
        if not isinstance(call.x.tensor.dims[axis], int):
            return call.emit(Crop.of(axis, rows.start or 0, rows.stop, rows.step), call.x)
        require(call.extent(axis), "there are no rows")
        return sliced(call, axis, *rows.indices(call.extent(axis)))

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        x = call.x
        for axis, start, stop, step in onnx_bounds(call):
            if (start, step) == (0, 1) and stop >= OPEN_ENDS[0]:
                continue
            if not isinstance(size := call.x.tensor.dims[axis], int):
                flips = step == -1 and start in (-1, *OPEN_ENDS) and stop <= -OPEN_ENDS[0]
                x = call.emit(Flip(axis) if flips else Crop.of(axis, start, stop, step), x)
                continue
            rows = onnx_rows(size, start, stop, step) if step else range(0)
            if rows == range(size):
                continue
            flips = rows == range(size)[::-1]
            x = call.emit(Flip(axis) if flips else cls(axis, rows[0], rows[-1] + 1, step), x)
        return x

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        return out.rows(x, self.axis, self.start, self.stop, self.step)


@attrs.frozen
class Crop(Portable):
    """A Slice of a dynamic axis: every `step`-th row but the first `before` and last `after`."""

    axis: int
    before: int
    after: int
    step: int = 1

    shares = Shares.FIRST
    rearranges = True
    type_name = "Slice"

    @classmethod
    def of(cls, axis: int, start: int, stop: int | None, step: int) -> Crop:
        is_open = stop is None or stop >= OPEN_ENDS[0]
        require(is_open or (stop or 0) < 0, "which rows it takes depends on the size")
        return cls(axis, start, 0 if is_open else -(stop or 0), step)

    def infer(self, inputs: Inputs) -> Abstract:
        x = with_axis(inputs, self.axis)
        require(min(self.before, self.after, self.step - 1) >= 0, "the amounts are negative")
        if (size := x.dims[self.axis]) is not None:
            size = greatest(0, (size - self.before - self.after + self.step - 1) // self.step)
        return x.resized(self.axis, size)

    def lower(self, *args: Any) -> Any:
        stop = -self.after or END
        return torch.ops.aten.slice.Tensor(args[0], self.axis, self.before, stop, self.step)

    def _slice(self, x: Abstract) -> Slice:
        return Slice(self.axis, self.before, extent(x, self.axis) - self.after, self.step)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        if axis != self.axis:
            return passed_through(self, axis, lo, hi, inputs)
        return self._slice(inputs[0]).region(axis, lo, hi, inputs, output)

    def settled(self, node: CNode) -> AnfNode | None:
        size = node.args[0].tensor.dims[self.axis]
        has_rows = isinstance(size, int) and size > self.before + self.after
        return node.like(self._slice(node.args[0].abstract), node.args) if has_rows else None

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        return out.rows(x, self.axis, self.before, -self.after or END, self.step)


@attrs.frozen
class Concat(Portable):
    """Joins tensors into a new one. With one operand it is a compact copy."""

    axis: int

    result_layout = Layout.KEPT
    rearranges = True
    aten_names = ("cat", "concat", "concatenate")
    onnx_names = ("Concat",)

    def infer(self, inputs: Inputs) -> Abstract:
        parts = tensors(inputs, 1, len(inputs))
        require(all(0 <= self.axis < part.rank for part in parts), f"has no axis {self.axis}")
        outline = parts[0].resized(self.axis, None)
        require(all(compatible(outline, part) for part in parts), "operands do not line up")
        known = [n for part in parts if (n := part.dims[self.axis]) is not None]
        total = functools.reduce(operator.add, known) if len(known) == len(parts) else None
        return outline.resized(self.axis, total)

    def lower(self, *args: Any) -> Any:
        return torch.cat(args, self.axis)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        if axis != self.axis:
            return Piece(self, (Need(axis, lo, hi),) * len(inputs), lo, hi)
        needs, offset = [], 0
        for part in inputs:
            size = extent(part, axis)
            needs.append(Need(axis, *(min(max(row - offset, 0), size) for row in (lo, hi))))
            offset += size
        return Piece(self, tuple(needs), lo, hi)

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        axis = call.ints("dim")[0] % call.result.rank
        parts = [p for p in call["tensors"] if p.tensor.shape != (0,) and p.tensor.dims[axis] != 0]
        return call.emit(cls(axis), *parts)

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        axis = call.axis("axis")
        parts = [part for part in call.args if part.tensor.dims[axis] != 0] or call.args[:1]
        return call.emit(cls(axis), *parts) if len(parts) > 1 else parts[0]

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, *parts: Value) -> Value:
        return out.concat(parts, self.axis)


@attrs.frozen
class Flip(Portable):
    """Reverses `axis`. Rows stream in one direction only, so it is not cut along that axis."""

    axis: int

    aten_names = ("flip",)

    def infer(self, inputs: Inputs) -> Abstract:
        return with_axis(inputs, self.axis)

    def lower(self, *args: Any) -> Any:
        return args[0].flip(self.axis)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        if axis == self.axis:
            raise Refusal(f"Flip reads the whole of axis {axis}")
        return passed_through(self, axis, lo, hi, inputs)

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        x = call.x
        for axis in call.ints("dims"):
            x = call.emit(cls(call.axis(axis)), x)
        return x

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        return out.rows(x, self.axis, -1, -END, -1)


def sliced(call: SourceCall[Any], axis: int, start: int, stop: int, step: int = 1) -> AnfNode:
    whole = (start, stop, step) == (0, call.x.tensor.dims[axis], 1)
    return call.x if whole else call.emit(Slice(axis, start, stop, step), call.x)


def aten_slice(call: AtenCall) -> slice:
    return slice(*(call[name] and fixed(call[name]) for name in ("start", "end", "step")))


def _row(call: AtenCall, axis: int, name: str) -> int:
    """An argument that is a row of `axis`, made non-negative."""
    require(call.extent(axis), "there are no rows")
    return fixed(call[name]) % call.extent(axis)


def onnx_bounds(call: OnnxCall) -> Iterator[tuple[int, int, int, int]]:
    """The axis, start, stop and step of each cut."""
    starts, stops = call.numbers(1), call.numbers(2)
    axes, steps = call.numbers(3, range(len(starts))), call.numbers(4, [1] * len(starts))
    return zip(map(call.axis, axes), starts, stops, steps, strict=False)


def onnx_rows(size: int, start: int, stop: int, step: int) -> range:
    """The rows that ONNX Runtime's Slice takes. Backwards it differs from Python's: a start before
    the first row is that row, and a stop in OPEN_ENDS is none."""
    if step < 0:
        return range(size)[max(start, -size) : None if stop in OPEN_ENDS else stop : step]
    return range(size)[start:stop:step]


@rule(ATEN, "select select_copy")
def _select(call: AtenCall) -> Found:
    axis = call.axis("dim")
    index = _row(call, axis, "index")
    return reshaped(call, sliced(call, axis, index, index + 1), call.result.dims)


@rule(ATEN, "unbind")
def _unbind(call: AtenCall) -> Found:
    rows = (sliced(call, call.axis("dim"), i, i + 1) for i in range(len(call.results)))
    return [reshaped(call, row, call.result.dims) for row in rows]


def _parts(call: SourceCall[Any], axis: int) -> Iterator[tuple[int, int]]:
    """The rows of the operand that each result of a split holds."""
    sizes = [fixed(as_tensor(part).dims[axis]) for part in call.results]
    return itertools.pairwise(itertools.accumulate(sizes, initial=0))


@rule(ATEN, "split split_with_sizes chunk unsafe_split unsafe_chunk")
def _aten_split(call: AtenCall) -> Found:
    return [sliced(call, call.axis("dim"), *rows) for rows in _parts(call, call.axis("dim"))]


@rule(ONNX, "Split")
def _onnx_split(call: OnnxCall) -> Found:
    axis = call.axis("axis", 0)
    return [call.emit(Slice(axis, *rows), call.x) for rows in _parts(call, axis)]


@rule(ATEN, "stack")
def _stack(call: AtenCall) -> Found:
    axis = call.ints("dim")[0] % call.result.rank
    sizes = call.result.resized(axis, 1).dims
    return call.emit(Concat(axis), *(reshaped(call, part, sizes) for part in call["tensors"]))


@rule(ONNX_AS_ATEN, "Slice")
def _slice_for_torch(call: OnnxCall) -> Found:
    x = call.x
    for axis, start, stop, step in onnx_bounds(call):
        rows: tuple[Any, ...] = start, stop, step
        if step < 0:  # as `onnx_rows` reads it
            x = call.emit(Flip(axis), x)
            first = _at_most_last(call, axis, -1 - start) if start < -1 else -1 - start
            rows = first, None if stop in OPEN_ENDS else -1 - stop, -step
        result = x.tensor.resized(axis, call.result.dims[axis])
        x = call.foreign("slice.Tensor", x, axis, *rows, result=result)
    return x


def _at_most_last(call: OnnxCall, axis: int, row: int) -> int | AnfNode:
    if isinstance(size := call.x.tensor.dims[axis], int):
        return min(row, size - 1)
    number = AbstractScalar("int")
    rows = call.foreign("sym_size.int", call.x, axis, result=number)
    last = call.foreign("sub", rows, 1, result=number, domain="operator")
    return call.foreign("sym_min", last, row, result=number, domain="torch")


@rule(ATEN_AS_ONNX, "slice.Tensor")
def _slice_as_onnx(
    out: OnnxWriter, op: Foreign, x: Value, axis: int, start: Any, stop: Any, step: Any
) -> Value:
    items = (start or 0, END if stop is None else stop, axis, step)
    return out.op("Slice", x, *(out.vector([item]) for item in items))


@rule(ATEN_AS_ONNX, "split.Tensor split_with_sizes.default chunk.default")
def _split_as_onnx(
    out: OnnxWriter, op: Foreign, x: Value, sizes: Any, axis: int
) -> tuple[Value, ...]:
    assert isinstance(op.result, AbstractTuple)
    extents = [as_tensor(item).dims[axis] for item in op.result.items]
    if not all(isinstance(n, int) for n in extents):
        raise ModelError("it needs fixed sizes; give them with --shape")
    split = [x, out.constant(extents, torch.int64)]
    return tuple(out.add("Split", split, op.result.items, attributes={"axis": axis}))


@rule(ATEN_AS_ONNX, "stack.default")
def _stack_as_onnx(out: OnnxWriter, op: Foreign, parts: list[Value], axis: int) -> Value:
    dtype = as_tensor(op.result).dtype
    return out.concat([out.with_axes("Unsqueeze", out.cast(x, dtype), [axis]) for x in parts], axis)
