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
from anfopt.ops import Cast, ConvBase, Expand, Moments, Pointwise
from anfopt.ops.composite import COMPOSITE_TYPE, FUSED, is_sum, space_of
from anfopt.ops.formulas import is_storable
from anfopt.origins import names_of
from anfopt.passbase import Pass, PassContext, register_pass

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
        for graph, device in open_graphs(manager.root, context.device).items():
            for node in graph.cnodes():
                if isinstance(node.callee, Moments) and self._gathers(node, device, context):
                    changed |= manager.replace(node, moments_as_sums(node))
        for graph, device in open_graphs(manager.root, context.device).items():
            order = graph.cnodes()
            for group in groups(order, self._kinds(order, device, context)):
                if _gains(group, group[-1].device or device):
                    _fuse(manager, group)
                    detail = ", ".join(node.type_name for node in group)
                    self.note(context, group[-1].name, "fused", detail)
                    changed = True
        return changed

    def _gathers(self, node: CNode, device: str, context: PassContext) -> bool:
        x = node.args[0]
        if not is_storable(x):
            reason = "its shape is not fixed, or is empty"
        elif self.norms is not None:
            reason = "" if self.norms else "norms is false"
        elif (node.device or device) != "cpu":
            reason = "fused statistics have not been measured on this device; set norms=true"
        elif x.tensor.numel * node.tensor.dtype.itemsize < CPU_LEAST_BYTES:
            reason = f"fused statistics are slower below {CPU_LEAST_BYTES} bytes"
        else:
            reason = ""
        if reason:
            self.note(context, node.name, "refused", reason)
        return not reason

    def _kinds(
        self, order: Sequence[CNode], device: str, context: PassContext
    ) -> dict[CNode, tuple[Hashable, ...]]:
        """Only nodes of one shape and device share a kernel, and none moves past an effect."""
        kinds: dict[CNode, tuple[Hashable, ...]] = {}
        effects = 0
        for node in order:
            effects += not is_pure(node)
            shape, op = space_of(node), node.callee
            if isinstance(op, Expand) and node.abstract == node.args[0].abstract:
                continue
            # One kernel for the additions of a CIN split would hold all of its parts at once.
            if shape and not adds_parts(node):
                kinds[node] = shape, node.device or device, effects
            elif not shape and (is_sum(node) or isinstance(op, Pointwise | Cast)):
                if not all(getattr(n.abstract, "is_static", True) for n in (node, *node.args)):
                    self.note(context, node.name, "refused", "its shape is not fixed")
                elif node.tensor.numel > 1:
                    reason = f"no kernel computes {node.type_name} with these types and arguments"
                    self.note(context, node.name, "refused", reason)
        return kinds


def _gains(group: Sequence[CNode], device: str) -> bool:
    """A lone sum is a kernel too, so that it can be made atomic."""
    if any(map(is_sum, group)):
        return True
    count = sum(not isinstance(node.callee, Expand) for node in group)
    # On the CPU a convolution applies an addition and an activation itself.
    follows = any(isinstance(callee_of(arg), ConvBase) for arg in group[0].args)
    return count > (2 if follows and device == "cpu" else 1)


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
        inner[node] = CNode(node.callee, args, name=node.name, origins=node.origins)
    results = [inner[node] for node in outputs]
    output = results[0] if len(results) == 1 else CNode(MakeTuple(), results)
    graph = FuncGraph("fused", parameters.values(), output, {COMPOSITE_TYPE: FUSED})
    origins = tuple(dict.fromkeys(name for node in (last, *group) for name in names_of(node)))
    call = CNode(graph, parameters, name=f"Fused_{last.name}", origins=origins, device=last.device)
    call.serial = last.serial
    for index, node in enumerate(outputs):
        manager.replace(node, call if len(outputs) == 1 else node.like(TupleGetItem(index), [call]))
