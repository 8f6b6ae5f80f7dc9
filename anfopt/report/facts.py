"""Filling a report from the source and the result."""

from __future__ import annotations

from ..errors import BudgetError
from ..ir import FuncGraph
from ..ir.origins import unmarked
from ..passbase import PassContext
from ..signature.model import Signature
from .model import Failure, Report
from .nodes import nodes_of
from .regions import outputs_of, regions_of


def explain(source: FuncGraph, result: FuncGraph | None, context: PassContext) -> None:
    """Add the nodes, regions and outputs to the context's report. None is for no result."""
    report = context.report
    report.model, report.budget = source.name, context.max_memory
    report.runtime = "torch" if context.target.is_tuned else "onnxruntime"
    report.nodes = nodes_of(source, result, context)
    if result is not None:
        report.regions = regions_of(result, context.device, report.decisions)
        report.outputs = outputs_of(result, Signature.of(source).output_names)


def attach_report(error: BudgetError, report: Report) -> BudgetError:
    """Make `error` carry `report`, which then says why there is no result."""
    error.report = report
    node = unmarked(error.node)
    report.failure = Failure("over_budget", str(error), error.smallest or None, node)
    return error
