"""The plans of one run of `anfopt.run`, which all its files share."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

from ..api import StrategyLike, optimize, require_one_process
from ..errors import InputError
from ..ir import FuncGraph
from ..pipeline.budgets import automatic_budget
from ..pipeline.orders import Orders
from ..pipeline.streaming import Streamer
from ..report.model import Decision, Report
from ..runtime.module import MAX_SIZES
from ..strategy.file import load_strategy
from ..support.recent import Recent
from ..support.sizes import AUTO, Size, parse_budget

_SHARE = 4
"""One part in so many of a budget is for the files before and after the one that is computed."""
_AHEAD = 1 << 30
"""The same in bytes, where there is no budget."""


class Planner:
    """Without a budget or a strategy, those that the model records hold."""

    def __init__(
        self,
        model: Any,
        device: str,
        max_memory: Size | None,
        strategy: StrategyLike | None,
        tune: bool,
    ) -> None:
        if not isinstance(tune, bool):
            raise InputError(f"tune must be True or False, not {tune!r}")
        self.device, self._tune, self._budget = device, tune, parse_budget(max_memory)
        self._strategy = None if strategy is None else load_strategy(strategy)
        if self._strategy:
            require_one_process(self._strategy)
        follows = isinstance(model, FuncGraph) and max_memory is None and strategy is None
        self._is_recorded = follows and bool(Orders.of(model).max_memory)
        self._recent = Recent[Streamer](MAX_SIZES)
        self._latest: Streamer | None = None
        self.refusals: list[Decision] = []
        """What the strategy or --tune asked for in vain, in any plan."""

    def note(self, report: Report) -> None:
        if self._strategy or self._tune:
            self.refusals += [each for each in report.refusals if each not in self.refusals]

    @property
    def spare(self) -> int:
        """The bytes that other files may hold while one is computed."""
        if self._is_recorded or isinstance(self._budget, str):
            return 0
        return _AHEAD if self._budget is None else self._budget // _SHARE

    def streamer(self, graph: FuncGraph, key: Hashable, reserved: int = 0) -> Streamer:
        """Graphs with equal keys compute the same. `reserved` bytes are left to others."""
        if self._budget == AUTO:
            self._budget = automatic_budget(graph, self.device, self._strategy)
        budget = self._budget - reserved if isinstance(self._budget, int) else None
        return self._recent.get((key, budget), functools.partial(self._made, graph, budget))

    def _made(self, graph: FuncGraph, budget: int | None) -> Streamer:
        keywords: dict[str, Any] = {
            "strategy": self._strategy,
            "max_memory": budget,
            "device": self.device,
        }
        if self._tune:
            tuned = optimize(graph, mapped_outputs=True, runtime="torch", tune=True, **keywords)
            keywords["strategy"] = tuned.strategy
            self.note(tuned.report)
        self._latest = Streamer(graph, like=self._latest, **keywords)
        return self._latest
