"""A training step as its planner and its runtime both see it, and the memory of its parts."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence, Set
from typing import NamedTuple

import torch

from ..ir import AbstractTensor, AnfNode, CNode, FuncGraph, TupleGetItem, weight_of
from ..ops import (
    Attention,
    BatchNorm,
    Cast,
    Concat,
    Conv,
    ConvBase,
    ConvTranspose,
    Foreign,
    MaxPool,
    Normalize,
    Permute,
    Pointwise,
    Reduce,
    Resize,
    Slice,
    Upsample,
)
from ..ops.conv import UNFOLDED_UP_TO, convolution_scratch
from ..ops.statistics import widened
from ..ops.training import Alias, Draw, DropoutMask, Seed
from ..target import Target
from ..target.cost import has_convolution_kernels
from .scratch import scratch_bytes

_KEEP_NOTHING = (Alias, Cast, Concat, Permute, Reduce, Seed, Slice, TupleGetItem, Upsample)
"""Autograd holds neither the operands nor the results of these, but for a maximum."""

_TAPS = 512
"""The bytes that it may take to work out which rows one row of a resized tensor mixes."""

_FEWEST_PIXELS, _FEWEST_FLOPS = 512, 20e6


class Masks(enum.Enum):
    """How dropout draws. From one state of the generator, the two ways give different masks."""

    AS_EAGER = enum.auto()
    HASHED = enum.auto()


class Action(NamedTuple):
    """One sweep, or one operator, in one direction.

    Forward, `graph` takes `sources` and gives `results`. Backward, it also takes the gradients of
    `results`, and its Seeds say what to add to those of `sources`. It needs `step_bytes` beside
    whole tensors, and the budget leaves it `spare_bytes` more. Afterwards the values in `spent` are
    dropped, for good or to be made again.
    """

    graph: FuncGraph
    sources: tuple[AnfNode, ...]
    results: tuple[CNode, ...]
    is_backward: bool
    step_bytes: int
    spare_bytes: float
    spent: tuple[AnfNode, ...]


class StepPlan(NamedTuple):
    """The `forward` actions of `graph`, and those that follow when gradients come.

    `gradients` has the type in which each gradient is added up. The tensors in `parked`, and their
    gradients, lie on the host.
    """

    graph: FuncGraph
    forward: list[Action]
    backward: list[Action]
    gradients: dict[AnfNode, AbstractTensor]
    parked: frozenset[AnfNode]
    peak: int
    seconds: float
    masks: Masks


def is_thin_volume(node: CNode, target: Target) -> bool:
    """Whether torch would unfold this convolution into 27 copies, at a tenth of the speed, unless
    it is handed a tensor in oneDNN's own layout. With few channels that is no gain."""
    if not isinstance(node.callee, Conv) or target.has_own_memory:
        return False
    x = node.args[0].tensor
    is_small = x.rank == 5 and x.sizes[0] == 1 and math.prod(x.sizes[:4]) <= UNFOLDED_UP_TO
    return is_small and x.sizes[1] >= 4 and has_convolution_kernels(x.dtype)


def gains_by_packing(node: CNode, target: Target) -> bool:
    """Whether it is a convolution that the CPU's own kernels should run. A smaller one would gain
    less than it takes to pack its weights, and to describe its kernel."""
    if not isinstance(op := node.callee, ConvBase) or target.has_own_memory:
        return False
    x, y = node.args[0].tensor, node.tensor
    pixels = min(each.numel // max(each.sizes[1], 1) for each in (x, y))
    flops = op.flops([arg.abstract for arg in node.args], y)
    is_large = pixels >= _FEWEST_PIXELS and flops >= _FEWEST_FLOPS
    return is_large and y.dtype == torch.float32 and y.rank > 3


def unread(nodes: Sequence[CNode]) -> set[CNode]:
    """The convolutions that a backward pass need not compute: it is given their gradients, and
    no derivative depends on their values."""
    read: set[AnfNode] = set()
    for node in reversed(nodes):
        passes_on = isinstance(node.callee, Slice) or node.callee == Seed()
        if node in read or not passes_on:
            read.update(node.args)
    return {n for n in nodes if isinstance(n.callee, ConvBase) and n not in read}


def forward_bytes(nodes: Sequence[CNode], target: Target) -> int:
    """The most that is alive at once if these nodes run in turn. Sources do not count."""
    last = {arg: node for node in nodes for arg in node.args}
    alive: dict[AnfNode, int] = {}
    peak = 0
    for node in nodes:
        alive[node] = _size(node)
        peak = max(peak, sum(alive.values()) + _scratch(node, target))
        if not _is_view(node):  # or its operand stays, for as long as these nodes run
            alive = {each: n for each, n in alive.items() if last.get(each) is not node}
    return peak


def backward_bytes(nodes: Sequence[CNode], differentiable: Set[AnfNode], target: Target) -> int:
    """The same if autograd records them and then goes back, to the `differentiable` sources.

    When it is at a node, it holds what that node and the earlier ones have saved, and the gradient
    of each value that was made before the node and is read by it or later.
    """
    members = set[AnfNode](nodes)
    saved = {each for node in reversed(nodes) for each in _saved(node)}
    for node in reversed(nodes):
        if node in saved and _is_view(node):
            saved.add(node.args[0])
    last = {arg: node for node in nodes for arg in node.args}
    gradients = {x: x.abstract.nbytes for x in last if x not in members and x in differentiable}
    held = peak = 0
    for node in nodes:
        held += _size(node) * (node in saved) + _saved_inside(node, members, target)
        gradients[node] = 0 if node.callee == Seed() else node.abstract.nbytes
        # A gradient is made anew before it is added to those from other readers.
        fresh = sum(x.abstract.nbytes for x in node.args if x in gradients and last[x] is not node)
        peak = max(peak, held + sum(gradients.values()) + fresh + _backward_scratch(node, target))
        gradients = {each: n for each, n in gradients.items() if last.get(each) is not node}
    return max(peak, held + forward_bytes([n for n in nodes if n not in saved], target))


def _is_view(node: CNode) -> bool:
    return isinstance(node.callee, Alias | Permute | Seed | Slice | TupleGetItem)


def _size(node: CNode) -> int:
    return 0 if _is_view(node) else node.abstract.nbytes


def _saved(node: CNode) -> Sequence[AnfNode]:
    """The values that autograd may hold for the node's derivative."""
    op = node.callee
    if isinstance(op, ConvBase | Normalize | BatchNorm | MaxPool):
        return node.args
    if isinstance(op, Pointwise) and op.fn in ("add", "sub", "neg", "relu"):
        return [node] * (op.fn == "relu")
    is_extreme = isinstance(op, Reduce) and op.kind in ("max", "min")
    return () if isinstance(op, _KEEP_NOTHING) and not is_extreme else (node, *node.args)


def _saved_inside(node: CNode, members: Set[AnfNode], target: Target) -> int:
    """What it holds beside those: copies in another layout or with padding, and intermediates."""
    op = node.callee
    if isinstance(op, ConvBase | Normalize | BatchNorm | MaxPool):
        x = node.args[0]
        is_dense = x in members and isinstance(x, CNode) and not _is_view(x)
        is_padded = any(a != b for a, b in getattr(op, "pads", ()))
        is_padded |= isinstance(op, MaxPool) and not op.is_native
        copy = _padded(node) if is_padded else 0 if is_dense else x.abstract.nbytes
        if isinstance(op, Normalize) and node.args[1].tensor.sizes[0] > 1:
            copy = widened([x.tensor])
        if is_thin_volume(node, target):
            copy += x.abstract.nbytes + _blocked(node.tensor)
        return copy + 8 * node.tensor.numel * isinstance(op, MaxPool)
    if isinstance(op, Attention):
        return _scratch(node, target) + _scores(node)
    # An operator that is made of others may save all that they make.
    return _scratch(node, target) * (2 if isinstance(op, Foreign) else 1)


def _scores(attention: CNode) -> int:
    """Torch's fused kernels give a mask no gradient, and need values as wide as the keys. The plain
    one holds the scores and their softmax, and then the gradients of both."""
    query, key, value, *mask = (x.tensor for x in attention.args)
    if not mask and key.sizes[-1] == value.sizes[-1] and query.rank <= 4:
        return 0
    return 4 * widened([attention.tensor.resized(attention.tensor.rank - 1, key.sizes[-2])])


def _padded(node: CNode) -> int:
    """The bytes of a window's operand, with its padding."""
    x, op = node.args[0].tensor, node.callee
    pads = op.floored().pads if isinstance(op, MaxPool) else getattr(op, "pads", ())
    for axis, (before, after) in enumerate(pads, x.rank - len(pads)):
        x = x.resized(axis, x.sizes[axis] + max(before, 0) + max(after, 0))
    return x.nbytes


def _backward_scratch(node: CNode, target: Target) -> int:
    """A derivative may take a few kernels, each with a result of the size of what it reads."""
    if isinstance(node.callee, ConvBase):
        return _scratch(node, target) + node.args[1].abstract.nbytes
    if _is_view(node):
        return _scratch(node, target)
    largest = max(each.abstract.nbytes for each in (node, *node.args))
    return _scratch(node, target) + largest * (2 if _saved(node) else 1)


def _scratch(node: CNode, target: Target) -> int:
    match op := node.callee:
        case ConvBase():
            return _convolution_scratch(node, op, target)
        case Normalize():
            return widened([node.tensor]) * (2 if node.args[1].tensor.sizes[0] > 1 else 1)
        case MaxPool():
            return node.args[0].abstract.nbytes + 2 * _padded(node) + 8 * node.tensor.numel
        case Resize():  # and its tables of rows and weights
            return (
                scratch_bytes(node, target)
                + node.args[0].abstract.nbytes
                + _TAPS * sum(node.tensor.sizes)
            )
        case Draw(DropoutMask(like=like)):  # a GPU drops from a real tensor, the CPU draws int32
            return 2 * like.nbytes if target.has_own_memory else 4 * like.numel
        case Draw(inner):
            return scratch_bytes(node.like(inner, node.args[1:]), target)
    computed = (x.abstract.nbytes for x in node.args if not weight_of(x))
    is_direct = isinstance(op, (*_KEEP_NOTHING, Pointwise))
    return scratch_bytes(node, target) + (0 if is_direct else max(computed, default=0))


def _convolution_scratch(node: CNode, op: ConvBase, target: Target) -> int:
    x, weight, y = node.args[0].tensor, node.args[1].tensor, node.tensor
    if target.has_own_memory and y.dtype != torch.float64:
        return 2 * (x.nbytes + weight.nbytes) + y.nbytes  # a dense copy, and cuDNN's workspace
    if is_thin_volume(node, target):
        return 2 * sum(map(_blocked, (x, weight, y)))
    unfolded = target.has_own_memory or not has_convolution_kernels(y.dtype)
    return convolution_scratch(x, weight, y, isinstance(op, ConvTranspose), unfolded)


def _blocked(x: AbstractTensor) -> int:
    """oneDNN rounds the channels up to a multiple of 16."""
    return x.resized(1, x.sizes[1] + -x.sizes[1] % 16).nbytes
