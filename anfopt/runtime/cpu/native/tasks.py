"""Cuts a layer into tasks that fit a core's cache and keep every thread busy."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....ops.base import put
from .abi import Kind
from .library import Machine

Triple = tuple[int, int, int]

COLUMNS = 4
"""Of a Winograd tile."""

CHUNK = 4
"""Winograd takes a filter of more than three taps along W in chunks of this many."""

_RUN = 8
"""The adjacent pixels that channelwise.h computes together."""

_KEY_BLOCK = 128
"""The keys that attention.h takes at a time."""

_BLOCK_FLOATS = 80
"""What spans.h may list for a block of pixels."""

_TASK_CYCLES = 1500
_TILE_CYCLES = 50
"""To find a Winograd tile, and to guard it."""
_ROW_CYCLES = 150
"""The wait at the start of each row of a task's input, before prefetching has caught up."""
_CACHE_SHARE = 0.6
_STRAY_BYTES_PER_CYCLE = 8
"""From the cache of another core, which may lie on another die."""
_WEIGHT_BYTES_PER_CYCLE = 12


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


class Tasks(NamedTuple):
    """Each task makes a `box` of pixels for this many `panels`, with `scratch` floats."""

    cycles: float
    box: Triple
    panels: int
    scratch: int


def most_scratch(threads: int) -> int:
    """Floats for each thread: 32 MiB shared among them, but from 1 to 4 MiB each."""
    return min(max((32 << 20) // threads, 1 << 20), 4 << 20) // 4


@functools.lru_cache(maxsize=4096)
def best_tasks(layer: Geometry, machine: tuple[int, int, int], threads: int) -> Tasks:
    """The fastest of those within `most_scratch`, or else those that take the least."""
    lanes, pixels, cache = machine
    shares = {_ceil(layer.panels, n) for n in (1, threads, 4 * threads, 16 * threads)}
    if layer.is_half and layer.phases > 1:  # a task rounds all phases of its box
        shares = {layer.panels}
    interleaved = max(math.prod(layer.tile) // (layer.rows * COLUMNS), 1)
    units = pixels // math.gcd(pixels, interleaved)
    is_deep = layer.kernel[0] > 1
    tried = _tried(layer.size, layer.tile, is_deep, units, tuple(sorted(shares)), threads)
    *box, panels = tried
    cycles, scratch = _costed(layer, box, panels, lanes, pixels, cache, threads)
    best = int(np.lexsort((cycles, np.maximum(scratch, most_scratch(threads))))[0])
    d, h, w, share = tried[:, best].tolist()
    return Tasks(float(cycles[best]), (d, h, w), share, int(scratch[best]))


@functools.lru_cache(maxsize=256)
def _tried(
    size: Triple, tile: Triple, is_deep: bool, pixels: int, shares: Sequence[int], threads: int
) -> Any:
    """An array with a column for each kind of task: its box of whole tiles, and its panels."""
    depth, height, width = map(_ceil, size, tile)
    depths = {_even(depth, n) for n in ((1, 2, 4, 8) if is_deep else (1, 3, 6, 24, 96))}
    heights = {_even(height, n) for n in (1, 2, 3, 4, 8, 16, 64)}
    boxes = {
        (d * tile[0], h * tile[1], w * tile[2])
        for d, h, groups in itertools.product(depths, heights, (1, 2, 3, 4, 6, 8, 16, 32, 128, 512))
        if (w := min(width, groups * pixels // (d * h)))
    }
    axis = size.index(max(size))
    extent = _ceil(size[axis], tile[axis])
    for box in list(boxes):  # the same, but in as many parts for each thread
        parts = _up(_ceil(size[axis], box[axis]), threads)
        boxes.add(put(box, axis, _ceil(extent, parts) * tile[axis]))
    return np.array([(*box, panels) for box in sorted(boxes) for panels in shares]).T.copy()


def _attention_tasks(layer: Geometry, lanes: int, threads: int) -> Tasks:
    """Up to four groups of queries share each block of keys. Short ones go by whole samples."""
    (samples, heads, queries), keys, group = layer.size, layer.kernel[2], 2 * lanes
    sequences = layer.batch * samples * heads
    groups = min(max(sequences * _ceil(queries, group) // (8 * threads), 1), 4)
    is_short = queries * keys <= _KEY_BLOCK**2 and layer.batch * samples >= 8 * threads
    rows = _KEY_BLOCK + groups * (_up(layer.depth, lanes) + _up(layer.outputs, lanes) + 4)
    scratch = rows * group + 1024  # the rest lists the terms
    return Tasks(0, (1, heads if is_short else 1, groups * group), 1, scratch)


def tasks_for(layer: Geometry, machine: Machine, threads: int) -> Tasks:
    if layer.kind is Kind.ATTENTION:
        return _attention_tasks(layer, machine.lanes, threads)
    pixels = machine.pixels[layer.vectors]
    return best_tasks(layer, (machine.lanes, pixels, machine.core_cache), threads)


def _costed(
    layer: Geometry, box: list[Any], panels: Any, lanes: int, pixels: int, cache: int, threads: int
) -> tuple[Any, Any]:
    """The cycles and the scratch of many kinds of task, each an entry of these arrays.

    Cycles are those of a core that does two vector multiply-adds in each.
    """
    count, channels = math.prod(box), _up(layer.inputs, lanes)
    (slices, rows, columns), pixels_read = _input_of(layer, box)
    patch = pixels_read * channels
    taps, width = math.prod(layer.kernel), _ceil(layer.vectors, layer.fold) * lanes
    weights = panels * layer.panel_floats(lanes)
    scratch = (
        patch
        + count * (_up(layer.outputs, lanes) + lanes)
        + _BLOCK_FLOATS * (_ceil(count, pixels) + 2)
        + 4 * taps * min(layer.depth, 8)
        + 512
    )
    scratch += (columns * (layer.kind is Kind.RESAMPLE) + 3) * channels + 32 * slices * rows
    # The last tasks along an axis may be short, but they are seldom cheap.
    boxes = layer.batch * math.prod(
        (_ceil(n, m) + np.maximum(n / m, 1)) / 2 for n, m in zip(layer.size, box, strict=True)
    )
    total = boxes * _ceil(layer.panels, panels)
    cycles, reused = _ROW_CYCLES * slices * rows + patch / lanes, patch
    if layer.kind is Kind.WINOGRAD:
        tiles = count // (layer.rows * COLUMNS * box[0])
        padded, later = _up(tiles, pixels), (layer.chunks - 1) * layer.dilation[2]
        groups = layer.inputs // layer.depth
        channels = groups * _up(layer.depth, lanes)
        transformed = slices * layer.points * ((padded + later) * channels + 48)
        products = padded * (layer.points * width + 48)
        scratch += transformed + products + (box[0] + 8) * (tiles + later) + count + 128
        scratch += (
            slices * rows * (CHUNK - 1) * layer.dilation[2] * channels
        )  # a last chunk's reach
        reused = transformed + products
        each = 2.5 * layer.points * channels / lanes + groups * _TILE_CYCLES
        cycles += slices * (tiles + later) * each
        if not layer.is_half:  # a thread transforms a box once, for all its tasks there
            cycles *= np.minimum((boxes + threads - 1) / total, 1)
        scratch += (24 + 20 * slices * rows) * (channels // lanes + 1)  # the lines of its bands
        cycles += 3.5 * box[0] * tiles * layer.points * panels * width / lanes
        cycles += box[0] * padded * weights / lanes / 2
    elif layer.kind is Kind.DIRECT:
        cycles += _up(count, pixels) * (weights / lanes / 2 + 2 * panels * layer.vectors)
    elif layer.kind is Kind.COPY:
        scratch = reused = 0 * patch
    else:
        cycles += box[0] * box[1] * _up(box[2], _RUN) * channels / lanes * (taps / 2 + 2)
        reused = (
            reused if layer.kind in (Kind.MOMENTS, Kind.SUMS) else reused // rows * layer.kernel[1]
        )
    if layer.is_half:
        staged = count * layer.phases * np.minimum(panels * width, layer.outputs)
        staged = staged if layer.kind <= Kind.WINOGRAD else count * layer.outputs
        scratch, reused = scratch + staged, reused + staged
    room = _CACHE_SHARE * cache / 4
    # Weights that do not stay in a core's cache are fetched while others are multiplied.
    fetching = (reused + weights > room) * 4 * weights / _WEIGHT_BYTES_PER_CYCLE
    cycles = np.maximum(cycles, fetching) + fetching / 6
    cycles *= 1 + 0.08 * np.log2(np.maximum(reused / room, 1))
    if threads > 1:  # what a thread has beyond its even share of the axis, another had before
        along = _ceil(layer.size[layer.parted], box[layer.parted])
        strayed = np.where(along % threads == 0, 0, np.minimum(threads / along / 4, 0.5))
        moved = count * (layer.inputs + layer.outputs * layer.phases * panels / layer.panels)
        cycles += strayed * 4 * moved / _STRAY_BYTES_PER_CYCLE
    rounds = total if threads == 1 else np.maximum(total / threads, 1) + 0.5
    return rounds * (cycles + _TASK_CYCLES), scratch + 128


def _input_of(layer: Geometry, box: list[Any]) -> tuple[list[Any], Any]:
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


def _ceil(n: Any, unit: Any) -> Any:
    return -(-n // unit)


def _up(n: Any, unit: int) -> Any:
    return _ceil(n, unit) * unit


def _even(extent: int, most: int) -> int:
    """The size of parts, at most `most`, that divide an extent most evenly."""
    return int(_ceil(extent, _ceil(extent, most)))
