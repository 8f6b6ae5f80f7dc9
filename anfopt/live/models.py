"""A module, a graph or a file, as timelines.

A graph has one length, and the operators' rules say what it does at others. Where the model can be
asked for other lengths too, it has the last word.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import nn

from .. import formats
from ..errors import InputError, ModelError
from ..ir import (
    AbstractTensor,
    AnfNode,
    CNode,
    FuncGraph,
    FuncGraphManager,
    Parameter,
    ShapeError,
    TupleGetItem,
    weight_of,
)
from ..ir.variables import Settled, settled
from ..ops.base import operands_of
from ..ops.onnx_local import localized
from ..ops.recurrent import as_recurrent
from ..passbase import PassContext
from ..pipeline.orders import without_orders
from ..pipeline.running import make_pass, run_passes
from .exports import Exports
from .layers import Layer, TooShortError, refused
from .timeline import Timeline

_LENGTHS = (960, 15360, 245760)
"""Lengths to look at a model at, which the usual strides divide."""

_SHORT = 48
"""Torch exports a recurrent layer a row at a time, and for one length."""


class Model:
    """`axes` has the time axis of each flat input of `example`, or None for one that stays."""

    def __init__(
        self, source: nn.Module | FuncGraph, example: Sequence[Any], axes: Sequence[int | None]
    ) -> None:
        self._exports = Exports(source) if isinstance(source, nn.Module) else None
        self._graph = None if isinstance(source, nn.Module) else without_orders(settled(source))
        self.axes = {place: axis for place, axis in enumerate(axes) if axis is not None}
        self.types = [AbstractTensor.of(x) if isinstance(x, torch.Tensor) else x for x in example]
        rows = self._own_rows() or [self.types[i].sizes[a] or 1 for i, a in self.axes.items()]
        self.length = math.gcd(*rows)
        self.units = {place: n // self.length for place, n in zip(self.axes, rows, strict=True)}
        """The rows of each streamed input in a tick."""

    def timeline(self) -> tuple[Timeline, bool]:
        """With weights of its own; and whether the model ends as it says at every length."""
        timeline = self._first_timeline()
        if rest := -timeline.length % timeline.period:  # where a model pads least for its strides
            with contextlib.suppress(InputError):
                timeline = self._timeline(timeline.length + rest)
        period = timeline.period
        if odd := self._odd_node(timeline, period * (timeline.length // period // 2 | 1)):
            raise ModelError(f"{refused(odd)}: it depends on the length of the recording")
        odd_nodes = [self._odd_node(timeline, more) for more in {1, period - 1} - {0, period}]
        _freeze(timeline.graph)
        if not any(odd_nodes):
            timeline.rule_out_lengths()
        return timeline, not any(odd_nodes)

    def ending(self, timeline: Timeline, more: int) -> Timeline:
        """That of a recording with `more` ticks, which may end otherwise. At the model's longest,
        a shorter one with the same remainder stands for it."""
        try:
            other = self._timeline(timeline.length + more)
        except InputError:
            periods = 2 * (more // timeline.period) or 1
            other = self._timeline(timeline.length + more - periods * timeline.period)
        if node := timeline.difference(other):
            raise ModelError(f"{refused(node)}: it depends on the length of the recording")
        return other

    def shapes(self, length: int) -> list[Sequence[int] | None]:
        """Of the inputs, for so many ticks."""
        types = list(self.types)
        for place, axis in self.axes.items():
            types[place] = types[place].resized(axis, length * self.units[place])
        return [like.sizes if isinstance(like, AbstractTensor) else None for like in types]

    def fixed(self, shapes: Sequence[Sequence[int] | None]) -> FuncGraph:
        """Raises InputError if the model refuses them. An export holds only for the lengths at
        which the module's Python goes the same way, so a module is then asked again."""
        if self._graph:
            try:
                return _with_shapes(self._graph, shapes)
            except InputError:
                if not self._exports:
                    raise
        assert self._exports is not None
        self._graph = self._exports.graph(self.types, shapes, self.axes)
        return _with_shapes(self._graph, shapes)

    def at(self, length: int) -> FuncGraph:
        """The cleaned graph for so many ticks. Raises InputError if there is none."""
        graph = formats.for_torch(_replaced(self.fixed(self.shapes(length)), _recurrent))
        return _replaced(run_passes(graph, [make_pass("cleanup")], PassContext()), localized)

    def _first_timeline(self) -> Timeline:
        failures: list[Exception] = []
        for length in dict.fromkeys(self._lengths()):
            try:
                return self._timeline(length)
            except (InputError, TooShortError) as error:
                failures.append(error)
        raise next((e for e in failures if isinstance(e, TooShortError)), failures[-1])

    def _lengths(self) -> Iterator[int]:
        """A model may take only some lengths, and the example's is likely to be one."""
        if not self._own_rows():
            if self._exports and self._exports.is_recurrent:
                yield _SHORT
            for length in _LENGTHS:
                yield from (length, length + self.length, -(-length // self.length) * self.length)
        yield self.length

    def _own_rows(self) -> list[int] | None:
        """The lengths of a graph's inputs, if they are fixed."""
        parameters = self._graph.parameters if self._graph and not self._exports else ()
        shapes = ((parameters[i].tensor.shape, a) for i, a in self.axes.items() if parameters)
        rows = [shape[axis] for shape, axis in shapes if shape and axis < len(shape)]
        fixed = [n for n in rows if isinstance(n, int)]
        return fixed if len(fixed) == len(self.axes) else None

    def _timeline(self, length: int) -> Timeline:
        graph = self.at(length)
        inputs = {
            graph.parameters[place]: Layer(axis, Fraction(self.units[place]))
            for place, axis in self.axes.items()
        }
        if length < 2:
            raise TooShortError("the model was exported for one row: export it for a longer input")
        return Timeline(graph, inputs, length)

    def _odd_node(self, timeline: Timeline, more: int) -> AnfNode | None:
        """A node whose length is not what `timeline` says, in a recording of `more` ticks."""
        try:
            other = self.ending(timeline, more)
        except (InputError, TooShortError):
            return None
        try:
            twin = timeline.at(other.length)
        except ShapeError:
            return timeline.graph.outputs[0]
        mine, theirs = ([*each.kept, *each.graph.outputs] for each in (timeline, other))
        pairs = zip(mine, theirs, strict=True)
        return next((a for a, b in pairs if twin[a].abstract != b.abstract), None)


def _with_shapes(graph: FuncGraph, shapes: Sequence[Sequence[int] | None]) -> FuncGraph:
    pairs = zip(graph.parameters, shapes, strict=True)
    return formats.fix_shapes(graph, {p.name: shape for p, shape in pairs if shape is not None})


def _replaced(graph: FuncGraph, rule: Callable[[CNode], AnfNode | None]) -> FuncGraph:
    manager = FuncGraphManager(graph)
    for node in graph.cnodes():
        if isinstance(node.abstract, AbstractTensor) and (new := rule(node)):
            manager.replace(node, new)
    return graph


def _recurrent(node: CNode) -> AnfNode | None:
    (call,) = operands_of(node, TupleGetItem(0)) or [node]
    return as_recurrent(call)


def _freeze(graph: FuncGraph) -> None:
    """Steps are compiled as they come, and must all see the same values."""
    values = {w: w.load().clone(memory_format=torch.contiguous_format) for w in graph.weights()}
    copies = {w: Settled(w.abstract, value.detach) for w, value in values.items()}
    manager = FuncGraphManager(graph)
    for node in list(manager.node_users):
        if weight := weight_of(node):
            manager.replace(node, Parameter.weight(node.name, copies[weight]))
