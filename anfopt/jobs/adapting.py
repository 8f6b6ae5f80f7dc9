"""A model with the nodes around it that take stored values and give stored values."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from attrs import frozen

from ..data import Source, format_of
from ..errors import InputError
from ..ir import (
    AbstractTensor,
    AbstractTuple,
    AnfNode,
    CNode,
    FuncGraph,
    MakeTuple,
    Parameter,
    TupleGetItem,
)
from ..pipeline.sizes import Sizes
from ..signature.model import Signature
from .entering import Entered, entered, nodata_of
from .feeding import Feed, feed_of
from .grids import Place, Places, follow
from .leaving import Output, Product, format_for, product_of
from .models import Model
from .nodata import Holes
from .nodes import torch_type
from .padding import padded
from .settings import Settings, UsageError


@frozen
class Adapted:
    graph: FuncGraph
    """Of fixed sizes. It gives the `products`, in their order."""
    inputs: Sequence[Any]
    """A source or a plain value for each parameter."""
    products: Mapping[int, Product]
    """By the place of the model's output."""
    notes: Sequence[str]
    """What was assumed."""
    key: Hashable
    """It is equal for the graphs of one model and its settings that compute the same."""


@frozen
class Fitted:
    """A model at the sizes that some sources give it, after padding."""

    graph: FuncGraph
    shapes: Sizes
    feeds: Mapping[str, Feed]
    inputs: Sequence[Any]
    notes: dict[str, list[str]]
    """By input."""

    def parameters(self) -> list[Parameter]:
        return [
            Parameter(p.name, AbstractTensor(torch_type(x.dtype), x.shape))
            if isinstance(x, Source)
            else Parameter(p.name, p.abstract)
            for p, x in zip(self.graph.parameters, self.inputs, strict=True)
        ]

    def entered(self, stored: Sequence[Parameter], *, masks: bool = True) -> list[list[Entered]]:
        """For each parameter, its value in each run of the model, or in all of them."""
        return [
            entered(self.feeds[p.name], x, p.tensor, self.notes[p.name], masks=masks)
            if p.name in self.feeds
            else [Entered(x)]
            for p, x in zip(self.graph.parameters, stored, strict=True)
        ]

    @property
    def sentences(self) -> list[str]:
        named = len(self.feeds) > 1
        return [
            f"{name}: {note}" if named else note
            for name, notes in self.notes.items()
            for note in dict.fromkeys(notes)
        ]


def fitted(model: Model, sources: Mapping[str, Source], settings: Settings) -> Fitted:
    tensors = {name: source for name, source in sources.items() if name in model.tensors}
    readings = settings.readings({name: len(model.tensors[name].shape or ()) for name in tensors})
    feeds = {
        name: feed_of(source, readings[name], functools.partial(model.layout, name))
        for name, source in tensors.items()
    }
    given = {name: feed.shape for name, feed in feeds.items()}
    for name, shape in given.items():
        if 0 in shape:
            raise InputError(f"{sources[name].name} is empty")
    spatial = {name: feed.layout.spatial for name, feed in feeds.items()}
    graph, shapes = padded(model.at, given, spatial)
    notes = {name: [*feed.source.assumed, *feed.notes] for name, feed in feeds.items()}
    for name in feeds:
        if model.is_refitted({name: shapes[name]}):
            exported = "x".join(map(str, model.tensors[name].dims))
            notes[name].append(f"the model was exported for {exported}, and is fully convolutional")
        if shapes[name] != given[name]:
            notes[name].append(
                "its last rows are repeated up to a size that the model takes, "
                "and the output is cropped again"
            )
    inputs = [_value(model, p, sources.get(p.name)) for p in graph.parameters]
    stand_ins = [
        torch.empty(p.tensor.sizes, dtype=p.tensor.dtype, device="meta") if p.name in feeds else x
        for p, x in zip(graph.parameters, inputs, strict=True)
    ]
    Signature.of(graph).check(stand_ins)
    return Fitted(graph, shapes, feeds, inputs, notes)


def _value(model: Model, parameter: Parameter, source: Source | None) -> Any:
    if source is None:
        return model.signature.constants.get(parameter.name)
    if parameter.name in model.tensors:
        return source
    if any(size != 1 for size in source.shape):
        raise InputError(f"input {parameter.name!r} is one number, but {source.name} holds more")
    return source.read().item()


def adapted(
    model: Model, sources: Mapping[str, Source], targets: Mapping[int, Any], settings: Settings
) -> Adapted:
    """`targets` are the paths or arrays for some of the model's outputs, by their places."""
    fit = fitted(model, sources, settings)
    graph, feeds, stored = _with_items(fit.graph), fit.feeds, fit.parameters()
    followed = follow(graph, {name: feed.layout.spatial for name, feed in feeds.items()})
    holed = {name for name, feed in feeds.items() if nodata_of(feed.source) is not None}
    arguments = fit.entered(stored)
    if len(counts := {len(each) for each in arguments} - {1}) > 1:
        raise InputError("the inputs differ in their numbers of channels")
    runs = [
        Holes(followed, holed).inlined(graph, [each[i % len(each)] for each in arguments])
        for i in range(max(counts, default=1))
    ]
    products = {}
    for place, target in targets.items():
        result = graph.outputs[place]
        name, places = _origin(result, followed.get(result, [{}])[0], fit)
        output = Output(
            [run[place] for run in runs], places, feeds.get(name), fit.shapes.get(name, ())
        )
        products[place] = product_of(output, target, settings, fit.notes.setdefault(name, []))
    if settings.argmax and not any(product.is_labelled for product in products.values()):
        raise UsageError("--argmax needs an output with a channel for each of two or more classes")
    results = CNode(MakeTuple(), [product.node for product in products.values()])
    kept = {key: value for key, value in graph.attrs.items() if key != "signature"}
    key = (
        *map(_kind_of, fit.inputs),
        *((at, format_for(targets[at]), y.node.abstract, y.axes) for at, y in products.items()),
    )
    graph = FuncGraph(graph.name, stored, results, kept)
    return Adapted(graph, fit.inputs, products, fit.sentences, key)


def _kind_of(x: Any) -> Hashable:
    if not isinstance(x, Source):
        return repr(x)
    values = x.dtype, x.scale, repr(x.meta.nodata), x.meta.alpha
    return x.shape, x.axes, format_of(x.name), *values


def _with_items(graph: FuncGraph) -> FuncGraph:
    """With a node for each output."""
    result = graph.output.abstract
    if not isinstance(result, AbstractTuple) or graph.outputs != (graph.output,):
        return graph
    items = [CNode(TupleGetItem(i), [graph.output]) for i in range(len(result.items))]
    return FuncGraph(graph.name, graph.parameters, CNode(MakeTuple(), items), graph.attrs)


def _origin(result: AnfNode, places: Places, fit: Fitted) -> tuple[str, Places]:
    """The input whose grid an output lies on, and where."""
    if places:
        name = next(iter(places.values())).input
        return name, {axis: place for axis, place in places.items() if place.input == name}
    name = max(fit.shapes, key=lambda name: len(fit.shapes[name]), default="")
    if not name or getattr(result.abstract, "shape", None) is None:
        return name, {}
    # Operators without rules may leave the grid and come back, as a spectrogram and its inverse do.
    spatial, shape, dims = fit.feeds[name].layout.spatial, fit.shapes[name], result.tensor.dims
    is_back = len(dims) == len(shape) and all(dims[axis] == shape[axis] > 1 for axis in spatial)
    return name, {axis: Place(name, axis) for axis in spatial if is_back}
