"""What torch reserves of a GPU beside the bytes that are alive."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from ..ir import AbstractTensor, AnfNode, CNode, FuncGraph, graph_of, remembered
from ..ops import Foreign, Linear, MatMul
from ..ops.attention import Attention
from ..ops.loop import holds_loop
from ..target import Target
from .files import is_streamed
from .layout import UNIT, Layout, lay_out, needs_without_gaps, rounded
from .ledger import SMALL, Block, Ledger, streamed_outputs
from .storage import Storage, allocates, is_parked

SEGMENT = 20 << 20
"""The allocator takes this much for any request of 1 to 10 MiB."""

_CUBLAS = 32 << 20
"""The workspace that torch takes at a stream's first matrix product, and keeps."""

_PRODUCTS = ("mm", "matmul", "linear", "einsum", "tensordot", "attention", "linalg", "cdist")
_RECURRENT = ("lstm", "gru", "rnn", "transformer")

_SHARES = (0, 1 / 16, 1 / 8, 1 / 2, 1)
"""A kernel's scratch is a bound, of which it may take any share."""


def segment_for(size: int) -> int:
    """What the allocator takes of the device for a buffer that nothing in its cache can hold."""
    return SEGMENT if size < SEGMENT // 2 else rounded(size)


def reserved(ledger: Ledger, graph: FuncGraph, outputs_given: bool) -> list[int]:
    """The bytes that a call has reserved of the GPU at each kernel, but for its libraries."""
    if not holds_loop(graph):
        cached = (_Cache().after_calls(ledger.blocks, ledger.extras, each) for each in _SHARES)
        live = needs_without_gaps(ledger.blocks, ledger.extras)
        apart = max(cached) - max(live) + _small_bytes(graph)
        return [size + apart for size in live]
    given = streamed_outputs(ledger.storage) if outputs_given else {}
    apart = _small_bytes(graph) + output_bytes(y for y in ledger.storage.outputs if y not in given)
    return [size + apart for size in streamed_layout(ledger, outputs_given)[0].needs]


def streamed_layout(ledger: Ledger, outputs_given: bool) -> tuple[Layout, dict[Block, int]]:
    """That of a streamed call's segment, and the blocks that lie in outputs instead, with their
    places among those. Loops write outputs outside it, and until then others may borrow them."""
    places = streamed_outputs(ledger.storage)
    outputs = {b: places[n] for b in ledger.blocks for n in b.nodes if n in places}
    inside = [block for block in ledger.blocks if block not in outputs]
    lent: dict[Block, int] = {}
    for block in () if outputs_given else sorted(inside, key=lambda b: (-b.size, b.first - b.last)):
        first = block.nodes[0]
        if is_streamed(first) and not is_parked(first):
            for output, place in outputs.items():
                is_free = not any(block.meets(other) for other in lent if lent[other] == place)
                if is_free and block.size <= output.size and block.last < output.first:
                    lent.setdefault(block, place)
    layout = lay_out([block for block in inside if block not in lent], ledger.extras)
    return layout._replace(needs=[max(need, SEGMENT // 2) for need in layout.needs]), lent


def output_bytes(outputs: Iterable[AnfNode]) -> int:
    """Those of a streamed call lie outside its segment, which they would keep from the next."""
    here = (y for y in outputs if isinstance(y, CNode) and not is_parked(y))
    return sum(segment_for(y.abstract.nbytes) for y in here if y.abstract.nbytes > SMALL)


def _small_bytes(graph: FuncGraph) -> int:
    """The pool of small buffers, which may be a third empty."""
    return rounded(3 * _small_peak(graph) // 2) + UNIT


@remembered
def _small_peak(graph: FuncGraph) -> int:
    def size(node: AnfNode) -> int:
        is_small = isinstance(node.abstract, AbstractTensor) and node.abstract.nbytes <= SMALL
        return node.abstract.nbytes if is_small else 0

    storage, freed = Storage(graph), collections.Counter[CNode]()
    live = peak = sum(map(size, graph.parameters))
    for node in storage.order:
        if allocates(node):
            live += size(node)
            freed[storage.last[node]] += size(node)
        bodies = filter(None, map(graph_of, node.inputs))
        peak = max(peak, live + max(map(_small_peak, bodies), default=0))
        live -= freed[node]
    return peak


class _Cache:
    """Torch's pool of large buffers. A request takes the smallest free range that holds it, or
    else a new segment. Segments are never joined or given back."""

    def __init__(self) -> None:
        self._reserved, self._segments = 0, 0
        self._free: dict[int, int] = {}
        """The ends of the free ranges, by their starts."""

    def after_calls(self, blocks: Sequence[Block], extras: Sequence[int], share: float) -> int:
        """Later calls cut the segments of the first in other ways, and may need more."""
        born, dying = collections.defaultdict(list), collections.defaultdict(list)
        for block in blocks:
            born[block.first].append(block)
            dying[min(block.last, len(extras) - 1)].append(block)
        for _ in range(3):
            spans = {}
            for time, extra in enumerate(extras):
                spans.update({block: self._take(block.size) for block in born[time]})
                if (scratch := int(share * extra)) > SMALL:
                    self._give(*self._take(scratch))
                for block in dying[time]:
                    self._give(*spans[block])
        return self._reserved

    def _take(self, size: int) -> tuple[int, int]:
        size += -size % 512
        fits = [(end - start, start) for start, end in self._free.items() if end - start >= size]
        start = min(fits)[1] if fits else self._reserved + self._segments  # a byte parts two
        if not fits:
            self._free[start] = start + segment_for(size)
            self._reserved, self._segments = self._reserved + segment_for(size), self._segments + 1
        end = self._free.pop(start)
        if end - start - size > SMALL:
            self._free[start + size], end = end, start + size
        return start, end

    def _give(self, start: int, end: int) -> None:
        start = next((first for first, last in self._free.items() if last == start), start)
        self._free[start] = self._free.pop(end, end)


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
