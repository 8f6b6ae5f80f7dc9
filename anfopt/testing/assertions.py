"""Checking that two graphs give the same answer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..compare import compare_outputs
from ..ir import FuncGraph, verify
from ..ops import evaluate
from ..signature import example_inputs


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
    want, got = run_flat(a, args), run_flat(b, args)
    faults = [str(each) for each in compare_outputs(got, want) if not each.ok]
    if faults:
        raise AssertionError("not the same answer\n" + "\n".join(faults))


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
