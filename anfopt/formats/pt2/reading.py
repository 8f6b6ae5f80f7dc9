"""From a `.pt2` file or a torch module to a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
from torch.utils import _pytree as pytree

from ...errors import ModelError
from ...ir import FuncGraph, verify
from ...signature.model import Signature
from ...signature.structure import Tree
from ...support.internals import needing_torch
from . import embedded
from .archive import opened
from .decode import decode
from .exported import from_exported, functionalized, to_exported, torch_errors, tree_of
from .guards import read_guards
from .inplace import needs_functionalizing
from .origins import module_paths, name_origins
from .scalars import as_constants, scalars_of
from .schema import Program, read_tree
from .simplify import simplify


def read(path: Path, trust: bool = False) -> FuncGraph:
    with opened(path) as archive:
        program = archive.program(trust)
        if graph := embedded.read(archive, program):
            return graph
        module = program.model["graph_module"]
        call = module["module_call_graph"][0]["signature"]
        fields = module.get("treespec_namedtuple_fields", {})
        inputs, outputs = (read_tree(call[key], fields) for key in ("in_spec", "out_spec"))
        return _imported(program, inputs, outputs, call.get("forward_arg_names"))


@needing_torch()
def from_torch(
    module: torch.nn.Module,
    example_inputs: Sequence[Any] | torch.Tensor,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> FuncGraph:
    """Export a module with `torch.export`. The graph shares the memory of its CPU weights."""
    args = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else tuple(example_inputs)
    if isinstance(dynamic_shapes, dict | tuple | list):  # torch guards on the strides of a crop
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, lambda x: x if x.is_contiguous() else x.clone(), (args, kwargs)
        )
    if dynamic_shapes is None and isinstance(module, torch.nn.Module) and scalars_of(module):
        with contextlib.suppress(ModelError), as_constants(module):
            return _exported(module, args, dict(kwargs or {}), None)
    return _exported(module, args, dict(kwargs or {}), dynamic_shapes)


def _exported(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> FuncGraph:
    with torch_errors(f"export {type(module).__name__}"), torch.no_grad():
        exported = torch.export.export(
            module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
        )
        program = from_exported(exported)
        call = exported.module_call_graph[0].signature
        assert call is not None
        inputs, outputs = tree_of(call.in_spec), tree_of(call.out_spec)
    return _imported(program, inputs, outputs, call.forward_arg_names)


def _imported(program: Program, inputs: Tree, outputs: Tree, names: list[str] | None) -> FuncGraph:
    guards = program.model.get("guards_code", ())
    if needs_functionalizing(program.graph):
        program = functionalized(program)
    decoded, constants, hints = decode(program)
    graph = simplify(decoded)
    name_origins(graph, module_paths(decoded))
    bounds = program.model["range_constraints"].items()
    ranges = {text: [bound["min_val"], bound["max_val"]] for text, bound in bounds}
    signature = Signature(
        graph.parameters, inputs or {}, outputs, names or [], constants, ranges, hints
    )
    if guards:
        signature = attrs.evolve(signature, guards=read_guards(guards, signature))
    graph.attrs["signature"] = signature.to_json()
    Signature.of(graph)
    verify(graph)
    return graph


def runner(path: Path, trust: bool = False) -> Callable[[Sequence[Any]], list[Any]]:
    """The file as plain torch runs it. The caller's inputs are left as they are."""
    with opened(path) as archive:
        program = archive.program(trust)
        writes = needs_functionalizing(program.graph) or any(
            "user_input_mutation" in spec for spec in program.specs["output_specs"]
        )
    with torch_errors(f"load {path}"):
        module = to_exported(program).module()

    def run(flat: Sequence[Any]) -> list[Any]:
        inputs = [x.clone() if writes and isinstance(x, torch.Tensor) else x for x in flat]
        with torch_errors(f"run {path}"), torch.no_grad():
            return list(module(*inputs))

    return run
