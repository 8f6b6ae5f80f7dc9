"""Picks what runs a loop's steady step, where its `kernels` ask for more than a program."""

from __future__ import annotations

import torch

from ..ir import CNode, graph_of
from ..ops import Loop
from .cuda.graphs import ReplayedStep
from .inductor import CompiledStep
from .loop import Body


def with_steady_step(node: CNode, bodies: dict[int, Body], device: torch.device) -> dict[int, Body]:
    """The `bodies` of the Loop `node`, with the steady one compiled or replayed."""
    loop = node.callee
    assert isinstance(loop, Loop)
    if (stage := loop.handed_over(node.args)) is None:
        return bodies
    graph, body, strips = graph_of(node.args[stage.body]), bodies[stage.body], len(stage.writes)
    assert graph is not None
    if loop.kernels == "graph":
        replayed = ReplayedStep(graph.name, body.program, strips, device)
        return bodies | {stage.body: body._replace(steady=replayed.stage)}
    compiled = CompiledStep(graph, strips, device)
    return bodies | {stage.body: body._replace(steady=lambda count: compiled.run)}
