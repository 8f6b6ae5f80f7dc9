"""The kernel table of a GPU."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import attrs
import torch

from ...analysis.launches import lays_out_channels_last
from ...errors import DeviceError
from ...ir import CNode, FuncGraph
from ...ops import Concat, composite
from ...ops.statistics import Moments
from ...ops.tracers import is_traced
from ...ops.training import DropoutMask
from ...target import Target
from ..device import Device, Kernel, Needs, Run, Scope, Workspace
from . import housing, staging
from .fused import TritonRunner
from .graphs import ReplayedStep
from .norms import moments_in_pieces, with_norm_kernels
from .placing import with_channels_last, with_places
from .reserving import Prologue, reserve
from .staging import Staging


@attrs.frozen
class Cuda(Device):
    allocates_early: ClassVar[bool] = True

    def __attrs_post_init__(self) -> None:
        count = torch.cuda.device_count()
        if int(self.name.removeprefix("cuda:")) >= count:
            found = f"only {count} CUDA device{'s' * (count > 1)}" if count else "no CUDA device"
            if torch.version.cuda is None and torch.version.hip is None:
                found = f"a torch built without CUDA ({torch.__version__})"
            raise DeviceError(f"cannot run on {self.name}: this machine has {found}")

    def kernel(self, node: CNode, overwritten: int | None) -> Callable[..., Any]:
        if isinstance(node.callee, Concat) and len(node.args) == 1:  # the rows that a step keeps
            return torch.clone
        if isinstance(node.callee, Moments) and node.args[0].tensor.is_static:
            return moments_in_pieces(node)
        return super().kernel(node, overwritten)

    def fused(self, group: composite.Fusion) -> Callable[..., Any]:
        if importlib.util.find_spec("triton") is None:
            raise DeviceError(
                f"a fused kernel needs Triton to run on {self.name}: pip install triton, "
                "or optimize without fuse_kernels and atomic_add_clean"
            )
        return TritonRunner(group, self.place)

    def tuned(self, plain: dict[CNode, Kernel], scope: Scope) -> tuple[dict[CNode, Kernel], int]:
        return with_norm_kernels(plain, self, scope), 0

    def arranged(
        self, kernels: dict[CNode, Kernel], graph: FuncGraph, scope: Scope
    ) -> dict[CNode, Kernel]:
        is_root = scope.role == "root"
        if scope.role == "step" or (is_root and self._channels_last(graph, scope.device)):
            return with_places(with_channels_last(kernels, self, scope), self, scope)
        return kernels

    def prologue(self, root: FuncGraph, default: Device) -> Callable[..., None]:
        return Prologue(root, self.name, default.name, self._channels_last(root, default))

    def generator(self) -> torch.Generator:
        torch.cuda.init()
        return torch.cuda.default_generators[self.place.index]

    def dropout_mask(self, op: DropoutMask) -> torch.Tensor:
        """Which numbers go to which elements depends on the kernel and on the type."""
        x = torch.empty_strided(op.like.sizes, op.strides, dtype=op.like.dtype, device=self.place)
        if op.in_place:
            return x.bernoulli_(1 - op.p).bool()
        return torch.native_dropout(x, op.p, True)[1]

    def reserve(self, nbytes: int) -> None:
        reserve(nbytes, self.place, multiplies=False)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        ready = housing.ready_buffer(math.prod(shape) * dtype.itemsize)
        return super().empty(shape, dtype) if ready is None else ready.view(dtype).view(shape)

    @staticmethod
    def _channels_last(root: FuncGraph, default: Device) -> bool:
        return lays_out_channels_last(root, Target(default.name))

    def replayed(self, name: str, step: Run, strips: int) -> Callable[[int], Run]:
        return ReplayedStep(name, step, strips, self.place).stage

    def workspace(self, needs: Needs) -> Workspace:
        return Workspace(self.place) if is_traced() else Staging(self.place)

    def hand_over(self) -> Callable[[], None]:
        """The caller's streams, on every GPU: its inputs were made there, wherever they lie."""
        streams = [torch.cuda.current_stream(index) for index in range(torch.cuda.device_count())]

        def take_over() -> None:
            for stream in streams:  # to set one makes a context, which an unused GPU must not get
                if stream != torch.cuda.current_stream(stream.device):
                    torch.cuda.set_stream(stream)

        return take_over

    def mark(self) -> torch.cuda.Event:
        event: torch.cuda.Event = torch.cuda.current_stream(self.place).record_event()
        return event

    def received(self, tensor: torch.Tensor) -> torch.Tensor:
        return staging.received(tensor, self.place)

    def rejoin(self, devices: Iterable[Device]) -> None:
        staging.rejoin(self.place, (d.place for d in devices if isinstance(d, Cuda) and d != self))
