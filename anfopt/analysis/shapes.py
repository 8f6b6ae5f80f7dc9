"""The values of the small integer tensors that hold shapes, in terms of symbolic sizes."""

from __future__ import annotations

import copy
import fractions
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from ..ir import (
    Abstract,
    AnfNode,
    CNode,
    FuncGraph,
    Parameter,
    ValueNode,
    items_of,
    with_extents,
)
from ..ir.size import UNNAMED, Dim, Extent, Size, greatest, product
from ..ir.symbolic import symbols_in
from ..ops import Cast, Conv, Expand, Flip, OnnxOp, Sizes
from ..ops.layout import onnx_rows
from ..support.walks import reached
from . import spellings as spelled

Dims: TypeAlias = tuple[Extent, ...]
Values: TypeAlias = np.ndarray[Any, Any]
"""An array of extents."""

_WHOLE = (torch.int64, torch.int32, torch.bool)
_DERIVED = "_derived"
_MOST_BROADCAST = 12


def is_a_name(size: Size) -> bool:
    """Some exporters write one of these for every extent that they do not know."""
    return size.lower() not in ("", "?", "-1", "none", "unk", "unknown")


class Shapes:
    """Works out what is asked of it, once, for the nodes of a graph and those made from them.

    Extents that it gives as equal are equal whenever the model runs.
    """

    def __init__(self, root: FuncGraph) -> None:
        self._unused = _unused_symbols(root)
        self._dims: dict[AnfNode, Dims] = {}
        self._values: dict[AnfNode, Values] = {}
        self._naturals: set[Extent] = set()
        self._widest: dict[Extent, frozenset[Extent]] = {}
        # No ONNX runtime checks a name such as "past + 1", and exporters do write false ones.
        declared = (n for p in root.parameters for n in getattr(p.abstract, "shape", None) or ())
        self.claims = {n for n in declared if isinstance(n, Size) and not n.isidentifier()}
        self._given = {n for p in root.parameters for n in self.dims(p) or ()}
        # Torch's exporter writes the extent after a stride as (n - 1) / stride + 1.
        self._naturals.update(n - 1 for x in _convolved(root) for n in (self.dims(x) or ())[2:])

    def fresh(self) -> Size:
        """A symbol for a size that the data decides."""
        return next(self._unused)

    def derived(self, *recipe: object, of: Iterable[Dim]) -> Size:
        """A symbol for a size that has no expression, but follows from the sizes `of`."""
        symbol = Size.unnamed(*recipe, *(sizes := tuple(of)))
        return symbol if any(map(self.is_scarce, sizes)) else Size(f"{symbol}{_DERIVED}")

    def is_scarce(self, size: Dim) -> bool:
        """Whether it depends on the data. Such a size is often 0, as a count of hits is."""
        symbols = symbols_in(size) if isinstance(size, Size) else ()
        return not all(name in self._given or name.endswith(_DERIVED) for name in symbols)

    def is_natural(self, size: Extent) -> bool:
        """Whether it is never negative."""
        if isinstance(size, int):
            return size >= 0
        adds_extents = "-" not in size and self._naturals.issuperset(symbols_in(size))
        return adds_extents or size in self._naturals

    def named(self, abstract: Abstract) -> Abstract:
        """With a symbol for each unknown extent, so that it is seen where two are equal."""
        return with_extents(abstract, lambda size: size or self.fresh())

    def nested(self) -> Shapes:
        """For a subgraph. What it shows, such as that `n - 5` is an extent, holds only inside."""
        inner = copy.copy(self)
        inner._dims, inner._values, inner._naturals = {}, {}, set(self._naturals)
        return inner

    def dims(self, node: AnfNode) -> Dims | None:
        """The extents of a tensor whose rank is known."""
        tensor = spelled.tensor_of(node)
        if tensor is None or tensor.shape is None or tensor.is_static:
            return tensor.sizes if tensor and tensor.is_static else None
        if node not in self._dims:
            self._dims[node] = tuple(map(self._extent, tensor.shape))
            self._naturals.update(self._dims[node])
        return self._dims[node]

    def _extent(self, dim: Dim) -> Extent:
        if isinstance(dim, int):
            return dim
        if dim is None or not is_a_name(dim):
            return self.fresh()
        return Size.unnamed(dim) if dim in self.claims else dim + 0  # in the normal form

    def broadcast(self, shapes: Sequence[Dims]) -> Dims:
        rank = max(map(len, shapes), default=0)
        aligned = [(1,) * (rank - len(shape)) + shape for shape in shapes]
        return tuple(self._spread(set(sizes) - {1}) for sizes in zip(*aligned, strict=True))

    def _spread(self, sizes: set[Extent]) -> Extent:
        """What `a` and `b` broadcast to keeps its symbol when it meets `a` again."""
        fixed = [size for size in sizes if isinstance(size, int)]
        if fixed or len(sizes) < 2:
            return (*fixed, *sizes, 1)[0]
        members = frozenset(n for size in sizes for n in self._widest.get(size, [size]))
        result = self.derived("broadcast", of=sorted(members, key=str))
        if len(members) <= _MOST_BROADCAST:
            self._widest[result] = members
        return result

    def values(self, start: AnfNode) -> Values | None:
        """The elements of a small tensor of integers, with a symbol for each that is not known."""
        stack = [start] if _has_values(start) else []
        while stack:
            node = stack.pop()
            args = node.args if isinstance(node, CNode) else ()
            if waiting := [arg for arg in args if arg not in self._values and _has_values(arg)]:
                stack += [node, *waiting]
            elif node not in self._values:
                self._values[node] = self._elements(node)
        return self._values.get(start)

    def constant(self, node: AnfNode) -> torch.Tensor | None:
        """The value of a small tensor of integers, if no symbol is left in it."""
        values = self.values(node)
        if values is None or not all(isinstance(n, int) for n in values.flat):
            return None
        return torch.tensor(list(values.flat), dtype=node.tensor.dtype).reshape(values.shape)

    def _elements(self, node: AnfNode) -> Values:
        if isinstance(node, CNode):
            try:
                found = self._computed(node)
            except (ArithmeticError, LookupError, TypeError, ValueError):
                found = None  # an operator with operands that it cannot take has no value
        else:
            value = spelled.constant(node)
            found = None if value is None else value.long().tolist()
        values = np.array(found, dtype=object)
        if found is None or values.size != node.tensor.numel:
            values = np.array([self.fresh() for _ in range(node.tensor.numel)], dtype=object)
        return values.reshape(node.tensor.sizes)

    def _computed(self, node: CNode) -> Any:
        op, kind = node.callee, node.type_name
        if isinstance(op, OnnxOp) and kind in ("onnx.Shape", "onnx.Size"):
            if (dims := self.dims(node.args[0])) is None:
                return None
            return product(dims) if kind == "onnx.Size" else dims[op.get("start") : op.get("end")]
        if isinstance(op, Sizes):
            places = zip(map(self.dims, node.args), op.axes, strict=True)
            return op.values([(dims or ())[axis] for dims, axis in places])
        args: list[Any] = [
            arg.value if isinstance(arg, ValueNode) and type(arg.value) is int else self.values(arg)
            for arg in node.args
        ]
        if not args or args[0] is None:
            return None
        x, all_known = args[0], all(arg is not None for arg in args)
        if all_known and (function := self._function(node)):
            return np.frompyfunc(function, len(args), 1)(*args)
        if isinstance(op, Cast) or kind == "onnx.Cast":
            widens = node.tensor.dtype in (torch.int64, node.args[0].tensor.dtype)
            return x if widens else None
        if spelled.is_reshape(node) or kind == "onnx.Identity":
            return x
        if isinstance(op, Expand) or kind == "onnx.Expand":
            return np.broadcast_to(x, node.tensor.sizes)
        if isinstance(op, Flip):
            return np.flip(x, op.axis)
        if order := spelled.order_of(node, np.ndim(x)):
            return x.transpose(order)
        if kind in ("Concat", "onnx.Concat") and all_known:
            return np.concatenate(args, spelled.axis_of(node))
        if kind == "onnx.Gather" and all_known:
            return np.take(x, args[1].astype(np.int64), spelled.axis_of(node))
        if kind in ("Slice", "onnx.Slice") and (cuts := spelled.cuts_of(node)):
            for axis, *cut in cuts:
                x = np.take(x, list(onnx_rows(x.shape[axis], *cut)), axis)
            return x
        return None

    def _function(self, node: CNode) -> Callable[..., Extent] | None:
        """What a pointwise call does to each element. Types narrower than int64 may wrap around."""
        name = spelled.function_of(node)
        if node.tensor.dtype == torch.int64:
            if name in ("add", "sub", "mul", "div"):
                return lambda a, b: self._arithmetic(name, a, b)
            if name == "neg":
                return lambda a: self._arithmetic("sub", 0, a)
            if name == "remainder":
                return self._remainder
        return self._equal if name == "eq" else self._where if name == "where" else None

    def _arithmetic(self, name: str, a: Extent, b: Extent) -> Extent:
        natural = self.is_natural(a) and self.is_natural(b)
        result: Extent = a // b if name == "div" else getattr(operator, name)(a, b)
        if name == "div" and not natural and result * b != a:  # ONNX rounds towards zero
            if not isinstance(b, int):
                return self.derived("div", of=(a, b))
            if not isinstance(a, int):
                return (greatest(a, 0) // abs(b) - greatest(-a, 0) // abs(b)) * (b // abs(b))
            result = int(fractions.Fraction(a, b))
        if isinstance(result, int) and abs(result) >= 2**63:
            raise OverflowError
        if natural and name != "sub":
            self._naturals.add(result)
        return result

    def _remainder(self, a: Extent, b: Extent) -> Extent:
        if not isinstance(b, int) or b <= 0:
            return self.derived("remainder", of=(a, b))
        self._naturals.add(result := a % b)
        return result

    def _equal(self, a: Extent, b: Extent) -> Extent:
        if a == b:
            return 1
        for m, n in ((a, b), (b, a)):
            if self.is_natural(m - n - 1) or (self.is_natural(m) and self.is_natural(-n - 1)):
                return 0
        return Size.unnamed("eq", a, b)

    def _where(self, test: Extent, a: Extent, b: Extent) -> Extent:
        if isinstance(test, int) or a == b:
            return a if test else b
        return self.derived("where", test, of=(a, b))


def _convolved(root: FuncGraph) -> list[Parameter]:
    """The inputs that a convolution reads, but for pointwise calls. No extent of theirs is 0."""

    def operands(node: AnfNode) -> Sequence[AnfNode]:
        return node.args if isinstance(node, CNode) and spelled.function_of(node) else ()

    layers = (n for n in root.cnodes() if isinstance(n.callee, Conv) or n.type_name == "onnx.Conv")
    read = {x for layer in layers for x in reached(layer.args[0], operands)}
    return [parameter for parameter in root.parameters if parameter in read]


def _has_values(node: AnfNode) -> bool:
    tensor = spelled.tensor_of(node)
    whole = tensor is not None and tensor.dtype in _WHOLE and tensor.is_static
    return whole and node.tensor.numel <= spelled.FEW


def _unused_symbols(root: FuncGraph) -> Iterator[Size]:
    nodes = (node for graph in root.graphs() for node in (*graph.parameters, *graph.cnodes()))
    items = (item for node in nodes for item in items_of(node.abstract))
    dims = {n for item in items for n in getattr(item, "shape", None) or ()}
    taken = {symbol for n in dims if isinstance(n, Size) for symbol in symbols_in(n)}
    for serial in itertools.count():
        if (name := f"{UNNAMED}{serial}") not in taken:
            yield Size(name)
