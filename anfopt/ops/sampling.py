"""Where the rows of a resized tensor lie in its operand, and which rows each one mixes."""

from __future__ import annotations

import math

import attrs
import torch

from ..ir import Record
from .base import Op

TAPS = {"nearest": range(1), "linear": range(2), "cubic": range(-1, 3)}
"""The input rows that an output row reads, counted from the one that its position rounds to."""

_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
TF_CENTRED = "tf_half_pixel_for_nn"
"""Half a row further on than "half_pixel". It is for the nearest row, rounded down."""
COORDINATES = (*_CENTRED, "align_corners", "asymmetric", TF_CENTRED)
ROUNDINGS = {
    "floor": (0.0, torch.floor),
    "ceil": (0.0, torch.ceil),
    "round_prefer_floor": (-0.5, torch.ceil),
    "round_prefer_ceil": (0.5, torch.floor),
}


@attrs.frozen
class Sampling(Record):
    """An axis of `size` rows becomes one of `resized`. Positions are divided by `scale`, which is
    `resized / size` where it is None.

    A piece has a `window`: the first row that it makes, the row after its last, and the first
    input row that it is given. Beyond the rows given, the nearest of them repeats.
    """

    size: int
    resized: int
    scale: float | None = None
    window: tuple[int, int, int] | None = None

    @property
    def bounds(self) -> tuple[int, int, int]:
        return self.window or (0, self.resized, 0)

    @property
    def rows(self) -> int:
        """How many rows are made."""
        return self.bounds[1] - self.bounds[0]


@attrs.frozen
class Sampler(Op):
    """The settings of a Resize.

    `mode` is "nearest", "linear" or "cubic". `coordinates`, `rounding` (of "nearest") and
    `cubic_a` are ONNX's. Torch's nearest is "asymmetric" with "floor", and its nearest-exact is
    "half_pixel" with "round_prefer_ceil". Positions are rounded as torch's kernels round them or,
    if `divided`, as ONNX Runtime does: it divides by the scale, in float32.
    """

    axes: tuple[Sampling, ...]
    mode: str = "linear"
    coordinates: str = "half_pixel"
    rounding: str = "floor"
    cubic_a: float = -0.75
    divided: bool = False

    def _step(self, s: Sampling) -> float:
        """Input rows per output row."""
        if self.coordinates == "align_corners":
            return (s.size - 1) / (s.resized - 1) if s.resized > 1 else 0.0
        return 1 / s.scale if s.scale else s.size / s.resized

    def positions(
        self, s: Sampling, dtype: torch.dtype, device: torch.device
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """For each row made, the input row that its position rounds to, and how far past it is."""
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        step = self._step(s) if wide == torch.float64 else _single(self._step(s))
        rows = torch.arange(*s.bounds[:2], dtype=torch.float64, device=device)
        if self.divided:
            exact = self._quotients(s, rows.float())
        elif self.coordinates not in _CENTRED:
            exact = (rows + 0.5 * (self.coordinates == TF_CENTRED)) * step
        elif self.coordinates == "pytorch_half_pixel" and s.resized == 1:
            exact = rows
        else:
            exact = (rows + 0.5) * step - 0.5
            if self.coordinates == "half_pixel_symmetric":
                exact = exact + (s.size - s.resized * self._step(s)) / 2
        position = exact.to(wide)  # rounded once, as by a fused multiply-add
        shift, rounded = ROUNDINGS[self.rounding if self.mode == "nearest" else "floor"]
        if self.divided and shift:  # ONNX Runtime takes what is this near to be a tie
            tie = position.floor() + 0.5
            position = torch.where((position - tie).abs() <= 1e-6, tie, position)
        row = rounded((position + shift).float())
        return row.long(), (position - row).clamp(0, 1)

    def _quotients(self, s: Sampling, rows: torch.Tensor) -> torch.Tensor:
        """Divisors are tensors, since torch would multiply by the reciprocal of a number."""
        if self.coordinates == "align_corners":
            return rows * (s.size - 1) / torch.full_like(rows, max(s.resized - 1, 1))
        scale = torch.full_like(rows, s.scale or s.resized / s.size)
        if self.coordinates == "asymmetric":
            return rows / scale
        if self.coordinates == TF_CENTRED:
            return (rows + 0.5) / scale
        if self.coordinates == "pytorch_half_pixel" and s.resized == 1:
            return rows
        if self.coordinates == "half_pixel_symmetric":
            offset = s.size / 2 * (1 - torch.full_like(rows, s.resized) / (scale * s.size))
            return (offset + (rows.double() + 0.5) / scale - 0.5).float()
        return (rows + 0.5) / scale - 0.5

    def taps(
        self, s: Sampling, given: int, dtype: torch.dtype, device: torch.device
    ) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
        """Each row made is a sum of some of the `given` rows: their indices, and their weights.

        Rows with a weight of 0 are those that torch reads, since a NaN in one still spreads.
        """
        row, t = self.positions(s, dtype, device)
        row, taps = row - s.bounds[2], list(TAPS[self.mode])
        if self.mode == "linear":
            row, t = row.clamp(min=0), t.masked_fill(row < 0, 0)
            taps = [0, 0] if self._keeps_rows(s) else taps
        picks = [(row + tap).clamp(0, given - 1) for tap in taps]
        weights: list[torch.Tensor | None] = [None] if self.mode == "nearest" else [1 - t, t]
        if self.mode == "cubic":
            a = self.cubic_a
            near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, 1 - t)]
            far = [((a * d - 5 * a) * d + 8 * a) * d - 4 * a for d in (t + 1, 2 - t)]
            weights = [far[0], *near, far[1]]
        return list(zip(picks, weights, strict=True))

    def _keeps_rows(self, s: Sampling) -> bool:
        """Whether each row is made at the position of the same input row."""
        return s.size == s.resized and self._step(s) == 1


def _single(value: float) -> float:
    """The nearest float32."""
    mantissa, exponent = math.frexp(value)
    return math.ldexp(round(mantissa * 2**24), exponent - 24)
