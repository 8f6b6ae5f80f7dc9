"""What "the same answer" means."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import torch

__all__ = ["Comparison", "compare_outputs", "relative_error", "tolerance"]

_CHUNK = 1 << 20


@attrs.frozen
class Comparison:
    """One output against its reference. `problem` is a difference that no number measures."""

    name: str
    error: float
    tolerance: float
    problem: str | None = None

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        detail = f"relative error {self.error:.2e} (tolerance {self.tolerance:.0e})"
        return f"{self.name}: {self.problem or detail}"


def tolerance(dtype: torch.dtype) -> float:
    """The largest relative error that is still the same answer. Integers must be equal."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    return {8: 1e-10, 4: 1e-4}.get(dtype.to_real().itemsize, 2e-2)


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    """`max|got - want| / max|want|` over the finite elements of `want`.

    It is infinite unless shapes, dtypes, NaNs and infinities are the same.
    """
    return _measure(got, want)[0]


def compare_outputs(
    got: Sequence[Any], want: Sequence[Any], names: Sequence[str] | None = None
) -> list[Comparison]:
    """Compare flat outputs one by one: tensors, Python numbers, strings, lists or None."""
    if len(got) != len(want):
        return [Comparison("outputs", math.inf, 0.0, f"there are {len(got)}, not {len(want)}")]
    labels = [f"output {i}" for i in range(len(want))] if names is None else names
    return [_compare(*each) for each in zip(labels, got, want, strict=True)]


def _compare(name: str, got: Any, want: Any) -> Comparison:
    if isinstance(got, float) and isinstance(want, float):
        got, want = torch.tensor(got), torch.tensor(want)
    if isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor):
        error, problem = _measure(got, want)
        return Comparison(name, error, tolerance(want.dtype), problem)
    if type(got) is not type(want):
        problem = f"its type is {type(got).__name__}, not {type(want).__name__}"
        return Comparison(name, math.inf, 0.0, problem)
    if isinstance(want, list):  # an ONNX sequence: its worst item stands for it
        items = compare_outputs(got, want, [f"{name}[{i}]" for i in range(len(want))])
        same = Comparison(name, 0.0, 0.0)
        return max(items, key=lambda item: (not item.ok, item.error), default=same)
    if not np.array_equal(got, want):
        return Comparison(name, math.inf, 0.0, f"it is {got!r}, not {want!r}")
    return Comparison(name, 0.0, 0.0)


def _measure(got: torch.Tensor, want: torch.Tensor) -> tuple[float, str | None]:
    if got.shape != want.shape:
        return math.inf, f"its shape is {tuple(got.shape)}, not {tuple(want.shape)}"
    if got.dtype != want.dtype:
        return math.inf, f"its dtype is {got.dtype}, not {want.dtype}"
    wide = torch.complex128 if want.is_complex() else torch.float64
    worst = scale = 0.0
    pending = [(got.detach(), want.detach())] if want.numel() else []
    while pending:
        a, b = pending.pop()
        if b.numel() > _CHUNK:  # halve it, so that checking a huge output takes little memory
            axis = next(i for i, size in enumerate(b.shape) if size > 1)
            pending += zip(a.chunk(2, axis), b.chunk(2, axis), strict=True)
            continue
        x, y = a.cpu().to(wide), b.cpu().to(wide)
        if not (x.isfinite().all() and y.isfinite().all()):
            if not torch.equal(x.isnan(), y.isnan()):
                return math.inf, "its NaNs are in other places"
            infinite = (x.isinf() | y.isinf()) & ~y.isnan()
            if not torch.equal(x[infinite], y[infinite]):
                return math.inf, "its infinities differ"
            x, y = x.where(y.isfinite(), 0), y.where(y.isfinite(), 0)
        if not tolerance(want.dtype) and not torch.equal(a.cpu(), b.cpu()):
            worst = max(worst, 1.0)  # float64 cannot tell large integers apart
        worst = max(worst, (x - y).abs().max().item())
        scale = max(scale, y.abs().max().item())
    return (worst / scale if scale else math.inf if worst else 0.0), None
