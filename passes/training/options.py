"""The ways to tile a sweep in one direction, with their time and memory."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Set

from anfopt.analysis.training import backward_bytes, forward_bytes, unread
from anfopt.errors import IRError
from anfopt.ir import AnfNode, FuncGraph
from anfopt.ops.base import Refusal

from ..regions.estimate import Estimator, Option, SweepEstimate
from ..regions.sweep import Tile
from .graphs import Directed, graph_for, resident, step_bytes

_BACKWARD_PASSES = 3
"""A node is computed again, and then has two gradients to make, each as costly."""

_AUTOGRAD_CALLS = 8
"""To start autograd and add up what it gives takes as long as this many operators."""


class Options:
    """`label` is the axis to stream along, if there is one. Sources in `differentiable` get
    gradients, and tensors in `parked` lie on the host.

    Memory is estimated from the whole sweep, until `confirm` has followed a tile's own steps.
    """

    def __init__(
        self,
        directed: Directed,
        label: str | None,
        differentiable: Set[AnfNode],
        parked: Set[AnfNode],
        estimator: Estimator,
    ) -> None:
        self.directed, self._label, self._estimator = directed, label, estimator
        self._target, self._parked = estimator.target, parked
        self._differentiable = differentiable if directed.is_backward else None
        self._graphs: dict[str, FuncGraph] = {}
        self._confirmed: dict[str, int] = {}
        self._fronts: dict[bool, list[Option]] = {}
        self._estimate = SweepEstimate(directed.sweep, estimator) if label else None
        nodes = directed.nodes
        self._whole_bytes = forward_bytes(nodes, self._target)
        self._passes = 1.0
        if directed.is_backward:
            self._whole_bytes = backward_bytes(nodes, differentiable, self._target)
            spared = sum(estimator.facts(node).arithmetic for node in unread(nodes))
            self._passes = _BACKWARD_PASSES - spared / self._whole_seconds
        moved = (x for x in (*directed.sources, *directed.results) if x in parked)
        self._moved = sum(x.abstract.nbytes for x in moved) * (1 + directed.is_backward)

    def best(self, room: float) -> Option:
        """The fastest that fits, or else the leanest. Bands are a last resort."""
        for banded in (False, True):
            if (front := self._front(banded)) and front[-1].memory <= room:
                return next(option for option in front if option.memory <= room)
        return front[-1]

    def graph(self, tile: Tile) -> FuncGraph:
        if repr(tile) not in self._graphs:
            self._graphs[repr(tile)] = graph_for(self.directed, tile, self._parked)
        return self._graphs[repr(tile)]

    def confirm(self, option: Option) -> bool:
        """Whether it holds what it was estimated to. If not, it is corrected."""
        if not option.tile or repr(option.tile) in self._confirmed:
            return True
        try:
            graph, wanted = self.graph(option.tile), self._differentiable
        except (Refusal, IRError):  # rules may fail on a piece, though not on the whole
            self._label = self._estimate = None
            self._fronts.clear()
            return False
        if wanted is not None:
            pairs = zip(graph.parameters, self.directed.sources, strict=False)
            wanted = {parameter for parameter, source in pairs if source in wanted}
        memory = step_bytes(graph, wanted, self._target) + self._staged(option.share)
        self._confirmed[repr(option.tile)] = memory
        if memory > option.memory:
            self._fronts.clear()
        return memory <= option.memory

    @functools.cached_property
    def _whole_seconds(self) -> float:
        return sum(self._estimator.facts(node).seconds for node in self.directed.nodes)

    def _front(self, banded: bool) -> list[Option]:
        """The fastest first, each leaner than those before it."""
        if banded not in self._fronts:
            front = self._fronts[banded] = []
            for option in sorted(self._all(banded), key=lambda option: option.seconds):
                if not front or option.memory < front[-1].memory:
                    front.append(option)
        return self._fronts[banded]

    def _all(self, banded: bool) -> Iterable[Option]:
        directed, target = self.directed, self._target
        on_the_bus = self._moved / (target.cost.host_bandwidth or 1)
        start = _AUTOGRAD_CALLS * target.cost.call_seconds * directed.is_backward
        if directed.is_backward or self._parked.isdisjoint(directed.results) or not self._label:
            # The results are counted apart, but for a copy of them in another layout.
            memory = resident(self._whole_bytes, directed.nodes, target) + self._moved
            yield Option({}, self._whole_seconds * self._passes + start + on_the_bus, memory, 0)
        if self._estimate is None or self._label is None:
            return
        for tile in self._estimate.tiles(self._label, banded):
            cut = self._estimate.cut(tile, keep=False)
            seconds = self._estimate.seconds(tile, cut) * self._passes + start * cut.steps
            memory = resident(self._in_step(cut.width), directed.nodes, target, cut.width)
            memory = max(memory + self._staged(cut.width), self._confirmed.get(repr(tile), 0))
            yield Option(tile, seconds + on_the_bus * cut.work, memory, 0, share=cut.width)

    def _in_step(self, share: float) -> float:
        """What is read whole, as filters are, is copied and differentiated whole."""
        flows = self.directed.sweep.flows[self._label or ""]
        edges = (edge for node in self.directed.sweep.nodes for edge in flows[node].edges)
        uncut = [edge.arg.abstract.nbytes for edge in edges if edge.axis is None]
        fixed = min(
            self._whole_bytes, sum(uncut) * self.directed.is_backward + 2 * max([0, *uncut])
        )
        return fixed + (self._whole_bytes - fixed) * share

    def _staged(self, share: float) -> int:
        """The windows and strips of two steps, on their way to and from the host."""
        return int(2 * self._moved * share)
