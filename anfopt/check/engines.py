"""The ways to run a model, each as a function from flat inputs to flat outputs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from .. import formats
from ..ir import AbstractTuple, FuncGraph
from ..ops import evaluate
from ..pipeline.arguments import Shapes, with_shapes
from ..pipeline.modules import tuned_module
from ..target import Target
from .measure import Runner


def own_runtime(path: Path, device: str = "cpu") -> str:
    """What runs a file without the tuned runtime."""
    runtimes = {".anf": "the reference evaluator"}
    if not Target(device).has_own_memory:
        runtimes[".onnx"] = "ONNX Runtime"
    return runtimes.get(path.suffix.lower(), "plain torch")


def repeatable_file(path: Path, graph: FuncGraph, *, trust: bool) -> Runner:
    """The file of `graph` in its own runtime. Each call draws the same random numbers."""
    run = formats.source_runner(path, trust=trust)
    if formats.draws_onnx_noise(graph):  # only a new session starts from the seeds again
        return lambda inputs: formats.source_runner(path, trust=trust)(inputs)
    return run


def plain_file(path: Path, device: str, *, trust: bool = False) -> Runner:
    """The engine that runs a file in its own runtime, which loads it into host memory."""
    if not Target(device).has_own_memory:
        return formats.source_runner(path, trust=trust)
    return graph_runner(formats.load(path, trust=trust), device)


def tuned_file(
    path: Path, device: str, *, shape: Shapes | None = None, trust: bool = False
) -> Runner:
    """The engine that runs a file, as it is, on the tuned runtime."""
    return tuned_runner(with_shapes(formats.load(path, trust=trust), shape), device)


def tuned_runner(graph: FuncGraph, device: str) -> Runner:
    return tuned_module(formats.seeded(graph), device).run_flat


def graph_runner(graph: FuncGraph, device: str = "cpu") -> Runner:
    """Plain torch operators, one after the other."""
    graph = formats.for_torch(formats.seeded(graph))
    weights = {weight: weight.load().to(device) for weight in graph.weights()}

    def run(inputs: list[Any]) -> list[Any]:
        with torch.device(device):
            output = evaluate(graph, inputs, load=weights.__getitem__)
        return list(output) if isinstance(graph.output.abstract, AbstractTuple) else [output]

    return run
