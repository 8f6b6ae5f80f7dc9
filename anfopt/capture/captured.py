"""One graph from dynamo, run as eager torch would run it, through a plan."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import fx
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._pytree import tree_map_only

from ..errors import BudgetError, ModelError
from ..ir import FuncGraph, Parameter, Weight
from ..ops.tracers import is_traced
from ..pipeline.arguments import default_device
from ..runtime import TunedModule
from ..runtime.buffers import is_opaque
from ..support.collector import uncollected
from ..support.frames import roomy
from ..support.internals import without_autocast
from ..support.progress import doing
from .arithmetic import evaluated, feeds_tensors, numbers_in
from .conditions import Conditions, Unsuited
from .gradients import Saved, attached, bar_backward, inner_outputs
from .ledger import BREAKS, Ledger, tends_weights, unmetered
from .plans import PLANNING, Plans
from .recording import TrainingTrace
from .tracing import Trace, name_of, requires_grad
from .training import Training, is_best_whole, leave_to_torch
from .views import View, overlap

_MOST_TRACES = 64

_Traced = tuple[Trace | ModelError, dict[int, str]]
"""A trace, or why torch could make none, and the names of the arguments that are its weights."""


@attrs.frozen
class Job:
    """The call that a graph is part of. Later calls have higher numbers.

    `suited` has the graphs that were captured on this call, and `unsuited` those that have
    turned it away.
    """

    plans: Plans
    ledger: Ledger
    number: int = attrs.Factory(itertools.count().__next__)
    suited: set[Captured] = attrs.Factory(set)
    unsuited: set[Captured] = attrs.Factory(set)


class _Call(NamedTuple):
    """Of one graph. `given` has all its arguments, and `home` is where it computes in torch."""

    job: Job
    given: Mapping[fx.Node, Any]
    tensors: Sequence[torch.Tensor]
    numbers: Mapping[fx.Node, Any]
    home: torch.device


class Captured:
    """Dynamo passes weights and sizes as arguments, and may use one graph for several modules.

    `weights` names the arguments that a module holds. If it `is_training`, a call keeps what its
    backward pass will need. Otherwise it is inference, and leaves all that to a pass that comes.
    A graph with `conditions` was captured for all sizes that meet them.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        examples: Mapping[fx.Node, Any],
        weights: Mapping[fx.Node, str],
        is_training: bool,
        conditions: Conditions | None,
    ) -> None:
        self._graph, self._weights, self._is_training = graph, weights, is_training
        self._conditions, self.is_unsized = conditions, conditions is not None
        self._arguments: list[fx.Node] = list(examples)
        self._outputs: Sequence[Any] = graph.graph.output_node().args[0]  # type: ignore[assignment]
        self._inner = inner_outputs(self._outputs)
        self._numbers = numbers_in(graph.graph)
        self._deciding = [n for n in self._numbers if feeds_tensors(n, self._numbers)]
        self._tensors = [n for n in self._arguments if n not in self._numbers]
        # Dynamo's guards fix all that it knows of a tensor, except for symbolic extents.
        self._resizable = [n for n in self._tensors if has_free_symbols(n.meta["example_value"])]
        self._is_plain = all(is_plain(examples[node]) for node in self._tensors)
        self._switches = [n for n in graph.graph.nodes if name_of(n) == "_set_grad_enabled"]
        self._traces: dict[Hashable, _Traced | None] = {}
        read = [_bytes_of(node) if node in weights else None for node in self._tensors]
        self._only_weights = not conditions and all(
            tends_weights(name_of(node), _bytes_of(node), read) for node in graph.graph.nodes
        )
        self.ends_at_break: bool = graph.compile_subgraph_reason.graph_break  # type: ignore[assignment, union-attr]

    def inputs(self, args: Sequence[Any]) -> list[Any]:
        return [x for n, x in zip(self._arguments, args, strict=True) if n not in self._weights]

    def run(self, job: Job, args: Sequence[Any]) -> Any:
        if not self._only_weights:
            with unmetered(), torch._C.DisableTorchFunction():
                given = dict(zip(self._arguments, args, strict=True))
                if (outputs := self._planned(job, given)) is not None:
                    return outputs
        with unmetered(), job.ledger.watching():
            return self._graph(*args)

    def _planned(self, job: Job, given: Mapping[fx.Node, Any]) -> list[Any] | None:
        """The outputs; None if only torch itself can run this call."""
        tensors = [given[node] for node in self._tensors]
        if is_traced() or forward_ad._current_level >= 0 or not self._is_plain:
            if self.is_unsized and self not in job.suited:
                raise self._unsuited(job)
            return None
        numbers = evaluated(self._numbers, given)
        weights = (given[node] for node in self._weights)
        home = next((x.device for x in (*weights, *tensors)), torch.get_default_device())
        call = _Call(job, given, tensors, numbers, home)
        if self._is_training:
            return self._trained(call)
        trace, fixed = self._trace(call)
        if isinstance(trace, ModelError):
            warnings.warn(f"anfopt leaves a graph to plain torch: {trace}", stacklevel=1)
            return None
        if overlap(tensors, trace.function.written):
            return None
        bases = self._differentiable(trace)
        if bases and any(self._tensors[i] not in self._weights for i in trace.function.written):
            with contextlib.suppress(BudgetError):  # only now can that input be copied
                return self._trained(call)
        return self._inferred(call, trace, fixed, bases)

    def _inferred(
        self, call: _Call, trace: Trace, fixed: Mapping[int, str], bases: Collection[int]
    ) -> list[Any]:
        job, tensors, count = call.job, call.tensors, len(call.tensors)
        if wanted := [base - count for base in bases if base >= count]:
            state = [i for i in trace.function.written if self._tensors[i] in self._weights]
            training = self._training(call, trace, state)
        inputs = [x for place, x in enumerate(tensors) if place not in fixed]
        with without_autocast():
            module = self._module(job, trace, tensors, fixed, call.home)
            made = module.run_flat(inputs, keeps=not (self.ends_at_break or job.ledger.held))
            # Autograd must not take a result for a view of the runtime's buffer.
            results = tree_map_only(torch.Tensor, torch.Tensor.detach, made)
        job.ledger.add(results)
        if wanted:
            results = attached(results, wanted, tensors, training.saved, training.backward)
        for place in trace.function.written.intersection(bases):
            if not tensors[place].is_leaf or not tensors[place].requires_grad:
                bar_backward(tensors[place])
        outputs = self._finished(trace, [*tensors, *results], call.numbers)
        if wanted:
            training.saved.watch(outputs[place] for place in self._inner)
        return outputs

    def _trained(self, call: _Call) -> list[Any] | None:
        tensors, count = call.tensors, len(call.tensors)
        trace, _ = self._trace(call, torch.is_grad_enabled())
        if isinstance(trace, ModelError):
            leave_to_torch(trace, call.job.plans)
            return None
        assert isinstance(trace, TrainingTrace)
        changed = {*trace.function.written, *trace.updated}
        if overlap(tensors, changed) or is_best_whole(call.job.plans.settings, call.home):
            return None
        training = self._training(call, trace, changed)
        wanted = {base - count for base in self._differentiable(trace) if base >= count}
        wanted |= {i for i, place in trace.writes if requires_grad(self._tensors[place])}
        try:
            if not wanted:
                results = training.results(trace)
            elif self.ends_at_break:  # later graphs need the budget, so this one keeps nothing
                training.prepare(trace)
                results = training.results(trace)
            else:
                results = training.taped(trace)
        except ModelError as error:
            leave_to_torch(error, call.job.plans)
            return None
        if wanted:
            results = attached(results, wanted, tensors, training.saved, training.backward)
        for index, place in trace.writes:
            tensors[place].copy_(results[index])
        outputs = self._finished(trace, [*tensors, *results], call.numbers)
        training.saved.watch(outputs[place] for place in self._inner)
        return outputs

    def _training(self, call: _Call, trace: Trace, changed: Collection[int]) -> Training:
        """What a backward pass needs, with the modes of torch as they are now."""
        nodes, kind = self._tensors, call.home.type
        weights = {i: self._weights[node] for i, node in enumerate(nodes) if node in self._weights}
        names = {i: repr(weights[i]) if i in weights else "an input" for i in trace.function.read}
        saved = Saved(call.tensors, changed, names)
        with_gradients = torch.is_grad_enabled()
        casts = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

        def traced() -> Any:
            call.job.suited.add(self)
            with torch.autocast(*casts):
                return self._trace(call, with_gradients)[0]

        def plainly(tensors: Sequence[torch.Tensor]) -> Any:
            given = {**call.given, **dict(zip(nodes, tensors, strict=True))}
            with torch.autocast(*casts), torch.set_grad_enabled(with_gradients):
                return self._graph(*given.values())

        job = call.job
        return Training(job.plans, job.ledger, saved, weights, call.home, traced, plainly)

    def _trace(self, call: _Call, with_gradients: bool | None = None) -> _Traced:
        """For inference; or for training, given the grad mode that the graph starts in."""
        job, given, _, numbers, home = call
        kind: Callable[..., Trace] = Trace
        if with_gradients is not None:
            kind = functools.partial(TrainingTrace, with_gradients=with_gradients)
        key = (
            *((given[node].shape, given[node].stride()) for node in self._resizable),
            repr([numbers[node] for node in self._deciding]),
            torch.is_autocast_enabled(home.type) and torch.get_autocast_dtype(home.type),
            with_gradients,
        )
        is_known = self in job.suited or not self._conditions
        found = (traces := self._traces).get(key)
        if key not in traces or (is_known and not found):
            with PLANNING, uncollected(), doing("Capturing the model"):
                if not (found := self._traces.get(key)):
                    found = self._new_trace(kind, call, is_known)
                    kept = list(self._traces.items())[1 - _MOST_TRACES :]
                    self._traces = dict(kept) | {key: found}
        if not found:
            raise self._unsuited(job)
        return found

    @roomy
    def _new_trace(self, kind: Callable[..., Trace], call: _Call, is_known: bool) -> _Traced | None:
        """None if the graph may not suit these sizes, unless it `is_known` to."""
        examples = dict(zip(self._tensors, call.tensors, strict=True))
        conditions = None if is_known else self._conditions
        try:
            trace = kind(self._graph, examples, call.numbers, call.home, conditions)
        except Unsuited:
            return None
        except ModelError as error:
            return (ModelError(str(error)), {}) if is_known else None  # without its frames
        return trace, self._fixed(trace, list(examples.values()))

    def _unsuited(self, job: Job) -> Unsuited:
        job.unsuited.add(self)
        return Unsuited("the graph was captured for other sizes")

    def _fixed(self, trace: Trace, tensors: Sequence[torch.Tensor]) -> dict[int, str]:
        """The arguments to treat as weights. A module's state is read on each call instead: what
        the graph writes, and any buffer or attribute that one of its outputs may replace."""
        changed = {*trace.function.written, *trace.assigned}
        return {
            place: self._weights[node]
            for place, (node, x) in enumerate(zip(self._tensors, tensors, strict=True))
            if node in self._weights and place in trace.function.read and place not in changed
            if isinstance(x, torch.nn.Parameter) or x.shape not in trace.shapes
        }

    def _module(
        self,
        job: Job,
        trace: Trace,
        tensors: Sequence[torch.Tensor],
        fixed: Mapping[int, str],
        home: torch.device,
    ) -> TunedModule:
        def source(weights: Sequence[Weight]) -> FuncGraph:
            nodes = map(Parameter.weight, fixed.values(), weights)
            names = [node.name for node in self._tensors]
            return trace.function.graph(names, dict(zip(fixed, nodes, strict=True)))

        left, device = job.ledger.left, job.plans.settings.device or default_device(home)
        key = trace.function.key, tuple(fixed), device, left
        budget = job.plans.settings.max_memory if left is None else max(left, 1)
        settings = attrs.evolve(job.plans.settings, max_memory=budget, device=device)
        try:
            return job.plans.module(
                job.number, self, key, source, [tensors[i] for i in fixed], settings
            )
        except BudgetError as error:
            if not self.ends_at_break and not job.ledger.held:
                raise
            held = f", and hold {job.ledger.held} bytes of the budget" if job.ledger.held else ""
            raise BudgetError(
                f"{error}. The call is split by a graph break, so the tensors that cross it are "
                f"whole{held}; {BREAKS}",
                error.smallest + job.ledger.held,
                error.node,
            ) from None

    def _differentiable(self, trace: Trace) -> set[int]:
        """The places, among arguments and results, of what is left requiring a gradient."""
        ends = [*zip(self._outputs, trace.outputs, strict=True)]
        ends += [(self._tensors[place], place) for place in trace.function.written]
        return {
            end.base if isinstance(end, View) else end
            for node, end in ends
            if isinstance(end, View | int) and requires_grad(node)
        }

    def _finished(
        self, trace: Trace, tensors: Sequence[torch.Tensor], numbers: Mapping[fx.Node, Any]
    ) -> list[Any]:
        """The outputs, and the graph's effects on grad mode and on `.data`."""
        outputs = [
            numbers[node] if node in numbers else _output(node, end, tensors)
            for node, end in zip(self._outputs, trace.outputs, strict=True)
        ]
        values = {place: _output(None, end, tensors) for place, end in trace.assigned.items()}
        for place, value in values.items():
            tensors[place].data = value
        for switch in self._switches[-1:]:
            torch.set_grad_enabled(*switch.args)
        return outputs


def _output(node: fx.Node | None, end: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if isinstance(end, list):
        return end[0]
    value = end.of(tensors) if isinstance(end, View) else tensors[end]
    if isinstance(value, torch.Tensor) and node and not requires_grad(node):
        return value.detach() if value.requires_grad else value
    return value


def _bytes_of(node: fx.Node) -> int:
    """Of its tensor, if it is one. A size that may vary has no bound."""
    x = node.meta.get("example_value")
    size = x.numel() * x.itemsize if isinstance(x, torch.Tensor) else 0
    return size if isinstance(size, int) else sys.maxsize


def is_plain(x: torch.Tensor) -> bool:
    return x.layout == torch.strided and not (x.is_nested or x.is_quantized or is_opaque(x))
