"""A stream as one graph of fixed shapes, for a runtime that knows nothing of anfopt.

Every step makes equally many rows of each layer, also before the recording starts and after it
ends. Those rows mean nothing. A clock tells where they are, so that a layer which pads reads its
padding in their place, and so that the caller can drop them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..errors import InputError, ModelError
from ..ir import (
    AbstractTensor,
    AnfNode,
    CNode,
    FuncGraph,
    MakeTuple,
    Parameter,
    ShapeError,
    ValueNode,
    as_tensor,
)
from ..ops import Cast, Concat, Foreign, Need, Piece, Pointwise, Reshape, rows_of
from ..ops.base import put
from ..ops.endless import STATE, Padding, resumed
from ..signature import structure
from ..signature.model import Signature
from .layers import Layer, refused
from .reach import Reach
from .steps import StepWriter
from .timeline import Counts, Frontier, Timeline

STEPS, LENGTH, DONE, SPANS = range(4)
"""The places in the clock: the steps taken; the rows of the first input, which the caller sets and
which are 0 until then; whether the outputs have ended; and from `SPANS` on, for each output, the
start and the stop of the rows of this step that belong to it."""

_UNKNOWN = 1 << 40


def remainders(timeline: Timeline) -> list[int]:
    """What the ticks of a recording that the model takes may leave of a period."""
    found = []
    for length in range(timeline.length, timeline.length + timeline.period):
        try:
            timeline.at(length)
        except ShapeError:
            continue
        found.append(length % timeline.period)
    return sorted(found)


def saved_step(timeline: Timeline, chunk: int, allowed: Sequence[int]) -> FuncGraph:
    """It takes `chunk` rows of the first streamed input, the other inputs, the clock and the state.
    It gives the outputs, the next clock and the next state. All start as zeros.

    A length that leaves other `remainders` than those `allowed` is an index out of range.
    """
    unit = int(timeline.growing[timeline.inputs[0]].rate)
    if chunk % (least := timeline.period * unit):
        raise InputError(f"the model's strides need a chunk that is a multiple of {least} rows")
    writer = _ClockedWriter(timeline, chunk // unit, allowed)
    outputs, state = writer.results()
    parameters = [*writer.inputs, writer.clock, *writer.state]
    output = CNode(MakeTuple(), [*outputs, writer.next_clock(), *state])
    source = Signature.of(timeline.graph)
    names = [*source.output_names, *(f"next_{x.name}" for x in (writer.clock, *writer.state))]
    signature = Signature(
        tuple(parameters),
        structure.call_of(len(parameters)),
        structure.tuple_of([None] * len(names)),
        [x.name for x in parameters],
        source.constants,
        names=names,
    )
    return FuncGraph(timeline.graph.name, parameters, output, {"signature": signature.to_json()})


def recording_through(
    run: Callable[[Sequence[Any]], list[Any]],
    step: FuncGraph,
    timeline: Timeline,
    inputs: Sequence[Any],
) -> list[torch.Tensor]:
    """The outputs for a whole recording, from a runtime's calls of `step`."""
    types = [parameter.abstract for parameter in step.parameters]
    state = [
        torch.zeros(x.tensor.sizes, dtype=x.tensor.dtype) for x in step.parameters[len(inputs) :]
    ]
    layers = enumerate(map(timeline.growing.get, timeline.graph.parameters))
    axes = {place: layer.axis for place, layer in layers if layer}
    first = next(iter(axes))
    parts: list[list[torch.Tensor]] = [[] for _ in timeline.graph.outputs]
    while not state[0][DONE]:
        chunks, steps = list(inputs), int(state[0][STEPS])
        for place, axis in axes.items():
            x, like = inputs[place], as_tensor(types[place])
            start = min(steps * like.sizes[axis], x.shape[axis])
            rows = min(like.sizes[axis], x.shape[axis] - start)
            chunks[place] = x.new_zeros(like.sizes)
            chunks[place].narrow(axis, 0, rows).copy_(x.narrow(axis, start, rows))
            if place == first and rows < like.sizes[axis]:
                state[0][LENGTH] = x.shape[axis]
        made = run([*chunks, *state])
        state, spans = made[len(parts) :], made[len(parts)][SPANS:].view(-1, 2).tolist()
        for node, y, (start, stop), so_far in zip(
            timeline.graph.outputs, made, spans, parts, strict=False
        ):
            so_far.append(y.narrow(timeline.growing[node].axis, start, stop - start))
    return [
        torch.cat(each, timeline.growing[node].axis)
        for node, each in zip(timeline.graph.outputs, parts, strict=True)
    ]


class _ClockedWriter(StepWriter):
    """Rows are numbered as in the first step."""

    def __init__(self, timeline: Timeline, ticks: int, allowed: Sequence[int]) -> None:
        self._rows = {node: int(layer.rate * ticks) for node, layer in timeline.growing.items()}
        self._done = _first_step(timeline, ticks, self._rows)
        first = _wanted(timeline, self._done, self._rows)

        def frontier(steps: int) -> Frontier:
            moved = {node: rows * steps for node, rows in self._rows.items()}
            done = {
                node: rows + moved[node] - self._rows[node] for node, rows in self._done.items()
            }
            held = tuple((first[node] + moved[node], done[node]) for node in timeline.kept)
            return Frontier(held, tuple(done[node] for node in timeline.graph.outputs))

        # Pieces are cut this many steps later, where they meet no border.
        lags = (-(first[node] // rows) for node, rows in self._rows.items())
        self._later = 1 + max(0, *lags) + -(-timeline.settled // ticks)
        twin = timeline.at(timeline.length + 2 * (self._later + 1) * ticks)
        super().__init__(timeline, twin, frontier(0), frontier(1))

        size = SPANS + 2 * len(timeline.graph.outputs)
        self.clock = Parameter("clock", AbstractTensor(torch.int64, (size,)))
        self._steps, self._length = (_item(self.clock, i) for i in (STEPS, LENGTH))
        self._allowed = allowed
        self._extent = functools.cache(self._extent_of)
        self._positions = functools.cache(self._positions_of)

    def next_clock(self) -> AnfNode:
        spans, ended = [], []
        for node, lo in zip(self.timeline.graph.outputs, self.before.given, strict=True):
            rows = self._rows[node]
            start = self._positions(rows, lo, lo + 1)
            left = _call("sub", self._extent_for(node), start)
            spans += [_call("clamp", x, 0, rows) for x in (_call("neg", start), left)]
            ended.append(_call("le", left, rows))
        done = functools.reduce(functools.partial(_call, "logical_and"), ended)
        head = _call("add", self._steps, 1), self._length, CNode(Cast(torch.int64), [done])
        return CNode(Concat(0), [*head, *spans])

    def piece(self, node: CNode, lo: int, hi: int) -> Piece:
        shift = self._later * self._rows[node]
        piece = super().piece(node, lo + shift, hi + shift)
        read = int(shift * piece.pace)
        needs = tuple(
            need and need._replace(lo=need.lo - read, hi=need.hi - read)
            if x in self._rows
            else need
            for x, need in zip(node.args, piece.needs, strict=True)
        )
        return Piece(piece.op, needs, piece.lo - shift, piece.hi - shift)

    def read(self, node: CNode, source: AnfNode, need: Need, rows: range) -> AnfNode:
        layer = self.timeline.growing[node]
        reach = next(each for each in layer.reaches if each.source is source)
        if not reach.overhang:
            return self.rows(source, need.lo, need.hi)
        if layer.padding is None:
            raise ModelError(f"{refused(node)} in a saved step: its borders are not those of a pad")
        at, end = self._positions(self._rows[source], need.lo, need.hi), self._extent_for(source)
        if layer.padding.mode == "constant":
            inside = _call("logical_and", _call("ge", at, 0), _call("lt", at, end))
            shape = put((1,) * source.tensor.rank, need.axis, need.hi - need.lo)
            fill = torch.tensor(layer.padding.value, dtype=source.tensor.dtype, device="cpu")
            mask, x = CNode(Reshape(shape), [inside]), self.rows(source, need.lo, need.hi)
            return node.like(Pointwise("where"), [mask, x, Parameter.weight("padding", fill)])
        lo, hi = need.lo - _margin(layer, reach), self._done[source]
        picks = _call(
            "sub", _folded(at, end, layer.padding), self._positions(self._rows[source], lo, lo + 1)
        )
        x = self.rows(source, lo, hi)
        return _picked(x, need.axis, _call("clamp", picks, 0, hi - lo - 1))

    def state_of(self, node: CNode, done: int) -> AnfNode:
        has_started = _call("gt", self._positions(self._rows[node], done, done + 1), 0)
        first = node.args[STATE]
        return _call("where", has_started, self.taken(node, first), self.whole(first))

    def _positions_of(self, rows: int, lo: int, hi: int) -> AnfNode:
        """Where these rows now lie in the recording, of a layer with so many `rows` in a step."""
        return _call("add", _call("mul", self._steps, rows), _table(range(lo, hi)))

    def _extent_for(self, node: AnfNode) -> AnfNode:
        rise = int(self.timeline.growing[node].rate * self.timeline.period)
        return self._extent(tuple(self._extents[node].tolist()), rise)

    @functools.cached_property
    def _extents(self) -> Counts:
        return self.timeline.extents(np.array(self._allowed))

    def _extent_of(self, extents: tuple[int, ...], rise: int) -> AnfNode:
        turns, choice = self._ending
        extent = _call("add", _call("mul", turns, rise), _picked(_table(extents), 0, choice))
        return _call("where", _call("gt", self._length, 0), extent, _table([_UNKNOWN]))

    @functools.cached_property
    def _ending(self) -> tuple[AnfNode, AnfNode]:
        """The whole periods in the length, and which of the allowed remainders it leaves."""
        unit = int(self.timeline.growing[self.timeline.inputs[0]].rate)
        period = self.timeline.period * unit
        places = {rest * unit: place for place, rest in enumerate(self._allowed)}
        choices = _table([places.get(rest, len(places)) for rest in range(period)])
        choice = _picked(choices, 0, _call("remainder", self._length, period))
        is_known = _call("gt", self._length, 0)
        turns = _call("floor_divide", self._length, period)
        return turns, _call("where", is_known, choice, _table([0]))


def _first_step(timeline: Timeline, ticks: int, rows: Counts) -> Counts:
    """How many rows each layer has after the first step: fewer than none while it waits."""
    done: Counts = {}
    for node, extent in timeline.extents(ticks).items():
        layer, most = timeline.growing[node], [extent]
        for reach in layer.reaches:
            most += [reach.ready(done[reach.source])]
            least = max(reach.least, layer.ends.heads.get(reach.source, 0))
            waits = -((done[reach.source] - least) // rows[reach.source])
            most += [rows[node] * (1 - waits)] if least and waits > 0 else []
        if layer.is_kept or node in timeline.graph.outputs:
            most += [rows[node]]
        done[node] = int(min(most))
        if isinstance(node, CNode) and resumed(node, layer.axis):  # it starts with a step
            done[node] -= done[node] % rows[node]
    return done


def _wanted(timeline: Timeline, done: Counts, rows: Counts) -> Counts:
    """The first row of each layer that the first step reads."""
    made = {node: done[node] - rows[node] for node in done}
    first = dict(made)
    for node, layer in reversed(timeline.growing.items()):
        for reach in layer.reaches:
            lo = int(reach.lo((made if layer.is_kept else first)[node])) - _margin(layer, reach)
            first[reach.source] = min(first[reach.source], lo)
    return first


def _margin(layer: Layer, reach: Reach) -> int:
    """Padding that is made of the last rows reads this much before its own place."""
    return 0 if not layer.padding or layer.padding.mode == "constant" else 2 * reach.overhang


def _folded(at: AnfNode, end: AnfNode, padding: Padding) -> AnfNode:
    """The row that stands for each position."""
    last = _call("sub", end, 1)
    if padding.mode == "reflect":
        return _call("sub", last, _call("abs", _call("sub", last, _call("abs", at))))
    return _call("minimum", _call("clamp", at, 0, None), last)


def _call(function: str, *args: Any) -> AnfNode:
    return CNode(Pointwise(function), [x if isinstance(x, AnfNode) else ValueNode(x) for x in args])


def _table(values: Sequence[int]) -> AnfNode:
    return Parameter.weight("rows", torch.tensor(values, dtype=torch.int64, device="cpu"))


def _item(vector: AnfNode, index: int) -> AnfNode:
    return rows_of(vector, Need(0, index, index + 1))


def _picked(x: AnfNode, axis: int, rows: AnfNode) -> AnfNode:
    result = x.tensor.resized(axis, rows.tensor.numel)
    return CNode(*Foreign.of("aten", "index_select.default", (x, axis, rows), {}, result, AnfNode))
