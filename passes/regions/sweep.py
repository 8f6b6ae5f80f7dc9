"""A sweep: nodes that run together, tile by tile, to make a few whole tensors."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

import attrs

from anfopt.ir import AnfNode, CNode

from .axes import SPATIAL, Flows, joins

Tile = Mapping[str, int]
"""Rows of a sweep's lead per step, by axis label. With no entry the sweep runs whole."""


class Output(NamedTuple):
    """What a sweep makes: the whole of `node`, or a `reduction` of it."""

    node: CNode
    reduction: CNode | None = None

    @property
    def result(self) -> CNode:
        return self.reduction or self.node


@attrs.frozen(eq=False, slots=False)
class Sweep:
    """`nodes` are in execution order; whatever else they read is a whole tensor, a source."""

    nodes: tuple[CNode, ...]
    outputs: tuple[Output, ...]
    flows: Mapping[str, Flows]
    _scales: dict[str, dict[CNode, Fraction | int]] = attrs.field(factory=dict, init=False)

    @property
    def lead(self) -> CNode:
        """The node whose rows tiles are counted in."""
        return self.nodes[-1]

    @functools.cached_property
    def members(self) -> frozenset[AnfNode]:
        return frozenset(self.nodes)

    @functools.cached_property
    def sources(self) -> tuple[AnfNode, ...]:
        args = dict.fromkeys(itertools.chain.from_iterable(node.args for node in self.nodes))
        return tuple(itertools.filterfalse(self.members.__contains__, args))

    @functools.cached_property
    def labels(self) -> tuple[str, ...]:
        """The axes along which all of the nodes can be cut together."""
        members = self.members
        return tuple(
            label
            for label, flows in self.flows.items()
            if flows.keys() >= members
            and all(joins(e, flows) for n in self.nodes for e in flows[n].edges if e.arg in members)
        )

    def crosses(self, label: str, other: str) -> bool:
        """Whether it can be cut along both. The frames of a video may be one layer's D and the
        next one's N."""
        if not {label, other} <= {*self.labels}:
            return False
        return all(self.flows[label][n].axis != self.flows[other][n].axis for n in self.nodes)

    def extent(self, label: str, node: CNode | None = None) -> int:
        node = node or self.lead
        return node.tensor.sizes[self.flows[label][node].axis]

    def scales(self, label: str) -> dict[CNode, Fraction | int]:
        """How many rows each node advances for one row of the lead."""
        if label not in self._scales:
            self._scales[label] = self._spread(label)
        return self._scales[label]

    def _spread(self, label: str) -> dict[CNode, Fraction | int]:
        scales: dict[CNode, Fraction | int] = {self.lead: 1}
        flows, members = self.flows[label], self.members
        while len(scales) < len(self.nodes):
            known = len(scales)
            for node in (*reversed(self.nodes), *self.nodes):
                for arg, _, pace, _, _ in flows[node].edges:
                    if arg in members and isinstance(arg, CNode):
                        if node in scales and arg not in scales:
                            scales[arg] = scales[node] if pace == 1 else scales[node] * pace
                        elif arg in scales and node not in scales:
                            scales[node] = Fraction(scales[arg]) / pace
                if len(scales) == len(self.nodes):
                    break
            if len(scales) == known:  # a band may have dropped what connected the nodes
                loose = next(node for node in reversed(self.nodes) if node not in scales)
                scales[loose] = Fraction(self.extent(label, loose), self.extent(label))
        return scales

    def unit(self, label: str) -> int:
        """Tiles of a multiple of this many rows keep every stride in phase, so steps are equal."""
        flows, scales = self.flows[label], self.scales(label)
        paces = ((scale, flows[node].edges[0].pace) for node, scale in scales.items())
        read = [scale * pace for scale, pace in paces if pace != 1]
        return math.lcm(*{rate.denominator for rate in (*scales.values(), *read)})


def nesting(tile: Tile) -> list[str]:
    """The tile's axes, outermost loop first. The last is streamed; the others make bands."""
    spatial = [label for label in SPATIAL if label in tile]
    return [*(["N"] if "N" in tile else []), *reversed(spatial)]
