"""The planner's estimate of what a streamed call on a GPU holds for its outputs from the start."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from anfopt.analysis.reserve import output_bytes
from anfopt.ir import AnfNode

from .partition import Task, results_of
from .sweep import Sweep


class EarlyOutputs:
    """Follows the tasks of one plan in order. `last` has the last task that reads each tensor."""

    def __init__(self, outputs: Iterable[AnfNode], last: Mapping[AnfNode, Task]) -> None:
        self._unmade, self._last = set(outputs), last

    def beside(self, task: Task, alive: Iterable[AnfNode]) -> int:
        """The bytes of those that are still to come, but for a tensor that borrows one."""
        if not self._unmade:
            return 0
        if isinstance(task, Sweep):
            self._unmade.difference_update(results_of(task))
        room = max((output.abstract.nbytes for output in self._unmade), default=0)
        gone = (node.abstract.nbytes for node in alive if self._dies_before(node))
        return max(output_bytes(self._unmade) - max((n for n in gone if n <= room), default=0), 0)

    def _dies_before(self, node: AnfNode) -> bool:
        reader = self._last.get(node)
        return isinstance(reader, Sweep) and self._unmade.isdisjoint(results_of(reader))
