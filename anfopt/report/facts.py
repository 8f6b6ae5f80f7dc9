"""Filling a report from the source and the result."""

from __future__ import annotations

from collections.abc import Set

import attrs

from ..errors import BudgetError
from ..ir import FuncGraph
from ..ir.origins import unmarked
from ..passbase import PassContext
from ..signature.model import Signature
from .model import Failure, Report, Step, Summary
from .nodes import nodes_of
from .regions import outputs_of, regions_of


def explain(source: FuncGraph, result: FuncGraph | None, context: PassContext) -> None:
    """Add the nodes, regions and outputs to the context's report. None is for no result."""
    report = context.report
    report.model, report.budget = source.name, context.max_memory
    report.runtime = context.target.runtime
    report.nodes = nodes_of(source, result, context)
    names = {node.name for node in report.nodes}
    report.before, report.after = (_linked(each, names) for each in (report.before, report.after))
    if result is not None:
        report.regions = regions_of(result, context.device, report.decisions)
        report.outputs = outputs_of(result, Signature.of(source).output_names)


def _linked(summary: Summary | None, names: Set[str]) -> Summary | None:
    """The summary, with no `layer` but the `names` of the source's nodes."""

    def linked(step: Step) -> Step:
        expanded = (step.layer or "").rpartition(".")[0]  # as "norm" is to "norm.moments"
        layer = next((name for name in (step.layer, expanded, step.node) if name in names), None)
        return step if layer == step.layer else attrs.evolve(step, layer=layer)

    return summary and attrs.evolve(
        summary,
        timeline_tuned=tuple(map(linked, summary.timeline_tuned)),
        timeline_plain=tuple(map(linked, summary.timeline_plain)),
    )


def attach_report(error: BudgetError, report: Report) -> BudgetError:
    """Make `error` carry `report`, which then says why there is no result."""
    error.report = report
    node = unmarked(error.node)
    report.failure = Failure("over_budget", str(error), error.smallest or None, node)
    return error
