"""Lets a Loop read a source that lies in several tensors, such as a shard and its halos.

Only the steps whose windows cross from one into the next join anything, so no shard is copied.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from anfopt.ir import AnfNode, CNode, FuncGraph, Parameter, ValueNode, graph_of
from anfopt.ops import Concat, Loop, Stage, Window


class Parts(NamedTuple):
    """Tensors that hold the rows of a source along `axis` one after the other, from `first` on."""

    nodes: tuple[AnfNode, ...]
    axis: int | None = None
    first: int = 0

    def joined(self) -> AnfNode:
        if len(self.nodes) == 1:
            return self.nodes[0]
        assert self.axis is not None
        return CNode(Concat(self.axis), self.nodes, name="halo_parallel", is_split=True)


_Read = tuple[AnfNode, Window]
_Cuts = tuple[tuple[int | None, tuple[int, ...]], ...]
"""For each window of a step: the axis on which it comes in several parts, and their rows."""


def loop_over(node: CNode, sources: Sequence[Parts]) -> CNode:
    """The Loop `node`, reading `sources` in place of its own."""
    loop = node.callee
    assert isinstance(loop, Loop)
    read_whole = {w.source for stage in loop.stages for w in stage.windows if w.axis is None}
    sources = [Parts((s.joined(),)) if i in read_whole else s for i, s in enumerate(sources)]
    bodies: dict[tuple[int, _Cuts], int] = {}
    operands: dict[AnfNode, int] = {}
    stages = []
    for stage in loop.stages:
        step = 0
        while step < stage.count:
            count, cuts, windows = stage.count - step, [], []
            for window in stage.windows:
                parts = sources[window.source]
                moved = attrs.evolve(window, start=window.start + step * window.stride)
                reads = list(_reads(moved, parts))
                count = min(count, _steps_alike(reads, parts, count))
                cuts.append(_cut(reads, parts))
                windows += [
                    attrs.evolve(read, source=operands.setdefault(part, len(operands)))
                    for part, read in reads
                ]
            body = bodies.setdefault((stage.body, tuple(cuts)), len(bodies))
            stages.append(Stage(body, count, tuple(windows), stage.writes))
            step += count
    graphs = [ValueNode(_body(node.args[number], cuts)) for number, cuts in bodies]
    return node.like(attrs.evolve(loop, stages=tuple(stages)), [*graphs, *operands], node.abstract)


def _reads(window: Window, parts: Parts) -> Iterator[_Read]:
    if parts.axis is None or window.axis != parts.axis:
        yield from ((node, window) for node in parts.nodes)
        return
    sizes = (node.tensor.sizes[parts.axis] for node in parts.nodes)
    borders = itertools.pairwise(itertools.accumulate(sizes, initial=parts.first))
    for node, (a, b) in zip(parts.nodes, borders, strict=True):
        lo, hi = max(window.start, a), min(window.start + window.size, b)
        if lo < hi:
            yield node, attrs.evolve(window, start=lo - a, size=hi - lo)


def _steps_alike(reads: Sequence[_Read], parts: Parts, most: int) -> int:
    """For how many steps a window goes on reading the same number of rows of the same parts."""
    node, window = reads[0]
    if window.axis is None or window.axis != parts.axis or not window.stride:
        return most
    room = node.tensor.sizes[window.axis] - window.start - window.size
    return 1 + room // window.stride  # a window that runs on into the next part has no room


def _cut(reads: Sequence[_Read], parts: Parts) -> tuple[int | None, tuple[int, ...]]:
    if parts.axis is None or len(reads) == 1:
        return None, ()
    axis = parts.axis
    return axis, tuple(w.size if w.axis == axis else n.tensor.sizes[axis] for n, w in reads)


def _body(holder: AnfNode, cuts: _Cuts) -> FuncGraph:
    """A step that takes its windows in parts. A loop inside it reads the parts in its turn."""
    body = graph_of(holder)
    assert body is not None
    if not any(rows for _, rows in cuts):
        return body
    kept: _Cuts = ((None, ()),) * (len(body.parameters) - len(cuts))
    given: dict[AnfNode, Parts] = {}
    for old, (axis, rows) in zip(body.parameters, (*kept, *cuts), strict=True):
        shapes = [old.abstract] if axis is None else [old.tensor.resized(axis, n) for n in rows]
        given[old] = Parts(tuple(Parameter(old.name, shape) for shape in shapes), axis)
    parameters = [p for parts in given.values() for p in parts.nodes if isinstance(p, Parameter)]
    return FuncGraph(body.name, parameters, _copied(body, given))


def _copied(body: FuncGraph, given: Mapping[AnfNode, Parts]) -> AnfNode:
    made: dict[AnfNode, AnfNode] = {}

    def value(arg: AnfNode) -> AnfNode:
        if arg in given and arg not in made:
            made[arg] = given[arg].joined()
        return made.get(arg, arg)

    for node in body.cnodes():
        if isinstance(loop := node.callee, Loop):
            sources = node.args[loop.body_count :]
            made[node] = loop_over(node, [given.get(s) or Parts((value(s),)) for s in sources])
        else:
            made[node] = node.like(node.callee, [value(arg) for arg in node.args], node.abstract)
    return value(body.output)
