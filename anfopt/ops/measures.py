"""Dynamic sizes as values, computed from the earliest tensors that decide them.

A tensor whose shape is read has to be whole. So sizes are read from the inputs of a graph, or from
the node where a size that depends on the data is born, and the rest is arithmetic.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from ..ir import (
    Abstract,
    AbstractScalar,
    AbstractTensor,
    AnfNode,
    CNode,
    Dim,
    Extent,
    Parameter,
    ShapeError,
    Size,
    as_tensor,
)
from ..ir.size import ARITHMETIC, evaluated, greatest, least
from ..ir.symbolic import linear_form, symbols_in
from .base import Inputs, Op, require, tensors
from .portable import Portable
from .writer import AtenWriter, OnnxWriter, Value

_IN_TORCH = {name: ("operator", name.lower()) for name in ("Add", "Sub", "FloorDiv", "Mod")}
_IN_TORCH |= {"Mult": ("operator", "mul"), "Max": ("torch", "sym_max"), "Min": ("torch", "sym_min")}


@attrs.frozen
class Measure(Portable):
    """Computes `sizes`, in which `e0`, `e1`... are the extents of its operands along `axes`.

    It reads no element of an operand.
    """

    sizes: tuple[int | str, ...]
    axes: tuple[int, ...]

    def values(self, extents: Sequence[Any], *apply: Callable[..., Any]) -> list[Any]:
        symbols = {f"e{i}": extent for i, extent in enumerate(extents)}
        return [
            evaluated(n if isinstance(n, int) else Size(n), symbols, *apply) for n in self.sizes
        ]

    def dims(self, inputs: Inputs) -> Sequence[Dim]:
        """The sizes, as far as the types of the operands tell them."""
        pairs = list(zip(tensors(inputs, len(self.axes)), self.axes, strict=True))
        require(pairs and all(0 <= axis < x.rank for x, axis in pairs), "reads no extent")
        extents = [x.dims[axis] for x, axis in pairs]
        return [None] * len(self.sizes) if None in extents else self.values(extents)

    def _numbers(self, args: Sequence[torch.Tensor]) -> list[int]:
        return self.values([x.shape[axis] for x, axis in zip(args, self.axes, strict=True)])

    def _in_onnx(self, out: OnnxWriter, operands: Sequence[Value]) -> list[Any]:
        extents = list(map(out.size, operands, self.axes))
        dims = (x.tensor.dims[axis] for x, axis in zip(operands, self.axes, strict=True))
        named: dict[Value | int, Dim] = dict(zip(extents, dims, strict=True))

        def apply(name: str, *args: Any) -> Value:
            made = out.arithmetic(name, *args)
            a, b = (x if isinstance(x, int) else named[x] for x in args)
            size = None if a is None or b is None else ARITHMETIC[name](a, b)
            if name == "FloorDiv" and str(size) in out.floors:
                made = out.arithmetic("Max", made, out.floors[str(size)])
            named[made] = size
            return made

        return self.values(extents, apply)

    def _in_aten(self, out: AtenWriter, operands: Sequence[Any]) -> list[Any]:
        extents = [aten_size(out, x, axis) for x, axis in zip(operands, self.axes, strict=True)]
        return self.values(extents, functools.partial(aten_arithmetic, out))


@attrs.frozen
class Ruler(Measure):
    """A vector of bytes as long as its one size. It tells an operator an extent of its result."""

    def infer(self, inputs: Inputs) -> Abstract:
        require(len(self.sizes) == 1, "has one size")
        (size,) = self.dims(inputs)
        require(not isinstance(size, int) or size >= 0, f"there is no extent of {size}")
        return AbstractTensor(torch.uint8, (size,))

    def lower(self, *args: Any) -> Any:
        return args[0].new_zeros(self._numbers(args), dtype=torch.uint8)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, *operands: Value) -> Value:
        (size,) = self._in_onnx(out, operands)
        made = out.op("Expand", out.constant(0, torch.uint8), out.vector([size]))
        if isinstance(size, Value):  # those that only measure it then leave it unused
            out.once(("size", made, 0), lambda: size)
        return made

    def to_aten(self, out: AtenWriter, result: AbstractTensor, *operands: Any) -> Any:
        args = operands[0], self._in_aten(out, operands)
        return out.call("aten", "new_zeros.default", args, {"dtype": torch.uint8}, result)


@attrs.frozen
class Sizes(Measure):
    """Its sizes as a vector of int64, or its one size as a `scalar`."""

    scalar: bool = False

    def infer(self, inputs: Inputs) -> Abstract:
        count = len(self.dims(inputs))
        require(count == 1 or not self.scalar, "a scalar holds one size")
        return AbstractTensor(torch.int64, () if self.scalar else (count,))

    def lower(self, *args: Any) -> Any:
        numbers = self._numbers(args)
        return args[0].new_tensor(numbers[0] if self.scalar else numbers, dtype=torch.int64)

    def settled(self, node: CNode) -> AnfNode | None:
        dims = self.dims([arg.abstract for arg in node.args])
        if not all(isinstance(n, int) for n in dims):
            return None
        value = torch.tensor(dims, dtype=torch.int64, device="cpu")
        return Parameter.weight(node.name, value.reshape(node.tensor.sizes))

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, *operands: Value) -> Value:
        sizes = self._in_onnx(out, operands)
        if not self.scalar:
            return out.vector(sizes)
        return sizes[0] if isinstance(sizes[0], Value) else out.constant(sizes[0], torch.int64)

    def to_aten(self, out: AtenWriter, result: AbstractTensor, *operands: Any) -> Any:
        one, how = AbstractTensor(torch.int64, ()), {"dtype": torch.int64}
        items = [
            out.call("aten", "new_full.default", (operands[0], [], size), how, one)
            for size in self._in_aten(out, operands)
        ]
        return items[0] if self.scalar else out.call("aten", "stack.default", (items,), {}, result)


def aten_size(out: AtenWriter, x: Any, axis: int) -> Any:
    """An extent in a torch program: a number, or a value that is computed."""
    if isinstance(dim := as_tensor(x.abstract).dims[axis], int):
        return dim
    return out.call("aten", "sym_size.int", (x, axis), {}, AbstractScalar("int", dim))


def aten_arithmetic(out: AtenWriter, name: str, *operands: Any) -> Any:
    a, b = (x if isinstance(x, int) else (s := x.abstract.symbol) and Size(s) for x in operands)
    size = None if a is None or b is None else ARITHMETIC[name](a, b)
    if isinstance(size, int):
        return size
    return out.call(*_IN_TORCH[name], operands, {}, AbstractScalar("int", size))


class Measures:
    """Knows which tensors of one graph decide each size. Tell it the values in their order."""

    def __init__(self) -> None:
        self._places: dict[str, tuple[AnfNode, int]] = {}
        self._formulas: dict[str, Extent] = {}
        self._seen: set[Dim] = set()
        self._deciders: set[AnfNode] = set()

    def would_pin(self, x: AnfNode) -> bool:
        """Whether reading the shape of `x` keeps a tensor that no size needs."""
        return x not in self._deciders and isinstance(x, CNode) and not isinstance(x.callee, Ruler)

    def note(self, node: AnfNode) -> None:
        for axis, dim in enumerate(getattr(node.abstract, "shape", None) or ()):
            if isinstance(dim, Size) and dim not in self._seen:
                self._seen.add(dim)
                if not self.knows(dim):
                    self._define(dim, node, axis)

    def _define(self, dim: Size, node: AnfNode, axis: int) -> None:
        if (formula := self._broadcast(node, axis)) is None:
            formula = Size(f"e{len(self._places)}")
            self._places[formula] = node, axis
            self._deciders.add(node)
        self._formulas[str(dim + 0)] = formula
        if form := linear_form(dim, {}):
            symbol, offset, slope = form
            if Size(symbol) * slope + offset == dim + 0:
                self._formulas.setdefault(symbol, (formula - offset) // slope)

    def _broadcast(self, node: AnfNode, axis: int) -> Extent | None:
        """The extent of a pointwise result, whose operands' are equal unless one is 1."""
        if isinstance(node, CNode) and isinstance(op := node.callee, Op) and op.is_elementwise:
            back = axis - node.tensor.rank
            shapes = (getattr(arg.abstract, "shape", None) or () for arg in node.args)
            with contextlib.suppress(ShapeError):
                sizes = [self._formula(shape[back]) for shape in shapes if len(shape) >= -back]
                if len(sizes) == 2:
                    return self._checked(least(greatest(*sizes), sizes[0] * sizes[1]) + 0)
        return None

    def equate(self, name: Dim, size: Dim) -> None:
        """Say that an extent with no expression of its own is `size`."""
        if isinstance(name, Size) and not self.knows(name) and self.knows(size):
            self._formulas[str(name + 0)] = self._formula(size)

    def knows(self, dim: Dim) -> bool:
        try:
            self._formula(dim)
        except ShapeError:
            return False
        return True

    def _formula(self, dim: Dim) -> Extent:
        if dim is None:
            raise ShapeError("an extent is unknown")
        known = self._formulas.get(str(dim + 0))
        return self._checked(evaluated(dim, self._formulas) if known is None else known)

    def _checked(self, formula: Extent) -> Extent:
        """Arithmetic makes a symbol of an expression that is too long."""
        is_whole = isinstance(formula, int) or self._places.keys() >= set(symbols_in(formula))
        require(is_whole, "a size has no expression")
        return formula

    def _measured(self, kind: type[Measure], dims: Sequence[Dim], *options: Any) -> list[Any]:
        """The operator and the operands of a Measure. Raises ShapeError for unknown sizes."""
        formulas = list(map(self._formula, dims))
        read = dict.fromkeys(s for n in formulas if isinstance(n, Size) for s in symbols_in(n))
        own = {name: Size(f"e{i}") for i, name in enumerate(read)}
        sizes = (evaluated(formula, own) for formula in formulas)
        texts = tuple(n if isinstance(n, int) else str(n) for n in sizes)
        places = [self._places[name] for name in read]
        return [kind(texts, tuple(axis for _, axis in places), *options), *(x for x, _ in places)]

    def place(self, dim: Dim, ruler: Callable[[Dim], AnfNode]) -> tuple[AnfNode, int]:
        """A deciding tensor and its axis that have this extent, or else a `ruler`."""
        return self._places.get(str(self._formula(dim))) or (ruler(dim), 0)

    def ruler(self, dim: Dim) -> list[Any]:
        return self._measured(Ruler, [dim])

    def sizes(self, dims: Sequence[Dim], scalar: bool) -> list[Any]:
        return self._measured(Sizes, dims, scalar)
