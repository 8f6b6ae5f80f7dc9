"""Optimizing a graph."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import torch

from . import formats
from .analysis.bounds import worst_case
from .analysis.memory import peaks, total_flops
from .errors import BudgetError, InputError, StrategyError
from .ir import FuncGraph, MakeTuple, TupleGetItem
from .passbase import Pass, PassContext
from .pipeline.arguments import (
    Shapes,
    default_device,
    require_fixed,
    require_graph,
    unfixed_inputs,
    with_shapes,
)
from .pipeline.modules import to_module
from .pipeline.result import Result
from .pipeline.running import DEFAULT_PASSES, make_pipeline, require_applied, run_passes
from .report.facts import attach_report, explain
from .report.model import Summary
from .report.regions import timeline
from .strategy.file import load_strategy
from .strategy.model import Strategy
from .support.sizes import Size, budget_for, parse_size
from .target import Target
from .target.devices import rank_of
from .tune.tuner import tuned

__all__ = ["Result", "optimize", "plan", "to_module"]

StrategyLike: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Strategy

_PLANNER = "split_regions"


def optimize(
    graph: FuncGraph,
    *,
    strategy: StrategyLike | None = None,
    max_memory: Size | None = None,
    device: str | torch.device | None = None,
    shape: Shapes | None = None,
    passes: str | Pass | Sequence[str | Pass] | None = None,
    plugins: formats.StrPath | Sequence[formats.StrPath] | None = None,
    mapped_outputs: bool = False,
    runtime: str | None = None,
    tune: bool = False,
) -> Result:
    """Split and tune a copy of `graph`; with no strategy and no passes, plan for speed.

    `max_memory` bounds the working memory on each device, in bytes or as "300MiB"; with
    `mapped_outputs`, the outputs go to files and do not count. Raises BudgetError if nothing fits.
    `device` is the default one, and need not be present. `shape` fixes dynamic inputs, as
    `{"x": (1, 3, 720, 1280)}` or `{"x": "1x3x720x1280"}`. `passes` replaces the default
    pipeline; each is a Pass or `NAME[:KEY=VALUE,...]`, which may be
    defined in one of the Python files `plugins`. `runtime` is what the plan and the budget
    are for, "torch" or "onnxruntime"; the default follows the format that the graph came from.
    `tune` times a few plans and kernels on `device`, which must then be present, and keeps the
    fastest.
    """
    require_graph(graph)
    if isinstance(passes, str | Pass):
        passes = [passes]
    files = [plugins] if isinstance(plugins, str | os.PathLike) else plugins or ()
    pipeline = make_pipeline(DEFAULT_PASSES if passes is None else passes, files)
    context = PassContext(
        None if strategy is None else load_strategy(strategy),
        default_device(device),
        target=Target.of(graph, default_device(device), runtime),
        max_memory=None if max_memory is None else parse_size(max_memory),
        mapped_outputs=mapped_outputs,
        evaluate_foreign=formats.evaluate_foreign,
        largest_result=formats.largest_result,
    )
    if not isinstance(tune, bool):
        raise InputError(f"tune must be True or False, not {tune!r}")
    if (context.max_memory or tune) and _PLANNER not in (each.name for each in pipeline):
        ignored = "the memory budget" if context.max_memory else "--tune"
        raise InputError(f"the passes named would ignore {ignored}: add the pass {_PLANNER!r}")
    if context.strategy is not None:
        require_applied(context.strategy, pipeline)
        _require_one_process(context.strategy)
    source = with_shapes(graph, shape)
    if not tune:
        return _optimized(source, pipeline, context)
    require_fixed(source, "--tune needs fixed shapes, but the model")
    return tuned(lambda job: _optimized(source, pipeline, job), context)


def _optimized(source: FuncGraph, pipeline: Sequence[Pass], context: PassContext) -> Result:
    report = context.report
    try:
        optimized = run_passes(source, pipeline, context)
    except BudgetError as error:
        report.before = summarize(source, context.target)
        explain(source, None, context)
        attach_report(error, report)
        raise
    report.before = summarize(source, context.target)
    report.after = summarize(optimized, context.target, context.mapped_outputs)
    explain(source, optimized, context)
    if context.max_memory:
        try:
            _require_within_budget(optimized, context)
        except BudgetError as error:
            attach_report(error, report)
            raise
    elif node := report.after.unbounded:
        report.notes.append(f"Memory is not predicted: the size of {node!r} depends on the data.")
    given = context.strategy or Strategy()
    settled = attrs.evolve(given, regions=tuple(context.plan) or given.regions)
    return Result(optimized, report, source, settled)


def plan(
    graph: FuncGraph,
    *,
    strategy: StrategyLike | None = None,
    max_memory: Size | None = None,
    device: str | torch.device | None = None,
    shape: Shapes | None = None,
    tune: bool = False,
) -> Strategy:
    """All that `optimize` chooses, as a strategy that gives the same graph with no budget."""
    result = optimize(
        graph, strategy=strategy, max_memory=max_memory, device=device, shape=shape, tune=tune
    )
    require_fixed(result.source)
    return result.strategy


def summarize(
    graph: FuncGraph, target: Target | None = None, mapped_outputs: bool = False
) -> Summary:
    """Nodes are counted once each, also in a step that loops; tuples are not counted."""
    nodes = sum(not isinstance(n.callee, MakeTuple | TupleGetItem) for n in graph.all_cnodes())
    weights = sum(weight.abstract.nbytes for weight in graph.weights())
    if unfixed_inputs(graph):
        return Summary(nodes, weights, None, None, None)
    try:
        graph = worst_case(graph, formats.largest_result)
    except BudgetError as error:
        return Summary(nodes, weights, None, None, None, unbounded=error.node)
    target = target or Target.of(graph)
    plain = timeline(graph, Target(target.device, "plain") if target.is_tuned else target)
    fast = timeline(graph, Target(target.device), mapped_outputs)
    each = dict(sorted((step.device, step.memory) for step in fast))  # the largest comes last
    most = [max((step.memory for step in steps), default=0) for steps in (fast, plain)]
    return Summary(nodes, weights, total_flops(graph), most[0], most[1], each, fast, plain)


def _require_within_budget(graph: FuncGraph, context: PassContext) -> None:
    """The planner has seen to it, unless other passes ran after that."""
    graph = worst_case(graph, context.largest_result)
    found = peaks(graph, Target(context.device), context.mapped_outputs)
    for device, (size, node) in sorted(found.items(), key=lambda item: -item[1].size):
        if size > (context.max_memory or size):
            raise BudgetError(
                f"the result needs {budget_for(size)} on {device} at {node.name!r}, over the "
                f"budget: run {_PLANNER!r} after the passes that add to the memory",
                size,
                node.name,
            )


def _require_one_process(strategy: Strategy) -> None:
    entries = filter(None, (*strategy.ops.values(), *strategy.nodes.values(), *strategy.regions))
    for device in (*strategy.devices, *(d for entry in entries for d in entry.devices)):
        if rank_of(device) is not None:
            raise StrategyError(
                f"the strategy names {device}, so it needs ranks: use `anfopt run --ranks N`, "
                "torchrun, or anfopt.distributed.shard_inference"
            )
