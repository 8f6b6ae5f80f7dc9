"""Weights that take the place of a call on constants."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..ir import AnfNode, Weight, weight_of
from ..ir.variables import derived, peek


class Folding:
    """`compute`, applied to weights and plain values. It gives a tensor or several."""

    def __init__(self, compute: Callable[[list[Any]], Any], args: Sequence[AnfNode]) -> None:
        self._compute = compute
        self._operands = [weight_of(arg) or getattr(arg, "value", None) for arg in args]
        self._sources = [each for each in self._operands if isinstance(each, Weight)]

    def value(self) -> Any:
        return self._result(*map(peek, self._sources))

    def weights(self, value: Any) -> list[Weight]:
        """A weight for each tensor of `value`, which is what `self.value()` gave."""
        return [
            derived(tensor, functools.partial(self._item, index), self._sources)
            for index, tensor in enumerate(_tensors(value))
        ]

    def _result(self, *values: torch.Tensor) -> Any:
        rest = iter(values)
        with torch.no_grad():
            return self._compute(
                [next(rest) if isinstance(x, Weight) else x for x in self._operands]
            )

    def _item(self, index: int, *values: torch.Tensor) -> torch.Tensor:
        return _tensors(self._result(*values))[index]


def _tensors(value: Any) -> Sequence[torch.Tensor]:
    return value if isinstance(value, tuple | list) else [value]
