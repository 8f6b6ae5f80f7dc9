"""What an optimization did, and why. These fields are the keys of the JSON report."""

from __future__ import annotations

import json
import math
from typing import Any, Literal, TypeAlias

import attrs

VERSION = 1

Outcome: TypeAlias = Literal[
    "input", "streamed", "split", "fused", "merged", "removed", "whole", "refused", "unplanned"
]
Rule: TypeAlias = Literal["dtype", "spread", "ties", "infinities", "undecided"]


@attrs.frozen
class Decision:
    """What a pass did with a node. `outcome` is "refused", or a word such as "split"."""

    pass_name: str
    node: str
    outcome: str
    detail: str


@attrs.frozen
class Step:
    """One call of the root graph: `memory` bytes are in use on `device`, `held` as whole tensors.

    A whole loop is one step, and `region` is then its place in `Report.regions`. `layer` names
    the node of the source that is being computed when the step is fullest, also inside a loop.
    """

    node: str
    device: str
    memory: int
    held: int
    flops: int
    region: int | None = None
    layer: str | None = None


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
    timeline_tuned: tuple[Step, ...] = attrs.field(default=(), repr=False)
    timeline_plain: tuple[Step, ...] = attrs.field(default=(), repr=False)
    unbounded: str | None = None
    """The first node whose size depends on the data and has no bound. Then the figures are None."""
    launches: int | None = None
    """The kernels that one call launches: the source's in plain torch, the result's as planned."""


@attrs.frozen
class RankSummary:
    """One rank's share of a call: its work, predicted working memory, and the bytes it sends."""

    flops: int
    memory: int
    sent: int


@attrs.frozen
class Node:
    """A node of the source, and what became of it.

    `inputs`, `regions` and `decisions` are places in the report's `nodes`, `regions` and
    `decisions`. A `barrier` needs statistics of a whole tensor, which are gathered strip by strip.
    """

    name: str
    module: tuple[str, ...]
    type: str
    output: str
    bytes: int
    flops: int
    inputs: tuple[int, ...]
    outcome: Outcome
    reason: str
    regions: tuple[int, ...] = ()
    devices: tuple[str, ...] = ()
    barrier: bool = False
    decisions: tuple[int, ...] = ()


@attrs.frozen
class Region:
    """Operators that run together, strip by strip, and make the whole tensors `results`."""

    name: str
    detail: str
    devices: tuple[str, ...]
    results: tuple[str, ...]
    flops: int


@attrs.frozen
class Output:
    """An output of the result. `borders` has, for each axis, the indices where a piece starts."""

    name: str
    borders: tuple[tuple[int, ...], ...]


@attrs.frozen
class ErrorView:
    """The largest relative error in each cell of a grid over one or two `axes` of an output.

    A cell spans `cell` elements along each. `levels` is base64, one byte a cell, row by row: 0 for
    no error, 255 for an infinite one, and else an error of at most `10 ** ((level - 200) / 10)`.
    """

    axes: tuple[int, ...]
    cell: tuple[int, ...]
    size: tuple[int, ...]
    levels: str = attrs.field(repr=False)


@attrs.frozen
class OutputCheck:
    """One output against its reference. `worst` is the index of the element that is most off.

    `rule` is what decided it. `spread` is the source's error against itself, where that was
    measured. `excused` elements differ as the rule allows, and do not count towards `error`.
    """

    name: str
    ok: bool
    error: float
    tolerance: float
    problem: str | None = None
    shape: tuple[int, ...] | None = None
    worst: tuple[int, ...] | None = None
    views: tuple[ErrorView, ...] = ()
    rule: Rule = "dtype"
    spread: float | None = None
    excused: int = 0

    @property
    def verdict(self) -> str:
        """The rule, and how the output fares by it, in words."""
        if self.problem:
            return self.problem
        side = "within" if self.ok else "over"
        count = f"{self.excused:,} element{'s' * (self.excused != 1)}"
        if self.rule == "spread":
            return f"{side} {self.tolerance:.1e}, four times the source's spread against itself"
        if self.rule == "ties" and self.ok:
            return f"equal, but for {count} whose scores tie within the tolerance"
        if self.rule == "ties":
            return "not equal, where its scores do not tie"
        if not self.tolerance:
            return "equal" if self.ok else "not equal"
        plain = f"{side} {self.tolerance:.0e}, the tolerance of its dtype"
        return f"{plain}, but for {count} where infinities meet" if self.excused else plain


@attrs.frozen
class Check:
    """A comparison: the largest relative error of `subject` against `reference`, on `input`."""

    subject: str
    reference: str
    error: float
    ok: bool = True
    outputs: tuple[OutputCheck, ...] = ()
    input: str = "the given input"


@attrs.frozen
class Failure:
    """Why there is no result. Over a budget, `smallest` bytes would do, and `node` sets that."""

    kind: Literal["mismatch", "over_budget"]
    message: str
    smallest: int | None = None
    node: str | None = None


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
    ranks: list[RankSummary] = attrs.field(factory=list)
    saved_flops: int = 0
    """The work that the planner took out by merging operators."""
    model: str = ""
    """The name of the source's file, or else of its graph."""
    runtime: Literal["torch", "onnxruntime", "plain"] = "torch"
    """What the plan and the budget are for."""
    failure: Failure | None = None
    regions: list[Region] = attrs.field(factory=list, repr=False)
    outputs: list[Output] = attrs.field(factory=list, repr=False)
    nodes: list[Node] = attrs.field(factory=list, repr=False)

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

    def peak_of(self, summary: Summary | None) -> Step | None:
        """The fullest step on the runtime that the plan and the budget are for."""
        if summary is None:
            return None
        steps = summary.timeline_tuned if self.runtime == "torch" else summary.timeline_plain
        return max(steps, key=lambda step: step.memory, default=None)

    def to_json(self) -> str:
        return json.dumps(as_data(self), indent=2) + "\n"


def as_data(report: Report) -> dict[str, Any]:
    """The JSON report. JSON has no infinity, so an error that no number measures is None."""
    fields = attrs.asdict(report, value_serializer=lambda _, __, v: None if v == math.inf else v)
    return {"version": VERSION, **fields, "recomputed_flops": report.recomputed_flops}
