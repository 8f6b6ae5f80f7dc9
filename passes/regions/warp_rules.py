"""Which foreign operators a `Warper` can spell, and with what amounts."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeGuard

from anfopt.analysis.shapes import Shapes
from anfopt.ir import AnfNode, CNode, Extent, FuncGraph, ShapeError, compatible
from anfopt.ir.size import greatest, least
from anfopt.ops import Conv, Foreign, MaxPool, OnnxOp, Pad, Resize
from anfopt.ops.base import fixed, require
from anfopt.ops.interpolate import aten_axes, onnx_settings, torch_settings
from anfopt.ops.layout import OPEN_ENDS
from anfopt.ops.measures import Measures
from anfopt.ops.pad import MODES_OF_ATEN, MODES_OF_ONNX
from anfopt.ops.sampling import COORDINATES, Sampler
from anfopt.ops.source import SourceCall
from anfopt.ops.window import halves, window_of
from anfopt.support.walks import reached

from .emit import Made
from .respell import copied
from .warping import Warper

Call: TypeAlias = SourceCall[Any]

_SMALL = range(1, 2048)
"""Extents at which a bound may still lie beyond the tensor."""


def warped(
    source: FuncGraph, may_change: Callable[[CNode], bool] = lambda node: True
) -> tuple[FuncGraph, dict[CNode, CNode]]:
    """A copy in which open loops can cut more, and for each of its nodes but the tables the one
    that it came from."""
    made: Made = {}
    origin: dict[CNode, CNode] = {}
    warper = Warper(measures := Measures(), Shapes(source))
    for parameter in source.parameters:
        measures.note(parameter)
    for node in source.cnodes():
        warper.source = copy = copied(node, made)
        made[node] = result = (_spelt(copy, warper) if may_change(node) else None) or copy
        measures.note(result)
        origin |= dict.fromkeys(_made_since(copy, result), node)
    output = made.get(source.output, source.output)
    streamed = {new: old for new, old in origin.items() if new not in warper.tables}
    return FuncGraph(source.name, source.parameters, output, source.attrs), streamed


def _made_since(first: CNode, result: AnfNode) -> list[CNode]:
    """Those of the nodes that lead to `result` which are no older than `first`."""

    def is_new(node: AnfNode) -> TypeGuard[CNode]:
        return isinstance(node, CNode) and node.serial >= first.serial

    return list(filter(is_new, reached(result, lambda node: node.args if is_new(node) else ())))


def _spelt(node: CNode, warper: Warper) -> AnfNode | None:
    op = node.callee
    if not isinstance(op, Foreign | OnnxOp) or op.domain not in ("", "aten"):
        return None
    call: Call = SourceCall(op, node.args, warper.emit)
    # ONNX files can be malformed in ways that no check has seen.
    with contextlib.suppress(ShapeError, LookupError, TypeError, ValueError):
        require(node.tensor.rank > 2 and node.tensor.dtype.is_floating_point, "is no feature map")
        found = _RULES[call.name](call, warper)
        if found is not call.x and compatible(found.abstract, node.abstract):
            pairs = zip(node.tensor.dims, found.tensor.dims, strict=True)
            for name, size in pairs:
                warper.measures.equate(name, size)
            found.abstract = node.abstract
            return found
    return None


def _padded(
    x: AnfNode, pads: Iterable[tuple[int, Extent, Extent]], mode: str, value: float, warper: Warper
) -> AnfNode:
    """`pads` are an axis, and what comes before and after."""
    require(mode != "circular", "wraps around")
    for axis, before, after in pads:
        if isinstance(before, int) and isinstance(after, int):
            later = [(0, 0)] * (x.tensor.rank - axis - 1)
            x = (
                warper.emit(Pad(((before, after), *later), value, mode), x)
                if before or after
                else x
            )
            continue
        if mode != "constant":  # runtimes disagree on whether a crop comes first
            require(min(map(min, warper.sampled(before, after))) >= 0, "crops")
        x = warper.placed(x, axis, before, _extent(x, axis) + before + after, mode, value)
    return x


def _aten_pad(call: Call, warper: Warper) -> AnfNode:
    amounts = [n for item in call["pad"] or call["padding"] for n in warper.extents(item)]
    mode = call["mode"] or MODES_OF_ATEN.get(call.name.partition("_")[0], "constant")
    axes = reversed(range(call.x.tensor.rank))
    pads = zip(axes, amounts[::2], amounts[1::2], strict=False)
    return _padded(call.x, pads, mode, float((mode == "constant" and call["value"]) or 0), warper)


def _onnx_pad(call: Call, warper: Warper) -> AnfNode:
    amounts, mode = warper.extents(call.args[1]), MODES_OF_ONNX[call.get("mode", "constant")]
    axes = map(call.axis, call.numbers(3, range(call.x.tensor.rank)))
    half = len(amounts) // 2
    (value,) = (mode == "constant" and call.numbers(2)) or [0]
    pads = zip(axes, amounts[:half], amounts[half:], strict=True)
    return _padded(call.x, pads, mode, float(value), warper)


def _cut(x: AnfNode, axis: int, start: Extent, stop: Extent, warper: Warper) -> AnfNode:
    """Rows as Python slices them. A bound that is computed must never be negative."""
    size = _extent(x, axis)

    def row(bound: Extent) -> Extent:
        if isinstance(bound, int):
            if bound < 0:
                return greatest(size + bound, 0)
            return size if bound >= OPEN_ENDS[0] else bound and least(bound, size)
        cases = [(n, rows) for n, rows in warper.sampled(bound, size, at=[_SMALL]) if rows > 0]
        require(all(n >= 0 for n, _ in cases), "may count from the end")
        return bound if all(n <= rows for n, rows in cases) else least(bound, size)

    first, last = row(start), row(stop)
    return warper.placed(x, axis, -first, greatest(last - first, 0) if first else last)


def _aten_slice(call: Call, warper: Warper) -> AnfNode:
    (start,) = warper.extents(call["start"] or 0)
    if call.name == "narrow":
        return _cut(
            call.x, call.axis("dim"), start, start + warper.extents(call["length"])[0], warper
        )
    require(call["step"] == 1, "skips rows")
    (stop,) = warper.extents(OPEN_ENDS[0] if call["end"] is None else call["end"])
    return _cut(call.x, call.axis("dim"), start, stop, warper)


def _onnx_slice(call: Call, warper: Warper) -> AnfNode:
    x, starts, stops = call.x, warper.extents(call.args[1]), warper.extents(call.args[2])
    require(set(call.numbers(4, [1])) == {1}, "skips rows")
    for axis, start, stop in zip(call.numbers(3, range(len(starts))), starts, stops, strict=True):
        x = _cut(x, call.axis(axis), start, stop, warper)
    return x


def _resized(call: Call, scales: list[Any], how: Sampler, warper: Warper) -> AnfNode:
    """The last axis first: it is the slowest to gather, and the tensor is still small."""
    x = call.x
    require(x.tensor.dtype.is_floating_point and how.coordinates in COORDINATES, "has no table")
    for axis, scale in reversed(list(enumerate(scales, 2))):
        scale = None if how.coordinates == "align_corners" else scale
        x = warper.resized(x, axis, call.result.dims[axis], how, scale)
    return x


def _aten_resize(call: Call, warper: Warper) -> AnfNode:
    how = Sampler((), *torch_settings(call.name, call["align_corners"]))
    return _resized(call, [scale for _, _, scale in aten_axes(call)], how, warper)


def _onnx_resize(call: Call, warper: Warper) -> AnfNode:
    scales, mode, coordinates, rounding = onnx_settings(call)
    how = Sampler((), mode, coordinates, rounding, call.get("cubic_coeff_a", -0.75), True)
    return _resized(call, [scales.get(i) for i in range(2, call.x.tensor.rank)], how, warper)


def _same_padding(call: Call, warper: Warper) -> AnfNode:
    """`auto_pad` with a stride pads by what the stride leaves over."""
    is_conv = call.name == "Conv"
    kernel = call.args[1].tensor.sizes[2:] if is_conv else tuple(map(fixed, call["kernel_shape"]))
    stride, dilation, mode = window_of(call, len(kernel))
    require(mode.startswith("SAME") and (is_conv or max(dilation) == 1), "pads otherwise")
    pads = []
    for axis, (k, s, d) in enumerate(zip(kernel, stride, dilation, strict=True), 2):
        reach = d * (k - 1)
        require(reach + is_conv >= s - 1, "runtimes disagree on padding that would be negative")
        total = reach - (_extent(call.x, axis) - 1) % s
        if reach < s - 1:
            total = reach and greatest(total, 0)
        pads.append((axis, *halves(total, mode)))
    x, none = _padded(call.x, pads, "constant", 0 if is_conv else -math.inf, warper), ((0, 0),)
    if not is_conv:
        return warper.emit(MaxPool(kernel, stride, none * len(kernel)), x)
    op = Conv(stride, none * len(kernel), dilation, call.get("group", 1))
    return warper.emit(op, x, *call.given[1:])


def _extent(x: AnfNode, axis: int) -> Extent:
    size = x.tensor.dims[axis]
    if size is None:
        raise ShapeError("an extent is unknown")
    return size


def _named(names: Iterable[str]) -> list[str]:
    return [name.format(n=n) for name in names for n in (1, 2, 3)]


_RULES: dict[str, Callable[[Call, Warper], AnfNode]] = {
    **dict.fromkeys(_named(Pad.aten_names), _aten_pad),
    **dict.fromkeys(_named(Resize.aten_names), _aten_resize),
    "slice": _aten_slice,
    "narrow": _aten_slice,
    "Pad": _onnx_pad,
    "Slice": _onnx_slice,
    "Resize": _onnx_resize,
    "Conv": _same_padding,
    "MaxPool": _same_padding,
}
