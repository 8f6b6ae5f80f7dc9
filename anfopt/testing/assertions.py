"""Checking that graphs, and the pieces of an operator, give the same answer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ..check.compare import compare_outputs
from ..check.rules import Box, check_pieces
from ..ir import AbstractTensor, FuncGraph, verify
from ..ops import Foreign, Op, evaluate
from ..ops.declaring import declared, is_declared, named
from ..ops.foreign import resolve
from ..signature.model import example_inputs


def assert_equivalent(
    a: FuncGraph,
    b: FuncGraph | Callable[..., Any],
    inputs: Sequence[Any] | None = None,
    *,
    seed: int = 0,
) -> None:
    """Raise AssertionError unless `b` gives the same answer as the reference graph `a`.

    Graphs are verified, then run on the plain evaluator. `b` may also be a function of the flat
    inputs, such as a module. Without `inputs`, they are noise drawn from `seed`.
    """
    __tracebackhide__ = True
    args = example_inputs(a, seed) if inputs is None else inputs
    assert_same(run_flat(b, args), run_flat(a, args))


def assert_same(got: Sequence[Any], want: Sequence[Any]) -> None:
    __tracebackhide__ = True
    faults = [str(each) for each in compare_outputs(got, want) if not each.ok]
    if faults:
        raise AssertionError("not the same answer\n" + "\n".join(faults))


def assert_region_rule(
    op: Any, args: Sequence[Any], boxes: Iterable[Box] | None = None
) -> set[int]:
    """Raise AssertionError unless each box of the result, computed alone, is its part of the whole.

    `op` is an Op, or a custom torch operator that has been declared.
    A box is (axis, lo, hi) cuts, made in turn; the default is every run of rows along every axis.
    The shape rule is checked on each piece. Returns the axes that `op` refused to be cut along.
    """
    __tracebackhide__ = True
    if not isinstance(op, Op):
        op, args = _declared_call(op, args)
    whole = op.lower(*args)
    if boxes is None:
        ends = ((axis, hi + 1) for axis, size in enumerate(whole.shape) for hi in range(size))
        boxes = ([(axis, lo, hi)] for axis, hi in ends for lo in range(hi))
    return check_pieces(op, args, whole, boxes)


def _declared_call(operator: Any, args: Sequence[Any]) -> tuple[Op, list[torch.Tensor]]:
    result = AbstractTensor.of(resolve(*named(operator))(*args))
    call, operands = Foreign.of(*named(operator), args, {}, result, torch.Tensor)
    if not is_declared(call):
        raise AssertionError(f"nothing has been declared of {call.type_name}")
    return declared(call, [AbstractTensor.of(each) for each in operands]), operands


def run_flat(model: FuncGraph | Callable[..., Any], inputs: Sequence[Any]) -> list[Any]:
    """The flat outputs for a copy of the inputs."""
    args = [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]
    with torch.no_grad():
        if isinstance(model, FuncGraph):
            verify(model)
            return leaves(evaluate(model, args))
        return leaves(model(*args))


def leaves(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]
