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
    Concat,
    ConvBase,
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
from ..device import Device, Kernel, Scope
from . import onednn, subpixel
from .chains import Chains
from .mending import mended, mended_attention, reads_past_channels
from .native import layers
from .native.convolution import Convolution
from .native.epilogue import epilogue
from .native.launch import Launch
from .native.library import FEWEST_LANES, Library, library
from .pieces import Pieces

_KEEP_LAYOUT = Pointwise | Normalize | Slice | Concat | PoolBase | Upsample | Pad


class Native(NamedTuple):
    """A kernel for the nodes of `chain`, to be made from the pieces of its `operands`."""

    chain: list[CNode]
    operands: Sequence[AnfNode]
    make: Callable[[list[Pieces]], Launch]


class Picker:
    """`kernels` and `native` have each kernel at the last node that it computes. `kernels` also has
    None for the nodes that are left with no kernel of their own."""

    def __init__(self, nodes: Sequence[CNode], cpu: Device, scope: Scope) -> None:
        self.nodes, self._cpu, self._scope, self._weights = nodes, cpu, scope, scope.weights
        self.kernels: dict[CNode, Kernel | None] = {}
        self.native: dict[CNode, Native] = {}
        self.inner_channels: set[AnfNode] = set()
        """The values that will lie channels-last."""
        self._chains = Chains(nodes, scope)
        for node in nodes:
            if node not in self.kernels:
                self._pick(node)
            keeps = isinstance(node.callee, _KEEP_LAYOUT)
            if keeps and not self.inner_channels.isdisjoint(node.args):
                self.inner_channels.add(node)

    def _pick(self, node: CNode) -> None:
        is_step = self._scope.role == "step"
        match op := node.callee:
            case ConvBase():
                self._convolution(node, op)
            case Attention() if op.causal:
                self._take([node], functools.partial(mended_attention, op), node.args)
            case PoolBase() if layers.can_pool(node):
                self._pooling(node)
            case Moments() if node.args[0] in self.inner_channels:
                self._moments(node, op)
            case Resize() | Upsample() if is_step or node.args[0] in self.inner_channels:
                self._layer(node, layers.resampling)
            case Pointwise() if is_step and node.args[0] in self.inner_channels:
                if node.abstract == node.args[0].abstract and not self._is_in_place(node):
                    self._layer(node, layers.elementwise)
            case Normalize() | BatchNorm() if is_step and layers.suits(node):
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
        if not subpixel.suits(node) or not (found := self._library(node.args[0], node)):
            return False
        conv = Convolution(node, found, self._weights)
        if choice := conv.agreed(winograd=self._scope.kernels == "auto"):
            self._take_with_epilogue(node, functools.partial(conv.launch, choice))
        return choice is not None

    def _pooling(self, node: CNode) -> None:
        if found := self._channelwise(*node.args, node):
            self._take_native([node], node.args, lambda given: layers.pooling(node, found, *given))

    def _moments(self, node: CNode, op: Moments) -> None:
        (x,) = node.args
        if sorted(op.axes) == list(range(2, x.tensor.rank)) and (found := self._channelwise(x)):
            self._take_native([node], [x], lambda given: layers.moments(found, *given))

    def _layer(self, node: CNode, make: Callable[..., Launch]) -> None:
        if found := self._channelwise(node.args[0], node):
            self._take_with_epilogue(node, functools.partial(make, node, found, self._weights))

    def _is_in_place(self, node: CNode) -> bool:
        """Whether torch would overwrite an operand that has to be made in any case."""
        index = self._scope.storage.overwritten(node)
        return index is not None and not isinstance(callee_of(node.args[index]), Concat)

    def _has_channel_terms(self, norm: CNode) -> bool:
        if isinstance(norm.callee, BatchNorm):
            return all(map(self._weights.is_constant, norm.args[1:]))
        batch, channels, *size = norm.tensor.sizes
        terms = AbstractTensor(norm.tensor.dtype, (batch, channels, *[1] * len(size), 3))
        return norm.args[1].abstract == terms

    def _library(self, *values: AnfNode) -> Library | None:
        """If it can read and write these values. Ask last: the first to get it has to build it."""
        wanted = self._scope.kernels != "library" and all(map(layers.suits, values))
        return library() if wanted else None

    def _channelwise(self, x: AnfNode, *others: AnfNode) -> Library | None:
        """The same for a kernel whose lanes are the channels of `x`, which must fill a vector."""
        channels = x.tensor.sizes[1] if layers.suits(x) else 0
        found = self._library(x, *others) if channels >= FEWEST_LANES else None
        return found if found and channels >= found.machine.lanes else None

    def _take(
        self, chain: list[CNode], run: Callable[..., Any], operands: Sequence[AnfNode]
    ) -> None:
        self._claim(chain)
        self.kernels[chain[-1]] = Kernel(run, operands, self._cpu)

    def _take_with_epilogue(self, node: CNode, make: Callable[..., Launch]) -> None:
        """A pointwise node is itself the start of an epilogue, if it can be one."""
        x, chain = node.args[0], self._chains.of(node)
        own = 0 if isinstance(node.callee, Pointwise) else 1
        after = epilogue(node if own else x, chain[own:], self._weights)
        if taken := chain[: own + after.length]:
            self._take_native(taken, [x, *after.operands], functools.partial(make, after))

    def _take_native(
        self, chain: list[CNode], operands: Sequence[AnfNode], make: Callable[..., Launch]
    ) -> None:
        self._claim(chain)
        self.native[chain[-1]] = Native(chain, operands, make)
        self.inner_channels.update(n for n in chain if not isinstance(n.callee, Moments))

    def _claim(self, chain: list[CNode]) -> None:
        self._chains.free.difference_update(chain)
        self.kernels.update(dict.fromkeys(chain))
