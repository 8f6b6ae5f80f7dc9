"""How much an output can show. A wrong halo puts one row in the place of its neighbour, so it
shows only where neighbouring rows differ by more than the tolerance."""

from __future__ import annotations

from typing import Any

import attrs
import torch

from ..report.differences import spatial_axes
from .compare import chunks, differences, tolerance

FEW = 16
"""An output of up to this many elements is a few figures, and has no rows."""

_BAND = 8
"""Rows are taken in bands of this many, since upsampling repeats them."""

_CLEAR = 1e-2
"""The least step between rows, and the least largest value, of a well-behaved output."""


@attrs.frozen
class Contrast:
    """The `largest` step from a row to the next and the `usual` one, as fractions of `scale`,
    the largest finite value. `finite` is the share of the elements that are finite."""

    finite: float = 1.0
    scale: float = 1.0
    largest: float = 1.0
    usual: float = 1.0
    tolerance: float = 0.0

    @property
    def grade(self) -> float:
        """1 for an output that is well behaved, and less the less it can show.

        A step in a few rows alone, as at a border, earns no more than half.
        """
        steps = (self.usual + min(self.largest, 1) * _CLEAR / 2) / max(_CLEAR, 4 * self.tolerance)
        finite = 1 if self.finite == 1 else self.finite / 2
        return min(steps, 1) * (1 if self.scale >= _CLEAR else 0.5) * finite

    @property
    def blindness(self) -> str | None:
        """Why no wrong halo could show, if none could."""
        if not self.finite:
            return "has no finite value"
        return "is the same everywhere" if self.largest <= self.tolerance else None


def contrast_of(output: Any) -> Contrast:
    if not isinstance(output, torch.Tensor) or not output.numel():
        return Contrast()
    finite, scale = 0, 0.0
    for _, piece, _ in chunks(output, output):
        sizes = differences(piece, torch.zeros_like(piece))[0]
        finite += int(sizes.isfinite().sum())
        scale = max(scale, sizes.nan_to_num(posinf=0).max().item())
    share = finite / output.numel()
    if output.numel() <= FEW:
        return Contrast(share, usual=0.0 if _is_saturated(output) else 1.0)
    steps = [_steps(output, axis) / (scale or 1) for axis in spatial_axes(output.shape)]
    largest = max(each.max().item() for each in steps)
    usual = max(each.median().item() for each in steps)
    return Contrast(share, scale, largest, usual, tolerance(output.dtype))


def _is_saturated(figures: torch.Tensor) -> bool:
    """Whether these floats are all 0, 1 or -1, as the probabilities of a model that is sure."""
    if not figures.is_floating_point():
        return False
    sizes = figures.double().abs()
    return bool((sizes.minimum((sizes - 1).abs()) < _CLEAR).all())


def _steps(output: torch.Tensor, axis: int) -> torch.Tensor:
    """For each band along `axis`, the largest finite step from a row to the next."""
    rows = output.shape[axis] - 1
    steps = torch.zeros(-(-rows // _BAND), dtype=torch.float64)
    for origin, a, b in chunks(output.narrow(axis, 0, rows), output.narrow(axis, 1, rows)):
        sizes = differences(a, b)[0].nan_to_num(posinf=0).movedim(axis, 0)
        bands = (origin[axis] + torch.arange(len(sizes))) // _BAND
        steps.scatter_reduce_(0, bands, sizes.reshape(len(sizes), -1).amax(1), "amax")
    return steps
