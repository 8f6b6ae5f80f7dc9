"""The pass base class, what a pass is given, and the registry of passes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

import attrs

from .analysis.bounds import Largest
from .ir import FuncGraphManager
from .report.model import Decision, Report
from .strategy.model import RegionStrategy, Strategy
from .target import Target

Gather: TypeAlias = Literal["first", "all", "none"]


@attrs.frozen
class Ranks:
    """A job on `count` ranks, as rank `own` sees it. `gather` says which get the outputs whole."""

    count: int
    own: int = 0
    gather: Gather = "first"

    def collects(self, rank: int) -> bool:
        return self.gather == "all" or (self.gather == "first" and rank == 0)


@attrs.define
class Precedents:
    """What searches have found for the same graph at other sizes. The planner tries that first.

    Each plan goes by how many times larger the input is now.
    """

    plans: Mapping[float, Sequence[RegionStrategy]] = attrs.field(factory=dict)
    sufficed: bool = False
    """Set by the planner if it did not have to search."""


@attrs.frozen
class PassContext:
    """The job that a pass is part of. `device` is the default one."""

    strategy: Strategy | None = None
    device: str = "cpu"
    report: Report = attrs.field(factory=Report)
    target: Target = attrs.Factory(lambda self: Target(self.device), takes_self=True)
    max_memory: int | None = None
    """The most working memory, in bytes, on each device that computes."""
    mapped_outputs: bool = False
    """Whether the outputs go to memory-mapped files, and so are not working memory."""
    plan: list[RegionStrategy] = attrs.field(factory=list)
    """Filled by the planner: regions that reproduce all that it chose."""
    evaluate_foreign: Callable[[Any, Sequence[Any]], Any] | None = None
    """Computes an operator of another format than torch, from the values of its operands."""
    ranks: Ranks | None = None
    """Set when the graph is to be sharded; `device` and `max_memory` are then each rank's."""
    largest_result: Largest | None = None
    """Bounds the result of an ONNX operator whose size depends on the data."""
    max_shape: Mapping[str, tuple[int, ...]] = attrs.field(factory=dict)
    """The largest sizes of every dynamic input, by name. The budget holds up to them."""
    precedents: Precedents = attrs.field(factory=Precedents)


class Pass:
    """A transformation: a frozen attrs class whose fields are its options."""

    __slots__ = ()
    name: ClassVar[str]
    reads_weights: ClassVar[bool] = False
    """Whether it takes weights for constants. Then it is skipped on a graph that trains them."""

    def run(self, manager: FuncGraphManager, context: PassContext) -> bool:
        """Edit `manager.root` through the manager, and say whether anything changed."""
        raise NotImplementedError

    def note(self, context: PassContext, node: str, outcome: str, detail: str) -> None:
        context.report.decisions.append(Decision(self.name, node, outcome, detail))


P = TypeVar("P", bound=type[Pass])
registry: dict[str, type[Pass]] = {}


def register_pass(cls: P) -> P:
    """Class decorator: make a pass available under its `name`."""
    registry[cls.name] = cls
    return cls
