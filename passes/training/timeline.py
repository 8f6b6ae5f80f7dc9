"""Follows the whole tensors of a training step through time, within a limit.

A tensor is held from when it is made until the backward pass has used it. Where that would pass
the limit, some are dropped and made again: those that free most, for longest, at the least cost.
"""

from __future__ import annotations

import bisect
import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence, Set
from typing import NamedTuple

from anfopt.ir import AbstractTensor, AnfNode, CNode

from ..regions.estimate import Option
from .options import Options

_LOSS_COPIES = 3
"""A loss such as cross-entropy makes this many tensors of an output's size beside its gradient.
They are the caller's, but room is left for them where dropping a tensor can make it."""

_TINY = 1 / 512
"""A tensor of less than this share of the limit, as a statistic is, stays to the end."""

_NEVER_TINY = 1 << 17

_MOST_REMADE = 12
"""Once each sweep has been made this many times on average, no more tensors are dropped."""


class Entry(NamedTuple):
    """A sweep in its place in time. `total` bytes are taken while it runs."""

    options: Options
    option: Option
    total: float
    spent: list[AnfNode]


class Sizes(NamedTuple):
    """What a timeline counts. `gradients` leaves out those of weights."""

    outputs: Set[AnfNode]
    gradients: Mapping[AnfNode, AbstractTensor]
    parked: Set[AnfNode]

    def of(self, node: AnfNode) -> int:
        return 0 if node in self.parked else node.abstract.nbytes

    def of_gradient(self, node: AnfNode) -> int:
        like = self.gradients.get(node)
        return 0 if like is None or node in self.parked else like.nbytes


class Timeline:
    """Runs `order`. Tensors are dropped to give steps `allowance` bytes, if they gain from it."""

    def __init__(
        self, order: Sequence[Options], sizes: Sizes, limit: float, allowance: float
    ) -> None:
        self._order, self._sizes, self.limit, self._allowance = order, sizes, limit, allowance
        self._makers: dict[AnfNode, Options] = {}
        self._uses: dict[AnfNode, list[int]] = collections.defaultdict(list)
        for time, options in enumerate(order):
            if not options.directed.is_backward:
                self._makers |= dict.fromkeys(options.directed.results, options)
            for source in options.directed.sources:
                self._uses[source].append(time)
        self._held: dict[AnfNode, int] = {}
        self._large: dict[AnfNode, int] = {}
        """Those that are held and not tiny, in the order in which they were made."""
        self._roomy: Callable[[Options], Option] = functools.cache(lambda o: o.best(allowance))
        self._gradients: dict[AnfNode, int] = {}
        self._locks = collections.Counter[AnfNode]()
        self._debts: dict[AnfNode, float] = {}
        """For a tensor that dropped ones are made from, the seconds that those take."""
        self._time, self._live, self._tiny = 0, 0.0, min(_TINY * limit, _NEVER_TINY)
        self.entries: list[Entry] = []
        self.turn = 0
        """How many entries come before the caller has the outputs."""

    def forward(self, returned: Set[AnfNode]) -> None:
        """The caller already holds those outputs that are not `returned`."""
        self._locks.update(returned)
        self._live += sum(map(self._sizes.of, self._sizes.outputs - returned))
        if not returned:
            self._give_gradients()
        while self._time < len(self._order) and not self._order[self._time].directed.is_backward:
            self._advance()
        self.turn = len(self.entries)
        self._locks.subtract(returned)
        for output in returned:  # given away
            self._held.pop(output, None)
            self._large.pop(output, None)

    def backward(self) -> None:
        if self._time < len(self._order) and not self._gradients:
            self._give_gradients()
            self._make_room(_LOSS_COPIES * sum(self._gradients.values()))
        while self._time < len(self._order):
            self._advance()

    def _give_gradients(self) -> None:
        self._gradients = {y: self._sizes.of_gradient(y) for y in self._sizes.outputs}
        self._live += sum(self._gradients.values())

    def _advance(self) -> None:
        options = self._order[self._time]
        self._run(options)
        self._time += 1
        self._drop_unused(options)

    def _run(self, options: Options) -> None:
        directed = options.directed
        sources = [source for source in directed.sources if isinstance(source, CNode)]
        self._locks.update(sources)
        for source in sources:
            if source not in self._held:
                self._run(maker := self._makers[source])
                self._drop_unused(maker)
        if directed.is_backward:
            new = (source for source in directed.sources if source not in self._gradients)
            made = {source: self._sizes.of_gradient(source) for source in new}
        else:
            made = {result: self._sizes.of(result) for result in directed.results}
        added = sum(made.values())
        self._make_room(added + self._roomy(options).memory)
        option = options.best(self.limit - self._live - added)
        self.entries.append(Entry(options, option, self._live + added + option.memory, []))
        self._locks.subtract(sources)
        if directed.is_backward:
            self._gradients |= made
            spent = (result for result in directed.results if result not in self._sizes.outputs)
            self._live += added - sum(self._gradients.pop(result, 0) for result in spent)
        else:
            self._live += sum(size for result, size in made.items() if result not in self._held)
            self._held |= made.items()
            self._large |= ((x, size) for x, size in made.items() if size > self._tiny)

    def _drop_unused(self, options: Options) -> None:
        for node in (*options.directed.sources, *options.directed.results):
            is_free = node in self._held and not self._locks[node]
            if is_free and node.abstract.nbytes > self._tiny and self._next_use(node) == math.inf:
                self._drop(node)

    def _make_room(self, needed: float) -> None:
        while self._live + needed > self.limit:
            free = [x for x in self._large if not self._locks[x]]
            if not free or len(self.entries) > _MOST_REMADE * len(self._order):
                return
            must_all_go = self._live + needed - sum(map(self._large.__getitem__, free)) > self.limit
            dropped = free[-1] if must_all_go else min(free, key=self._price)
            self._drop(dropped)
            debt = self._own_seconds(dropped) + self._debts.pop(dropped, 0)
            for source in self._makers[dropped].directed.sources:
                self._debts[source] = self._debts.get(source, 0) + debt

    def _drop(self, node: AnfNode) -> None:
        self._live -= self._held.pop(node)
        self._large.pop(node, None)
        self.entries[-1].spent.append(node)

    def _price(self, node: AnfNode) -> float:
        """The seconds that dropping it costs, for each byte and each sweep that it is away for."""
        seconds, missing, stack = self._debts.get(node, 0), {node}, [node]
        while stack:
            seconds += self._own_seconds(last := stack.pop())
            for source in self._makers[last].directed.sources:
                if source in self._makers and source not in self._held and source not in missing:
                    missing.add(source)
                    stack.append(source)
        return seconds / self._held[node] / (1 + self._next_use(node) - self._time)

    def _own_seconds(self, node: AnfNode) -> float:
        return self._roomy(self._makers[node]).seconds

    def _next_use(self, node: AnfNode) -> float:
        uses = self._uses[node]
        place = bisect.bisect_left(uses, self._time)
        return uses[place] if place < len(uses) else math.inf
