"""`optimize` for a graph that stays dynamic on the tuned runtime.

It is split for the size of each call, so here the budget and the strategy are tried, and recorded.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from ..errors import BudgetError, InputError, StrategyError
from ..ir import FuncGraph
from ..ops.gradients import is_trained
from ..passbase import Pass, PassContext
from ..strategy.model import Strategy
from .arguments import with_shapes
from .orders import SPLITTING, Orders
from .reporting import explaining, optimized, reported
from .result import Result
from .running import run_passes
from .sized import Planned, Sized
from .sizes import described, just_under, typical_sizes

_LATER = "The tuned runtime splits this model for the size of each call; stock torch runs it whole."


def with_orders(source: FuncGraph, pipeline: Sequence[Pass], context: PassContext) -> Result:
    """`source` after the passes that need no sizes, with the orders for those that do."""
    report, largest = context.report, context.max_shape
    graph = run_passes(source, [each for each in pipeline if each.name not in SPLITTING], context)
    splitting = [each for each in pipeline if each.name in SPLITTING]
    if is_trained(graph):  # it does not run on the tuned runtime
        return attrs.evolve(optimized(graph, splitting, context), source=source)
    report.notes.append(_LATER)
    orders = Orders(
        context.strategy, context.max_memory, largest, context.mapped_outputs, splitting
    )
    if orders == Orders():
        return reported(source, graph, source, graph, context)
    sized, before = Sized(graph, device=context.device, orders=orders), with_shapes(source, largest)
    with explaining(before, context):
        planned = _at_the_largest(sized) if largest else _at_some_size(sized, context)
    report.decisions += planned.context.report.decisions
    report.passes += planned.context.report.passes
    if largest:
        report.saved_flops += planned.context.report.saved_flops
        context.plan.extend(planned.context.plan)
    recorded = attrs.evolve(orders, plan=Strategy(regions=tuple(context.plan))).recorded_in(graph)
    after = planned.graph if largest else graph
    return reported(source, recorded, before, after, context, with_shapes(graph, largest))


def _at_the_largest(sized: Sized) -> Planned:
    """The budget must also hold just under it. The error names one that would do for both."""
    orders = sized.orders
    under = just_under(sized.graph, orders.max_shape) if orders.max_memory else None
    found: list[Planned] = []
    missed: list[BudgetError] = []
    for sizes in filter(None, (orders.max_shape, under)):
        try:
            found.append(sized.explained(sizes))
        except BudgetError as error:
            error.args = (f"at {described(sizes)}, {error}",)
            if not error.smallest:
                raise
            missed.append(error)
    if missed:
        raise max(missed, key=lambda error: error.smallest)
    return found[0]


def _at_some_size(sized: Sized, context: PassContext) -> Planned:
    if not (sizes := typical_sizes(sized.graph)):
        raise InputError(
            "found no input sizes at which to try the plan: give some with --max-shape"
        )
    try:
        planned = sized.explained(sizes)
    except StrategyError as error:
        error.args = (f"{error} (tried at {described(sizes)})",)
        raise
    context.report.notes.append(f"The splits are those at {described(sizes)}.")
    return planned
