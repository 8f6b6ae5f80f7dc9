"""The abstract of an OnnxOp.

ONNX's own inference gives types, fixed extents, and the symbols that pass through an operator. The
rules here add what needs arithmetic on symbols, or the values of an operand that is computed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import attrs
import onnx

from ...analysis.shapes import Dims, Shapes, is_a_name
from ...analysis.spellings import FEW
from ...ir import (
    Abstract,
    AbstractTensor,
    AbstractTuple,
    AnfNode,
    Dim,
    Extent,
    ShapeError,
    Size,
    ValueNode,
    items_of,
    weight_of,
    with_extents,
)
from ...ir.size import product
from ...ops import OnnxOp
from ...ops.foreign_onnx import MICROSOFT
from ...ops.layout import onnx_rows
from ...ops.writer import END
from .session import output_types
from .values import ABSENT, UNKNOWN, abstract_of, attribute_proto, tensor_proto, type_of

_SAME_TYPE = ("GroupNormalization", "MeanVarianceNormalization")
"""ONNX has no rule for these."""

_CEILS_AS_RUNTIMES = 22
"""The opset from which ONNX's rule for a pool drops a last window that starts in the padding."""


def node_proto(op: OnnxOp, args: Sequence[AnfNode]) -> onnx.NodeProto:
    """A node without subgraphs that reads "in0", "in1"... and makes "out0", "out1"..."""
    return onnx.NodeProto(
        op_type=op.op_type,
        domain=op.domain,
        input=["" if isinstance(arg, ValueNode) else f"in{i}" for i, arg in enumerate(args)],
        output=["" if item == ABSENT else f"out{i}" for i, item in enumerate(items_of(op.result))],
        attribute=[attribute_proto(attribute) for attribute in op.attributes],
    )


def node_model(op: OnnxOp, args: Sequence[AnfNode]) -> onnx.ModelProto:
    """A model of that node alone, whose outputs have no types yet."""
    node = node_proto(op, args)
    pairs = zip(node.input, args, strict=True)
    inputs = [onnx.ValueInfoProto(name=name, type=type_of(x.abstract)) for name, x in pairs if name]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    return onnx.ModelProto(
        ir_version=10,
        opset_import=[onnx.helper.make_opsetid(op.domain, op.version)],
        graph=onnx.GraphProto(name="node", node=[node], input=inputs, output=outputs),
    )


def inferred(op: OnnxOp, args: Sequence[AnfNode], shapes: Shapes | None = None) -> Abstract:
    """The result for these operands; without `shapes`, by ONNX's own inference alone.

    `op.result` counts only where that says nothing: files often keep the shapes that they had
    before someone changed an input.
    """
    declared = items_of(op.result)
    if onnx.defs.has(op.op_type, op.version, op.domain):
        items = list(map(_merged, _by_onnx(op, args), declared))
        if op.op_type in _SAME_TYPE and not op.domain and args:
            items[:1] = [args[0].abstract]
    else:
        items = [with_extents(item, _if_a_name) for item in declared]
        if not op.domain or op.domain.startswith(MICROSOFT):
            pairs = zip(_by_runtime(op, args), items, strict=True)
            items = [_sharper(found, item) for found, item in pairs]
    if op.has_disputed_extents:
        items = list(map(_without_space, items))
    if shapes and items and not op.domain and op.op_type in _RULES:
        items[0] = _refined(items[0], _Operands(op, args, shapes))
    return AbstractTuple(tuple(items)) if isinstance(op.result, AbstractTuple) else items[0]


def _by_onnx(op: OnnxOp, args: Sequence[AnfNode]) -> list[Abstract]:
    node = node_proto(op, args)
    given = {name: arg for name, arg in zip(node.input, args, strict=True) if name}
    types = {name: type_of(arg.abstract) for name, arg in given.items()}
    data = {
        name: tensor_proto(weight.load(), name)
        for name, arg in given.items()
        if (weight := weight_of(arg)) and weight.abstract.numel <= FEW
    }
    found: Mapping[str, onnx.TypeProto] = {}
    if all(arg.abstract != UNKNOWN for arg in args):
        version = max(op.version, _CEILS_AS_RUNTIMES) if op.get("ceil_mode") else op.version
        schema = onnx.defs.get_schema(op.op_type, version, op.domain)
        opsets = [onnx.helper.make_opsetid(op.domain, version)]
        try:
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, opsets)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            found = {}
    return [abstract_of(found[name]) if name in found else UNKNOWN for name in node.output]


def _by_runtime(op: OnnxOp, args: Sequence[AnfNode]) -> list[Abstract]:
    """For ONNX Runtime's own operators, which only it has rules for. It tells as it loads them."""
    model = node_model(op, args)
    for info, arg in zip(model.graph.node[0].input, args, strict=True):
        if (weight := weight_of(arg)) and weight.abstract.numel <= FEW:
            model.graph.initializer.append(tensor_proto(weight.load(), info))
    found = {} if any(arg.abstract == UNKNOWN for arg in args) else output_types(model)
    return [found.get(name, UNKNOWN) for name in model.graph.node[0].output]


def _without_space(item: Abstract) -> Abstract:
    if not isinstance(item, AbstractTensor) or item.shape is None:
        return item
    return AbstractTensor(item.dtype, (*item.dims[:2], *[None] * (item.rank - 2)))


def _sharper(found: Abstract, declared: Abstract) -> Abstract:
    has_shape = getattr(found, "shape", None) is not None
    return found if has_shape or declared == UNKNOWN else declared


def _merged(found: Abstract, declared: Abstract) -> Abstract:
    if isinstance(declared, AbstractTensor):
        outline = declared.shape and (None,) * declared.rank
        if found == UNKNOWN or (isinstance(found, AbstractTensor) and found.shape is None):
            return AbstractTensor(getattr(found, "dtype", declared.dtype), outline)
    return declared if found == UNKNOWN else found


def _if_a_name(size: Size | None) -> Size | None:
    """Placeholders are dropped, and so are expressions, which no runtime checks."""
    return size if size and size.isidentifier() and is_a_name(size) else None


def _refined(result: Abstract, operands: _Operands) -> Abstract:
    if not isinstance(result, AbstractTensor):
        return result
    try:
        dims = _RULES[operands.op.op_type](operands)
    except (ShapeError, ArithmeticError, LookupError, TypeError, ValueError):
        return result  # something is not known, or the node is malformed
    own = result.shape if result.shape and result.rank == len(dims) else [None] * len(dims)
    dims = [None if isinstance(n, int) and not 0 <= n < 2**63 else n for n in dims]
    merged = (m if n is None else n for n, m in zip(dims, own, strict=True))
    return AbstractTensor(result.dtype, tuple(merged))


@attrs.frozen
class _Operands:
    """Asking for what is not known raises ShapeError, which leaves the result to ONNX."""

    op: OnnxOp
    args: Sequence[AnfNode]
    shapes: Shapes

    def has(self, index: int) -> bool:
        return index < len(self.args) and not isinstance(self.args[index], ValueNode)

    def dims(self, index: int = 0) -> Dims:
        if (dims := self.shapes.dims(self.args[index])) is None:
            raise ShapeError("the rank of an operand is unknown")
        return dims

    def values(self, index: int) -> Dims:
        if (values := self.shapes.values(self.args[index])) is None:
            raise ShapeError("the length of an operand is unknown")
        return tuple(values.flat)

    def axes(self, index: int, default: Sequence[int]) -> Sequence[int]:
        axes = self.values(index) if self.has(index) else default
        if len(fixed := [axis for axis in axes if isinstance(axis, int)]) < len(axes):
            raise ShapeError("an axis is computed")
        return fixed


_Rule: TypeAlias = Callable[[_Operands], Sequence[Dim]]
"""The extents of the first result, with None for those that are left to ONNX."""
_RULES: dict[str, _Rule] = {}


def _rule(names: str) -> Callable[[_Rule], None]:
    return lambda function: _RULES.update(dict.fromkeys(names.split(), function))


@_rule("""
    Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or Pow Sub Sum
    Where Xor
""")
def _broadcast(x: _Operands) -> Sequence[Dim]:
    return x.shapes.broadcast([x.dims(i) for i in range(len(x.args))])


@_rule("MatMul")
def _matmul(x: _Operands) -> Sequence[Dim]:
    a, b = x.dims(0), x.dims(1)
    return [*x.shapes.broadcast([a[:-2], b[:-2]]), *a[-2:-1], *b[1:][-1:]]


@_rule("ConstantOfShape")
def _filled(x: _Operands) -> Sequence[Dim]:
    return x.values(0)


@_rule("Expand")
def _expand(x: _Operands) -> Sequence[Dim]:
    return x.shapes.broadcast([x.dims(), x.values(1)])


@_rule("Tile")
def _tile(x: _Operands) -> Sequence[Dim]:
    return [size * count for size, count in zip(x.dims(), x.values(1), strict=True)]


@_rule("Range")
def _range(x: _Operands) -> Sequence[Dim]:
    (start,), (stop,), (step,) = map(x.values, range(3))
    return [stop - start if step == 1 and x.shapes.is_natural(stop - start) else None]


@_rule("Reshape")
def _reshape(x: _Operands) -> Sequence[Dim]:
    source, dims = x.shapes.dims(x.args[0]), list[Dim]()
    for axis, size in enumerate(x.values(1)):
        if size == 0 and not x.op.get("allowzero"):
            dims.append(source[axis] if source else None)
        else:
            dims.append(size if x.shapes.is_natural(size) else None)
    have, used = product(source or [None]), product(n for n in dims if n is not None)
    if dims.count(None) == 1 and have is not None and used:
        divides = not (isinstance(have, int) and isinstance(used, int) and have % used)
        dims[dims.index(None)] = have // used if divides else None
    return dims


@_rule("Flatten")
def _flatten(x: _Operands) -> Sequence[Dim]:
    dims, axis = x.dims(), x.op.get("axis", 1)
    return [product(dims[:axis]), product(dims[axis:])]


@_rule("Concat")
def _concat(x: _Operands) -> Sequence[Dim]:
    dims, axis = list[Dim]([None] * len(x.dims())), x.op.get("axis")
    dims[axis] = sum(x.dims(i)[axis] for i in range(len(x.args)))
    return dims


@_rule("GatherND")
def _gather_nd(x: _Operands) -> Sequence[Dim]:
    *outer, depth = x.dims(1)
    return [*outer, *x.dims()[depth + x.op.get("batch_dims", 0) :]]


@_rule("Pad")
def _pad(x: _Operands) -> Sequence[Dim]:
    dims, pads = list(x.dims()), x.values(1)
    for i, axis in enumerate(x.axes(3, range(len(dims)))):
        dims[axis] += pads[i] + pads[i + len(pads) // 2]
    return dims


@_rule("Slice")
def _slice(x: _Operands) -> Sequence[Dim]:
    """Also of fixed extents: backwards, ONNX's inference differs from its runtime."""
    dims, starts, stops = list(x.dims()), x.values(1), x.values(2)
    steps = x.values(4) if x.has(4) else [1] * len(starts)
    for axis, *cut in zip(x.axes(3, range(len(starts))), starts, stops, steps, strict=True):
        dims[axis] = _length(x.shapes, dims[axis], *cut)
    return dims


def _length(shapes: Shapes, size: Extent, start: Extent, stop: Extent, step: Extent) -> Extent:
    if len(fixed := [n for n in (size, start, stop, step) if isinstance(n, int)]) == 4:
        return len(onnx_rows(*fixed))
    if (start, step) == (0, 1) and stop in (size, END):
        return size
    return shapes.derived("slice", of=(size, start, stop, step))


@_rule("Conv ConvTranspose MaxPool AveragePool")
def _window(x: _Operands) -> Sequence[Dim]:
    """For those that no primitive stands for: equal windows over equal sizes give equal sizes."""
    recipe = x.op.op_type, x.op.attributes
    kernel = x.dims(1)[2:] if x.has(1) else ()
    return [
        x.shapes.derived(*recipe, axis, of=(n, *kernel))
        if axis > 1 and isinstance(n, Size)
        else None
        for axis, n in enumerate(x.dims())
    ]


@_rule("Resize")
def _resize(x: _Operands) -> Sequence[Dim]:
    dims = list(x.dims())
    axes = x.op.get("axes") or range(len(dims))
    scales = weight_of(x.args[2]) if x.has(2) else None
    if scales and scales.abstract.numel:
        for axis, scale in zip(axes, scales.load(), strict=True):
            # ONNX's inference multiplies in float64 and runtimes in float32: 10 * 0.7 is 6 or 7.
            size, factor = dims[axis], float(scale)
            if isinstance(size, int) and int(scale * size) == int(factor * size):
                dims[axis] = int(factor * size)
            elif isinstance(size, Size) and factor.is_integer():
                dims[axis] = size * int(factor)
            else:
                dims[axis] = x.shapes.derived("resize", factor, of=[size])
    elif x.op.get("keep_aspect_ratio_policy", "stretch") == "stretch":
        for axis, size in zip(axes, x.values(3), strict=True):
            dims[axis] = size
    else:
        return [None] * len(dims)
    return dims
