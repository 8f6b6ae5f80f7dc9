"""The grid on which a source is decoded or a sink is written."""

from __future__ import annotations

import math

from .base import Box, Shape, Windowed, nbytes
from .raw import BUFFER

_LEAST = 1 << 16
"""Smaller chunks are joined into blocks of about these bytes: a call for each would be slow."""

_PIXEL = 64
"""A chunk of so few bytes is one pixel."""

_SHORT = 4


def has_chunks(data: Windowed) -> bool:
    """If not, any box of it is as good as another."""
    return nbytes(data.chunks, data.dtype) > _PIXEL


def is_blocked(data: Windowed) -> bool:
    """Whether it is to be read or written only in blocks. So is a file whose long axes lie in
    another order: a strip would be a few numbers from every part of it."""
    long = [axis for axis in fastest_first(data) if data.shape[axis] > _SHORT]
    return has_chunks(data) or long != sorted(long, reverse=True)


def block_of(data: Windowed) -> Shape:
    """Whole chunks. Pixels are joined along the file's fastest axes, and chunks into squares."""
    block = [max(1, min(pair)) for pair in zip(data.chunks, data.shape, strict=True)]
    while nbytes(block, data.dtype) < (_LEAST if has_chunks(data) else BUFFER):
        axes = [axis for axis in fastest_first(data) if block[axis] < data.shape[axis]]
        if not axes:
            break
        axis = min(axes, key=block.__getitem__) if has_chunks(data) else axes[0]
        block[axis] = min(2 * block[axis], data.shape[axis])
    return tuple(block)


def fastest_first(data: Windowed) -> Shape:
    return (data.order or tuple(range(len(data.shape))))[::-1]


def box_of(index: Shape, block: Shape, shape: Shape) -> Box:
    spans = zip(index, block, shape, strict=True)
    return tuple(slice(at * size, min((at + 1) * size, end)) for at, size, end in spans)


def grid_of(block: Shape, shape: Shape) -> Shape:
    return tuple(math.ceil(end / size) for size, end in zip(block, shape, strict=True))


def whole(shape: Shape) -> Box:
    return tuple(slice(0, size) for size in shape)
