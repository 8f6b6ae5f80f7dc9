"""Joins the nodes that one ONNX node was split into, and drops those that nothing reads."""

from __future__ import annotations

import collections
import itertools

from ...ir import AbstractTensor
from ...ops.writer import Node, Value
from .emitter import Scope


def tidy(root: Scope) -> None:
    _prune(root)
    reads: collections.Counter[Value | None] = collections.Counter()
    for scope in root.scopes():
        reads.update([*scope.outputs, *(x for node in scope.nodes for x in node.inputs)])
    for scope in root.scopes():
        own = set(scope.nodes)
        private = {n.outputs[0]: n for n in own if n.outputs and reads[n.outputs[0]] == 1}
        nodes, scope.nodes = scope.nodes, []
        for node in nodes:
            scope.nodes.append(node)
            if node.notes is not None:
                _join(scope, node, private)
        _join_splits(scope)
    _prune(root)


def _prune(root: Scope) -> None:
    live: set[Value | None] = set()

    def sweep(scope: Scope) -> None:
        live.update(scope.outputs)
        kept = []
        for node in reversed(scope.nodes):
            if any(value in live for value in node.outputs if value):
                kept.append(node)
                live.update(node.inputs)
                for attribute in node.attributes.values():
                    if isinstance(attribute, Scope):
                        sweep(attribute)
        scope.nodes = kept[::-1]

    sweep(root)


def _become(scope: Scope, node: Node, made: Value) -> None:
    """Make `node` compute its result as the node last added computes `made`."""
    new = scope.nodes.pop()
    assert made.maker is new
    node.op_type, node.inputs, node.attributes = new.op_type, new.inputs, new.attributes
    node.notes = new.notes


def _join(scope: Scope, node: Node, private: dict[Value | None, Node]) -> None:
    before = private.get(node.inputs[0])
    if before is None or before.notes is None or (x := before.inputs[0]) is None:
        return
    kinds = before.op_type, node.op_type
    if kinds == ("Slice", "Slice") and not before.notes.keys() & node.notes.keys():
        _become(scope, node, scope.cut(x, before.notes | node.notes))
    elif kinds == ("Transpose", "Transpose"):
        order = tuple(before.notes[axis] for axis in node.notes)
        _become(scope, node, scope.op("Transpose", x, perm=order, notes=order))
    elif kinds == ("Transpose", "Reshape"):
        _join_blocks(scope, node, before, private.get(x))
    elif before.attributes.get("keepdims") and _drops(node, before.notes):
        node.op_type, node.inputs, node.notes = before.op_type, before.inputs, None
        node.attributes = before.attributes | {"keepdims": 0}


def _drops(node: Node, axes: tuple[int, ...]) -> bool:
    """Whether all that it does is to remove these axes."""
    if node.op_type != "Reshape":
        return node.op_type == "Squeeze" and set(node.notes) == set(axes)
    source, result = node.notes
    return bool(result == tuple(n for axis, n in enumerate(source) if axis not in axes))


def _join_blocks(scope: Scope, last: Node, moved: Node, first: Node | None) -> None:
    if first is None or first.op_type != "Reshape" or first.notes is None:
        return
    (source, blocks), result = first.notes, last.notes[1]
    if len(source) != 4 or len(blocks) != 6:
        return
    (n, c, h, w), f = source, blocks[1]
    if (moved.notes, blocks[::2], blocks[5]) == ((0, 3, 4, 1, 5, 2), (n, f, h), w):
        op_type, wanted = "DepthToSpace", (n, blocks[3], h * f, w * f)
    elif moved.notes == (0, 3, 5, 1, 2, 4) and blocks[:2] == (n, c) and blocks[3] == blocks[5]:
        f = blocks[3]
        op_type, wanted = "SpaceToDepth", (n, c * f * f, h / f, w / f) * (blocks[2] * f == h)
    else:
        return
    if result == wanted and scope.used(op_type):
        _become(scope, last, scope.op(op_type, first.inputs[0], blocksize=f))


def _join_splits(scope: Scope) -> None:
    """Slices that stand for one source node, and that do not overlap, become a Split."""
    groups: dict[object, list[Node]] = {}
    for node in scope.nodes if scope.used("Split") else ():
        if node.op_type == "Slice" and node.notes and len(node.notes) == 1:
            ((axis, (_, _, step)),) = node.notes.items()
            if step == 1:
                groups.setdefault((node.inputs[0], axis, node.name), []).append(node)
    for first, *rest in (group for group in groups.values() if len(group) > 1):
        x, (axis,) = first.inputs[0], first.notes
        assert x is not None
        parts = {node.notes[axis][:2]: node.outputs[0] for node in (first, *rest)}
        size = (x.tensor.shape or (None,) * (axis + 1))[axis]
        if not isinstance(size, int):
            continue
        spans = list(itertools.pairwise(sorted({0, size, *itertools.chain(*parts)})))
        if len(parts) <= len(rest) or not parts.keys() <= set(spans) or spans[-1][1] > size:
            continue
        if 2 * sum(b - a for a, b in parts) < size:
            continue  # a Split would copy the rest too
        sizes = [b - a for a, b in spans]
        if scope.opset < 13:
            _become(scope, first, scope.op("Split", x, axis=axis, split=sizes))
        else:
            _become(scope, first, scope.op("Split", x, sizes, axis=axis))
        unused = AbstractTensor(x.dtype, None)
        first.outputs = [parts.get(span) or Value("unused", unused) for span in spans]
        for node in rest:
            node.outputs = []
