"""A dynamic graph on the tuned runtime, whose kernels and arenas need fixed sizes.

All that does not depend on the size is done once. A new size gets its shapes fixed and its tiles
chosen, for the tensors that an earlier plan keeps.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import torch

from .. import formats
from ..errors import BudgetError, StrategyError
from ..ir import AbstractTensor, FuncGraph
from ..ir.variables import Settled, Variable, with_weights
from ..ops import Foreign
from ..passbase import PassContext
from ..runtime.module import MAX_SIZES
from ..strategy.file import load_strategy
from ..strategy.model import RegionStrategy
from ..support.recent import Recent
from ..support.sizes import Size, budget_for, parse_size
from ..target import Target
from .arguments import default_device, unfixed_inputs, with_shapes
from .orders import Orders, without_orders
from .reporting import explaining, optimized
from .result import Result
from .running import make_pass, run_passes
from .sizes import Sizes, described

_MOST_SEARCHES = 16

Searches: TypeAlias = dict[int, Sequence[RegionStrategy]]
"""Plans by the elements of their inputs. The first one stays: it may be the maximum's."""

Tuner: TypeAlias = Callable[[Callable[[PassContext], Result], PassContext], Result]


class BudgetWarning(UserWarning):
    """A call takes more memory than the budget that its model records."""


class Planned(NamedTuple):
    """The graph for one size, and the context with what the passes noted and chose."""

    graph: FuncGraph
    context: PassContext


class Sized:
    """Plans `graph` for the input sizes of each call. Several threads may ask at once.

    The keywords are those of `optimize`; without them it follows `orders`, by default those that
    the graph records. `tune` is `anfopt.tune.tuner.tuned`, or None: it times every size. Weights
    may be variables, which must then have values whenever a size is planned. Graphs that are one
    model at several fixed sizes may share what has been `searched`.
    """

    def __init__(
        self,
        graph: FuncGraph,
        *,
        strategy: Any = None,
        max_memory: Size | None = None,
        device: str | torch.device | None = None,
        tune: Tuner | None = None,
        max_sizes: int = MAX_SIZES,
        orders: Orders | None = None,
        searched: Searches | None = None,
    ) -> None:
        if strategy is not None or max_memory is not None:
            orders = Orders(
                None if strategy is None else load_strategy(strategy),
                None if max_memory is None else parse_size(max_memory),
            )
        self.orders = orders or Orders.of(graph)
        self._is_lenient = self.orders.plan is not None
        self._device, self._tune = default_device(device), tune
        self._sizes = Recent[Planned](max_sizes)
        self._searched = {} if searched is None else searched
        if self.orders.plan and self.orders.max_shape:
            self._searched[_elements(self.orders.max_shape)] = self.orders.plan.regions
        graph = without_orders(graph)
        converted = formats.for_torch(graph)
        # ONNX's operators learn their shapes from each other, so what is left waits for the sizes.
        if not (unfixed_inputs(graph) and formats.has_onnx_operators(converted)):
            graph = converted
        self._cleanup = make_pass("cleanup")
        self.graph = _sharing(run_passes(graph, [self._cleanup], self._context(self.orders)))
        """The dynamic graph, cleaned up. Every plan has its weights."""
        self.inputs = unfixed_inputs(self.graph)
        """The names of the inputs whose shapes `planned` needs."""

    def planned(self, shapes: Mapping[str, Sequence[int]] | None) -> FuncGraph:
        """The fixed, planned graph for these input sizes; the dynamic one for None, or if an input
        is empty.

        Raises InputError for sizes that the model refuses, and BudgetError if no plan fits, unless
        the budget was promised up to a maximum shape: then the leanest plan runs, with a warning.
        """
        if shapes is None or not all(all(shapes[name]) for name in self.inputs):
            return formats.for_torch(self.graph)
        return self.explained(shapes).graph

    def explained(self, shapes: Mapping[str, Sequence[int]]) -> Planned:
        sizes = {name: tuple(shapes[name]) for name in self.inputs}
        return self._sizes.get(tuple(sizes.values()), functools.partial(self._planned, sizes))

    def _planned(self, sizes: Sizes) -> Planned:
        return self.planned_for(self.fixed(sizes), sizes, self.orders)

    def planned_for(
        self, fixed: FuncGraph, sizes: Sizes, given: Orders, target: Target | None = None
    ) -> Planned:
        """A plan that is not remembered, for the graph that `fixed` gave for these sizes."""
        orders = given
        while True:
            try:
                return self._split(fixed, sizes, orders, target)
            except StrategyError:  # it has worked at another size, so this one is too small for it
                if not (self._is_lenient or self._searched) or orders.strategy is None:
                    raise
                orders = attrs.evolve(orders, strategy=None)
            except BudgetError as error:
                if not self._is_lenient or orders.max_memory != given.max_memory:
                    raise
                orders = attrs.evolve(orders, max_memory=error.smallest or None)
                warnings.warn(_over_budget(error, sizes, orders), BudgetWarning, stacklevel=2)

    def converted(self, sizes: Sizes) -> FuncGraph:
        """The graph at these sizes, with torch's operators for those of ONNX that have any."""
        return formats.for_torch(with_shapes(self.graph, sizes))

    def fixed(self, sizes: Sizes) -> FuncGraph:
        """Only operators that were foreign can have left more to clean up."""
        fixed = self.converted(sizes)
        if self.inputs and self._has_foreign:
            return run_passes(fixed, [self._cleanup], self._context(self.orders))
        return fixed

    @functools.cached_property
    def _has_foreign(self) -> bool:
        foreign = any(isinstance(node.callee, Foreign) for node in self.graph.all_cnodes())
        return foreign or formats.has_onnx_operators(self.graph)

    def _split(
        self, fixed: FuncGraph, sizes: Sizes, orders: Orders, target: Target | None
    ) -> Planned:
        context, elements = self._context(orders, target), _elements(sizes or _sizes_of(fixed))
        if self._tune:
            result = self._tune(lambda job: optimized(fixed, orders.passes, job), context)
            return Planned(result.graph, attrs.evolve(context, report=result.report))
        context.precedents.plans = {elements / n: plan for n, plan in self._searched.items()}
        with explaining(fixed, context):
            graph = run_passes(fixed, orders.passes, context)
        if not context.precedents.sufficed:
            self._searched.setdefault(elements, context.plan)
            if len(self._searched) > _MOST_SEARCHES:
                del self._searched[list(self._searched)[1]]
        return Planned(graph, context)

    def _context(self, orders: Orders, target: Target | None = None) -> PassContext:
        return PassContext(
            orders.strategy,
            self._device,
            target=target or Target(self._device),
            max_memory=orders.max_memory,
            mapped_outputs=orders.mapped_outputs,
            evaluate_foreign=formats.evaluate_foreign,
            largest_result=formats.largest_result,
        )


def _sizes_of(graph: FuncGraph) -> Sizes:
    tensors = (p for p in graph.parameters if isinstance(p.abstract, AbstractTensor))
    return {p.name: p.tensor.sizes for p in tensors if p.tensor.is_static}


def _elements(sizes: Sizes) -> int:
    return max(1, sum(map(math.prod, sizes.values())))


def _over_budget(error: BudgetError, sizes: Sizes, orders: Orders) -> str:
    taken = f"takes {budget_for(error.smallest)}" if error.smallest else "has no bound"
    return (
        f"no plan holds the model's memory budget at {described(sizes)}, so this one {taken}. "
        f"The budget was planned up to {described(orders.max_shape)}"
    )


def _sharing(graph: FuncGraph) -> FuncGraph:
    """`graph`, edited so that plans which derive a weight alike get one and the same."""
    plain = [weight for weight in graph.weights() if not isinstance(weight, Settled | Variable)]
    return with_weights(graph, {weight: Settled(weight.abstract, weight.load) for weight in plain})
