"""A loop whose length is decided when it runs, and typing the steps of loops for other sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from ..ir import (
    Abstract,
    AbstractTensor,
    AnfNode,
    CNode,
    Dim,
    FuncGraph,
    Parameter,
    ValueNode,
    as_tensor,
    graph_of,
    items_of,
)
from .base import Inputs, fixed, require
from .loop import Loop, Stage, Window


@attrs.frozen
class OpenLoop(Loop):
    """A Loop along an axis of any extent. Its stages are the fill, the steady steps, the drain and
    the whole, and each has a graph of its own.

    The fill is one step. Then come as many steady steps as leave each window of the drain its
    `least` rows of its source. Those windows have moved by their strides meanwhile, and take all
    the rest. If not one steady step fits, the whole runs alone, on the entire sources.

    The stages' own counts and sizes are the most that the plan allows for. They serve predictions.
    """

    least: tuple[int, ...] = ()

    @property
    def type_name(self) -> str:
        return "Loop"

    @property
    def limits(self) -> list[tuple[Window, int]]:
        """The windows that decide how many steady steps there are, with their `least`."""
        pairs = zip(self.stages[2].windows, self.least, strict=True)
        return [(window, least) for window, least in pairs if window.axis is not None]

    def closed(self, shapes: Sequence[Sequence[Any]]) -> Loop | None:
        """The Loop that runs for sources of these shapes, unless the extents are not numbers.

        It keeps the numbers of the graphs, and the types of the results.
        """
        extents = {w: shapes[w.source][w.axis] for s in self.stages[2:] for w in _cutting(s)}
        if not all(isinstance(extent, int) for extent in extents.values()):
            return None
        fill, steady, drain, whole = self.stages
        count = min((extents[window] - least) // window.stride for window, least in self.limits)

        def rest(stage: Stage, steps: int) -> Stage:
            def window(w: Window) -> Window:
                start = w.start + steps * w.stride
                return w if w.axis is None else Window(w.source, w.axis, start, extents[w] - start)

            return attrs.evolve(stage, count=1, windows=tuple(map(window, stage.windows)))

        stages = (fill, attrs.evolve(steady, count=count), rest(drain, count))
        stages = stages if count > 0 else (rest(whole, 0),)  # type: ignore[assignment]
        return Loop(stages, self.results, self.axes, self.host, self.kernels)

    def handed_over(self, args: Sequence[AnfNode]) -> None:
        return None

    def infer(self, inputs: Inputs) -> Abstract:
        require([stage.body for stage in self.stages] == [0, 1, 2, 3], "needs its four stages")
        require(len(self.least) == len(self.stages[2].windows), "needs a `least` for each window")
        require(self.limits and all(w.stride > 0 for w, _ in self.limits), "its drain must move")
        return super().infer(inputs)

    def windows_of(self, stage: Stage, sources: Sequence[Abstract]) -> list[Abstract]:
        fixed_rows = super().windows_of(stage, sources)
        if stage is self.stages[2]:
            return [window.of(sources, None) for window in stage.windows]
        return [sources[w.source] for w in stage.windows] if stage is self.stages[3] else fixed_rows

    def check(self, args: Sequence[AnfNode]) -> None:
        self._checked_stages(args)

    def lower(self, *args: Any) -> Any:
        bodies, sources = args[:4], args[4:]
        loop = self.closed([getattr(source, "shape", ()) for source in sources])
        assert loop is not None
        return loop.lower(*bodies[: loop.body_count], *sources)


def _cutting(stage: Stage) -> list[Any]:
    return [window for window in stage.windows if window.axis is not None]


def refitted(node: CNode, args: Sequence[AnfNode]) -> CNode:
    """The call of a Loop anew, with its steps typed for the sources among `args`.

    Along the loop's own axis, an extent that is a number closes an OpenLoop. A loop that has no
    extent left to change is taken as it is.
    """
    loop = node.callee
    assert isinstance(loop, Loop)
    bodies, sources = args[: loop.body_count], args[loop.body_count :]
    types = [source.abstract for source in sources]
    if type(loop) is Loop and types == [arg.abstract for arg in node.args[loop.body_count :]]:
        return node.like(loop, args)
    if isinstance(loop, OpenLoop):
        loop = loop.closed([getattr(each, "shape", None) or () for each in types]) or loop
    steps, results = _typed_steps(loop, bodies, types)
    stages = tuple(attrs.evolve(s, body=list(steps).index(s.body)) for s in loop.stages)
    loop = attrs.evolve(loop, stages=stages, results=results)
    return node.like(loop, [*map(ValueNode, steps.values()), *sources])


def _typed_steps(
    loop: Loop, bodies: Sequence[AnfNode], sources: Sequence[Abstract]
) -> tuple[dict[int, FuncGraph], tuple[AbstractTensor, ...]]:
    """The graphs that the stages use, by number, and the types of the loop's results."""
    is_open = isinstance(loop, OpenLoop)
    steps: dict[int, FuncGraph] = {}
    strips: list[list[tuple[AbstractTensor, int]]] = [[] for _ in loop.results]
    kept: Sequence[Abstract] = ()
    for stage in loop.stages:
        if stage.body not in steps:
            body = graph_of(bodies[stage.body])
            assert body is not None
            steps[stage.body] = retyped(body, [*kept, *loop.windows_of(stage, sources)])
        made = items_of(steps[stage.body].output.abstract)
        for index, strip in zip(stage.writes, made, strict=False):
            strips[index].append((as_tensor(strip), stage.count))
        kept = made[len(stage.writes) :]
    results = []
    for parts, axis in zip(strips, loop.axes, strict=True):
        require(parts, "a result of a Loop has no strips")
        last = parts[-1][0]
        rows: Dim = last.dims[axis]
        if not is_open:
            rows = sum(count * fixed(strip.dims[axis]) for strip, count in parts)
        elif isinstance(rows, int):  # statistics: a row for each step
            rows = None
        results.append(last.resized(axis, rows))
    return steps, tuple(results)


def retyped(body: FuncGraph, inputs: Sequence[Abstract]) -> FuncGraph:
    """A step anew, for operands of these types."""
    require(len(inputs) == len(body.parameters), f"{body.name!r} takes other operands")
    parameters = [Parameter(p.name, a) for p, a in zip(body.parameters, inputs, strict=True)]
    new: dict[AnfNode, AnfNode] = dict(zip(body.parameters, parameters, strict=True))
    for node in body.cnodes():
        args = [new.get(arg, arg) for arg in node.args]
        is_loop = isinstance(node.callee, Loop)
        new[node] = refitted(node, args) if is_loop else node.like(node.callee, args)
    return FuncGraph(body.name, parameters, new[body.output], body.attrs)
