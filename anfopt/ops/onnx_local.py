"""Region rules for ONNX operators that stay foreign, but that ONNX defines place by place.

The planner puts these in place of such nodes. Their pieces are written as the source's operator,
and ONNX Runtime computes them. `result` keeps only the extents that no piece changes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterable
from typing import Any

import attrs

from ..ir import Abstract, AbstractTensor, CNode, ShapeError, as_tensor, compatible
from .base import (
    Inputs,
    Need,
    Piece,
    Refusal,
    extent,
    fixed,
    passed_through,
    put,
    require,
)
from .foreign_onnx import MICROSOFT, Attribute, OnnxOp
from .pointwise import broadcast, broadcast_needs
from .source import OnnxCall, SourceCall
from .window import clipped, onnx_pads, pads_of, paired, slid, under_window, window_of

_OLDEST_OPSET = 11
"""No loop can be written for an earlier one."""


def _names(domain: str, words: str) -> list[str]:
    return [f"{domain}.{word}" for word in words.split()]


_ELEMENTWISE = frozenset(
    _names(
        "onnx",
        """
        Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
        BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater
        GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min
        Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh
        Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
        """,
    )
    + _names(
        MICROSOFT,
        """
        BiasGelu FastGelu Gelu QLinearAdd QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearWhere
        QuickGelu
        """,
    )
)
_QUANTIZING = [
    name for d in ("onnx", MICROSOFT) for name in _names(d, "QuantizeLinear DequantizeLinear")
]
_REDUCING = _names("onnx", "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceProd")
_REDUCING += _names("onnx", "ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare")


def _softmax_axes(call: OnnxCall) -> Iterable[int]:
    """Before opset 13, it spanned all axes from `axis` on."""
    if call.get("opset", call.op.version) >= 13:
        return [call.axis("axis", -1)]
    return range(call.axis("axis", 1), call.x.tensor.rank)


def _normalized_axes(call: OnnxCall) -> Iterable[int]:
    return range(call.axis("axis", -1), call.x.tensor.rank)


def _product_axes(call: OnnxCall, place: int = 1) -> Iterable[int]:
    """Of a map times one matrix, the operand `place`."""
    require(call.args[place].tensor.rank == 2 < call.result.rank, "multiplies two maps")
    require(not any(map(call.get, ("transA", "transBatchA", "transBatchB"))), "moves its axes")
    return [call.result.rank - 1]


_WHOLE_AXES: dict[str, Callable[[OnnxCall], Iterable[int]]] = {
    **dict.fromkeys(_names("onnx", "ArgMax ArgMin Gather"), lambda call: [call.axis("axis", 0)]),
    **dict.fromkeys(_names("onnx", "Hardmax LogSoftmax Softmax"), _softmax_axes),
    **dict.fromkeys(_QUANTIZING, lambda call: [call.axis("axis", 1)]),
    **dict.fromkeys(_REDUCING, lambda call: map(call.axis, call["axes"] or call.numbers(1, ()))),
    "onnx.CumSum": lambda call: map(call.axis, call.numbers(1)),
    "onnx.LpNormalization": lambda call: [call.axis("axis", -1)],
    "onnx.LRN": lambda call: [1],
    "onnx.MeanVarianceNormalization": lambda call: map(call.axis, call["axes"] or (0, 2, 3)),
    "onnx.Tile": lambda call: [axis for axis, n in enumerate(call.numbers(1)) if n != 1],
    "onnx.MatMulInteger": _product_axes,
    "onnx.QLinearMatMul": lambda call: _product_axes(call, 3),
    "onnx.SimplifiedLayerNormalization": _normalized_axes,
    **dict.fromkeys(_names(MICROSOFT, "FusedMatMul MatMulIntegerToFloat"), _product_axes),
    f"{MICROSOFT}.QLinearConcat": lambda call: [call["axis"] % call.result.rank],
    f"{MICROSOFT}.QLinearSoftmax": _softmax_axes,
}
"""Operators that read these axes whole, and treat each position along the others alone."""

_FILTERS = {
    "onnx.AveragePool": None,
    "onnx.ConvInteger": 1,
    "onnx.LpPool": None,
    "onnx.QLinearConv": 3,
    f"{MICROSOFT}.FusedConv": 1,
    f"{MICROSOFT}.NhwcMaxPool": None,
    f"{MICROSOFT}.QLinearAveragePool": None,
    f"{MICROSOFT}.QLinearConv": 3,
}
"""Sliding windows, and which operand is the filter."""


@attrs.frozen
class OnnxLanes(OnnxOp):
    """An opaque ONNX operator that reads the axes `whole` whole, or none: then it broadcasts."""

    whole: tuple[int, ...] = ()

    def _maps(self, inputs: Inputs) -> list[Abstract]:
        """The operands, with a scalar for each that only holds settings."""
        result = as_tensor(self.result)
        scalar = AbstractTensor(result.dtype, ())
        tensors = [x if isinstance(x, AbstractTensor) else scalar for x in inputs]
        return [x if not self.whole or x.rank == result.rank else scalar for x in tensors]

    def infer(self, inputs: Inputs) -> Abstract:
        result = as_tensor(self.result)
        shapes = [as_tensor(x).dims for x in self._maps(inputs)]
        lanes = [tuple(1 if a in self.whole else n for a, n in enumerate(s)) for s in shapes]
        dims = broadcast(lanes)
        require(len(dims) == result.rank, f"takes operands of rank {result.rank}")
        sizes = (result.dims[axis] if axis in self.whole else n for axis, n in enumerate(dims))
        return AbstractTensor(result.dtype, tuple(sizes))

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        if axis in self.whole:
            raise Refusal(f"{self.type_name} reads the whole of axis {axis}")
        return Piece(self, broadcast_needs(axis, lo, hi, self._maps(inputs), output.rank), lo, hi)

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        return as_tensor(output).numel


@attrs.frozen
class OnnxCollapse(OnnxLanes):
    """An opaque ONNX operator whose result lacks the axes `whole` of its first operand."""

    def _kept(self, inputs: Inputs) -> list[int]:
        return [axis for axis in range(as_tensor(inputs[0]).rank) if axis not in self.whole]

    def infer(self, inputs: Inputs) -> Abstract:
        x, result = as_tensor(inputs[0]), as_tensor(self.result)
        return AbstractTensor(result.dtype, tuple(x.dims[axis] for axis in self._kept(inputs)))

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        return passed_through(self, self._kept(inputs)[axis], lo, hi, inputs)


@attrs.frozen
class OnnxWindow(OnnxOp):
    """An opaque ONNX operator that slides a `window` of taps over its first operand."""

    window: tuple[int, ...] = ()

    @property
    def channel_axis(self) -> int:
        return len(self.window) + 1 if self.has_channels_last else 1

    @property
    def _spatial(self) -> list[int]:
        return [axis for axis in range(1, len(self.window) + 2) if axis != self.channel_axis]

    def _along(self, axis: int) -> tuple[int, int, int, tuple[int, int]]:
        """The kernel, the stride, the dilation and the padding."""
        ones, i = (1,) * len(self.window), self._spatial.index(axis)
        stride, dilation = (self.get(name) or ones for name in ("strides", "dilations"))
        return self.window[i], stride[i], dilation[i], paired(self.get("pads"))[i]

    def infer(self, inputs: Inputs) -> Abstract:
        x, result = as_tensor(inputs[0]), as_tensor(self.result)
        require(x.rank == result.rank == len(self.window) + 2, "needs a window for each axis")
        dims = [x.dims[0], *(slid(x.dims[axis], *self._along(axis)) for axis in self._spatial)]
        dims.insert(self.channel_axis, result.dims[self.channel_axis])
        return AbstractTensor(result.dtype, tuple(dims))

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        others: list[Need | None] = [None] * (len(inputs) - 1)
        if self.op_type == "FusedConv" and isinstance(inputs[-1], AbstractTensor) and others[2:]:
            others[2] = Need(axis, lo, hi)  # a map that it adds to its result
        if axis == 0:
            return Piece(self, (Need(axis, lo, hi), *others), lo, hi)
        if axis == self.channel_axis:
            raise Refusal(f"{self.type_name} reads the whole of axis {axis}")
        kernel, stride, dilation, (before, _) = self._along(axis)
        rows = under_window(lo, hi, kernel, stride, dilation, before)
        need, pads = clipped(axis, rows.start, rows.stop, extent(inputs[0], axis))
        attributes = _padded(self, put(paired(self.get("pads")), self._spatial.index(axis), pads))
        return Piece(attrs.evolve(self, attributes=attributes), (need, *others), lo, hi, stride)

    def named_axes(self, output: AbstractTensor) -> dict[str, int]:
        return {"N": 0} | dict(zip("WHD", reversed(self._spatial), strict=False))

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        y, place = as_tensor(output), _FILTERS.get(self.type_name)
        return (
            y.numel if place is None else 2 * y.numel * as_tensor(inputs[place]).resized(0, 1).numel
        )


def localized(node: CNode) -> CNode | None:
    """The node with a region rule, if it is foreign and ONNX's definition gives it one."""
    op = node.callee
    if type(op) is not OnnxOp or not isinstance(node.abstract, AbstractTensor):
        return None
    call = SourceCall(attrs.evolve(op, result=node.abstract), node.args, CNode)
    is_old = not op.domain and op.version < _OLDEST_OPSET
    if is_old or not all(isinstance(x.abstract, AbstractTensor) for x in call.given):
        return None
    # Nothing has checked the node. A malformed one stays as it is, for its runtime to report.
    with contextlib.suppress(ShapeError, LookupError, TypeError, ValueError, ZeroDivisionError):
        local = _local(call)
        if local and compatible(local.infer([x.abstract for x in node.args]), node.abstract):
            return node.like(local, node.args, node.abstract)
    return None


def _local(call: OnnxCall) -> OnnxOp | None:
    name = call.op.type_name
    if name in _ELEMENTWISE or (name in _QUANTIZING and call.args[1].tensor.numel == 1):
        return OnnxLanes(**_fields(call, ()))
    if name in _WHOLE_AXES:
        whole = tuple(sorted(_WHOLE_AXES[name](call)))
        rank = max(x.tensor.rank for x in call.given) if "Concat" in name else call.x.tensor.rank
        if whole and call.result.rank == rank - len(whole):
            return OnnxCollapse(**_fields(call, ()), whole=whole)
        require(whole and rank == call.result.rank, "moves its axes")
        return OnnxLanes(**_fields(call, whole), whole=whole)
    return _window(call) if name in _FILTERS else None


def _window(call: OnnxCall) -> OnnxWindow:
    place = _FILTERS[call.op.type_name]
    kernel = call["kernel_shape"] if place is None else call.args[place].tensor.sizes[2:]
    require(not call["ceil_mode"] and not call.op.has_disputed_extents, "has another window")
    first, channels = (1, len(kernel) + 1) if call.op.has_channels_last else (2, 1)
    pads, dilation = pads_of(call, kernel, first), window_of(call, len(kernel))[1]
    for pair, size, step in zip(pads, kernel, dilation, strict=True):
        require(0 <= min(pair) <= max(pair) <= step * (size - 1), "a window is all padding")
    op = OnnxWindow(**_fields(call, (channels,)), window=tuple(kernel))
    return attrs.evolve(op, attributes=_padded(op, pads))


def _fields(call: OnnxCall, kept: Container[int]) -> dict[str, Any]:
    """Those of the operator, with only the extents of the axes `kept` in its result."""
    dims = (fixed(n) if axis in kept else None for axis, n in enumerate(call.result.dims))
    result = AbstractTensor(call.result.dtype, tuple(dims))
    return attrs.asdict(call.op, recurse=False) | {"result": result}


def _padded(op: OnnxOp, pads: Iterable[tuple[int, int]]) -> tuple[Attribute, ...]:
    others = (each for each in op.attributes if each.name not in ("pads", "auto_pad"))
    return (*others, Attribute("pads", "ints", tuple(onnx_pads(list(pads)))))
