"""Which results a GPU writes straight to where they would otherwise be copied.

The runtime acts on this, and the predictions of memory and launches follow it.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..ir import AbstractTensor, AnfNode, CNode
from ..ops import AvgPool, Concat, ConvBase, MaxPool, Pointwise, Upsample
from .norms import norm_kernels
from .storage import Storage

TAKE_A_RESULT = frozenset(
    """
    add sub mul div relu hardtanh leaky_relu elu gelu silu mish sigmoid tanh softplus hardswish
    hardsigmoid
    """.split()  # noqa: SIM905
)
"""The pointwise functions for which torch has one kernel that writes into any tensor."""

_LEAST_NEW = 0.75
"""The share of a join that must be new rows. The others wait in memory from when those are made."""

_MOST_PARTS = 3
"""Each other part is a launch, where a concatenation is one for them all."""


class Place(NamedTuple):
    """The first of `chain` writes into a part of a buffer of the type of `whole`.

    The others are pointwise, and run on all of that buffer. `whole` is the last of them, or a
    concatenation of that one with halo rows, which then copies only those.
    """

    chain: tuple[CNode, ...]
    whole: CNode


def halo_places(storage: Storage) -> list[Place]:
    """For the joins in a step, whose new rows are made beside the room for those that were kept."""
    normed = {kernel.result for kernel in norm_kernels(storage)}
    found: dict[CNode, Place] = {}
    for join in storage.order:
        if isinstance(op := join.callee, Concat) and _is_halo_join(join, op.axis):
            new = max(join.args, key=lambda part: part.abstract.nbytes)
            is_large = new.abstract.nbytes >= _LEAST_NEW * join.abstract.nbytes
            if not (isinstance(new, CNode) and is_large and _can_share(new, join, storage)):
                continue
            if chain := _chain(new, op.axis, normed, storage):
                found.setdefault(new, Place(chain, join))
    return list(found.values())


def output_places(storage: Storage) -> list[Place]:
    """For the outputs that are made in row-major order at once, from channels-last operands."""
    normed = {kernel.result for kernel in norm_kernels(storage)}
    outputs = (node for node in storage.outputs if isinstance(node, CNode) and _is_image(node))
    return [
        Place((node,), node)
        for node in outputs
        if node.tensor.dtype.itemsize == 2 and (node in normed or can_write(node))
    ]


def can_write(node: CNode) -> bool:
    """Whether torch's last kernel for the node takes a tensor for its result."""
    match op := node.callee:
        case ConvBase():  # cuDNN allocates, but the bias is added afterwards
            return len(node.args) == 3
        case Pointwise():
            return op.fn in TAKE_A_RESULT and isinstance(node.args[0].abstract, AbstractTensor)
        case Concat():
            return op.axis == 1
        case MaxPool() if max(op.dilations) == 1:
            return _tiles_its_operand(node, op)
        case AvgPool(divisor=None):
            return _tiles_its_operand(node, op)
    return isinstance(op, Upsample)


def _tiles_its_operand(node: CNode, op: MaxPool | AvgPool) -> bool:
    """Whether a pooling is a reduction over a view, as its windows lie side by side."""
    if node.tensor.rank != len(op.kernel) + 2:
        return False
    if op.kernel != op.stride or any(map(any, op.pads)) or not _is_floats(node):
        return False
    pooled = zip(node.tensor.sizes[2:], op.kernel, strict=True)
    return tuple(n * k for n, k in pooled) == tuple(node.args[0].tensor.sizes[2:])


def _is_floats(node: AnfNode) -> bool:
    value = node.abstract
    return isinstance(value, AbstractTensor) and value.is_static and value.dtype.is_floating_point


def _is_image(node: CNode) -> bool:
    return _is_floats(node) and node.tensor.rank in (4, 5)


def _is_halo_join(join: CNode, axis: int) -> bool:
    dtypes: set[torch.dtype] = {part.tensor.dtype for part in join.args}
    return axis > 1 and 1 < len(join.args) <= _MOST_PARTS and len(dtypes) == 1 and _is_floats(join)


def _can_share(new: CNode, join: CNode, storage: Storage) -> bool:
    """Whether neither is overwritten while the other may still be read."""
    readers = (*storage.users[new], *storage.users[join])
    spent = (r.args[index] for r in readers if (index := storage.overwritten(r)) is not None)
    return join.args.count(new) == 1 and new.device == join.device and {new, join}.isdisjoint(spent)


def _chain(node: CNode, axis: int, normed: set[CNode], storage: Storage) -> tuple[CNode, ...]:
    """From the last node that can write into a place, up to `node`. Empty if there is none."""
    if node in normed or can_write(node):
        return (node,)
    if not isinstance(node.callee, Pointwise):
        return ()
    rows, *others = node.args
    back = node.tensor.rank - axis
    tensors = (arg.tensor for arg in others if isinstance(arg.abstract, AbstractTensor))
    if (
        not isinstance(rows, CNode)
        or (rows.abstract, rows.device) != (node.abstract, node.device)
        or len(storage.users[rows]) > 1
        or any(each.rank >= back and each.dims[-back] != 1 for each in tensors)
    ):
        return ()
    before = _chain(rows, axis, normed, storage)
    return before and (*before, node)
