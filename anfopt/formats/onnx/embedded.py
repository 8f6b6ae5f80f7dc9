"""The graph's text form in a saved model's metadata, which brings back placement and loops."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from ...ir import AbstractTensor, FuncGraph, Weight
from .. import embedding
from .decode import stored_weight
from .emitter import Initializer
from .external import Store
from .header import KEY, RECORD, deflated, graphs_in, inflated, without
from .values import packed, tensor_proto, unpacked

_LARGEST_HASHED = 1024


def _outline(model: onnx.ModelProto) -> bytes:
    """All that decides what the model computes, but for the values of its large tensors."""
    parts = [*model.opset_import, *model.functions]
    for graph in graphs_in(model.graph):
        parts += [*graph.input, *graph.output, *graph.sparse_initializer]
        for node in graph.node:
            parts += [
                without(node, "attribute"),
                *(a for a in node.attribute if not a.HasField("g")),
            ]
        for tensor in graph.initializer:
            small = 0 < len(tensor.raw_data) < _LARGEST_HASHED
            bare = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
            parts.append(tensor if small else bare)
    return b"".join(part.SerializeToString(deterministic=True) for part in parts)


def write(
    graph: FuncGraph, model: onnx.ModelProto, placed: Sequence[tuple[onnx.TensorProto, Initializer]]
) -> None:
    names = {value.weight: tensor.name for tensor, value in placed if value.weight}

    def stored(weight: Weight) -> object:
        """A weight that no node reads, such as the ones of a plain norm, is stored here."""
        if weight in names:
            return {"name": names[weight], "shape": weight.abstract.sizes}
        return {"tensor": packed(tensor_proto(weight.load())), "shape": weight.abstract.sizes}

    attrs = {key: value for key, value in graph.attrs.items() if key != KEY}
    bare = FuncGraph(graph.name, graph.parameters, graph.output, attrs)
    if record := embedding.record(bare, _outline(model), stored):
        model.metadata_props.add(key=RECORD, value=deflated(record))


def _record(model: onnx.ModelProto) -> bytes | None:
    text = next((entry.value for entry in model.metadata_props if entry.key == RECORD), None)
    if text is None:
        return None
    try:
        return inflated(text)
    except ValueError:
        return None


def read(model: onnx.ModelProto, store: Store) -> FuncGraph | None:
    """The embedded graph, unless there is none or the model has changed since it was saved."""
    record = _record(model)
    if record is None:
        return None
    tensors = {t.name: t for graph in graphs_in(model.graph) for t in graph.initializer}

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

    return embedding.restored(record, _outline(model), weight)
