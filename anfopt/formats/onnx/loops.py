"""A streamed Loop in ONNX: each stage is a `Loop` node.

That holds for a single step too: ONNX Runtime keeps a graph's buffers for later nodes of the same
shape, so unrolled steps would pile theirs up.

The strips of a result gather in a sequence that one node joins, so the result is copied once.
Where ONNX has no such sequences they are scan outputs, which cost more copies.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import onnx
import torch

from ...ir import Abstract, AbstractTensor, FuncGraph, as_tensor, items_of
from ...ops import Loop, OpenLoop, Stage, Window
from ...ops.base import put
from ...ops.writer import END, Value
from .emitter import Scope
from .values import abstract_of, code_of

Inline = Callable[[Scope, FuncGraph, Sequence[Any]], Any]

_MOVING = ("Identity", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


class _Turn(NamedTuple):
    """A stage and its sources. `steps` is a count that is computed, in place of the stage's own."""

    stage: Stage
    sources: Sequence[Any]
    steps: Value | None = None


def encode_loop(out: Scope, loop: Loop, args: Sequence[Any], inline: Inline) -> tuple[Value, ...]:
    args = [_capturable(out, x) for x in args]
    if isinstance(loop, OpenLoop):
        return _either(out, loop, args, inline)
    turns = [_Turn(stage, args[loop.body_count :]) for stage in loop.stages]
    return _in_turn(out, loop, turns, args, inline)


def _capturable(out: Scope, x: Any) -> Any:
    """`x`, or a copy of it if ONNX Runtime would crash on loading a subgraph that reads it: it
    carries a DequantizeLinear through operators that only move elements, and on to what follows."""
    maker = moved = x.maker if isinstance(x, Value) else None
    while maker and maker.op_type in _MOVING and maker.inputs[0]:
        maker = maker.inputs[0].maker
    if not maker or maker is moved or maker.op_type != "DequantizeLinear":
        return x
    copy = out.op("Concat", x, axis=0)
    copy.abstract, copy.declared = x.abstract, True
    return copy


def _either(out: Scope, loop: OpenLoop, args: Sequence[Any], inline: Inline) -> tuple[Value, ...]:
    """An `If` between the stages and, for sources that are too short for those, the whole."""
    fill, steady, drain, whole = loop.stages
    place, sources = out.shared.place, args[loop.body_count :]
    fitting = []
    for window, least in loop.limits:
        extent = out.op("Gather", out.shape(sources[window.source]), [window.axis])
        fitting.append(out.op("Div", out.op("Sub", extent, [least]), [window.stride]))
    steps = out.with_axes("ReduceMin", out.concat(fitting, 0), [0], keepdims=0)

    long = Scope(out.shared, f"{place}_in_strips", is_steady=out.is_steady)
    rests = [_rest(long, window, sources, steps) for window in drain.windows]
    last = attrs.evolve(drain, windows=tuple(map(Window, range(len(rests)))))
    turns = [_Turn(fill, sources), _Turn(steady, sources, steps), _Turn(last, rests)]
    long.outputs = list(_in_turn(long, loop, turns, args, inline))
    short = Scope(out.shared, f"{place}_whole", is_step=True, is_steady=out.is_steady)
    short.outputs = list(
        inline(short, args[whole.body], [sources[w.source] for w in whole.windows])
    )

    out.shared.place = place
    is_long = out.op("Greater", steps, 0, dtype=torch.bool)
    branches = {"then_branch": long, "else_branch": short}
    results = out.add("If", [is_long], loop.results, attributes=branches)
    for value in results:
        value.declared = True
    return tuple(results)


def _rest(out: Scope, window: Window, sources: Sequence[Any], steps: Value) -> Any:
    """What the drain reads through a window."""
    source = sources[window.source]
    if window.axis is None:
        return source
    start = out.op("Add", out.op("Mul", steps, [window.stride]), [window.start])
    rows = out.op("Slice", source, start, [END], [window.axis])
    rows.abstract, rows.declared = source.tensor.resized(window.axis, None), True
    return rows


def _in_turn(
    out: Scope, loop: Loop, turns: Sequence[_Turn], args: Sequence[Any], inline: Inline
) -> tuple[Value, ...]:
    gathered = {
        i: _empty(out, result.dtype)
        for i, result in enumerate(loop.results)
        if out.opset >= 13 and result.dtype != torch.bfloat16
    }
    strips: list[list[Value]] = [[] for _ in loop.results]
    kept: Sequence[Any] = ()
    for turn in turns:
        kept = _looped(out, loop, turn, args[turn.stage.body], kept, gathered, strips, inline)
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
    turn: _Turn,
    body: FuncGraph,
    kept: Sequence[Value],
    gathered: dict[int, Value],
    strips: list[list[Value]],
    inline: Inline,
) -> list[Value]:
    """Add all steps of a stage to `gathered` and `strips`; returns the rows that the last keeps."""
    stage, sources, steps = turn
    place, count = out.shared.place, len(stage.writes)
    repeats = steps is not None or stage.count > 1
    inner = Scope(out.shared, body.name, is_step=True, is_steady=out.is_steady and repeats)
    step = inner.input("step", AbstractTensor(torch.int64, ()))
    going = inner.input("going", AbstractTensor(torch.bool, ()))
    if repeats:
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
        _rows(inner, w, sources, step) if w.stride else _capturable(out, _rows(out, w, sources, 0))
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
    times = None if steps else stage.count
    stacks = [AbstractTensor(x.dtype, (times, *as_tensor(a).dims)) for _, x, a in scanned]
    limits = [steps or out.constant(stage.count, torch.int64), out.constant(1, torch.bool)]
    results = [*(x.abstract for x in inner.inputs[2:]), *stacks]
    done = out.add("Loop", [*limits, *carried], results, attributes={"body": inner})
    for value in done:
        value.declared = True
    gathered.update(zip(growing, done[len(kept) :], strict=False))
    for (index, _, _), stack in zip(scanned, done[len(carried) :], strict=True):
        strips[index].append(_unstacked(out, stack, loop.axes[index]))
    for value, abstract in zip(done, items_of(body.output.abstract)[count:], strict=False):
        value.abstract = abstract
    return done[: len(kept)]


def _unstacked(out: Scope, stack: Value, axis: int) -> Value:
    """The strips that lie along the first axis of `stack`, joined along their `axis`."""
    dims = stack.tensor.dims
    moved = stack
    if axis:
        moved = out.transposed(stack, [*range(1, axis + 1), 0, *range(axis + 1, len(dims))])
    if stack.tensor.is_static:
        count, *sizes = stack.tensor.sizes
        return out.op("Reshape", moved, put(tuple(sizes), axis, count * sizes[axis]))
    later = out.rows(out.shape(stack), 0, axis + 2, END)
    return out.op("Reshape", moved, out.op("Concat", [0] * axis + [-1], later, axis=0))
