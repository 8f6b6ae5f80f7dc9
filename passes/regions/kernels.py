"""Whether a region's `kernels` can take effect, and whether it did."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from anfopt.devices import rank_of
from anfopt.errors import StrategyError
from anfopt.ir import CNode, FuncGraph
from anfopt.ops import Loop
from anfopt.passbase import PassContext
from anfopt.strategy import RegionStrategy, Strategy

_NEEDS = {"direct": "cpu", "graph": "cuda"}
"""The kind of device that a choice is tied to."""


def check_kernels(region: RegionStrategy, default: str) -> None:
    """Raise StrategyError if one of the region's devices cannot run its kernels."""
    kind = _NEEDS.get(region.kernels or "", "")
    for named in region.devices or (default,):
        device = named if rank_of(named) is None else default
        if not device.startswith(kind):
            raise StrategyError(
                f"{region.place}: `kernels: {region.kernels}` needs a {kind} device, but the "
                f"region runs on {device}; change `kernels`, `devices` or --device"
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
    for node in result.cnodes():
        if isinstance(node.callee, Loop):
            region = next((claimed[name] for name in node.origins if name in claimed), rest)
            found.setdefault(id(region), set()).add(node.callee.kernels)
    for region in strategy.regions:
        if not region.kernels:
            continue
        subject, used = f"`kernels: {region.kernels}`", found.get(id(region), set())
        if used - {region.kernels}:
            yield region.place, f"{subject} does not change the loops that an earlier run made"
        elif region.kernels != "auto" and not used:
            yield region.place, f"{subject} applies to strips, and the region is not streamed"
        elif region.kernels != "auto" and not context.cost.in_place:
            yield region.place, f"{subject} is stored for the tuned runtime, not ONNX Runtime"
