"""The module that users call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self, TypeAlias

import torch

from ..analysis.storage import Storage
from ..errors import DeviceError, ModelError
from ..ir import FuncGraph
from ..ops import Loop
from ..ops.loop import holds_loop
from ..ops.tracers import is_traced, unwatched
from ..signature.model import Signature
from ..support.collector import uncollected
from ..support.frames import roomy
from ..support.internals import needing_torch, without_autocast
from ..support.progress import doing
from ..support.recent import Recent
from .buffers import is_opaque
from .compiler import Compiler
from .device import Device
from .devices import HOST, device_named
from .program import Program
from .weights import Store, Weights

MAX_SIZES = 8
"""How many sizes keep their programs."""

Planner: TypeAlias = Callable[[Mapping[str, Sequence[int]] | None], FuncGraph]
"""Gives the graph for inputs of these shapes or, for None, one that takes any."""


class _Programs:
    """The fastest program of a graph and, made when needed, one for tracers and their tensors."""

    def __init__(self, graph: FuncGraph, device: Device, store: Store | None) -> None:
        self.weights, self._device, self._lock = Weights(store), device, threading.Lock()
        storage = Storage(graph)
        self.parked = {
            place
            for node in storage.order
            if isinstance(node.callee, Loop)
            for index, place in storage.returned(node).items()
            if index in node.callee.host
        }
        self._traceable = Compiler(graph, self.weights, traceable=True)
        with torch.no_grad():
            self.fastest = Compiler(graph, self.weights).program(graph, device, "root")
        self._call = device.caller(self.fastest, holds_loop(graph))
        HOST.warm()

    def run(self, inputs: Sequence[Any], given: Mapping[int, torch.Tensor], keeps: bool) -> Any:
        if not is_traced() and not any(map(is_opaque, inputs)):
            return self._call(list(inputs), given, keeps)
        with self._lock, unwatched():  # weights are placed only once
            program = self._traceable.program(self._traceable.root, self._device, "root")
        return program.run(list(inputs), given)

    def unshared(self, output: torch.Tensor) -> torch.Tensor:
        """`output`, copied if a write to it would change later answers."""
        return output.clone() if self.weights.holds(output) else output


class _BySize:
    """The programs for the latest sizes. They never change, so copies of a module share them."""

    def __init__(
        self, graph: FuncGraph, device: Device, store: Store | None, planner: Planner | None
    ) -> None:
        self._planner, self._device = planner, device
        self._store = Store() if store is None else store
        self._names = [parameter.name for parameter in graph.parameters]
        self._recent = Recent[_Programs](MAX_SIZES)
        self._only = None if planner else _Programs(graph, device, store)

    def latest(self) -> _Programs:
        if not self._only and not self._recent.values():
            raise ModelError("a module of dynamic sizes has no program until it is called")
        return self._only or self._recent.values()[-1]

    def taking(self, inputs: Sequence[Any]) -> _Programs:
        if self._only:
            return self._only
        pairs = zip(self._names, inputs, strict=True)
        shapes = {name: x.shape for name, x in pairs if isinstance(x, torch.Tensor)}
        if all(type(n) is int for shape in shapes.values() for n in shape):
            return self._recent.get(tuple(shapes.values()), lambda: self._made(shapes))
        return self._recent.get(None, lambda: self._made(None))  # a tracer leaves them open

    @roomy
    def _made(self, shapes: Mapping[str, Sequence[int]] | None) -> _Programs:
        assert self._planner is not None
        with (
            unwatched(),
            uncollected(),
            doing("Planning for a new size"),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            return _Programs(self._planner(shapes), self._device, self._store)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise ModelError(
            "a tuned module cannot be pickled: write its graph with anfopt.save, and pass that "
            "to anfopt.to_module once it is loaded"
        )


class TunedModule(torch.nn.Module):
    """Called like the original, for inference. Several threads may call it at once.

    Its weights are frozen, packed and placed when it is built, so it has no parameters.
    What `store` has of them already is used as it is. `device` takes the nodes that have none of
    their own, and the outputs that are not parked.

    With a `planner`, `graph` only says how it is called, and each new size is built when it comes.
    """

    def __init__(
        self,
        graph: FuncGraph,
        device: str = "cpu",
        store: Store | None = None,
        planner: Planner | None = None,
    ) -> None:
        super().__init__()
        self._signature = Signature.of(graph)
        default = device_named(device)
        self._device = default.place
        self._programs = _BySize(graph, default, store, planner)
        self.eval()

    @property
    def program(self) -> Program:
        """That of the latest call, where sizes are dynamic."""
        return self._programs.latest().fastest

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it need not follow the checks of the sizes
            return torch.compiler.disable(self.forward)(*args, **kwargs)
        outputs = self.run_flat(self._signature.flatten(args, kwargs))
        return self._signature.unflatten_outputs(outputs)

    def run_flat(
        self,
        inputs: Sequence[Any],
        out: Mapping[int, torch.Tensor] | None = None,
        keeps: bool = True,
    ) -> list[Any]:
        """The flattened outputs for flattened inputs, which may lie on any device.

        Output `i` is written into `out[i]` if there is one: strip by strip, where it is streamed.
        A caller whose budget covers what follows must say that the call `keeps` no spare pages.
        """
        if torch.compiler.is_dynamo_compiling():
            return list(torch.compiler.disable(self.run_flat)(inputs, out, keeps))
        given, programs = out or {}, self._programs.taking(inputs)
        # Kernels suit their operands' types, so autocast must not change those.
        with needing_torch(), torch.no_grad(), without_autocast():
            result = programs.run(inputs, given, keeps)
            outputs = list(result) if isinstance(result, tuple) else [result]
            for place, value in enumerate(outputs):
                if place in given:
                    buffer = given[place]
                    outputs[place] = buffer if value is buffer else buffer.copy_(value)
                elif isinstance(value, torch.Tensor):
                    moved = value if place in programs.parked else value.to(self._device)
                    outputs[place] = programs.unshared(moved.contiguous())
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
