"""Where the pixels of each tensor lie on the inputs, read from the operators' region rules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from statistics import fmean
from typing import NamedTuple, TypeAlias

import attrs
import torch

from ..ir import (
    Abstract,
    AbstractTensor,
    AnfNode,
    CNode,
    Depend,
    FuncGraph,
    MakeTuple,
    TupleGetItem,
    graph_of,
    items_of,
)
from ..ops import ConvBase, Flip, Foreign, Loop, OnnxOp, Op, Pad, Refusal, Resize, Stage
from ..ops.pool import PoolBase

_FAR = 1 << 22
"""An extent whose middle no border reaches."""
_LONGEST_PERIOD = 64


class Place(NamedTuple):
    """Between pixel centres, index `i` lies at `step * i + offset` along an axis of an input."""

    input: str
    axis: int
    step: float = 1.0
    offset: float = 0.0
    coarsest: float = 1.0
    """The largest step on the way here."""
    guessed: str = ""
    """An operator without a region rule, which was taken to span what its operand spans."""

    def after(self, step: float, offset: float, guessed: str = "") -> Place:
        """That of a tensor whose index `i` lies at `step * i + offset` of this one."""
        total = self.step * step
        return self._replace(
            step=total,
            offset=self.offset + self.step * offset,
            coarsest=max(self.coarsest, abs(total)),
            guessed=self.guessed or guessed,
        )


Places: TypeAlias = Mapping[int, Place]
"""By the tensor's own axes."""
Followed: TypeAlias = dict[AnfNode, Sequence[Places]]
"""For each result of each node."""


class _Link(NamedTuple):
    """Row `i` of a result lies at `step * i + offset` along `axis` of an operand."""

    operand: int
    axis: int
    step: float = 1.0
    offset: float = 0.0
    guessed: str = ""


def follow(graph: FuncGraph, axes: Mapping[str, Sequence[int]]) -> Followed:
    """Follow these axes of the named inputs through a graph of fixed sizes."""
    starts = [{a: Place(p.name, a) for a in axes.get(p.name, ())} for p in graph.parameters]
    return _followed(graph, starts)


def _followed(graph: FuncGraph, starts: Sequence[Places]) -> Followed:
    found: Followed = {p: [start] for p, start in zip(graph.parameters, starts, strict=True)}
    for node in graph.cnodes():
        op, results = node.callee, items_of(node.abstract)
        operands = [found.get(arg, [{}]) for arg in node.args]
        firsts = [each[0] if each else {} for each in operands]
        if isinstance(op, TupleGetItem):
            found[node] = operands[0][op.index : op.index + 1] or [{}]
        elif isinstance(op, MakeTuple | Depend):
            found[node] = firsts if isinstance(op, MakeTuple) else operands[0]
        elif not any(firsts):
            found[node] = [{}] * len(results)
        elif isinstance(op, Loop):
            found[node] = _through_loop(node, found)
        elif isinstance(op, FuncGraph):
            found[node] = _followed(op, firsts)[op.output]
        else:
            found[node] = [_places(node, result, firsts) for result in results]
    found.setdefault(graph.output, [{}])
    return found


def steps_of(node: CNode, found: Followed) -> Iterator[tuple[Stage, FuncGraph, Followed]]:
    """The steps of a loop, followed, until each result has a strip."""
    loop = node.callee
    assert isinstance(loop, Loop)
    sources = [found.get(arg, [{}])[0] for arg in node.args[loop.body_count :]]
    kept: Sequence[Places] = []
    waiting = set(range(len(loop.results)))
    for stage, turn in ((each, i) for each in loop.stages for i in range(each.count)):
        body = graph_of(node.args[stage.body])
        assert body is not None
        windows = [
            {
                axis: place.after(1, (w.start + turn * w.stride) * (axis == w.axis))
                for axis, place in sources[w.source].items()
            }
            for w in stage.windows
        ]
        inner = _followed(body, [*kept, *windows])
        yield stage, body, inner
        kept = inner[body.output][len(stage.writes) :]
        if not (waiting := waiting - set(stage.writes)):
            return


def _through_loop(node: CNode, found: Followed) -> list[Places]:
    """A result lies where its first strip does."""
    results: dict[int, Places] = {}
    for stage, body, inner in steps_of(node, found):
        results = dict(zip(stage.writes, inner[body.output], strict=False)) | results
    return [results.get(index, {}) for index in range(len(items_of(node.abstract)))]


def _places(node: CNode, result: Abstract, operands: Sequence[Places]) -> Places:
    """Paths may disagree, as a skip connection and a strided branch do by half a pixel. The finest
    one carries the detail, so it decides."""
    if not isinstance(result, AbstractTensor) or not result.numel:
        return {}
    places = {}
    for axis in range(result.rank):
        paths = [
            operands[link.operand][link.axis].after(link.step, link.offset, link.guessed)
            for link in _links(node, result, axis)
            if link.axis in operands[link.operand]
        ]
        if paths:
            best = min(paths, key=lambda path: (path.coarsest, bool(path.guessed)))
            alike = (p.offset for p in paths if p._replace(offset=best.offset) == best)
            places[axis] = best._replace(offset=fmean(alike))
    return places


def _links(node: CNode, result: AbstractTensor, axis: int) -> list[_Link]:
    op, size = node.callee, result.sizes[axis]
    fixed = {
        index: x.sizes
        for index, arg in enumerate(node.args)
        if isinstance(x := arg.abstract, AbstractTensor) and x.is_static
    }
    peers = {index: sizes for index, sizes in fixed.items() if len(sizes) == result.rank}
    if isinstance(op, Foreign | OnnxOp):
        ratios = {i: sizes[axis] / size for i, sizes in peers.items() if size > 1 < sizes[axis]}
        return [
            _Link(i, axis, r, (r - 1) / 2, node.type_name * (r != 1)) for i, r in ratios.items()
        ]
    if not isinstance(op, Op):
        return []
    if op.is_elementwise:
        return [_Link(index, axis) for index, sizes in peers.items() if sizes[axis] == size]
    if isinstance(op, Flip) and op.axis == axis:
        return [_Link(0, axis, -1, size - 1)]
    if isinstance(op, Resize) and op.mode != "nearest" and axis >= 2:
        return [_interpolated(op, axis)]
    try:
        return list(_by_rule(op, [arg.abstract for arg in node.args], result, axis))
    except Refusal:  # a norm reads a whole axis, and moves nothing along it
        return [_Link(0, axis)] if peers.get(0) == result.sizes else []


def _interpolated(op: Resize, axis: int) -> _Link:
    """Its pieces read more rows than they mix."""
    sampling = op.axes[axis - 2]
    start, _, first = sampling.bounds
    ends = attrs.evolve(sampling, window=(start, start + 2, first))
    rows, shares = attrs.evolve(op, divided=False).positions(
        ends, torch.float64, torch.device("cpu")
    )
    here, there = (rows + shares).tolist()
    return _Link(0, axis, there - here, here - first)


def _by_rule(op: Op, inputs: list[Abstract], result: AbstractTensor, axis: int) -> Iterator[_Link]:
    """A row lies in the middle of those that it needs, on average over one period."""
    if isinstance(op, Pad):
        op = Pad(op.pads)
    if isinstance(op, Pad | PoolBase) or (isinstance(op, ConvBase) and axis >= 2):
        assert isinstance(inputs[0], AbstractTensor)
        inputs = [inputs[0].resized(axis, _FAR), *inputs[1:]]
        far = op.infer(inputs)
        assert isinstance(far, AbstractTensor)
        result = far
    size = result.sizes[axis]
    middle = op.region(axis, size // 2, size // 2 + 1, inputs, result)
    pace = Fraction(middle.pace)
    period = min(pace.denominator, size, _LONGEST_PERIOD)
    rows = range((size - period + 1) // 2, (size + period + 1) // 2)
    pieces = [op.region(axis, r, r + 1, inputs, result) for r in rows] if period > 1 else [middle]
    for operand, needs in enumerate(zip(*(piece.needs for piece in pieces), strict=True)):
        read = [(row, n) for row, n in zip(rows, needs, strict=True) if n and n.hi > n.lo]
        if read:
            offset = sum(Fraction(n.lo + n.hi - 1, 2) - pace * row for row, n in read) / len(read)
            yield _Link(operand, read[0][1].axis, float(pace), float(offset))
