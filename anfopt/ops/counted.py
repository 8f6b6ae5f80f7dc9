"""The extents that a source model gives as a number, which its primitives no longer tell."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

from ..ir import AnfNode, CNode, FuncGraph, MakeTuple, ShapeError
from .base import operands_of
from .foreign import Foreign
from .foreign_onnx import OnnxOp
from .interpolate import Resize, aten_axes
from .layout import OPEN_ENDS, Slice, aten_slice, onnx_bounds
from .pool import AvgPool, MaxPool
from .resize import Upsample
from .source import SourceCall

_WORDS = ("slice", "narrow", "split", "chunk", "upsample", "resize", "pool")
"""One of these is in the name of each source operator that may hold such a number."""


def mark_counted(source: CNode, args: Sequence[AnfNode], made: AnfNode) -> None:
    """Note on `made`, which was read from `source`, the axes that have so many rows whatever the
    operand has. A call that changes nothing marks its operand."""
    op, axes = source.callee, dict[int, str]()
    if not isinstance(op, Foreign | OnnxOp):
        return
    if op.domain in ("aten", "") and any(word in op.type_name.lower() for word in _WORDS):
        call: SourceCall[Any] = SourceCall(op, args, source.like)
        with contextlib.suppress(ShapeError, LookupError, TypeError, ValueError):
            axes = dict.fromkeys(_axes(call), call.name)
    for node in operands_of(made, MakeTuple()) or [made]:
        if axes or isinstance(node, CNode):
            node.counted = getattr(node, "counted", {}) | axes


def counted_in(graph: FuncGraph) -> dict[AnfNode, dict[int, str]]:
    """Marks do not outlast a copy or a save: a graph that has lost them counts every node that
    could have had one. One that was built by hand has no source to hide anything."""
    nodes = [*graph.parameters, *graph.cnodes()]
    marked = {node: node.counted for node in nodes if hasattr(node, "counted")}
    return marked or {
        node: dict.fromkeys(_changed_axes(node), node.name)
        for node in graph.cnodes()
        if node.origins and isinstance(node.callee, Slice | Resize | Upsample | AvgPool | MaxPool)
    }


def _few_windows(kernel: Sequence[int], dims: Sequence[object]) -> list[int]:
    """The axes with fewer windows than a window has rows, as an adaptive pool makes them."""
    axes = enumerate(zip(kernel, dims[-len(kernel) :], strict=True), len(dims) - len(kernel))
    return [axis for axis, (k, n) in axes if isinstance(n, int) and n // k < k]


def _changed_axes(node: CNode) -> list[int]:
    if isinstance(node.callee, AvgPool | MaxPool):
        return _few_windows(node.callee.kernel, node.args[0].tensor.dims)
    pairs = zip(node.tensor.dims, node.args[0].tensor.dims, strict=True)
    return [axis for axis, (new, old) in enumerate(pairs) if new != old]


def _axes(call: SourceCall[Any]) -> Iterable[int]:
    name, rank = call.name, call.x.tensor.rank
    if name == "Slice":
        return [axis for axis, start, stop, _ in onnx_bounds(call) if _is_counted(start, stop)]
    if name in ("slice", "slice_copy"):
        rows = aten_slice(call)
        return [call.axis("dim")] * _is_counted(rows.start or 0, rows.stop)
    if name == "Resize":
        return () if call.numbers(2, ()) else map(call.axis, call["axes"] or range(2, rank))
    if "upsample" in name:
        return [axis for axis, (*_, scale) in enumerate(aten_axes(call), 2) if not scale]
    if "adaptive" in name:
        return range(rank - len(call.ints("output_size", int(name[-2]))), rank)
    if "pool" in name.lower():  # ONNX has no adaptive pool: it is written as windows side by side
        kernel = tuple(call["kernel_shape"] or ())
        is_tiled = kernel == tuple(call["strides"] or [1] * len(kernel))
        if not kernel or not is_tiled or any(call["pads"] or ()):
            return ()
        return range(2, rank) if max(kernel) == 1 else _few_windows(kernel, call.x.tensor.dims)
    return [call.axis("axis" if name == "Split" else "dim", 0)]


def _is_counted(start: int, stop: int | None) -> bool:
    return start < 0 or (stop is not None and 0 <= stop < OPEN_ENDS[0])
