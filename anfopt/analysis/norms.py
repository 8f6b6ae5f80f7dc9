"""Which nodes a GPU runs in its kernels for norms. The runtime acts on this, and the count of
launches follows it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..ir import AbstractTensor, AnfNode, CNode, ValueNode
from ..ops import GroupNorm, MergeMoments, Moments, Normalize, NormTerms, Pointwise
from ..ops.formulas import FLOATS, formula
from .storage import Storage, is_constant

_LONGEST = 8
"""The most nodes in an activation."""

_PIECES = 16


class NormKernel(NamedTuple):
    """Runs in the place of `node`, and goes on to compute the nodes of its `activation`."""

    node: CNode
    activation: tuple[CNode, ...] = ()

    @property
    def launches(self) -> int:
        """A whole norm gathers its statistics first."""
        return 2 if isinstance(self.node.callee, GroupNorm) else 1

    @property
    def result(self) -> CNode:
        return (self.node, *self.activation)[-1]

    @property
    def weights(self) -> tuple[AnfNode, ...]:
        """Those that the activation reads."""
        own = {self.node, *self.activation}
        read = (arg for step in self.activation for arg in step.args if arg not in own)
        return tuple(dict.fromkeys(arg for arg in read if not isinstance(arg, ValueNode)))


def norm_kernels(storage: Storage) -> list[NormKernel]:
    return [NormKernel(node, _activation(node, storage)) for node in storage.order if _suits(node)]


def channel_axes(node: CNode) -> tuple[int, ...]:
    """The axes of its first operand along which a node's statistics differ."""
    op, x = node.callee, node.args[0].tensor
    if isinstance(op, Moments):
        return tuple(axis for axis in range(x.rank) if axis not in op.axes)
    if isinstance(op, Normalize):
        return tuple(axis for axis in range(x.rank) if node.args[1].tensor.sizes[axis] > 1)
    return 0, 1


def moments_piece(node: CNode) -> tuple[int, int]:
    """An axis, and how much of it torch's kernels take at once where they gather Moments."""
    x = node.args[0].tensor
    axis = max(channel_axes(node), key=lambda axis: x.sizes[axis], default=None)
    if axis is None or x.dtype.itemsize > 2:
        return 0, x.sizes[0]
    return axis, -(-x.sizes[axis] // _PIECES)


def _suits(node: CNode) -> bool:
    op = node.callee
    if not isinstance(op, GroupNorm | Normalize | Moments | MergeMoments | NormTerms):
        return False
    tensors = [each.tensor for each in (node, *node.args)]
    if not all(each.is_static and each.numel and each.dtype in FLOATS for each in tensors):
        return False
    if isinstance(op, MergeMoments):  # the parts of each whole must follow one another
        return all(n == 1 for n in node.tensor.sizes[min(op.axes) : -1])
    return not isinstance(op, Normalize) or node.abstract == node.args[0].abstract


def _activation(norm: CNode, storage: Storage) -> tuple[CNode, ...]:
    """The most pointwise nodes that need nothing but the norm, numbers and weights for its
    channels, and of which others read only the last."""
    if not isinstance(norm.callee, GroupNorm | Normalize):
        return ()
    chain, longest = [norm], 1
    while len(chain) <= _LONGEST:
        users = (user for node in chain for user in storage.users[node] if user not in chain)
        step = next((user for user in users if _follows(user, chain)), None)
        if step is None:
            break
        chain.append(step)
        if all(user in chain for node in chain[:-1] for user in storage.users[node]):
            longest = len(chain)
    return tuple(chain[1:longest])


def _follows(step: CNode, chain: Sequence[CNode]) -> bool:
    norm = chain[0]
    if not isinstance(step.callee, Pointwise) or step.abstract != norm.abstract:
        return False
    others = (arg for arg in step.args if arg not in chain and not isinstance(arg, ValueNode))
    known = all(is_constant(arg) and _is_per_channel(arg.tensor, norm) for arg in others)
    return known and step.device == norm.device and formula(step) is not None


def _is_per_channel(weight: AbstractTensor, norm: CNode) -> bool:
    extents = enumerate(weight.sizes, norm.tensor.rank - weight.rank)
    return all(n == 1 or axis in channel_axes(norm) for axis, n in extents)
