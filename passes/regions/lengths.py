"""Lengths that a model learns from its data, such as that of the speech for a text.

The output grows with such a length, so no budget can hold for all of them. The plan streams the
convolutions by the length at run time, and is made for the longest that the budget has room for.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from anfopt.analysis.bounds import ASSUMED, worst_case
from anfopt.errors import BudgetError
from anfopt.ir import AbstractTensor, FuncGraph, Size
from anfopt.ir.symbolic import symbols_in
from anfopt.ops import ConvBase
from anfopt.passbase import PassContext
from anfopt.support.sizes import budget_for, format_size

from .budget import peak_of
from .job import Built, Job
from .planner import Limits

_PROBE = 1 << 18
"""A length at which all that does not grow with it is negligible."""

_LEAST_PER_INPUT = 4
"""A plan is refused unless it holds for this many times the longest axis of an input."""

_SHRINK = 0.8
"""The length is this much of what the leanest plan allows, and again so while no plan fits."""


def open_length(graph: FuncGraph, context: PassContext) -> str | None:
    """The name of the node that decides a length with no bound, along which convolutions run.

    Raises BudgetError for any other size with no bound.
    """
    try:
        worst_case(graph, context.largest_result, context.max_shape)
    except BudgetError as error:
        born = [_symbols(n.abstract) for n in graph.cnodes() if n.name == error.node]
        layers = (n for n in graph.cnodes() if isinstance(n.callee, ConvBase))
        if context.target.is_tuned or not any(
            _symbols(n.abstract) & set().union(*born) for n in layers
        ):
            raise
        return error.node
    return None


def fit_longest(
    graph: FuncGraph,
    node: str,
    context: PassContext,
    new_job: Callable[[], Job],
    fit: Callable[[Job], Built],
) -> tuple[Job, Built]:
    """Plans for the longest that `node` may be, and records that in the attributes of `graph`."""
    assert context.max_memory

    def job_at(length: int) -> Job:
        graph.attrs[ASSUMED] = {node: length}
        return new_job()

    probe = job_at(_PROBE)
    leanest = probe.planner.plan(probe.start, probe.host, Limits(0, math.inf))
    row_bytes = peak_of(probe.build(leanest).graph, context).size / _PROBE
    inputs = (
        p.tensor.sizes for p in probe.graph.parameters if isinstance(p.abstract, AbstractTensor)
    )
    least = _LEAST_PER_INPUT * max((n for sizes in inputs for n in sizes), default=1)
    length = int(context.max_memory / row_bytes)
    while True:
        length = max(int(length * _SHRINK), least)
        job = job_at(length)
        try:
            return job, fit(job)
        except BudgetError as error:
            if length == least:
                raise BudgetError(
                    f"no plan fits in {format_size(context.max_memory)}: the length of {node!r} "
                    f"depends on the data, and {least:,} of it takes {budget_for(error.smallest)}",
                    error.smallest,
                    node,
                ) from error
            length = length * context.max_memory // error.smallest


def _symbols(abstract: object) -> set[str]:
    dims = getattr(abstract, "shape", None) or ()
    return {symbol for n in dims if isinstance(n, Size) for symbol in symbols_in(n)}
