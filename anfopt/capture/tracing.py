"""A dynamo graph at one call's sizes, as a pure description: a function, and views of its results.

A plan returns fresh, dense tensors. Eager torch may return a view of an argument or of another
result, in any layout, and a caller can tell. So each output is rebuilt as the same view.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from ..formats.pt2.exported import torch_errors
from ..formats.pt2.functions import SCOPE, ExportedFunction

_GRAD_MODE = ("_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode")
_DATA_ASSIGNMENTS = ("shallow_copy_data_", "set_")


class View(NamedTuple):
    """A tensor within `base`, which counts the function's arguments and then its results."""

    base: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        base = tensors[self.base]
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


class Trace:
    """`graph` on tensors like `examples` and on the values of its nodes that are `numbers`.

    `outputs` has, for each output of the graph, a View, the place of a tensor among the arguments
    and results, or a constant in a list. `assigned` has the same for each argument whose `.data`
    the graph replaces. `shapes` are those of its tensors.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        examples: Mapping[fx.Node, torch.Tensor],
        numbers: Mapping[fx.Node, Any],
        home: torch.device,
    ) -> None:
        self._graph, self._places, self._numbers = graph, list(examples), numbers
        self.outputs: list[Any] = []
        self.assigned: dict[int, Any] = {}
        self.shapes: set[torch.Size] = set()
        with torch.inference_mode(False):
            with FakeTensorMode(allow_non_fake_inputs=True):
                stand_ins = [
                    torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=home)
                    for x in examples.values()
                ]
            function: Any = self._run
            if _uses_autocast(graph):
                function = _Replay(_with_casts(function, stand_ins)).run
            with without_autocast():
                self.function = ExportedFunction(function, stand_ins)

    def _run(self, *args: torch.Tensor) -> tuple[torch.Tensor, ...]:
        replay = _Replay(self._graph)
        given = {**self._numbers, **dict(zip(self._places, args, strict=True))}
        values = replay.run(initial_env=given)
        assigned = {self._places.index(node): value for node, value in replay.assigned.items()}
        tensors = [v for v in (*values, *assigned.values()) if isinstance(v, torch.Tensor)]
        self.shapes = {tensor.shape for tensor in tensors}
        results = _Results(args)
        found = {id(t): results.find(t) for t in sorted(tensors, key=lambda t: -extent(t))}
        self.outputs = [found.get(id(value), [value]) for value in values]
        self.assigned = {place: found[id(value)] for place, value in assigned.items()}
        return tuple(results.dense)


class _Results:
    """Finds each output within an argument or a larger output, or else makes it a result."""

    def __init__(self, args: Sequence[torch.Tensor]) -> None:
        self._bases, self._arguments = list(args), len(args)
        self.dense: list[torch.Tensor] = []

    def find(self, output: torch.Tensor) -> View | int:
        for place, base in enumerate(self._bases):
            if base is output and (place < self._arguments or base.is_contiguous()):
                return place
            if (place < self._arguments or is_dense(base)) and _lies_within(output, base):
                offset = output.storage_offset() - base.storage_offset()
                return View(place, tuple(output.shape), output.stride(), int(offset))
        place = len(self._bases)
        self._bases.append(output)
        if not all(type(n) is int for n in output.shape) or output.is_contiguous():
            self.dense.append(output)
        elif is_dense(output):  # channels-last, say: the plan makes it in the order of its memory
            self.dense.append(output.permute(output.dim_order()))
            return View(place, tuple(output.shape), output.stride(), 0)
        else:
            self.dense.append(output)
        return place


def extent(x: torch.Tensor) -> int:
    """How many elements of memory it spans; 0 if that depends on the data."""
    if not all(type(n) is int for n in (*x.shape, *x.stride(), x.storage_offset())):
        return 0
    spans = ((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
    return 1 + sum(spans) if x.numel() else 0


def _lies_within(x: torch.Tensor, base: torch.Tensor) -> bool:
    if x.untyped_storage() is not base.untyped_storage() or x.dtype != base.dtype:
        return False
    if not extent(x) or not extent(base) or x.is_conj() or x.is_neg():
        return False
    start = x.storage_offset() - base.storage_offset()
    return bool(0 <= start <= extent(base) - extent(x))


class _Replay(fx.Interpreter):
    """Runs a graph so that an export can follow it, with the module that each call is in."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self.extra_traceback = False
        self.assigned: dict[fx.Node, torch.Tensor] = {}

    def run_node(self, node: fx.Node) -> Any:
        name = name_of(node)
        if name in (*_GRAD_MODE, "_lower_version_count_by_1"):
            return None
        if name == "_get_data_attr":
            return self.env[node.all_input_nodes[0]].detach()
        if name in _DATA_ASSIGNMENTS and len(node.all_input_nodes) == 2:
            target, value = node.all_input_nodes
            self.env[target] = self.env[value]
            if target.op == "placeholder":
                self.assigned[target] = self.env[value]
            return self.env[value]
        node.meta.setdefault("custom", {}).setdefault(SCOPE, _scope(node))
        with fx.traceback.preserve_node_meta():
            return super().run_node(node)


def name_of(node: fx.Node) -> str:
    """Of the function or method that a node calls."""
    return node.target if node.op == "call_method" else getattr(node.target, "__name__", "")  # type: ignore[return-value]


def module_path(source: str) -> str:
    """The path stem.0, for dynamo's `L['self']._modules['stem'][0]` or `L['self'].stem.0`."""
    path = re.sub(r"(?:\.__dict__)?(?:\._|\['_)(?:modules|parameters|buffers)(?:'\])?", "", source)
    words = re.findall(r"[^.\[\]']+", path)
    return ".".join(words[2:] if len(words) > 2 else ())


def _scope(node: fx.Node) -> dict[str, tuple[str, str]]:
    stack = node.meta.get("nn_module_stack", {})
    return {
        f"{path}@{key.partition('@')[2]}": (path, "Module")
        for key, (source, _) in stack.items()
        if (path := module_path(source))
    }


def _uses_autocast(graph: fx.GraphModule) -> bool:
    inner = any(name_of(node) == "_enter_autocast" for node in graph.graph.nodes)
    return inner or torch._C._is_any_autocast_enabled()


def _with_casts(function: Any, stand_ins: Sequence[torch.Tensor]) -> fx.GraphModule:
    """An export sees operators before autocast does. This trace sees them after, casts and all."""
    with torch_errors("trace the model under autocast"), torch.no_grad():
        tracer = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)
        return tracer(*stand_ins)


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast()
