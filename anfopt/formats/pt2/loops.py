"""A Loop in a serialized graph: long stages become torch's `scan`, short ones are unrolled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...ir import AbstractTensor, AbstractTuple, FuncGraph
from ...ops import Loop, Stage, Window
from ...ops.foreign import Literal
from .emitter import Emitter, Ref, Subgraph

Inline = Callable[[Emitter, FuncGraph, Sequence[Any]], Any]

LONGEST_UNROLLED = 3


def encode_loop(out: Emitter, loop: Loop, args: Sequence[Any], inline: Inline) -> tuple[Ref, ...]:
    sources = args[loop.body_count :]
    strips: list[list[Ref]] = [[] for _ in loop.results]
    kept: Sequence[Any] = ()
    for stage in loop.stages:
        body, count = args[stage.body], len(stage.writes)
        scanned = stage.count > LONGEST_UNROLLED
        for step in range(1 if scanned else stage.count):
            if scanned:
                made = _scan(out, loop, stage, body, kept, sources, inline)
            else:
                windows = [_rows(out, w, sources, step, 1) for w in stage.windows]
                made = inline(out, body, [*kept, *windows])
            for index, strip in zip(stage.writes, made, strict=False):
                strips[index].append(strip)
            kept = made[count:]
    return tuple(
        parts[0] if len(parts) == 1 else out.call("aten", "cat.default", (parts, axis), {}, result)
        for parts, axis, result in zip(strips, loop.axes, loop.results, strict=True)
    )


def _rows(out: Emitter, window: Window, sources: Sequence[Any], first: int, count: int) -> Any:
    """All that `count` steps from step `first` read through a window."""
    source = sources[window.source]
    if window.axis is None:
        return source
    start = window.start + first * window.stride
    size = window.size + (count - 1) * window.stride
    dims = source.tensor.resized(window.axis, size).dims
    return out.aten("slice.Tensor", source, dims, window.axis, start, start + size)


def _permuted(out: Emitter, x: Ref, order: list[int]) -> Ref:
    return out.aten("permute.default", x, [x.tensor.dims[axis] for axis in order], order)


def _stacked(out: Emitter, window: Window, sources: Sequence[Any], count: int) -> Ref:
    """A view of a source that has each step's window along a new first axis."""
    rows, axis = _rows(out, window, sources, 0, count), window.axis
    assert axis is not None
    rank = rows.tensor.rank
    dims = (*rows.tensor.resized(axis, count).dims, window.size)
    unfolded = out.aten("unfold.default", rows, dims, axis, window.size, window.stride)
    return _permuted(out, unfolded, [axis, *range(axis), rank, *range(axis + 1, rank)])


def _counter(out: Emitter, count: int) -> Ref:
    options = {"dtype": torch.float32, "device": Literal("device", "cpu")}
    result = AbstractTensor(torch.float32, (count,))
    made: Ref = out.call("aten", "zeros.default", ([count],), options, result)
    return made


def _scan(
    out: Emitter,
    loop: Loop,
    stage: Stage,
    body: FuncGraph,
    kept: Sequence[Ref],
    sources: Sequence[Any],
    inline: Inline,
) -> list[Ref]:
    """All steps of a stage: its strips, joined, and then the rows that the last step keeps."""
    moves = [window.axis is not None and window.stride > 0 for window in stage.windows]
    pairs = list(zip(stage.windows, moves, strict=True))
    moving = [_stacked(out, w, sources, stage.count) for w, move in pairs if move]
    still = [_rows(out, w, sources, 0, 1) for w, move in pairs if not move]
    shared = [value for value in still if isinstance(value, Ref)]
    # scan needs something to carry and something to step through, and wants one layout throughout.
    carried = [out.compact(rows) for rows in kept] or [_counter(out, 1)]
    stepped = moving or [_counter(out, stage.count)]
    weights = list(body.weights())

    slices = [AbstractTensor(x.tensor.dtype, x.tensor.dims[1:]) for x in stepped]
    inner, inputs = out.nested(
        [*(x.abstract for x in carried), *slices, *(x.abstract for x in shared)], weights
    )
    steps, passed = iter(inputs[len(carried) :]), iter(inputs[len(carried) + len(stepped) :])
    fixed = (next(passed) if isinstance(value, Ref) else value for value in still)
    windows = [next(steps) if move else next(fixed) for move in moves]
    made = inline(inner, body, [*inputs[: len(kept)], *windows])
    count = len(stage.writes)
    # No result of a step may share memory with an input or with another result.
    results = [inner.compact(x) for x in (*(made[count:] or inputs[:1]), *made[:count])]
    graph = Subgraph(out.names.fresh("step"), inner.finish(tuple(results)))

    stacks = [AbstractTensor(x.tensor.dtype, (stage.count, *x.tensor.dims)) for x in made[:count]]
    extra = [*shared, *(out.weights[weight] for weight in weights)]
    abstract = AbstractTuple((*(x.abstract for x in carried), *stacks))
    scanned = out.call("higher_order", "scan", (graph, carried, stepped, extra), {}, abstract)
    joined = []
    for stack, index in zip(scanned[len(carried) :], stage.writes, strict=True):
        axis, rank = loop.axes[index], stack.tensor.rank
        moved = _permuted(out, stack, [*range(1, axis + 1), 0, *range(axis + 1, rank)])
        rows = stage.count * stack.tensor.sizes[axis + 1]
        sizes = loop.results[index].resized(axis, rows).sizes
        joined.append(out.aten("reshape.default", moved, sizes, sizes))
    return [*joined, *scanned[: len(kept)]]
