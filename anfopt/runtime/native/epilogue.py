"""The nodes after a convolution that a native kernel applies before it stores a result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...ir import AnfNode, CNode
from ...ops import Conv, Pointwise
from ..chains import added_to, scalars_of
from .abi import Activation


class Epilogue(NamedTuple):
    """The `length` nodes after a convolution: the addition of `operands`, then an activation.

    A leaky one has a `slope`, or a constant with one for each channel.
    """

    length: int = 0
    operands: tuple[AnfNode, ...] = ()
    activation: Activation = Activation.NONE
    low: float = -math.inf
    high: float = math.inf
    slope: float = 0
    constants: tuple[AnfNode, ...] = ()


def epilogue(chain: Sequence[CNode], is_constant: Callable[[AnfNode], object]) -> Epilogue:
    """How much of a convolution's chain of sole users the kernel can apply."""
    last, *rest = chain
    operands = added_to(last, rest[0]) if rest and isinstance(last.callee, Conv) else ()
    if operands:
        last, *rest = rest
    found = _activation(rest[0], last, is_constant) if rest else None
    return (found or Epilogue())._replace(length=len(operands) + bool(found), operands=operands)


def _activation(
    node: CNode, operand: CNode, is_constant: Callable[[AnfNode], object]
) -> Epilogue | None:
    op = node.callee
    if not isinstance(op, Pointwise) or node.args[0] is not operand:
        return None
    if op.fn == "_prelu_kernel" and is_constant(slopes := node.args[1]):
        sizes = (1,) * (operand.tensor.rank - slopes.tensor.rank) + slopes.tensor.sizes
        if node.abstract == operand.abstract and math.prod(sizes) == sizes[1]:
            return Epilogue(activation=Activation.LEAKY, constants=(slopes,))
    match op.fn, scalars_of(node, operand):
        case "relu", []:
            return Epilogue(activation=Activation.CLAMP, low=0)
        case "relu6", []:
            return Epilogue(activation=Activation.CLAMP, low=0, high=6)
        case "hardtanh" | "clamp", [low, high] if low <= high:
            return Epilogue(activation=Activation.CLAMP, low=low, high=high)
        case "leaky_relu", [] | [_] as given:
            return Epilogue(activation=Activation.LEAKY, slope=given[0] if given else 0.01)
        case "silu", []:
            return Epilogue(activation=Activation.SILU)
        case "hardswish", []:
            return Epilogue(activation=Activation.HARDSWISH)
    return None
