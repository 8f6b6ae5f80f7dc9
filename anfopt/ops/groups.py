"""Groups of ranks, and their communicators: gloo for CPU tensors, NCCL for CUDA tensors."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import attrs
import torch
import torch.distributed as dist

from ..ir import Record
from ..ir.errors import RankError
from . import nccl
from .base import require


@attrs.frozen
class Group(Record):
    """Named `ranks` of the default process group; with none listed, all of them."""

    name: str = "world"
    ranks: tuple[int, ...] = ()

    def validate(self) -> None:
        require(isinstance(self.name, str) and self.name, "a group needs a name")
        whole = isinstance(self.ranks, tuple) and all(map(is_index, self.ranks))
        require(whole, f"the ranks of group {self.name!r} must be whole numbers from 0")
        require(len(set(self.ranks)) == len(self.ranks), f"group {self.name!r} lists a rank twice")

    def admits(self, rank: object) -> bool:
        return is_index(rank) and (not self.ranks or rank in self.ranks)

    def members(self) -> tuple[int, ...]:
        """The ranks, which must exist and include this process."""
        rank, size = world()
        if max(self.ranks, default=0) >= size:
            raise RankError(
                f"group {self.name!r} has rank {max(self.ranks)}, but the job has {size} ranks"
            )
        if not self.admits(rank):
            raise RankError(f"rank {rank} is not in group {self.name!r}, of ranks {self.ranks}")
        return self.ranks or tuple(range(size))


WORLD = Group()


def is_index(value: object) -> bool:
    return type(value) is int and value >= 0


def world() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RankError(
            "collectives need a process group: start the program with torchrun, and call "
            "torch.distributed.init_process_group first"
        )
    return dist.get_rank(), dist.get_world_size()


_made: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def communicator(ranks: tuple[int, ...], ring: int, device: torch.device) -> Any:
    """The torch backend that joins `ranks`, numbered in that order.

    Only they take part in making one, unlike in `new_group`: the other ranks may be running a
    graph that does not name the group. It has the default group's timeout, and ends with it.
    """
    default: Any = dist.group.WORLD
    if ranks == tuple(range(default.size())) and _is_ready(ring, device):
        return default._get_backend(device)
    if default not in _made:
        _made[default] = {}
        weakref.finalize(default, nccl.close, _made[default].values()).atexit = False
    made, key = _made[default], f"anfopt/{device.type}/{ring}/{ranks}"
    if key not in made:
        store = dist.PrefixStore(key, default.get_group_store())  # type: ignore[attr-defined]
        timeout = default._get_backend(default._device_types[0]).options._timeout
        if device.type == "cuda":
            made[key] = nccl.connect(store, ranks, device, timeout)
        else:
            place = ranks.index(default.rank())
            made[key] = dist.ProcessGroupGloo(store, place, len(ranks), timeout)
    return made[key]


def link_to(peer: int, ring: int, device: torch.device) -> tuple[Any, int]:
    """A communicator that no third rank has to help make, and the peer's number in it."""
    rank, size = world()
    ranks = tuple(range(size) if _is_ready(ring, device) else sorted((rank, peer)))
    return communicator(ranks, ring, device), ranks.index(peer)


def _is_ready(ring: int, device: torch.device) -> bool:
    """Whether the default group's own backend serves. For a GPU it never does: torch's NCCL ends
    the process when it fails, and gloo cannot send from one."""
    default: Any = dist.group.WORLD
    return ring == 0 and device.type != "cuda" and device in default._device_types


def finish(work: Any, device: torch.device) -> None:
    """Wait for what a communicator has started on tensors of `device`."""
    if device.type == "cuda":
        nccl.watch(work)
    work.wait()


@contextlib.contextmanager
def communicating(what: str) -> Iterator[None]:
    """Turns the transport's failures, such as a timeout or a closed link, into a RankError."""
    try:
        yield
    except RuntimeError as error:
        nccl.abort()
        cause = str(error).strip().partition("\n")[0]
        raise RankError(
            f"{what} failed on rank {dist.get_rank()}; another rank may have stopped: {cause}"
        ) from error
