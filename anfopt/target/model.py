"""A device and the runtime on it, as the facts that passes and analyses may rely on."""

from __future__ import annotations

from typing import Literal, TypeAlias, cast, get_args

import attrs
import torch

from ..errors import InputError
from ..ir import Abstract, AbstractTensor, FuncGraph
from . import cost as costs
from . import gpus
from .devices import is_gpu, rank_of
from .files import BANDWIDTH, Files

Runtime: TypeAlias = Literal["torch", "onnxruntime", "plain"]
"""The tuned runtime, ONNX Runtime, or torch's own operators one after the other."""

TITLES = {"torch": "the tuned runtime", "onnxruntime": "ONNX Runtime", "plain": "plain torch"}


@attrs.frozen
class Target:
    """Where a graph will run. `device` is the default one, and need not be present."""

    device: str = "cpu"
    files: Files | None = attrs.field(default=None, kw_only=True)
    runtime: Runtime = "torch"
    stacks_strips: bool = attrs.field(default=False, kw_only=True)
    """Whether loops stack their strips and then join them, as plain torch does in a file that was
    not planned for it."""
    cost: costs.CostModel = attrs.field()

    @cost.default
    def _cost(self) -> costs.CostModel:
        if self.runtime == "onnxruntime":
            return costs.ONNX_RUNTIME
        if self.is_lean:
            return costs.PLAIN_TORCH
        return gpus.cost_of(self.device) if is_gpu(self.device) else costs.CPU

    @classmethod
    def of(cls, graph: FuncGraph, device: str = "cpu", runtime: str | None = None) -> Target:
        """By default, a graph from an ONNX file is meant for ONNX Runtime, on the CPU."""
        if runtime is None:
            runtime = "onnxruntime" if "onnx" in graph.attrs and device == "cpu" else "torch"
        if runtime not in get_args(Runtime):
            raise InputError(f"runtime must be 'torch', 'onnxruntime' or 'plain', not {runtime!r}")
        if runtime == "plain" and device != "cpu":
            raise InputError(f"plain torch runs a saved .pt2 on the CPU, not on {device}")
        return cls(device, cast(Runtime, runtime))

    def typical(self) -> Target:
        """With the rates of its kind of device, whichever one this machine has."""
        return attrs.evolve(self, cost=gpus.TYPICAL) if is_gpu(self.device) else self

    def with_files(self, files: Files) -> Target:
        """A CPU then parks tensors in scratch files, as a GPU does on its host."""
        cost = attrs.evolve(self.cost, host_bandwidth=self.cost.host_bandwidth or BANDWIDTH)
        return attrs.evolve(self, files=files, cost=cost)

    def on(self, device: str | None) -> Target:
        """Where a node runs that is placed on `device`. Ranks compute on the default device, and
        plain torch knows of no placement."""
        if device in (None, self.device) or rank_of(device) is not None or self.is_plain:
            return self
        return Target(str(device), self.runtime)

    @property
    def title(self) -> str:
        """The runtime's name in a sentence."""
        return TITLES[self.runtime]

    @property
    def is_tuned(self) -> bool:
        """Whether loops write strips straight into their results, and composites are kernels."""
        return self.runtime == "torch"

    @property
    def is_plain(self) -> bool:
        """Whether every operator allocates its result, and no buffer is overwritten."""
        return self.runtime == "plain"

    @property
    def is_lean(self) -> bool:
        """Whether it is plain torch, and the file is written to take the least memory there."""
        return self.is_plain and not self.stacks_strips and not is_gpu(self.device)

    @property
    def has_own_memory(self) -> bool:
        """Whether tensors are copied between the host and the device, and can be parked there."""
        return is_gpu(self.device)

    @property
    def parks_on_disk(self) -> bool:
        return self.files is not None and not self.has_own_memory

    @property
    def gains_from_strips(self) -> bool:
        """Whether strips can be faster than whole tensors. If not, nothing that fits is split, and
        a budget is spent on as few strips as it allows."""
        return not self.writes_to_places

    @property
    def overshoot(self) -> float:
        """The share of a strip by which a stream's first step may be taller, to spare a step."""
        return 0 if self.gains_from_strips else 0.125

    @property
    def fuses_attention(self) -> bool:
        return self.runtime != "onnxruntime"

    @property
    def packs_weights(self) -> bool:
        """Whether convolutions lay their filters out once, and then copy no operand."""
        return not (self.is_plain or is_gpu(self.device))

    @property
    def has_own_convolutions(self) -> bool:
        """Whether anfopt's kernels convolve. They work channels-last, apply an addition and an
        activation as they write, and run a transposed convolution as fast as any other."""
        return self.is_tuned and not is_gpu(self.device)

    def merges_upsampling(self, like: Abstract) -> bool:
        """Whether such a convolution of an upsampling is faster as a transposed one."""
        if not self.is_tuned or not isinstance(like, AbstractTensor):
            return False
        if is_gpu(self.device):  # tensor cores run those of images
            return like.rank == 4 and like.dtype.itemsize <= 4
        return like.dtype == torch.float32

    @property
    def writes_to_places(self) -> bool:
        """Whether the kernels of `analysis.places` and `analysis.norms` run."""
        return self.is_tuned and is_gpu(self.device)

    @property
    def fuses_in_blocks(self) -> bool:
        """Whether a composite runs one operator at a time on blocks, not as generated code."""
        return not is_gpu(self.device)

    @property
    def processor(self) -> Literal["cpu", "gpu"]:
        """MindSpore's word for the kind of device, under which its rules are filed."""
        return "gpu" if is_gpu(self.device) else "cpu"

    def lacks(self, kernels: str) -> str | None:
        """The kind of device that a region's choice of `kernels` needs, unless this is one."""
        kind = {"direct": "cpu", "graph": "cuda"}.get(kernels, "")
        return None if self.device.startswith(kind) else kind

    def stored(self, size: int, returned: bool = False) -> int:
        """The resident memory that a loop's result takes, while it is made and after.

        ONNX Runtime holds the strips until they are joined, and copies a result that it keeps.
        Nothing trims the heap under plain torch, so a freed result leaves its gap there.
        """
        if self.is_lean and not returned:
            return costs.CPU.footprint(size)
        return size * (2 if returned else 3) if self.runtime == "onnxruntime" else size


CPU = Target()
PLAIN_TORCH = Target(runtime="plain", stacks_strips=True)
"""For a file that may not have been planned for it."""
