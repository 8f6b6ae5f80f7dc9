"""All that the runtime asks of a device. `cpu` and `cuda` each answer where they know better."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, ClassVar, Literal, NamedTuple

import attrs
import torch

from ..analysis.storage import Storage
from ..errors import DeviceError
from ..ir import AbstractTensor, AnfNode, CNode, FuncGraph
from ..ops import composite
from ..ops.training import DropoutMask
from . import kernels
from .weights import Weights

Role = Literal["root", "call", "step"]
"""The inputs and outputs of a root may lie on any device; those of others, on the program's.
A step is the body of a loop that holds no other loop."""

Run = Callable[[list[Any], Mapping[int, torch.Tensor]], Sequence[Any]]
"""As `Program.run`."""

Call = Callable[[list[Any], Mapping[int, torch.Tensor], bool], Any]
"""The same, and whether it may keep its working memory for the next call."""


class Kernel(NamedTuple):
    """`run` makes the value of a node from those of `operands`."""

    run: Callable[..., Any]
    operands: Sequence[AnfNode]
    device: Device


class Outlet(NamedTuple):
    """A step's kernel can make one of its outputs in memory that it is given."""

    inner_channels: bool
    """Whether that has to be channels-last, and not contiguous."""
    rereads: Set[int]
    """The step's arguments that are still read once the kernel has begun."""


class Scope(NamedTuple):
    """The graph that is being compiled. `kernels` is "auto", "direct" or "library". `handed_on` has
    the innermost axis of values that come from loops."""

    storage: Storage
    weights: Weights
    device: Device
    role: Role
    kernels: str
    handed_on: Mapping[AnfNode, int]


class Needs(NamedTuple):
    """What one execution of a loop will take of its device."""

    arena_bytes: int
    step_bytes: int | None
    """As `Device.step_bytes` gave it for an outermost loop."""
    result_bytes: int = 0
    is_tuned: bool = False
    """Whether it may use anfopt's own kernels."""


class Workspace:
    """What an execution holds of its device. This one holds nothing, and copies when asked."""

    def __init__(self, place: torch.device) -> None:
        self.place = place

    def begin_stage(self) -> None:
        """Before a run of equal steps."""

    def fetch(self, window: Any) -> Any:
        return window.to(self.place) if isinstance(window, torch.Tensor) else window

    def run(self, step: Run, args: list[Any], given: Mapping[int, torch.Tensor]) -> Sequence[Any]:
        return step(args, given)

    def store(self, strip: torch.Tensor, place: torch.Tensor) -> None:
        place.copy_(strip)

    def end_step(self) -> None:
        """The step's windows have been fetched, its work issued and its strips stored."""

    def close(self) -> None:
        """Wait until every strip is in its place, and give back what was held."""


Shortcut = Callable[
    [Sequence[Any], Sequence[Any], Callable[[int, bool], torch.Tensor], Workspace], bool
]
"""Runs a whole loop and says so, or does nothing. It takes the sources; the results, with None for
those that do not exist yet; and what allocates one of those, channels-last or not."""


@attrs.frozen
class Device:
    """The kernel table. As it stands here, it needs nothing but torch's public operators."""

    name: str

    allocates_early: ClassVar[bool] = False
    """Whether a loop takes the memory of its results before its first step. If not, they would
    lie between the gaps that the step's strips leave."""

    @property
    def place(self) -> torch.device:
        return torch.device(self.name)

    def kernel(self, node: CNode, overwritten: int | None) -> Callable[..., Any]:
        """For a primitive. It may write its result into operand `overwritten`."""
        return kernels.select(node, self.place, overwritten)

    def fused(self, group: composite.Fusion) -> Callable[..., Any]:
        raise DeviceError(f"a fused kernel cannot run on {self.name}")

    def tuned(self, plain: dict[CNode, Kernel], scope: Scope) -> tuple[dict[CNode, Kernel], int]:
        """A graph's kernels, with any that tracers cannot follow in place of this device's plain
        ones, and the bytes of the loop's arena that they need."""
        return plain, 0

    def outlets(self, step: Any) -> Mapping[int, Outlet]:
        """For outputs of a step's Program."""
        return {}

    def shortcut(self, loop: CNode, bodies: Any, contiguous: Set[int]) -> Shortcut | None:
        """For a Loop with these tuned bodies. Some of its results must be `contiguous`."""
        return None

    def arranged(
        self, kernels: dict[CNode, Kernel], graph: FuncGraph, scope: Scope
    ) -> dict[CNode, Kernel]:
        """The kernels, with the layouts and places that suit this device. Tracers can follow."""
        return kernels

    def prologue(self, root: FuncGraph, default: Device) -> Callable[..., None] | None:
        """What runs first in each call of a module. It takes the caller's output buffers."""
        return None

    def caller(self, program: Any, has_loops: bool) -> Call:
        """What runs a module's tuned Program."""
        return lambda args, given, _: program.run(args, given)

    def replayed(self, name: str, step: Run, strips: int) -> Callable[[int], Run]:
        """For `kernels: graph`: what runs a stage of so many steps."""
        raise DeviceError(
            f"{name!r} was planned with `kernels: graph`, which needs a cuda device, "
            f"not {self.name}"
        )

    def repeated(self, step: Any) -> Callable[[list[Any]], Sequence[Any]]:
        """What runs the Program of a step outside a loop, again and again, from one thread. Each
        call may overwrite the results of the one before, once it has read its arguments."""
        run: Callable[[list[Any]], Sequence[Any]] = step.run
        return run

    def step_bytes(self, loop: CNode) -> int | None:
        """The predicted memory of a Loop's steps, if the device has to be held to that."""
        return None

    def workspace(self, needs: Needs) -> Workspace:
        return Workspace(self.place)

    def hand_over(self) -> Callable[[], None]:
        """A function that makes another thread work on this device as the calling one does."""
        return lambda: None

    def mark(self) -> Any:
        """What stands for the work issued so far, if this device does its work later."""
        return None

    def received(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor`, on this device."""
        return tensor.to(self.place)

    def rejoin(self, devices: Iterable[Device]) -> None:
        """After a run on all these: what is issued next comes after their reads from this one."""

    def generator(self) -> torch.Generator:
        """The one that torch's random operators draw from."""
        return torch.default_generator

    def dropout_mask(self, op: DropoutMask) -> torch.Tensor:
        """The CPU draws the same for any type."""
        mask = torch.empty_strided(op.like.sizes, op.strides, dtype=torch.bool, device=self.place)
        return mask.bernoulli_(1 - op.p)

    def reserve(self, nbytes: int) -> None:
        """Before a training step that is predicted to take so much."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.place)

    def allocate(self, like: AbstractTensor, inner_channels: bool = False) -> torch.Tensor:
        """An uninitialized whole tensor."""
        if not inner_channels:
            return self.empty(like.sizes, like.dtype)
        batch, channels, *size = like.sizes
        return self.empty((batch, *size, channels), like.dtype).movedim(-1, 1)
