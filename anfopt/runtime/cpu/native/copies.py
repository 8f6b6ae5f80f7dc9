"""Copies from any strides to any others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....ir import AbstractTensor, AnfNode, CNode, Parameter
from ....ops import PixelShuffle, PixelUnshuffle
from ..pieces import pieces_of
from ..views import Run, dense_strides, runs_of
from .abi import Kind
from .geometry import Geometry
from .launch import Launch, Result, Source
from .library import Library


class Walk(NamedTuple):
    """An axis that moves by `step` along the source's `dim`, and by `stride` in the result."""

    extent: int
    dim: int
    step: int
    stride: int


_STILL = Walk(1, -1, 0, 1)


def copying(
    library: Library, x: AnfNode, inner: int | None, walks: Sequence[Walk], result: Result
) -> Launch | None:
    """None if over five axes move. `inner` is the dim along which `x` is adjacent, if known.

    The kernel's C is adjacent in the result. Its W is adjacent in the source if squares of the two
    can be transposed, and else the longest axis if C is too short for a loop.
    """
    outer = sorted((walk for walk in walks if walk.extent > 1), key=lambda walk: -walk.stride)
    channels = outer.pop() if outer and outer[-1].stride == 1 else _STILL
    if len(outer) > 4:
        return None
    lanes = library.machine.lanes
    if channels.extent < lanes:
        outer.sort(key=lambda walk: walk.extent)
    else:
        outer.sort(key=lambda walk: (walk.dim, walk.step) == (inner, 1) and walk.extent >= lanes)
    extents, dims, steps, strides = zip(*[_STILL] * (4 - len(outer)), *outer, channels, strict=True)
    geometry = Geometry(Kind.COPY, extents[0], extents[1:4], extents[4], extents[4])
    walked = Parameter("walked", AbstractTensor(x.tensor.dtype, extents))
    operand = pieces_of(walked, tuple(range(5)), set())
    launch = Launch(library, geometry, result._replace(steps=strides), range(5), [operand])
    launch.sources = [Source(x, dims, steps)]
    return launch


def restriding(
    library: Library, x: AnfNode, inner: int | None, strides: Sequence[int]
) -> Launch | None:
    """The same tensor with these strides."""
    sizes = x.tensor.sizes
    walks = [Walk(sizes[dim], dim, 1, stride) for dim, stride in enumerate(strides)]
    return copying(library, x, inner, walks, Result(sizes, strides, ()))


def reshaping(
    library: Library, x: AnfNode, strides: Sequence[int], shape: Sequence[int]
) -> Launch | None:
    """Of a tensor with these strides. Channels that were innermost stay so if they can, as they do
    when they are shuffled. Any other result is contiguous."""
    runs = runs_of(x.tensor.sizes, strides)
    result = Result.channels_last(shape, ()) if len(shape) > 2 else None
    walks = _walks(runs, runs_of(shape, result.strides)) if result else []
    if not result or not any(walk.step == 1 and walk.stride < shape[1] for walk in walks):
        result = Result(shape, dense_strides(shape, range(len(shape))), ())
        walks = _walks(runs, [Run(math.prod(shape), 1)])
    return copying(library, x, -1, walks, result)


def _walks(source: Sequence[Run], result: Sequence[Run]) -> list[Walk]:
    """Through the same elements in both. There are none if their runs end at odds."""
    walks, read, written = [], list(source), list(result)
    while read:
        extent = min(read[-1].extent, written[-1].extent)
        walks.append(Walk(extent, -1, read[-1].stride, written[-1].stride))
        for runs in (read, written):
            whole, stride = runs.pop()
            if whole % extent:
                return []
            runs += [Run(whole // extent, stride * extent)] * (whole > extent)
    return walks


def shuffling(library: Library, node: CNode) -> Launch | None:
    """A PixelShuffle or its reverse, of four axes, with the channels of the result innermost."""
    (x,), op = node.args, node.callee
    assert isinstance(op, PixelShuffle | PixelUnshuffle)
    f, result = op.factor, Result.channels_last(node.tensor.sizes, ())
    is_spread = isinstance(op, PixelShuffle)
    batch, channels, height, width = (x if is_spread else node).tensor.sizes
    # Each extent, with its dim and step in the tensor of many channels, and in that of many pixels.
    axes = [
        (batch, (0, 1), (0, 1)),
        (channels // f**2, (1, f**2), (1, 1)),
        (f, (1, f), (2, 1)),
        (f, (1, 1), (3, 1)),
        (height, (2, 1), (2, f)),
        (width, (3, 1), (3, f)),
    ]
    walks = []
    for extent, *ends in axes:
        source, (dim, step) = ends if is_spread else reversed(ends)
        walks.append(Walk(extent, *source, step * result.strides[dim]))
    return copying(library, x, None, walks, result)
