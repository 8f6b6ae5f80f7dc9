"""Reduces each gradient of a live module to the rank that owns the parameter."""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

import attrs
import torch

from ..errors import InputError, RankError
from ..ops import Group, ReduceGradient
from ..ops.collectives import Pending
from ..ops.groups import world
from ..runtime.devices import device_of
from ..support.sizes import Size, parse_size
from .owners import balanced, broadcast_data, broadcast_tensors

M = TypeVar("M", bound=torch.nn.Module)

reducers: weakref.WeakKeyDictionary[torch.nn.Module, Reducer] = weakref.WeakKeyDictionary()


def shard_gradients(
    module: M, *, ranks: Sequence[int] | None = None, bucket_size: Size = "8MiB"
) -> M:
    """Make backward leave each gradient, averaged over the ranks, with its owner alone.

    Returns `module` itself, with the first rank's parameters and buffers. Every rank calls it, or
    each of `ranks`. About `bucket_size` of gradients are gathered before they are sent, and
    backward waits only while more than that of other ranks' gradients is on its way.
    """
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"expected a torch module, not a {type(module).__name__}")
    group = Group() if ranks is None else Group("gradients", tuple(ranks))
    group.validate()
    limit, members = parse_size(bucket_size, "bucket_size"), group.members()
    taken = {parameter for reducer in reducers.values() for parameter in reducer.owners}
    for name, parameter in module.named_parameters():
        if parameter in taken:
            raise InputError(f"the gradient of {name!r} is already sharded")
        if torch.nn.parameter.is_lazy(parameter):
            raise InputError(f"{name!r} has no shape yet: call the module once first")
    _require_same(module, group)
    tensors = itertools.chain(module.parameters(), module.buffers())
    broadcast_tensors(((tensor, members[0]) for tensor in tensors), group)
    named = dict(module.named_parameters())
    owners: dict[str, int] = {}
    for trainable in (True, False):  # a frozen one has an owner too, in case it is thawed
        sizes = {name: p.nbytes for name, p in named.items() if p.requires_grad is trainable}
        owners |= balanced(sizes, len(members))
    by_parameter = {parameter: members[owners[name]] for name, parameter in named.items()}
    reducers[module] = Reducer(by_parameter, group, limit)
    return module


def _require_same(module: torch.nn.Module, group: Group) -> None:
    """Every rank learns of a difference, so that none is left waiting."""
    own = [
        f"{name!r} ({x.dtype}, shape {tuple(x.shape)}, strides {x.stride()}, on {x.device.type}, "
        f"{'trainable' if x.requires_grad else 'frozen'})"
        for name, x in itertools.chain(module.named_parameters(), module.named_buffers())
    ]
    members = group.members()
    first = broadcast_data(own, members[0], group)
    pairs = itertools.zip_longest(first, own, fillvalue="nothing more")
    difference = next((pair for pair in pairs if pair[0] != pair[1]), None)
    for rank in members[1:]:
        if found := broadcast_data(difference, rank, group):
            raise RankError(
                f"the ranks have different models: rank {members[0]} has {found[0]} "
                f"where rank {rank} has {found[1]}"
            )


@attrs.define(eq=False)
class _Bucket:
    """Gradients of one owner, then a flag for each that says whether any rank computed it."""

    op: ReduceGradient
    parameters: list[torch.Tensor] = attrs.Factory(list)
    offsets: list[int] = attrs.Factory(lambda: [0])
    data: torch.Tensor | None = None
    filled: set[int] = attrs.Factory(set)

    def add(self, parameter: torch.Tensor) -> int:
        """Make room for a parameter's gradient, and return the bucket's size."""
        self.parameters.append(parameter)
        slot = self.op.collective.slot_bytes(parameter.nbytes) // parameter.itemsize
        self.offsets.append(self.offsets[-1] + slot)
        return self.nbytes

    @property
    def nbytes(self) -> int:
        return self.offsets[-1] * self.parameters[0].itemsize

    def buffer(self) -> torch.Tensor:
        """A large one lies outside the C heap, where it would leave a hole that stays resident."""
        if self.data is None:
            like, size = self.parameters[0], self.offsets[-1] + len(self.parameters)
            self.data = device_of(like).empty((size,), like.dtype)
        return self.data

    def slot(self, index: int) -> torch.Tensor:
        """Laid out like the parameter, as optimizers expect of a gradient."""
        like = self.parameters[index]
        strides = (like if like.is_contiguous() else torch.empty_like(like, device="meta")).stride()
        return self.buffer().as_strided(like.shape, strides, self.offsets[index])

    def start(self) -> Pending:
        data = self.buffer()
        flags = data[self.offsets[-1] :].fill_(1)
        for index, parameter in enumerate(self.parameters):
            written = parameter.numel() if index in self.filled else 0
            data[self.offsets[index] + written : self.offsets[index + 1]].zero_()
            if index not in self.filled:
                flags[index] = 0
        return self.op.start(torch.view_as_real(data) if data.is_complex() else data, spent=True)

    def deliver(self) -> None:
        for index, parameter in enumerate(self.parameters):
            if index in self.filled or self.buffer()[self.offsets[-1] + index] != 0:
                if parameter.grad is None:
                    parameter.grad = self.slot(index)
                else:
                    parameter.grad.add_(self.slot(index))


class Reducer:
    """Takes each gradient before torch would store it. Buckets start in one order on every rank,
    each as soon as it is full, while backward goes on."""

    def __init__(self, owners: dict[Any, int], group: Group, limit: int) -> None:
        self.owners, self.group, self._limit = owners, group, limit
        self._rank, self._share = world()[0], 1 / len(group.members())
        self._parameters: list[torch.Tensor] = list(owners)
        self._trainable: list[bool] = []
        self._buckets: list[_Bucket] = []
        self._slots: dict[int, tuple[_Bucket, int]] = {}
        self._arrived: dict[int, None] = {}
        self._started = 0
        self._running: collections.deque[tuple[_Bucket, Pending]] = collections.deque()
        self._is_ordered = False
        self._accumulators = {}
        for number, parameter in enumerate(self._parameters):
            if parameter.is_floating_point() or parameter.is_complex():
                node = self._accumulators[parameter] = _accumulator(parameter)
                node.register_prehook(functools.partial(_hook, weakref.ref(self), number))
            if owners[parameter] != self._rank:
                parameter.grad = None
        self._kinds = [(p.dtype, p.device) for p in self._parameters]

    def require_attached(self) -> None:
        if self._kinds != [(p.dtype, p.device) for p in self._parameters]:
            raise InputError("the module was moved or cast after shard_gradients; do that first")

    @torch.no_grad()
    def take(self, number: int, gradient: torch.Tensor) -> None:
        if number in self._arrived:  # a nested backward, or one that follows a failure
            self.finish()
        if not self._arrived:
            if self._trainable != [p.requires_grad for p in self._parameters]:
                self._plan(range(len(self._parameters))[::-1])
                self._is_ordered = False
            torch.autograd.Variable._execution_engine.queue_callback(self.finish)
        self._arrived[number] = None
        bucket, index = self._slots[number]
        if bucket.data is None and self._extra(bucket):
            while sum(self._extra(each) for each, _ in self._running) > self._limit:
                self._settle(len(self._running) - 1)
        torch.mul(gradient.to_dense(), self._share, out=bucket.slot(index))
        bucket.filled.add(index)
        while self._started < len(self._buckets):
            bucket = self._buckets[self._started]
            if len(bucket.filled) < len(bucket.parameters):
                break
            self._start(bucket)

    @torch.no_grad()
    def finish(self) -> None:
        """Send what is left, with zeros for gradients that this rank did not compute, and wait."""
        if not self._arrived:
            return
        for bucket in self._buckets[self._started :]:
            self._start(bucket)
        self._settle(0)
        arrived, self._arrived, self._started = self._arrived, {}, 0
        if not self._is_ordered:  # from now on, fill the buckets in the order that backward took
            order = list(arrived | dict.fromkeys(range(len(self._parameters))))
            self._plan(broadcast_data(order, self.group.members()[0], self.group))
            self._is_ordered = True

    def _start(self, bucket: _Bucket) -> None:
        self._running.append((bucket, bucket.start()))
        self._started += 1

    def _extra(self, bucket: _Bucket) -> int:
        """The bytes that waiting for a bucket frees: none if it becomes this rank's gradients."""
        stays = bucket.op.root_id == self._rank and bucket.parameters[0].grad is None
        return 0 if stays else bucket.nbytes

    def _settle(self, most: int) -> None:
        while len(self._running) > most:
            bucket, pending = self._running.popleft()
            pending.take()
            if bucket.op.root_id == self._rank:
                bucket.deliver()
            bucket.data, bucket.filled = None, set()

    def _plan(self, order: Sequence[int]) -> None:
        self._trainable = [p.requires_grad for p in self._parameters]
        self._slots = {}
        unfilled: dict[object, _Bucket] = {}
        last: dict[_Bucket, int] = {}
        for place, number in enumerate(n for n in order if self._trainable[n]):
            parameter = self._parameters[number]
            key = self.owners[parameter], parameter.dtype, parameter.device
            if key not in unfilled:
                unfilled[key] = _Bucket(ReduceGradient(root_id=key[0], group=self.group))
            bucket = unfilled[key]
            self._slots[number], last[bucket] = (bucket, len(bucket.parameters)), place
            if bucket.add(parameter) >= self._limit * self._share:
                del unfilled[key]
        self._buckets = sorted(last, key=last.__getitem__)


def _accumulator(parameter: torch.Tensor) -> Any:
    """The node that stores a parameter's gradient. Torch keeps it for as long as someone does."""
    trainable = parameter.requires_grad
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
    parameter.requires_grad_(trainable)
    return node


def _hook(owner: weakref.ref[Reducer], number: int, gradients: tuple[Any]) -> tuple[Any]:
    reducer = owner()
    if reducer is None or gradients[0] is None:
        return gradients
    reducer.take(number, gradients[0])
    return (None,)
