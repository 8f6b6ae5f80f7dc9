"""The kernel table of a GPU."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import attrs
import torch

from ...errors import DeviceError
from ...ir import CNode
from ...ops import ConvBase, composite
from ..buffers import channels_last
from ..device import Device, Kernel, Needs, Run, Scope, Workspace
from .fused import TritonRunner
from .graphs import ReplayedStep
from .norms import with_norm_kernels
from .staging import Staging


@attrs.frozen
class Cuda(Device):
    def __attrs_post_init__(self) -> None:
        count = torch.cuda.device_count()
        if int(self.name.removeprefix("cuda:")) >= count:
            found = f"only {count} CUDA device{'s' * (count > 1)}" if count else "no CUDA device"
            if torch.version.cuda is None and torch.version.hip is None:
                found = f"a torch built without CUDA ({torch.__version__})"
            raise DeviceError(f"cannot run on {self.name}: this machine has {found}")

    def kernel(self, node: CNode, overwritten: int | None) -> Callable[..., Any]:
        op = node.callee
        if isinstance(op, ConvBase) and len(op.stride) > 1 and node.tensor.dtype.itemsize == 2:
            return lambda x, *rest: op.lower(channels_last(x), *rest)  # as tensor cores want it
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

    def replayed(self, name: str, step: Run, strips: int) -> Callable[[int], Run]:
        return ReplayedStep(name, step, strips, self.place).stage

    def workspace(self, needs: Needs) -> Workspace:
        return Staging(self.place) if needs.crosses_host else Workspace(self.place)

    def hand_over(self) -> Callable[[], None]:
        """The caller's stream is where its inputs were made, and its outputs will be read."""
        return functools.partial(torch.cuda.set_stream, torch.cuda.current_stream(self.place))
