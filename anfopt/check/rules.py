"""Whether the pieces that an operator's region rule gives are parts of its whole result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch

from ..ir import Abstract, AbstractTensor, ValueNode
from ..ir.abstract import described
from ..ops import Op, Piece, Refusal
from .compare import tolerance

Box: TypeAlias = Sequence[tuple[int, int, int]]
"""Cuts that are made in turn: an axis, and the rows `[lo, hi)` along it."""


def check_pieces(
    op: Op, args: Sequence[Any], whole: torch.Tensor, boxes: Iterable[Box]
) -> set[int]:
    """Raise AssertionError unless each box, computed alone, is its part of `whole`.

    Returns the axes that `op` refused to be cut along.
    """
    _check_shape(op, args, whole, "the whole")
    limit = tolerance(whole.dtype) * whole.nan_to_num(0, 0, 0).abs().max().item()
    refused = set()
    for box in boxes:
        part, given, want = op, args, whole
        for axis, lo, hi in box:
            try:
                piece = part.region(axis, lo, hi, abstracts(given), AbstractTensor.of(want))
            except Refusal:
                refused.add(axis)
                continue
            where = f"rows {lo} to {hi} of axis {axis}"
            if not 0 <= piece.lo <= lo < hi <= piece.hi <= want.shape[axis]:
                raise AssertionError(f"{where} are not among rows {piece.lo} to {piece.hi}")
            part, given = piece.op, _needed(piece, given, where)
            want = want.narrow(axis, piece.lo, piece.hi - piece.lo)
            try:
                got = part.lower(*given)
            except RuntimeError as error:
                raise AssertionError(f"{where} cannot be computed alone: {error}") from error
            _check_shape(part, given, got, where)
            if (kind := AbstractTensor.of(got)) != AbstractTensor.of(want):
                raise AssertionError(f"{where}, computed alone, are {described(kind)}")
            if not got.allclose(want, rtol=0, atol=limit, equal_nan=True):
                reads = " and ".join(f"{n.lo} to {n.hi}" for n in piece.needs if n) or "all"
                raise AssertionError(
                    f"{where}, computed from rows {reads} alone, differ from those of the whole "
                    f"{described(AbstractTensor.of(whole))}"
                )
    return refused


def abstracts(args: Sequence[Any]) -> list[Abstract]:
    return [AbstractTensor.of(a) if torch.is_tensor(a) else ValueNode(a).abstract for a in args]


def _check_shape(op: Op, args: Sequence[Any], got: torch.Tensor, where: str) -> None:
    if (inferred := op.infer(abstracts(args))) != (made := AbstractTensor.of(got)):
        raise AssertionError(
            f"for {where} the shape rule gives {described(inferred)}, "
            f"but the operator gives {described(made)}"
        )


def _needed(piece: Piece, args: Sequence[Any], where: str) -> list[Any]:
    given = []
    for arg, need in zip(args, piece.needs, strict=True):
        if need is None:
            given.append(arg)
        elif not 0 <= need.lo <= need.hi <= arg.shape[need.axis]:
            raise AssertionError(f"{where} need rows {need.lo} to {need.hi}, outside their operand")
        elif need.hi > need.lo:
            given.append(arg.narrow(need.axis, need.lo, need.hi - need.lo))
    return given
