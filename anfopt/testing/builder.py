"""The state of a random graph while it is drawn."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from hypothesis import strategies as st

from ..ir import AnfNode, CNode, Parameter, Primitive, ValueNode

T = TypeVar("T")


class Builder:
    """Draws choices, weights and nodes. `tensors` are the activations that a layer may read.

    Every choice is made by `integer(least, most)`. Layers multiply the channels that they draw by
    `width`.
    """

    def __init__(self, integer: Callable[[int, int], int], width: int = 1) -> None:
        self.integer, self.width = integer, width
        self.tensors: list[AnfNode] = []
        self._generator = torch.Generator().manual_seed(0)
        self._weights: dict[tuple[object, ...], Parameter] = {}
        self._count = 0

    @classmethod
    def drawing(cls, draw: st.DrawFn, width: int = 1) -> Builder:
        """One whose choices Hypothesis makes, and so can shrink."""
        return cls(lambda least, most: draw(st.integers(least, most)), width)

    def pick(self, options: Sequence[T]) -> T:
        """One of the options; a failing example shrinks towards the first."""
        return options[self.integer(0, len(options) - 1)]

    def order(self, count: int) -> tuple[int, ...]:
        """The numbers below `count`, shuffled."""
        left = list(range(count))
        return tuple(left.pop(self.integer(0, len(left) - 1)) for _ in range(count))

    def chance(self, one_in: int = 2) -> bool:
        return self.integer(1, one_in) == one_in

    def add(self, op: Primitive, *args: Any) -> CNode:
        """A call with an origin of its own. Arguments that are not nodes become constants."""
        operands = [arg if isinstance(arg, AnfNode) else ValueNode(arg) for arg in args]
        return CNode(op, operands, origins=(self.name(op.type_name.lower()),))

    def weight(
        self, like: AnfNode, shape: Sequence[int], fan_in: int = 0, positive: bool = False
    ) -> Parameter:
        """A weight of the dtype of `like`; at times one that an earlier layer reads.

        With `fan_in` it is a filter that keeps the scale of its input. Without, its magnitudes
        lie between 0.5 and 1.5.
        """
        dtype = like.tensor.dtype
        kind = (dtype, tuple(shape), fan_in, positive)
        if kind in self._weights and self.chance(3):
            return self._weights[kind]
        noise = torch.randn(shape, generator=self._generator, dtype=torch.float64)
        if fan_in:
            values = noise / math.sqrt(fan_in)
        else:
            values = torch.rand(shape, generator=self._generator, dtype=torch.float64) + 0.5
            values = values if positive else values.copysign(noise)
        self._weights[kind] = Parameter.weight(self.name("w"), values.to(dtype))
        return self._weights[kind]

    def name(self, stem: str) -> str:
        """One that no other node has."""
        self._count += 1
        return f"{stem}_{self._count}"
