"""Weights in the order in which the kernels read them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from .abi import D, H, Panel, W
from .geometry import CHUNK, COLUMNS

_POINTS = {
    (2, 3): (0, 1, -1),
    (4, 2): (1.5, -1.5, 0.625, -0.625),
    (4, 3): (0, 0.625, -0.625, 1.5, -1.5),
    (4, 4): (0.375, -0.375, 0.875, -0.875, 1.625, -1.625),
}
"""Where Winograd's tiles of so many outputs and taps interpolate, besides infinity."""


def panel_table(
    phases: Sequence[int], kernel: Sequence[int], groups: int, depth: int, outputs: int, width: int
) -> list[Panel]:
    """No panel reaches into another group, or another phase of a transposed convolution."""
    each = outputs // groups

    def lacks(phase: Sequence[int]) -> int:
        axes = zip((D, H, W), phase, kernel, phases, strict=True)
        return sum(1 << axis for axis, p, k, stride in axes if 0 < k % stride <= p)

    return [
        Panel(
            group * depth, group * each + first, min(width, each - first), (0, *phase), lacks(phase)
        )
        for phase in itertools.product(*map(range, phases))
        for group in range(groups)
        for first in range(0, each, width)
    ]


def in_panels(values: torch.Tensor, parts: int, width: int) -> torch.Tensor:
    """From [channel][...] to [panel][...][channel of the panel], for `parts` runs of channels."""
    rows = values.reshape(parts, values.shape[0] // parts, -1)
    if missing := -rows.shape[1] % width:
        rows = F.pad(rows, (0, 0, 0, missing))
    return rows.reshape(-1, width, rows.shape[2]).transpose(1, 2).contiguous()


def for_direct(weight: torch.Tensor, parts: int, width: int) -> torch.Tensor:
    """To [panel][tap][input channel][channel of the panel]. Two plain transpositions are much
    faster than one of all axes."""
    by_input: torch.Tensor = in_panels(weight, parts, width).unflatten(1, (weight.shape[1], -1))
    return by_input.transpose(1, 2).contiguous().flatten(1, 2)


def folded(direct: torch.Tensor, fold: int) -> torch.Tensor:
    """From the result of `for_direct`: each channel has its weights for `fold` inputs in a row."""
    by_step: torch.Tensor = direct.unflatten(1, (-1, fold))
    return by_step.transpose(2, 3).flatten(2).contiguous()


def unfolded(direct: torch.Tensor, fold: int) -> torch.Tensor:
    by_channel: torch.Tensor = direct.unflatten(2, (-1, fold))
    return by_channel.transpose(2, 3).flatten(1, 2)


def for_winograd(direct: torch.Tensor, kernel: Sequence[int], rows: int) -> torch.Tensor:
    """From the result of `folded` to [panel][point along W][point along H][D][chunk]... It is
    transformed in float64, a panel at a time."""
    (_, down, across), (panels, count, width) = kernel, direct.shape
    chunk, each = min(across, CHUNK), count // math.prod(kernel) * width
    both = torch.einsum("xw,yh->xyhw", _transform(COLUMNS, chunk), _transform(rows, down))
    matrix, missing = both.flatten(2).flatten(0, 1), -across % chunk
    summed = kernel[0] * (across + missing) // chunk
    packed = direct.new_empty(panels, len(matrix), summed, each)
    for panel, part in zip(packed, direct, strict=True):
        taps = F.pad(part.view(-1, across, each).double(), (0, 0, 0, missing))
        panel.copy_((matrix @ taps.view(summed, -1, each)).transpose(0, 1))
    return packed


def gains(weight: torch.Tensor, lanes: int) -> torch.Tensor:
    """How much energy the weights make of each input channel, beside the one they make most of.

    The least is far from the denormal numbers, on which a processor is slow.
    """
    norms = torch.linalg.vector_norm(weight, dim=(0, *range(2, weight.dim())), dtype=torch.float64)
    shares = (norms / norms.max()).nan_to_num(1).square().clamp(min=1e-12)
    return F.pad(shares.float(), (0, -len(shares) % lanes))


def _transform(outputs: int, taps: int) -> torch.Tensor:
    """From the taps to their values at the points, each over its Lagrange denominator."""
    if outputs == 1:
        return torch.ones(1, 1, dtype=torch.float64, device="cpu")
    points = _POINTS[outputs, taps]
    scales = [math.prod(p - q for q in points if q != p) for p in points]
    scales[0] = abs(scales[0])  # points.h takes the first point with this sign
    rows = [[p**k / scale for k in range(taps)] for p, scale in zip(points, scales, strict=True)]
    return torch.tensor([*rows, [0] * (taps - 1) + [1]], dtype=torch.float64, device="cpu")
