"""Norms over the channels of each pixel, as one operator or as models spell them out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ....ir import AnfNode, CNode, ValueNode, callee_of
from ....ops import Expand, LayerNorm, Pointwise, Reduce
from ....ops.lanes import RMSNorm
from ...weights import Weights
from ..chains import Chains
from ..pieces import Pieces
from .abi import Kind
from .epilogue import Epilogue, channel_term
from .launch import Launch
from .layers import by_element, is_plain
from .library import FEWEST_LANES, Library


class Norm(NamedTuple):
    """The nodes of `chain` make `x / max(sqrt(mean(x * x) + epsilon), floor) * gain` along `axis`,
    where x is the `operand`, less its mean if the norm `centres`. The first of the `constants`, if
    any, then multiplies each channel, and the second is added."""

    chain: Sequence[CNode]
    operand: AnfNode
    axis: int
    centres: bool
    epsilon: float
    floor: float = 0
    gain: float = 1
    constants: Sequence[AnfNode] = ()

    def with_terms(self, rest: Sequence[CNode], weights: Weights) -> Norm:
        """With the constants that it lacks, as far as the chain of its users has them."""
        norm = self
        for fn, node in zip(("mul", "add")[len(self.constants) :], rest, strict=False):
            term = channel_term(fn, node, norm.chain[-1], self.axis, weights)
            if not isinstance(term, AnfNode):
                break
            norm = norm._replace(chain=[*norm.chain, node], constants=[*norm.constants, term])
        return norm

    def launch(
        self, library: Library, weights: Weights, after: Epilogue, operands: Sequence[Pieces]
    ) -> Launch:
        channels, lanes = operands[0].sizes[1], library.machine.lanes

        def packed(*given: torch.Tensor) -> dict[str, torch.Tensor]:
            plain = (torch.full((1,), n, dtype=torch.float32, device="cpu") for n in (1, 0))
            weight, bias = (
                F.pad(each.reshape(-1).expand(channels).float(), (0, -channels % lanes))
                for each in (*given, *list(plain)[len(given) :])
            )
            return {"weights": weight * self.gain, "bias": bias.contiguous()}

        fields = after.fields_in_order(weights, channels, lanes)
        fields |= weights.made((Kind.NORM, channels, lanes, self.gain), self.constants, packed)
        fields |= {"centres": self.centres, "epsilon": self.epsilon, "floor": self.floor}
        return by_element(Kind.NORM, library, operands, **fields)


def ending(node: CNode, chains: Chains) -> Norm | None:
    """The norm that ends at this node, if the kernel can compute it."""
    if not isinstance(op := node.callee, LayerNorm | RMSNorm | Pointwise) or not is_plain(node):
        return None
    if isinstance(op, Pointwise):
        norm = _spelled(node)
        norm = norm and norm._replace(chain=chains.joined(norm.chain))
    else:
        x, *constants = node.args
        epsilon = torch.finfo(torch.float32).eps if op.eps is None else op.eps
        centres, axis = isinstance(op, LayerNorm), x.tensor.rank - 1
        norm = Norm([node] * (op.count == 1), x, axis, centres, epsilon, constants=constants)
    fits = norm and norm.chain and 2 <= node.tensor.rank <= 5
    return norm if norm and fits and node.tensor.sizes[norm.axis] >= FEWEST_LANES else None


class _Walk:
    """Goes back from a value through first operands, and notes the nodes that it passes."""

    def __init__(self, at: AnfNode) -> None:
        self.at, self.passed = at, list[CNode]()

    def over(self, fits: object) -> bool:
        if fits:
            assert isinstance(self.at, CNode)
            self.passed.append(self.at)
            self.at = self.at.args[0]
        return bool(fits)

    def over_number(self, fn: str) -> float | None:
        """The second operand of `fn`, if the value is made so and that is a number."""
        other = _operands(self.at, fn)[1:]
        value = other[0].value if len(other) == 1 and isinstance(other[0], ValueNode) else None
        return float(value) if isinstance(value, int | float) and self.over(True) else None

    def over_sum(self) -> tuple[int, float] | None:
        """The axis along which the value is a sum, and what the sum is divided by."""
        op = callee_of(self.at)
        if not isinstance(op, Reduce) or op.kind not in ("sum", "mean") or len(op.axes) != 1:
            return None
        (axis,) = op.axes
        self.over(True)
        count = self.at.tensor.sizes[axis] if is_plain(self.at) else math.nan
        return axis, op.divisor or (count if op.kind == "mean" else 1)


def _operands(node: AnfNode, fn: str) -> Sequence[AnfNode]:
    return node.args if isinstance(node, CNode) and node.callee == Pointwise(fn) else ()


def _spelled(node: CNode) -> Norm | None:
    """x over a root of the sum of its squares, or times the reciprocal of that."""
    x, scale = _operands(node, "div") or _operands(node, "mul") or (node, node)
    if x is scale or x.abstract != node.abstract:
        return None
    back, divides = _Walk(scale), node.callee == Pointwise("div")
    back.over(isinstance(callee_of(scale), Expand))
    floor = back.over_number("clamp_min") if divides else None
    if not back.over(_operands(back.at, "sqrt" if divides else "rsqrt")):
        return None
    epsilon, summed = back.over_number("add"), back.over_sum()
    is_square = _operands(back.at, "square") or list(_operands(back.at, "mul")) == [x, x]
    if not summed or not (back.over(is_square) or back.over_number("pow") == 2) or back.at is not x:
        return None
    axis, divisor = summed
    share = divisor / x.tensor.sizes[axis]  # of what is under the root, the mean is this much
    chain, centred = [node, *back.passed], _centred(x, axis)
    operand = centred[0].args[0] if centred else x
    terms = (epsilon or 0) * share, (floor or 0) * share**0.5, share**0.5
    return Norm([*chain, *centred], operand, axis, bool(centred), *terms)


def _centred(node: AnfNode, axis: int) -> list[CNode]:
    """The subtraction and the mean, if the value is another less its mean along `axis`."""
    if not isinstance(node, CNode) or not _operands(node, "sub"):
        return []
    x, back = node.args[0], _Walk(node.args[1])
    is_mean = back.over_sum() == (axis, node.tensor.sizes[axis]) and back.at is x
    return [node, *back.passed] if is_mean and x.abstract == node.abstract else []
