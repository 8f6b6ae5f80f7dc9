"""Removes operators that return their operand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import attrs
import torch

from anfopt.analysis import spellings as spelled
from anfopt.analysis.spellings import ARITHMETIC, CASTS, CONCATS, PERMUTES, RESHAPES, dtype_of
from anfopt.ir import AnfNode, CNode, TupleGetItem
from anfopt.ops import Expand, Foreign, Pad, Pointwise, Slice, Upsample
from anfopt.ops.foreign_onnx import OnnxOp
from anfopt.passbase import PassContext, register_pass
from anfopt.pattern import Match, Rule, call, const, either, rule

from ..rewriting import RewritePass
from .shapes import shapes_of

_MOST = 1 << 16
"""A larger weight is not loaded to see whether it is all ones or zeros."""

# Each type, and the others that hold all of its values.
_WIDER = {
    torch.bool: (torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32),
    torch.int8: (torch.int16, torch.int32, torch.int64),
    torch.uint8: (torch.int16, torch.int32, torch.int64),
    torch.int16: (torch.int32, torch.int64),
    torch.int32: (torch.int64,),
    torch.float16: (torch.float32, torch.float64),
    torch.bfloat16: (torch.float32, torch.float64),
    torch.float32: (torch.float64,),
}


@register_pass
@attrs.frozen
class RemoveIdentities(RewritePass):
    """Remove dropout, and casts, slices, pads, reshapes and arithmetic that change nothing."""

    name: ClassVar[str] = "remove_identities"
    reads_weights: ClassVar[bool] = True

    def rules(self, context: PassContext) -> Sequence[Rule]:
        return [_copy, _dropout, _cast, _round_trip, _same_shape, _pad, _transpose, _neutral]


def _has_shape_of(m: Match, x: AnfNode) -> bool:
    dims = shapes_of(m).dims(x)
    return dims is not None and dims == shapes_of(m).dims(m.node)


@rule(call(("onnx.Identity", "onnx.Sum", "onnx.Max", "onnx.Min", *CONCATS), "x"), "identities")
def _copy(m: Match) -> AnfNode | None:
    return m["x"]


_DROPOUT = call("onnx.Dropout", "x", ..., name="dropout")


@rule(either(_DROPOUT, call(TupleGetItem, _DROPOUT)), "dropouts")
def _dropout(m: Match) -> AnfNode | None:
    training = spelled.operand(m.call("dropout"), 2)
    value = spelled.constant(training, 1)
    is_off = training is None or (value is not None and not value.any())
    return m["x"] if is_off and getattr(m.node.callee, "index", 0) == 0 else None


@rule(call(CASTS, "x", ...), "casts")
def _cast(m: Match) -> AnfNode | None:
    return m["x"] if dtype_of(m.node) is not None and dtype_of(m.node) == dtype_of(m["x"]) else None


@rule(call(CASTS, call(CASTS, "x", ..., name="wide"), ...), "casts")
def _round_trip(m: Match) -> AnfNode | None:
    own = dtype_of(m["x"])
    exact = (
        own is not None and own == dtype_of(m.node) and dtype_of(m["wide"]) in _WIDER.get(own, ())
    )
    return m["x"] if exact else None


_RESIZING: spelled.Kinds = (
    Slice,
    Expand,
    Upsample,
    "onnx.Slice",
    "onnx.Expand",
    "onnx.Tile",
    "aten.expand",
)


@rule(call((*RESHAPES, *_RESIZING), "x", ...), "reshapes, slices and expands")
def _same_shape(m: Match) -> AnfNode | None:
    if m.node.type_name == "onnx.Slice":
        steps = spelled.integers(m.node, "steps", 4, ())
        if steps is None or min(steps, default=1) < 0:
            return None
    return m["x"] if _has_shape_of(m, m["x"]) else None


@rule(call((Pad, "onnx.Pad"), "x", ...), "pads")
def _pad(m: Match) -> AnfNode | None:
    op = m.node.callee
    pads = sum(op.pads, ()) if isinstance(op, Pad) else spelled.integers(m.node, "pads", 1)
    return m["x"] if pads is not None and not any(pads) else None


@rule(call(PERMUTES, "x"), "transposes")
def _transpose(m: Match) -> AnfNode | None:
    order = spelled.order_of(m.node)
    return m["x"] if order is not None and order == tuple(range(len(order))) else None


@rule(call(ARITHMETIC, "x", const("c"), commutes=True), "arithmetic")
def _neutral(m: Match) -> AnfNode | None:
    name, x = spelled.function_of(m.node), m["x"]
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}.get(name or "")
    if neutral is None or (x is not m.node.args[0] and name not in ("add", "mul")):
        return None
    value, dtype = spelled.constant(m["c"], _MOST), dtype_of(x)
    if value is None or dtype is None or dtype.is_complex or not (value == neutral).all():
        return None
    if value.ndim and not _has_shape_of(m, x):
        return None
    if dtype.is_floating_point and not neutral:
        exact = (value.double().signbit() == (name == "add")).all()
        if not exact and m.node not in m.memo(_blind_to_signed_zero):
            return None
    return x


def _blind_to_signed_zero(m: Match) -> set[AnfNode]:
    """The calls whose -0.0 could be 0.0 with no other change to an output. Adding 0.0 turns the
    one into the other, which a division or an angle further on would notice."""
    nodes = m.graph.cnodes()
    noticed: set[AnfNode] = set() if m.graph is m.editor.manager.root else {m.graph.output}
    for node in reversed(nodes):
        noticed.update(node.args if node in noticed else _sign_readers(node))
    return {node for node in nodes if node not in noticed}


def _sign_readers(node: CNode) -> Sequence[AnfNode]:
    op, name = node.callee, spelled.function_of(node)
    if name == "div":
        return node.args[1:]
    if isinstance(op, Pointwise):
        poles = ("div", "addcdiv", "floor_divide", "reciprocal", "rsqrt", "pow", "atan2")
        return node.args if op.fn in poles else ()
    if isinstance(op, OnnxOp):
        plain = not op.domain and not op.subgraphs
        return () if plain and op.op_type not in ("Pow", "Reciprocal", "BitCast") else node.args
    is_opaque = isinstance(op, Foreign) or node.type_name in ("Call", "Loop")
    return node.args if is_opaque else ()
