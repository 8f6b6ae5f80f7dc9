"""What torch reserves of a GPU beside the bytes that are alive."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable

from ..ir import CNode, graph_of
from ..ops import Foreign, Linear, MatMul
from ..ops.attention import Attention
from ..target import Target

_SMALL = 1 << 20
"""The allocator has a pool of its own for buffers up to this size."""

_CUBLAS = 32 << 20
"""The workspace that torch takes at a stream's first matrix product, and keeps."""

_PRODUCTS = ("mm", "matmul", "linear", "einsum", "tensordot", "attention", "linalg", "cdist")
_RECURRENT = ("lstm", "gru", "rnn", "transformer")


class Segment:
    """Where whole tensors lie in the one segment that a streamed call cuts its memory from.

    Each takes the smallest gap that holds it, as with torch's allocator, or else goes on top.
    """

    def __init__(self) -> None:
        self._spans: dict[Hashable, tuple[int, int]] = {}
        self._vacated: list[tuple[int, int]] = []

    def take(self, key: Hashable, size: int) -> None:
        if size > _SMALL:
            same = [span for span in self._vacated if span[1] - span[0] == size]
            gaps = [(end - start, start) for start, end in self._gaps() if end - start >= size]
            start = same[0][0] if same else min(gaps)[1] if gaps else self._top()
            self._spans[key] = start, start + size
            self._vacated = [span for span in self._vacated if span not in same[:1]]

    def give(self, key: Hashable) -> None:
        self._spans.pop(key, None)

    def vacate(self, key: Hashable) -> None:
        """The next tensor of its size is written over it."""
        if key in self._spans:
            self._vacated.append(self._spans.pop(key))

    def wasted(self, extra: float) -> float:
        """What the gaps add to the live bytes, while a kernel or a step takes `extra` of those."""
        sizes = [end - start for start, end in self._gaps()]
        return sum(sizes) - (extra if extra <= max(sizes, default=0) else 0)

    def wasted_at_least(self, free: float) -> float:
        """How much of so many `free` bytes lies outside the largest piece of them."""
        sizes = [end - start for start, end in self._gaps()]
        return min(sum(sizes), free - max(sizes)) if 0 < sum(sizes) <= free else sum(sizes)

    def _top(self) -> int:
        return max((end for _, end in (*self._spans.values(), *self._vacated)), default=0)

    def _gaps(self) -> list[tuple[int, int]]:
        spans = [(0, 0), *sorted((*self._spans.values(), *self._vacated))]
        return [(a[1], b[0]) for a, b in itertools.pairwise(spans) if a[1] < b[0]]


def library_bytes(nodes: Iterable[CNode], target: Target) -> int:
    """What libraries take once and keep: a GPU's for these nodes, or those of files."""
    if target.files and target.parks_on_disk:
        return target.files.held
    return _CUBLAS if target.writes_to_places and any(map(_multiplies_matrices, nodes)) else 0


def _multiplies_matrices(node: CNode) -> bool:
    if isinstance(op := node.callee, Foreign):
        return any(word in op.base_name for word in (*_PRODUCTS, *_RECURRENT))
    called = filter(None, map(graph_of, node.inputs))
    inner = (each for graph in called for each in graph.cnodes())
    return isinstance(op, Linear | MatMul | Attention) or any(map(_multiplies_matrices, inner))
