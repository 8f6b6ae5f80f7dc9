"""Optimizing a graph."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import torch

from . import formats
from .errors import InputError, StrategyError
from .ir import FuncGraph
from .passbase import Pass, PassContext
from .pipeline.arguments import (
    Shapes,
    default_device,
    require_fixed,
    require_graph,
    unfixed_inputs,
    with_shapes,
)
from .pipeline.budgets import automatic_budget, named_devices
from .pipeline.modules import to_module
from .pipeline.orders import without_orders
from .pipeline.plugins import Files
from .pipeline.proving import with_orders
from .pipeline.reporting import optimized, summarize
from .pipeline.result import Result
from .pipeline.running import DEFAULT_PASSES, PLANNER, make_pipeline, require_applied
from .pipeline.sizes import MaxShape, largest_sizes, require_bounded, typical_sizes
from .strategy.file import load_strategy
from .strategy.model import Strategy
from .support.internals import needing_torch
from .support.progress import doing
from .support.sizes import AUTO, Size, parse_budget
from .target import Target
from .target.devices import rank_of
from .tune.tuner import tuned

__all__ = ["Result", "optimize", "plan", "summarize", "to_module"]

StrategyLike: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Strategy


@needing_torch()
@doing("Planning")
def optimize(
    graph: FuncGraph,
    *,
    strategy: StrategyLike | None = None,
    max_memory: Size | None = None,
    device: str | torch.device | None = None,
    shape: Shapes | None = None,
    max_shape: MaxShape | None = None,
    passes: str | Pass | Sequence[str | Pass] | None = None,
    plugins: Files = None,
    mapped_outputs: bool = False,
    runtime: str | None = None,
    tune: bool = False,
) -> Result:
    """Split and tune a copy of `graph`; with no strategy and no passes, plan for speed.

    `max_memory` bounds the working memory on each device, in bytes or as "300MiB"; "auto" takes
    it from what is free there now. With `mapped_outputs`, the outputs go to files and do not
    count. Raises BudgetError if nothing fits.
    `device` is the default one, and need not be present. `shape` fixes dynamic inputs, as
    `{"x": (1, 3, 720, 1280)}` or `{"x": "1x3x720x1280"}`. `max_shape` leaves them dynamic,
    and the budget then holds up to those sizes.
    `passes` replaces the default pipeline; each is a Pass or `NAME[:KEY=VALUE,...]`, which may be
    defined in one of the Python files `plugins`. `runtime` is what the plan and the budget
    are for: "torch", the tuned runtime; "onnxruntime"; or "plain", the saved `.pt2` under stock
    torch. The default follows the format that the graph came from.
    `tune` times a few plans and kernels on `device`, which must then be present, and keeps the
    fastest.
    """
    require_graph(graph)
    if isinstance(passes, str | Pass):
        passes = [passes]
    pipeline = make_pipeline(DEFAULT_PASSES if passes is None else passes, plugins)
    budget = parse_budget(max_memory)
    context = PassContext(
        None if strategy is None else load_strategy(strategy),
        default_device(device),
        target=Target.of(graph, default_device(device), runtime),
        mapped_outputs=mapped_outputs,
        evaluate_foreign=formats.evaluate_foreign,
        largest_result=formats.largest_result,
    )
    if not isinstance(tune, bool):
        raise InputError(f"tune must be True or False, not {tune!r}")
    plans = PLANNER in (each.name for each in pipeline)
    if (budget or tune) and not plans:
        ignored = "the memory budget" if budget else "--tune"
        raise InputError(f"the passes named would ignore {ignored}: add the pass {PLANNER!r}")
    if context.strategy is not None:
        require_applied(context.strategy, pipeline)
        require_one_process(context.strategy)
    source = with_shapes(without_orders(graph), shape)
    context = attrs.evolve(context, max_shape=largest_sizes(source, max_shape))
    if budget:
        require_bounded(source, context.max_shape, "a memory budget")
        if budget == AUTO:
            largest = with_shapes(source, context.max_shape)
            budget = automatic_budget(largest, context.device, context.strategy)
        context = attrs.evolve(context, max_memory=budget)
    if tune:
        require_fixed(source, "--tune times one size, but the model")
        return tuned(lambda job: optimized(source, pipeline, job), context)
    if context.target.is_tuned and unfixed_inputs(source) and plans:
        return with_orders(source, pipeline, context)
    if context.strategy and plans and not context.max_shape:  # its parts need a size to divide
        context = attrs.evolve(context, max_shape=typical_sizes(source))
    return optimized(source, pipeline, context)


def plan(
    graph: FuncGraph,
    *,
    strategy: StrategyLike | None = None,
    max_memory: Size | None = None,
    device: str | torch.device | None = None,
    shape: Shapes | None = None,
    max_shape: MaxShape | None = None,
    runtime: str | None = None,
    tune: bool = False,
) -> Strategy:
    """All that `optimize` chooses, as a strategy that gives the same graph with no budget."""
    result = optimize(
        graph,
        strategy=strategy,
        max_memory=max_memory,
        device=device,
        shape=shape,
        max_shape=max_shape,
        runtime=runtime,
        tune=tune,
    )
    require_bounded(result.source, result.max_shape, "a plan")
    return result.strategy


def require_one_process(strategy: Strategy) -> None:
    for device in named_devices(strategy):
        if rank_of(device) is not None:
            raise StrategyError(
                f"the strategy names {device}, so it needs ranks: use `anfopt run --ranks N`, "
                "torchrun, or anfopt.distributed.shard_inference"
            )
