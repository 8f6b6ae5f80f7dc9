"""A function of tensors as a graph, in which any of its arguments can become a weight."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...ir import AnfNode, CNode, Depend, FuncGraph, FuncGraphManager, MakeTuple, Parameter, verify
from ...ops import Foreign
from ...ops.training import Detach
from .decode import NONE, decode
from .exported import from_exported, functionalized, torch_errors
from .inplace import needs_functionalizing
from .origins import module_paths, name_origins
from .recording import SCOPE
from .schema import Program, operator_of, tensor_names, value_name, variant
from .simplify import simplify


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: torch.Tensor) -> Any:
        return self.function(*args)


def exported(function: Callable[..., Any], examples: Sequence[torch.Tensor]) -> Program:
    """`function` takes tensors like `examples`, and returns a tuple of tensors."""
    with torch_errors("export the model"), torch.no_grad():
        program = torch.export.export(_Function(function), tuple(examples), strict=False)
        for node in program.graph.nodes:
            node.meta["nn_module_stack"] = node.meta.get("custom", {}).get(SCOPE, {})
            node.meta.pop("custom", None)
        return from_exported(program)


class PureFunction:
    """The program of a function on tensors like `examples`, without its in-place operators.

    `read` and `written` hold the places of the arguments that it reads and changes. `key` is the
    same for all functions that compute alike.
    """

    def __init__(self, program: Program, examples: Sequence[torch.Tensor]) -> None:
        _return_unused_draws(program)
        self._program = functionalized(program) if needs_functionalizing(program.graph) else program
        specs, graph = self._program.specs, self._program.graph
        inputs = [spec["user_input"] for spec in specs["input_specs"] if "user_input" in spec]
        places = {value_name(spec["arg"]): place for place, spec in enumerate(inputs)}
        operands = [item["arg"] for node in graph["nodes"] for item in node["inputs"]]
        names = tensor_names([*operands, *graph["outputs"]])
        self.read = {places[name] for name in names if name in places}
        self.written = {
            places[spec["user_input_name"]]
            for tag, spec in map(variant, specs["output_specs"])
            if tag == "user_input_mutation"
        }
        self.result_count = sum("user_output" in spec for spec in specs["output_specs"])
        self.key = _digest(self._program, examples)

    def graph(self, names: Sequence[str], weights: Mapping[int, Parameter]) -> FuncGraph:
        """The graph whose parameters are the arguments other than `weights`."""
        decoded = decode(self._program)[0]
        manager, inputs = FuncGraphManager(decoded), []
        for place, parameter in enumerate(decoded.parameters):
            parameter.name = names[place]
            if place not in weights:
                inputs.append(parameter)
            elif parameter in manager.node_users:
                manager.replace(parameter, weights[place])
        graph = simplify(FuncGraph(decoded.name, inputs, decoded.output))
        name_origins(graph, module_paths(decoded))
        verify(graph)
        return graph

    def differentiable(self, names: Sequence[str]) -> FuncGraph:
        """The graph of all arguments, with a Detach where the function detaches. It writes to none:
        after its results come the new values of those that are `written`, in their order."""
        decoded = decode(self._program)[0]
        manager, outputs = FuncGraphManager(decoded), _outputs(decoded)
        values: dict[AnfNode, AnfNode] = {}
        for node in decoded.cnodes():
            name = node.callee.name if isinstance(node.callee, Foreign) else None
            if name == "copy_.default" and isinstance(target := node.args[0], CNode):
                values[target.args[0]] = node.args[1]
        written = (values[decoded.parameters[place]] for place in sorted(self.written))
        manager.set_edge(decoded.return_node, 1, CNode(MakeTuple(), [*outputs, *written]))
        for node in decoded.cnodes():
            name = node.callee.name if isinstance(node.callee, Foreign) else None
            if name in ("detach.default", "detach_copy.default"):
                manager.replace(node, node.like(Detach(), node.args))
        for parameter, name in zip(decoded.parameters, names, strict=True):
            parameter.name = name
        graph = simplify(decoded)
        name_origins(graph, module_paths(decoded))
        return graph


def _outputs(graph: FuncGraph) -> list[AnfNode]:
    """Without the effects that they wait for."""

    def bare(node: AnfNode) -> AnfNode:
        return node.args[0] if isinstance(node, CNode) and node.callee == Depend() else node

    output = bare(graph.output)
    assert isinstance(output, CNode)
    return list(map(bare, output.args))


def _return_unused_draws(program: Program) -> None:
    """They become further results, since they move the generator for all later ones."""
    graph = program.graph
    needed = set(tensor_names(graph["outputs"]))
    for node in reversed(graph["nodes"]):
        made = tensor_names(node["outputs"])
        if needed.isdisjoint(made):
            op = Foreign(*operator_of(node["target"]), (), (), NONE)
            is_dropout = op.domain == "anfopt" and op.base_name == "noise"  # of a training step
            if not (made and (op.is_random or is_dropout)):
                continue
            graph["outputs"].append(result := {"as_tensor": {"name": made[0]}})
            program.specs["output_specs"].append({"user_output": {"arg": result}})
        needed.update(tensor_names([item["arg"] for item in node["inputs"]]))


def _digest(program: Program, examples: Sequence[torch.Tensor]) -> bytes:
    calls = [
        (node["target"], node["inputs"], node["outputs"], node["metadata"].get("nn_module_stack"))
        for node in program.graph["nodes"]
    ]
    types = [f"{x.dtype} {x.shape} {x.stride()}" for x in (*examples, *program.tensors.values())]
    digest = hashlib.sha256(json.dumps([calls, program.specs, types]).encode())
    for constant in program.tensors.values():
        digest.update(constant.cpu().flatten().clone().view(torch.uint8).numpy().data)
    return digest.digest()
