"""The nodes that a native kernel applies before it stores a result."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ....ir import AbstractTensor, AnfNode, CNode, ValueNode, callee_of
from ....ops import ConvTranspose, Permute, Pointwise
from ...weights import Weights
from ..chains import scalars_of
from ..pieces import Order, is_move
from .abi import Activation
from .packing import in_panels

PerChannel = AnfNode | float
"""A constant with a value for each channel, or one for all."""

_COMBINING = Pointwise("add"), Pointwise("mul")
_PLAIN = {
    name: Activation[name.upper()]
    for name in ("silu", "hardswish", "sigmoid", "tanh", "mish", "hardsigmoid", "square")
}


class Epilogue(NamedTuple):
    """The `length` nodes after a kernel's own, of which the last has this `order`.

    They add or subtract `shifts`, multiply or divide by `scales`, add `offsets`, add a tensor or
    multiply by it, and apply an activation; the last two in either order. Permutations between them
    only change how the result is looked at.
    """

    order: Order
    length: int = 0
    shifts: PerChannel | None = None
    subtracts: bool = False
    scales: PerChannel | None = None
    divides: bool = False
    offsets: PerChannel | None = None
    added: tuple[tuple[AnfNode, Order], ...] = ()
    adds_last: bool = False
    multiplies: bool = False
    activation: Activation = Activation.NONE
    low: float = -math.inf
    high: float = math.inf
    slopes: PerChannel | None = None

    def fields(
        self,
        weights: Weights,
        layout: Hashable,
        channels: int,
        by_lane: Callable[[torch.Tensor], Any],
    ) -> dict[str, Any]:
        """Those of abi.Layer. `by_lane` puts a value for each channel in the kernel's `layout`."""

        def packed(values: PerChannel, sign: int) -> Any:
            def spread(each: Any = values) -> Any:
                each = torch.as_tensor(each, dtype=torch.float32, device="cpu")
                return by_lane(sign * each.reshape(-1).expand(channels))

            if isinstance(values, AnfNode):
                return weights.made((layout, channels, sign), [values], spread)
            return weights.made((layout, channels, sign, values.hex()), [], spread)

        affine = {"shifts": self.shifts, "scales": self.scales, "offsets": self.offsets}
        is_affine = any(each is not None for each in affine.values()) or self.multiplies
        vectors = affine | {"slopes": self.slopes}
        found = {
            name: packed(values, -1 if name == "shifts" and self.subtracts else 1)
            for name, values in vectors.items()
            if values is not None
        }
        return found | {
            "activation": self.activation,
            "low": self.low,
            "high": self.high,
            "adds_last": self.adds_last,
            "multiplies": self.multiplies,
            "divides": self.divides,
            "is_long": is_affine or self.adds_last or self.activation > Activation.LEAKY,
        }

    def fields_in_order(self, weights: Weights, channels: int, lanes: int) -> dict[str, Any]:
        """For a kernel that has no panels. Few channels are repeated to fill a vector."""
        times = max(lanes // channels, 1)
        return self.fields(weights, lanes, channels, lambda x: in_panels(x.repeat(times), 1, lanes))


def epilogue(last: AnfNode, order: Order, rest: Sequence[CNode], weights: Weights) -> Epilogue:
    """How much a kernel that makes `last`, in this `order`, can apply of the chain of its users."""
    found, is_spread = Epilogue(order), isinstance(callee_of(last), ConvTranspose)
    for length, node in enumerate(rest, 1):
        op = node.callee
        if is_spread and (isinstance(op, Permute) or _other(node, last, order[1], weights)):
            break
        if isinstance(op, Permute):
            order = tuple(axis if axis < 0 else op.order.index(axis) for axis in order)
        elif longer := _extended(found._replace(order=order, length=length), node, last, weights):
            found = longer
        else:
            break
        last = node
    return found


def channel_term(
    fn: str, node: CNode, operand: AnfNode, axis: int, weights: Weights
) -> PerChannel | None:
    """What `node` combines each channel of `operand` with, if it does that by the function `fn`."""
    others = [arg for arg in node.args if arg is not operand]
    if node.callee != Pointwise(fn) or len(others) != 1 or node.abstract != operand.abstract:
        return None
    (other,) = others
    if fn in ("sub", "div") and node.args[0] is not operand:
        return None
    return _per_channel(other, operand, axis, weights)


def _per_channel(
    other: AnfNode, operand: AnfNode, axis: int, weights: Weights
) -> PerChannel | None:
    if isinstance(other, ValueNode):
        return float(other.value) if isinstance(other.value, int | float) else None
    if not weights.is_constant(other):
        return None
    sizes = (1,) * (operand.tensor.rank - other.tensor.rank) + other.tensor.sizes
    return other if math.prod(sizes) == sizes[axis] else None


def _other(node: CNode, operand: AnfNode, axis: int, weights: Weights) -> AnfNode | None:
    """The tensor that `node` adds to `operand` or multiplies it by. It has all of the channels, but
    one that is computed may be broadcast along other axes, as a gate of each channel is."""
    others = [arg for arg in node.args if arg is not operand]
    if node.callee not in _COMBINING or len(others) != 1 or node.abstract != operand.abstract:
        return None
    (other,), like = others, operand.tensor
    if other.abstract == like:
        return other
    given = other.abstract
    if not isinstance(given, AbstractTensor) or weights.is_constant(other) or not given.is_static:
        return None
    is_alike = (given.dtype, given.rank) == (like.dtype, like.rank)
    if not is_alike or (isinstance(other, CNode) and is_move(other)):  # no piece can be broadcast
        return None
    return other if given.sizes[axis] == like.sizes[axis] else None


def _more_affine(so_far: Epilogue, node: CNode, last: AnfNode, weights: Weights) -> Epilogue | None:
    """With the shifts, scales or offsets that `node` applies, if they come in that order."""
    axis = so_far.order[1]
    terms = {fn: channel_term(fn, node, last, axis, weights) for fn in ("add", "sub", "mul", "div")}
    fn, term = next(((fn, term) for fn, term in terms.items() if term is not None), ("", None))
    if so_far.scales is not None:
        return so_far._replace(offsets=term) if fn == "add" and so_far.offsets is None else None
    if fn in ("mul", "div"):
        return so_far._replace(scales=term, divides=fn == "div")
    if fn and so_far.shifts is None:
        return so_far._replace(shifts=term, subtracts=fn == "sub")
    if node.callee != Pointwise("addcmul") or node.abstract != last.abstract:
        return None
    others = [node.args[0], *(arg for arg in node.args[1:] if arg is not last)]
    match [_per_channel(other, last, axis, weights) for other in others]:
        case [offsets, scales] if len(node.args) == 3 and None not in (offsets, scales):
            return so_far._replace(scales=scales, offsets=offsets)
    return None


def _extended(so_far: Epilogue, node: CNode, last: AnfNode, weights: Weights) -> Epilogue | None:
    axis, is_active = so_far.order[1], so_far.activation is not Activation.NONE
    if not (is_active or so_far.added) and (longer := _more_affine(so_far, node, last, weights)):
        return longer
    if not so_far.added and (other := _other(node, last, axis, weights)):
        added, multiplies = ((other, so_far.order),), node.callee == Pointwise("mul")
        return so_far._replace(added=added, adds_last=is_active, multiplies=multiplies)
    if is_active or not isinstance(node.callee, Pointwise) or node.args[0] is not last:
        return None
    if (slopes := channel_term("_prelu_kernel", node, last, axis, weights)) is not None:
        return so_far._replace(activation=Activation.LEAKY, slopes=slopes)
    return _activated(so_far, node.callee, scalars_of(node, last))


def _activated(so_far: Epilogue, op: Pointwise, scalars: list[float] | None) -> Epilogue | None:
    match op.fn, scalars:
        case "relu", []:
            return so_far._replace(activation=Activation.CLAMP, low=0)
        case "relu6", []:
            return so_far._replace(activation=Activation.CLAMP, low=0, high=6)
        case "hardtanh" | "clamp", [low, high] if low <= high:
            return so_far._replace(activation=Activation.CLAMP, low=low, high=high)
        case "leaky_relu", [] | [_] as given:
            return so_far._replace(activation=Activation.LEAKY, slopes=given[0] if given else 0.01)
        case "elu", [] | [_] | [_, 1] | [_, 1, 1] as given:
            return so_far._replace(activation=Activation.ELU, slopes=given[0] if given else 1.0)
        case "pow", [2]:
            return so_far._replace(activation=Activation.SQUARE)
        case "gelu", []:
            is_tanh = dict(op.options).get("approximate") == "tanh"
            return so_far._replace(activation=Activation.TANH_GELU if is_tanh else Activation.GELU)
        case fn, [] if fn in _PLAIN:
            return so_far._replace(activation=_PLAIN[fn])
    return None
