"""The largest results of ONNX operators whose shapes depend on the values of their operands."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import torch

from ...analysis.spellings import FEW
from ...ir import (
    Abstract,
    AbstractTensor,
    AbstractTuple,
    AnfNode,
    CNode,
    Dim,
    as_tensor,
    graph_of,
    items_of,
    toposort,
    weight_of,
)
from ...ops import OnnxOp
from ...ops.folding import elements_in, folded
from ...ops.foreign_onnx import MICROSOFT
from .constants import evaluate
from .inference import inferred


def largest(op: OnnxOp, args: Sequence[AnfNode]) -> Abstract:
    """The result where the operands have their largest shapes. Extents with no bound stay open."""
    shapes = _repeated(op, args) if op.op_type == "Loop" else _shapes(op, args)
    if op.domain == MICROSOFT and not op.subgraphs:
        shapes = None
    elif op.domain or (op.subgraphs and shapes is None):
        return op.result
    if shapes is None:  # all other results grow with the operands
        return inferred(op, [_value(arg) for arg in args])
    items = [
        attrs.evolve(item, shape=shape) if isinstance(item, AbstractTensor) else item
        for item, shape in zip(items_of(op.result), shapes, strict=False)
    ]
    return AbstractTuple(tuple(items)) if isinstance(op.result, AbstractTuple) else items[0]


def _value(node: AnfNode) -> AnfNode:
    """A few numbers that constants alone decide, as a weight. Any other node stays."""
    if not isinstance(node, CNode) or elements_in(node.abstract) > FEW:
        return node
    new: dict[AnfNode, AnfNode] = {}
    for each in toposort([node]):
        call = each.like(each.callee, [new.get(arg, arg) for arg in each.args], each.abstract)
        if (value := folded(call, lambda made: elements_in(made) <= FEW, evaluate)) is None:
            return node
        new[each] = value
    return new[node]


def _repeated(op: OnnxOp, args: Sequence[AnfNode]) -> list[tuple[Dim, ...]] | None:
    """Of a Loop whose carried values keep their shapes: those, and a stack of each other output."""
    body, trips = graph_of(args[op.subgraphs.start]), weight_of(args[0])
    assert body is not None
    carried, made = args[2 : op.subgraphs.start], items_of(body.output.abstract)[1:]
    if any(given.abstract != item for given, item in zip(carried, made, strict=False)):
        return None
    count = max(int(trips.load()), 0) if trips else None
    shapes = [as_tensor(item).dims for item in made]
    return [*shapes[: len(carried)], *((count, *shape) for shape in shapes[len(carried) :])]


def _shapes(op: OnnxOp, args: Sequence[AnfNode]) -> list[tuple[Dim, ...]] | None:
    if not args or not isinstance(x := args[0].abstract, AbstractTensor):
        return None
    axis = op.get("axis")
    match op.op_type:
        case "NonZero":
            return [(x.rank, x.numel)]
        case "Slice" | "Split" | "TopK":
            return [x.sizes] * len(items_of(op.result))
        case "Compress" | "Unique" if axis is None:
            return [(x.numel,)] * 4
        case "Compress" | "Unique":
            return [x.sizes, *[(x.sizes[axis],)] * 3]
        case "NonMaxSuppression":
            batch, classes, boxes = args[1].tensor.sizes
            limit = weight_of(args[2]) if len(args) > 2 else None
            each = min(boxes, max(int(limit.load()), 0)) if limit else boxes
            return [(batch * classes * each, 3)]
        case "Resize" if len(args) > 2 and (scales := weight_of(args[2])):
            if scales.abstract.numel == x.rank and not op.get("axes"):  # runtimes round differently
                factors = scales.load().to(torch.float64).tolist()
                return [tuple(math.ceil(n * f) for n, f in zip(x.sizes, factors, strict=True))]
    return None
