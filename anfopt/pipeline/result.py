"""What `optimize` returns."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from ..ir import FuncGraph
from ..report.model import Report
from ..strategy.model import Strategy


@attrs.frozen
class Result:
    """The optimized `graph`, its `report`, the `source` graph with its shapes fixed, and a
    `strategy` that makes the same graph of that source.

    If the source is still dynamic, the report and the strategy are for the sizes `max_shape`.
    """

    graph: FuncGraph
    report: Report
    source: FuncGraph
    strategy: Strategy
    max_shape: Mapping[str, tuple[int, ...]] = attrs.field(factory=dict)
