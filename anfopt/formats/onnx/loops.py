"""A streamed Loop in ONNX: each stage is a `Loop` node.

That holds for a single step too: ONNX Runtime keeps a graph's buffers for later nodes of the same
shape, so unrolled steps would pile theirs up.

The strips of a result gather in a sequence that one node joins, so the result is copied once.
Where ONNX has no such sequences they are scan outputs, which cost more copies.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch

from ...ir import Abstract, AbstractTensor, FuncGraph, as_tensor, items_of
from ...ops import Loop, Stage, Window
from ...ops.writer import Value
from .emitter import Scope
from .values import abstract_of, code_of

Inline = Callable[[Scope, FuncGraph, Sequence[Any]], Any]


def encode_loop(out: Scope, loop: Loop, args: Sequence[Any], inline: Inline) -> tuple[Value, ...]:
    sources = args[loop.body_count :]
    gathered = {
        i: _empty(out, result.dtype)
        for i, result in enumerate(loop.results)
        if out.opset >= 13 and result.dtype != torch.bfloat16
    }
    strips: list[list[Value]] = [[] for _ in loop.results]
    kept: Sequence[Any] = ()
    for stage in loop.stages:
        kept = _looped(out, loop, stage, args[stage.body], kept, sources, gathered, strips, inline)
    results = []
    for index, (result, axis) in enumerate(zip(loop.results, loop.axes, strict=True)):
        if index in gathered:
            attributes = {"axis": axis}
            (joined,) = out.add(
                "ConcatFromSequence", [gathered[index]], [result], attributes=attributes
            )
        else:
            joined = out.concat(strips[index], axis)
        joined.abstract, joined.declared = result, True
        results.append(joined)
    return tuple(results)


def _empty(out: Scope, dtype: torch.dtype) -> Value:
    item = onnx.helper.make_tensor_type_proto(code_of(dtype), None)
    kind = abstract_of(onnx.helper.make_sequence_type_proto(item))
    return out.add("SequenceEmpty", [], [kind], attributes={"dtype": code_of(dtype)})[0]


def _inserted(out: Scope, sequence: Value, strip: Value) -> Value:
    return out.add("SequenceInsert", [sequence, strip], [sequence.abstract])[0]


def _rows(out: Scope, window: Window, sources: Sequence[Any], step: int | Value) -> Any:
    """What a step reads through a window."""
    source, axis = sources[window.source], window.axis
    if axis is None or source.tensor.dims[axis] == window.size:
        return source
    if isinstance(step, int):
        start = window.start + step * window.stride
        rows = out.rows(source, axis, start, start + window.size)
    else:
        moved = out.op("Mul", step, [window.stride])
        bounds = (out.op("Add", moved, [row]) for row in (window.start, window.start + window.size))
        rows = out.op("Slice", source, *bounds, [axis])
    rows.abstract, rows.declared = source.tensor.resized(axis, window.size), True
    return rows


def _looped(
    out: Scope,
    loop: Loop,
    stage: Stage,
    body: FuncGraph,
    kept: Sequence[Value],
    sources: Sequence[Any],
    gathered: dict[int, Value],
    strips: list[list[Value]],
    inline: Inline,
) -> list[Value]:
    """Add all steps of a stage to `gathered` and `strips`; returns the rows that the last keeps."""
    place, count = out.shared.place, len(stage.writes)
    inner = Scope(out.shared, body.name, is_step=True)
    step = inner.input("step", AbstractTensor(torch.int64, ()))
    going = inner.input("going", AbstractTensor(torch.bool, ()))
    if stage.count > 1:
        rows = [inner.input("kept", p.abstract) for p in body.parameters[: len(kept)]]
    else:  # it keeps other rows than it takes, so those it takes come from the outer scope
        rows, dtypes = (
            list(kept),
            [as_tensor(a).dtype for a in items_of(body.output.abstract)[count:]],
        )
        kept = [out.constant(0, dtype) for dtype in dtypes]
        for dtype in dtypes:
            inner.input("kept", AbstractTensor(dtype, None))
    growing = {
        i: inner.input("strips", gathered[i].abstract) for i in stage.writes if i in gathered
    }
    windows = [
        _rows(inner, w, sources, step) if w.stride else _rows(out, w, sources, 0)
        for w in stage.windows
    ]
    made = inline(inner, body, [*rows, *windows])
    out.shared.place = place
    scanned: list[tuple[int, Value, Abstract]] = []
    for index, strip, abstract in zip(
        stage.writes, made, items_of(body.output.abstract), strict=False
    ):
        if index in growing:
            growing[index] = _inserted(inner, growing[index], strip)
        else:
            scanned.append((index, strip, abstract))
    inner.outputs = [going, *made[count:], *growing.values(), *(strip for _, strip, _ in scanned)]

    carried = [*kept, *(gathered[index] for index in growing)]
    stacks = [AbstractTensor(x.dtype, (stage.count, *as_tensor(a).dims)) for _, x, a in scanned]
    limits = [out.constant(stage.count, torch.int64), out.constant(1, torch.bool)]
    results = [*(x.abstract for x in inner.inputs[2:]), *stacks]
    done = out.add("Loop", [*limits, *carried], results, attributes={"body": inner})
    for value in done:
        value.declared = True
    gathered.update(zip(growing, done[len(kept) :], strict=False))
    for (index, _, _), stack in zip(scanned, done[len(carried) :], strict=True):
        axis, sizes = loop.axes[index], stack.tensor.sizes
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(sizes))]
        joined = loop.results[index].resized(axis, stage.count * sizes[axis + 1])
        moved = out.transposed(stack, order) if axis else stack
        strips[index].append(out.op("Reshape", moved, joined.sizes))
    for value, abstract in zip(done, items_of(body.output.abstract)[count:], strict=False):
        value.abstract = abstract
    return done[: len(kept)]
