"""Checking that errors stay local, on inputs with missing data, zeros, NaNs and infinities."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..check.compare import tolerance
from ..ir import FuncGraph
from ..ops import ConvBase, evaluate
from ..ops.evaluate import lowering
from ..ops.statistics import accumulator
from ..signature.model import example_inputs
from .assertions import leaves, run_flat
from .random_graphs import in_float64

MARKS = (math.nan, math.inf, -math.inf, -9999.0, -1e20, 0.0)
"""The values that `assert_local` puts into inputs."""


def assert_local(
    a: FuncGraph,
    b: FuncGraph | Callable[..., Any],
    marks: Sequence[float] = MARKS,
    *,
    seed: int = 0,
) -> None:
    """Raise AssertionError unless each mark moves only the outputs of `b` that it reaches in `a`.

    A mark takes the place of a pixel and a box of the noise in each floating-point input, and a
    zero takes the place of all else. What those places reach is found by putting NaNs there.
    """
    __tracebackhide__ = True
    Marked(a, marks, seed).check(b)


class Marked:
    """Inputs with marks in them, and what a graph makes of each. Many can be checked against it."""

    def __init__(self, graph: FuncGraph, marks: Sequence[float] = MARKS, seed: int = 0) -> None:
        noise, dice = example_inputs(graph, seed), random.Random(seed)
        places = [_places(x, dice) if _is_float(x) else None for x in noise]

        def marked(mark: float) -> list[Any]:
            return [
                x if at is None else x.masked_fill(at if mark else ~at, _within(mark, x.dtype))
                for x, at in zip(noise, places, strict=True)
            ]

        self._graph = graph
        self._scales = [want.abs().max().item() for want in _reference(graph, noise)]
        self._reaches = [y.isnan() for y in _reference(graph, marked(math.nan))]
        self._cases = [(mark, given := marked(mark), _reference(graph, given)) for mark in marks]

    def check(self, model: FuncGraph | Callable[..., Any]) -> None:
        __tracebackhide__ = True
        for mark, inputs, wanted in self._cases:
            outputs = zip(run_flat(model, inputs), wanted, self._reaches, self._scales, strict=True)
            for index, (got, want, reached, scale) in enumerate(outputs):
                wrong = _wrong(got, want, reached, scale, mark)
                if mark == 0 and (lost := ~reached & (want == 0) & (got != 0)).any():
                    # Terms that cancel only with these very weights are no window of zeros.
                    wrong |= lost & (in_float64(self._graph, inputs, _shaken)[index] == 0)
                if wrong.any():
                    first = tuple(wrong.nonzero()[0].tolist())
                    raise AssertionError(
                        f"with {mark} in the input, {int(wrong.sum())} values of output {index} "
                        f"are wrong: {got[first].item()} at {first} should be {want[first].item()}"
                    )


def _wrong(
    got: torch.Tensor, want: torch.Tensor, reached: torch.Tensor, scale: float, mark: float
) -> torch.Tensor:
    limit = tolerance(want.dtype) * scale
    gap = (got.to(accumulator(want.dtype)) - want).abs()
    moved = ~((gap <= limit) | (got == want) | (got.isnan() & want.isnan()))
    if mark == 0:
        return torch.where(reached, got.isnan() != want.isnan(), moved)
    if math.isinf(mark):  # the order of a sum may turn it into a NaN, but not into a number
        return torch.where(reached, want.isinf() & (got != want) & ~got.isnan(), moved)
    return moved & ~(reached & got.isnan() if math.isnan(mark) else reached)


def _shaken(weight: torch.Tensor) -> torch.Tensor:
    """Each value a little larger, and by another factor."""
    if not weight.is_floating_point():
        return weight
    return weight * (1 + torch.rand(weight.shape, generator=torch.Generator().manual_seed(0)) / 100)


def _places(x: torch.Tensor, dice: random.Random) -> torch.Tensor:
    """One element, and a box across the channels. Both favour the borders."""

    def start(extent: int) -> int:
        return dice.choice((0, extent - 1, *(dice.randrange(extent) for _ in range(3))))

    places = torch.zeros_like(x, dtype=torch.bool)
    places[tuple(map(start, x.shape))] = True
    box = [slice(first := start(n), first + dice.randint(1, max(1, n // 4))) for n in x.shape]
    places[tuple(slice(None) if axis == 1 else rows for axis, rows in enumerate(box))] = True
    return places


def _reference(graph: FuncGraph, inputs: Sequence[Any]) -> list[torch.Tensor]:
    """Convolutions of half types run in float32, as torch's own let a NaN out of its window."""

    def lower(op: Any) -> Callable[..., Any]:
        if not isinstance(op, ConvBase):
            return lowering(op)
        return lambda *args: op.lower(*(t.to(accumulator(t.dtype)) for t in args)).to(args[0].dtype)

    with torch.no_grad():
        return leaves(evaluate(graph, inputs, lower=lower))


def _is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel() > 0


def _within(mark: float, dtype: torch.dtype) -> float:
    return max(mark, torch.finfo(dtype).min) if math.isfinite(mark) else mark
