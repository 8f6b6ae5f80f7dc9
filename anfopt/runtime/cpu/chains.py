"""What kernels ask about the nodes that follow a convolution."""

from __future__ import annotations

from ...ir import AnfNode, CNode, ValueNode
from ...ops import Pointwise


def added_to(operand: AnfNode, node: CNode) -> tuple[AnfNode, ...]:
    """The tensor of the same shape that `node` adds to `operand`, if that is what it does."""
    others = tuple(arg for arg in node.args if arg is not operand)
    alike = [arg.abstract for arg in others] == [operand.abstract]
    return others if alike and node.callee == Pointwise("add") else ()


def scalars_of(node: CNode, operand: AnfNode) -> list[float] | None:
    """The other arguments of a call that takes `operand` and then only numbers."""
    first, *rest = node.args
    values = [arg.value if isinstance(arg, ValueNode) else None for arg in rest]
    scalars = [float(value) for value in values if isinstance(value, int | float)]
    fits = first is operand and node.abstract == operand.abstract and len(scalars) == len(rest)
    return scalars if fits else None
