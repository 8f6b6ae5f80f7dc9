"""Bounds on sizes that depend on the data.

Memory is predicted from fixed shapes. So a graph with such sizes is predicted through its worst
case: a copy in which each of them is as large as any input can make it.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import torch

from ..errors import BudgetError
from ..ir import (
    Abstract,
    AbstractOpaque,
    AbstractScalar,
    AbstractTensor,
    AbstractTuple,
    AnfNode,
    CNode,
    Dim,
    FuncGraph,
    Parameter,
    ShapeError,
    ValueNode,
    graph_of,
    items_of,
    weight_of,
    with_extents,
)
from ..ir.symbolic import symbols_in, value_of
from ..ops import Foreign, Loop, OnnxOp
from ..ops.folding import elements_in
from ..ops.measures import Sizes
from ..ops.open_loop import refitted
from ..ops.pointwise import broadcast
from ..signature.model import Signature
from .spellings import FEW

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

Largest: TypeAlias = Callable[[OnnxOp, Sequence[AnfNode]], Abstract]
"""The largest result of an ONNX operator on operands of these fixed shapes, as far as known."""

ASSUMED = "assumed_lengths"
"""An attribute of a graph: the lengths with no bound that it was planned for, by node name."""

_SELECTING = ("nonzero", "argwhere", "where.default", "masked_select", "unique", "_unique")
"""ATen operators that give at most one entry for each element of their broadcast operands."""
_CUTTING = ("slice.", "slice_copy", "narrow", "split", "tensor_split", "topk")
_RESHAPING = ("onnx.Reshape", "onnx.Flatten", "onnx.Squeeze", "onnx.Unsqueeze")
_BRANCHING = ("onnx.If", "higher_order.cond")
_STORED = ("anfopt.Packed", "anfopt.Literal")
"""An ONNX file's weights of types that torch lacks, such as int4. No input changes their size."""
_MOST_SYMBOLS = 8
"""Each doubles the corners to try. With more, the rule of the operator gives the bound."""


def worst_case(
    root: FuncGraph, largest: Largest | None = None, max_shape: Shapes | None = None
) -> FuncGraph:
    """`root`, node for node, with every size at its bound. It is for plans and predictions only.

    `max_shape` bounds the inputs that are not fixed. Raises BudgetError, naming the first node
    that has no bound.
    """
    computed = (node for node in root.all_cnodes() if node.type_name not in _STORED)
    if all(is_fixed(node.abstract) for node in (*root.parameters, *computed)):
        return root
    shapes = max_shape or {}
    inputs = [
        AbstractTensor(p.tensor.dtype, shapes[p.name]) if p.name in shapes else p.abstract
        for p in root.parameters
    ]
    known = Signature.of(root).bind(shapes) if shapes else {}
    ranges = root.attrs.get("signature", {}).get("ranges", {})
    limits = {text: high for text, (_, high) in ranges.items() if high is not None}
    return _Bounder(known, limits | known, root.attrs.get(ASSUMED, {}), largest).graph(root, inputs)


def is_fixed(abstract: Abstract) -> bool:
    """Whether the bytes of a value are known."""
    if isinstance(abstract, AbstractTuple):
        return all(map(is_fixed, abstract.items))
    if isinstance(abstract, AbstractOpaque):  # an ONNX sequence, say
        return abstract.name in ("none", "str", "function")
    return not isinstance(abstract, AbstractTensor) or abstract.is_static


class _Bounder:
    """`limits` has the bound of each symbol, and grows as the nodes that define them are met.
    Those that are `known` are exact: the sizes of inputs, `assumed` ones, and what follows."""

    def __init__(
        self,
        known: dict[str, int],
        limits: dict[str, int],
        assumed: Mapping[str, int],
        largest: Largest | None,
    ) -> None:
        self.known, self.limits, self.assumed, self.largest = known, limits, assumed, largest
        self.formulas: dict[AnfNode, AnfNode] = {}
        """For twins that hold a few numbers computed from exact sizes, the same from constants."""
        self.regrouped: dict[tuple[Dim, ...] | None, tuple[int, ...]] = {}
        """Shapes of which only the product has a bound, and a stand-in with that product."""

    def graph(self, graph: FuncGraph, inputs: Sequence[Abstract]) -> FuncGraph:
        parameters = [Parameter(p.name, a) for p, a in zip(graph.parameters, inputs, strict=True)]
        new: dict[AnfNode, AnfNode] = dict(zip(graph.parameters, parameters, strict=True))
        for node in graph.cnodes():
            callee, args = node.callee, [new.get(arg, arg) for arg in node.args]
            if isinstance(callee, Loop):
                new[node] = refitted(node, args)
                continue
            for index, arg in enumerate(args):
                if body := graph_of(arg):
                    args[index] = ValueNode(self._body(body, node))
            if isinstance(callee, FuncGraph):
                callee = self.graph(callee, [arg.abstract for arg in args])
            new[node] = twin = node.like(callee, args, node.abstract)
            twin.abstract = self._result(node, twin)
            self._follow_values(node, twin)
        return FuncGraph(graph.name, parameters, new.get(graph.output, graph.output), graph.attrs)

    def _body(self, body: FuncGraph, caller: CNode) -> FuncGraph:
        inputs = [self._limited(p.abstract) for p in body.parameters]
        if not all(map(is_fixed, inputs)):  # a loop that carries a growing value
            raise _unbounded(caller)
        return self.graph(body, inputs)

    def _result(self, node: CNode, twin: CNode) -> Abstract:
        if node.type_name in _STORED:
            return node.abstract
        result = self._limited(node.abstract)
        # The limit that torch gave a selection may be for larger inputs than these.
        is_open = not is_fixed(node.abstract if isinstance(node.callee, Foreign) else result)
        if is_open and node.type_name in _RESHAPING:
            if self._is_exact(node.args[0]) and twin.args[-1] in self.formulas:
                with contextlib.suppress(BudgetError):
                    return self._decided(node, twin)
            result = self._reshaped(node.abstract, result, twin.args[0].abstract)
        elif is_open and not any(self._is_regrouped(arg) for arg in node.args):
            result = self._learnt(node.abstract, result, self._by_rule(twin))
        if not is_fixed(result):
            result = self._decided(node, twin)
        return result

    def _decided(self, node: CNode, twin: CNode) -> Abstract:
        """A result whose shape is computed from exact sizes, or else is assumed."""
        op, found = node.callee, node.abstract
        if (
            isinstance(op, OnnxOp)
            and self.largest
            and not self.formulas.keys().isdisjoint(twin.args)
        ):
            found = self.largest(op, [self.formulas.get(arg, arg) for arg in twin.args])
        if not is_fixed(found) and (length := self.assumed.get(node.name)):
            found = with_extents(node.abstract, lambda size: self._most(size) or length)
        if not is_fixed(found):
            raise _unbounded(node)
        is_exact = node.name in self.assumed or all(map(self._is_exact, node.args))
        for declared, item in zip(items_of(node.abstract), items_of(found), strict=False):
            pairs = zip(
                *(getattr(each, "shape", None) or () for each in (declared, item)), strict=False
            )
            for name, size in pairs:
                if isinstance(name, str) and name.isidentifier():
                    self.limits[name] = size
                    self.known |= {name: size} if is_exact else {}
        return found

    def _is_exact(self, node: AnfNode) -> bool:
        """Whether its twin has the very shape that it has at the largest inputs."""
        dims = node.abstract.shape if isinstance(node.abstract, AbstractTensor) else ()
        return dims is not None and all(map(self._is_known, dims))

    def _is_known(self, size: Dim) -> bool:
        return self.known.keys() >= {*symbols_in(size)} if isinstance(size, str) else bool(size)

    def _follow_values(self, node: CNode, twin: CNode) -> None:
        op = twin.callee
        if node.type_name == "onnx.Shape" and isinstance(op, OnnxOp):
            if self._is_exact(node.args[0]):
                sizes = twin.args[0].tensor.sizes[op.get("start") : op.get("end")]
                self.formulas[twin] = Parameter.weight(
                    node.name, torch.tensor(sizes, dtype=torch.int64)
                )
        elif isinstance(op, Sizes):
            pairs = zip(node.args, op.axes, strict=True)
            if all(self._is_known(x.tensor.dims[axis]) for x, axis in pairs):
                self.formulas[twin] = op.settled(twin) or twin
        elif elements_in(twin.abstract) <= FEW and not self.formulas.keys().isdisjoint(twin.args):
            args = [self.formulas.get(arg, arg) for arg in twin.args]
            if all(
                a in self.formulas or isinstance(a, ValueNode) or weight_of(a) for a in twin.args
            ):
                self.formulas[twin] = twin.like(op, args, twin.abstract)

    def _is_regrouped(self, node: AnfNode) -> bool:
        return isinstance(node.abstract, AbstractTensor) and node.abstract.shape in self.regrouped

    def _limited(self, abstract: Abstract) -> Abstract:
        """With the extents whose symbols have limits at those limits."""
        match abstract:
            case AbstractTuple(items):
                return AbstractTuple(tuple(map(self._limited, items)))
            case AbstractTensor(dtype, shape) if shape in self.regrouped:
                return AbstractTensor(dtype, self.regrouped[shape])
            case AbstractScalar("int", str() as symbol):
                most = self._most(symbol)
                return AbstractScalar("int", None if most is None else str(most))
        return with_extents(abstract, self._most)

    def _most(self, dim: str | None) -> int | None:
        """The largest value of an expression that only rises or falls with each of its symbols."""
        if dim is None:
            return None
        symbols = symbols_in(dim)
        if self.known.keys() >= set(symbols) and isinstance(
            exact := value_of(dim, self.known), int
        ):
            return exact
        if dim in self.limits:
            return self.limits[dim]
        falls = re.search(r"-|// ?[^ \d]", dim)  # it subtracts, or divides by a symbol
        may_turn = falls and any(dim.count(symbol) > 1 for symbol in symbols)
        if may_turn or "Mod" in dim or "%" in dim or not self.limits.keys() >= set(symbols):
            return None
        if len(symbols) > _MOST_SYMBOLS:
            return None
        corners = itertools.product(*((0, self.limits[symbol]) for symbol in symbols))
        values = [value_of(dim, dict(zip(symbols, corner, strict=True))) for corner in corners]
        return max(values) if all(isinstance(value, int) for value in values) else None

    def _learnt(self, declared: Abstract, limited: Abstract, bound: Abstract) -> Abstract:
        """`limited`, with its open extents taken from `bound` and noted for their symbols."""
        match declared, limited, bound:
            case AbstractTuple(a), AbstractTuple(b), AbstractTuple(c) if len(a) == len(c):
                return AbstractTuple(tuple(map(self._learnt, a, b, c)))
            case AbstractTensor(dtype, None), _, AbstractTensor(_, shape):
                return AbstractTensor(dtype, shape)
            case AbstractTensor(dtype, tuple() as names), _, AbstractTensor(_, tuple() as sizes):
                if len(names) == len(sizes):
                    for name, size in zip(names, sizes, strict=True):
                        if isinstance(name, str) and isinstance(size, int):
                            self.limits[name] = min(size, self.limits.get(name, size))
                    most = (n if isinstance(n, int) else self._most(n) for n in names)
                    pairs = zip(most, sizes, strict=True)
                    return AbstractTensor(dtype, tuple(m if n is None else n for n, m in pairs))
        return limited

    def _reshaped(self, declared: Abstract, limited: Abstract, source: Abstract) -> Abstract:
        """A result that has the elements of `source`, in a shape that is computed."""
        if not isinstance(declared, AbstractTensor) or not isinstance(source, AbstractTensor):
            return limited
        dims = declared.shape or (None,)
        fixed = math.prod(n for n in dims if isinstance(n, int))
        free = iter([source.numel // max(fixed, 1)])
        sizes = tuple(n if isinstance(n, int) else next(free, 1) for n in dims)
        bound = AbstractTensor(declared.dtype, sizes)
        if declared.shape and sum(not isinstance(n, int) for n in dims) == 1:
            return self._learnt(declared, limited, bound)
        if None in dims:  # without symbols, other tensors could be taken for this one
            return limited
        self.regrouped[dims] = sizes
        return bound

    def _by_rule(self, twin: CNode) -> Abstract:
        """The largest result of a call whose operands are at their bounds, as far as known."""
        op = twin.callee
        try:
            if twin.type_name in _BRANCHING:
                branches = [body.output.abstract for body in map(graph_of, twin.args) if body]
                either = _larger(*branches)
                return either if isinstance(twin.abstract, AbstractTuple) else items_of(either)[0]
            if isinstance(op, OnnxOp):
                return self.largest(op, twin.args) if self.largest else twin.abstract
            if isinstance(op, Foreign):
                return _selected(op, twin)
            return twin.infer()
        except ShapeError:
            return twin.abstract


def _selected(op: Foreign, call: CNode) -> Abstract:
    """The largest result of a torch operator that picks some of its operand."""
    tensors = [a.abstract for a in call.args if isinstance(a.abstract, AbstractTensor)]
    masks = [t for t in tensors[1:] if t.dtype in (torch.bool, torch.uint8)]
    items = items_of(call.abstract)
    if op.domain != "aten" or not all(isinstance(item, AbstractTensor) for item in items):
        return call.abstract

    def bound(item: Abstract) -> Abstract:
        assert isinstance(item, AbstractTensor)
        if op.name.startswith(_CUTTING):
            return tensors[0]
        if op.name.startswith(_SELECTING):
            count = AbstractTensor(item.dtype, broadcast([t.dims for t in tensors])).numel
            if "unique" in op.name:  # along an axis, each entry is a slice
                count //= max(math.prod(n for n in item.dims if isinstance(n, int)), 1)
        elif op.base_name == "index" and masks:
            count = max(mask.numel for mask in masks)
        else:
            return item
        return AbstractTensor(item.dtype, (count,) * item.rank)

    bounds = tuple(map(bound, items))
    return AbstractTuple(bounds) if isinstance(call.abstract, AbstractTuple) else bounds[0]


def _larger(a: Abstract, b: Abstract) -> Abstract:
    """What holds the result of either branch."""
    if isinstance(a, AbstractTuple) and isinstance(b, AbstractTuple):
        return AbstractTuple(tuple(map(_larger, a.items, b.items)))
    if isinstance(a, AbstractTensor) and isinstance(b, AbstractTensor):
        if a.rank != b.rank:
            raise ShapeError("the branches differ in rank")
        return AbstractTensor(a.dtype, tuple(map(max, a.sizes, b.sizes)))
    return a


def _unbounded(node: CNode) -> BudgetError:
    is_custom = isinstance(node.callee, OnnxOp) and node.callee.domain
    culprit = f"{node.type_name} {node.name!r}"
    cause = "is not known" if is_custom else "depends on the data"
    return BudgetError(f"no budget can hold: the size of {culprit} {cause}", 0, node.name)
