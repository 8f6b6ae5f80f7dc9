"""The graph that takes a stream from one frontier to the next."""

from __future__ import annotations

import torch

from ..analysis.storage import allocates
from ..errors import ModelError
from ..ir import AnfNode, CNode, FuncGraph, MakeTuple, Parameter
from ..ops import Concat, Expand, Need, Op, Piece, rows_of
from ..ops.endless import STATE, first_row, is_idle, next_piece, resumed
from .layers import refused
from .timeline import Frontier, Timeline, Twin


class StepWriter:
    """A step takes the model's inputs, and then the state. It gives the new rows of each output,
    and then the next state. An input or an output that has no new rows is left out.

    The state is the held rows of each layer that has some, and what each recurrent layer that has
    started carries on. None of it lies in the memory of an input.
    """

    def __init__(self, timeline: Timeline, twin: Twin, before: Frontier, after: Frontier) -> None:
        self.timeline, self.twin, self.before, self.after = timeline, twin, before, after
        self.inputs: list[Parameter] = []
        self.state: list[Parameter] = []
        self._chunks: dict[AnfNode, list[tuple[int, AnfNode]]] = {}
        """The values that hold the rows of a kept layer, each with its first row."""
        self._made: dict[object, AnfNode] = {}
        self._carried: dict[AnfNode, AnfNode] = {}

    def graph(self) -> FuncGraph:
        outputs, state = self.results()
        output = CNode(MakeTuple(), [*outputs, *state])
        return FuncGraph(self.timeline.graph.name, [*self.inputs, *self.state], output)

    def results(self) -> tuple[list[AnfNode], list[AnfNode]]:
        """The new rows of the outputs, and the next state."""
        timeline = self.timeline
        spans = dict(
            zip(timeline.kept, zip(self.before.held, self.after.held, strict=True), strict=True)
        )
        for x in timeline.graph.parameters:
            rows = spans[x][1][1] - spans[x][0][1] if x in spans else None
            if rows != 0:
                like = x.abstract if rows is None else x.tensor.resized(self._axis(x), rows)
                self.inputs.append(Parameter(x.name, like))
                self._made[x] = self.inputs[-1]
        state: list[AnfNode] = []
        for node, ((first, done), (wanted, goal)) in spans.items():
            self._advance(node, first, done, goal)
            state += [self._held(node, wanted, goal)] if wanted < goal else []
            state += [self._carried[node]] if node in self._carried else []
        given = zip(timeline.graph.outputs, self.before.given, self.after.given, strict=True)
        return [self.rows(node, lo, hi) for node, lo, hi in given if lo < hi], state

    def rows(self, node: AnfNode, lo: int, hi: int) -> AnfNode:
        """One value with these rows of a layer."""
        if (node, lo, hi) not in self._made:
            make = self._joined if node in self._chunks else self._computed
            self._made[node, lo, hi] = make(node, lo, hi)
        return self._made[node, lo, hi]

    def piece(self, node: CNode, lo: int, hi: int) -> Piece:
        """Rules take an axis of one row for a broadcast. Only a node that pads has to know that
        the recording is so short."""
        twin, layer = self.twin[node], self.timeline.growing.get(node)
        if layer and not any(reach.overhang for reach in layer.reaches):
            along = (node, *(reach.source for reach in layer.reaches))
            twin = node if 1 in (self.twin[x].tensor.sizes[self._axis(x)] for x in along) else twin
        assert isinstance(twin, CNode)
        return next_piece(twin, self._axis(node), lo, hi)

    def read(self, node: CNode, source: AnfNode, need: Need, rows: range) -> AnfNode:
        """What these `rows` of a node `need` of a layer."""
        layer = self.timeline.growing.get(node)
        if layer and layer.padding and layer.padding.mode == "constant":
            reach = next(each for each in layer.reaches if each.source is source)
            # Rows that read only padding, or a gap, name a real row and drop it: any will do.
            first = max(reach.lo(rows.start), 0)
            if reach.ready(first) >= rows.stop or first >= need.hi:
                like = source.tensor.resized(need.axis, need.hi - need.lo)
                zero = Parameter.weight("zero", torch.zeros((), dtype=like.dtype, device="cpu"))
                return node.like(Expand(like.sizes), [zero])
        return self.rows(source, need.lo, need.hi)

    def state_of(self, node: CNode, done: int) -> AnfNode | None:
        """What a recurrent layer resumes from, if it has started."""
        return self.taken(node, node.args[STATE]) if done else None

    def taken(self, node: AnfNode, like: AnfNode) -> Parameter:
        self.state.append(Parameter(f"state_{len(self.state)}", like.abstract))
        return self.state[-1]

    def whole(self, node: AnfNode) -> AnfNode:
        """A value that does not grow."""
        if isinstance(node, CNode) and node not in self._made:
            if node in self.timeline.cuts:
                self._made[node] = self._computed(node, 0, node.tensor.sizes[self._axis(node)])
            else:
                self._made[node] = node.like(node.callee, map(self.whole, node.args), node.abstract)
        return self._made.get(node, node)

    def _advance(self, node: AnfNode, first: int, done: int, goal: int) -> None:
        chunks = self._chunks[node] = []
        if first < done:
            like = Parameter("", node.tensor.resized(self._axis(node), done - first))
            chunks.append((first, self.taken(node, like)))
        resumes = isinstance(node, CNode) and resumed(node, self._axis(node))
        if isinstance(node, CNode) and resumes and (state := self.state_of(node, done)):
            self._carried[node] = state
        if done < goal:
            is_input = isinstance(node, Parameter)
            chunks.append(
                (done, self._made[node] if is_input else self._computed(node, done, goal))
            )

    def _computed(self, node: AnfNode, lo: int, hi: int) -> AnfNode:
        assert isinstance(node, CNode)
        axis, piece = self._axis(node), self.piece(node, lo, hi)
        args = [
            self._operand(node, index, need, range(lo, hi))
            for index, need in enumerate(piece.needs)
            if need is None or need.lo < need.hi
        ]
        if node in self._carried:
            args[STATE] = self._carried[node]
        made = node.like(piece.op, args)
        if resumed(node, axis):
            state = rows_of(made, Need(axis, hi - lo, made.tensor.sizes[axis]))
            self._carried[node] = node.like(Concat(axis), [state])
        value = args[0] if is_idle(made) else made
        return rows_of(value, Need(axis, lo - piece.lo, hi - piece.lo))

    def _operand(self, node: CNode, index: int, need: Need | None, rows: range) -> AnfNode:
        x, layer = node.args[index], self.timeline.growing.get(node)
        if need and x in self.timeline.growing:
            return self.read(node, x, need, rows)
        if need and layer and index in layer.spread:
            shape = x.tensor.resized(need.axis, need.hi - need.lo).sizes
            return node.like(Expand(shape), [first_row(x, need.axis, self.whole)])
        return rows_of(self.whole(x), need)

    def _joined(self, node: AnfNode, lo: int, hi: int) -> AnfNode:
        axis, parts = self._axis(node), []
        for first, value in self._chunks[node]:
            start, stop = max(lo - first, 0), min(hi - first, value.tensor.sizes[axis])
            parts += [rows_of(value, Need(axis, start, stop))] if start < stop else []
        if sum(part.tensor.sizes[axis] for part in parts) != hi - lo:
            raise ModelError(f"{refused(node)}: the recording's end reads rows that were not kept")
        return parts[0] if len(parts) == 1 else CNode(Concat(axis), parts, name=node.name)

    def _held(self, node: AnfNode, lo: int, hi: int) -> AnfNode:
        """The rows in memory of their own, so that the rest can be freed or overwritten."""
        value = self.rows(node, lo, hi)
        is_new = isinstance(value, CNode) and isinstance(value.callee, Op) and allocates(value)
        if is_new or value in self.state:
            return value
        return CNode(Concat(self._axis(node)), [value], name=node.name)

    def _axis(self, node: AnfNode) -> int:
        if isinstance(node, CNode) and node in self.timeline.cuts:
            return self.timeline.cuts[node]
        return self.timeline.growing[node].axis
