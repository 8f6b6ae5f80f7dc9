"""Quantizing by a tensor's own range, in nodes that regions can pass through."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from anfopt.ir import AnfNode, CNode, ValueNode
from anfopt.ops import Cast, Op, Pointwise, Quantize, Reduce, Reshape

_TOP = 255
"""The last step of uint8."""


class Range:
    """ONNX's DynamicQuantizeLinear, as two reductions that a sweep gathers and a Quantize. Each
    node is made when it is first asked for, and so joins the region of its reader."""

    def __init__(self, node: CNode) -> None:
        self._node = node

    def _call(self, op: Op, name: str, *args: Any) -> CNode:
        operands = [x if isinstance(x, AnfNode) else ValueNode(x) for x in args]
        node, label = self._node, f"{self._node.name}.{name}"
        return CNode(op, operands, name=label, origins=node.origins, device=node.device)

    def _function(self, name: str) -> Callable[..., CNode]:
        return functools.partial(self._call, Pointwise(name), name)

    def _extreme(self, kind: str) -> CNode:
        (x,) = self._node.args
        found = self._call(Reduce(tuple(range(x.tensor.rank)), kind), kind, x)
        return self._call(Reshape(()), f"{kind}_value", found)

    @functools.cached_property
    def _low(self) -> CNode:
        return self._function("clamp_max")(self._extreme("min"), 0.0)

    @functools.cached_property
    def scale(self) -> CNode:
        f = self._function
        span = f("sub")(f("clamp_min")(self._extreme("max"), 0.0), self._low)
        return f("masked_fill")(f("div")(span, _TOP), f("eq")(span, 0.0), 1.0)

    @functools.cached_property
    def zero(self) -> CNode:
        f = self._function
        steps = f("clamp")(f("neg")(f("div")(self._low, self.scale)), 0.0, float(_TOP))
        return self._call(Cast(torch.uint8), "zero", f("round")(steps))

    def result(self, index: int) -> CNode:
        """The quantized tensor, the scale or the zero point."""
        if index:
            return self.scale if index == 1 else self.zero
        return self._node.like(Quantize(), [self._node.args[0], self.scale, self.zero])
