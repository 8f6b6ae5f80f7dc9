"""What a strategy's region entries mean for the nodes and sweeps in them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from anfopt.errors import StrategyError
from anfopt.ir import AnfNode, CNode
from anfopt.ir.limits import MAX_NODES
from anfopt.ops import Refusal
from anfopt.strategy.model import RegionStrategy

from .axes import Flows, outermost
from .emit import Share, Tiling
from .planner import Pin
from .schedule import MAX_UNEQUAL_STEPS
from .sweep import Sweep, Tile, nesting


def required_axes(
    node: CNode, region: RegionStrategy | None, flows: Mapping[str, Flows]
) -> tuple[str, ...]:
    """The axes that the node is to be cut along: the region's, else its outermost spatial one."""
    if region and region.tile:
        return tuple(nesting(region.tile))
    if region and region.axis:
        return (region.axis,)
    return (outermost(node, flows) or "H",)


def keeps_halo(region: RegionStrategy) -> bool:
    return region.halo != "recompute" if region.halo else not region.ratio or _one_device(region)


def exchanged(node: CNode, labels: tuple[str, ...], flows: Mapping[str, Flows]) -> set[AnfNode]:
    """The operands of which a part of `node` reads rows that its neighbours read too."""
    edges = (edge for label in labels for edge in flows[label][node].edges)
    return {edge.arg for edge in edges if edge.axis is not None and edge.hi > edge.lo}


def require_few_parts(regions: Mapping[CNode, RegionStrategy]) -> None:
    """Parts of unequal sizes, or on devices in turn, do not loop: each is a copy of its region."""
    copies: dict[int, int] = {}
    total = 0
    for region in regions.values():
        if id(region) not in copies:
            loops = len(set(region.ratio)) <= 1 and (_one_device(region) or keeps_halo(region))
            copies[id(region)] = 0 if loops else len(region.ratio)
        if (total := total + copies[id(region)]) > MAX_NODES:
            raise StrategyError(
                f"{region.place}: the plan would have more than {MAX_NODES:,} nodes; "
                "use fewer parts, or equal ones with `halo: keep`, which loop"
            )


def pin(sweep: Sweep, name: str, label: str, region: RegionStrategy) -> Pin:
    """What the region settles about one of its sweeps."""
    tile: Tile | None = region.sweeps.get(name, region.tile or None)
    if tile is not None:
        for axis in tile.keys() - sweep.labels:
            raise StrategyError(
                f"{region.place}: the sweep that ends at {name!r} cannot be cut along {axis}, "
                f"only along {', '.join(sweep.labels)}"
            )
        tile = {axis: _in_phase(sweep, axis, rows) for axis, rows in tile.items()}
    elif region.ratio:
        tile = {label: -(-sweep.extent(label) * max(region.ratio) // sum(region.ratio))}
    return Pin(label, tile, keeps_halo(region))


def tiling(sweep: Sweep, name: str, tile: Tile, region: RegionStrategy) -> Tiling:
    """The cuts and the placement of a sweep. Raises Refusal if the sweep is too small for them."""
    devices: tuple[str | None, ...] = region.devices or (None,)
    plain = Tiling.of(sweep, tile, keeps_halo(region))
    label, (whole,) = plain.label, plain.shares
    borders = whole.borders
    if region.ratio and name not in region.sweeps:
        borders = _borders(sweep, label, region.ratio)
    if _one_device(region):
        shares = [Share(borders, whole.end, devices[0])]
    elif plain.keep or not region.ratio:  # each device streams a run of neighbouring strips
        count = min(len(devices), len(borders))
        cuts = [len(borders) * i // count for i in range(count + 1)]
        shares = [
            Share(borders[a:b], borders[b] if b < len(borders) else whole.end, device)
            for (a, b), device in zip(itertools.pairwise(cuts), devices, strict=False)
        ]
    else:
        strips = itertools.pairwise([*borders, whole.end])
        shares = [Share([a], b, d) for (a, b), d in zip(strips, itertools.cycle(devices))]
    return Tiling(label, tuple(shares), plain.inner, plain.keep)


def _one_device(region: RegionStrategy) -> bool:
    return len(region.devices) <= 1


def _borders(sweep: Sweep, label: str, ratio: tuple[int, ...]) -> list[int] | range:
    size, total = sweep.extent(label), sum(ratio)
    if len(ratio) > size:
        raise Refusal(f"{len(ratio)} parts are more than its {size} rows along {label}")
    if len(set(ratio)) == 1 and (size % len(ratio) == 0 or len(ratio) > MAX_UNEQUAL_STEPS):
        return range(0, size, _in_phase(sweep, label, -(-size // len(ratio))))
    borders = [0]
    for index, share in enumerate(itertools.accumulate(ratio[:-1]), 1):
        latest = size - (len(ratio) - index)  # leaves a row for each later part
        borders.append(min(max(-(-size * share // total), borders[-1] + 1), latest))
    return borders


def _in_phase(sweep: Sweep, label: str, rows: int) -> int:
    """`rows`, rounded up to keep strides in phase if there would be too many unequal steps."""
    size, unit = sweep.extent(label), sweep.unit(label)
    if rows % unit == 0 or size <= rows * MAX_UNEQUAL_STEPS:
        return rows
    return -(-rows // unit) * unit if 2 * unit <= size else -(-size // MAX_UNEQUAL_STEPS)
