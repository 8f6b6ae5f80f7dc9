"""What kernels make of constants: copies on a device, packed layouts, facts about the values."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import attrs
import torch

from ..ir import AnfNode, CNode, weight_of
from ..ops import Cast, Concat, Dequantize, Op, Permute, Reshape, Slice
from .buffers import filters_last


@attrs.frozen
class _Made:
    value: Any


class Store(weakref.WeakValueDictionary[Hashable, _Made]):
    """What modules have made of their weights, for as long as one of them uses it.

    Modules may share a store if none of them has seen another value in the same Weight.
    """


class Weights:
    """The constants of one module. Each thing is made of them once, unless `store` has it."""

    def __init__(self, store: Store | None = None) -> None:
        self.choices: dict[Hashable, Any] = {}
        """The layouts that this module's kernels have agreed on."""
        self._store = Store() if store is None else store
        self._used: dict[Hashable, _Made] = {}
        self._moved: dict[AnfNode, Hashable] = {}
        self._storages: set[torch.UntypedStorage] = set()

    def add(self, order: Iterable[CNode]) -> None:
        """Take those of a graph's nodes for constants that only rearrange or cast constants."""
        for node in order:
            if isinstance(node.callee, Slice | Permute | Reshape | Cast | Concat | Dequantize):
                keys = [self.key(arg) for arg in node.args]
                if all(keys):
                    self._moved[node] = (node.callee, *keys)

    def key(self, node: AnfNode) -> Hashable:
        """What identifies a constant tensor across graphs; None for any other node."""
        return weight_of(node) or self._moved.get(node)

    def is_constant(self, node: AnfNode) -> bool:
        return self.key(node) is not None

    def placed(
        self, node: AnfNode, place: torch.device, inner_channels: bool = False
    ) -> torch.Tensor:
        dense = filters_last if inner_channels else torch.Tensor.contiguous
        tensor: torch.Tensor = self._once(
            (place, inner_channels, self.key(node)), lambda: dense(_loaded(node)).to(place)
        )
        self._storages.add(tensor.untyped_storage())
        return tensor

    def made(self, how: Hashable, nodes: Sequence[AnfNode], make: Callable[..., Any]) -> Any:
        """What `make` gives for the values of `nodes`, in host memory. `how` stands for all else
        that decides it."""
        key = how, *map(self.key, nodes)
        return self._once(key, lambda: make(*(_loaded(node).cpu() for node in nodes)))

    def has_made(self, how: Hashable, nodes: Sequence[AnfNode]) -> bool:
        return (how, *map(self.key, nodes)) in self._store

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` lies in a constant that the programs read on every call."""
        return tensor.untyped_storage() in self._storages

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        made = self._used[key] = self._store[key] = self._store.get(key) or _Made(make())
        return made.value


def _loaded(node: AnfNode) -> torch.Tensor:
    if weight := weight_of(node):
        return weight.load()
    assert isinstance(node, CNode) and isinstance(node.callee, Op)
    result: torch.Tensor = node.callee.lower(*map(_loaded, node.args))
    return result
