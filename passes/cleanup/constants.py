"""Computes ahead what depends on no input."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import attrs
import torch

from anfopt.editor import called_by, is_pure
from anfopt.ir import (
    AbstractScalar,
    AbstractTensor,
    AbstractTuple,
    AnfNode,
    CNode,
    MakeTuple,
    Parameter,
    ValueNode,
    graph_of,
    weight_of,
)
from anfopt.ir.variables import Recipe, Variable
from anfopt.ops import Foreign, Op, inline
from anfopt.ops.folding import Folding
from anfopt.ops.foreign_onnx import OnnxOp
from anfopt.passbase import PassContext, register_pass
from anfopt.pattern import Match, Rule, call, const, rule

from ..rewriting import RewritePass
from .shapes import shapes_of
from .spellings import FEW, constant, tensor_of

MAX_BYTES = 1 << 20

# ONNX operators whose result is no larger than a few times their operands, whatever those hold.
_MODEST = frozenset(
    {"Compress", "Constant", "NonZero", "Size", "Split", "Squeeze", "TopK", "Unique"}
)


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
        return [_take_branch, Rule(call(Op, where=_reads_constants), fold, "constants")]


def _reads_constants(node: CNode) -> bool:
    fixed = all(weight_of(arg) or isinstance(arg, ValueNode) for arg in node.args)
    return fixed and not called_by(node) and is_pure(node)


def _fold(m: Match, limit: int, context: PassContext) -> AnfNode | None:
    node, op = m.node, m.node.callee
    weights = [arg for arg in dict.fromkeys(node.args) if weight_of(arg)]
    freed = sum(w.abstract.nbytes for w in weights if m.uses(w) == node.args.count(w))
    limit = max(limit, freed)
    size = _bytes_of(m)
    if size is None and isinstance(op, OnnxOp) and op.op_type in _MODEST:
        size = sum(weight.abstract.nbytes for weight in weights)
    if size is None or size > limit or _dequantizes(node, weights) or m.editor.is_exposed(node):
        return None
    evaluate = context.evaluate_foreign if isinstance(op, OnnxOp) else _lowered
    if evaluate is None:
        return None
    folding = Folding(Recipe(_evaluated, evaluate, op), node.args)
    try:
        value = folding.value()
    except Exception:  # the fault is the model's to raise, if it ever runs this node
        return None
    if isinstance(node.abstract, AbstractScalar):
        varies = any(isinstance(weight_of(weight), Variable) for weight in weights)
        return ValueNode(value) if isinstance(value, int | float) and not varies else None
    several = isinstance(node.abstract, AbstractTuple)
    tensors = value if several and isinstance(value, tuple | list) else [value]
    if not all(isinstance(t, torch.Tensor) and t.layout == torch.strided for t in tensors):
        return None
    if sum(t.numel() * t.element_size() for t in tensors) > limit:
        return None
    name = max(weights, key=lambda w: w.abstract.nbytes).name if weights else "constant"
    made = [Parameter.weight(name, weight) for weight in folding.weights(tensors)]
    return node.like(MakeTuple(), made) if several else made[0]


def _evaluated(evaluate: Callable[..., Any], op: Any, values: Sequence[Any]) -> Any:
    return _compact(evaluate(op, values))


def _lowered(op: Any, values: Sequence[Any]) -> Any:
    return op.lower(*values)


def _compact(value: Any) -> Any:
    """Dense copies, which keep no larger tensor alive."""
    if isinstance(value, tuple | list):
        return [_compact(item) for item in value]
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return value.resolve_conj().clone(memory_format=torch.contiguous_format)
    return value


def _bytes_of(m: Match) -> int | None:
    """The size of the result, if it is known before it is computed."""
    result = m.node.abstract
    if isinstance(result, AbstractTensor):
        sizes = shapes_of(m).sizes(m.node)
        return None if sizes is None else math.prod(sizes) * result.dtype.itemsize
    if isinstance(result, AbstractTuple):
        fixed = all(isinstance(item, AbstractTensor) and item.is_static for item in result.items)
        return result.nbytes if fixed else None
    return 0 if isinstance(result, AbstractScalar) else None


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
