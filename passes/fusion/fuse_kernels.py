"""Groups pointwise nodes and the sums of their results into composites."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import ClassVar

import attrs

from anfopt.editor import is_pure
from anfopt.ir import (
    AnfNode,
    CNode,
    FuncGraph,
    FuncGraphManager,
    MakeTuple,
    Parameter,
    TupleGetItem,
    ValueNode,
    callee_of,
)
from anfopt.ir.origins import names_of
from anfopt.ops import Cast, ConvBase, Expand, Moments, Pointwise
from anfopt.ops.composite import COMPOSITE_TYPE, FUSED, is_sum, space_of
from anfopt.ops.formulas import is_storable
from anfopt.passbase import Pass, PassContext, register_pass
from anfopt.target import Target

from .grouping import groups
from .moments import moments_as_sums
from .scope import CPU_LEAST_BYTES, adds_parts, open_graphs


@register_pass
@attrs.frozen
class FuseKernels(Pass):
    """Group pointwise operators, broadcasts, casts and sums into kernels."""

    name: ClassVar[str] = "fuse_kernels"

    norms: bool | None = None
    """Gather the statistics of norms in a kernel; by default, where that has measured faster."""

    def run(self, manager: FuncGraphManager, context: PassContext) -> bool:
        changed = False
        for graph, target in open_graphs(manager.root, context.target).items():
            for node in graph.cnodes():
                if isinstance(node.callee, Moments) and self._gathers(node, target, context):
                    changed |= manager.replace(node, moments_as_sums(node))
        for graph, target in open_graphs(manager.root, context.target).items():
            for node in graph.cnodes():
                if reason := _obstacle(node):
                    self.note(context, node.name, "refused", reason)
            # Nodes that one round leaves alone may find each other in the next.
            while found := _worthwhile(graph.cnodes(), target):
                for group in found:
                    _fuse(manager, group)
                    detail = ", ".join(node.type_name for node in group)
                    self.note(context, group[-1].name, "fused", detail)
                    changed = True
        return changed

    def _gathers(self, node: CNode, target: Target, context: PassContext) -> bool:
        x = node.args[0]
        if not is_storable(x):
            reason = "its shape is not fixed, or is empty"
        elif self.norms is not None:
            reason = "" if self.norms else "norms is false"
        elif not target.on(node.device).fuses_in_blocks:
            reason = "fused statistics have not been measured on this device; set norms=true"
        elif x.tensor.numel * node.tensor.dtype.itemsize < CPU_LEAST_BYTES:
            reason = f"fused statistics are slower below {CPU_LEAST_BYTES} bytes"
        else:
            reason = ""
        if reason:
            self.note(context, node.name, "refused", reason)
        return not reason


def _obstacle(node: CNode) -> str | None:
    """Why an operator of a family that kernels hold cannot be in one."""
    if not (is_sum(node) or isinstance(node.callee, Pointwise | Cast)) or space_of(node):
        return None
    if not all(getattr(each.abstract, "is_static", True) for each in (node, *node.args)):
        return "its shape is not fixed"
    if node.tensor.numel <= 1:
        return None
    return f"no kernel computes {node.type_name} with these types and arguments"


def _worthwhile(order: Sequence[CNode], target: Target) -> list[list[CNode]]:
    """Only nodes of one shape and device share a kernel, and none moves past an effect."""
    kinds: dict[CNode, tuple[Hashable, ...]] = {}
    effects = 0
    for node in order:
        effects += not is_pure(node)
        is_idle = isinstance(node.callee, Expand) and node.abstract == node.args[0].abstract
        # One kernel for the additions of a CIN split would hold all of its parts at once.
        if (shape := space_of(node)) and not is_idle and not adds_parts(node):
            kinds[node] = shape, node.device or target.device, effects
    return [group for group in groups(order, kinds) if _gains(group, target.on(group[-1].device))]


def _gains(group: Sequence[CNode], target: Target) -> bool:
    """A lone sum is a kernel too, so that it can be made atomic."""
    if any(map(is_sum, group)):
        return True
    count = sum(not isinstance(node.callee, Expand) for node in group)
    # A convolution may apply an addition and an activation itself.
    follows = any(isinstance(callee_of(arg), ConvBase) for arg in group[0].args)
    return count > (2 if follows and target.has_own_convolutions else 1)


def _fuse(manager: FuncGraphManager, group: Sequence[CNode]) -> None:
    members, last = set(group), group[-1]
    parameters: dict[AnfNode, Parameter] = {}
    inner: dict[AnfNode, AnfNode] = {}
    # A broadcast that is read outside stays there as well: it is a view, and costs nothing.
    outputs = [
        node
        for node in group
        if not isinstance(node.callee, Expand) and not members.issuperset(manager.users(node))
    ]
    needed = set(outputs)
    for node in reversed(group):
        needed.update(members.intersection(node.args) if node in needed else ())
    for node in filter(needed.__contains__, group):
        for arg in node.args:
            if arg not in inner and not isinstance(arg, ValueNode):
                inner[arg] = parameters[arg] = Parameter(f"x{len(parameters)}", arg.abstract)
        args = [inner.get(arg, arg) for arg in node.args]
        inner[node] = copy = node.like(node.callee, args)
        copy.device = None
    results = [inner[node] for node in outputs]
    output = results[0] if len(results) == 1 else CNode(MakeTuple(), results)
    graph = FuncGraph("fused", parameters.values(), output, {COMPOSITE_TYPE: FUSED})
    origins = tuple(dict.fromkeys(name for node in (last, *group) for name in names_of(node)))
    call = CNode(graph, parameters, name=f"Fused_{last.name}", origins=origins, device=last.device)
    call.serial, call.is_split = last.serial, last.is_split
    for index, node in enumerate(outputs):
        manager.replace(node, call if len(outputs) == 1 else node.like(TupleGetItem(index), [call]))
