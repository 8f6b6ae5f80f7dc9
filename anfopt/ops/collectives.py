"""Operators that communicate between ranks.

Each takes tensors of one dtype, then a state. One tensor gives a tensor; several share a bucket,
travel in one call, and give a tuple. Roots and peers are global ranks.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import attrs
import torch
import torch.distributed as dist

from ..ir import Abstract, AbstractState, AbstractTensor, AbstractTuple, Dim
from ..ir.errors import RankError
from .base import Inputs, require, tensors
from .groups import WORLD, Group, communicating, communicator, finish, is_index, link_to, world
from .state import StateOp
from .window import over, times

REDUCTIONS = {"sum": "SUM", "max": "MAX", "min": "MIN", "prod": "PRODUCT"}
REDUCIBLE = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.int8, torch.uint8, torch.int32, torch.int64),
)
_ALIGNMENT, _GUARD = 512, 32


class Pending:
    """A collective that has started. It lets go of its buffers once it has been waited for."""

    def __init__(
        self, what: str, work: Any, device: torch.device, result: Callable[[], Any]
    ) -> None:
        self._what, self._device, self._result = what, device, None
        self._running: tuple[Any, Callable[[], Any]] | None = work, result

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def wait(self) -> None:
        if running := self._running:
            with communicating(self._what):
                finish(running[0], self._device)
            self._result, self._running = running[1](), None

    def take(self) -> Any:
        """The result, which only one caller gets."""
        self.wait()
        result, self._result = self._result, None
        return result


@attrs.frozen(kw_only=True)
class Collective(StateOp):
    """`ring_id` picks one of a group's independent communicators. Without `use_calc_stream`, the
    tuned runtime goes on computing until the result is first used."""

    group: Group = WORLD
    ring_id: int = 0
    use_calc_stream: bool = False

    @property
    def named_ranks(self) -> dict[str, int]:
        """The attributes that hold a rank."""
        return {key: getattr(self, key) for key in ("root_id", "peer") if hasattr(self, key)}

    def operands(self, inputs: Inputs) -> list[AbstractTensor]:
        """The tensors among the operands, once they and the attributes have been checked."""
        require(inputs and isinstance(inputs[-1], AbstractState), "its last operand is a state")
        require(isinstance(self.group, Group), "group must be a Group")
        self.group.validate()
        require(is_index(self.ring_id), "ring_id must be a whole number from 0")
        require(isinstance(self.use_calc_stream, bool), "use_calc_stream must be true or false")
        for key, rank in self.named_ranks.items():
            require(self.group.admits(rank), f"{key} {rank!r} is not in group {self.group.name!r}")
        found = tensors(inputs[:-1], 0, len(inputs))
        dtypes = sorted({str(x.dtype) for x in found})
        require(len(dtypes) < 2, f"its operands mix {' and '.join(dtypes)}")
        return found

    def members(self) -> tuple[int, ...]:
        """The ranks that take part. Raises RankError unless the job has them, and this is one."""
        members = self.group.members()
        for key, rank in self.named_ranks.items():
            if rank not in members:
                raise RankError(f"{key} {rank} of a {self.type_name} is not among ranks {members}")
        return members

    def start(self, values: Sequence[torch.Tensor], device: torch.device, spent: bool) -> Pending:
        """Begin on `values`, which may be overwritten if `spent`, and are otherwise copied."""
        raise NotImplementedError

    def lower(self, *args: Any) -> Any:
        values = args[:-1]
        return self.start(values, values[0].device if values else torch.device("cpu"), False).take()

    @property
    def _what(self) -> str:
        return f"{self.type_name} over group {self.group.name!r}"

    def scratch_bytes(self, inputs: Inputs, output: Abstract) -> int:
        """Its operand and result are laid out densely."""
        return max(inputs[0].nbytes, output.nbytes) if len(inputs) > 1 else 0


@attrs.frozen(kw_only=True)
class Bucketed(Collective):
    """A collective of the whole group, on tensors that are laid out in one buffer."""

    reduces: ClassVar[bool] = False

    def slot_bytes(self, nbytes: int) -> int:
        """The bytes that an operand of this size takes in each rank's part of a bucket."""
        return (nbytes + _ALIGNMENT - 1 + _GUARD) // _ALIGNMENT * _ALIGNMENT

    def offsets(self, sizes: Sequence[int]) -> list[int]:
        """Where operands of these sizes start in a bucket, and then where it ends, in bytes."""
        return [0, *itertools.accumulate(map(self.slot_bytes, sizes))]

    def result(self, x: AbstractTensor) -> AbstractTensor:
        return x

    def infer(self, inputs: Inputs) -> Abstract:
        found = self.operands(inputs)
        require(found, "takes at least one tensor")
        if self.reduces:
            op, dtype = getattr(self, "op", None), found[0].dtype
            require(op in REDUCTIONS, f"op must be one of {', '.join(REDUCTIONS)}, not {op!r}")
            require(dtype in REDUCIBLE, f"cannot reduce {dtype}")
        results = tuple(map(self.result, found))
        return results[0] if len(results) == 1 else AbstractTuple(results)

    def start(self, values: Sequence[torch.Tensor], device: torch.device, spent: bool) -> Pending:
        members = self.members()
        shapes = [self._rows(x, len(members)).shape for x in values]
        ends = [n // values[0].itemsize for n in self.offsets([x.nbytes for x in values])]
        if len(values) == 1:
            rows = self._rows(values[0].detach(), len(members))
            bucket = _dense(rows, spent).view(len(rows), rows.shape[1:].numel())
        else:
            bucket = values[0].new_empty(shapes[0][0], ends[-1])
            for x, shape, start, end in zip(values, shapes, ends, ends[1:], strict=False):
                _slot(bucket, start, shape).copy_(self._rows(x.detach(), len(members)))
                bucket[:, start + shape[1:].numel() : end].zero_()
        with communicating(self._what):
            work, out = self._call(communicator(members, self.ring_id, device), bucket, members)

        def unpacked(_sent: torch.Tensor = bucket) -> Any:
            slots = map(_slot, itertools.repeat(out), ends, shapes)
            results = tuple(map(self._joined, slots))
            return results[0] if len(results) == 1 else results

        return Pending(self._what, work, device, unpacked)

    def _rows(self, x: torch.Tensor, count: int) -> torch.Tensor:
        """`x` with a new first axis, along which it is dealt to the ranks."""
        return x.unsqueeze(0)

    def _joined(self, rows: torch.Tensor) -> torch.Tensor:
        return rows[0]

    def _call(self, link: Any, bucket: torch.Tensor, members: Sequence[int]) -> tuple[Any, Any]:
        """The transport's handle, and the buffer that will hold the results."""
        raise NotImplementedError


@attrs.frozen(kw_only=True)
class CollectiveReduce(Bucketed):
    """`op` over the ranks' values, on the root. On the other ranks the result has no meaning."""

    op: str = "sum"
    root_id: int = 0

    reduces = True

    def _call(self, link: Any, bucket: torch.Tensor, members: Sequence[int]) -> tuple[Any, Any]:
        options = _reducing(dist.ReduceOptions(), self.op)
        options.rootRank = members.index(self.root_id)
        return link.reduce([bucket], options), bucket


@attrs.frozen(kw_only=True)
class AllReduce(Bucketed):
    """`op` over the ranks' values, on every rank."""

    op: str = "sum"

    reduces = True

    def _call(self, link: Any, bucket: torch.Tensor, members: Sequence[int]) -> tuple[Any, Any]:
        return link.allreduce([bucket], _reducing(dist.AllreduceOptions(), self.op)), bucket


@attrs.frozen(kw_only=True)
class Broadcast(Bucketed):
    """The root's value, on every rank. The others' operands give only the shape."""

    root_id: int = 0

    def _call(self, link: Any, bucket: torch.Tensor, members: Sequence[int]) -> tuple[Any, Any]:
        options = dist.BroadcastOptions()
        options.rootRank = members.index(self.root_id)
        return link.broadcast([_bytes(bucket)], options), bucket


@attrs.frozen(kw_only=True)
class AllGather(Bucketed):
    """The ranks' values, of one shape, joined along `axis` in the group's order."""

    axis: int = 0

    def slot_bytes(self, nbytes: int) -> int:
        return nbytes

    def result(self, x: AbstractTensor) -> AbstractTensor:
        size, count = _extent(x, self.axis, self.group)
        return x.resized(self.axis, times(size, count))

    def _joined(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.movedim(0, self.axis).flatten(self.axis, self.axis + 1)

    def _call(self, link: Any, bucket: torch.Tensor, members: Sequence[int]) -> tuple[Any, Any]:
        out = bucket.new_empty(len(members), bucket.shape[1])
        return link._allgather_base(_bytes(out), _bytes(bucket)), out


@attrs.frozen(kw_only=True)
class ReduceScatter(Bucketed):
    """`op` over the ranks' values, cut along `axis` into an equal part for each rank in turn."""

    op: str = "sum"
    axis: int = 0

    reduces = True

    def slot_bytes(self, nbytes: int) -> int:
        return nbytes // len(self.group.ranks)

    def result(self, x: AbstractTensor) -> AbstractTensor:
        size, count = _extent(x, self.axis, self.group)
        divides = isinstance(size, int) and size % count == 0
        require(divides, f"{count} ranks do not divide the extent {x.dims[self.axis]}")
        return x.resized(self.axis, over(size, count))

    def _rows(self, x: torch.Tensor, count: int) -> torch.Tensor:
        rows: torch.Tensor = x.unflatten(self.axis, (count, x.shape[self.axis] // count))
        return rows.movedim(self.axis, 0)

    def _call(self, link: Any, bucket: torch.Tensor, members: Sequence[int]) -> tuple[Any, Any]:
        out = bucket.new_empty(1, bucket.shape[1])
        options = _reducing(dist.ReduceScatterOptions(), self.op)
        return link._reduce_scatter_base(out[0], bucket.flatten(), options), out


@attrs.frozen(kw_only=True)
class PointToPoint(Collective):
    """Messages between two ranks arrive in the order that they were sent."""

    peer: int

    def members(self) -> tuple[int, ...]:
        members = super().members()
        if self.peer == world()[0]:
            raise RankError(f"rank {self.peer} is the peer of its own {self.type_name}")
        return members

    @property
    def _what(self) -> str:
        return f"{self.type_name} with rank {self.peer}"

    def _link(self, device: torch.device) -> tuple[Any, int]:
        self.members()
        return link_to(self.peer, self.ring_id, device)


@attrs.frozen(kw_only=True)
class Send(PointToPoint):
    """Sends one tensor to `peer`. The result is a state: to use it is to wait for the sending."""

    def infer(self, inputs: Inputs) -> Abstract:
        require(len(self.operands(inputs)) == 1, "takes one tensor, then a state")
        return AbstractState()

    def start(self, values: Sequence[torch.Tensor], device: torch.device, spent: bool) -> Pending:
        message = _dense(values[0].detach(), spent)
        with communicating(self._what):
            link, peer = self._link(device)
            work = link.send([_bytes(message)], peer, 0)
        return Pending(self._what, work, device, lambda _sent=message: None)  # type: ignore[misc]


@attrs.frozen(kw_only=True)
class Receive(PointToPoint):
    """The next tensor from `peer`, of type `result`. Its only operand is a state."""

    result: AbstractTensor

    def infer(self, inputs: Inputs) -> Abstract:
        require(not self.operands(inputs), "takes only a state")
        fixed = isinstance(self.result, AbstractTensor) and self.result.is_static
        require(fixed, "its result must be a tensor of fixed shape")
        return self.result

    def start(self, values: Sequence[torch.Tensor], device: torch.device, spent: bool) -> Pending:
        message = torch.empty(self.result.sizes, dtype=self.result.dtype, device=device)
        with communicating(self._what):
            link, peer = self._link(device)
            work = link.recv([_bytes(message)], peer, 0)
        return Pending(self._what, work, device, lambda: message)


def _dense(x: torch.Tensor, spent: bool) -> torch.Tensor:
    """Every rank lays its tensor out alike, whatever layout its kernels chose."""
    return x.contiguous() if spent else x.clone(memory_format=torch.contiguous_format)


def _bytes(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def _slot(bucket: torch.Tensor, start: int, shape: torch.Size) -> torch.Tensor:
    return bucket.narrow(1, start, shape[1:].numel()).view(len(bucket), *shape[1:])


def _reducing(options: Any, op: str) -> Any:
    options.reduceOp = getattr(dist.ReduceOp, REDUCTIONS[op])
    return options


def _extent(x: AbstractTensor, axis: int, group: Group) -> tuple[Dim, int]:
    """The extent of `axis`, and the size of the group."""
    require(group.ranks, f"group {group.name!r} must list its ranks, as the shape depends on them")
    require(is_index(axis) and axis < x.rank, f"has no axis {axis}")
    return x.dims[axis], len(group.ranks)
