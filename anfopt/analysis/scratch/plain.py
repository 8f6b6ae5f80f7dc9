"""Scratch in a `.pt2` that is planned for stock torch, where it is not that of other targets."""

from __future__ import annotations

import math

from ...ir import CNode
from ...ops import Conv, ConvBase, Normalize
from ...ops.conv import convolution_scratch
from ...target.cost import has_convolution_kernels
from ..storage import allocates

_BLOCK = 16
"""oneDNN rounds channels up to a multiple of this."""

_SMALL = 20480
"""Torch unfolds an input into columns if its first four extents multiply to no more."""


def plain_scratch(node: CNode) -> int | None:
    """None for an operator whose own rule holds."""
    if isinstance(node.callee, ConvBase):
        return _convolution(node, node.callee)
    if isinstance(node.callee, Normalize):  # a subtraction, a product and a sum in the terms' type
        wide = node.tensor.numel * node.args[1].tensor.dtype.itemsize
        return wide if wide == node.tensor.nbytes else 2 * wide
    return None


def _convolution(node: CNode, op: ConvBase) -> int:
    """It bounds that of any smaller input too, which a dynamic file may be given."""
    x, weight, y = node.args[0].tensor, node.args[1].tensor, node.tensor
    transposed = not isinstance(op, Conv)
    if not x.numel or not y.numel:
        return 0
    unfolded = convolution_scratch(x, weight, y, transposed, unfolded=True)
    even = all(before == after >= 0 for before, after in op.pads)
    padded = 0 if even else y.nbytes if transposed else x.nbytes
    if not has_convolution_kernels(y.dtype):
        return padded + unfolded
    copied = (x, weight, y, y) if transposed else (x, weight, y)
    blocked = sum(t.resized(1, -(-t.sizes[1] // _BLOCK) * _BLOCK).nbytes for t in copied)
    # The file names oneDNN's kernel for the convolution of a volume.
    small = min(1, _SMALL / math.prod(x.sizes[:4])) if transposed or x.rank < 5 else 0
    dense = 0 if allocates(node.args[0]) else x.nbytes
    return max(max(padded, dense) + blocked, padded + int(small * unfolded))
