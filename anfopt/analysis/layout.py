"""Where the whole tensors of a streamed call lie in its one segment of a GPU's memory.

They are stacked at its two ends, so that what lies between is one piece, for strips and scratch.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from .ledger import Block

UNIT = 2 << 20
"""Places are multiples of this, which is more than the allocator's pool of small buffers serves."""

_FENCES = 3 * UNIT
"""The runtime holds a unit at the segment's start, and one on each side of the place in use."""

_TRIED = 24
"""So many of the largest blocks are also tried at the other end."""


class Spot(NamedTuple):
    """`depth` bytes lie between it and its end of the segment."""

    at_top: bool
    depth: int
    size: int


class Layout(NamedTuple):
    """`needs` has, for each kernel, the least size of a segment in which it can run."""

    spots: dict[Block, Spot]
    needs: list[int]


def rounded(size: int) -> int:
    return size + -size % UNIT


def lay_out(blocks: Sequence[Block], extras: Sequence[int]) -> Layout:
    """Each block goes to the end whose blocks die last, and to the other if that proves better."""
    top: set[Block] = set()
    for index, block in enumerate(blocks):
        alive = [each for each in blocks[:index] if each.last >= block.first]
        below, above = (
            min((each.last for each in alive if (each in top) == side), default=math.inf)
            for side in (False, True)
        )
        if above > below:
            top.add(block)
    best = _stacked(blocks, top, extras)
    live = needs_without_gaps(blocks, extras)
    for block in sorted(blocks, key=lambda block: -block.size)[:_TRIED]:
        if max(best.needs) <= max(live):
            break
        tried = _stacked(blocks, top ^ {block}, extras)
        if sorted(tried.needs, reverse=True) < sorted(best.needs, reverse=True):
            best, top = tried, top ^ {block}
    return best


def _times(block: Block, count: int) -> range:
    return range(block.first, int(min(block.last + 1, count)))


def needs_without_gaps(blocks: Sequence[Block], extras: Sequence[int]) -> list[int]:
    needs = [rounded(extra) + _FENCES for extra in extras]
    for block in blocks:
        for time in _times(block, len(extras)):
            needs[time] += rounded(block.size)
    return needs


def _stacked(blocks: Sequence[Block], top: Collection[Block], extras: Sequence[int]) -> Layout:
    """The blocks that die last lie nearest to their end."""
    spots: dict[Block, Spot] = {}
    heights = {side: [0] * len(extras) for side in (False, True)}
    for block in sorted(blocks, key=lambda block: (-block.last, block.first)):
        side, depth, size = block in top, 0, rounded(block.size)
        for other in sorted(s for b, s in spots.items() if s.at_top == side and block.meets(b)):
            if other.depth < depth + size:
                depth = max(depth, other.depth + other.size)
        spots[block] = Spot(side, depth, size)
        for time in _times(block, len(extras)):
            heights[side][time] = max(heights[side][time], depth + size)
    parts = zip(extras, *heights.values(), strict=True)
    return Layout(spots, [rounded(extra) + low + high + _FENCES for extra, low, high in parts])
