"""A dynamo graph at one call's sizes: a pure function, and where its outputs lie."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from ..errors import ModelError
from ..formats.pt2.exported import torch_errors
from ..formats.pt2.functions import PureFunction, exported
from ..formats.pt2.recording import SCOPE, recorded
from ..formats.pt2.schema import Program
from ..support.internals import without_autocast
from .conditions import Conditions
from .views import Results, extent

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_GRAD_MODE = ("_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode")
DATA_ASSIGNMENTS = ("shallow_copy_data_", "set_")


class Trace:
    """`graph` on tensors like `examples` and on the values of its nodes that are `numbers`.

    `outputs` has, for each output of the graph, a View, the place of a tensor among the arguments
    and results, or a constant in a list. `assigned` has the same for each argument whose `.data`
    the graph replaces. `shapes` are those of its tensors. Raises Unsuited if the call fails
    the graph's `conditions`.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        examples: Mapping[fx.Node, torch.Tensor],
        numbers: Mapping[fx.Node, Any],
        home: torch.device,
        conditions: Conditions | None,
    ) -> None:
        self._conditions = conditions
        self._graph, self._places, self._numbers = graph, list(examples), numbers
        self.outputs: list[Any] = []
        self.assigned: dict[int, Any] = {}
        self.shapes: set[torch.Size] = set()
        tensors = list(examples.values())
        with torch.inference_mode(False):
            program = self._program(tensors, home)
            with without_autocast():
                self.function = PureFunction(program, tensors)

    def _program(self, examples: Sequence[torch.Tensor], home: torch.device) -> Program:
        """An export is slow, but follows more, and says best what is wrong with a call."""
        with_casts = _uses_autocast(self._graph)
        with contextlib.suppress(ModelError), torch_errors("follow the model"):
            return recorded(self._run, examples, home, with_casts)
        with FakeTensorMode(allow_non_fake_inputs=True):
            stand_ins = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=home)
                for x in examples
            ]
        function = Replay(_with_casts(self._run, stand_ins)).run if with_casts else self._run
        with without_autocast():
            return exported(function, stand_ins)

    def _replay(self, check: Callable[[fx.Node, Any], None] | None) -> Replay:
        return Replay(self._graph, check)

    def _run(self, *args: torch.Tensor) -> tuple[torch.Tensor, ...]:
        check = self._conditions.checker() if self._conditions else None
        replay = self._replay(check)
        given = {**self._numbers, **dict(zip(self._places, args, strict=True))}
        if check:
            for node in self._places:
                check(node, given[node])
        with replay.autocasts:
            values = replay.run(initial_env=given)
        assigned = {self._places.index(node): value for node, value in replay.assigned.items()}
        tensors = [v for v in (*values, *assigned.values()) if isinstance(v, torch.Tensor)]
        self.shapes = {tensor.shape for tensor in tensors}
        results = Results(args)
        found = {id(t): results.find(t) for t in sorted(tensors, key=lambda t: -extent(t))}
        computed = [value for value in values if isinstance(value, SYMBOLIC)]  # by `.item()`
        found |= {id(value): results.add(value) for value in computed}
        self.outputs = [found.get(id(value), [value]) for value in values]
        self.assigned = {place: found[id(value)] for place, value in assigned.items()}
        return tuple(results.dense)


class Replay(fx.Interpreter):
    """Runs a graph so that an export can follow it, with the module that each call is in."""

    def __init__(
        self, graph: fx.GraphModule, check: Callable[[fx.Node, Any], None] | None = None
    ) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self._check = check
        self.extra_traceback = False
        self.assigned: dict[fx.Node, torch.Tensor] = {}
        self.autocasts = _Autocasts()

    def run_node(self, node: fx.Node) -> Any:
        value = self.value(node)
        if self._check:
            self._check(node, value)
        return value

    def within(self, body: fx.GraphModule) -> Replay:
        return Replay(body)

    def value(self, node: fx.Node) -> Any:
        name = name_of(node)
        if name in (*_GRAD_MODE, "_lower_version_count_by_1"):
            return None
        if name == "_get_data_attr":
            return self.env[node.all_input_nodes[0]].detach()
        if name == "tag_activation_checkpoint":  # the plan chooses what to compute again
            body, *args = self.fetch_args_kwargs_from_env(node)[0]
            return self.within(body).run(*args)
        if name in DATA_ASSIGNMENTS and len(node.all_input_nodes) == 2:
            target, value = node.all_input_nodes
            self.env[target] = self.env[value]
            if target.op == "placeholder":
                self.assigned[target] = self.env[value]
            return self.env[value]
        node.meta.setdefault("custom", {}).setdefault(SCOPE, _scope(node))
        with fx.traceback.preserve_node_meta():
            value = super().run_node(node)
        if name == "_enter_autocast":
            self.autocasts.append(value)
        elif name == "_exit_autocast":
            self.autocasts.pop()
        return value


class _Autocasts(list[torch.autocast]):
    """Those that a graph has entered. If it fails within one, this leaves it."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        while self:
            self.pop().__exit__(None, None, None)


def name_of(node: fx.Node) -> str:
    """Of the function or method that a node calls."""
    return node.target if node.op == "call_method" else getattr(node.target, "__name__", "")  # type: ignore[return-value]


def requires_grad(node: fx.Node) -> bool:
    return bool(getattr(node.meta.get("example_value"), "requires_grad", False))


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
