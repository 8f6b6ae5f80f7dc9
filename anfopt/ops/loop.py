"""The loop that a streamed region runs under."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from ..ir import (
    Abstract,
    AbstractTensor,
    AbstractTuple,
    AnfNode,
    CNode,
    Dim,
    FuncGraph,
    IRError,
    Record,
    ValueNode,
    as_tensor,
    compatible,
    graph_of,
)
from .base import Inputs, Op, fixed, require

KERNELS = ("auto", "direct", "library", "compiled", "graph")
STEP_KERNELS = ("compiled", "graph")
"""These take over a whole step, and the memory that it needs."""

_OUTSIDE = "a window of a Loop leaves its source"


@attrs.frozen
class Window(Record):
    """What step `i` of a stage reads of a source: `size` rows from `start + i * stride`.

    Where `axis` is None it is the whole source.
    """

    source: int
    axis: int | None = None
    start: int = 0
    size: int = 0
    stride: int = 0

    def read(self, source: Any, step: int) -> Any:
        if self.axis is None:
            return source
        return source.narrow(self.axis, self.start + step * self.stride, self.size)

    def of(self, sources: Sequence[Abstract], rows: Dim) -> Abstract:
        """The type of so many rows of its source."""
        require(0 <= self.source < len(sources), f"a Loop has no source {self.source}")
        source = sources[self.source]
        if self.axis is None:
            return source
        if not isinstance(source, AbstractTensor) or not 0 <= self.axis < source.rank:
            raise IRError(f"source {self.source} of a Loop has no axis {self.axis}")
        require(min(self.start, self.stride, self.size - 1) >= 0, _OUTSIDE)
        return source.resized(self.axis, rows)


@attrs.frozen
class Stage(Record):
    """`count` equal steps of the graph `body`, each adding a strip to the results in `writes`."""

    body: int
    count: int
    windows: tuple[Window, ...]
    writes: tuple[int, ...]


@attrs.frozen
class Loop(Op):
    """Runs stages of steps in turn, and joins the strips that they make into a tuple of results.

    The operands are the step graphs, then the sources. A step takes the rows that the step
    before it kept, then its windows. It returns a tuple: its strips, then the rows to keep.
    The strips of result `i` lie one after the other along `axes[i]`. The results in `host` are
    parked in host memory, whatever device the loop runs on. `kernels` tells the tuned runtime how
    to run the steps; it does not change the answer.
    """

    stages: tuple[Stage, ...]
    results: tuple[AbstractTensor, ...]
    axes: tuple[int, ...]
    host: tuple[int, ...] = ()
    kernels: str = "auto"

    @property
    def body_count(self) -> int:
        """How many of the operands are step graphs."""
        return max(stage.body for stage in self.stages) + 1

    def handed_over(self, args: Sequence[AnfNode]) -> Stage | None:
        """The stage that step kernels run: the longest, if it repeats, reads only tensors and
        holds no loop."""
        stage = max(self.stages, key=lambda stage: stage.count)
        body = graph_of(args[stage.body])
        if self.kernels not in STEP_KERNELS or stage.count < 2 or body is None:
            return None
        plain = all(isinstance(p.abstract, AbstractTensor) for p in body.parameters)
        nested = holds_loop(body)
        return stage if plain and not nested else None

    def infer(self, inputs: Inputs) -> Abstract:
        require(self.stages and len(self.results) == len(self.axes), "needs stages, and axes")
        require(self.kernels in KERNELS, f"kernels must be one of {', '.join(KERNELS)}")
        pairs = zip(self.results, self.axes, strict=True)
        require(all(0 <= axis < r.rank for r, axis in pairs), "a result lacks its axis")
        return AbstractTuple(self.results)

    def windows_of(self, stage: Stage, sources: Sequence[Abstract]) -> list[Abstract]:
        """The types of what a step of that stage reads."""
        return [window.of(sources, window.size) for window in stage.windows]

    def check(self, args: Sequence[AnfNode]) -> None:
        sources = [arg.abstract for arg in args[self.body_count :]]
        rows = [0] * len(self.results)
        for stage, strips in self._checked_stages(args):
            require(stage.count > 0, "a stage of a Loop has no steps")
            for w in (window for window in stage.windows if window.axis is not None):
                end = w.start + (stage.count - 1) * w.stride + w.size
                require(end <= fixed(as_tensor(sources[w.source]).dims[w.axis or 0]), _OUTSIDE)
            for index, strip in zip(stage.writes, strips, strict=True):
                rows[index] += stage.count * fixed(strip.dims[self.axes[index]])
        wanted = [result.dims[axis] for result, axis in zip(self.results, self.axes, strict=True)]
        require(rows == wanted, f"the steps of a Loop make {rows} rows, not {wanted}")

    def _checked_stages(self, args: Sequence[AnfNode]) -> list[tuple[Stage, list[AbstractTensor]]]:
        """Each stage with its strips. Raises IRError unless every step takes what it is given."""
        sources = [arg.abstract for arg in args[self.body_count :]]
        kept: Sequence[Abstract] = ()
        found = []
        for stage in self.stages:
            body = graph_of(args[stage.body]) if 0 <= stage.body < len(args) else None
            if body is None or not isinstance(body.output.abstract, AbstractTuple):
                raise IRError(f"operand {stage.body} of a Loop is not a graph of a tuple")
            windows = self.windows_of(stage, sources)
            body.check_call([*kept, *windows])
            items = body.output.abstract.items
            require(len(items) >= len(stage.writes), f"{body.name!r} returns too few strips")
            kept = items[len(stage.writes) :]
            if stage.count > 1:
                body.check_call([*kept, *windows])
            for index, strip in zip(stage.writes, items, strict=False):
                require(0 <= index < len(self.results), f"a Loop has no result {index}")
                if not isinstance(strip, AbstractTensor) or not compatible(
                    self.results[index].resized(self.axes[index], None), strip
                ):
                    raise IRError(f"{body.name!r} returns {strip} for result {index} of its Loop")
            found.append((stage, list(map(as_tensor, items[: len(stage.writes)]))))
        return found

    def lower(self, *args: Any) -> Any:
        sources = args[self.body_count :]
        strips: list[list[torch.Tensor]] = [[] for _ in self.results]
        kept: Sequence[Any] = ()
        for stage in self.stages:
            for step in range(stage.count):
                windows = [window.read(sources[window.source], step) for window in stage.windows]
                made = args[stage.body](*kept, *windows)
                for index, strip in zip(stage.writes, made, strict=False):
                    strips[index].append(strip)
                kept = made[len(stage.writes) :]
        return tuple(map(torch.cat, strips, self.axes))


def holds_loop(graph: FuncGraph) -> bool:
    """Whether the graph itself calls a Loop: a planned root, or a step that is cut again."""
    return any(isinstance(node.callee, Loop) for node in graph.cnodes())


def rewritten(graph: FuncGraph, spell: Callable[[CNode, FuncGraph], AnfNode | None]) -> FuncGraph:
    """`graph` and the steps of its loops anew, in their order, with what `spell` gives for a node
    in its place. That is told the copy of the node, and the graph that the original lies in."""
    new: dict[AnfNode, AnfNode] = {}
    for node in graph.cnodes():
        args = [new.get(arg, arg) for arg in node.args]
        for index in range(node.callee.body_count if isinstance(node.callee, Loop) else 0):
            if body := graph_of(args[index]):
                args[index] = ValueNode(rewritten(body.clone(), spell))
        copy = node.like(node.callee, args, node.abstract)
        new[node] = spell(copy, graph) or copy
    return FuncGraph(graph.name, graph.parameters, new.get(graph.output, graph.output), graph.attrs)
