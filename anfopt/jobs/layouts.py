"""What the axes of a model's inputs mean, told from its graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..ir import AbstractTensor, CNode, Dim, FuncGraph
from ..ops import ConvBase, Loop, Resize, Upsample
from ..ops.pool import PoolBase
from .grids import Followed, follow, steps_of

FEW = 4
"""An extent of at most this looks like the channels of a picture."""


class Layout(NamedTuple):
    """The axes of one input of a model, by their meaning."""

    dims: tuple[Dim, ...]
    spatial: tuple[int, ...]
    channel: int | None = None
    batch: int | None = None

    @classmethod
    def of(cls, dims: Sequence[Dim], spatial: Sequence[int]) -> Layout:
        """Of two other axes, the batch comes first. A lone one is a batch if it is dynamic."""
        others = [axis for axis in range(len(dims)) if axis not in spatial]
        if len(others) == 2:
            return cls(tuple(dims), tuple(spatial), others[1], others[0])
        if len(others) != 1:
            return cls(tuple(dims), tuple(spatial))
        if isinstance(dims[others[0]], int):
            return cls(tuple(dims), tuple(spatial), others[0])
        return cls(tuple(dims), tuple(spatial), None, others[0])

    @classmethod
    def guessed(cls, dims: Sequence[Dim], count: int) -> Layout:
        """With `count` spatial axes, for a model in which no window slides."""
        rank = len(dims)
        first = max(rank - count, 0)
        few = [isinstance(n, int) and n <= FEW for n in dims]
        is_last = count > 1 and first > 0 and few[-1] and not few[first - 1]
        return cls.of(dims, range(first - is_last, rank - is_last))

    @property
    def channels(self) -> int | None:
        """None where any number will do."""
        count = 1 if self.channel is None else self.dims[self.channel]
        return count if isinstance(count, int) else None


def sliding_axes(graph: FuncGraph) -> dict[str, tuple[int, ...]]:
    """For each input of a fixed graph, the axes along which the first window slides over it."""
    tensors = [p for p in graph.parameters if isinstance(p.abstract, AbstractTensor)]
    found: dict[str, tuple[int, ...]] = {}
    _note_windows(graph, follow(graph, {p.name: range(p.tensor.rank) for p in tensors}), found)
    return found


def _note_windows(graph: FuncGraph, followed: Followed, found: dict[str, tuple[int, ...]]) -> None:
    for node in graph.cnodes():
        if isinstance(node.callee, Loop):
            for _, body, inner in steps_of(node, followed):
                _note_windows(body, inner, found)
        elif count := _window_rank(node):
            first = node.tensor.rank - count
            places = [p for axis, p in followed.get(node.args[0], [{}])[0].items() if axis >= first]
            for name in {place.input for place in places}:
                found.setdefault(name, tuple(sorted({p.axis for p in places if p.input == name})))


def _window_rank(node: CNode) -> int:
    if isinstance(op := node.callee, ConvBase | PoolBase):
        return len(op.stride)
    return node.tensor.rank - 2 if isinstance(op, Resize | Upsample) else 0
