"""A sweep: nodes that run together, tile by tile, to make a few whole tensors."""

from __future__ import annotations

import functools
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
        args = (arg for node in self.nodes for arg in node.args)
        return tuple(dict.fromkeys(arg for arg in args if arg not in self.members))

    @functools.cached_property
    def labels(self) -> tuple[str, ...]:
        """The axes along which all of the nodes can be cut together."""
        return tuple(
            label
            for label, flows in self.flows.items()
            if all(
                node in flows
                and all(
                    joins(edge, flows) for edge in flows[node].edges if edge.arg in self.members
                )
                for node in self.nodes
            )
        )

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
        while len(scales) < len(self.nodes):
            known = len(scales)
            for node in (*reversed(self.nodes), *self.nodes):
                for arg, _, pace, *_ in self.flows[label][node].edges:
                    if isinstance(arg, CNode) and arg in self.members:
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
        steps = {
            (scale, self.flows[label][n].edges[0].pace) for n, scale in self.scales(label).items()
        }
        return math.lcm(*(q.denominator for scale, pace in steps for q in (scale, scale * pace)))


def nesting(tile: Tile) -> list[str]:
    """The tile's axes, outermost loop first. The last is streamed; the others make bands."""
    spatial = [label for label in SPATIAL if label in tile]
    return [*(["N"] if "N" in tile else []), *reversed(spatial)]
