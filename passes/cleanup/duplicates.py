"""Computes equal calls once, and stores equal weights once."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import ClassVar

import attrs
import torch

from anfopt.analysis.spellings import FEW
from anfopt.editor import Editor, is_pure
from anfopt.ir import (
    AbstractTuple,
    AnfNode,
    CNode,
    FuncGraphManager,
    MakeTuple,
    ValueNode,
    Weight,
    weight_of,
)
from anfopt.ir.variables import Variable
from anfopt.ops.foreign_onnx import OnnxOp
from anfopt.passbase import Pass, PassContext, register_pass
from anfopt.pattern import Match, Rule, call, rule

from ..rewriting import RewritePass, StrategyEditor


def _bytes(tensor: torch.Tensor) -> memoryview:
    flat = tensor.resolve_conj().cpu().reshape(-1).contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data


def _sample(weight: Weight) -> bytes:
    """A few elements from the start, so that one page of a mapped file is read."""
    tensor = weight.load()
    while tensor.ndim > 1 and tensor.numel() and tensor[0].numel() >= FEW:
        tensor = tensor[0]
    return bytes(_bytes(tensor[:FEW] if tensor.ndim else tensor))


def _digest(weight: Weight) -> bytes:
    return hashlib.sha256(_bytes(weight.load())).digest()


@register_pass
@attrs.frozen
class MergeCommon(RewritePass):
    """Compute once what several calls compute from the same operands."""

    name: ClassVar[str] = "merge_common"

    def rules(self, context: PassContext) -> Sequence[Rule]:
        return [_common]


class _Calls:
    def __init__(self, m: Match) -> None:
        self.first: dict[Hashable, CNode] = {}
        self._sample = functools.cache(_sample)

    def key(self, arg: AnfNode) -> Hashable:
        if weight := weight_of(arg):
            by_value = weight.abstract.numel <= FEW and not isinstance(weight, Variable)
            return (weight.abstract, self._sample(weight)) if by_value else weight
        if isinstance(arg, ValueNode):
            return repr(arg.value) if isinstance(arg.value, int | float) else arg.value
        return arg


@rule(call(where=lambda node: not isinstance(node.callee, MakeTuple)), "common subexpressions")
def _common(m: Match) -> AnfNode | None:
    node, calls, editor = m.node, m.memo(_Calls), m.editor
    op = node.callee
    if isinstance(op, OnnxOp):  # its result only repeats what the rest decides
        op = attrs.evolve(op, result=AbstractTuple(()))
    treatment = editor.treatment(node) if isinstance(editor, StrategyEditor) else None
    operands = tuple(map(calls.key, node.args))
    # The text tells apart what Python holds equal: 1 and 1.0, 0.0 and -0.0.
    key = op, repr(op), operands, node.device, treatment, len(getattr(node.abstract, "items", ()))
    first = calls.first.get(key)
    if first is None or not m.uses(first):
        calls.first[key] = node
        return None
    return first if first is not node and is_pure(node) else None


@register_pass
@attrs.frozen
class MergeWeights(Pass):
    """Store weights that hold the same values once."""

    name: ClassVar[str] = "merge_weights"
    reads_weights: ClassVar[bool] = True

    def run(self, manager: FuncGraphManager, context: PassContext) -> bool:
        return self.summarize(manager, context, merge_weights(Editor(manager)))

    def summarize(
        self, manager: FuncGraphManager, context: PassContext, merged: Sequence[Weight]
    ) -> bool:
        if merged:
            detail = f"weights: {len(merged)}, bytes: {sum(w.abstract.nbytes for w in merged)}"
            self.note(context, manager.root.name, "merged", detail)
        return bool(merged)


def merge_weights(editor: Editor) -> list[Weight]:
    """Point the readers of equal weights at the first; return the others."""
    users = editor.manager.node_users
    holders: dict[Weight, dict[AnfNode, None]] = {}
    open_nodes: set[CNode] = set()
    kept: set[Weight | None] = set()
    for graph in editor.open_graphs():
        editor.enter(graph)
        for node in graph.cnodes():
            if not node.is_split:
                open_nodes.add(node)
            for arg in node.args:
                if weight := weight_of(arg):
                    holders.setdefault(weight, {})[arg] = None
                    if editor.is_exposed(arg) or isinstance(weight, Variable):
                        kept.add(weight)
    for read, uses in users.items():
        if weight_of(read) and not all(user in open_nodes for user, _ in uses):
            kept.add(weight_of(read))

    groups = [[weight for weight in holders if weight not in kept]]
    for key in (lambda weight: weight.abstract, _sample, _digest):
        groups = [alike for group in groups for alike in _alike(group, key)]
    for first, *others in groups:
        for holder in [holder for weight in others for holder in holders[weight]]:
            editor.manager.replace(holder, next(iter(holders[first])))
    return [weight for group in groups for weight in group[1:]]


def _alike(weights: Iterable[Weight], key: Callable[[Weight], Hashable]) -> list[list[Weight]]:
    groups: dict[Hashable, list[Weight]] = {}
    for weight in weights:
        groups.setdefault(key(weight), []).append(weight)
    return [group for group in groups.values() if len(group) > 1]
