"""The abstract of an OnnxOp, and what is known of the small tensors that hold shapes."""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import onnx
import torch

from ...ir import (
    Abstract,
    AbstractTensor,
    AbstractTuple,
    AnfNode,
    Dim,
    ShapeError,
    ValueNode,
    weight_of,
)
from ...ops import OnnxOp
from ...ops.layout import onnx_rows
from ...ops.pointwise import broadcast
from .values import ABSENT, UNKNOWN, abstract_of, attribute_proto, items_of, tensor_proto, type_of

Dims: TypeAlias = tuple[Dim, ...]
"""The elements of a tensor of rank 0 or 1. A symbol is an extent, and so is not negative."""

LONGEST = 64


_ARITHMETIC: dict[str, Callable[[int, int], int | None]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: a // b if a >= 0 < b else None,
}


def node_proto(op: OnnxOp, args: Sequence[AnfNode | None]) -> onnx.NodeProto:
    """A node without subgraphs that reads "in0", "in1"... and makes "out0", "out1"..."""
    absent = [arg is None or isinstance(arg, ValueNode) for arg in args]
    return onnx.NodeProto(
        op_type=op.op_type,
        domain=op.domain,
        input=["" if skip else f"in{i}" for i, skip in enumerate(absent)],
        output=["" if item == ABSENT else f"out{i}" for i, item in enumerate(items_of(op.result))],
        attribute=[attribute_proto(attribute) for attribute in op.attributes],
    )


def inferred(op: OnnxOp, args: Sequence[AnfNode], known: Sequence[Dims | None]) -> Abstract:
    """The result for these operands. `op.result` counts only where ONNX's rule says nothing:
    files often keep the shapes that they had before someone changed an input."""
    if not onnx.defs.has(op.op_type, op.version, op.domain):
        return op.result
    node = node_proto(op, args)
    types = {
        name: type_of(arg.abstract) for name, arg in zip(node.input, args, strict=True) if name
    }
    data = {
        name: tensor_proto(weight.load(), name)
        for name, arg in zip(node.input, args, strict=True)
        if (weight := weight_of(arg)) and weight.abstract.numel <= LONGEST
    }
    found: Mapping[str, onnx.TypeProto] = {}
    if all(arg.abstract != UNKNOWN for arg in args):
        schema = onnx.defs.get_schema(op.op_type, op.version, op.domain)
        opsets = [onnx.helper.make_opsetid(op.domain, op.version)]
        try:
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, opsets)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            found = {}
    items = [
        _merged(abstract_of(found[name]) if name in found else UNKNOWN, declared)
        for name, declared in zip(node.output, items_of(op.result), strict=True)
    ]
    if items and isinstance(items[0], AbstractTensor) and not op.domain:
        try:
            dims = _from_shapes(op, args, known, items[0])
        except ShapeError:
            dims = None
        if dims is not None:
            items[0] = AbstractTensor(items[0].dtype, dims)
    return AbstractTuple(tuple(items)) if isinstance(op.result, AbstractTuple) else items[0]


def _merged(found: Abstract, declared: Abstract) -> Abstract:
    if isinstance(declared, AbstractTensor):
        outline = declared.shape and (None,) * declared.rank
        if found == UNKNOWN or (isinstance(found, AbstractTensor) and found.shape is None):
            return AbstractTensor(getattr(found, "dtype", declared.dtype), outline)
    return declared if found == UNKNOWN else found


def _from_shapes(
    op: OnnxOp, args: Sequence[AnfNode], known: Sequence[Dims | None], result: AbstractTensor
) -> Dims | None:
    """The shape of a result that depends on a partly known operand, or that ONNX leaves open."""
    match op.op_type, known:
        case "Reshape", [_, tuple() as shape]:
            return _reshaped(args[0].tensor.shape, shape, bool(op.get("allowzero")))
        case "Flatten", _:
            dims, axis = args[0].tensor.dims, op.get("axis", 1)
            return _product(dims[:axis]), _product(dims[axis:])
        case "Expand", [_, tuple() as shape]:
            return broadcast([args[0].tensor.dims, shape])
        case "ConstantOfShape", [tuple() as shape]:
            return shape
        case "Resize", [_, _, _, tuple() as sizes] if len(sizes) == args[0].tensor.rank:
            plain = op.get("keep_aspect_ratio_policy", "stretch") == "stretch" and not op.get(
                "axes"
            )
            return sizes if plain else None
        case "Resize", [_, _, _, *_] if (scales := weight_of(args[2])) and scales.abstract.numel:
            # ONNX's rule multiplies in float64 and runtimes in float32: 10 * 0.7 is 6 or 7.
            source, made = args[0].tensor.dims, list(result.dims)
            for axis, scale in zip(op.get("axes") or range(len(made)), scales.load(), strict=False):
                if isinstance(size := source[axis], int) and int(scale * size) != made[axis]:
                    made[axis] = None
            return tuple(made)
        case "Range", [(0,), (str() as limit,), (1,)]:
            return (limit,)
        case "Slice", [_, tuple() as starts, tuple() as stops, axes, tuple() as steps] if any(
            isinstance(step, int) and step < 0 for step in steps
        ):
            source, made = args[0].tensor.dims, list(args[0].tensor.dims)
            if axes is None and not isinstance(args[3], ValueNode):
                return None
            for axis, *bounds in zip(axes or range(len(steps)), starts, stops, steps, strict=False):
                if not isinstance(axis, int) or not -len(source) <= axis < len(source):
                    return None
                numbers = [n for n in (source[axis], *bounds) if isinstance(n, int)]
                made[axis] = len(onnx_rows(*numbers)) if len(numbers) == 4 and numbers[3] else None
            return tuple(made)
        case "Slice", [_, _, _, tuple() as axes, *_] if result.shape is None or not result.numel:
            dims = args[0].tensor.dims
            if all(isinstance(axis, int) for axis in axes):
                found = result.shape or (None,) * len(dims)
                return tuple(
                    found[i] if i in axes or i - len(dims) in axes else n
                    for i, n in enumerate(dims)
                )
    return None


def _product(dims: Dims) -> Dim:
    rest = [n for n in dims if n != 1]
    sizes = [n for n in rest if isinstance(n, int)]
    return math.prod(sizes) if len(sizes) == len(rest) else rest[0] if len(rest) == 1 else None


def _reshaped(source: Dims | None, shape: Dims, allowzero: bool) -> Dims:
    dims = [
        (source[i] if source and i < len(source) else None) if n == 0 and not allowzero else n
        for i, n in enumerate(shape)
    ]
    open_axes = [i for i, n in enumerate(dims) if n in (-1, None)]
    dims = [None if n == -1 else n for n in dims]
    if len(open_axes) == 1 and source is not None and None not in source:
        have, used = (math.prod(n for n in side if isinstance(n, int)) for side in (source, dims))
        symbols = collections.Counter(n for n in source if isinstance(n, str))
        symbols.subtract(n for n in dims if isinstance(n, str))
        if used and have % used == 0 and min(symbols.values(), default=0) >= 0:
            dims[open_axes[0]] = _product((have // used, *symbols.elements()))
    return tuple(dims)


def elements(op: OnnxOp, args: Sequence[AnfNode], known: Sequence[Dims | None]) -> Dims | None:
    """What is known of the elements of a short result that is computed from shapes."""
    source = args[0].abstract if args else None
    if op.domain or not isinstance(source, AbstractTensor) or source.shape is None:
        return None
    match op.op_type, known:
        case "Shape", _:
            return source.shape[op.get("start", 0) : op.get("end")]
        case "Size", _:
            return (_product(source.shape),)
        case (("Unsqueeze" | "Squeeze" | "Reshape"), [tuple() as items, *_]):
            return items
        case "Cast", [tuple() as items] if op.get("to") == onnx.TensorProto.INT64:
            return items
        case "Gather", [tuple() as items, tuple() as picks]:
            inside = [i for i in picks if isinstance(i, int) and -len(items) <= i < len(items)]
            return tuple(items[i] for i in inside) if len(inside) == len(picks) else None
        case "Slice", [tuple() as items, (int() as start,), (int() as stop,), *rest]:
            return items[start:stop] if rest[1:] in ([], [(1,)]) else None
        case "Concat", _ if None not in known:
            return tuple(item for items in known for item in items or ())
        case "Where", [tuple() as tests, tuple() as a, tuple() as b] if None not in tests:
            return _each(lambda test, x, y: x if test else y, tests, a, b)
        case "Equal", [tuple() as a, tuple() as b]:
            return _each(_equal, a, b)
        case name, [tuple() as a, tuple() as b] if name in _ARITHMETIC:
            return _each(lambda x, y: _computed(name, x, y), a, b)
    return None


def _each(function: Callable[..., Dim], *operands: Dims) -> Dims | None:
    length = max(map(len, operands))
    if any(len(items) not in (1, length) for items in operands):
        return None
    return tuple(
        map(function, *(items * length if len(items) == 1 else items for items in operands))
    )


def _equal(a: Dim, b: Dim) -> Dim:
    sizes = [n for n in (a, b) if isinstance(n, int)]
    if a is None or b is None:
        return None
    if a == b or len(sizes) == 2:
        return int(a == b)
    return 0 if sizes and sizes[0] < 0 else None


def _computed(name: str, a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        result = _ARITHMETIC[name](a, b)
        return result if result is not None and abs(result) < 1 << 31 else None
    return a if b == int(name in ("Mul", "Div")) else None


def constant_elements(node: AnfNode) -> Dims | None:
    """The elements of a short vector of integers: known for a weight, else each unknown."""
    abstract = node.abstract
    if not isinstance(abstract, AbstractTensor) or not abstract.is_static or abstract.rank > 1:
        return None
    if abstract.dtype not in (torch.int64, torch.int32, torch.bool) or abstract.numel > LONGEST:
        return None
    weight = weight_of(node)
    items: Any = weight.load().reshape(-1).long().tolist() if weight else [None] * abstract.numel
    return tuple(items)
