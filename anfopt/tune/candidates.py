"""The plans and kernels that tuning tries. None changes what the given strategy fixes."""

from __future__ import annotations

from collections.abc import Iterator

import attrs
import torch

from ..ops import ConvBase, Loop, Pointwise
from ..passbase import PassContext
from ..pipeline.result import Result
from ..report.model import Report
from ..strategy.model import RegionStrategy, Strategy
from ..target.machine import cache_size

Candidate = tuple[str, PassContext]
"""A label, and the job that makes it."""

_SCALES = (1 / 2, 2, 1 / 4, 4)
_POINTWISE_PER_CONVOLUTION, _MOST_POINTWISE = 4, 1000
"""`compiled` gains by fusing pointwise operators, and takes minutes to compile very many."""


def plans(default: Result, context: PassContext) -> Iterator[Candidate]:
    """The planner's choice for other sizes of cache, the likeliest first; then no strips at all."""
    target, cost = context.target, context.target.cost
    sizes = (cache_size(context.device), *(int(cost.cache * by) for by in _SCALES))
    for size in dict.fromkeys(filter(None, sizes)):
        if size != cost.cache:
            resized = attrs.evolve(target, cost=attrs.evolve(cost, cache=size))
            job = attrs.evolve(_fresh(context), target=resized)
            yield f"the plan for a cache of {size / 2**20:.3g} MiB", job
    before = default.report.before
    assert before is not None
    needed = before.memory_tuned if target.is_tuned else before.memory_plain
    if not context.max_memory or (needed or 0) <= context.max_memory:
        given = (context.strategy or Strategy()).regions
        fixed = next((region.sweeps for region in given if region.takes_the_rest), {})
        regions = tuple(
            attrs.evolve(r, sweeps={name: fixed.get(name, {}) for name in r.sweeps})
            if r.takes_the_rest
            else r
            for r in default.strategy.regions
        )
        yield "unsplit", _fresh(context, attrs.evolve(default.strategy, regions=regions))


def kernels(best: Result, context: PassContext) -> Iterator[Candidate]:
    """The plan `best` with each choice that would run it differently on its devices."""
    loops = [node for node in best.graph.cnodes() if isinstance(node.callee, Loop)]
    targets = {context.target.on(node.device) for node in loops}
    steps = (graph for graph in best.graph.graphs() if graph is not best.graph)
    inner = [node for graph in steps for node in graph.cnodes()]
    dtypes = [node.tensor.dtype for node in inner if isinstance(node.callee, ConvBase)]
    pointwise = sum(isinstance(node.callee, Pointwise) for node in inner)
    fusible = max(1, _POINTWISE_PER_CONVOLUTION * len(dtypes)) <= pointwise <= _MOST_POINTWISE
    own = any(target.has_own_convolutions for target in targets) and torch.float32 in dtypes
    applies = {
        "direct": own,
        "library": own,
        "graph": bool(targets) and not context.max_memory,
        "compiled": fusible and not context.max_memory,
    }
    for choice, suits in applies.items():
        suits = suits and not any(target.lacks(choice) for target in targets)
        if suits and context.target.is_tuned and any(map(_is_open, best.strategy.regions)):
            yield f"kernels: {choice}", _fresh(context, with_kernels(best.strategy, choice))


def with_kernels(strategy: Strategy, choice: str) -> Strategy:
    regions = (attrs.evolve(r, kernels=choice) if _is_open(r) else r for r in strategy.regions)
    return attrs.evolve(strategy, regions=tuple(regions))


def _is_open(region: RegionStrategy) -> bool:
    """Whether it has strips, and leaves their kernels to be chosen."""
    return not region.kernels and bool(region.tile or region.ratio or any(region.sweeps.values()))


def _fresh(context: PassContext, strategy: Strategy | None = None) -> PassContext:
    return attrs.evolve(context, strategy=strategy or context.strategy, report=Report(), plan=[])
