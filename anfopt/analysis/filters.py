"""How a GPU convolves channels-last, and the workspace that cuDNN is allowed for that."""

from __future__ import annotations

import attrs

from ..ir import AnfNode, CNode
from ..ops import Concat, Conv, ConvBase, Pointwise
from ..ops.base import put
from .storage import is_constant

_VECTOR = 16
"""Bytes. For tensor cores, cuDNN copies a tensor whose channels are no multiple of this."""

_WORKSPACE = 1 / 8
"""What it may take beside such copies, as a share of a strip's operand and result."""


def takes_channels_last(node: CNode, whole: bool) -> bool:
    """Whether the node is a convolution that gains from filters with their channels innermost.

    Strips take them in float32 too, for then a run of rows is one piece of memory.
    """
    if not isinstance(op := node.callee, ConvBase) or len(op.stride) < 2:
        return False
    return node.tensor.dtype.itemsize <= (2 if whole else 4) and is_constant(node.args[1])


def evened(node: CNode) -> tuple[ConvBase, int]:
    """A strip's convolution, and the row of its result at which the node's starts.

    At the border of an image, torch would copy the strip to pad one side of it. So both are padded
    where that only adds rows to the result.
    """
    op = node.callee
    assert isinstance(op, ConvBase)
    (before, after), most = op.pads[0], max(op.pads[0])
    first, out_of_phase = divmod(most - before, op.stride[0])
    is_one_piece = node.tensor.is_static and node.tensor.sizes[0] == 1
    if not isinstance(op, Conv) or min(before, after) < 0 or out_of_phase or not is_one_piece:
        return op, 0
    return attrs.evolve(op, pads=put(op.pads, 0, (most, most))), first


def _workspace(node: CNode) -> int:
    """The bytes that cuDNN may take for a strip's channels-last convolution."""
    x, y = node.args[0].tensor, node.tensor
    unit = _VECTOR // x.dtype.itemsize
    padded = (t.resized(1, n + -n % unit) for t in (x, y) if (n := t.sizes[1]) % unit)
    return sum(t.nbytes for t in padded) + int(_WORKSPACE * (x.nbytes + y.nbytes))


def strip_scratch(node: CNode, is_joined: bool = False) -> int:
    """Those, and torch's own copies. An operand that `is_joined` to its halo lies as it must."""
    (op, _), x = evened(node), node.args[0]
    copied = 0 if is_joined or _lies_channels_last(x) else x.abstract.nbytes
    padded = x if isinstance(op, Conv) else node
    is_even = all(0 <= before == after for before, after in op.pads)
    return _workspace(node) + copied + (0 if is_even else padded.abstract.nbytes)


def joins_channels_last(node: CNode) -> bool:
    """Whether it is a step's concatenation of rows, which is made as convolutions want it."""
    if not isinstance(op := node.callee, Concat) or len(node.args) < 2:
        return False
    return op.axis > 1 and node.tensor.rank in (4, 5) and node.tensor.dtype.itemsize <= 4


def _lies_channels_last(node: AnfNode) -> bool:
    """Whether a value in a step is sure to."""
    while isinstance(node, CNode):
        if joins_channels_last(node) or takes_channels_last(node, whole=False):
            return True
        if not isinstance(node.callee, Pointwise) or node.args[0].abstract != node.abstract:
            break
        node = node.args[0]
    return False
