"""Groups of ranks, and their communicators: gloo for CPU tensors, NCCL for CUDA tensors."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from ..ir import Record
from ..ir.errors import RankError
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
    backends = {kind.type: default._get_backend(kind) for kind in default._device_types}
    if ring == 0 and ranks == tuple(range(default.size())) and device.type in backends:
        return backends[device.type]
    made, key = _made.setdefault(default, {}), f"anfopt/{device.type}/{ring}/{ranks}"
    if key not in made:
        place = PrefixStore(key, default.get_group_store()), ranks.index(default.rank())
        timeout = next(iter(backends.values())).options._timeout
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            made[key] = dist.ProcessGroupNCCL(*place, len(ranks), options)
        else:
            made[key] = dist.ProcessGroupGloo(*place, len(ranks), timeout)
    return made[key]


@contextlib.contextmanager
def communicating(what: str) -> Iterator[None]:
    """Turns the transport's failures, such as a timeout or a closed link, into a RankError."""
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise RankError(
            f"{what} failed on rank {dist.get_rank()}; another rank may have stopped: {cause}"
        ) from error
