"""The time and the scratch of a layer's tasks, for many kinds of task at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .abi import Kind
from .geometry import CHUNK, COLUMNS, Geometry

_RUN = 8
"""The adjacent pixels that channelwise.h computes together."""

_BLOCK_FLOATS = 80
"""What spans.h may list for a block of pixels."""

_TASK_CYCLES = 1500
_TILE_CYCLES = 50
"""To find a Winograd tile, and to guard it."""
_ROW_CYCLES = 150
"""The wait at the start of each row of a task's input, before prefetching has caught up."""
_PARTED_PANELS = 1.06
"""Tasks that share a Winograd box have less time each to ask for its result and the next input."""
_CACHE_SHARE = 0.6
_STRAY_BYTES_PER_CYCLE = 8
"""From the cache of another core, which may lie on another die."""
_WEIGHT_BYTES_PER_CYCLE = 12


def ceil(n: Any, unit: Any) -> Any:
    return -(-n // unit)


def up(n: Any, unit: int) -> Any:
    return ceil(n, unit) * unit


class Costs:
    """Of tasks that make a `box` for so many `panels`. Those, and so all that is counted of them,
    are arrays with an entry for each kind of task. The kernel computes so many `pixels` at once."""

    def __init__(
        self, layer: Geometry, box: Sequence[Any], panels: Any, lanes: int, pixels: int
    ) -> None:
        self._layer, self._box, self._panels = layer, box, panels
        self._lanes, self._pixels = lanes, pixels
        self._count, self._channels = math.prod(box), up(layer.inputs, lanes)
        self._width = ceil(layer.vectors, layer.fold) * lanes
        self._weights = panels * layer.panel_floats(lanes)
        (self._slices, self._rows, self._columns), read = _input_of(layer, box)
        self._patch = read * self._channels
        # Winograd's tiles in a slice, those that only later chunks read, and the floats of each.
        self._tiles = self._count // (layer.rows * COLUMNS * box[0])
        self._later = (layer.chunks - 1) * layer.dilation[2]
        self._depth = layer.inputs // layer.depth * up(layer.depth, lanes)

    def scratch(self) -> Any:
        """At least the floats that the kernel takes."""
        layer, count, channels = self._layer, self._count, self._channels
        if layer.kind is Kind.COPY:
            return self._staged() + 128
        lines = self._slices * self._rows
        copies = self._patch + count * (up(layer.outputs, self._lanes) + self._lanes)
        copies += (self._columns * (layer.kind is Kind.RESAMPLE) + 3) * channels
        lists = _BLOCK_FLOATS * (ceil(count, self._pixels) + 2) + 32 * lines + 640
        lists += 4 * math.prod(layer.kernel) * min(layer.depth, 8)
        if layer.kind is Kind.WINOGRAD:
            copies += self._points()
            copies += lines * (CHUNK - 1) * layer.dilation[2] * self._depth  # a last chunk's reach
            lists += (self._box[0] + 8) * (self._tiles + self._later) + count + 128
            lists += (24 + 20 * lines) * (self._depth // self._lanes + 1)  # the lines of its bands
        return copies + lists + self._staged()

    def cycles(self, cache: int, threads: int) -> Any:
        """For the whole layer, on cores that do two vector multiply-adds in each."""
        layer, box = self._layer, self._box
        # The last tasks along an axis may be short, but they are seldom cheap.
        along = zip(layer.size, box, strict=True)
        boxes = layer.batch * math.prod((ceil(n, m) + np.maximum(n / m, 1)) / 2 for n, m in along)
        total = boxes * ceil(layer.panels, self._panels)
        reading, in_turn = self._reading(), self._weights
        if layer.kind is Kind.WINOGRAD:
            in_turn = layer.panels * layer.panel_floats(self._lanes)
            if not layer.is_half:  # a thread transforms a box once, for all its tasks there
                reading *= np.minimum((boxes + threads - 1) / total, 1)
        cycles = reading + self._computing()
        if layer.kind is Kind.WINOGRAD:
            cycles *= np.where(self._panels < layer.panels, _PARTED_PANELS, 1)
        # Weights that do not stay in a core's cache are fetched while others are multiplied.
        room, reused = _CACHE_SHARE * cache / 4, self._reused()
        fetching = (reused + in_turn > room) * 4 * self._weights / _WEIGHT_BYTES_PER_CYCLE
        cycles = np.maximum(cycles, fetching) + fetching / 6
        cycles *= 1 + 0.08 * np.log2(np.maximum(reused / room, 1))
        if threads == 1:
            return total * (cycles + _TASK_CYCLES)
        rounds = np.maximum(total / threads, 1) + 0.5
        return rounds * (cycles + self._straying(threads) + _TASK_CYCLES)

    def _reading(self) -> Any:
        """The cycles until a task's input is ready to be multiplied."""
        layer = self._layer
        cycles = _ROW_CYCLES * self._slices * self._rows + self._patch / self._lanes
        if layer.kind is not Kind.WINOGRAD:
            return cycles
        each = 2.5 * layer.points * self._depth / self._lanes
        each += layer.inputs // layer.depth * _TILE_CYCLES
        return cycles + self._slices * (self._tiles + self._later) * each

    def _computing(self) -> Any:
        layer, (deep, tall, wide), lanes = self._layer, self._box, self._lanes
        products = self._weights / lanes / 2  # for a pixel or a tile
        if layer.kind is Kind.WINOGRAD:
            finishing = 3.5 * layer.points * self._panels * self._width / lanes
            return deep * (up(self._tiles, self._pixels) * products + self._tiles * finishing)
        if layer.kind is Kind.DIRECT:
            return up(self._count, self._pixels) * (products + 2 * self._panels * layer.vectors)
        if layer.kind is Kind.COPY:
            return 0
        vectors = deep * tall * up(wide, _RUN) * self._channels / lanes
        return vectors * (math.prod(layer.kernel) / 2 + 2)

    def _straying(self, threads: int) -> Any:
        """What a thread has beyond its even share of the parted axis, another had before."""
        layer = self._layer
        parts = ceil(layer.size[layer.parted], self._box[layer.parted])
        strayed = np.where(parts % threads == 0, 0, np.minimum(threads / parts / 4, 0.5))
        channels = layer.inputs + layer.outputs * layer.phases * self._panels / layer.panels
        return strayed * 4 * self._count * channels / _STRAY_BYTES_PER_CYCLE

    def _reused(self) -> Any:
        """The floats, beside weights, that a task comes back to."""
        kind = self._layer.kind
        if kind is Kind.WINOGRAD:
            floats = self._points()
        elif kind in (Kind.DIRECT, Kind.MOMENTS, Kind.SUMS):
            floats = self._patch
        else:
            floats = (kind is not Kind.COPY) * self._patch // self._rows * self._layer.kernel[1]
        return floats + self._staged()

    def _points(self) -> Any:
        """The floats of Winograd's transformed input, and of one panel's products."""
        points, padded = self._layer.points, up(self._tiles, self._pixels)
        transformed = self._slices * points * ((padded + self._later) * self._depth + 48)
        return transformed + padded * (points * self._width + 48)

    def _staged(self) -> Any:
        """The floats of a result that is yet to be rounded to a half type."""
        layer, channels = self._layer, self._layer.outputs
        if layer.kind <= Kind.WINOGRAD:
            channels = layer.phases * np.minimum(self._panels * self._width, channels)
        return layer.is_half * self._count * channels


def _input_of(layer: Geometry, box: Sequence[Any]) -> tuple[list[Any], Any]:
    """The extents that the windows of a box span, and the pixels of those that may be copied."""
    whole_runs = *box[:2], np.maximum(box[2], _RUN)
    each = [(n - 1) * stride + 1 for n, stride in zip(whole_runs, layer.stride, strict=True)]
    spans = [n + (k - 1) * d for n, k, d in zip(each, layer.kernel, layer.dilation, strict=True)]
    apart = [n * k for n, k in zip(each, layer.kernel, strict=True)]
    if layer.kind is Kind.DIRECT:  # taps that lie far apart are copied each on its own
        return spans, np.minimum(math.prod(spans), math.prod(apart))
    if layer.kind in (Kind.DEPTHWISE, Kind.MAXIMUM):  # the rows between them are not read
        return spans, math.prod(map(np.minimum, spans[:2], apart)) * spans[2]
    return spans, math.prod(spans)
