"""Where the fusion passes work."""

from __future__ import annotations

from anfopt.editor import called_by
from anfopt.ir import CNode, FuncGraph, callee_of
from anfopt.ops import ConvBase, Loop, Pointwise
from anfopt.ops.composite import COMPOSITE_TYPE
from anfopt.target import Target

_ADD = Pointwise("add")

CPU_LEAST_BYTES = 32 << 20
"""From this size of an intermediate on, summing block by block measures faster on the CPU."""


def open_graphs(root: FuncGraph, target: Target) -> dict[FuncGraph, Target]:
    """The root, the steps of its loops and its ordinary callees, with the target of each.

    Their calls are numbered in execution order, so that a new call that takes the serial of an
    old one takes its place in that order, and nothing lives longer than it did.
    """
    found, stack = {root: target}, [root]
    while stack:
        graph = stack.pop()
        order = graph.cnodes()
        for node, serial in zip(order, sorted(node.serial for node in order), strict=True):
            node.serial = serial
            for called in called_by(node) if isinstance(node.callee, Loop | FuncGraph) else ():
                if called not in found and COMPOSITE_TYPE not in called.attrs:
                    found[called] = found[graph].on(node.device)
                    stack.append(called)
    return found


def adds_parts(node: CNode) -> bool:
    """Whether it joins the parts of a CIN split: it adds a piece of its own origin to a sum."""
    if node.callee != _ADD or not node.is_split:
        return False
    total, part = map(callee_of, node.args)
    return (
        isinstance(part, ConvBase)
        and (isinstance(total, ConvBase) or total == _ADD)
        and all(isinstance(x, CNode) and x.origins[:1] == node.origins[:1] for x in node.args)
    )
