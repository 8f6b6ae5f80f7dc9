"""A comparison of outputs for the report, with pictures of where they differ."""

from __future__ import annotations

import base64
import itertools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from ..check.compare import chunks, compare_outputs, differences
from .model import Check, ErrorView, Failure, OutputCheck

MAX_PICTURED = 8
"""How many outputs of one check get pictures: the wrong ones first, then the largest."""

_MAX_CELLS = {1: 1024, 2: 384, 3: 192}
"""The most cells along a side of a view, by the number of spatial axes."""

_NARROW = 4
"""An axis up to this long is taken for channels or a batch, wherever it lies."""


def checked(
    got: Sequence[Any],
    want: Sequence[Any],
    names: Sequence[str] | None,
    subject: str,
    reference: str,
    *,
    pictures: bool = False,
) -> Check:
    """Compare flat outputs. `subject` and `reference` say what gave them."""
    found = compare_outputs(got, want, names)
    outputs = [OutputCheck(c.name, c.ok, c.error, c.tolerance, c.problem) for c in found]
    if pictures and len(got) == len(want):
        drawable = [i for i in range(len(want)) if _can_draw(got[i], want[i])]
        for i in sorted(drawable, key=lambda i: (found[i].ok, -want[i].numel()))[:MAX_PICTURED]:
            outputs[i] = _pictured(outputs[i], got[i], want[i])
    error = max((each.error for each in found), default=0.0)
    return Check(subject, reference, error, all(each.ok for each in found), tuple(outputs))


def failure_of(check: Check) -> Failure | None:
    wrong = "; ".join(_described(output) for output in check.outputs if not output.ok)
    message = f"{check.subject} differs from {check.reference} on {check.input}: {wrong}"
    return None if check.ok else Failure("mismatch", message)


def _described(output: OutputCheck) -> str:
    error = f"relative error {output.error:.2e}, " if output.error < math.inf else ""
    return f"{output.name}: {error}{output.verdict}"


def spatial_axes(shape: Sequence[int]) -> list[int]:
    """The axes to draw along: one to three that are not the batch or the channels."""
    rank = len(shape)
    channels_last = rank > 2 and shape[-1] <= _NARROW < shape[1]
    start = (0 if rank == 3 else 1) if channels_last else 2 if rank > 3 else 0
    wide = [axis for axis in range(start, rank) if shape[axis] > _NARROW]
    return wide[-(3 if rank > 3 else 2) :] or [max(range(rank), key=lambda a: (shape[a], a))]


def _can_draw(got: Any, want: Any) -> bool:
    tensors = isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)
    return tensors and got.shape == want.shape and want.numel() > 1


def _pictured(output: OutputCheck, got: torch.Tensor, want: torch.Tensor) -> OutputCheck:
    """A cell holds the largest error in it, so that a seam of one row survives any scaling."""
    shape = tuple(want.shape)
    axes = spatial_axes(shape)
    cell = {axis: math.ceil(shape[axis] / _MAX_CELLS[len(axes)]) for axis in axes}
    grids = {
        seen: torch.zeros([math.ceil(shape[a] / cell[a]) for a in seen], dtype=torch.float64)
        for seen in reversed(list(itertools.combinations(axes, min(len(axes), 2))))
    }
    largest, scale, worst = 0.0, 0.0, None
    for origin, a, b in chunks(got, want):
        errors, magnitude = differences(a, b)
        scale = max(scale, magnitude)
        if (most := errors.max().item()) > largest:
            within = torch.unravel_index(errors.argmax(), errors.shape)
            largest, worst = most, tuple(o + int(i) for o, i in zip(origin, within, strict=True))
        for seen, grid in grids.items():
            others = [axis for axis in range(len(shape)) if axis not in seen]
            places = torch.zeros((), dtype=torch.int64)
            for axis, count in zip(seen, grid.shape, strict=True):
                cells = (origin[axis] + torch.arange(errors.shape[axis])) // cell[axis]
                places = places[..., None] * count + cells
            projected = errors.amax(others) if others else errors
            grid.view(-1).scatter_reduce_(0, places.flatten(), projected.flatten(), "amax")
    views = tuple(
        ErrorView(seen, tuple(cell[a] for a in seen), tuple(grid.shape), _levels(grid, scale))
        for seen, grid in grids.items()
    )
    return attrs.evolve(output, shape=shape, worst=worst, views=views)


def _levels(errors: torch.Tensor, scale: float) -> str:
    relative = errors / scale
    levels = (200 + 10 * relative.log10()).ceil().clamp(1, 254).where(relative < math.inf, 255)
    return base64.b64encode(levels.where(errors > 0, 0).to(torch.uint8).numpy().tobytes()).decode()
