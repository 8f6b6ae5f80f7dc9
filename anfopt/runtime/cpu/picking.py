"""Picks the nodes that get a native or a oneDNN kernel, and what each kernel takes along."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...ir import AbstractTensor, AnfNode, CNode, callee_of
from ...ops import (
    Attention,
    BatchNorm,
    Border,
    Concat,
    ConvBase,
    Linear,
    MatMul,
    Moments,
    Normalize,
    Pad,
    PixelShuffle,
    PixelUnshuffle,
    Pointwise,
    Reduce,
    Resize,
    Upsample,
)
from ...ops.conv import is_finite
from ...ops.pool import PoolBase
from ..device import Device, Kernel, Scope
from ..layouts import inner_axis, wanted_inner
from . import onednn, subpixel
from .chains import Chains
from .mending import mended, mended_attention, reads_past_channels
from .native import attention, copies, layers, norms
from .native.convolution import Convolution, as_convolution
from .native.epilogue import epilogue
from .native.launch import Launch
from .native.library import FEWEST_LANES, Library, library
from .pieces import Order, Pieces, in_order, with_channels
from .placing import has_pool, is_in_turn, suits_block

_WIDE = 8
"""Channels."""

_FEWEST_ROWS = 8
"""A product of fewer rows only waits for its weights, and is not worth a packed copy of them."""


class Native(NamedTuple):
    """A kernel for the nodes of `chain`, to be made from the pieces of its `operands`. They and the
    result each have their order."""

    chain: Sequence[CNode]
    operands: Sequence[tuple[AnfNode, Order]]
    make: Callable[[list[Pieces]], Launch]
    order: Order


class Picker:
    """`kernels` and `native` have each kernel at the last node that it computes. `kernels` also has
    None for the nodes that are left with no kernel of their own."""

    def __init__(self, nodes: Sequence[CNode], cpu: Device, scope: Scope) -> None:
        self.nodes, self._cpu, self._scope, self._weights = nodes, cpu, scope, scope.weights
        self.kernels: dict[CNode, Kernel | None] = {}
        self.native: dict[CNode, Native] = {}
        given = (x for x in (*scope.storage.parameters, *nodes) if x in scope.handed_on)
        self.inner = {x: scope.handed_on[x] for x in given}
        """For the values that come of native kernels, the axis of channels, which is innermost."""
        self._wanted = wanted_inner(nodes)
        self._chains = Chains(nodes, scope)
        for node in nodes:  # first, since it takes in nodes that stand before its own
            self._attention(node)
        self._norms = {
            norm.chain[0]: norm for node in nodes if (norm := norms.ending(node, self._chains))
        }
        for node in nodes:
            if node not in self.kernels:
                self._pick(node)
            if node not in self.kernels and (axis := inner_axis(node, self.inner)) is not None:
                self.inner[node] = axis
        if self._is_wide:  # any layout is right for the rows that it only joins or keeps
            joins = (n for n in nodes if isinstance(n.callee, Concat | Border) and layers.suits(n))
            self.inner = dict.fromkeys(joins, 1) | self.inner

    def _pick(self, node: CNode) -> None:
        if node in self._norms and self._norm(self._norms[node]):
            return
        is_step = self._scope.role == "step"
        is_channels_last = bool(node.args) and self.inner.get(node.args[0]) == 1
        match op := node.callee:
            case ConvBase():
                self._convolution(node, op)
            case Linear() | MatMul():
                self._product(node)
            case Attention() if op.causal:
                self._take([node], functools.partial(mended_attention, op), node.args)
            case PoolBase() if layers.suits(node.args[0]) and layers.can_pool(node):
                self._pooling(node)
            case Moments() if is_channels_last:
                self._reduction(node, op, layers.moments)
            case Reduce(kind="sum" | "mean") if is_channels_last and layers.is_single(node):
                if layers.is_single(node.args[0]):
                    self._reduction(node, op, functools.partial(layers.sums, node))
            case PixelShuffle() | PixelUnshuffle() if self._takes_few_channels(node.args[0]):
                self._shuffle(node)
            case Resize() | Upsample() if is_step or is_channels_last:
                self._layer(node, layers.resampling)
            case Pad() if is_step and is_channels_last and layers.is_zero_padding(node):
                self._layer(node, layers.padding)
            case Pointwise():
                self._pointwise(node)
            case Normalize() | BatchNorm() if layers.suits(node) and (
                is_step or self._may_copy(node)
            ):
                if node.abstract == node.args[0].abstract and self._has_channel_terms(node):
                    self._layer(node, layers.elementwise)

    def _convolution(self, node: CNode, op: ConvBase) -> None:
        packs = self._can_pack(node)
        if packs and self._native_convolution(node):
            return
        packs = packs and onednn.supports(node)
        if reads_past_channels(node) or (packs and subpixel.adds_taps(node)):
            bare = onednn.convolution(node, onednn.Epilogue(), self._weights) if packs else None
            kernel = op.lower if bare is None else lambda x, *_: bare(x)
            self._take([node], functools.partial(mended, op, kernel), node.args)
        elif packs:
            after = onednn.epilogue(chain := self._chains.of(node))
            run = onednn.convolution(node, after, self._weights)
            self._take(chain[: after.length + 1], run, [node.args[0], *after.operands])

    def _can_pack(self, conv: CNode) -> bool:
        """Weights that are not finite are left to torch: times a zero of padding, which torch
        may skip, they would make a NaN."""
        constant = all(map(self._weights.is_constant, conv.args[1:]))
        if not constant or conv.tensor.dtype == torch.float64:
            return False
        return bool(self._weights.made(is_finite, conv.args[1:2], is_finite))

    def _native_convolution(self, node: CNode) -> bool:
        if not subpixel.suits(node) or not (found := self.library(node.args[0], node)):
            return False
        return self._convolve(node, Convolution(node, found, self._weights), _as_it_is(node))

    def _product(self, node: CNode) -> None:
        """With a constant matrix, it is a convolution of one tap."""
        x, matrix, *_ = node.args
        if not all(map(layers.is_plain, node.args)) or not 2 <= x.tensor.rank <= 5:
            return
        rows = x.tensor.numel // x.tensor.sizes[-1]
        if matrix.tensor.rank == 2 and rows >= _FEWEST_ROWS and self._can_pack(node):
            order = with_channels(x.tensor.rank - 1, x.tensor.rank)
            if found := self.library():
                conv = as_convolution(node, in_order(x.tensor.sizes, order), self._weights)
                self._convolve(node, Convolution(conv, found, self._weights), order)

    def _convolve(self, node: CNode, conv: Convolution, order: Order) -> bool:
        if choice := conv.agreed(winograd=self._scope.kernels == "auto"):
            make = functools.partial(conv.launch, choice)
            self._take_with_epilogue([node], node.args[0], order, make)
        return choice is not None

    def _attention(self, node: CNode) -> None:
        attended = None if node in self.kernels else attention.starting(node, self._chains)
        if attended and (found := self.library()):
            last = attended.chain[-1]
            users = self._scope.storage.users[last]
            make = functools.partial(attended.launch, found, self._weights, users)
            self._take_native(Native(attended.chain, [], lambda _: make(), _as_it_is(last)))
            self.inner[last] = last.tensor.rank - 1

    def _norm(self, norm: norms.Norm) -> bool:
        x, rank = norm.operand, norm.operand.tensor.rank
        is_inner = norm.axis in (rank - 1, self._channels(x))
        if not is_inner or not self._chains.free.issuperset(norm.chain):
            return False
        norm = norm.with_terms(self._chains.of(norm.chain[-1], norm.chain[:-1])[1:], self._weights)
        if all(map(self._weights.is_constant, norm.constants)) and (found := self.library()):
            make = functools.partial(norm.launch, found, self._weights)
            self._take_with_epilogue(norm.chain, x, with_channels(norm.axis, rank), make)
        return norm.chain[-1] in self.kernels

    def _pooling(self, node: CNode) -> None:
        if found := self._channelwise(*node.args, node):
            self._take_alone(node, lambda given: layers.pooling(node, found, self._weights, *given))
            self.inner[node] = 1

    def _reduction(self, node: CNode, op: Moments | Reduce, make: Callable[..., Launch]) -> None:
        (x,) = node.args
        if sorted(op.axes) == list(range(2, x.tensor.rank)) and (found := self._channelwise(x)):
            self._take_alone(node, lambda given: make(found, *given))

    def _shuffle(self, node: CNode) -> None:
        found = self.library(*node.args) if node.tensor.rank == 4 else None
        if found and (launch := copies.shuffling(found, node)):
            self._take_native(Native([node], [], lambda _: launch, _as_it_is(node)))
            self.inner[node] = 1

    def _layer(self, node: CNode, make: Callable[..., Launch]) -> None:
        if found := self._channelwise(node.args[0], node):
            make = functools.partial(make, node, found, self._weights)
            self._take_with_epilogue([node], node.args[0], _as_it_is(node), make)

    def _pointwise(self, node: CNode) -> None:
        """It is itself the start of an epilogue, if it can be one."""
        alike = (arg for arg in node.args if arg.abstract == node.abstract)
        x = max(alike, key=lambda arg: (arg in self.inner, arg in self._wanted), default=None)
        if x is None or (axis := self._channels(x)) is None or self._is_in_place(node):
            return
        if (found := self.library(x)) and (
            self._takes_few_channels(x) or 2 * x.tensor.sizes[axis] >= found.machine.lanes
        ):
            make = functools.partial(layers.elementwise, node, found, self._weights)
            order = with_channels(axis, x.tensor.rank)
            self._take_epilogue([], x, self._chains.of(node), order, make)

    def _channels(self, x: AnfNode) -> int | None:
        """The axis that is innermost, or that will have to be."""
        return self.inner.get(x, self._wanted.get(x))

    def _may_copy(self, norm: CNode) -> bool:
        return self._channels(norm.args[0]) == 1 and not self._is_in_place(norm)

    def _is_in_place(self, node: CNode) -> bool:
        """Whether torch should overwrite an operand that has to be made in any case.

        A buffer that is not large is counted twice, for the gaps of the heap. Where it lies in a
        block or a pool instead, that leaves room for the result.
        """
        index = self._scope.storage.overwritten(node)
        if index is None or isinstance(callee_of(node.args[index]), Concat):
            return False
        is_off_heap = self._has_block or (self._has_pool and suits_block(node))
        return not (is_off_heap and node.args[index] in self.native)

    def _takes_few_channels(self, x: AnfNode) -> bool:
        """Also if they are innermost in a step, where torch is slower still."""
        return self._is_wide or (self._scope.role == "step" and x in self.inner)

    @functools.cached_property
    def _is_wide(self) -> bool:
        """Whether this is a step in which a convolution, or an argument, has many channels. Beside
        that, a kernel that wastes most of its lanes costs less than leaving the library does."""
        if self._scope.role != "step":
            return False
        calls = ((node.callee, node.args) for node in self.nodes)
        widths = [max(op.channels(a[1].tensor)) for op, a in calls if isinstance(op, ConvBase)]
        given = (x for x in self._scope.storage.parameters if x in self._scope.handed_on)
        widths += (x.tensor.sizes[self._scope.handed_on[x]] for x in given)
        return max(widths, default=0) >= _WIDE

    @functools.cached_property
    def _has_pool(self) -> bool:
        return has_pool(self.nodes, self._scope)

    @functools.cached_property
    def _has_block(self) -> bool:
        """Whether the results of native kernels will lie in a loop's block."""
        running = [n for n in self._scope.storage.order if not self._weights.is_constant(n)]
        in_turn = len(running) == len(self.nodes) and is_in_turn(set(), self._cpu, self._scope)
        return in_turn and all(map(suits_block, running))

    def _has_channel_terms(self, norm: CNode) -> bool:
        if isinstance(norm.callee, BatchNorm):
            return all(map(self._weights.is_constant, norm.args[1:]))
        batch, channels, *size = norm.tensor.sizes
        terms = AbstractTensor(torch.float32, (batch, channels, *[1] * len(size), 3))
        return norm.args[1].abstract == terms

    def library(self, *values: AnfNode) -> Library | None:
        """If it can read and write these values."""
        wanted = self._scope.kernels != "library" and all(map(layers.suits, values))
        return library() if wanted else None

    def _channelwise(self, x: AnfNode, *others: AnfNode) -> Library | None:
        """The same for a kernel whose lanes are the channels of `x`, which should fill a vector."""
        if self._takes_few_channels(x):
            return self.library(x, *others)
        channels = x.tensor.sizes[1] if layers.suits(x) else 0
        found = self.library(x, *others) if channels >= FEWEST_LANES else None
        return found if found and channels >= found.machine.lanes else None

    def _take(
        self, chain: list[CNode], run: Callable[..., Any], operands: Sequence[AnfNode]
    ) -> None:
        self._claim(chain)
        self.kernels[chain[-1]] = Kernel(run, operands, self._cpu)

    def _take_alone(self, node: CNode, make: Callable[..., Launch]) -> None:
        (x,) = node.args
        self._take_native(Native([node], [(x, _as_it_is(x))], make, _as_it_is(node)))

    def _take_with_epilogue(
        self, own: Sequence[CNode], x: AnfNode, order: Order, make: Callable[..., Launch]
    ) -> None:
        self._take_epilogue(own, x, self._chains.of(own[-1], own[:-1])[1:], order, make)

    def _take_epilogue(
        self,
        own: Sequence[CNode],
        x: AnfNode,
        rest: Sequence[CNode],
        order: Order,
        make: Callable[..., Launch],
    ) -> None:
        """A kernel that makes its `own` nodes of `x`, and as many of the `rest` as it can."""
        after = epilogue([x, *own][-1], order, rest, self._weights)
        if chain := [*own, *rest[: after.length]]:
            operands = [(x, order), *after.added]
            self._take_native(Native(chain, operands, functools.partial(make, after), after.order))
            self.inner[chain[-1]] = after.order[1]

    def _take_native(self, native: Native) -> None:
        self._claim(native.chain)
        self.native[native.chain[-1]] = native

    def _claim(self, chain: Sequence[CNode]) -> None:
        self._chains.free.difference_update(chain)
        self.kernels.update(dict.fromkeys(chain))


def _as_it_is(node: AnfNode) -> Order:
    return tuple(range(node.tensor.rank))
