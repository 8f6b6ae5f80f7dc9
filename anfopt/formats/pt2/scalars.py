"""Whole numbers that a module keeps in tensors, such as the stride of an audio codec's layer.

A model that computes its padding from them has, to a tracer, sizes that depend on the data. Made
anew within the trace, they are constants, and fake tensors then know the values that follow.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ...errors import ModelError

_COUNTER = "num_batches_tracked"
"""Of torch's norms. Most models have it, and none reads it in inference."""


class Scalar(NamedTuple):
    """`tensor` is `holder[name]`."""

    holder: dict[str, Any]
    name: str
    tensor: torch.Tensor


def scalars_of(module: nn.Module) -> list[Scalar]:
    """The buffers and attributes of all layers that are one whole number."""
    return [
        Scalar(holder, name, x)
        for layer in module.modules()
        for holder in (layer._buffers, vars(layer))
        for name, x in holder.items()
        if type(x) is torch.Tensor and name != _COUNTER
        if x.dim() == 0 and x.dtype in (torch.int32, torch.int64) and not x.is_meta
    ]


@contextlib.contextmanager
def as_constants(module: nn.Module) -> Iterator[None]:
    """Around an export of `module`. It raises ModelError if the call changes a scalar."""
    scalars = scalars_of(module)
    values = [scalar.tensor.item() for scalar in scalars]
    lent: list[tuple[Scalar, torch.Tensor]] = []

    def lend(*_: Any) -> None:
        for now, value in zip(scalars, values, strict=True):
            constant = torch.tensor(value, dtype=now.tensor.dtype, device=now.tensor.device)
            lent.append((now._replace(tensor=now.holder[now.name]), constant))
            now.holder[now.name] = constant

    def take_back(*_: Any) -> None:
        changed = []
        while lent:
            (holder, name, tensor), constant = lent.pop()
            if holder.get(name) is not constant or constant._version:
                changed.append(name)
            holder[name] = tensor
        if changed:
            raise ModelError(f"the call changes {changed[0]!r}")

    with (
        module.register_forward_pre_hook(lend, prepend=True),
        module.register_forward_hook(take_back, always_call=True),
    ):
        yield
