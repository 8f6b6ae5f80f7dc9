"""What `optimize` returns."""

from __future__ import annotations

import attrs

from ..ir import FuncGraph
from ..report.model import Report
from ..strategy.model import Strategy


@attrs.frozen
class Result:
    """The optimized `graph`, its `report`, the `source` graph with its shapes fixed, and a
    `strategy` that makes the same graph of that source."""

    graph: FuncGraph
    report: Report
    source: FuncGraph
    strategy: Strategy
