"""What an optimization did, and why."""

from __future__ import annotations

import json

import attrs

__all__ = ["Check", "Decision", "Report", "Summary"]

VERSION = 1


@attrs.frozen
class Decision:
    """What a pass did with a node. `outcome` is "refused", or a word such as "split"."""

    pass_name: str
    node: str
    outcome: str
    detail: str


@attrs.frozen
class Summary:
    """A graph in figures. Sizes are bytes; what depends on an unfixed input shape is None."""

    nodes: int
    weights: int
    flops: int | None
    memory_tuned: int | None
    """Predicted working memory on the tuned runtime."""
    memory_plain: int | None
    """Predicted working memory in the saved file's own runtime: plain torch or ONNX Runtime."""
    peaks: dict[str, int] = attrs.field(factory=dict)
    """`memory_tuned` on each device that computes."""


@attrs.frozen
class Check:
    """A comparison that passed: the largest relative error of `subject` against `reference`."""

    subject: str
    reference: str
    error: float


@attrs.define
class Report:
    """`passes` are the names of those that ran; `notes` say what a reader should also know."""

    decisions: list[Decision] = attrs.field(factory=list)
    passes: list[str] = attrs.field(factory=list)
    before: Summary | None = None
    after: Summary | None = None
    checks: list[Check] = attrs.field(factory=list)
    notes: list[str] = attrs.field(factory=list)
    budget: int | None = None
    saved_flops: int = 0
    """The work that the planner took out by merging operators."""

    @property
    def recomputed_flops(self) -> int | None:
        """The work that the result does more than once."""
        before, after = (each.flops if each else None for each in (self.before, self.after))
        if before is None or after is None:
            return None
        return max(after + self.saved_flops - before, 0)

    @property
    def refusals(self) -> list[Decision]:
        return [decision for decision in self.decisions if decision.outcome == "refused"]

    def to_json(self) -> str:
        fields = attrs.asdict(self) | {"recomputed_flops": self.recomputed_flops}
        return json.dumps({"version": VERSION, **fields}, indent=2) + "\n"
