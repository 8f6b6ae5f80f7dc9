"""Cuts a layer into tasks that fit a core's cache and keep every thread busy."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ....ops.base import put
from .abi import Kind
from .costs import Costs, ceil, up
from .geometry import COLUMNS, Geometry, Triple
from .library import Machine

_KEY_BLOCK = 128
"""The keys that attention.h takes at a time."""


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
    shares = {ceil(layer.panels, n) for n in (1, threads, 4 * threads, 16 * threads)}
    if layer.is_half and layer.phases > 1:  # a task rounds all phases of its box
        shares = {layer.panels}
    interleaved = max(math.prod(layer.tile) // (layer.rows * COLUMNS), 1)
    units = pixels // math.gcd(pixels, interleaved)
    is_deep = layer.kernel[0] > 1
    tried = _tried(layer.size, layer.tile, is_deep, units, tuple(sorted(shares)), threads)
    *box, panels = tried
    costs = Costs(layer, box, panels, lanes, pixels)
    cycles, scratch = costs.cycles(cache, threads), costs.scratch()
    best = int(np.lexsort((cycles, np.maximum(scratch, most_scratch(threads))))[0])
    d, h, w, share = tried[:, best].tolist()
    return Tasks(float(cycles[best]), (d, h, w), share, int(scratch[best]))


@functools.lru_cache(maxsize=256)
def _tried(
    size: Triple, tile: Triple, is_deep: bool, pixels: int, shares: Sequence[int], threads: int
) -> Any:
    """An array with a column for each kind of task: its box of whole tiles, and its panels."""
    depth, height, width = map(ceil, size, tile)
    depths = {_even(depth, n) for n in ((1, 2, 4, 8) if is_deep else (1, 3, 6, 24, 96))}
    heights = {_even(height, n) for n in (1, 2, 3, 4, 8, 16, 64)}
    boxes = {
        (d * tile[0], h * tile[1], w * tile[2])
        for d, h, groups in itertools.product(depths, heights, (1, 2, 3, 4, 6, 8, 16, 32, 128, 512))
        if (w := min(width, groups * pixels // (d * h)))
    }
    axis = size.index(max(size))
    extent = ceil(size[axis], tile[axis])
    for box in list(boxes):  # the same, but in as many parts for each thread
        parts = up(ceil(size[axis], box[axis]), threads)
        boxes.add(put(box, axis, ceil(extent, parts) * tile[axis]))
    return np.array([(*box, panels) for box in sorted(boxes) for panels in shares]).T.copy()


def _attention_tasks(layer: Geometry, lanes: int, threads: int) -> Tasks:
    """Up to four groups of queries share each block of keys. Short ones go by whole samples."""
    (samples, heads, queries), keys, group = layer.size, layer.kernel[2], 2 * lanes
    sequences = layer.batch * samples * heads
    groups = min(max(sequences * ceil(queries, group) // (8 * threads), 1), 4)
    is_short = queries * keys <= _KEY_BLOCK**2 and layer.batch * samples >= 8 * threads
    rows = _KEY_BLOCK + groups * (up(layer.depth, lanes) + up(layer.outputs, lanes) + 4)
    scratch = rows * group + 1024  # the rest lists the terms
    return Tasks(0, (1, heads if is_short else 1, groups * group), 1, scratch)


def tasks_for(layer: Geometry, machine: Machine, threads: int) -> Tasks:
    if layer.kind is Kind.ATTENTION:
        return _attention_tasks(layer, machine.lanes, threads)
    pixels = machine.pixels[layer.vectors]
    return best_tasks(layer, (machine.lanes, pixels, machine.core_cache), threads)


def _even(extent: int, most: int) -> int:
    """The size of parts, at most `most`, that divide an extent most evenly."""
    return int(ceil(extent, ceil(extent, most)))
