"""Takes up what plugins have declared of their operators, after a trial of each call.

A trial runs the operator on a thin slab of noise for each axis, with the call's own weights and
arguments, and compares a few pieces with the whole. It also sees how much memory a call takes.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import attrs
import torch

from anfopt.analysis.scratch.dry_run import real_peak
from anfopt.analysis.scratch.kernel import WORKSPACE
from anfopt.check.rules import check_pieces
from anfopt.errors import DeclarationError, ShapeError
from anfopt.ir import AbstractTensor, AnfNode, CNode, as_tensor, compatible, weight_of
from anfopt.ir.abstract import described
from anfopt.ir.variables import peek
from anfopt.ops import Foreign, Refusal
from anfopt.ops.custom import Custom
from anfopt.ops.declaring import declared, is_declared
from anfopt.ops.statistics import widened
from anfopt.ops.tracers import unwatched
from anfopt.passbase import PassContext, register_pass
from anfopt.pattern import Match, Rule, call
from anfopt.target.machine import within_reach

from ..rewriting import RewritePass

_LONG, _SHORT = 256, 8
"""The most rows of a slab along the axis on trial, and along the others."""

_SOME = 32
"""Stands for a dynamic extent of another axis. It leaves room for a window without padding."""

_RANGES = (-3, 3), (0, 1), (0, 255)
"""Of the noise, in turn: an operator may take logarithms, or have a threshold for pictures."""

_DENSE_COPIES = 1
"""A strip's operands are made contiguous, and its result is cropped."""


@register_pass
@attrs.frozen
class ApplyDeclarations(RewritePass):
    """Let custom operators stream as their plugins declare, once a trial has borne that out."""

    name: ClassVar[str] = "apply_declarations"

    def rules(self, context: PassContext) -> Sequence[Rule]:
        pattern = call(Foreign, where=lambda node: is_declared(node.callee))
        return [Rule(pattern, functools.partial(self._applied, context), "custom operators")]

    def _applied(self, context: PassContext, m: Match) -> AnfNode | None:
        node = m.node
        shapes = [getattr(each.abstract, "shape", None) for each in (node, *node.args)]
        if any(shape is None or 0 in shape for shape in shapes):
            return None  # an operand that is a size becomes a number once the sizes are fixed
        try:
            with unwatched(), torch.no_grad():
                op = _tried(node, ["cpu", *within_reach([context.device])])
        except Refusal as refusal:
            if not any(d.node == node.name for d in context.report.refusals):
                self.note(context, node.name, "refused", str(refusal))
            return None
        except Exception as error:  # the plugin's code may raise anything
            is_ours = isinstance(error, AssertionError | DeclarationError | ShapeError)
            cause = str(error) if is_ours else f"{type(error).__name__}: {error}"
            raise DeclarationError(
                f"the declaration of {node.type_name} does not hold at {node.name!r}: {cause}"
            ) from error
        return node.like(op, node.args, node.abstract) if op else None


class _Slab(NamedTuple):
    """A small call that has run."""

    op: Custom
    args: list[torch.Tensor]
    whole: torch.Tensor


def _tried(node: CNode, devices: Sequence[str]) -> Custom | None:
    """The node's operator as declared; None if that needs sizes which are not fixed yet."""
    assert isinstance(node.callee, Foreign)
    operands = [arg.tensor for arg in node.args]
    op = declared(node.callee, operands)
    if type(op) is Custom and not all(each.is_static for each in operands):
        return None
    if not compatible(result := op.infer(operands), node.abstract):
        raise AssertionError(f"it would give {described(result)}, not {described(node.abstract)}")
    scratch = 0
    for axis in _cut_axes(op, operands):
        slabs = list(_slabs(op, node.args, axis, devices))
        _check_fresh(slabs[0])
        for slab in slabs:
            rows = slab.whole.shape[axis]
            spans = {(0, 1), (1, 4), (rows // 2, rows // 2 + 2), (rows - 1, rows)}
            check_pieces(
                *slab, [[(axis, lo, hi)] for lo, hi in sorted(spans) if 0 <= lo < hi <= rows]
            )
        scratch = max(scratch, _scratch(node, slabs[0]))
    return attrs.evolve(op, scratch=scratch) if scratch else None


def _scratch(node: CNode, slab: _Slab) -> int:
    """As a multiple of what grows with a strip. Only allocations by torch's operators are seen, so
    it is never less than what an unknown kernel is allowed."""
    computed = [x for x, arg in zip(slab.args, node.args, strict=True) if not weight_of(arg)]
    size = widened(map(AbstractTensor.of, (*computed, slab.whole)))
    return max(WORKSPACE, math.ceil(real_peak(slab.op.call, slab.args) / size) + _DENSE_COPIES)


def _cut_axes(op: Custom, operands: Sequence[AbstractTensor]) -> Iterator[int]:
    fixed = _fixed(operands, None, 0)
    result = as_tensor(op.infer(fixed))
    for axis, rows in enumerate(result.sizes):
        with contextlib.suppress(Refusal):
            if rows > 1 and op.region(axis, 0, 1, fixed, result):
                yield axis


def _fixed(
    operands: Sequence[AbstractTensor], back: int | None, extra: int
) -> list[AbstractTensor]:
    """With numbers for dynamic extents: long ones for those on the axis `back` from the end."""
    long = {each.dims[back] for each in operands if back and each.rank >= -back}
    return [
        AbstractTensor(
            each.dtype,
            tuple(
                n if isinstance(n, int) else (_LONG if n in long else _SOME) + extra
                for n in each.dims
            ),
        )
        for each in operands
    ]


def _slabs(
    op: Custom, args: Sequence[AnfNode], axis: int, devices: Sequence[str]
) -> Iterator[_Slab]:
    """One from the start of every axis, and one from the end, where dynamic extents are odd.

    Raises Refusal if the operator runs on neither.
    """
    operands, failures = [arg.tensor for arg in args], []
    back = axis - as_tensor(op.infer(operands)).rank
    for end in (0, 1):
        weights = [peek(weight) if (weight := weight_of(arg)) else None for arg in args]
        part, kinds = op, _fixed(operands, back, end)
        for each, rows in enumerate(as_tensor(op.infer(kinds)).sizes):
            count = min(rows, _LONG if each == axis else _SHORT)
            lo = (rows - count) * end
            with contextlib.suppress(Refusal):
                piece = part.region(each, lo, lo + count, kinds, as_tensor(part.infer(kinds)))
                assert isinstance(piece.op, Custom)
                part = attrs.evolve(piece.op, crops=())
                for i, need in enumerate(piece.needs):
                    if need:
                        kinds[i] = kinds[i].resized(need.axis, need.hi - need.lo)
                        if (value := weights[i]) is not None:
                            weights[i] = value.narrow(need.axis, need.lo, need.hi - need.lo)
        try:
            yield _run(part, kinds, weights, devices)
        except Refusal as refusal:
            failures.append(refusal)
    if len(failures) == 2:
        raise failures[0]


def _run(
    op: Custom,
    kinds: Sequence[AbstractTensor],
    weights: Sequence[torch.Tensor | None],
    devices: Sequence[str],
) -> _Slab:
    """On the first device and kind of noise that give an answer which can show a fault."""
    reason, dice = "", torch.Generator().manual_seed(0)
    for device in dict.fromkeys(devices):
        for low, high in _RANGES:
            pairs = zip(kinds, weights, strict=True)
            args = [(_noise(k, low, high, dice) if w is None else w).to(device) for k, w in pairs]
            try:
                whole = op.lower(*args)
            except Exception as error:
                reason = f"it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
                continue
            if whole.isfinite().all() and (whole != whole.flatten()[0]).any():
                return _Slab(op, args, whole)
            reason = "its answer is constant or not finite"
    raise Refusal(f"its declaration cannot be tried on noise, so it runs whole: {reason}")


def _noise(kind: AbstractTensor, low: int, high: int, dice: torch.Generator) -> torch.Tensor:
    if kind.dtype.is_floating_point or kind.dtype.is_complex:
        return torch.rand(kind.sizes, generator=dice, dtype=kind.dtype) * (high - low) + low
    return torch.randint(max(low, 0), high + 1, kind.sizes, generator=dice).to(kind.dtype)


def _check_fresh(slab: _Slab) -> None:
    """The runtime writes over a result that it has done with."""
    first, second = (slab.op.call.lower(*slab.args) for _ in range(2))
    taken = {each.untyped_storage().data_ptr() for each in (first, *slab.args)}
    if second.untyped_storage().data_ptr() in taken:
        raise AssertionError("it returns an operand or a buffer that it keeps, not a new tensor")
