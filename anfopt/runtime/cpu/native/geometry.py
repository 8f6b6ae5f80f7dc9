"""A layer's shape, as the kernels see it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .abi import Kind

Triple = tuple[int, int, int]

COLUMNS = 4
"""Of a Winograd tile."""

CHUNK = 4
"""Winograd takes a filter of more than three taps along W in chunks of this many."""


class Axes(NamedTuple):
    """The spatial axes, counted from 0, that stand for a kernel's D, H and W; or -1."""

    d: int
    h: int
    w: int

    @classmethod
    def of(cls, axes: Iterable[int]) -> Axes:
        return cls(*[-1, -1, -1, *axes][-3:])

    def along(self, values: Sequence[int], missing: int = 1) -> Triple:
        extended = *values, missing
        return extended[self.d], extended[self.h], extended[self.w]

    @property
    def dims(self) -> list[int]:
        """The tensor's dimension for each of N, D, H, W and C."""
        return [0, *(-1 if axis < 0 else axis + 2 for axis in self), 1]


class Geometry(NamedTuple):
    """A layer along D, H and W. `size` is the result's, and `depth` the input channels that each
    output channel reads."""

    kind: Kind
    batch: int
    size: Triple
    inputs: int
    outputs: int
    kernel: Triple = (1, 1, 1)
    stride: Triple = (1, 1, 1)
    dilation: Triple = (1, 1, 1)
    depth: int = 1
    vectors: int = 1
    panels: int = 1
    rows: int = 1
    """Of a Winograd tile."""
    fold: int = 1
    phases: int = 1
    """Of a transposed convolution: the pixels that it makes for each of `size`."""
    is_half: bool = False

    @property
    def parted(self) -> int:
        """Threads share out the longest axis, which is mostly the same in all layers of a step."""
        return 0 if self.kind is Kind.ATTENTION else self.size.index(max(self.size))

    @property
    def points(self) -> int:
        tall = self.rows + self.kernel[1] - 1 if self.rows > 1 else 1
        return tall * (COLUMNS + min(self.kernel[2], CHUNK) - 1)

    @property
    def chunks(self) -> int:
        return math.ceil(self.kernel[2] / CHUNK)

    @property
    def tile(self) -> Triple:
        """The least box that whole Winograd tiles fill. Those of a dilated filter interleave."""
        if self.kind is not Kind.WINOGRAD:
            return 1, 1, 1
        return 1, self.rows * self.dilation[1] if self.rows > 1 else 1, COLUMNS * self.dilation[2]

    def panel_floats(self, lanes: int) -> int:
        taps = math.prod(self.kernel)
        if self.kind is Kind.WINOGRAD:
            taps = self.points * self.kernel[0] * self.chunks
        return taps * self.depth * self.vectors * lanes // self.fold
