"""Removes the arithmetic on shapes that exporters leave around dynamic extents."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import ClassVar

import attrs
import torch

from anfopt.analysis.spellings import dtype_of, listed
from anfopt.ir import AnfNode, CNode, Parameter, weight_of
from anfopt.ops import Op
from anfopt.passbase import PassContext, register_pass
from anfopt.pattern import Match, Rule, call, rule

from ..rewriting import RewritePass
from .layouts import reshaped
from .shapes import shapes_of


@register_pass
@attrs.frozen
class FoldShapes(RewritePass):
    """Make constants of the shapes that are known, and compute each of the others once."""

    name: ClassVar[str] = "fold_shapes"

    def rules(self, context: PassContext) -> Sequence[Rule]:
        return [_known_values, _constant_target, _constant_spread]


class _Seen:
    """The first call with each value. Only one that ran earlier can stand for another."""

    def __init__(self, m: Match) -> None:
        self.position = {node: index for index, node in enumerate(m.graph.cnodes())}
        self.first: dict[Hashable, CNode] = {}


@rule(call(Op, where=lambda node: dtype_of(node) in (torch.int64, torch.bool)), "shapes")
def _known_values(m: Match) -> AnfNode | None:
    values, dtype = shapes_of(m).values(m.node), m.node.tensor.dtype
    if values is None or not getattr(m.node.callee, "is_pure", True):
        return None
    if (tensor := shapes_of(m).constant(m.node)) is not None:
        return Parameter.weight("shape", tensor)
    seen, key = m.memo(_Seen), (dtype, values.shape, *values.flat)
    if m.node not in seen.position:
        return None
    first = seen.first.get(key)
    if first is None or not m.uses(first) or seen.position[first] >= seen.position[m.node]:
        seen.first[key] = m.node
        return None
    return first


@rule(call("onnx.Reshape", "x", "target"), "targets of reshapes")
def _constant_target(m: Match) -> AnfNode | None:
    return None if weight_of(m["target"]) else reshaped(m, m["x"], [m.node])


@rule(call("onnx.Expand", "x", "target"), "targets of expands")
def _constant_spread(m: Match) -> AnfNode | None:
    """An extent that the operand has already may as well be 1."""
    shapes = shapes_of(m)
    dims, target = shapes.dims(m["x"]), shapes.values(m["target"])
    if weight_of(m["target"]) or dims is None or target is None:
        return None
    own = ((1,) * target.size + dims)[len(dims) :]
    sizes = [1 if size == has else size for size, has in zip(target.flat, own, strict=True)]
    if not all(isinstance(size, int) for size in sizes):
        return None
    return m.node.like(m.node.callee, [m["x"], listed("shape", sizes)], m.node.abstract)
