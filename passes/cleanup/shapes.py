"""The extents of a graph's tensors and the values of its small integer ones, as far as known."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, TypeAlias, cast

import numpy as np
import torch

from anfopt.ir import (
    AbstractTensor,
    AnfNode,
    CNode,
    Dim,
    ShapeError,
    TupleGetItem,
    ValueNode,
)
from anfopt.ops import Cast, Expand, Foreign, Op, Pointwise
from anfopt.ops.foreign_onnx import OnnxOp
from anfopt.pattern import Match

from . import spellings as spelled
from .onnx_shapes import Unknown, onnx_dims
from .sizes import Dims, Size, Sizes

Values: TypeAlias = np.ndarray[Any, Any]
_WHOLE = (torch.int64, torch.int32, torch.bool)


def shapes_of(match: Match) -> Shapes:
    """The analysis of the graph that is being rewritten."""
    return match.memo(_analysis)


def _analysis(match: Match) -> Shapes:
    return Shapes(match.editor.manager.root.parameters)


class Shapes(Sizes):
    """Works out what is asked of it, once. Extents of the same name are taken to be equal."""

    def __init__(self, inputs: Iterable[AnfNode]) -> None:
        super().__init__()
        self._inputs = set(inputs)
        self._known: dict[AnfNode, tuple[Dims | None, Values | None]] = {}

    def dims(self, node: AnfNode) -> Dims | None:
        tensor = spelled.tensor_of(node)
        if tensor and tensor.is_static:
            return tensor.sizes
        return self._study(node)[0]

    def values(self, node: AnfNode) -> Values | None:
        return self._study(node)[1] if _may_have_values(node) else None

    def sizes(self, node: AnfNode) -> tuple[int, ...] | None:
        """The extents, if they are all fixed."""
        dims = self.dims(node)
        fixed = dims is not None and all(isinstance(n, int) for n in dims)
        return cast(tuple[int, ...], dims) if fixed else None

    def _study(self, start: AnfNode) -> tuple[Dims | None, Values | None]:
        stack = [start]
        while stack:
            node = stack.pop()
            if node in self._known:
                continue
            args = node.args if isinstance(node, CNode) else ()
            if waiting := [arg for arg in args if arg not in self._known and _is_open(arg)]:
                stack += [node, *waiting]
                continue
            dims = self._dims(node)
            few = dims is not None and all(isinstance(n, int) for n in dims)
            few = (
                few
                and _may_have_values(node)
                and cast(int, self.product(dims or ())) <= spelled.FEW
            )
            self._known[node] = dims, self._values(node, cast(Any, dims)) if few else None
        return self._known[start]

    def _dims(self, node: AnfNode) -> Dims | None:
        tensor = spelled.tensor_of(node)
        if tensor is None or tensor.is_static:
            return tensor.sizes if tensor else None
        try:
            found = self._derived(node) if isinstance(node, CNode) else None
        except (Unknown, ShapeError, ArithmeticError, LookupError, ValueError):
            found = None  # an operator with operands that it cannot take has no shape
        declared = tensor.shape
        if found is None or (declared is not None and len(found) != len(declared)):
            if declared is None:
                return None
            found = [None] * len(declared)
        dims = []
        for axis, (size, dim) in enumerate(
            zip(found, declared or [None] * len(found), strict=True)
        ):
            if isinstance(dim, int):
                size = dim
            elif size is None:
                key: Hashable = dim if _is_a_name(dim) else (node, axis)
                size = self.unknown(key, scarce=node not in self._inputs)
            dims.append(self.extent(size))
        return tuple(dims)

    def _derived(self, node: CNode) -> list[Size | None] | None:
        op = node.callee
        if isinstance(op, TupleGetItem) and isinstance(source := node.args[0], CNode):
            return onnx_dims(self, source, op.index) if spelled.onnx_of(source) else None
        if spelled.onnx_of(node):
            return onnx_dims(self, node, 0)
        if not isinstance(op, Op) or isinstance(op, Foreign | OnnxOp):
            return None
        shapes = {arg: self.dims(arg) for arg in node.args if spelled.tensor_of(arg)}
        known = [dims for dims in shapes.values() if dims is not None]
        if len(known) < len(shapes):
            return None
        if isinstance(op, Pointwise):
            return list(self.broadcast(known))
        open_sizes = {str(n): n for dims in known for n in dims if not isinstance(n, int)}
        inputs = [
            AbstractTensor(arg.tensor.dtype, tuple(n if isinstance(n, int) else str(n) for n in d))
            if (d := shapes.get(arg)) is not None
            else arg.abstract
            for arg in node.args
        ]
        return [
            n
            if isinstance(n, int)
            else open_sizes.get(n or "")
            or self.unknown((op, axis, *inputs), of=open_sizes.values())
            for axis, n in enumerate(cast(AbstractTensor, op.infer(inputs)).dims)
        ]

    def _values(self, node: AnfNode, shape: tuple[int, ...]) -> Values:
        if not isinstance(node, CNode):
            value = spelled.constant(node)
            found = None if value is None else value.long().tolist()
        else:
            try:
                found = self._computed(node, shape)
            except (ArithmeticError, LookupError, TypeError, ValueError):
                found = None
        values = np.array(found, dtype=object)
        if found is not None and values.size == np.prod(shape):
            return values.reshape(shape)
        unknowns = [self.unknown((node, "item", i), scarce=True) for i in np.ndindex(shape)]
        return np.array(unknowns, dtype=object).reshape(shape)

    def _computed(self, node: CNode, shape: tuple[int, ...]) -> Any:
        op, kind = node.callee, node.type_name
        if isinstance(op, OnnxOp) and kind in ("onnx.Shape", "onnx.Size"):
            dims = self.dims(node.args[0])
            if dims is None:
                return None
            return (
                self.product(dims) if kind == "onnx.Size" else dims[op.get("start") : op.get("end")]
            )
        args: list[Any] = [
            arg.value if isinstance(arg, ValueNode) and type(arg.value) is int else self.values(arg)
            for arg in node.args
        ]
        if not args or args[0] is None:
            return None
        x, name = args[0], spelled.function_of(node)
        if name in ("add", "sub", "mul", "div", "eq", "where") and all(a is not None for a in args):
            exact = node.tensor.dtype == torch.int64 or name in ("eq", "where")
            return np.frompyfunc(getattr(self, name), len(args), 1)(*args) if exact else None
        if isinstance(op, Cast) or kind == "onnx.Cast":
            widens = node.tensor.dtype in (torch.int64, node.args[0].tensor.dtype)
            return x if widens else None
        if spelled.is_reshape(node) or kind == "onnx.Identity":
            return x
        if isinstance(op, Expand) or kind == "onnx.Expand":
            return np.broadcast_to(x, shape)
        if order := spelled.order_of(node, np.ndim(x)):
            return x.transpose(order)
        if kind in ("Concat", "onnx.Concat") and all(arg is not None for arg in args):
            return np.concatenate(args, spelled.axis_of(node))
        if kind == "onnx.Gather" and args[1] is not None:
            return np.take(x, args[1].astype(np.int64), spelled.axis_of(node))
        if kind in ("Slice", "onnx.Slice") and (cuts := spelled.cuts_of(node)):
            for axis, *cut in cuts:
                x = np.take(x, list(spelled.rows_of(cut[0], cut[1], cut[2], x.shape[axis])), axis)
            return x
        return None


def _may_have_values(node: AnfNode) -> bool:
    tensor = spelled.tensor_of(node)
    return tensor is not None and tensor.dtype in _WHOLE and tensor.numel <= spelled.FEW


def _is_open(node: AnfNode) -> bool:
    """Whether there may be more to know of a call than its abstract says."""
    tensor = spelled.tensor_of(node)
    return isinstance(node, CNode) and (
        not tensor or not tensor.is_static or _may_have_values(node)
    )


def _is_a_name(dim: Dim) -> bool:
    """Some exporters write one of these for every extent that they do not know."""
    return isinstance(dim, str) and dim.lower() not in ("", "?", "-1", "none", "unk", "unknown")
