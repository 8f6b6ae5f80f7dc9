"""A module, a graph or a file, as a timeline for each length that it takes."""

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
    Depend,
    FuncGraph,
    FuncGraphManager,
    Parameter,
    TupleGetItem,
    Weight,
    weight_of,
)
from ..ir.variables import Settled, settled, with_weights
from ..ops import Foreign
from ..ops.base import operands_of
from ..ops.counted import counted_in
from ..ops.endless import is_uniform
from ..ops.foreign import SNAPSHOT
from ..ops.onnx_local import localized
from ..ops.recurrent import Recurrent, as_recurrent
from ..passbase import PassContext
from ..pipeline.arguments import unfixed_inputs
from ..pipeline.orders import without_orders
from ..pipeline.running import make_pass, run_passes
from ..signature.model import Signature
from .exports import Exports
from .layers import CutError, Layer, TooShortError, refused
from .timeline import Timeline

_LENGTHS = (960, 15360, 245760)
"""Lengths to look at a model at, which the usual strides divide."""


class Model:
    """`axes` has the time axis of each flat input of `example`, or None for one that stays.

    It keeps a copy of the weights, since steps and endings are made as they come.
    """

    def __init__(
        self, source: nn.Module | FuncGraph, example: Sequence[Any], axes: Sequence[int | None]
    ) -> None:
        self._exports = Exports(source) if isinstance(source, nn.Module) else None
        self._copies: dict[str, Settled] = {}
        """Of a module's own tensors, by name, for its later exports."""
        self._graphs: list[FuncGraph] = []
        """The usual graph; and of a module, the last export for a length that this refused."""
        self._counted: dict[object, dict[int, str]] = {}
        """The marks that its nodes were read with, by their names and types."""
        if not isinstance(source, nn.Module):
            self._counted = {(x.name, x.abstract): axes for x, axes in counted_in(source).items()}
            self._graphs = [self._with_copies(without_orders(settled(source)).clone())]
        self.axes = {place: axis for place, axis in enumerate(axes) if axis is not None}
        self.types = [AbstractTensor.of(x) if isinstance(x, torch.Tensor) else x for x in example]
        rows = self._own_rows() or [self.types[i].sizes[a] or 1 for i, a in self.axes.items()]
        self.length = math.gcd(*rows)
        self.units = {place: n // self.length for place, n in zip(self.axes, rows, strict=True)}
        """The rows of each streamed input in a tick."""

    @property
    def graph(self) -> FuncGraph:
        """The usual one, with the extents that the model leaves open."""
        return self._graphs[0]

    def usual_timeline(self) -> Timeline:
        """For a long recording, of a length at which the model pads least for its strides."""
        timeline = self._first_timeline()
        if rest := -timeline.length % timeline.period:
            with contextlib.suppress(InputError):
                timeline = self.timeline(timeline.length + rest)
        self._graphs = [g for g in self._graphs if self._admits(g, timeline.length)][-1:]
        return timeline

    def require_proof(self) -> None:
        """In a graph of one length, a number of rows may or may not have come from that length.
        Raises ModelError for a layer that has one along time."""
        if not self._own_rows():
            return
        for node, layer in self.timeline(self.length, cleaned=False).growing.items():
            cause = self._counted.get((node.name, node.abstract), {}).get(layer.axis)
            if isinstance(node, CNode) and not isinstance(node.callee, Recurrent):  # its zero state
                spread = ((node.args[index], axis) for index, axis in layer.spread.items())
                cause = next((x.name for x, a in spread if not is_uniform(x, a, False)), cause)
            if cause:
                raise ModelError(
                    f"{refused(node)}: the graph is for one length, and does not show whether the "
                    f"rows of {cause!r} follow it. Export it with a dynamic length"
                )

    def timeline(self, length: int, cleaned: bool = True) -> Timeline:
        """Raises InputError if the model refuses so many ticks, and ModelError if a stream does."""
        graph = self.at(length, cleaned)
        inputs = {
            graph.parameters[place]: Layer(axis, Fraction(self.units[place]))
            for place, axis in self.axes.items()
        }
        if length < 2:
            raise TooShortError("the model was exported for one row: export it for a longer input")
        return Timeline(graph, inputs, length)

    def admits(self, length: int) -> bool:
        """Whether so many ticks meet the conditions under which the usual graph was exported."""
        return self._admits(self.graph, length)

    def branches_at(self, length: int) -> bool:
        """Whether torch saw that a module's Python goes another way for so many ticks."""
        return bool(self._exports and unfixed_inputs(self.graph)) and not self.admits(length)

    def shapes(self, length: int) -> list[Sequence[int] | None]:
        """Of the inputs, for so many ticks."""
        types = list(self.types)
        for place, axis in self.axes.items():
            types[place] = types[place].resized(axis, length * self.units[place])
        return [like.sizes if isinstance(like, AbstractTensor) else None for like in types]

    def fixed(self, shapes: Sequence[Sequence[int] | None]) -> FuncGraph:
        """Raises InputError if the model refuses them. An export holds only for the lengths at
        which the module's Python goes the same way, so a module is then asked again."""
        for graph in self._graphs:
            try:
                return self.with_shapes(graph, shapes)
            except InputError:
                if not self._exports:
                    raise
        assert self._exports is not None
        graph = self._with_copies(self._exports.graph(self.types, shapes, self.axes))
        self._graphs[1:] = [graph]
        return self.with_shapes(graph, shapes)

    @staticmethod
    def with_shapes(graph: FuncGraph, shapes: Sequence[Sequence[int] | None]) -> FuncGraph:
        return formats.fix_shapes(graph, _by_name(graph, shapes))

    def at(self, length: int, cleaned: bool = True) -> FuncGraph:
        """The graph for so many ticks. Raises InputError if there is none."""
        graph = _replaced(self.fixed(self.shapes(length)), _without_input_writes)
        graph = formats.for_torch(_replaced(graph, _recurrent))
        names = ["cleanup"] if cleaned else ["remove_dead_code", "apply_declarations"]
        graph = _replaced(run_passes(graph, [*map(make_pass, names)], PassContext()), localized)
        new = [weight for weight in graph.weights() if not isinstance(weight, Settled)]
        return with_weights(graph, {weight: _copy(weight) for weight in new})

    def _admits(self, graph: FuncGraph, length: int) -> bool:
        try:
            Signature.of(graph).bind(_by_name(graph, self.shapes(length)))
        except InputError:
            return False
        return True

    def _with_copies(self, graph: FuncGraph) -> FuncGraph:
        copies = {}
        for weight, node in graph.weights().items():
            copies[weight] = self._copies.get(node.name) or _copy(weight)
            if self._exports and node.name in self._exports.tensor_names:
                self._copies[node.name] = copies[weight]
        return with_weights(graph, copies)

    def _first_timeline(self) -> Timeline:
        failures: list[Exception] = []
        least = 0
        for length in dict.fromkeys(self._lengths()):
            try:
                if length >= least:
                    return self.timeline(length)
            except (InputError, TooShortError) as error:
                failures.append(error)
            except CutError as error:
                # Only an open graph is quick to ask at a much greater length.
                if not self._graphs or not unfixed_inputs(self._graphs[-1]):
                    raise
                failures.append(error)
                least = 4 * length
        raise next((e for e in failures if not isinstance(e, InputError)), failures[-1])

    def _lengths(self) -> Iterator[int]:
        """A model may take only some lengths, and the example's is likely to be one."""
        if not self._own_rows():
            for length in _LENGTHS:
                yield from (length, length + self.length, -(-length // self.length) * self.length)
        yield self.length

    def _own_rows(self) -> list[int] | None:
        """The lengths of a graph's inputs, if they are fixed."""
        parameters = () if self._exports else self.graph.parameters
        shapes = ((parameters[i].tensor.shape, a) for i, a in self.axes.items() if parameters)
        rows = [shape[axis] for shape, axis in shapes if shape and axis < len(shape)]
        fixed = [n for n in rows if isinstance(n, int)]
        return fixed if len(fixed) == len(self.axes) else None


def _by_name(graph: FuncGraph, shapes: Sequence[Sequence[int] | None]) -> dict[str, Sequence[int]]:
    pairs = zip(graph.parameters, shapes, strict=True)
    return {parameter.name: shape for parameter, shape in pairs if shape is not None}


def _replaced(graph: FuncGraph, rule: Callable[[CNode], AnfNode | None]) -> FuncGraph:
    manager = FuncGraphManager(graph)
    for node in graph.cnodes():
        if isinstance(node.abstract, AbstractTensor) and (new := rule(node)):
            manager.replace(node, new)
    return graph


def _recurrent(node: CNode) -> AnfNode | None:
    (call,) = operands_of(node, TupleGetItem(0)) or [node]
    return as_recurrent(call)


def _without_input_writes(node: CNode) -> AnfNode | None:
    """A model may work in place on its input. A stream leaves the caller's chunks as they are."""
    if _is_aten(node, SNAPSHOT) and _is_input(node.args[0]):
        return node.args[0]
    if isinstance(node.callee, Depend) and all(map(_writes_input, node.args[1:])):
        return node.args[0]
    return None


def _writes_input(node: AnfNode) -> bool:
    if not isinstance(node, CNode) or not _is_aten(node, "copy_.default"):
        return False
    target, *_ = operands_of(node.args[0], Depend()) or node.args
    return _is_input(target)


def _is_aten(node: CNode, name: str) -> bool:
    return isinstance(node.callee, Foreign) and node.callee.name == name


def _is_input(node: AnfNode) -> bool:
    return isinstance(node, Parameter) and not weight_of(node)


def _copy(weight: Weight) -> Settled:
    value = weight.load().clone(memory_format=torch.contiguous_format)
    return Settled(weight.abstract, value.detach)
