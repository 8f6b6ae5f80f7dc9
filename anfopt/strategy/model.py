"""Strategies: which nodes to split, how, and on which devices."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

REGION_AXES = ("N", "D", "H", "W")
AXES = (*REGION_AXES, "CIN", "COUT")
CONV_TYPES = tuple(
    f"{kind}{rank}D" for kind in ("Conv", "DepthwiseConv", "ConvTranspose") for rank in (1, 2, 3)
)


@attrs.frozen
class SplitStrategy:
    """How to split one convolution: along `axis`, in `ratio`; parts take `devices` in turn.

    With a `tile` of (axis, size) pairs instead, `ratio` is empty and `axis` is the first of them.
    `place` is the file and line of the entry, for messages.
    """

    axis: str
    ratio: tuple[int, ...]
    devices: tuple[str, ...] = ()
    place: str = attrs.field(default="strategy", eq=False)
    tile: tuple[tuple[str, int], ...] = ()


@attrs.frozen
class RegionStrategy:
    """How to split the nodes on the paths from a `first` match to a `last` match.

    These are the file's `from` and `to`; empty means no bound. There is either an `axis`, perhaps
    with a `ratio`, or a `tile`, or neither: the planner fills in what is omitted.

    `keep` and `host` name tensors that are made whole, on the device and in host memory. `sweeps`
    gives the tile of the sweep that ends at a node; an empty tile runs it whole. A region with
    `sweeps` and no bounds holds all that no other entry claims. `kernels` says how the tuned
    runtime runs the region's loops.
    """

    first: tuple[str, ...] = ()
    last: tuple[str, ...] = ()
    axis: str | None = None
    ratio: tuple[int, ...] = ()
    tile: Mapping[str, int] = attrs.field(factory=dict)
    devices: tuple[str, ...] = ()
    halo: str | None = None
    barriers: str | None = None
    place: str = attrs.field(default="strategy", eq=False)
    keep: tuple[str, ...] = ()
    host: tuple[str, ...] = ()
    sweeps: Mapping[str, Mapping[str, int]] = attrs.field(factory=dict)
    kernels: str | None = None

    @property
    def takes_the_rest(self) -> bool:
        return bool(self.sweeps) and not (self.first or self.last)


@attrs.frozen
class Strategy:
    """A whole strategy file. An entry of None is the file's `none`: leave the node whole."""

    devices: tuple[str, ...] = ()
    ops: Mapping[str, SplitStrategy | None] = attrs.field(factory=dict)
    nodes: Mapping[str, SplitStrategy | None] = attrs.field(factory=dict)
    regions: tuple[RegionStrategy, ...] = ()
    node_places: Mapping[str, str] = attrs.field(factory=dict, eq=False, repr=False)
    """The file and line of each key of `nodes`."""

    def place_of(self, pattern: str) -> str:
        """Where a key of `nodes` was written, for messages."""
        entry = self.nodes[pattern]
        return self.node_places.get(pattern, entry.place if entry else "strategy")
