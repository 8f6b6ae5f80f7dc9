"""Picks the CPU kernels that compute several nodes in one call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...analysis.storage import Storage
from ...ir import AbstractTensor, AnfNode, CNode, callee_of
from ...ops import (
    Attention,
    BatchNorm,
    Concat,
    ConvBase,
    Loop,
    Moments,
    Normalize,
    Pad,
    Pointwise,
    Resize,
    Slice,
    Upsample,
)
from ...ops.conv import is_finite
from ...ops.pool import PoolBase
from ...target import CPU
from . import onednn, subpixel
from .mending import mended, mended_attention, reads_past_channels
from .native import layers
from .native.convolution import Convolution
from .native.epilogue import Once, epilogue
from .native.launch import Launch
from .native.library import Library, library
from .native.resampling import resampling
from .pieces import Pieces, dissolved, is_move, overwrites, pieces_of

Call = tuple[Callable[..., Any], Sequence[AnfNode]]
Maker = Callable[[list[Pieces]], Launch]

_LONGEST_WAIT = 32
"""A convolution is put off by at most this many calls, to be fused with its user."""

_SLIGHT = 1 << 20
"""The bytes that it may hold meanwhile, beyond those predicted for its result."""

_KEEP_LAYOUT = Pointwise | Normalize | Slice | Concat | PoolBase | Upsample | Pad


class Fuser:
    """`calls` has the call for the last node of each fused group, and None for its other nodes.

    `places` has the nodes that run, in order. `kernels` is "auto", "direct" or "library".
    """

    def __init__(
        self,
        storage: Storage,
        places: Mapping[CNode, str],
        is_constant: Callable[[AnfNode], object],
        once: Once,
        kernels: str,
        is_step: bool,
    ) -> None:
        self.storage, self.is_constant, self.once = storage, is_constant, once
        self.kernels = kernels
        self.position = {node: i for i, node in enumerate(storage.order)}
        self.on_cpu = dict.fromkeys(n for n in storage.order if places.get(n) == "cpu")
        self.calls: dict[CNode, Call | Launch | None] = {}
        # A native call is made last, once it is known which pieces its operands lie in.
        self._native: dict[CNode, tuple[Sequence[AnfNode], Maker]] = {}
        self._readers: dict[CNode, int] = {}
        self._inner_channels: set[AnfNode] = set()
        for node in self.on_cpu:
            op = node.callee
            if isinstance(op, ConvBase):
                self._convolution(node, op)
            elif isinstance(op, Attention) and op.causal:
                self.calls[node] = functools.partial(mended_attention, op), node.args
            elif isinstance(op, PoolBase):
                self._native_pooling(node)
            elif isinstance(op, Moments):
                self._native_moments(node, op)
            elif isinstance(op, Resize | Upsample) and (
                is_step or node.args[0] in self._inner_channels
            ):
                self._native_resampling(node)
            elif (
                isinstance(op, Pointwise | Normalize | BatchNorm)
                and is_step
                and node not in self.calls
            ):
                self._native_elementwise(node)
            keeps = isinstance(op, _KEEP_LAYOUT) and not self._inner_channels.isdisjoint(node.args)
            if keeps or (node in self._readers and not isinstance(op, Moments)):
                self._inner_channels.add(node)
        self._read_pieces()

    def _convolution(self, node: CNode, op: ConvBase) -> None:
        chain, packs = self._chain(node), self._can_pack(node)
        if packs and self._native_convolution(chain):
            return
        packs = packs and onednn.supports(node)
        if reads_past_channels(node) or (packs and subpixel.adds_taps(node)):
            bare = self._library_kernel(node, onednn.Epilogue()) if packs else None
            kernel = op.lower if bare is None else lambda x, *_: bare(x)
            self.calls[node] = functools.partial(mended, op, kernel), node.args
        elif packs:
            after = onednn.epilogue(chain)
            self.calls.update(dict.fromkeys(chain[: after.length]))
            operands = [node.args[0], *after.operands]
            self.calls[chain[after.length]] = self._library_kernel(node, after), operands

    def _can_pack(self, conv: CNode) -> bool:
        """Weights that are not finite are left to torch: times a zero of padding, which torch
        may skip, they would make a NaN."""
        if not all(map(self.is_constant, conv.args[1:])) or conv.tensor.dtype == torch.float64:
            return False
        return bool(self.once(is_finite, conv.args[1:2], is_finite, True))

    def _library_kernel(self, conv: CNode, after: onednn.Epilogue) -> Callable[..., Any]:
        return onednn.convolution(conv, after, lambda k, f: self.once(k, conv.args[1:], f, True))

    def _library_for(self, *values: AnfNode) -> Library | None:
        wanted = self.kernels != "library" and all(map(layers.suits, values))
        return library() if wanted else None

    def _native_convolution(self, chain: list[CNode]) -> bool:
        node, op = chain[0], chain[0].callee
        assert isinstance(op, ConvBase)
        found = self._library_for(node, node.args[0])
        if found is None or not subpixel.suits(node):
            return False
        conv, winograd = Convolution(node, found), self.kernels == "auto"
        # All steps share one packed weight: the first shape that it meets decides its layout.
        key = op.type_name, op.stride, op.dilation, op.groups, conv.axes, winograd
        choice = self.once(key, node.args[1:2], lambda w: conv.choose_for(w, winograd), True)
        if choice is None:
            return False
        after = epilogue(node, chain[1:], self.is_constant)
        make = functools.partial(conv.launch, choice, after=after, once=self.once)
        self._add_native(chain[: after.length + 1], [node.args[0], *after.operands], make)
        return True

    def _native_pooling(self, node: CNode) -> None:
        if (found := self._library_for(node, *node.args)) and layers.can_pool(node, found.machine):
            self._add_native([node], node.args, lambda given: layers.pooling(node, found, *given))

    def _native_moments(self, node: CNode, op: Moments) -> None:
        (x,) = node.args
        if x in self._inner_channels and (found := self._library_for(x)):
            spatial = sorted(op.axes) == list(range(2, x.tensor.rank))
            if spatial and x.tensor.sizes[1] >= found.machine.lanes:
                self._add_native([node], [x], lambda given: layers.moments(found, *given))

    def _native_elementwise(self, node: CNode) -> None:
        """A norm or an activation of a strip, unless torch would do the latter in place."""
        x, found = node.args[0], self._library_for(node, node.args[0])
        if not found or x.abstract != node.abstract or x.tensor.sizes[1] < found.machine.lanes:
            return
        chain = self._chain(node)
        if isinstance(node.callee, Pointwise):
            index = self.storage.overwritten(node)
            in_place = index is not None and not isinstance(callee_of(node.args[index]), Concat)
            after = epilogue(x, chain, self.is_constant)
            length = 0 if in_place or x not in self._inner_channels else after.length
        else:
            after = epilogue(node, chain[1:], self.is_constant)
            length = after.length + 1 if self._has_channel_terms(node) else 0
        if length:
            make = functools.partial(layers.elementwise, node, found, after=after, once=self.once)
            self._add_native(chain[:length], [x, *after.operands], make)

    def _has_channel_terms(self, norm: CNode) -> bool:
        if isinstance(norm.callee, BatchNorm):
            return all(map(self.is_constant, norm.args[1:]))
        batch, channels, *size = norm.tensor.sizes
        terms = AbstractTensor(norm.tensor.dtype, (batch, channels, *[1] * len(size), 3))
        return norm.args[1].abstract == terms

    def _native_resampling(self, node: CNode) -> None:
        found = self._library_for(node, *node.args)
        if found and node.tensor.sizes[1] >= found.machine.lanes:
            chain = self._chain(node)
            after = epilogue(node, chain[1:], self.is_constant)
            make = functools.partial(resampling, node, found, after=after, once=self.once)
            self._add_native(chain[: after.length + 1], [*node.args, *after.operands], make)

    def _add_native(self, chain: list[CNode], operands: Sequence[AnfNode], make: Maker) -> None:
        self.calls.update(dict.fromkeys(chain))
        self._readers.update(dict.fromkeys(chain, self.position[chain[-1]]))
        self._native[chain[-1]] = operands, make

    def _read_pieces(self) -> None:
        """Native kernels read through slices and concatenations, and make those that must be."""
        if not self._native or not (found := library()):
            return
        moves = {n for n in self.on_cpu if is_move(n) and all(map(layers.suits, (n, *n.args)))}
        joins = {n for n in moves & self._inner_channels if isinstance(n.callee, Concat)}
        through = dissolved(self.storage, moves, self._readers, joins)
        self.calls.update(dict.fromkeys(through))
        for node, (operands, make) in self._native.items():
            self.calls[node] = make([pieces_of(operand, through) for operand in operands])
        for node in moves - through:
            if node in joins or not through.isdisjoint(node.args):
                self.calls[node] = layers.joining(found, pieces_of(node, through, opened=True))

    def _chain(self, node: CNode) -> list[CNode]:
        """A node, and the sole users after it that it could wait for."""
        chain = [node]
        while len(chain) < 3 and len(users := self.storage.users[chain[-1]]) == 1:
            if users[0] in self.calls or users[0] not in self.on_cpu:
                break
            if not self._can_wait(chain, users[0]):
                break
            chain.append(users[0])
        return chain

    def _can_wait(self, chain: Sequence[CNode], user: CNode) -> bool:
        """Whether the operands of `chain` are still intact when `user` runs, and can be held until
        then in the memory that is predicted for its result."""
        storage = self.storage
        read = {arg for node in chain for arg in node.args}  # no buffer with a view is overwritten
        first, end = self.position[chain[-1]] + 1, self.position[user]
        if end - first > _LONGEST_WAIT:
            return False
        held = sum(a.abstract.nbytes for a in read - {*chain} if not self.is_constant(a))
        lean = held <= CPU.cost.footprint(chain[-1].abstract.nbytes) + _SLIGHT
        return all(
            (lean or is_move(node))
            and not isinstance(node.callee, Loop)
            and read.isdisjoint(overwrites(storage, node))
            for node in storage.order[first:end]
        )
