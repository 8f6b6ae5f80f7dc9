"""Which values share memory, and which buffers may be overwritten.

The runtime acts on these answers and the memory prediction counts on them.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..ir import (
    AbstractTensor,
    AnfNode,
    CNode,
    FuncGraph,
    Parameter,
    Shares,
    TupleGetItem,
    ValueNode,
    callee_of,
    graph_of,
    weight_of,
)
from ..ops import Loop, Op, Window
from ..ops.base import Layout
from ..ops.composite import Fusion
from ..ops.loop import holds_loop
from ..support.walks import reached

_FARTHEST = 64
"""How many nodes are searched for the origin of a layout."""


def shared(node: AnfNode) -> Sequence[AnfNode]:
    """The operands whose memory the value may lie in."""
    if not isinstance(node, CNode):
        return ()
    return {Shares.FIRST: node.args[:1], Shares.ANY: node.args}.get(_shares(node), ())


def allocates(node: AnfNode) -> bool:
    """Whether the node's result is certainly a new buffer that nothing else points into."""
    if not isinstance(node, CNode):
        return False
    if isinstance(node.callee, TupleGetItem):  # these two make a buffer for each item
        source = callee_of(node.args[0])
        return isinstance(source, Loop) or Fusion.of(source) is not None
    return _shares(node) is Shares.NONE


def _shares(node: CNode) -> Shares:
    op = node.callee
    if isinstance(op, FuncGraph):
        return Shares.NONE if Fusion.of(op) else Shares.ANY
    if op.shares is Shares.FIRST and isinstance(source := node.args[0].abstract, AbstractTensor):
        return Shares.FIRST if source.dtype == node.tensor.dtype else Shares.NONE
    return op.shares


def is_constant(value: AnfNode) -> bool:
    """Whether it is a weight, or only rearranges weights: the runtime computes that once."""
    stack = [value]
    while stack:
        node = stack.pop()
        if isinstance(node, CNode) and isinstance(node.callee, Op) and node.callee.rearranges:
            stack += node.args
        elif not weight_of(node):
            return False
    return True


def is_contiguous(value: AnfNode) -> bool:
    """Whether a tensor certainly lies in row-major order, so that no kernel has to copy it."""
    seen, stack = {value}, [value]
    while stack:
        node = stack.pop()
        op, shape = callee_of(node), getattr(node.abstract, "shape", ())
        layout = op.result_layout if isinstance(op, Op) else Layout.UNKNOWN
        if weight_of(node) or isinstance(node, ValueNode) or layout is Layout.ROW_MAJOR:
            continue
        extents = [axis for axis, extent in enumerate(shape or ()) if extent != 1]
        if len(extents) < 2 and (node is not value or allocates(node)):
            continue  # a vector has one layout, and passes none on
        if layout is Layout.MAY_BE_CHANNELS_LAST and 1 not in extents:
            continue  # with one channel, channels-last is the same
        if not isinstance(node, CNode) or layout is not Layout.KEPT or len(seen) > _FARTHEST:
            return False
        stack += (arg for arg in node.args if arg not in seen)
        seen.update(node.args)
    return True


class Storage:
    """The sharing and the lifetimes of the values in one graph."""

    def __init__(self, graph: FuncGraph) -> None:
        self.parameters, self.order = graph.parameters, graph.cnodes()
        self.outputs: dict[AnfNode, int] = {}
        """The first place of each."""
        for place, output in enumerate(graph.outputs):
            self.outputs.setdefault(output, place)
        self.users: dict[AnfNode, list[CNode]] = {}
        self._items: dict[tuple[AnfNode, int], int] = {}
        calls = (*self.order, graph.return_node)
        for node in calls:
            for arg in node.args:
                self.users.setdefault(arg, []).append(node)
            if isinstance(op := node.callee, TupleGetItem):
                key = node.args[0], op.index
                self._items[key] = self._items.get(key, 0) + 1
        ends: dict[AnfNode, int] = {}
        for place, node in reversed(list(enumerate(calls))):
            for arg in node.args:
                ends.setdefault(arg, place)
            for arg in () if allocates(node) else shared(node):
                ends[arg] = max(ends[arg], ends.get(node, place))
        self.last: dict[AnfNode, CNode] = {
            node: calls[ends[node]] for node in (*graph.parameters, *self.order) if node in ends
        }
        """For a buffer, the last call that reads it, directly or through a view."""

    def is_spent(self, arg: AnfNode, node: CNode) -> bool:
        """Whether `node` may overwrite `arg`: it owns the buffer, and nothing else will read it."""
        if not isinstance(arg, CNode) or not allocates(arg) or self.last[arg] is not node:
            return False
        if is_constant(arg):  # it serves every call
            return False
        if isinstance(op := arg.callee, TupleGetItem) and (
            self._items[arg.args[0], op.index] > 1
            or not all(isinstance(user.callee, TupleGetItem) for user in self.users[arg.args[0]])
        ):
            return False
        # Devices run concurrently, so only a reader on the same one is sure to have finished.
        return all(
            user.device == node.device and (user is node or allocates(user))
            for user in self.users[arg]
        )

    def overwritten(self, node: CNode) -> int | None:
        """The operand whose buffer the node puts its result in."""
        op, result = node.callee, node.abstract
        if isinstance(op, Op) and isinstance(result, AbstractTensor) and result.is_static:
            for index, arg in enumerate(node.args):
                if arg.abstract == result and op.can_overwrite(index) and self.is_spent(arg, node):
                    return index
        return None

    def returned(self, loop: CNode) -> dict[int, int]:
        """For the results of a Loop that the graph returns, their places among its outputs."""
        return {
            user.callee.index: self.outputs[user]
            for user in self.users[loop]
            if user in self.outputs and isinstance(user.callee, TupleGetItem)
        }

    def recycled(self, node: CNode) -> dict[int, int]:
        """For results of a Loop, a source whose rows they can replace as it is consumed."""
        loop = node.callee
        assert isinstance(loop, Loop)
        sources = node.args[loop.body_count :]
        found: dict[int, int] = {}
        for index, result in enumerate(loop.results):
            for number, source in enumerate(sources):
                if (
                    source.abstract == result
                    and result.is_static
                    and index not in found
                    and number not in found.values()
                    and sources.count(source) == 1
                    and index not in (*self.returned(node), *loop.host)
                    and not is_parked(source)
                    and self.is_spent(source, node)
                    and _reads_ahead(node, loop, number, index)
                ):
                    found[index] = number
        return found


def is_parked(node: AnfNode) -> bool:
    """Whether the node is a result that its Loop leaves in host memory."""
    item = callee_of(node)
    if not isinstance(node, CNode) or not isinstance(item, TupleGetItem):
        return False
    loop = callee_of(node.args[0])
    return isinstance(loop, Loop) and item.index in loop.host


def _reads_ahead(node: CNode, loop: Loop, source: int, result: int) -> bool:
    """Whether no step reads, or holds a view of, rows of the source that the result has reached."""
    axis, written = loop.axes[result], 0
    for stage in loop.stages:
        body = graph_of(node.args[stage.body])
        assert body is not None
        if holds_loop(body):
            return False  # it writes while the step still reads
        rows = 0
        if result in stage.writes:
            rows = strip_rows(body, stage.writes.index(result), axis)
        parameters = body.parameters[len(body.parameters) - len(stage.windows) :]
        pairs: list[tuple[Window, Parameter]] = list(zip(stage.windows, parameters, strict=True))
        viewed = reached(body.output, shared)
        for window, parameter in pairs:
            if window.source == source and (
                window.axis != axis
                or parameter in viewed
                or window.start < written
                or window.start + (stage.count - 1) * (window.stride - rows) < written
            ):
                return False
        written += stage.count * rows
    return True


def strip_rows(body: FuncGraph, index: int, axis: int) -> int:
    """How many rows strip `index` of a step has."""
    return int(body.output.abstract.items[index].sizes[axis])  # type: ignore[attr-defined]
