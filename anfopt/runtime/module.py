"""The module that users call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..errors import DeviceError
from ..ir import FuncGraph
from ..signature import Signature
from .buffers import warm_allocator
from .compiler import Compiler
from .devices import torch_device


class TunedModule(torch.nn.Module):
    """Called like the original, for inference. Several threads may call it at once.

    Its weights are frozen, packed and placed when it is built, so it has no parameters.
    """

    def __init__(self, graph: FuncGraph, device: str) -> None:
        super().__init__()
        self._signature = Signature.of(graph)
        self._device = torch_device(device)
        with torch.no_grad():
            self._program = Compiler().program(graph, device, is_root=True)
        warm_allocator()
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self.run_flat(self._signature.flatten(args, kwargs))
        return self._signature.unflatten_outputs(outputs)

    def run_flat(self, inputs: Sequence[Any]) -> list[Any]:
        """The flattened outputs for flattened inputs, which may lie on any device."""
        with torch.no_grad():
            result = self._program.run(list(inputs))
            outputs = result if isinstance(result, tuple) else (result,)
            return [
                out.to(self._device).contiguous() if isinstance(out, torch.Tensor) else out
                for out in outputs
            ]

    def _apply(self, fn: Any, recurse: bool = True) -> TunedModule:
        probe = torch.empty(0, device=self._device)
        moved = fn(probe)
        if (moved.device, moved.dtype) != (probe.device, probe.dtype):
            raise DeviceError(
                "a tuned module cannot be moved or cast: pass the device to anfopt.to_module, "
                "and export the model in the dtype that you want"
            )
        return self


def build_module(graph: FuncGraph, device: str = "cpu") -> TunedModule:
    """`device` takes the nodes that have none of their own, and the outputs."""
    return TunedModule(graph, device)
