"""What an optimization did, and why."""

from __future__ import annotations

import attrs


@attrs.frozen
class Decision:
    """What a pass did with a node. `outcome` is "refused", or a word such as "split"."""

    pass_name: str
    node: str
    outcome: str
    detail: str


@attrs.define
class Report:
    decisions: list[Decision] = attrs.field(factory=list)

    @property
    def refusals(self) -> list[Decision]:
        return [decision for decision in self.decisions if decision.outcome == "refused"]
