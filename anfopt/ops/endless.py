"""What a live stream asks of operators beside their region rules, along an axis with no end."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import attrs
import torch

from ..ir import AnfNode, CNode, Parameter, as_tensor, weight_of
from .base import Inputs, Need, Op, Piece, Refusal, passed_through, put, require
from .conv import ConvBase
from .expand import Expand
from .foreign import Foreign
from .interpolate import Resize
from .layout import Concat, Slice
from .pad import Pad
from .pieces import piece_of, rows_of
from .pool import AvgPool, MaxPool
from .recurrent import Recurrent
from .reshape import Reshape
from .sampling import Sampling
from .take import Take

_LONGEST_RESAMPLING = 16
"""A resize whose ratio has a larger denominator is taken to be to a size, not by a factor."""

_NEAR = 1 << 16
"""How many rows around a piece of a resize are kept when its rule is asked."""

STATE = 1
"""The operand in which an operator that has a `resumed` form takes its state."""


class Padding(NamedTuple):
    """What stands for the rows beyond the ends of an operand, in the terms of a Pad."""

    mode: str = "constant"
    value: float = 0.0


def stretched(node: CNode, axis: int, inputs: Inputs, duration: Fraction) -> Op:
    """The operator of `node` for `inputs` of another length. `axis` is that of its result.

    The recording that `node` is for lasts `duration` rows of its operand. Raises Refusal if the
    operator suits only that length, and ShapeError if it does not suit this one.
    """
    op = node.callee
    assert isinstance(op, Op)
    match op:
        case Slice() if op.axis == axis:
            size = node.args[0].tensor.sizes[axis]
            return _slice(op, size, as_tensor(inputs[0]).sizes[axis], duration)
        case Reshape(shape):
            rows, rest = divmod(as_tensor(inputs[0]).numel, math.prod(put(shape, axis, 1)))
            require(not rest, f"{node.name!r} cannot regroup so many rows")
            return Reshape(put(shape, axis, rows))
        case Expand(shape):
            return Expand(put(shape, axis, as_tensor(inputs[0]).sizes[axis - len(shape)]))
        case Resize() if axis >= 2:
            return _resize(op, axis - 2, as_tensor(inputs[0]).sizes[axis])
        case Foreign():
            rows = as_tensor(inputs[0]).sizes[axis]
            return attrs.evolve(op, result=node.tensor.resized(axis, rows))
        case Take() if op.axis == axis:
            raise Refusal("it picks rows by a table for one length")
    return op


def _slice(op: Slice, old: int, new: int, duration: Fraction) -> Slice:
    """Most of a recording is all of it but its ends. Less stays at the end that it is nearer to."""
    after = old - op.stop
    if 2 * (op.stop - op.start) > min(Fraction(old), duration):
        return attrs.evolve(op, stop=new - after if after >= op.step else new)
    shift = 0 if op.start <= after else new - old
    return attrs.evolve(op, start=op.start + shift, stop=op.stop + shift)


def _ratio(op: Resize, index: int) -> Fraction:
    old = op.axes[index]
    exact = Fraction(old.scale) if old.scale else Fraction(old.resized, old.size)
    ratio = exact.limit_denominator(_LONGEST_RESAMPLING)
    if ratio != 1 and (op.coordinates == "align_corners" or not math.isclose(ratio, exact)):
        raise Refusal("where its rows lie depends on the length of the recording")
    return ratio


def _resize(op: Resize, index: int, size: int) -> Resize:
    old, ratio = op.axes[index], _ratio(op, index)
    scale = old.scale or (None if (size * ratio).denominator == 1 else float(ratio))
    sampling = Sampling(size, math.floor(size * ratio), scale)
    return attrs.evolve(op, axes=put(op.axes, index, sampling))


def resumed(node: CNode, axis: int) -> Op | None:
    """If each row depends on all before it through a state: the operator that makes the rows, and
    after them the state that the next ones start from."""
    op = node.callee
    return Recurrent(op.cell, True) if isinstance(op, Recurrent) and axis == 0 else None


def next_piece(node: CNode, axis: int, lo: int, hi: int) -> Piece:
    """The region rule, for a driver that has made all rows before `lo`."""
    if op := resumed(node, axis):
        return passed_through(op, axis, lo, hi, [arg.abstract for arg in node.args])
    if isinstance(node.callee, Resize) and axis >= 2 and node.tensor.sizes[axis] > 2 * _NEAR:
        return _resized_piece(node, node.callee, axis, lo, hi)
    return piece_of(node, axis, lo, hi)


def _resized_piece(node: CNode, op: Resize, axis: int, lo: int, hi: int) -> Piece:
    """The rule makes a table of all rows, so it is asked without the periods that are far off."""
    x, (made, read) = node.args[0].tensor, _ratio(op, axis - 2).as_integer_ratio()
    before, after = (max(rows - _NEAR, 0) // made for rows in (lo, node.tensor.sizes[axis] - hi))
    size = x.sizes[axis] - (before + after) * read
    short = node.like(_resize(op, axis - 2, size), [Parameter("", x.resized(axis, size))])
    piece = piece_of(short, axis, lo - before * made, hi - before * made)
    needs = (n and Need(axis, n.lo + before * read, n.hi + before * read) for n in piece.needs)
    return Piece(piece.op, tuple(needs), lo, hi, piece.pace)


def only_moves(op: object) -> bool:
    """Whether its rows are better made again from those of its operands than kept."""
    return isinstance(op, Op) and (op.rearranges or isinstance(op, Pad | Expand))


def is_idle(node: CNode) -> bool:
    """Whether a piece gives its one operand as it is."""
    op = node.callee
    if isinstance(op, Pad):
        return not any(map(any, op.pads))
    return isinstance(op, Slice | Concat) and [x.abstract for x in node.args] == [node.abstract]


def is_uniform(node: AnfNode, axis: int, is_stored: bool = True) -> bool:
    """Whether all its rows are sure to be equal, as those of a broadcast are. If not `is_stored`,
    rows that a weight holds one by one do not count."""
    if weight := weight_of(node):
        values = weight.load()
        return is_stored and bool(values.eq(values.narrow(axis, 0, 1)).all())
    if not isinstance(node, CNode) or not isinstance(op := node.callee, Op):
        return False
    if not (op.is_elementwise or op.rearranges or isinstance(op, Expand)):
        return False
    reads = zip(node.args, piece_of(node, axis, 0, 1).needs, strict=True)
    rows = node.tensor.sizes[axis]
    return all(
        x.tensor.sizes[n.axis] == rows and is_uniform(x, n.axis, is_stored) for x, n in reads if n
    )


def first_row(node: AnfNode, axis: int, whole: Callable[[AnfNode], AnfNode]) -> AnfNode:
    """Of a value that `is_uniform`. `whole` gives the operands that have no rows along `axis`."""
    if not isinstance(node, CNode):
        return rows_of(node, Need(axis, 0, 1))
    piece = piece_of(node, axis, 0, 1)
    reads = zip(node.args, piece.needs, strict=True)
    return node.like(piece.op, [first_row(x, n.axis, whole) if n else whole(x) for x, n in reads])


def padding_of(node: CNode, axis: int) -> Padding | None:
    """None where a padded operand would not give the rows at the borders."""
    match op := node.callee:
        case ConvBase():
            return Padding()
        case AvgPool() if op.divisor or (op.count_include_pad and not op.ceil_mode):
            return Padding()
        case MaxPool() if node.tensor.dtype.is_floating_point:
            return Padding(value=-math.inf)
        case Pad(_, value, mode):
            return Padding(mode, value)
        case Resize():
            return Padding("replicate")
        case Concat() if op.axis == axis:
            return _padding_by_hand(node, axis)
    return None


def _padding_by_hand(join: CNode, axis: int) -> Padding | None:
    """For a tensor between constants of one value, or between copies of its first and last row."""
    computed = [x for x in join.args if not weight_of(x)]
    if len(computed) == 1:
        values = torch.cat([w.load().flatten() for x in join.args if (w := weight_of(x))]).unique()
        return Padding(value=values.item()) if len(values) == 1 else None
    for place, x in enumerate(join.args):
        rows = x.tensor.sizes[axis]
        ends = [0] * place + [rows - 1] * (len(join.args) - place - 1)
        others = (*join.args[:place], *join.args[place + 1 :])
        if [_repeated(other, axis) for other in others] == [(x, row) for row in ends]:
            return Padding("replicate")
    return None


def _repeated(node: AnfNode, axis: int) -> tuple[AnfNode, int] | None:
    """The tensor and its one row that `node` is copies of."""
    while isinstance(node, CNode) and len(set(node.args)) == 1:
        op = node.callee
        if isinstance(op, Slice) and op.axis == axis and op.stop == op.start + 1:
            return node.args[0], op.start
        if not isinstance(op, Expand | Concat):
            break
        node = node.args[0]
    return None
