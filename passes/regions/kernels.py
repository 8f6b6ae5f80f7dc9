"""Whether a region's `kernels` can take effect, and whether it did."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from anfopt.errors import StrategyError
from anfopt.ir import CNode, FuncGraph, graph_of
from anfopt.ops import Loop
from anfopt.ops.loop import STEP_KERNELS
from anfopt.passbase import PassContext
from anfopt.strategy.model import RegionStrategy, Strategy

_UNPREDICTED = "takes memory that anfopt cannot predict, so it cannot be used with a budget"


def check_kernels(region: RegionStrategy, context: PassContext) -> None:
    """Raise StrategyError if the region's kernels do not suit its devices or the budget."""
    if context.max_memory and region.kernels in STEP_KERNELS:
        raise StrategyError(f"{region.place}: `kernels: {region.kernels}` {_UNPREDICTED}")
    for target in map(context.target.on, region.devices or (None,)):
        if kind := target.lacks(region.kernels or "auto"):
            raise StrategyError(
                f"{region.place}: `kernels: {region.kernels}` needs a {kind} device, but the "
                f"region runs on {target.device}; change `kernels`, `devices` or --device"
            )


def require_predictable(graph: FuncGraph, context: PassContext) -> None:
    """Raise StrategyError if a budget is to bind loops that an earlier run gave step kernels."""
    for node in graph.cnodes() if context.max_memory else ():
        if isinstance(loop := node.callee, Loop) and loop.kernels in STEP_KERNELS:
            raise StrategyError(
                f"{node.name!r} has `kernels: {loop.kernels}`, which {_UNPREDICTED}; "
                "start from the source model"
            )


def unmet_kernels(
    result: FuncGraph,
    strategy: Strategy,
    owners: Mapping[CNode, RegionStrategy],
    context: PassContext,
) -> Iterator[tuple[str, str]]:
    """The place of each region whose `kernels` has no effect, and why. `owners` has the regions
    of the nodes before they were split."""
    claimed = {origin: region for node, region in owners.items() for origin in node.origins}
    rest = next((region for region in strategy.regions if region.takes_the_rest), None)
    found: dict[int, set[str]] = {}
    steady: set[int] = set()
    for node in result.cnodes():
        if isinstance(node.callee, Loop):
            region = next((claimed[name] for name in node.origins if name in claimed), rest)
            found.setdefault(id(region), set()).add(node.callee.kernels)
            if _hands_over(node):
                steady.add(id(region))
    for region in strategy.regions:
        if not region.kernels:
            continue
        subject, used = f"`kernels: {region.kernels}`", found.get(id(region), set())
        if used - {region.kernels}:
            yield region.place, f"{subject} does not change the loops that an earlier run made"
        elif region.kernels != "auto" and not used:
            yield region.place, f"{subject} applies to strips, and the region is not streamed"
        elif region.kernels in STEP_KERNELS and id(region) not in steady:
            yield region.place, f"{subject} needs a step that repeats and reads only tensors"
        elif region.kernels != "auto" and not context.target.is_tuned:
            yield (
                region.place,
                f"{subject} is stored for the tuned runtime, not {context.target.title}",
            )


def _hands_over(loop: CNode) -> bool:
    """Whether the loop, or one nested in it, has a step for its step kernels."""
    bodies = filter(None, map(graph_of, loop.args))
    inner = (node for body in bodies for graph in body.graphs() for node in graph.cnodes())
    return any(isinstance(n.callee, Loop) and n.callee.handed_over(n.args) for n in (loop, *inner))
