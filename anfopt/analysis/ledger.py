"""The lives of the large buffers that one call takes on a GPU, for those who lay them out."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterator, Sequence

import attrs

from ..ir import AnfNode, CNode, TupleGetItem
from ..ops import Loop, Slice
from .norms import norm_kernels
from .places import output_places
from .storage import Storage, is_parked

SMALL = 1 << 20
"""Torch's allocator has a pool of its own for buffers up to this size."""


@attrs.define(eq=False)
class Block:
    """A buffer, which holds the values of `nodes` in turn. Times count the kernels."""

    size: int
    first: int
    last: float
    nodes: list[AnfNode]

    def meets(self, other: Block) -> bool:
        return self.first <= other.last and other.first <= self.last


class Ledger:
    """`extras` has the GPU's nodes in order, with the bytes that each takes and frees again.
    `size_of` gives the bytes that a node allocates for its result."""

    def __init__(
        self, storage: Storage, extras: Sequence[tuple[CNode, int]], size_of: Callable[[CNode], int]
    ) -> None:
        self.storage, self.extras = storage, [extra for _, extra in extras]
        self.blocks: list[Block] = []
        self._of: dict[AnfNode, Block] = {}
        self._position = {node: index for index, node in enumerate(storage.order)}
        self._ran = [self._position[node] for node, _ in extras]
        if self._ran[1:] and self._ran[-1] <= self._ran[-2]:  # an output is copied at the end
            self._ran[-1], extras = len(storage.order), extras[:-1]
        writers = {place.chain[0] for place in output_places(storage)}
        norms = {step: each.node for each in norm_kernels(storage) for step in each.activation}
        for time, (node, _) in enumerate(extras):
            if isinstance(node.callee, Loop):
                self._loop(node, node.callee, time)
                continue
            for arg in () if isinstance(node.callee, Slice) else filter(is_parked, node.args):
                if arg.abstract.nbytes > SMALL:  # its copy lives on until its last use
                    self.extras[time] = max(self.extras[time] - arg.abstract.nbytes, 0)
                    self._take(arg, arg.abstract.nbytes, time, arg)
            spent = None if (index := storage.overwritten(node)) is None else node.args[index]
            if node in writers and spent in self._of:  # which of the two depends on the layout
                self._of[spent].last, spent = math.inf, None
            self._take(node, size_of(node), time, norms.get(node, spent))

    def _loop(self, node: CNode, loop: Loop, time: int) -> None:
        sources = node.args[loop.body_count :]
        within = {index: sources[source] for index, source in self.storage.recycled(node).items()}
        for index, item in items_of(node, self.storage):
            if index not in loop.host:
                self._take(item, item.abstract.nbytes, time, within.get(index), node)
                within[index] = item

    def _take(
        self, node: AnfNode, size: int, time: int, within: AnfNode | None, *holders: AnfNode
    ) -> None:
        """The buffer lives for as long as the node, its items or its `holders` are read."""
        if size <= SMALL:
            return
        if within is None or (block := self._of.get(within)) is None:
            self.blocks.append(block := Block(size, time, time, []))
        self._of[node] = block
        block.nodes.append(node)
        for value in (node, *holders, *(item for _, item in items_of(node, self.storage))):
            position = self._position.get(self.storage.last[value])
            last = math.inf if position is None else bisect.bisect(self._ran, position) - 1
            block.last = max(block.last, last)


def items_of(node: AnfNode, storage: Storage) -> Iterator[tuple[int, CNode]]:
    """The items of a tuple that are read, and their numbers."""
    for user in storage.users.get(node, ()):
        if isinstance(user.callee, TupleGetItem):
            yield user.callee.index, user


def streamed_outputs(storage: Storage) -> dict[AnfNode, int]:
    """The large outputs that loops write on their device, and their places among all."""
    return {
        item: storage.outputs[item]
        for node in storage.order
        if isinstance(node.callee, Loop)
        for index, item in items_of(node, storage)
        if item in storage.outputs
        and index not in node.callee.host
        and item.tensor.is_static
        and item.abstract.nbytes > SMALL
    }
