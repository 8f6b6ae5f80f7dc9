"""Where decisions may differ: at the elements that change when scores move within tolerance.

The source's own tail is run on nudged scores, so no kind of decision needs a rule of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .compare import tolerance
from .measure import Runner
from .running import outputs_of

_ROUNDS = 24
"""Pairs of nudges. Each finds a given tie between two scores with a chance of a half."""

_LEAST_ROUNDS = 4
"""These many are always made, to see how much of the output ties."""


class Ties:
    """The range of each element of a tail's outputs, over the nudges made so far.

    `slack` gives, for each operand that is a score, how far it may move as a relative error.
    """

    def __init__(self, tail: Runner, operands: Sequence[Any], slack: Mapping[int, float]) -> None:
        self._low = self._high = [_ordered(value) for value in outputs_of(tail, operands)]
        self._outcomes = (outputs_of(tail, nudged) for nudged in _nudges(operands, slack))
        for _ in range(_LEAST_ROUNDS):
            self._widen()

    def excused(
        self, place: int, got: torch.Tensor, want: torch.Tensor, *, labels: bool
    ) -> torch.Tensor:
        """Which elements of output `place` differ, and tie. Any label will do at a tie; a
        quantity must be within its range."""
        got, want = _ordered(got), _ordered(want)
        margin = tolerance(want.dtype) * _largest(want) if want.is_floating_point() else 0
        differing = (got < want - margin) | (got > want + margin)
        while True:
            low, high = self._low[place] - margin, self._high[place] + margin
            if low.shape != want.shape:
                return torch.zeros_like(differing)
            excused = differing & (self._low[place] < self._high[place])
            for value in [want] if labels else [want, got]:
                excused &= (low <= value) & (value <= high)
            if excused.equal(differing) or not self._widen():
                return excused

    def share(self, place: int, *, labels: bool) -> float:
        """How much of output `place` is left open: 1 if any value would pass anywhere."""
        low, high = self._low[place], self._high[place]
        if labels:
            return int((low < high).sum()) / low.numel()
        extent = float(high.max()) - float(low.min())
        return (high.float() - low.float()).mean().item() / extent if extent else 0.0

    def _widen(self) -> bool:
        """Make one more pair of nudges, unless all have been made."""
        pair = list(itertools.islice(self._outcomes, 2))
        for outputs in pair:
            # A nudge may change the shape of an output, as of `nonzero`.
            values = [
                _ordered(new) if new.shape == old.shape else old
                for new, old in zip(outputs, self._low, strict=True)
            ]
            self._low = list(map(torch.minimum, self._low, values))
            self._high = list(map(torch.maximum, self._high, values))
        return bool(pair)


def _nudges(operands: Sequence[Any], slack: Mapping[int, float]) -> Iterator[list[Any]]:
    """All scores up and then down, which finds thresholds; then each at random, and the reverse.

    A score stays within the range that its tensor has, since a cast may wrap around outside it.
    """
    generator = torch.Generator().manual_seed(0)
    bounds = {i: _finite_range(operands[i]) for i in slack}
    for number in range(_ROUNDS):
        signs = {
            i: torch.randint(2, operands[i].shape, generator=generator, dtype=torch.int8) * 2 - 1
            if number
            else torch.ones((), dtype=torch.int8)
            for i in slack
        }
        for direction in (1, -1):
            nudged = list(operands)
            for i, (low, high) in bounds.items():
                score, step = operands[i], direction * slack[i] * max(-low, high)
                moved = score.add(signs[i], alpha=step)
                if score.numel() > 1:
                    moved.clamp_(low, high)
                nudged[i] = moved.where(score.isfinite(), score)
            yield nudged


def _finite_range(score: torch.Tensor) -> tuple[float, float]:
    finite = score if score.isfinite().all() else score[score.isfinite()]
    return (finite.min().item(), finite.max().item()) if finite.numel() else (0.0, 0.0)


def _largest(value: torch.Tensor) -> float:
    return max(map(abs, _finite_range(value)))


def _ordered(value: torch.Tensor) -> torch.Tensor:
    """In a dtype for which torch has comparisons and arithmetic."""
    if value.dtype == torch.bool:
        return value.to(torch.uint8)
    return value.long() if value.dtype in (torch.uint16, torch.uint32, torch.uint64) else value
