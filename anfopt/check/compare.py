"""What "the same answer" means."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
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
    worst = scale = 0.0
    for _, a, b in chunks(got, want):
        errors, magnitude = differences(a, b)
        worst, scale = max(worst, errors.max().item()), max(scale, magnitude)
        if worst == math.inf:
            same_nans = torch.equal(_wide(a).isnan(), _wide(b).isnan())
            return worst, "its infinities differ" if same_nans else "its NaNs are in other places"
    return (worst / scale if scale else math.inf if worst else 0.0), None


def chunks(
    got: torch.Tensor, want: torch.Tensor
) -> Iterator[tuple[tuple[int, ...], torch.Tensor, torch.Tensor]]:
    """Small pieces of two tensors on the CPU, each pair after the index of its first element.

    They let a huge output be checked in little memory.
    """
    pending = [((0,) * want.ndim, got.detach(), want.detach())] if want.numel() else []
    while pending:
        origin, a, b = pending.pop()
        if b.numel() <= _CHUNK:
            yield origin, a.cpu(), b.cpu()
            continue
        axis = next(i for i, size in enumerate(b.shape) if size > 1)
        (a0, a1), (b0, b1) = a.chunk(2, axis), b.chunk(2, axis)
        middle = (*origin[:axis], origin[axis] + b0.shape[axis], *origin[axis + 1 :])
        pending += [(middle, a1, b1), (origin, a0, b0)]


def differences(got: torch.Tensor, want: torch.Tensor) -> tuple[torch.Tensor, float]:
    """`|got - want|`, infinite where a NaN or an infinity is not matched; and the largest finite
    `|want|`."""
    x, y = _wide(got), _wide(want)
    errors = (x - y).abs()
    if not errors.isfinite().all():
        matched = (x == y) | (x.isnan() & y.isnan())
        errors = errors.nan_to_num(math.inf, math.inf).where(~matched, 0)
        y = y.where(y.isfinite(), 0)
    if not tolerance(want.dtype):  # float64 cannot tell large integers apart
        errors = errors.maximum(got != want)
    return errors, y.abs().max().item()


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64)
