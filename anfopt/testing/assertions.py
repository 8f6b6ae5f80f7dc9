"""Checking that graphs, and the pieces of an operator, give the same answer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ..check.compare import compare_outputs, tolerance
from ..ir import Abstract, AbstractTensor, FuncGraph, ValueNode, verify
from ..ops import Op, Refusal, evaluate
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
    op: Op, args: Sequence[Any], boxes: Iterable[Sequence[tuple[int, int, int]]] | None = None
) -> set[int]:
    """Raise AssertionError unless each box of the result, computed alone, is its part of the whole.

    A box is (axis, lo, hi) cuts, made in turn; the default is every run of rows along every axis.
    The shape rule is checked on each piece. Returns the axes that `op` refused to be cut along.
    """
    whole = op.lower(*args)
    assert op.infer(_abstracts(args)) == AbstractTensor.of(whole), f"the shape rule of {op}"
    limit = tolerance(whole.dtype) * whole.nan_to_num(0, 0, 0).abs().max().item()
    if boxes is None:
        ends = ((axis, hi + 1) for axis, size in enumerate(whole.shape) for hi in range(size))
        boxes = ([(axis, lo, hi)] for axis, hi in ends for lo in range(hi))
    refused = set()
    for box in boxes:
        part, given, want = op, args, whole
        for axis, lo, hi in box:
            try:
                piece = part.region(axis, lo, hi, _abstracts(given), AbstractTensor.of(want))
            except Refusal:
                refused.add(axis)
                continue
            where = f"rows {lo} to {hi} of axis {axis}, as {piece}"
            assert 0 <= piece.lo <= lo < hi <= piece.hi <= want.shape[axis], where
            assert all(need is None or 0 <= need.lo <= need.hi for need in piece.needs), where
            part, want = piece.op, want.narrow(axis, piece.lo, piece.hi - piece.lo)
            given = [
                arg if need is None else arg.narrow(need.axis, need.lo, need.hi - need.lo)
                for arg, need in zip(given, piece.needs, strict=True)
                if need is None or need.hi > need.lo
            ]
            got = part.lower(*given)
            kinds = {part.infer(_abstracts(given)), AbstractTensor.of(got)}
            assert kinds == {AbstractTensor.of(want)}, where
            assert got.allclose(want, rtol=0, atol=limit, equal_nan=True), where
    return refused


def _abstracts(args: Sequence[Any]) -> list[Abstract]:
    return [AbstractTensor.of(a) if torch.is_tensor(a) else ValueNode(a).abstract for a in args]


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
