"""A Loop in a serialized graph, whose steps fill its results in place under a `while_loop`.

That takes the least memory in stock torch, and any number of steps. Torch can neither
differentiate nor trace it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import torch

from ...ir import (
    AbstractScalar,
    AbstractTensor,
    AbstractTuple,
    FuncGraph,
    IRError,
    Size,
    as_tensor,
    items_of,
)
from ...ir.size import evaluated
from ...ir.symbolic import symbols_in
from ...ops import Loop, OpenLoop, Stage, Window
from ...ops.foreign import Literal
from ...ops.measures import aten_arithmetic, aten_size
from ...ops.open_loop import retyped
from .emitter import Emitter, Ref, Subgraph
from .loops import Inline

Number = int | Ref
"""An integer that is known, or computed when the file runs."""

_HOST = {"device": Literal("device", "cpu")}
_REST = "rest_of_source_"
_COUNT = AbstractTensor(torch.int64, ())


def encode_filling(out: Emitter, loop: Loop, args: Sequence[Any], inline: Inline) -> Any:
    bodies, sources = args[: loop.body_count], args[loop.body_count :]
    if isinstance(loop, OpenLoop):
        return _either(out, loop, bodies, sources, inline)
    rows = [result.dims[axis] for result, axis in zip(loop.results, loop.axes, strict=True)]
    run = _Run(out, loop, bodies, sources, inline, dict(enumerate(rows)))
    for index, result in enumerate(loop.results):
        if result.is_static:  # before any strip, which might split the gap that it fits in
            run.result(index)
    for stage in loop.stages:
        run.stage(stage, stage.count)
    return run.finished()


def _either(
    out: Emitter,
    loop: OpenLoop,
    bodies: Sequence[FuncGraph],
    sources: Sequence[Any],
    inline: Inline,
) -> Any:
    """A `cond` between the stages and, for sources that are too short for those, the whole."""
    fitting = (
        _computed(
            out,
            "floordiv",
            _computed(out, "sub", aten_size(out, sources[w.source], w.axis or 0), least),
            w.stride,
        )
        for w, least in loop.limits
    )
    steps = _boxed(out, functools.reduce(functools.partial(_least, out), fitting))
    operands = [steps, *_values(sources)]
    weights = list({weight: None for body in bodies for weight in body.weights()})

    def branch(name: str, write: Callable[[Emitter, Ref, Sequence[Any]], Any]) -> Subgraph:
        inner, (count, *passed) = out.nested((x.abstract for x in operands), weights, True)
        made = write(inner, count, _replaced(sources, passed))
        return Subgraph(out.names.fresh(name), inner.finish(tuple(made)))

    def whole(inner: Emitter, _: Ref, passed: Sequence[Any]) -> Any:
        stage = loop.stages[3]
        made = inline(inner, bodies[stage.body], [passed[w.source] for w in stage.windows])
        return [inner.compact(x, copy=False) for x in made]

    def in_strips(inner: Emitter, count: Ref, passed: Sequence[Any]) -> Any:
        return _Run(inner, loop, bodies, passed, inline, {}).opened(_unboxed(inner, count))

    args = (
        out.call("aten", "gt.Scalar", (steps, 0), {}, AbstractTensor(torch.bool, ())),
        branch("in_strips", in_strips),
        branch("whole", whole),
        [*operands, *(out.weights[weight] for weight in weights)],
    )
    return out.call("higher_order", "cond", args, {}, AbstractTuple(loop.results))


@attrs.define
class _Run:
    """Writes the stages of a loop in turn."""

    out: Emitter
    loop: Loop
    bodies: Sequence[FuncGraph]
    sources: Sequence[Any]
    inline: Inline
    rows: dict[int, Any]
    """The extent of each result along its axis."""
    results: dict[int, Ref] = attrs.field(factory=dict)
    """One with dynamic extents waits for its first strip, which tells them."""
    filled: dict[int, Number] = attrs.field(factory=dict)
    kept: Sequence[Ref] = ()

    def finished(self) -> tuple[Ref, ...]:
        return tuple(self.results[index] for index in range(len(self.loop.results)))

    def opened(self, steps: Number) -> tuple[Ref, ...]:
        """The fill, so many steady steps, and the drain."""
        out, (fill, steady, drain, _) = self.out, self.loop.stages
        strips = self._step(fill, self._windows(fill, 0))
        rests = [self._rest(window, steps) for window in drain.windows]
        last = dict(zip(drain.writes, self._drained(rests), strict=True))
        first, each = self._heights(fill), self._heights(steady)
        for index, rows in last.items():
            before = _affine(out, steps, each.get(index, 0), first.get(index, 0))
            self.rows[index] = _computed(out, "add", before, rows)
        self._write(fill, strips)
        self._repeated(steady, 0, steps)
        self._write(drain, self._step(drain, rests))
        return self.finished()

    def _drained(self, rests: Sequence[Any]) -> list[Number]:
        """How many rows the drain will make. If types do not tell, it runs ahead of its turn."""
        out, drain = self.out, self.loop.stages[2]
        body, axes = self.bodies[drain.body], [self.loop.axes[index] for index in drain.writes]
        types, extents = [p.abstract for p in body.parameters], {}
        for place, (w, rest) in enumerate(zip(drain.windows, rests, strict=True), len(self.kept)):
            if w.axis is not None:
                symbol = Size(f"{_REST}{w.source}")
                types[place] = as_tensor(types[place]).resized(w.axis, symbol - w.start)
                extents[str(symbol)] = _computed(out, "add", aten_size(out, rest, w.axis), w.start)
        with contextlib.suppress(IRError):
            strips = items_of(retyped(body, types).output.abstract)
            rows = [as_tensor(strip).dims[axis] for strip, axis in zip(strips, axes, strict=False)]
            known = [n for n in rows if n is not None and {*symbols_in(str(n))} <= extents.keys()]
            if known == rows:
                return [
                    evaluated(n, extents, functools.partial(aten_arithmetic, out)) for n in known
                ]
        made = self.inline(out, body, [*self.kept, *rests])
        return [aten_size(out, strip, axis) for strip, axis in zip(made, axes, strict=False)]

    def stage(self, stage: Stage, count: int) -> None:
        unsized = not self.results.keys() >= set(stage.writes)
        if unrolled := int(unsized or count == 1):
            self._write(stage, self._step(stage, self._windows(stage, 0)))
        if unrolled < count:
            self._repeated(stage, unrolled, count - unrolled)

    def _repeated(self, stage: Stage, first: int, count: Number) -> None:
        """So many steps from step `first`. They pass on a counter, the results and kept rows."""
        out, heights = self.out, self._heights(stage)
        targets = [self.results[index] for index in stage.writes]
        starts = [self.filled.get(index, 0) for index in stage.writes]
        weights = list(self.bodies[stage.body].weights())
        carried = [_boxed(out, 0), *targets, *self.kept]
        shared = [_boxed(out, count), *_values(self.sources)]
        inputs = [x.abstract for x in (*carried, *shared)]

        test, values = out.nested(inputs, weights, stand_ins=True)
        pair = values[0], values[len(carried)]
        going = test.call("aten", "lt.Tensor", pair, {}, AbstractTensor(torch.bool, ()))

        inner, (counter, *values) = out.nested(inputs, weights, stand_ins=True)
        step = _unboxed(inner, counter)
        turn = attrs.evolve(
            self,
            out=inner,
            sources=_replaced(self.sources, values[len(carried) :]),
            results=dict(zip(stage.writes, values, strict=False)),
            filled={
                index: _affine(inner, step, heights[index], start)
                for index, start in zip(stage.writes, starts, strict=True)
            },
            kept=values[len(targets) : len(carried) - 1],
        )
        windows = turn._windows(stage, _affine(inner, step, 1, first))
        turn._write(stage, turn._step(stage, windows))
        passed = (inner.aten("add.Scalar", counter, (), 1), *turn.results.values(), *turn.kept)

        args = (
            Subgraph(out.names.fresh("going"), test.finish(going)),
            Subgraph(out.names.fresh("step"), inner.finish(passed)),
            carried,
            [*shared, *(out.weights[weight] for weight in weights)],
        )
        abstract = AbstractTuple(tuple(x.abstract for x in carried))
        _, *done = out.call("higher_order", "while_loop", args, {}, abstract)
        self.results.update(zip(stage.writes, done, strict=False))
        self.kept = done[len(targets) :]
        for index, start in zip(stage.writes, starts, strict=True):
            self.filled[index] = _affine(out, count, heights[index], start)

    def _heights(self, stage: Stage) -> dict[int, Any]:
        """The rows that a step adds to each result."""
        strips = items_of(self.bodies[stage.body].output.abstract)
        pairs = zip(stage.writes, strips, strict=False)
        return {index: as_tensor(strip).dims[self.loop.axes[index]] for index, strip in pairs}

    def _windows(self, stage: Stage, step: Number) -> list[Any]:
        def read(w: Window, source: Any) -> Any:
            if w.axis is None:
                return source
            start = _affine(self.out, step, w.stride, w.start)
            return _narrowed(self.out, source, w.axis, start, w.size)

        return [read(window, self.sources[window.source]) for window in stage.windows]

    def _rest(self, window: Window, steps: Number) -> Any:
        """What the drain reads through a window."""
        source = self.sources[window.source]
        if window.axis is None:
            return source
        start = _affine(self.out, steps, window.stride, window.start)
        dims = source.tensor.resized(window.axis, None).dims
        return self.out.aten("slice.Tensor", source, dims, window.axis, start)

    def _step(self, stage: Stage, windows: Sequence[Any]) -> Sequence[Ref]:
        """Its strips."""
        made = self.inline(self.out, self.bodies[stage.body], [*self.kept, *windows])
        self.kept = made[len(stage.writes) :]
        return tuple(made[: len(stage.writes)])

    def _write(self, stage: Stage, strips: Sequence[Ref]) -> None:
        out = self.out
        for index, strip in zip(stage.writes, strips, strict=True):
            axis, start = self.loop.axes[index], self.filled.get(index, 0)
            rows = aten_size(out, strip, axis)
            place = _narrowed(out, self.result(index, strip), axis, start, rows)
            out.aten("copy_.default", place, place.tensor.dims, strip)
            self.filled[index] = _computed(out, "add", start, rows)

    def result(self, index: int, strip: Ref | None = None) -> Ref:
        if index not in self.results:
            result, along = self.loop.results[index], self.loop.axes[index]
            sizes = [
                self.rows[index]
                if axis == along
                else aten_size(self.out, strip, axis)
                if strip
                else n
                for axis, n in enumerate(result.dims)
            ]
            options = {"dtype": result.dtype, **_HOST}
            made = self.out.call("aten", "empty.memory_format", (sizes,), options, result)
            self.results[index] = made
        return self.results[index]


def _values(sources: Iterable[Any]) -> list[Ref]:
    """Those that a subgraph must be passed. The others are constants."""
    return [source for source in sources if isinstance(source, Ref)]


def _replaced(sources: Iterable[Any], values: Iterable[Ref]) -> list[Any]:
    passed = iter(values)
    return [next(passed) if isinstance(source, Ref) else source for source in sources]


def _narrowed(out: Emitter, x: Ref, axis: int, start: Number, rows: Number) -> Ref:
    dims = x.tensor.resized(axis, rows if isinstance(rows, int) else None).dims
    return out.aten("narrow.default", x, dims, axis, start, rows)


def _computed(out: Emitter, name: str, a: Number, b: Number) -> Any:
    """Python's operator of that name."""
    if isinstance(a, int) and isinstance(b, int):
        return getattr(a, f"__{name}__")(b)
    if b == (0 if name in ("add", "sub") else 1):
        return a
    return out.call("operator", name, (a, b), {}, AbstractScalar("int"))


def _affine(out: Emitter, n: Number, stride: int, start: Number) -> Any:
    return _computed(out, "add", _computed(out, "mul", n, stride), start) if stride else start


def _least(out: Emitter, a: Number, b: Number) -> Any:
    return out.call("torch", "sym_min", (a, b), {}, AbstractScalar("int"))


def _boxed(out: Emitter, n: Number) -> Any:
    """A list of operands cannot hold both tensors and numbers."""
    return out.call("aten", "full.default", ([], n), {"dtype": torch.int64, **_HOST}, _COUNT)


def _unboxed(out: Emitter, x: Ref) -> Any:
    return out.call("aten", "item.default", (x,), {}, AbstractScalar("int"))
