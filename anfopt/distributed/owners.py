"""Which rank owns each parameter, and making the other ranks' copies equal to the owner's."""

from __future__ import annotations

import collections
import heapq
import io
from collections.abc import Iterable
from typing import Any

import torch

from ..errors import InputError
from ..ops import Broadcast, Group
from ..ops.collectives import Pending
from ..ops.groups import world

_IN_FLIGHT = 4
_ALONE = 1 << 20
"""From this size a tensor travels in place; smaller ones share buckets of about eight times it."""


def assign_owners(module: torch.nn.Module, ranks: int) -> dict[str, int]:
    """An owner among `ranks` ranks for each trainable parameter; a tied one is listed once.

    The largest is placed first, each with the rank that holds the fewest bytes so far.
    """
    if type(ranks) is not int or ranks < 1:
        raise InputError(f"the number of ranks must be a whole number from 1, not {ranks!r}")
    return balanced({n: p.nbytes for n, p in module.named_parameters() if p.requires_grad}, ranks)


def balanced(sizes: dict[str, int], ranks: int) -> dict[str, int]:
    loads, owners = [(0, rank) for rank in range(ranks)], {}
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        load, owners[name] = loads[0]
        heapq.heapreplace(loads, (load + sizes[name], owners[name]))
    return {name: owners[name] for name in sizes}


def broadcast_tensors(tensors: Iterable[tuple[torch.Tensor, int]], group: Group) -> None:
    """Overwrite each tensor with its value on the rank that is paired with it."""
    rank = world()[0]
    running: collections.deque[tuple[Pending, list[torch.Tensor]]] = collections.deque()

    def settle(most: int) -> None:
        while len(running) > most:
            pending, targets = running.popleft()
            result = pending.take()
            for target, value in zip(targets, result if targets[1:] else [result], strict=False):
                target.copy_(value)

    def start(values: list[torch.Tensor], root: int, in_place: bool) -> None:
        pending = Broadcast(group=group, root_id=root).start(values, values[0].device, in_place)
        running.append((pending, [] if in_place or root == rank else values))
        settle(_IN_FLIGHT)

    small: dict[tuple[int, torch.dtype, torch.device], list[torch.Tensor]] = {}
    sizes: collections.Counter[object] = collections.Counter()
    for tensor, root in tensors:
        data = tensor.detach()
        data = data.permute(sorted(range(data.dim()), key=data.stride().__getitem__, reverse=True))
        if data.nbytes >= _ALONE:
            start([data], root, data.is_contiguous())
            continue
        key = root, data.dtype, data.device
        small.setdefault(key, []).append(data)
        sizes[key] += data.nbytes
        if sizes[key] >= 8 * _ALONE:
            start(small.pop(key), root, False)
            del sizes[key]
    for (root, _, _), values in small.items():
        start(values, root, False)
    settle(0)


def broadcast_data(value: Any, root: int, group: Group) -> Any:
    """The root's nest of plain values and tensors, on the CPU. Reading it runs no code."""
    op, cpu = Broadcast(group=group, root_id=root), torch.device("cpu")
    written = io.BytesIO()
    torch.save(value if world()[0] == root else None, written)
    data = bytearray(written.getbuffer())
    size = int(op.lower(torch.tensor(len(data)), None))
    data = data if world()[0] == root else bytearray(size)
    op.start([torch.frombuffer(data, dtype=torch.uint8)], cpu, True).wait()
    return torch.load(io.BytesIO(data), map_location=cpu, weights_only=True)
