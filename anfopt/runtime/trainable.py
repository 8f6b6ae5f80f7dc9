"""The differentiable lowering: plain torch operators on ordinary parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..errors import DeviceError, ModelError
from ..ir import AnfNode, FuncGraph, Primitive, Weight, weight_names, weight_of
from ..ops import BatchNorm, Collective, Foreign, ReduceGradient, evaluate
from ..ops.evaluate import lowering
from ..signature.model import Signature
from .devices import device_named


class TrainableModule(torch.nn.Module):
    """A graph that reduces gradients, called like the original. Nothing is folded or packed.

    It holds a copy of each weight under the source's name. Those whose gradients reach a reduce
    node require them; the others are frozen. `reductions` has the operator of each weight that
    only a reduce node reads, by name.
    """

    def __init__(self, graph: FuncGraph, device: str) -> None:
        super().__init__()
        self._graph, self._signature, self._device = graph, Signature.of(graph), device
        target = device_named(device).place
        readers: dict[Weight | None, list[Any]] = {}
        statistics: set[Weight | None] = set()
        reduced: set[AnfNode] = set()
        for called in reversed(graph.graphs()):
            for node in reversed(called.cnodes()):
                op = node.callee
                if node.device not in (None, device):
                    raise DeviceError(
                        f"{node.name!r} is placed on {node.device}, but a differentiable module "
                        f"runs on one device, here {device}"
                    )
                if isinstance(op, ReduceGradient) and dist.is_initialized():
                    op.collective.members()
                if isinstance(op, ReduceGradient) or node in reduced:
                    reduced.update(node.args)
                if isinstance(op, BatchNorm):
                    statistics.update(map(weight_of, node.args[1:3]))
                for arg in node.args:
                    readers.setdefault(weight_of(arg), []).append(op)
        trained = set(map(weight_of, reduced))
        self.reductions: dict[str, ReduceGradient] = {}
        self._homes: dict[Weight, tuple[dict[str, Any], str]] = {}
        for name, weight in weight_names(graph).items():
            holder, key = self._holder(name)
            data = weight.load().to(target, copy=True)
            if weight in statistics or not data.is_floating_point():
                holder._buffers[key] = data
                self._homes[weight] = holder._buffers, key
                continue
            holder._parameters[key] = torch.nn.Parameter(data, weight in trained)
            self._homes[weight] = holder._parameters, key
            first, *others = readers.get(weight, [None])
            if isinstance(first, ReduceGradient) and not others:
                self.reductions[name] = first

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self._signature.flatten(args, kwargs)
        result = evaluate(self._graph, inputs, load=self._held, lower=self._lowering)
        outputs = list(result) if isinstance(result, tuple) else [result]
        return self._signature.unflatten_outputs(outputs)

    def _holder(self, name: str) -> tuple[torch.nn.Module, str]:
        """The submodule for a dotted name. Torch's own setters refuse names such as "training"."""
        *path, key = name.split(".")
        holder: Any = self
        for part in path:
            holder = holder._modules.setdefault(part, torch.nn.Module())
        return holder, key

    def _held(self, weight: Weight) -> Any:
        home, key = self._homes[weight]
        return home[key]

    def _lowering(self, op: Primitive) -> Callable[..., Any]:
        if isinstance(op, Foreign):
            return op.on_device(self._device).lower
        if not isinstance(op, Collective):
            return lowering(op)

        def communicate(*args: Any) -> Any:
            if torch.is_grad_enabled() and any(x.requires_grad for x in args[:-1]):
                raise ModelError(f"gradients do not flow through a {op.type_name}")
            return op.start(args[:-1], device_named(self._device).place, False).take()

        return communicate
