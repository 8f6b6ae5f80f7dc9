"""From a graph to a ModelProto whose initializers still lack their data."""

from __future__ import annotations

from typing import Any, TypeAlias

import onnx
import torch

from ...errors import ModelError
from ...ir import AbstractScalar, AbstractTensor, FuncGraph, Parameter
from ...ir.size import UNNAMED
from ...ops.atomic import without_buffers
from ...ops.floors import floors_in
from ...ops.writer import Value
from ...signature.model import Signature
from ...support.names import Names
from .assertions import after, of_signature
from .emitter import Initializer, Scope, Shared
from .encode import inline, require_convertible
from .external import byte_count
from .header import DEFAULT_OPSET, KEY, bare_model, opsets_of
from .serialize import Serializer, close
from .tidy import tidy
from .values import abstract_of, type_of

Placed: TypeAlias = list[tuple[onnx.TensorProto, Initializer]]
"""Each initializer of a model, with the value that it stands for."""

_SCALARS = {"bool": torch.bool, "int": torch.int64, "float": torch.float64}


def fed_parameters(signature: Signature) -> list[Parameter]:
    """The inputs that an ONNX file has: not those that were fixed at export."""
    return [p for p in signature.parameters if p.name not in signature.constants]


def model_of(graph: FuncGraph) -> tuple[onnx.ModelProto, Placed]:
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
    root = Scope(Shared(opset or DEFAULT_OPSET, operators, floors_in(lowered)), model.graph.name)

    fed = {p: root.input(p.name, _tensor_like(p.abstract)) for p in fed_parameters(signature)}
    if assertions := of_signature(root, signature, {p.name: value for p, value in fed.items()}):
        operands = {arg for node in (*lowered.cnodes(), lowered.return_node) for arg in node.args}
        live = {p.name for p in lowered.parameters if p in operands}
        first = min(fed, key=lambda p: p.name not in live)
        fed[first] = after(root, fed[first], assertions)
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
    symbols = {n for n in dims if isinstance(n, str) and not n.startswith(UNNAMED)}
    symbols -= signature.declared.keys()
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
    inspected = {value.weight for value in root.shared.weights.values() if value.inspected}
    for _, value in serializer.placed:
        value.inspected = value.weight in inspected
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
