"""The module that users call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..errors import DeviceError
from ..ir import FuncGraph
from ..ops import Loop
from ..signature import Signature
from ..storage import Storage
from . import heap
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
        storage = Storage(graph)
        self._parked = {
            place
            for node in storage.order
            if isinstance(node.callee, Loop)
            for index, place in storage.returned(node).items()
            if index in node.callee.host
        }
        with torch.no_grad():
            self._program = Compiler(graph).program(graph, device, is_root=True)
        heap.warm()
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self.run_flat(self._signature.flatten(args, kwargs))
        return self._signature.unflatten_outputs(outputs)

    def run_flat(
        self, inputs: Sequence[Any], out: Mapping[int, torch.Tensor] | None = None
    ) -> list[Any]:
        """The flattened outputs for flattened inputs, which may lie on any device.

        Output `i` is written into `out[i]` if there is one: strip by strip, where it is streamed.
        """
        given = out or {}
        with torch.no_grad():
            result = self._program.run(list(inputs), given)
            outputs = list(result) if isinstance(result, tuple) else [result]
            for place, value in enumerate(outputs):
                if place in given:
                    buffer = given[place]
                    outputs[place] = buffer if value is buffer else buffer.copy_(value)
                elif isinstance(value, torch.Tensor):
                    moved = value if place in self._parked else value.to(self._device)
                    outputs[place] = moved.contiguous()
            return outputs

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
    """`device` takes the nodes that have none of their own, and the outputs that are not parked."""
    return TunedModule(graph, device)
