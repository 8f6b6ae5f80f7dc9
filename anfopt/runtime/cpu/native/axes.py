"""How a tensor's axes stand for the D, H and W of a kernel."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .tasks import Triple


class Axes(NamedTuple):
    """For each, a spatial axis counted from 0, or -1."""

    d: int
    h: int
    w: int

    @classmethod
    def of(cls, axes: Iterable[int]) -> Axes:
        return cls(*[-1, -1, -1, *axes][-3:])

    def along(self, values: Sequence[int], missing: int = 1) -> Triple:
        d, h, w = (missing if axis < 0 else values[axis] for axis in self)
        return d, h, w

    @property
    def dims(self) -> list[int]:
        """The tensor's dimension for each of N, D, H, W and C."""
        return [0, *(-1 if axis < 0 else axis + 2 for axis in self), 1]
