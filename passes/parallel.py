"""ParallelPass: splits single convolutions as a strategy says."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import ClassVar

import attrs

from anfopt.errors import PassError, StrategyError
from anfopt.ir import AnfNode, CNode, FuncGraph, FuncGraphManager, compatible
from anfopt.ir.limits import MAX_PLAN_PARTS
from anfopt.ir.origins import SPLIT_MARK, names_of
from anfopt.ops import ConvBase, Refusal, node_type
from anfopt.passbase import Pass, PassContext, register_pass
from anfopt.strategy.model import SplitStrategy, Strategy
from anfopt.support.walks import reached

from .operator_info import ConvInfo, OperatorInfoFactory, SplitOpKey, UnfixedExtent
from .selection import (
    check_strategy,
    governing_keys,
    matching_names,
    open_cnodes,
    open_entries,
    origin_names,
    region_owners,
    unfixed_shape_hint,
)


@register_pass
@attrs.frozen
class ParallelPass(Pass):
    """Split single convolutions as the strategy's `nodes` and `ops` say."""

    name: ClassVar[str] = "parallel"

    single_user_only: bool = False
    """Leave a convolution whole if its result is read more than once, as MindSpore does."""

    def run(self, manager: FuncGraphManager, context: PassContext) -> bool:
        strategy, graph = context.strategy, manager.root
        if strategy is None or not (strategy.ops or strategy.nodes):
            return False
        check_strategy(graph, strategy)
        keys = self._keys_by_name(graph, strategy, context)
        changed, done = False, set()
        chosen: list[tuple[CNode, SplitStrategy, bool]] = []
        looped = open_entries(graph, strategy) if context.max_shape else {}
        for node in open_cnodes(graph, region_owners(graph, strategy) | looped):
            if not isinstance(node.callee, ConvBase):
                continue
            name = _own_name(node)
            key = keys.get(name)
            entry = strategy.ops.get(node_type(node)) if key is None else strategy.nodes[key]
            if entry is not None and node.is_split:
                done.add(name)
            elif entry is not None:
                entry = attrs.evolve(entry, devices=entry.devices or strategy.devices)
                chosen.append((node, entry, key == name))
        _require_few_parts((node, entry) for node, entry, _ in chosen)
        with manager.transact():
            for node, entry, exact in chosen:
                changed |= self._apply(manager, context, node, entry, exact)
        if done:
            self.note(context, graph.name, "kept", f"convolutions already split: {len(done)}")
        return changed

    def _keys_by_name(
        self, graph: FuncGraph, strategy: Strategy, context: PassContext
    ) -> dict[str, str]:
        """The key of `nodes` that governs each name. Reports the globs that can have no effect."""
        names = dict.fromkeys(origin_names(graph))
        convolutions = {_own_name(n) for n in graph.all_cnodes() if isinstance(n.callee, ConvBase)}
        for glob in [key for key in strategy.nodes if key not in names]:
            place = strategy.place_of(glob)
            matched = matching_names(glob, names, place)
            if strategy.nodes[glob] is not None and matched.isdisjoint(convolutions):
                self.note(context, glob, "refused", f"{place}: this glob matches no convolution")
        return governing_keys(graph, strategy)

    def _apply(
        self,
        manager: FuncGraphManager,
        context: PassContext,
        node: CNode,
        entry: SplitStrategy,
        exact: bool,
    ) -> bool:
        name, uses = _own_name(node), len(manager.node_users[node])
        if self.single_user_only and uses > 1:
            self.note(context, name, "refused", f"it has {uses} users, and single_user_only is set")
            return False
        try:
            new = _split(node, entry)
        except Refusal as refusal:
            reason = str(refusal)
            if isinstance(refusal, UnfixedExtent):
                reason += f"; {unfixed_shape_hint(manager.root)}"
            if exact:
                raise StrategyError(f"{entry.place}: cannot split {name!r}: {reason}") from refusal
            self.note(context, name, "refused", reason)
            return False
        _mark(_new_nodes(manager, new), node)
        manager.replace(node, new)
        self.note(context, name, "split", _describe(entry))
        return True


def _own_name(node: CNode) -> str:
    return (*names_of(node), node.name)[0]


def _require_few_parts(chosen: Iterable[tuple[CNode, SplitStrategy]]) -> None:
    total = 0
    for node, entry in chosen:
        with contextlib.suppress(Refusal):  # it stays whole, or is an error of its own
            total += ConvInfo(node, entry).count()
        if total > MAX_PLAN_PARTS:
            raise StrategyError(
                f"{entry.place}: the convolutions would be split into more than "
                f"{MAX_PLAN_PARTS:,} parts in all; stream them as a region, which loops"
            )


def _split(node: CNode, entry: SplitStrategy) -> AnfNode:
    key = SplitOpKey.of(node)
    info = OperatorInfoFactory.find(key)
    if info is None:
        raise Refusal(f"no OperatorInfo is registered for {node_type(node)} in {key.dtype}")
    new = info(node, entry).split()
    if new is node or not isinstance(new, AnfNode) or not compatible(node.abstract, new.abstract):
        raise PassError(
            f"{info.__name__}.split must return a new node like {node.name!r}, "
            f"{node.abstract}, or raise Refusal"
        )
    return new


def _new_nodes(manager: FuncGraphManager, root: AnfNode) -> list[CNode]:
    known = manager.node_users
    read = reached(root, lambda n: n.args if isinstance(n, CNode) and n not in known else ())
    return [node for node in read if isinstance(node, CNode) and node not in known]


def _mark(nodes: Iterable[CNode], source: CNode) -> None:
    """Give the nodes of any OperatorInfo the origins and the mark that make a rerun a no-op."""
    for node in nodes:
        node.origins = node.origins or names_of(source)
        node.is_split = True
        if SPLIT_MARK not in node.name:
            node.name += SPLIT_MARK


def _describe(entry: SplitStrategy) -> str:
    if entry.tile:
        how = "into tiles of " + ", ".join(f"{axis} {size}" for axis, size in entry.tile)
    elif len(set(entry.ratio)) == 1:
        how = f"along {entry.axis} into {len(entry.ratio)} part{'s' * (len(entry.ratio) > 1)}"
    else:
        how = f"along {entry.axis} in the ratio {':'.join(map(str, entry.ratio))}"
    return f"{how} on {', '.join(entry.devices)}" if entry.devices else how
