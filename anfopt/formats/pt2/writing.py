"""From a graph to a `.pt2` file that plain torch loads."""

from __future__ import annotations

import io
import json
from collections.abc import Iterable
from pathlib import Path

import attrs
import torch

from ...ir import AbstractScalar, AbstractTensor, FuncGraph, Parameter, Weight
from ...ir.symbolic import symbols_in
from ...ops.atomic import without_buffers
from ...signature import structure
from ...signature.model import Signature, example_shapes
from ...support.files import Check, replacing
from ...support.names import Names, identifier
from ...target.plain import is_for_plain
from . import archive, embedded
from .emitter import Emitter, ProgramNames, argument
from .encode import inline
from .guards import plain_tree, write_guards
from .schema import SCHEMA_VERSION, Json, write_tree


def write(graph: FuncGraph, path: Path, check: Check | None = None) -> None:
    signature = Signature.of(graph)
    weights = graph.weights()
    keys = _identifiers((node.name for node in weights.values()), dir(torch.nn.Module()))
    stored = {weight: f"weights.{key}" for weight, key in zip(weights, keys, strict=True)}
    samples = _samples(signature)
    model = json.dumps(_model(graph, signature, stored), separators=(",", ":")).encode()
    tensors = {name: weight.load().detach().cpu() for weight, name in stored.items()}
    table, records = archive.pack(tensors)
    texts = {
        archive.MODEL: model,
        archive.WEIGHTS: json.dumps(table).encode(),
        archive.CONSTANTS: b'{"config": {}}',
        archive.SAMPLES: samples,
        **embedded.write(graph, model, stored),
    }
    with replacing(path) as temporary:
        archive.write_records(temporary, {**records, **texts})
        if check:
            check(temporary)


def _identifiers(names: Iterable[str], reserved: Iterable[str] = ()) -> list[str]:
    """Distinct Python names, as near to `names` as can be. Torch pastes them into code."""
    fresh = Names(("self", "torch", "pytree", "fx_pytree", *reserved))
    return [fresh.new(identifier(name)) for name in names]


def _model(graph: FuncGraph, signature: Signature, stored: dict[Weight, str]) -> Json:
    inputs = _identifiers(parameter.name for parameter in graph.parameters)
    names = ProgramNames(inputs, signature.hints)
    out = Emitter(names, {}, lean=is_for_plain(graph))
    specs: list[Json] = []
    for weight, name in stored.items():
        ref = out.weights[weight] = out.placeholder(weight.abstract, names.fresh("weight"))
        spec = {"arg": {"name": ref.name}, "buffer_name": name, "persistent": True}
        specs.append({"buffer": spec})
    values = []
    for parameter, name in zip(graph.parameters, inputs, strict=True):
        if _is_variable(parameter, signature):
            values.append(out.placeholder(parameter.abstract, name))
            specs.append({"user_input": {"arg": argument(values[-1])}})
        else:
            values.append(signature.constants.get(parameter.name))
            out.graph["inputs"].append(argument(values[-1]))
            specs.append({"constant_input": {"name": name, "value": argument(values[-1])}})
    output = inline(out, without_buffers(graph), values)
    body = out.finish(output if isinstance(output, tuple) else (output,))

    fields: Json = {}
    arg_names = _identifiers(signature.arg_names)
    call = {
        "inputs": [],
        "outputs": [],
        "in_spec": write_tree(signature.inputs, fields),
        "out_spec": write_tree(signature.outputs, fields),
        "forward_arg_names": arg_names or None,
    }
    outputs = [{"user_output": {"arg": item}} for item in body["outputs"]]
    ranges = {new: [0, None] for old, new in names.symbols.items() if new.startswith("s")}
    for text, bounds in signature.ranges.items():
        if all(symbol in names.symbols for symbol in symbols_in(text)):
            ranges[names.symbols.get(text, text)] = bounds
    return {
        "graph_module": {
            "graph": body,
            "signature": {"input_specs": specs, "output_specs": outputs},
            "module_call_graph": [{"fqn": "", "signature": call}],
            "treespec_namedtuple_fields": fields,
        },
        "opset_version": {"aten": torch._C._get_max_operator_version()},
        "range_constraints": {k: {"min_val": a, "max_val": b} for k, (a, b) in ranges.items()},
        "schema_version": SCHEMA_VERSION,
        "verifiers": ["TRAINING"],
        "torch_version": str(torch.__version__),
        "guards_code": write_guards(attrs.evolve(signature, arg_names=arg_names))
        if signature.guards
        else [],
    }


def _is_variable(parameter: Parameter, signature: Signature) -> bool:
    variable = isinstance(parameter.abstract, AbstractTensor | AbstractScalar)
    return variable and parameter.name not in signature.constants


def _samples(signature: Signature) -> bytes:
    """Torch checks guards only in a file that has sample inputs. These take one element each."""
    if not signature.guards:
        return b""
    shapes = example_shapes(signature)
    flat = [
        torch.zeros((), dtype=p.abstract.dtype).expand(shapes[p.name])
        if isinstance(p.abstract, AbstractTensor)
        else shapes.get(p.name, [signature.constants.get(p.name)])[0]
        for p in signature.parameters
    ]
    buffer = io.BytesIO()
    torch.save(structure.unflatten(plain_tree(signature.inputs), iter(flat)), buffer)
    return buffer.getvalue()
