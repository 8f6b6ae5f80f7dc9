"""Turns long sums into atomic adds to a zeroed buffer."""

from __future__ import annotations

from typing import ClassVar, Literal

import attrs

from anfopt.ir import AnfNode, CNode, FuncGraph, FuncGraphManager
from anfopt.ops import Refusal
from anfopt.ops.atomic import assignments
from anfopt.ops.composite import COMPOSITE_TYPE, FUSED, is_sum
from anfopt.ops.formulas import is_storable
from anfopt.passbase import Pass, PassContext, register_pass
from anfopt.target import Target

from .checkers import AtomicAddChecker
from .inserter import insert_for_parts, insert_for_sums
from .scope import adds_parts, open_graphs

_TARGETS = (None, "gpu", "ascend", "cpu")


@register_pass
@attrs.frozen
class AtomicAddClean(Pass):
    """Let fused kernels add their long sums atomically, into a zeroed buffer."""

    name: ClassVar[str] = "atomic_add_clean"

    target: Literal["gpu", "ascend", "cpu"] | None = attrs.field(
        default=None, validator=attrs.validators.in_(_TARGETS)
    )
    """Whose rule picks the sums; by default, that of each kernel's device."""

    cin: bool = False
    """Also add the parts of a CIN split atomically."""

    single_sum_only: bool = False
    """Leave a kernel with several sums as it is, as MindSpore does."""

    def run(self, manager: FuncGraphManager, context: PassContext) -> bool:
        changed = False
        for graph, target in open_graphs(manager.root, context.target).items():
            chains: dict[AnfNode, list[CNode]] = {}
            for node in graph.cnodes():
                callee = node.callee
                if isinstance(callee, FuncGraph) and callee.attrs.get(COMPOSITE_TYPE) == FUSED:
                    if any(map(is_sum, callee.cnodes())) and not assignments(callee):
                        changed |= self._sums(manager, context, node, graph, target)
                elif is_sum(node):
                    reason = "the sum is in no kernel: run fuse_kernels first, with fixed shapes"
                    self.note(context, node.name, "refused", reason)
                elif adds_parts(node):
                    continues = len(manager.node_users[node.args[0]]) == 1
                    chains[node] = chains.pop(node.args[0], []) if continues else []
                    chains[node].append(node)
            for adds in chains.values():
                changed |= self._parts(manager, context, adds)
        return changed

    def _sums(
        self,
        manager: FuncGraphManager,
        context: PassContext,
        call: CNode,
        caller: FuncGraph,
        target: Target,
    ) -> bool:
        rule = self.target or target.on(call.device).processor
        try:
            sums = AtomicAddChecker.of(rule).check(manager, call, caller)
            if self.single_sum_only and len(sums) > 1:
                raise Refusal(f"it has {len(sums)} sums, and single_sum_only is set")
        except Refusal as refusal:
            self.note(context, call.name, "refused", str(refusal))
            return False
        insert_for_sums(manager, call, sums)
        self.note(context, call.name, "atomic", f"sums: {len(sums)}, by the rule for {rule}")
        return True

    def _parts(self, manager: FuncGraphManager, context: PassContext, adds: list[CNode]) -> bool:
        last = adds[-1]
        if not self.cin:
            reason = "atomic adds of CIN parts have not measured faster; set cin=true to use them"
        elif not is_storable(last):
            reason = "its shape is not fixed, or is empty"
        elif any(arg.abstract != last.abstract for add in adds for arg in add.args):
            reason = "its parts differ in shape or type"
        else:
            insert_for_parts(manager, adds)
            self.note(context, last.name, "atomic", f"CIN parts: {len(adds) + 1}")
            return True
        self.note(context, last.name, "refused", reason)
        return False
