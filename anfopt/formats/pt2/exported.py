"""Between a serialized program and torch's ExportedProgram."""

from __future__ import annotations

import copy
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ...errors import AnfoptError, ModelError
from ...signature import structure
from .archive import on_cpu, plain_tensor
from .schema import Json, Program, graphs, value_name, variant, write_tree


@contextmanager
def torch_errors(task: str) -> Iterator[None]:
    """Report a failure of torch in one ModelError, without its logs and warnings."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), _readable_precision():
            yield
    except AnfoptError:
        raise
    except Exception as error:
        cause: BaseException = error
        while type(cause).__name__ == "SerializeError" and cause.__cause__:
            cause = cause.__cause__
        detail = str(cause).strip().partition("\n\n")[0][:1000] or type(cause).__name__
        raise ModelError(f"torch cannot {task}: {detail}") from error
    finally:
        logging.disable(level)


@contextmanager
def _readable_precision() -> Iterator[None]:
    """An export reads `cudnn.allow_tf32`, which raises if the newer settings contradict it."""
    cudnn: Any = torch.backends.cudnn
    if _is_precision_readable():
        yield
        return
    conv, rnn = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    try:
        for precision in ("ieee", "tf32"):
            if not _is_precision_readable():
                cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = precision
        yield
    finally:
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = conv, rnn


def _is_precision_readable() -> bool:
    try:
        _ = torch.backends.cudnn.allow_tf32
    except RuntimeError:
        return False
    return True


def to_exported(program: Program) -> torch.export.ExportedProgram:
    """Torch's own reading of a program, taking and returning flat tuples."""
    from torch._export.serde import schema, serialize

    inputs = [variant(spec) for spec in program.specs["input_specs"]]
    names = [
        spec["name"] if tag == "constant_input" else value_name(spec["arg"])
        for tag, spec in inputs
        if tag in ("user_input", "constant_input")
    ]
    outputs = [None for spec in program.specs["output_specs"] if "user_output" in spec]
    call = {
        "inputs": [],
        "outputs": [],
        "in_spec": write_tree(structure.call_of(len(names)), {}),
        "out_spec": write_tree(structure.tuple_of(outputs), {}),
        "forward_arg_names": names,
    }
    module = {
        "graph": program.graph,
        "signature": program.specs,
        "module_call_graph": [{"fqn": "", "signature": call}],
    }
    model = program.model | {"graph_module": module, "guards_code": []}
    state: dict[str, torch.Tensor] = {}
    constants: dict[str, torch.Tensor] = {}
    for tag, spec in inputs:
        if name := spec.get(f"{tag}_name"):
            tensor = program.tensors[name]
            if tag == "parameter":
                state[name] = torch.nn.Parameter(tensor, requires_grad=False)
            else:
                (state if spec.get("persistent") else constants)[name] = tensor
    serialized = serialize._dict_to_dataclass(schema.ExportedProgram, model)
    return serialize.ExportedProgramDeserializer().deserialize(serialized, state, constants)


def from_exported(exported: torch.export.ExportedProgram) -> Program:
    """The serialized graph of an ExportedProgram, without its pytrees. Tensors are shared."""
    from torch._export.serde import serialize

    def plain(data: Any) -> Any:
        return json.loads(json.dumps(serialize._dataclass_to_dict(data), cls=serialize.EnumEncoder))

    writer = serialize.GraphModuleSerializer(exported.graph_signature, [])
    ranges = serialize.serialize_range_constraints(exported.range_constraints)
    model = {
        "graph_module": plain(writer.serialize(exported.graph_module)),
        "opset_version": {"aten": torch._C._get_max_operator_version()},
        "range_constraints": plain(ranges),
        "schema_version": dict(zip(("major", "minor"), serialize.SCHEMA_VERSION, strict=True)),  # type: ignore[attr-defined]
        "verifiers": [verifier.dialect for verifier in exported.verifiers],
        "guards_code": list(exported._guards_code),
    }
    tensors = {**exported.state_dict, **exported.constants}
    return Program(on_cpu(model), {name: plain_tensor(name, t) for name, t in tensors.items()})


def functionalized(program: Program) -> Program:
    """The program without in-place operators; what it writes to inputs and buffers are outputs."""
    model = copy.deepcopy(program.model)
    for graph in graphs(model["graph_module"]["graph"]):
        for meta in graph["tensor_values"].values():
            meta["requires_grad"] = False
    with torch_errors("remove the model's in-place operators"):
        return from_exported(to_exported(Program(model, program.tensors)).run_decompositions({}))


def tree_of(spec: Any) -> structure.Tree:
    """The tree of a live pytree spec. Types that cannot be saved are marked "unnamed"."""
    if spec.is_leaf():
        return None
    tree: Json = {"type": structure.type_name(spec.type)}
    cls = spec.context if tree["type"] == structure.NAMEDTUPLE else spec.type
    known = pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
    if tree["type"] == structure.NAMEDTUPLE:
        tree |= {"context": structure.type_name(cls), "fields": list(cls._fields)}
    elif known and known.to_dumpable_context:
        tree["context"] = known.to_dumpable_context(spec.context)
    else:
        tree["context"] = json.dumps(spec.context, cls=pytree.EnumEncoder)
    if not known or known.serialized_type_name == pytree.NO_SERIALIZED_TYPE_NAME_FOUND:
        tree["unnamed"] = True
    return tree | {"children": [tree_of(spec.child(i)) for i in range(spec.num_children)]}
