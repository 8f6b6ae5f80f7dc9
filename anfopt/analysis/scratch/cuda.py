"""Scratch where a GPU's kernels differ from the CPU's."""

from __future__ import annotations

import torch

from ...ir import CNode
from ...ops.attention import Attention
from ...ops.statistics import widened
from ..norms import moments_piece

_ALIGNMENT = 16
"""Bytes. Fused attention reads rows of features, and of a mask, in vectors of this size."""

_IN_REGISTERS = 128
"""With more features than this, fused attention sums a half type in a wider buffer."""


def moments_scratch(node: CNode) -> int:
    """Triton's kernel takes none. Torch's take one pass, once a piece is widened."""
    x = node.args[0].tensor
    if x.dtype.itemsize > 2 or not x.rank:
        return 0
    return widened([x.resized(*moments_piece(node)) if x.is_static else x])


def can_fuse_attention(node: CNode) -> bool:
    """If not, torch holds all the scores."""
    if not isinstance(node.callee, Attention) or not node.args[0].tensor.is_static:
        return True
    query = node.args[0].tensor
    return query.dtype != torch.float64 and not query.sizes[-1] * query.dtype.itemsize % _ALIGNMENT


def attention_buffers(node: CNode) -> int:
    """Those of the fused kernel: for its sums, and for a mask whose rows it pads."""
    if not isinstance(node.callee, Attention) or not node.tensor.is_static:
        return 0
    result, masks = node.tensor, [arg.tensor for arg in node.args[3:] if arg.tensor.is_static]
    sums = widened([result]) * (result.dtype.itemsize < 4 and result.sizes[-1] > _IN_REGISTERS)
    padded = (
        mask.resized(mask.rank - 1, n + -n % 8) for mask in masks if (n := mask.sizes[-1]) % 8
    )
    return sums + sum(mask.numel for mask in padded) * result.dtype.itemsize
