"""Operators that regroup or reorder axes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import attrs
import torch

from ..ir import (
    Abstract,
    AbstractTensor,
    AnfNode,
    CNode,
    Dim,
    Parameter,
    ShapeError,
    Shares,
    as_tensor,
)
from ..ir.abstract import dims_agree
from ..ir.size import ARITHMETIC, dims_equal, may_be_zero, product
from .base import Inputs, Need, Piece, Refusal, put, require, tensors
from .foreign import Foreign
from .measures import aten_arithmetic, aten_size
from .portable import ATEN_AS_ONNX, ONNX, Found, Portable, rule
from .regroup import runs_of
from .source import AtenCall, OnnxCall, SourceCall
from .writer import AtenWriter, OnnxWriter, Value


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
    onnx_names = ("Flatten", "Squeeze", "Unsqueeze")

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
        x = call.x.tensor
        if call.name.startswith("squeeze") and x.rank:
            axes = range(x.rank) if call["dim"] is None else call.ints("dim")
            require(all(isinstance(x.dims[axis], int) for axis in axes), "the rank is not fixed")
        with contextlib.suppress(ShapeError):
            return reshaped(call, call.x, call.result.dims)
        if call.op.name not in ("view.default", "_unsafe_view.default"):
            return None
        return call.emit(attrs.evolve(call.op, name="reshape.default"), *call.args)

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        return reshaped(call, call.x, call.result.dims)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        if 0 in self.shape and out.opset < 14:
            return out.table(torch.empty(self.shape, dtype=x.dtype))
        notes = x.tensor.sizes, self.shape
        return out.op("Reshape", x, self.shape, allowzero=0 in self.shape or None, notes=notes)


REST, RULED = -1, -2
"""For an extent that no attribute holds: it follows from the operand's, or a Ruler gives it."""


@attrs.frozen
class Regroup(Reshape):
    """A Reshape that holds no dynamic extent. Operands: input, and a Ruler for each RULED.

    `runs` counts the axes of the operand, and of the result, that hold the same elements. In
    `shape`, one extent of a run may be the REST. `source` has the fixed extents of the operand that
    do not start a run, and REST for the others.
    """

    source: tuple[int, ...]
    runs: tuple[tuple[int, int], ...]

    type_name = "Reshape"

    @classmethod
    def between(cls, source: Sequence[Dim], target: Sequence[Dim]) -> tuple[Regroup, list[Dim]]:
        """The operator, and the extents that it needs rulers for."""
        before, after = ([n for n in dims if n is not None] for dims in (source, target))
        require((len(before), len(after)) == (len(source), len(target)), "an extent is unknown")
        require(0 not in (*before, *after), "there are no elements")
        runs, shape, inner = runs_of(before, after), list[int](), list[int]()
        for old, new in runs:
            mark = RULED if sum(not isinstance(n, int) for n in new) > 1 else REST
            marked = [n if isinstance(n, int) else mark for n in new]
            is_fixed = old and new and all(isinstance(n, int) for n in (*old, *new))
            shape += [REST, *marked[1:]] if is_fixed else marked
            inner += [n if i and isinstance(n, int) else REST for i, n in enumerate(old)]
        op = cls(tuple(shape), tuple(inner), tuple((len(old), len(new)) for old, new in runs))
        return op, [n for n, mark in zip(target, shape, strict=True) if mark == RULED]

    def _spans(self) -> Iterator[tuple[slice, slice]]:
        i = j = 0
        for read, made in self.runs:
            yield slice(i, i + read), slice(j, j + made)
            i, j = i + read, j + made

    def _sizes(
        self, extent: Callable[[int, int], Any], apply: Callable[[str, Any, Any], Any]
    ) -> list[Any]:
        """The result's extents, computed by `apply` from `extent(operand, axis)`."""

        def computed(name: str, a: Any, b: Any) -> Any:
            if type(a) is type(b) is int:
                return ARITHMETIC[name](a, b)
            return a if type(b) is int and b == 1 else apply(name, a, b)

        rulers = itertools.count(1)
        sizes = [extent(next(rulers), 0) if n == RULED else n for n in self.shape]
        for read, made in self._spans():
            if REST in (run := self.shape[made]):
                extents = (extent(0, axis) for axis in range(read.start, read.stop))
                total = functools.reduce(functools.partial(computed, "Mult"), extents)
                sizes[made.start + run.index(REST)] = computed("FloorDiv", total, -math.prod(run))
        return sizes

    def infer(self, inputs: Inputs) -> Abstract:
        x, *rulers = operands = tensors(inputs, 1 + self.shape.count(RULED))
        counts = [sum(run[side] for run in self.runs) for side in (0, 1)]
        fits = counts == [x.rank, len(self.shape)] and len(self.source) == x.rank
        require(fits and all(ruler.rank == 1 for ruler in rulers), f"cannot regroup {x.shape}")
        for read, made in self._spans():
            marks = [n for n in self.shape[made] if n <= 0]
            is_rest = marks == [REST] and read.stop > read.start
            require(is_rest or set(marks) <= {RULED}, "a run has one REST, or rulers")
        dims = self._sizes(
            lambda i, axis: operands[i].dims[axis],
            lambda name, a, b: None if a is None or b is None else ARITHMETIC[name](a, b),
        )
        for read, made in self._spans():
            fits = dims_agree(product(x.dims[read]), product(dims[made]))
            require(fits, f"cannot make {tuple(dims[made])} of {x.dims[read]}")
        return AbstractTensor(x.dtype, tuple(dims))

    def lower(self, *args: Any) -> Any:
        sizes = self._sizes(
            lambda i, axis: args[i].shape[axis], lambda f, a, b: ARITHMETIC[f](a, b)
        )
        return args[0].reshape(sizes)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        """The first axis of a run can be cut, if the others on both sides are fixed."""
        for source, target in self._spans():
            if target.start == axis < target.stop and self.shape[axis] == REST:
                old, new = self.source[source][1:], self.shape[target][1:]
                if min((1, *old, *new)) > 0:
                    pace = Fraction(math.prod(new), math.prod(old))
                    read, made = pace.as_integer_ratio()
                    a, b = lo // made, -(-hi // made)
                    needs = Need(source.start, a * read, b * read), *[None] * (len(inputs) - 1)
                    return Piece(self, needs, a * made, b * made, pace)
        raise Refusal(f"Reshape does not keep axis {axis} intact at every size")

    def settled(self, node: CNode) -> AnfNode | None:
        x = node.args[0]
        if not (x.tensor.is_static and node.tensor.is_static):
            return None
        return node.like(Reshape(node.tensor.sizes), [x])

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, *operands: Value) -> Value:
        x, spans = operands[0], list(self._spans())
        if set(self.runs) <= {(1, 1), (0, 1)} and (0, 1) in self.runs:
            added = [made.start for read, made in spans if read.start == read.stop]
            return out.with_axes("Unsqueeze", x, added)
        if set(self.runs) <= {(1, 1), (1, 0)} and (1, 0) in self.runs:
            dropped = [read.start for read, made in spans if made.start == made.stop]
            return out.with_axes("Squeeze", x, dropped, notes=tuple(dropped))
        kept = {read.start for read, made in spans if read == made and read.stop == read.start + 1}
        shape = [n if isinstance(n, int) else -(i not in kept) for i, n in enumerate(result.dims)]
        # A copied extent that is 0 would leave the open one undecided.
        copied = (n for n, mark in zip(result.dims, shape, strict=True) if not mark)
        if -1 not in shape or (shape.count(-1) == 1 and not any(map(may_be_zero, copied))):
            return out.op("Reshape", x, shape)
        sizes = self._sizes(lambda i, axis: out.extent(operands[i], axis), out.arithmetic)
        return out.op("Reshape", x, out.vector(sizes), allowzero=out.opset >= 14 or None)

    def to_aten(self, out: AtenWriter, result: AbstractTensor, *operands: Any) -> Any:
        sizes = self._sizes(
            lambda i, axis: aten_size(out, operands[i], axis),
            functools.partial(aten_arithmetic, out),
        )
        return out.call("aten", "reshape.default", (operands[0], sizes), {}, result)


def reshaped(call: SourceCall[Any], x: AnfNode, dims: Sequence[Dim]) -> AnfNode:
    """`x` in another shape."""
    result = AbstractTensor(x.tensor.dtype, tuple(dims))
    if call.for_torch:
        free = [n for n in dims if not isinstance(n, int)]
        unknown = [n for n in free if n not in call.extents] or free
        sizes = [-1 if [n] == unknown else call.size(n) for n in dims]
        return call.foreign("reshape.default", x, sizes, result=result)
    if isinstance(call.op, Foreign) and isinstance(x, CNode) and isinstance(x.callee, Reshape):
        x = x.args[0]  # torch's decompositions leave chains of views
    if x.tensor.rank == result.rank and all(map(dims_equal, x.tensor.dims, dims)):
        return x
    if x.tensor.is_static and result.is_static:
        return call.emit(Reshape(result.sizes), x)
    op, ruled = Regroup.between(x.tensor.dims, dims)
    return call.emit(op, x, *map(call.ruler, ruled))


@rule(ONNX, "Reshape")
def _with_constant_shape(call: OnnxCall) -> Found:
    """Where too little is known to read it, the shape often still is a constant: with 0 for an
    extent that stays, and -1 for the one that is left."""
    with contextlib.suppress(ShapeError):
        return reshaped(call, call.x, call.result.dims)
    source, result = call.x.tensor.shape or (), call.result
    shape = [
        n if isinstance(n, int) else 0 if n is not None and source[i : i + 1] == (n,) else -1
        for i, n in enumerate(result.dims)
    ]
    if call.for_torch or not isinstance(call.args[1], CNode) or 0 in result.dims:
        return None
    if shape.count(-1) + (0 in shape) > 1:  # a copied 0 would leave the open extent undecided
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
    extents = [out.extent(x, axis) for axis in range(rank)]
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
