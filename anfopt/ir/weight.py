"""Stored tensors."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .abstract import AbstractTensor


class Weight:
    """A frozen tensor whose shape and dtype are known without loading it.

    Weights compare by identity: one Weight is stored once, however many nodes read it.
    """

    __slots__ = ("__weakref__", "abstract", "load")

    def __init__(self, abstract: AbstractTensor, load: Callable[[], torch.Tensor]) -> None:
        self.abstract = abstract
        self.load = load

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Weight:
        data = tensor.detach()
        return cls(AbstractTensor.of(data), lambda: data)
