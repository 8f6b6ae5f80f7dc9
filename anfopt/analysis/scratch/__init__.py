"""What a node's kernel allocates and frees again, beside its operands and its result."""

from __future__ import annotations

from ...ir import CNode
from ...ops import Foreign, OnnxOp, Op
from ...ops.base import Site
from ...ops.statistics import Moments, widened
from ...target import CPU, Target
from ...target.cost import has_convolution_kernels
from ..norms import moments_piece
from ..storage import allocates, is_constant, is_contiguous
from .opaque import opaque_scratch
from .plain import plain_scratch


def scratch_bytes(node: CNode, target: Target = CPU) -> int:
    if isinstance(op := node.callee, Foreign | OnnxOp):
        return opaque_scratch(node, op)
    if not isinstance(op, Op):
        return 0
    if target.writes_to_places and isinstance(op, Moments):  # in one pass, once it is widened
        x = node.args[0].tensor
        if x.dtype.itemsize > 2 or not x.rank:
            return 0
        return widened([x.resized(*moments_piece(node)) if x.is_static else x])
    if target.is_lean and (found := plain_scratch(node)) is not None:
        return found
    facts = target.is_tuned, target.packs_weights, target.fuses_attention, has_convolution_kernels
    return op.scratch_at(Site(node, *facts, allocates, is_contiguous, is_constant))
