"""The base of passes that are a list of rules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from anfopt.editor import Editor
from anfopt.ir import CNode, FuncGraphManager
from anfopt.ir.origins import names_of
from anfopt.ops import ConvBase
from anfopt.passbase import Pass, PassContext
from anfopt.pattern import Rule, rewrite
from anfopt.strategy.model import Strategy

from .selection import governing_keys, matching, region_owners


class RewritePass(Pass):
    """Applies its `rules` until none fits, and leaves one note that counts what they did."""

    __slots__ = ()

    def rules(self, context: PassContext) -> Sequence[Rule]:
        raise NotImplementedError

    def run(self, manager: FuncGraphManager, context: PassContext) -> bool:
        counts = rewrite(StrategyEditor(manager, context.strategy), self.rules(context))
        self.summarize(manager, context, counts)
        return bool(counts)

    def summarize(
        self, manager: FuncGraphManager, context: PassContext, counts: Counter[Rule]
    ) -> None:
        labels: Counter[str] = Counter()
        for each, count in counts.items():
            labels[each.label] += count
        if labels:
            detail = ", ".join(f"{label}: {count}" for label, count in labels.items())
            self.note(context, manager.root.name, "rewritten", detail)


class StrategyEditor(Editor):
    """Also refuses to move a name to where the strategy would mean something else by it."""

    def __init__(self, manager: FuncGraphManager, strategy: Strategy | None) -> None:
        super().__init__(manager)
        graph, self._strategy = manager.root, strategy or Strategy()
        self._owners = region_owners(graph, strategy)
        self._keys = governing_keys(graph, self._strategy) if self._strategy.nodes else {}
        self._bounds: dict[CNode, frozenset[tuple[int, int]]] = {}
        for region in self._strategy.regions:
            for end, patterns in enumerate((region.first, region.last)):
                for pattern in patterns:
                    for node in matching(pattern, graph.cnodes(), region.place):
                        self._bounds[node] = self._bounds_of(node) | {(id(region), end)}

    def _bounds_of(self, node: CNode) -> frozenset[tuple[int, int]]:
        """The ends of regions that name the node."""
        return self._bounds.get(node, frozenset())

    def treatment(self, node: CNode) -> tuple[int, str | None]:
        """Equal for calls that the strategy treats alike."""
        own = names_of(node)[:1] if isinstance(node.callee, ConvBase) else ()
        return id(self._owners.get(node)), self._keys.get(own[0]) if own else None

    def permits(self, gone: CNode, heir: CNode) -> bool:
        if not self._strategy.nodes.keys().isdisjoint(names_of(gone)) and (
            isinstance(gone.callee, ConvBase) or heir in self._owners
        ):
            return False
        together = gone in self._owners and self._owners[gone] is self._owners.get(heir)
        moves_no_end = together or self._bounds_of(gone) <= self._bounds_of(heir)
        return moves_no_end and super().permits(gone, heir)

    def succeed(self, gone: CNode, heir: CNode) -> None:
        if gone in self._bounds:
            self._bounds[heir] = self._bounds_of(heir) | self._bounds[gone]

    def place(self, added: CNode, like: CNode) -> None:
        if like in self._owners:
            self._owners[added] = self._owners[like]
