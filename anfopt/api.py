"""Optimizing a graph, and making a module of it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import torch

from . import formats
from .devices import parse_device
from .errors import InputError
from .ir import AbstractTensor, FuncGraph, MakeTuple, TupleGetItem
from .memory import peak_memory, total_flops
from .passbase import Pass, PassContext
from .pipeline import DEFAULT_PASSES, make_pass, require_applied, run_passes
from .report import Report, Summary
from .runtime import TunedModule, build_module
from .strategy import Strategy
from .strategy_file import load_strategy

__all__ = ["Result", "optimize", "to_module"]

Shapes: TypeAlias = Mapping[str, str | Sequence[int]]


@attrs.frozen
class Result:
    """The optimized `graph`, its `report`, and the `source` graph with its shapes fixed."""

    graph: FuncGraph
    report: Report
    source: FuncGraph


def optimize(
    graph: FuncGraph,
    *,
    strategy: str | os.PathLike[str] | Mapping[str, Any] | Strategy | None = None,
    device: str | torch.device | None = None,
    shape: Shapes | None = None,
    passes: str | Pass | Sequence[str | Pass] | None = None,
) -> Result:
    """Split and tune a copy of `graph`; with no strategy and no passes, plan for speed.

    `device` is the default one, and need not be present. `shape` fixes dynamic inputs, as
    `{"x": (1, 3, 720, 1280)}` or `{"x": "1x3x720x1280"}`. `passes` replaces the default
    pipeline; each is a Pass or `NAME[:KEY=VALUE,...]`.
    """
    _require_graph(graph)
    if isinstance(passes, str | Pass):
        passes = [passes]
    pipeline = [make_pass(spec) for spec in (DEFAULT_PASSES if passes is None else passes)]
    context = PassContext(
        None if strategy is None else load_strategy(strategy), default_device(device)
    )
    if context.strategy is not None:
        require_applied(context.strategy, pipeline)
    source = with_shapes(graph, shape)
    optimized = run_passes(source, pipeline, context)
    context.report.before, context.report.after = summarize(source), summarize(optimized)
    return Result(optimized, context.report, source)


def to_module(graph: FuncGraph, device: str | torch.device = "cpu") -> TunedModule:
    """`graph` on the tuned runtime, called like the original. `device` is the default one."""
    _require_graph(graph)
    context = PassContext(device=default_device(device))
    return build_module(run_passes(graph, [make_pass("fold_conv")], context), context.device)


def default_device(device: str | torch.device | None) -> str:
    return parse_device("cpu" if device is None else str(device))


def with_shapes(graph: FuncGraph, shape: Shapes | None) -> FuncGraph:
    """`graph` with the named inputs fixed to these sizes."""
    if not shape:
        return graph
    if not isinstance(shape, Mapping):
        raise InputError("shape must map input names to sizes, as in {'x': (1, 3, 720, 1280)}")
    return formats.fix_shapes(graph, {name: _sizes(name, sizes) for name, sizes in shape.items()})


def unfixed_inputs(graph: FuncGraph) -> list[str]:
    """The names of the input tensors with a dynamic extent."""
    return [
        p.name
        for p in graph.parameters
        if isinstance(p.abstract, AbstractTensor) and not p.abstract.is_static
    ]


def summarize(graph: FuncGraph) -> Summary:
    """Nodes are counted once each, also in a step that loops; tuples are not counted."""
    nodes = sum(
        not isinstance(node.callee, MakeTuple | TupleGetItem)
        for called in graph.graphs()
        for node in called.cnodes()
    )
    weights = sum(weight.abstract.nbytes for weight in graph.weights())
    if unfixed_inputs(graph):
        return Summary(nodes, weights, None, None, None)
    tuned, plain = peak_memory(graph), peak_memory(graph, tuned=False)
    return Summary(nodes, weights, total_flops(graph), tuned, plain)


def _sizes(name: str, sizes: str | Sequence[int]) -> tuple[int, ...]:
    text = sizes.strip("[]() ") if isinstance(sizes, str) else "x".join(map(str, sizes))
    extents = re.split(r"\s*[xX,\u00d7]\s*", text)
    if not all(re.fullmatch(r"[1-9][0-9]{0,17}", extent) for extent in extents):
        raise InputError(
            f"the shape of {name!r} must be positive whole numbers such as 1x3x720x1280, "
            f"not {sizes!r}"
        )
    return tuple(map(int, extents))


def _require_graph(graph: object) -> None:
    if not isinstance(graph, FuncGraph):
        raise InputError(
            "expected a graph (from anfopt.load, anfopt.from_torch or a result's .graph), "
            f"not a {type(graph).__name__}"
        )
