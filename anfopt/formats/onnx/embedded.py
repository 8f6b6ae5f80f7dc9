"""The graph's text form in a saved model's metadata, which brings back placement and loops.

The text stands for the model only while the two compute the same. A digest covers all of the
model but the values of its *shared* tensors: weights that the text reads from the model, and of
which nothing else in either is derived. Those can be edited without losing the plan.
"""

from __future__ import annotations

import collections
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnx
from google.protobuf.message import Message

from ...errors import ModelError
from ...ir import AbstractTensor, FuncGraph, Weight
from ..embedding import Record
from .decode import stored_weight
from .external import Store, byte_count
from .header import KEY, RECORD, deflated, graphs_in, header_of, inflated, without
from .model import Placed, model_of
from .values import packed, raw_bytes, tensor_proto, unpacked

_LARGE = 1024
"""Bytes. A smaller tensor may hold sizes or scales, from which the text's shapes follow."""

_Data = Callable[[onnx.TensorProto], Any]
"""Gives the bytes of an initializer of numbers."""


def write(graph: FuncGraph, model: onnx.ModelProto, placed: Placed) -> None:
    copies: dict[Weight, Placed] = {}
    for tensor, value in placed:
        if value.weight:
            copies.setdefault(value.weight, []).append((tensor, value))

    def stored(weight: Weight) -> object:
        """A weight that no node reads, such as the ones of a plain norm, is stored here."""
        shape = weight.abstract.sizes
        if weight not in copies:
            return {"tensor": packed(tensor_proto(weight.load())), "shape": shape}
        (tensor, value), *others = copies[weight]
        plain = weight.abstract.dtype.is_floating_point and weight.abstract.nbytes >= _LARGE
        shared = plain and not others and not value.inspected
        return {"name": tensor.name, "shape": shape, "shared": shared}

    attrs = {key: value for key, value in graph.attrs.items() if key != KEY}
    record = Record.of(FuncGraph(graph.name, graph.parameters, graph.output, attrs), stored)
    if data := record.encoded(_outline(model, record, _data_of(placed))):
        model.metadata_props.add(key=RECORD, value=deflated(data))


def read(model: onnx.ModelProto, store: Store) -> FuncGraph | None:
    """The embedded graph, unless there is none or the model has changed since it was saved."""

    def data(tensor: onnx.TensorProto) -> Any:
        return store.bytes_of(tensor)()

    record = _record(model)
    if record is None:
        return None
    first = record.version == 1
    if not record.describes(_first_outline(model) if first else _outline(model, record, data)):
        return None
    tensors = {tensor.name: tensor for tensor in _initializers(model)}

    def weight(entry: dict[str, str]) -> Weight:
        proto = (
            tensors[entry["name"]]
            if "name" in entry
            else unpacked(onnx.TensorProto, entry["tensor"])
        )
        flat, shape = stored_weight(proto, store), tuple(map(int, entry["shape"]))
        return Weight(
            AbstractTensor(flat.abstract.dtype, shape), lambda: flat.load().reshape(shape)
        )

    graph = record.graph(weight)
    return graph if not first or _writes_the_same(graph, model, data) else None


def _record(model: onnx.ModelProto) -> Record | None:
    text = next((entry.value for entry in model.metadata_props if entry.key == RECORD), None)
    try:
        return None if text is None else Record.decoded(inflated(text))
    except ValueError:
        return None


def _outline(model: onnx.ModelProto, record: Record, data: _Data) -> bytes:
    """All that decides what the model computes, but for the values of its shared tensors."""
    shared = {place["name"] for place in record.weights.values() if place.get("shared")}
    parts = [part.SerializeToString(deterministic=True) for part in _parts(model, _bare)]
    values = [_digest(t, data) for t in _initializers(model) if t.name not in shared]
    facts = [model.ir_version, list(map(len, parts)), _nesting(model), values]
    return json.dumps(facts).encode() + b"".join(parts)


def _parts(
    model: onnx.ModelProto, kept: Callable[[onnx.TensorProto], Message]
) -> Iterator[Message]:
    """The pieces of a model's graphs, with what is `kept` of each initializer."""
    yield from (*model.opset_import, *model.functions)
    for graph in graphs_in(model.graph):
        yield from (*graph.input, *graph.output, *graph.sparse_initializer)
        for node in graph.node:
            yield without(node, "attribute")
            yield from (a for a in node.attribute if not a.HasField("g"))
        yield from map(kept, graph.initializer)


def _bare(tensor: onnx.TensorProto) -> Message:
    return onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)


def _nesting(model: onnx.ModelProto) -> list[tuple[str, str]]:
    """For each subgraph, the type of its node and its role there, such as "then_branch"."""
    nodes = (node for graph in graphs_in(model.graph) for node in graph.node)
    return [(node.op_type, a.name) for node in nodes for a in node.attribute if a.HasField("g")]


def _initializers(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for graph in graphs_in(model.graph) for tensor in graph.initializer]


def _digest(tensor: onnx.TensorProto, data: _Data) -> str:
    """Of the values, wherever they are stored."""
    if tensor.data_type == onnx.TensorProto.STRING:
        return hashlib.sha256(b",".join(s.hex().encode() for s in tensor.string_data)).hexdigest()
    return hashlib.sha256(data(tensor).data).hexdigest()


def _data_of(placed: Placed) -> _Data:
    loads: Mapping[str, Any] = {tensor.name: value.load for tensor, value in placed}
    return lambda tensor: (loads[tensor.name] or (lambda: raw_bytes(tensor)))()


def _first_outline(model: onnx.ModelProto) -> bytes:
    """What the digest of version 1 covers: of the initializers' values, only small raw ones."""
    parts = _parts(model, lambda t: t if 0 < len(t.raw_data) < _LARGE else _bare(t))
    return b"".join(part.SerializeToString(deterministic=True) for part in parts)


def _writes_the_same(graph: FuncGraph, model: onnx.ModelProto, data: _Data) -> bool:
    """Whether saving `graph` again gives all of `model` that the digest of version 1 leaves out.

    Nothing else is compared, so that a file keeps its plan when other spellings change.
    """
    attrs = graph.attrs | {KEY: header_of(model)}
    if "signature" in attrs:  # version 1 wrote no guards
        attrs["signature"] = attrs["signature"] | {"guards": [], "ranges": {}}
    try:
        again, placed = model_of(FuncGraph(graph.name, graph.parameters, graph.output, attrs))
    except ModelError:
        return False
    return _left_out(model, data) == _left_out(again, _data_of(placed))


def _left_out(model: onnx.ModelProto, data: _Data) -> object:
    """The nesting, and the values and readers of the initializers that are large or strings.

    A spelling leaves out a product with ones, so one more reader shows that they were edited.
    """
    readers: dict[str, list[str]] = collections.defaultdict(list)
    for graph in graphs_in(model.graph):
        for node in graph.node:
            for name in node.input:
                readers[name].append(node.op_type)
    return _nesting(model), [
        (_digest(tensor, data), readers[tensor.name])
        for tensor in _initializers(model)
        if tensor.data_type == onnx.TensorProto.STRING or byte_count(tensor) >= _LARGE
    ]
