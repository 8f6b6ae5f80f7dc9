"""From a graph to a `.onnx` file that ONNX Runtime runs."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import onnx
import torch

from ...errors import ModelError
from ...files import Check, replacing
from ...ir import AbstractScalar, AbstractTensor, FuncGraph, Parameter
from ...ir.limits import MAX_ONNX_BYTES
from ...ops.atomic import without_buffers
from ...signature import Signature
from . import embedded
from .emitter import Initializer, Scope, Shared, Value
from .encode import inline, require_convertible
from .external import byte_count, write_beside
from .header import DEFAULT_OPSET, KEY, bare_model, opsets_of
from .serialize import Names, Serializer, close
from .simplify import FRESH
from .tidy import tidy
from .values import abstract_of, type_of

LARGEST_FILE = MAX_ONNX_BYTES - (64 << 20)
"""The weights of a model that would be larger go to a data file: protobuf stops at 2 GiB."""

_SMALLEST_EXTERNAL = 1024
_SCALARS = {"bool": torch.bool, "int": torch.int64, "float": torch.float64}


def write(graph: FuncGraph, path: Path, check: Check | None = None) -> None:
    with replacing(path) as temporary:
        _write_files(graph, temporary, Path(os.path.realpath(path)))
        if check:
            check(temporary)


def _write_files(graph: FuncGraph, path: Path, target: Path) -> None:
    """Write the model that will become `target`, and its data file if it needs one."""
    model, placed = _model(graph)
    large = [(t, v.load) for t, v in placed if v.load and byte_count(t) >= _SMALLEST_EXTERNAL]
    for tensor, value in placed:
        if value.load and byte_count(tensor) < _SMALLEST_EXTERNAL:
            tensor.raw_data = value.load().tobytes()
    embedded.write(graph, model, placed)
    if model.ByteSize() + sum(byte_count(tensor) for tensor, _ in large) > LARGEST_FILE:
        write_beside(path, target, large)
    else:
        for tensor, load in large:
            tensor.raw_data = load().tobytes()
    path.write_bytes(model.SerializeToString())


def fed_parameters(signature: Signature) -> list[Parameter]:
    """The inputs that an ONNX file has: not those that were fixed at export."""
    return [p for p in signature.parameters if p.name not in signature.constants]


def _model(graph: FuncGraph) -> tuple[onnx.ModelProto, list[tuple[onnx.TensorProto, Initializer]]]:
    lowered = without_buffers(graph)
    require_convertible(lowered)
    signature, model = Signature.of(graph), bare_model(graph)
    source = onnx.GraphProto()
    source.CopyFrom(model.graph)
    for field in ("node", "input", "output"):
        model.graph.ClearField(field)
    model.graph.name = source.name or graph.name or "main"
    model.ir_version = max(model.ir_version, 4)
    opset = opsets_of(model).get("")
    operators = frozenset(graph.attrs.get(KEY, {}).get("operators", ()))
    root = Scope(Shared(opset or DEFAULT_OPSET, operators), model.graph.name)

    fed = {p: root.input(p.name, _tensor_like(p.abstract)) for p in fed_parameters(signature)}
    args = [fed.get(p) or signature.constants[p.name] for p in graph.parameters]
    made = inline(root, lowered, args)
    wishes = signature.output_names
    pairs = zip(wishes, made if isinstance(made, tuple) else [made], strict=True)
    results = [_output(root, name, item) for name, item in pairs]
    root.outputs = list(results)
    tidy(root)

    read = {x for scope in root.scopes() for node in scope.nodes for x in node.inputs}
    defaults = [x for x in (*read, *results) if isinstance(x, Initializer) and x.is_input]
    inputs = {value.name: value for value in (*root.inputs, *defaults)}
    for info in source.input if KEY in graph.attrs else ():
        if info.name not in inputs and info.name in graph.attrs[KEY].get("defaults", ()):
            inputs[info.name] = _unread_default(info)
    fresh = Names(inputs)
    outputs: dict[str, Value] = {}
    for name, value in zip(wishes, results, strict=True):
        if inputs.get(name) is not value and outputs.get(name) is not value:
            outputs[fresh.new(name)] = value
    root.outputs = list(outputs.values())
    close(root)
    names = {v: name for name, v in (*inputs.items(), *zip(outputs, root.outputs, strict=True))}

    dims = (n for value in root.inputs for n in getattr(value.abstract, "shape", None) or ())
    symbols = {n for n in dims if isinstance(n, str) and not n.startswith(FRESH)}
    serializer = Serializer(names, symbols, {node.name: node for node in source.node})
    serializer.write(root, model.graph)
    if opset is None and any(not node.domain for node in model.graph.node):
        model.opset_import.append(onnx.helper.make_opsetid("", DEFAULT_OPSET))

    declared = {info.name: info for info in source.input}
    order = [
        *(name for name in declared if name in inputs),
        *(n for n in inputs if n not in declared),
    ]
    model.graph.input.extend(
        _info(serializer.info(inputs[n]), declared.get(n), True) for n in order
    )
    fixed = any(info != declared.get(info.name) for info in model.graph.input)
    declared, final = {info.name: info for info in source.output}, iter(root.outputs)
    written = dict(inputs)
    for name, value in zip(wishes, results, strict=True):
        if inputs.get(name) is not value and not (name in written and outputs.get(name) is value):
            value = next(final)
            written[names[value]] = value
        else:
            value = written[name]
        model.graph.output.append(_info(serializer.info(value), declared.get(name), fixed))
    return model, serializer.placed


def _tensor_like(abstract: Any) -> Any:
    scalar = isinstance(abstract, AbstractScalar)
    return AbstractTensor(_SCALARS[abstract.kind], ()) if scalar else abstract


def _output(root: Scope, name: str, item: Any) -> Value:
    if isinstance(item, bool | int | float):
        return root.constant(item, _SCALARS[type(item).__name__])
    if not isinstance(item, Value):
        raise ModelError(f"output {name!r} is {item!r}, which ONNX cannot return")
    return item


def _unread_default(info: onnx.ValueInfoProto) -> Value:
    """Callers may still feed it, but its value no longer matters."""
    kind = info.type.tensor_type
    dims = [max(n.dim_value, 0) for n in kind.shape.dim]
    proto = onnx.TensorProto(data_type=kind.elem_type, dims=dims)
    if kind.elem_type == onnx.TensorProto.STRING:
        proto.string_data.extend([b""] * torch.Size(dims).numel())
    else:
        proto.raw_data = bytes(byte_count(proto))
    return Initializer(info.name, abstract_of(info.type), proto=proto, is_input=True)


def _info(
    ours: onnx.ValueInfoProto, source: onnx.ValueInfoProto | None, sharpen: bool
) -> onnx.ValueInfoProto:
    """An input or output as the source declared it; with `sharpen`, with the extents known now."""
    if source is None:
        return ours
    info, abstract = onnx.ValueInfoProto(), abstract_of(ours.type)
    info.CopyFrom(source)
    if sharpen and isinstance(abstract, AbstractTensor) and abstract.shape is not None:
        dims = info.type.tensor_type.shape.dim
        if len(dims) != abstract.rank or not info.type.tensor_type.HasField("shape"):
            info.type.CopyFrom(type_of(abstract))
        else:
            for dim, size in zip(dims, abstract.shape, strict=True):
                if isinstance(size, int):
                    dim.dim_value = size
    return info
