"""Computes ahead what depends on no input."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import ClassVar

import attrs
import torch

from anfopt.analysis.spellings import FEW, constant, tensor_of
from anfopt.ir import (
    AbstractTuple,
    AnfNode,
    CNode,
    MakeTuple,
    ValueNode,
    graph_of,
    weight_of,
)
from anfopt.ops import Foreign, Op, inline
from anfopt.ops.folding import folded, reads_constants
from anfopt.ops.foreign_onnx import OnnxOp
from anfopt.passbase import PassContext, register_pass
from anfopt.pattern import Match, Rule, call, const, rule

from ..rewriting import RewritePass

MAX_BYTES = 1 << 20


@register_pass
@attrs.frozen
class FoldConstants(RewritePass):
    """Compute ahead what depends on no input, and take the branch of a constant condition."""

    name: ClassVar[str] = "fold_constants"
    reads_weights: ClassVar[bool] = True

    max_bytes: int = attrs.field(default=MAX_BYTES, validator=attrs.validators.ge(0))
    """The largest result to store, unless it takes the place of weights that are as large."""

    def rules(self, context: PassContext) -> Sequence[Rule]:
        fold = functools.partial(_fold, limit=self.max_bytes, context=context)
        return [_take_branch, Rule(call(Op, where=reads_constants), fold, "constants")]


def _fold(m: Match, limit: int, context: PassContext) -> AnfNode | None:
    node = m.node
    weights = [arg for arg in dict.fromkeys(node.args) if weight_of(arg)]
    freed = sum(w.abstract.nbytes for w in weights if m.uses(w) == node.args.count(w))
    limit = max(limit, freed)
    if _dequantizes(node, weights) or m.editor.is_exposed(node):
        return None
    try:
        return folded(
            node, lambda made: made.nbytes <= limit, context.evaluate_foreign, compact=True
        )
    except Exception:  # the fault is the model's to raise, if it ever runs this node
        return None


def _dequantizes(node: CNode, weights: Sequence[AnfNode]) -> bool:
    """Whether it is part of how a weight is kept in a narrow type, which runtimes look for."""
    if "quantize" in node.type_name.lower():
        return True
    result = tensor_of(node)
    if result is None or not result.dtype.is_floating_point:
        return False
    stored = [w.tensor for w in weights if w.tensor.numel > FEW and w.tensor.dtype != torch.bool]
    return any(tensor.dtype.itemsize < result.dtype.itemsize for tensor in stored)


@rule(call(("onnx.If", "higher_order.cond"), const("test"), ...), "branches")
def _take_branch(m: Match) -> AnfNode | None:
    op, test = m.node.callee, constant(m["test"], 1)
    if test is None or test.numel() != 1:
        return None
    if isinstance(op, OnnxOp):
        branch = m.node.args[op.get("then_branch" if test.item() else "else_branch")]
        operands = list(m.node.args[op.subgraphs.stop :])
    else:
        assert isinstance(op, Foreign)
        _, then, otherwise, given = op.arguments(m.node.args)[0]
        branch = then if test.item() else otherwise
        operands = [each if isinstance(each, AnfNode) else ValueNode(each) for each in given]
    graph = graph_of(branch)
    if graph is None:
        return None
    result = inline(graph, operands)
    if isinstance(result, CNode) and isinstance(result.callee, MakeTuple):
        return result if isinstance(m.node.abstract, AbstractTuple) else result.args[0]
    return result
