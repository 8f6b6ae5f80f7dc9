"""Which tensors of a run on files lie in one, and which boxes of them a planned graph reads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

from ..ir import (
    AbstractTensor,
    AnfNode,
    CNode,
    FuncGraph,
    MakeTuple,
    Parameter,
    Return,
    TupleGetItem,
    callee_of,
    graph_of,
    weight_of,
)
from ..ops import Loop, Slice
from ..ops.base import put
from ..ops.loop import holds_loop
from .storage import Storage, is_parked

Box: TypeAlias = tuple[slice, ...]


def is_input(node: AnfNode) -> bool:
    is_tensor = isinstance(node.abstract, AbstractTensor)
    return isinstance(node, Parameter) and is_tensor and not weight_of(node)


def is_streamed(node: AnfNode) -> bool:
    """Whether a loop makes it, strip by strip."""
    if not isinstance(node, CNode) or not isinstance(node.callee, TupleGetItem):
        return False
    return isinstance(callee_of(node.args[0]), Loop)


def is_filed(node: AnfNode, storage: Storage) -> bool:
    """An input, a parked tensor, a streamed output, or rows of one of those."""
    while isinstance(node, CNode) and _is_narrowing(node):
        node = node.args[0]
    return is_input(node) or is_parked(node) or (node in storage.outputs and is_streamed(node))


def loads_whole(node: CNode, storage: Storage) -> bool:
    """Whether the node needs in memory all of each operand that lies in a file."""
    if isinstance(node.callee, MakeTuple):
        return not all(isinstance(user.callee, Return) for user in storage.users[node])
    return not (isinstance(node.callee, Loop | Return) or _is_narrowing(node))


def _is_narrowing(node: CNode) -> bool:
    return isinstance(op := node.callee, Slice) and op.step == 1


def walks(storage: Storage, node: AnfNode) -> Iterator[tuple[Box, int | None]]:
    """The boxes of `node` that are read, each with the axis that its innermost loop follows."""
    return _walks(storage, node, tuple(slice(0, size) for size in node.tensor.sizes), {})


def _walks(
    storage: Storage, node: AnfNode, box: Box, inner: dict[FuncGraph, Storage]
) -> Iterator[tuple[Box, int | None]]:
    users = dict.fromkeys(storage.users.get(node, ()))
    if any(loads_whole(user, storage) for user in users):
        yield box, None
    for user in users:
        if isinstance(op := user.callee, Slice) and _is_narrowing(user):
            yield from _walks(storage, user, _rows(box, op.axis, op.start, op.stop), inner)
        elif isinstance(op, Loop):
            yield from _in_loop(user, op, node, box, inner)


def _in_loop(
    user: CNode, loop: Loop, node: AnfNode, box: Box, inner: dict[FuncGraph, Storage]
) -> Iterator[tuple[Box, int | None]]:
    ends: dict[int, tuple[int, int]] = {}
    for stage in loop.stages:
        body = graph_of(user.args[stage.body])
        assert body is not None
        is_nested = holds_loop(body)
        for parameter, w in zip(reversed(body.parameters), reversed(stage.windows), strict=False):
            if user.args[loop.body_count + w.source] is not node:
                continue
            if w.axis is not None and not is_nested:
                start, stop = w.start, w.start + (stage.count - 1) * w.stride + w.size
                lo, hi = ends.get(w.axis, (start, stop))
                ends[w.axis] = min(lo, start), max(hi, stop)
                continue
            if is_nested and body not in inner:
                inner[body] = Storage(body)
            for start in (w.start + step * w.stride for step in range(stage.count)):
                part = box if w.axis is None else _rows(box, w.axis, start, start + w.size)
                yield from (
                    _walks(inner[body], parameter, part, inner) if is_nested else [(part, None)]
                )
    for axis, (lo, hi) in ends.items():
        yield _rows(box, axis, lo, hi), axis


def _rows(box: Box, axis: int, lo: int, hi: int) -> Box:
    return put(box, axis, slice(box[axis].start + lo, box[axis].start + hi))
