"""Composites: graphs that are called as one kernel."""

from __future__ import annotations

import math

import attrs

from ..ir import AnfNode, CNode, FuncGraph, MakeTuple, Parameter, ValueNode, callee_of
from .atomic import assignments
from .formulas import formula, is_storable
from .statistics import Reduce, accumulator

COMPOSITE_TYPE = "composite_type"
"""The key in a composite's attrs. Its value is one of the next two."""
FUSED, ATOMIC_CLEAN = "fused", "atomic_clean"

BLOCK = 1 << 20
"""The elements that a kernel takes at a time on the CPU."""


def is_sum(node: AnfNode) -> bool:
    """Whether the node is a ReduceSum of floats, or a mean, which is one with a divisor."""
    op = callee_of(node)
    adds = isinstance(op, Reduce) and op.kind in ("sum", "mean")
    return adds and node.tensor.dtype.is_floating_point


def as_sum(node: CNode) -> Reduce:
    op = node.callee
    assert isinstance(op, Reduce)
    if op.kind == "sum":
        return op
    return Reduce(op.axes, divisor=math.prod(node.args[0].tensor.sizes[a] for a in op.axes))


def space_of(node: CNode) -> tuple[int, ...] | None:
    """The shape that a kernel iterates over to compute `node`; None if no kernel can."""
    if is_sum(node):
        return node.args[0].tensor.sizes if is_storable(node.args[0]) else None
    return node.tensor.sizes if formula(node) and node.tensor.rank else None


@attrs.frozen
class Fusion:
    """A composite that one kernel computes over `shape`: pointwise steps, and sums over `axes`."""

    graph: FuncGraph
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    steps: tuple[CNode, ...]
    outputs: tuple[AnfNode, ...]
    """Each is a step, and is returned in a new buffer."""
    is_tuple: bool
    added: tuple[tuple[Parameter, AnfNode], ...]
    """Buffers, and what is added into each."""

    @classmethod
    def of(cls, callee: object) -> Fusion | None:
        """None for anything but a composite of this form; other graphs are ordinary calls."""
        if not isinstance(callee, FuncGraph) or callee.attrs.get(COMPOSITE_TYPE) != FUSED:
            return None
        assigns, result = assignments(callee), callee.output
        frame: list[AnfNode] = [*assigns]
        if assigns and isinstance(result, CNode):
            frame.append(result)
            result = result.args[0]
        outputs: tuple[AnfNode, ...] = (result,)
        if isinstance(result, CNode) and isinstance(result.callee, MakeTuple):
            frame.append(result)
            outputs = result.args
        steps = [node for node in callee.cnodes() if node not in frame]
        added = [(b, v) for b, v in (each.args for each in assigns) if isinstance(b, Parameter)]
        buffers = {buffer for buffer, _ in added}
        readable = {*callee.parameters, *(n for n in steps if not is_sum(n))} - buffers
        values = [*outputs, *(value for _, value in added)]
        spaces = {space_of(node) for node in steps}
        spaces |= {value.tensor.sizes for _, value in added if value in readable}
        axes = {as_sum(node).axes for node in steps if is_sum(node)} if all(spaces) else set()
        sound = (
            len(spaces) == 1
            and len(axes) <= 1
            and len(buffers) == len(assigns)
            and buffers <= set(callee.parameters)
            and len(set(values)) == len(values)
            and set(outputs) <= set(steps)
            and all(map(is_storable, callee.parameters))
            and all(a in readable or isinstance(a, ValueNode) for n in steps for a in n.args)
            and all(value in readable or _is_plain_sum(value) for _, value in added)
            and all(b.tensor.dtype == accumulator(b.tensor.dtype) for b in buffers)
        )
        if not sound or not (shape := spaces.pop()):
            return None
        reduced = tuple(sorted(axes.pop())) if axes else ()
        return cls(callee, shape, reduced, tuple(steps), outputs, result in frame, tuple(added))

    @property
    def is_atomic(self) -> bool:
        """Whether its parts may run in any order, each adding into the buffers."""
        marked = all(as_sum(n).enable_atomic_add for n in self.steps if is_sum(n))
        return bool(self.added) and marked and not any(map(is_sum, self.outputs))

    @property
    def block_bytes(self) -> int:
        """The most that the CPU holds beside the results: wide sums, and values of one block."""
        last: dict[AnfNode, CNode] = {arg: node for node in self.steps for arg in node.args}
        live = most = 0
        for node in self.steps:
            size = max(n.tensor.dtype.itemsize for n in (node, *node.args) if is_storable(n))
            most = max(most, live + size)
            live += 0 if is_sum(node) or node not in last else node.tensor.dtype.itemsize
            made = (arg for arg in set(node.args) if isinstance(arg, CNode) and last[arg] is node)
            live -= sum(arg.tensor.dtype.itemsize for arg in made)
        return most * min(BLOCK, math.prod(self.shape)) + sum(
            node.tensor.numel * wide.itemsize
            for node in self.steps
            if is_sum(node)
            and (wide := accumulator(node.args[0].tensor.dtype)) != node.tensor.dtype
        )


def _is_plain_sum(node: AnfNode) -> bool:
    if not isinstance(node, CNode) or not is_sum(node):
        return False
    return not as_sum(node).divisor and node.tensor.dtype == accumulator(node.args[0].tensor.dtype)
