"""Picks the CPU kernels that compute several nodes in one call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from ..ir import AnfNode, CNode
from ..ops import Concat, ConvBase, Loop, Normalize, Pad, Pointwise, Slice, Upsample
from ..ops.pool import PoolBase
from ..storage import Storage
from . import heap, onednn, subpixel
from .native import layers
from .native.call import on_heap
from .native.epilogue import epilogue
from .native.library import Library, library
from .pieces import Pieces, dissolved, is_move, pieces_of

Call = tuple[Callable[..., Any], Sequence[AnfNode]]

_LONGEST_WAIT = 32
"""A convolution is put off by at most this many calls, to be fused with its user."""

_KEEP_LAYOUT = Pointwise | Normalize | Slice | Concat | PoolBase | Upsample | Pad


class Fuser:
    """`calls` has the call for the last node of each fused group, and None for its other nodes.

    `places` has the nodes that run, in order. `kernels` is "auto", "direct" or "library". Kernels
    that are right only for finite numbers are picked if `finite`, and set `assumed_finite`.
    """

    def __init__(
        self,
        storage: Storage,
        places: Mapping[CNode, str],
        is_constant: Callable[[AnfNode], object],
        once: layers.Once,
        kernels: str,
        finite: bool,
    ) -> None:
        self.storage, self.is_constant, self.once = storage, is_constant, once
        self.kernels, self.finite, self.assumed_finite = kernels, finite, False
        self.position = {node: i for i, node in enumerate(storage.order)}
        self.on_cpu = dict.fromkeys(n for n in storage.order if places.get(n) == "cpu")
        self.calls: dict[CNode, Call | None] = {}
        # A native call is made last, once it is known which pieces its operands lie in.
        self._native: dict[CNode, tuple[Sequence[AnfNode], Callable[[list[Pieces]], Call]]] = {}
        self._readers: dict[CNode, int] = {}
        for node in self.on_cpu:
            if isinstance(node.callee, ConvBase) and all(map(is_constant, node.args[1:])):
                chain = self._chain(node)
                if not self._native_convolution(chain) and onednn.supports(node):
                    self._library_convolution(chain)
            elif isinstance(node.callee, PoolBase) and (found := self._library_for(node)):
                self._native_pooling(node, found)
        self._read_pieces()

    def _library_for(self, node: CNode) -> Library | None:
        wanted = self.kernels != "library" and layers.suits(node) and layers.suits(node.args[0])
        return library() if wanted else None

    def _native_convolution(self, chain: list[CNode]) -> bool:
        node, op = chain[0], chain[0].callee
        assert isinstance(op, ConvBase)
        found = self._library_for(node)
        if found is None or not subpixel.suits(node):
            return False
        conv, winograd = layers.Convolution(node, found), self.finite and self.kernels == "auto"
        # All steps share one packed weight: the first shape that it meets decides its layout.
        key = type(op), op.stride, op.dilation, op.groups, winograd
        choice = self.once(key, node.args[1:2], lambda: conv.choose(winograd), False)
        if choice is None or not self._may_assume(conv.needs_finite(choice)):
            return False
        after = epilogue(chain, self.is_constant)
        make = functools.partial(conv.call, choice, after=after, once=self.once)
        self._add_native(chain[: after.length + 1], [node.args[0], *after.operands], make)
        return True

    def _native_pooling(self, node: CNode, found: Library) -> None:
        def make(operands: list[Pieces]) -> Call:
            call = layers.pooling(node, found, *operands)
            return call, call.sources

        if layers.can_pool(node, found.machine):
            self._add_native([node], node.args, make)

    def _add_native(
        self, chain: list[CNode], operands: Sequence[AnfNode], make: Callable[[list[Pieces]], Call]
    ) -> None:
        self.calls.update(dict.fromkeys(chain))
        self._readers.update(dict.fromkeys(chain, self.position[chain[-1]]))
        self._native[chain[-1]] = operands, make

    def _library_convolution(self, chain: list[CNode]) -> None:
        node, after = chain[0], onednn.epilogue(chain, self.finite)
        if self._may_assume(after.needs_finite or subpixel.adds_taps(node)):
            kernel = onednn.convolution(node, after, lambda k, f: self.once(k, node.args[1:], f, True))
            self.calls.update(dict.fromkeys(chain[: after.length]))
            self.calls[chain[after.length]] = kernel, [node.args[0], *after.operands]

    def _may_assume(self, finite: bool) -> bool:
        self.assumed_finite |= finite and self.finite
        return self.finite or not finite

    def _read_pieces(self) -> None:
        """Native kernels read through slices and concatenations, and make those that must be."""
        moves, inner_channels = set[CNode](), set[AnfNode]()
        for node in self.on_cpu if self._native else ():
            kept = isinstance(node.callee, _KEEP_LAYOUT) and not inner_channels.isdisjoint(node.args)
            if kept or node in self._native:
                inner_channels.add(node)
            if is_move(node) and layers.suits(node):
                if all(map(layers.suits, node.args)):
                    moves.add(node)
        joins = {n for n in moves & inner_channels if isinstance(n.callee, Concat)}
        readers = self._readers | {node: self.position[node] for node in joins}
        through = dissolved(self.storage, moves, readers)
        self.calls.update(dict.fromkeys(through))
        for node, (operands, make) in self._native.items():
            self.calls[node] = make([pieces_of(operand, through) for operand in operands])
        for node in moves - through:
            if node in joins or not through.isdisjoint(node.args):
                found = library()
                assert found is not None
                allocate = heap.empty_off_heap if len(node.args) == 1 else on_heap
                call = layers.joining(found, pieces_of(node, through, opened=True), allocate)
                self.calls[node] = call, call.sources

    def _chain(self, node: CNode) -> list[CNode]:
        """A convolution, and the sole users after it that it could wait for."""
        chain = [node]
        while len(chain) < 3 and len(users := self.storage.users[chain[-1]]) == 1:
            if users[0] in self.calls or users[0] not in self.on_cpu:
                break
            if not self._can_wait(chain, users[0]):
                break
            chain.append(users[0])
        return chain

    def _can_wait(self, chain: Sequence[CNode], user: CNode) -> bool:
        """Whether the operands of `chain` are still intact when `user` runs."""
        storage = self.storage
        read = {arg for node in chain for arg in node.args}  # no buffer with a view is overwritten
        between = range(self.position[chain[-1]] + 1, self.position[user])
        return len(between) <= _LONGEST_WAIT and not any(
            isinstance(node.callee, Loop)
            or ((index := storage.overwritten(node)) is not None and node.args[index] in read)
            for node in map(storage.order.__getitem__, between)
        )
