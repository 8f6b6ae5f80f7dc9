"""The plans and kernels that tuning tries. None changes what the given strategy fixes."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import attrs
import torch

from ..ops import ConvBase, Loop, Pointwise
from ..passbase import PassContext
from ..pipeline.result import Result
from ..report.model import Report
from ..strategy.model import RegionStrategy, Strategy

Candidate = tuple[str, PassContext]
"""A label, and the job that makes it."""

_SCALES = (1 / 2, 2, 1 / 4, 4)
_POINTWISE_PER_CONVOLUTION, _MOST_POINTWISE = 4, 1000
"""`compiled` gains by fusing pointwise operators, and takes minutes to compile very many."""

_L3 = Path("/sys/devices/system/cpu/cpu0/cache/index3/size")


def plans(default: Result, context: PassContext) -> Iterator[Candidate]:
    """The planner's choice for other sizes of cache, the likeliest first; then no strips at all."""
    sizes = (cache_size(context.device), *(int(context.cost.cache * by) for by in _SCALES))
    for size in dict.fromkeys(filter(None, sizes)):
        if size != context.cost.cache:
            job = attrs.evolve(_fresh(context), cost=attrs.evolve(context.cost, cache=size))
            yield f"the plan for a cache of {size / 2**20:.3g} MiB", job
    before = default.report.before
    assert before is not None
    needed = before.memory_tuned if context.cost.in_place else before.memory_plain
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
    on_cpu = {(node.device or context.device) == "cpu" for node in loops}
    steps = (graph for graph in best.graph.graphs() if graph is not best.graph)
    inner = [node for graph in steps for node in graph.cnodes()]
    dtypes = [node.tensor.dtype for node in inner if isinstance(node.callee, ConvBase)]
    pointwise = sum(isinstance(node.callee, Pointwise) for node in inner)
    fusible = max(1, _POINTWISE_PER_CONVOLUTION * len(dtypes)) <= pointwise <= _MOST_POINTWISE
    own = True in on_cpu and torch.float32 in dtypes
    applies = {
        "direct": own and False not in on_cpu,
        "library": own,
        "graph": on_cpu == {False} and not context.max_memory,
        "compiled": fusible and not context.max_memory,
    }
    for choice, suits in applies.items():
        if suits and context.cost.in_place and any(map(_is_open, best.strategy.regions)):
            yield f"kernels: {choice}", _fresh(context, with_kernels(best.strategy, choice))


def with_kernels(strategy: Strategy, choice: str) -> Strategy:
    regions = (attrs.evolve(r, kernels=choice) if _is_open(r) else r for r in strategy.regions)
    return attrs.evolve(strategy, regions=tuple(regions))


def cache_size(device: str) -> int | None:
    """The bytes in this machine's last level of cache, if it says."""
    if device != "cpu":
        return int(torch.cuda.get_device_properties(device).L2_cache_size)
    return int(_L3.read_text().strip().removesuffix("K")) << 10 if _L3.exists() else None


def _is_open(region: RegionStrategy) -> bool:
    """Whether it has strips, and leaves their kernels to be chosen."""
    return not region.kernels and bool(region.tile or region.ratio or any(region.sweeps.values()))


def _fresh(context: PassContext, strategy: Strategy | None = None) -> PassContext:
    return attrs.evolve(context, strategy=strategy or context.strategy, report=Report(), plan=[])
