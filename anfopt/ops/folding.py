"""Weights that take the place of a call on constants."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..ir import AnfNode, Weight, weight_of
from ..ir.variables import Recipe, derived, peek


class Folding:
    """`compute`, applied to a list of weights and plain values. It gives a tensor or several."""

    def __init__(self, compute: Recipe, args: Sequence[AnfNode]) -> None:
        self._sources = [weight for arg in args if (weight := weight_of(arg))]
        operands = (Weight if weight_of(arg) else getattr(arg, "value", None) for arg in args)
        self._recipe = Recipe(_result, compute, tuple(operands))

    def value(self) -> Any:
        return self._recipe(*map(peek, self._sources))

    def weights(self, value: Any) -> list[Weight]:
        """A weight for each tensor of `value`, which is what `self.value()` gave."""
        return [
            derived(tensor, Recipe(_item, index, self._recipe), self._sources)
            for index, tensor in enumerate(_tensors(value))
        ]


def _result(compute: Recipe, operands: Sequence[Any], *values: torch.Tensor) -> Any:
    """Among `operands`, the class Weight stands for the next of `values`."""
    rest = iter(values)
    with torch.no_grad():
        return compute([next(rest) if x is Weight else x for x in operands])


def _item(index: int, recipe: Recipe, *values: torch.Tensor) -> torch.Tensor:
    return _tensors(recipe(*values))[index]


def _tensors(value: Any) -> Sequence[torch.Tensor]:
    return value if isinstance(value, tuple | list) else [value]
