"""The symbolic shapes of ONNX operators. What is not listed keeps the shape that it declares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar, cast

from anfopt.ir import AbstractTuple, CNode
from anfopt.ops.foreign_onnx import OnnxOp

from .sizes import Dims, Size
from .spellings import axis_of, integers, operand, order_of, rows_of

if TYPE_CHECKING:
    from .shapes import Shapes

T = TypeVar("T")
_Found: TypeAlias = Sequence[Size | None]
_RULES: dict[str, Callable[[_Call], _Found]] = {}

ENDLESS = 2**63 - 2
"""A bound of a slice that no extent reaches."""


class Unknown(Exception):
    """A rule lacks something that it needs."""


def _known(value: T | None) -> T:
    if value is None:
        raise Unknown
    return value


class _Call:
    def __init__(self, shapes: Shapes, node: CNode, output: int) -> None:
        self.shapes, self.node, self.output = shapes, node, output
        self.op = cast(OnnxOp, node.callee)

    def dims(self, index: int = 0) -> Dims:
        return _known(self.shapes.dims(self.node.args[index]))

    def values(self, index: int) -> list[Size]:
        return list(_known(self.shapes.values(self.node.args[index])).flat)

    def axes(self, rank: int, index: int = 1, default: Sequence[int] | None = None) -> list[int]:
        return [axis % rank for axis in _known(integers(self.node, "axes", index, default))]


def onnx_dims(shapes: Shapes, node: CNode, output: int) -> list[Size | None]:
    """The extents of an output, with None for those that are not known. Raises Unknown."""
    call = _Call(shapes, node, output)
    return list(_known(_RULES.get(call.op.op_type))(call))


def _rule(names: str) -> Callable[[Callable[[_Call], _Found]], None]:
    return lambda function: _RULES.update(dict.fromkeys(names.split(), function))


@_rule("""
    Abs Acos Acosh Asin Asinh Atan Atanh Cast CastLike Ceil Celu Clip Cos Cosh CumSum Dropout Elu
    Erf Exp Floor Gelu GroupNormalization HardSigmoid HardSwish Identity InstanceNormalization IsInf
    IsNaN LeakyRelu Log LogSoftmax Mish Neg Not PRelu RandomNormalLike RandomUniformLike Reciprocal
    Relu Round ScatterElements ScatterND Selu Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt
    Tan Tanh Trilu QuantizeLinear DequantizeLinear
""")
def _unchanged(call: _Call) -> _Found:
    return call.dims()


@_rule("BatchNormalization LayerNormalization")
def _normalized(call: _Call) -> _Found:
    return _known(None if call.output else call.dims())


@_rule("""
    Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or Pow Sub Sum
    Where Xor
""")
def _broadcast(call: _Call) -> _Found:
    return call.shapes.broadcast([call.dims(i) for i in range(len(call.node.args))])


@_rule("Shape")
def _shape(call: _Call) -> _Found:
    return [len(call.dims()[call.op.get("start") : call.op.get("end")])]


@_rule("ConstantOfShape")
def _filled(call: _Call) -> _Found:
    return call.values(0)


@_rule("Expand")
def _expand(call: _Call) -> _Found:
    return call.shapes.broadcast([call.dims(), tuple(call.values(1))])


@_rule("Tile")
def _tile(call: _Call) -> _Found:
    return [call.shapes.mul(*pair) for pair in zip(call.dims(), call.values(1), strict=True)]


@_rule("Range")
def _range(call: _Call) -> _Found:
    (start,), (stop,), (step,) = map(call.values, range(3))
    count = call.shapes.sub(stop, start)
    if isinstance(count, int) and isinstance(step, int):
        return [len(range(0, count, step))]
    return [count if step == 1 and call.shapes.is_natural(count) else None]


@_rule("Transpose")
def _transpose(call: _Call) -> _Found:
    dims = call.dims()
    return [dims[axis] for axis in _known(order_of(call.node, len(dims)))]


@_rule("Reshape")
def _reshape(call: _Call) -> _Found:
    shapes, target = call.shapes, call.values(1)
    source = shapes.dims(call.node.args[0])
    found: list[Size | None] = []
    for axis, size in enumerate(target):
        if size == 0 and not call.op.get("allowzero"):
            found.append(source[axis] if source else None)
        else:
            found.append(size if shapes.is_natural(size) else None)
    rest = [size for size in found if size is not None]
    if source is not None and len(rest) == len(found) - 1:
        found[found.index(None)] = shapes.div(shapes.product(source), shapes.product(rest))
    return found


@_rule("Flatten")
def _flatten(call: _Call) -> _Found:
    dims, axis = call.dims(), call.op.get("axis", 1)
    return [call.shapes.product(dims[:axis]), call.shapes.product(dims[axis:])]


@_rule("Unsqueeze")
def _unsqueeze(call: _Call) -> _Found:
    dims = list(call.dims())
    for axis in sorted(call.axes(len(dims) + len(_known(integers(call.node, "axes", 1))))):
        dims.insert(axis, 1)
    return dims


@_rule("Squeeze")
def _squeeze(call: _Call) -> _Found:
    axes = _known(call.axes(len(call.dims())) or None)
    return [size for axis, size in enumerate(call.dims()) if axis not in axes]


@_rule("Concat")
def _concat(call: _Call) -> _Found:
    parts, axis = [call.dims(i) for i in range(len(call.node.args))], axis_of(call.node)
    dims = list(parts[0])
    for part in parts[1:]:
        dims[axis] = call.shapes.add(dims[axis], part[axis])
    return dims


@_rule("Split")
def _split(call: _Call) -> _Found:
    dims: list[Size | None] = list(call.dims())
    axis, sizes = axis_of(call.node), integers(call.node, "split", 1, ())
    size, count = dims[axis], len(cast(AbstractTuple, call.node.abstract).items)
    even = sizes == () and isinstance(size, int) and size % count == 0
    dims[axis] = sizes[call.output] if sizes else cast(int, size) // count if even else None
    return dims


@_rule("Slice")
def _slice(call: _Call) -> _Found:
    dims: list[Size | None] = list(call.dims())
    for axis, start, stop, step in symbolic_cuts(call.shapes, call.node):
        dims[axis] = _length(call.shapes, call.dims()[axis], start, stop, step)
    return dims


def symbolic_cuts(shapes: Shapes, node: CNode) -> list[tuple[int, Size, Size, int]]:
    """The axis, start, stop and step of each cut of an ONNX Slice. Raises Unknown."""
    call = _Call(shapes, node, 0)
    starts, stops = call.values(1), call.values(2)
    axes = _known(integers(node, "axes", 3, range(len(starts))))
    steps = _known(integers(node, "steps", 4, [1] * len(starts)))
    return list(zip(axes, starts, stops, steps, strict=False))


def _length(shapes: Shapes, size: Size, start: Size, stop: Size, step: int) -> Size:
    if isinstance(size, int) and isinstance(start, int) and isinstance(stop, int):
        return len(rows_of(start, stop, step, size))
    if (start, step) == (0, 1) and (stop == size or (isinstance(stop, int) and stop >= ENDLESS)):
        return size
    return shapes.unknown(("slice", size, start, stop, step), of=(size, start, stop))


@_rule("Gather")
def _gather(call: _Call) -> _Found:
    dims = call.dims()
    axis = axis_of(call.node) % len(dims)
    return [*dims[:axis], *call.dims(1), *dims[axis + 1 :]]


@_rule("GatherElements")
def _gather_elements(call: _Call) -> _Found:
    return call.dims(1)


@_rule("GatherND")
def _gather_nd(call: _Call) -> _Found:
    *outer, depth = call.dims(1)
    skipped = _known(depth if isinstance(depth, int) else None) + call.op.get("batch_dims", 0)
    return [*outer, *call.dims()[skipped:]]


@_rule("NonZero")
def _nonzero(call: _Call) -> _Found:
    return [_known(len(call.dims()) or None), None]


@_rule("MatMul")
def _matmul(call: _Call) -> _Found:
    a, b = call.dims(0), call.dims(1)
    columns = b[-1:] if len(b) > 1 else ()
    return [*call.shapes.broadcast([a[:-2], b[:-2]]), *a[-2:-1], *columns]


@_rule("Gemm")
def _gemm(call: _Call) -> _Found:
    return [call.dims(0)[call.op.get("transA", 0)], call.dims(1)[1 - call.op.get("transB", 0)]]


@_rule("Pad")
def _pad(call: _Call) -> _Found:
    dims, pads = list(call.dims()), call.values(1)
    for i, axis in enumerate(call.axes(len(dims), 3, range(len(dims)))):
        dims[axis] = call.shapes.add(dims[axis], call.shapes.add(pads[i], pads[i + len(pads) // 2]))
    return dims


@_rule("ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum")
def _reduce(call: _Call) -> _Found:
    dims = call.dims()
    axes = call.axes(len(dims), default=())
    if not axes and not call.op.get("noop_with_empty_axes"):
        axes = list(range(len(dims)))
    kept = call.op.get("keepdims", 1)
    return [1 if i in axes else n for i, n in enumerate(dims) if kept or i not in axes]


@_rule("Conv ConvTranspose")
def _convolution(call: _Call) -> _Found:
    shapes, op, (batch, _, *sizes), weight = call.shapes, call.op, call.dims(), call.dims(1)
    if op.op_type == "ConvTranspose":
        channels = shapes.mul(weight[1], op.get("group", 1))
    else:
        channels = weight[0]
    count = len(sizes)
    pads, dilations = op.get("pads", [0] * 2 * count), op.get("dilations", [1] * count)
    plain = op.op_type == "Conv" and op.get("auto_pad", "NOTSET") == "NOTSET"
    found: list[Size | None] = [batch, channels]
    for i, (size, stride) in enumerate(zip(sizes, op.get("strides", [1] * count), strict=True)):
        reach = shapes.mul(dilations[i], shapes.sub(weight[2 + i], 1))
        if plain and stride == 1:
            found.append(shapes.sub(shapes.add(size, pads[i] + pads[i + count]), reach))
        else:
            found.append(shapes.unknown((op.op_type, op.attributes, i, size, reach), of=[size]))
    return found


@_rule("Resize")
def _resize(call: _Call) -> _Found:
    plain = call.op.get("axes") is None and call.op.get("keep_aspect_ratio_policy") is None
    if plain and operand(call.node, 3) and (sizes := call.values(3)):
        return sizes
    return [None] * len(call.dims())
