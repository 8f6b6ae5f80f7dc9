"""The nodes that a native kernel applies before it stores a result."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ....ir import AnfNode, CNode, callee_of
from ....ops import ConvTranspose, Pointwise
from ...weights import Weights
from ..chains import added_to, scalars_of
from .abi import Activation
from .packing import in_panels


class Epilogue(NamedTuple):
    """The `length` nodes after a kernel's own: the addition of `operands`, then an activation.

    A leaky one has a `slope`, or a constant with one for each channel.
    """

    length: int = 0
    operands: tuple[AnfNode, ...] = ()
    activation: Activation = Activation.NONE
    low: float = -math.inf
    high: float = math.inf
    slope: float = 0
    constants: tuple[AnfNode, ...] = ()

    def fields(
        self,
        weights: Weights,
        layout: Hashable,
        channels: int,
        by_lane: Callable[[torch.Tensor], Any],
    ) -> dict[str, Any]:
        """Those of abi.Layer. `by_lane` puts a value for each channel in the kernel's `layout`."""

        def slopes(*given: torch.Tensor) -> Any:
            each = (
                given[0] if given else torch.tensor(self.slope, dtype=torch.float32, device="cpu")
            )
            return by_lane(each.reshape(-1).expand(channels))

        found = {"activation": self.activation, "low": self.low, "high": self.high}
        if self.activation is Activation.LEAKY:
            found["slopes"] = weights.made((layout, channels, self.slope), self.constants, slopes)
        return found

    def fields_in_order(self, weights: Weights, channels: int, lanes: int) -> dict[str, Any]:
        """For a kernel that has no panels."""
        return self.fields(weights, lanes, channels, lambda values: in_panels(values, 1, lanes))


def epilogue(last: AnfNode, rest: Sequence[CNode], weights: Weights) -> Epilogue:
    """How much a kernel that makes `last` can apply of the chain of its users."""
    adds = rest and not isinstance(callee_of(last), ConvTranspose)
    operands = added_to(last, rest[0]) if adds else ()
    if operands:
        last, *rest = rest
    found = _activation(rest[0], last, weights) if rest else None
    return (found or Epilogue())._replace(length=len(operands) + bool(found), operands=operands)


def _activation(node: CNode, operand: AnfNode, weights: Weights) -> Epilogue | None:
    op = node.callee
    if not isinstance(op, Pointwise) or node.args[0] is not operand:
        return None
    if op.fn == "_prelu_kernel" and weights.is_constant(slopes := node.args[1]):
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
