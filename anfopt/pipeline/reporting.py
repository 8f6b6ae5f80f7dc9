"""Running passes for a result: with its report, and with its budget verified."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import attrs

from .. import formats
from ..analysis.bounds import ASSUMED, worst_case
from ..analysis.launches import launches
from ..analysis.memory import peaks, total_flops
from ..errors import BudgetError
from ..ir import FuncGraph, MakeTuple, TupleGetItem
from ..passbase import Pass, PassContext
from ..report.facts import attach_report, explain
from ..report.model import Summary
from ..report.regions import timeline
from ..strategy.model import Strategy
from ..support.sizes import budget_for
from ..target import Target
from ..target.plain import is_for_plain, mark_for_plain
from .arguments import unfixed_inputs, with_shapes
from .result import Result
from .running import PLANNER, run_passes
from .sizes import described


def optimized(source: FuncGraph, pipeline: Sequence[Pass], context: PassContext) -> Result:
    """`source` after `pipeline`. The report of a dynamic graph is for the context's `max_shape`."""
    largest = with_shapes(source, context.max_shape)
    with explaining(largest, context):
        graph = run_passes(source, pipeline, context)
    if context.target.is_plain:
        mark_for_plain(graph)
    return reported(source, graph, largest, with_shapes(graph, context.max_shape), context)


@contextlib.contextmanager
def explaining(source: FuncGraph, context: PassContext) -> Iterator[None]:
    """A BudgetError then carries the report of `source`."""
    try:
        yield
    except BudgetError as error:
        context.report.before = summarize(source, context.target, is_source=True)
        explain(source, None, context)
        attach_report(error, context.report)
        raise


def reported(
    source: FuncGraph,
    graph: FuncGraph,
    before: FuncGraph,
    after: FuncGraph,
    context: PassContext,
    plain: FuncGraph | None = None,
) -> Result:
    """The result `graph`, with the figures of what it and `source` are at their largest.

    `plain` is what the file's own runtime runs, unless that is `after` too.
    """
    report = context.report
    report.before = summarize(before, context.target, is_source=True)
    report.after = summarize(after, context.target, context.mapped_outputs)
    if plain:
        whole = summarize(plain, context.target)
        report.after = attrs.evolve(
            report.after, memory_plain=whole.memory_plain, timeline_plain=whole.timeline_plain
        )
    explain(before, after, context)
    if context.max_memory:
        try:
            _require_within_budget(after, context)
        except BudgetError as error:
            attach_report(error, report)
            raise
    elif node := report.after.unbounded:
        report.notes.append(f"Memory is not predicted: the size of {node!r} depends on the data.")
    for name, length in graph.attrs.get(ASSUMED, {}).items():
        report.notes.append(
            f"The length of {name!r} depends on the data. The figures and the budget hold while it "
            f"is at most {length:,}; the answer is right at any length."
        )
    if context.max_shape:
        report.notes.append(f"The plan and its figures are for {described(context.max_shape)}.")
    given = context.strategy or Strategy()
    settled = attrs.evolve(given, regions=tuple(context.plan) or given.regions)
    return Result(graph, report, source, settled, context.max_shape)


def summarize(
    graph: FuncGraph,
    target: Target | None = None,
    mapped_outputs: bool = False,
    *,
    is_source: bool = False,
) -> Summary:
    """Nodes are counted once each, also in a step that loops; tuples are not counted.

    The launches of a source are those of its own runtime.
    """
    nodes = sum(not isinstance(n.callee, MakeTuple | TupleGetItem) for n in graph.all_cnodes())
    weights = sum(weight.abstract.nbytes for weight in graph.weights())
    if unfixed_inputs(graph):
        return Summary(nodes, weights, None, None, None)
    try:
        graph = worst_case(graph, formats.largest_result)
    except BudgetError as error:
        return Summary(nodes, weights, None, None, None, unbounded=error.node)
    target = target or Target.of(graph, runtime="plain" if is_for_plain(graph) else None)
    stock = Target(target.device, "plain", stacks_strips=not is_for_plain(graph))
    own = stock if target.is_tuned or target.is_plain else target
    plain = timeline(graph, own)
    fast = timeline(graph, Target(target.device), mapped_outputs)
    each = dict(sorted((step.device, step.memory) for step in fast))  # the largest comes last
    most = [max((step.memory for step in steps), default=0) for steps in (fast, plain)]
    count = launches(graph, own if is_source else target)
    flops = total_flops(graph)
    return Summary(nodes, weights, flops, most[0], most[1], each, fast, plain, launches=count)


def _require_within_budget(graph: FuncGraph, context: PassContext) -> None:
    """The planner has seen to it, unless other passes ran after that."""
    graph = worst_case(graph, context.largest_result)
    found = peaks(graph, context.target, context.mapped_outputs)
    for device, (size, node) in sorted(found.items(), key=lambda item: -item[1].size):
        if size > (context.max_memory or size):
            raise BudgetError(
                f"the result needs {budget_for(size)} on {device} at {node.name!r}, over the "
                f"budget: run {PLANNER!r} after the passes that add to the memory",
                size,
                node.name,
            )
