"""What a node's kernel allocates and frees again, beside its operands and its result."""

from __future__ import annotations

from ...ir import CNode
from ...ops import Foreign, OnnxOp, Op
from ...ops.base import Site
from ...ops.statistics import Moments
from ...target import CPU, Target
from ...target.cost import has_convolution_kernels
from ..storage import allocates, is_constant, is_contiguous
from . import cuda
from .opaque import opaque_scratch
from .plain import plain_scratch


def scratch_bytes(node: CNode, target: Target = CPU) -> int:
    if isinstance(op := node.callee, OnnxOp) and target.is_tuned:  # it is handed dense copies
        strided = (arg.abstract.nbytes for arg in node.args if not is_contiguous(arg))
        return opaque_scratch(node, op) + sum(strided)
    if isinstance(op, Foreign | OnnxOp):
        return opaque_scratch(node, op)
    if not isinstance(op, Op):
        return 0
    if target.writes_to_places and isinstance(op, Moments):
        return cuda.moments_scratch(node)
    if target.is_lean and (found := plain_scratch(node)) is not None:
        return found
    on_gpu = target.has_own_memory
    fuses = target.fuses_attention and (not on_gpu or cuda.can_fuse_attention(node))
    facts = target.is_tuned, target.packs_weights, fuses, has_convolution_kernels
    scratch = op.scratch_at(Site(node, *facts, allocates, is_contiguous, is_constant))
    return scratch + (cuda.attention_buffers(node) if on_gpu else 0)
