"""What a model holds besides its computation. It travels in `graph.attrs["onnx"]`."""

from __future__ import annotations

import base64
import zlib
from typing import Any, TypeVar

import onnx
from google.protobuf.message import DecodeError, Message

from ...errors import ModelError
from ...ir import FuncGraph
from ...ir.limits import most_inflated

KEY = "onnx"
VERSION = 1
RECORD = "anfopt.graph"
"""The metadata entry that holds the embedded graph."""

OLDEST_OPSET, DEFAULT_OPSET = 11, 20

M = TypeVar("M", bound=Message)


def without(message: M, *names: str) -> M:
    """A copy that lacks these fields, made without copying them."""
    fields = message.DESCRIPTOR.fields
    kept = {
        field.name: getattr(message, field.name)
        for field in fields
        if field.name not in names and (field.is_repeated or message.HasField(field.name))
    }
    return type(message)(**kept)


def graphs_in(root: onnx.GraphProto) -> list[onnx.GraphProto]:
    graphs = [root]
    for graph in graphs:
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    return graphs


def header_of(model: onnx.ModelProto) -> dict[str, Any]:
    """The model without weights and computation, and the operator types that it uses.

    Its nodes are only those that carry notes, with their name and nothing else.
    """
    bare = without(model, "graph", "metadata_props", "training_info")
    bare.metadata_props.extend(entry for entry in model.metadata_props if entry.key != RECORD)
    dropped = ("node", "initializer", "sparse_initializer", "value_info")
    bare.graph.CopyFrom(without(model.graph, *dropped))
    nodes = [node for graph in graphs_in(model.graph) for node in graph.node]
    for node in nodes:
        if node.doc_string or node.metadata_props:
            notes = {"doc_string": node.doc_string, "metadata_props": node.metadata_props}
            bare.graph.node.add(name=node.name or "".join(node.output[:1]), **notes)
    stored = {tensor.name for tensor in model.graph.initializer if model.ir_version > 3}
    return {
        "version": VERSION,
        "defaults": [info.name for info in model.graph.input if info.name in stored],
        "operators": sorted({node.op_type for node in nodes if not node.domain}),
        "model": deflated(bare.SerializeToString()),
    }


def bare_model(graph: FuncGraph) -> onnx.ModelProto:
    """The header of the model that `graph` came from, or a new one."""
    header = graph.attrs.get(KEY)
    if header is None:
        opsets = [onnx.helper.make_opsetid("", DEFAULT_OPSET)]
        return onnx.ModelProto(ir_version=9, opset_import=opsets, producer_name="anfopt")
    try:
        if header["version"] != VERSION:
            raise ModelError(f"the ONNX header has version {header['version']}, not {VERSION}")
        return onnx.ModelProto.FromString(inflated(header["model"]))
    except (DecodeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"the ONNX header of {graph.name!r} is damaged: {error}") from error


def deflated(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def inflated(text: str) -> bytes:
    """The inverse of `deflated`. Raises ValueError for what is damaged or inflates too far."""
    stream = zlib.decompressobj()
    try:
        data = stream.decompress(base64.b64decode(text), most_inflated(len(text)))
    except zlib.error as error:
        raise ValueError(error) from error
    if not stream.eof:
        raise ValueError("it is cut short, or inflates past the limit")
    return data


def opsets_of(model: onnx.ModelProto) -> dict[str, int]:
    return {own_domain(entry.domain): entry.version for entry in model.opset_import}


def own_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain
