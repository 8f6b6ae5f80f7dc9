"""What was measured on a workload, the targets, and the tables."""

import math
from collections.abc import Sequence

import attrs
import torch

from anfopt.cli.terminal import flops, say, size, table
from anfopt.compare import tolerance
from anfopt.measure import Measurement

ENGINES = {
    "eager": "eager torch",
    "compile": "torch.compile, freezing",
    "anfopt": "anfopt, tuned runtime",
    "saved": "saved file, plain torch",
}


@attrs.frozen
class Target:
    name: str
    value: float
    bound: float
    at_least: bool = False

    @property
    def met(self) -> bool:
        return self.value >= self.bound if self.at_least else self.value <= self.bound

    def to_json(self) -> dict[str, object]:
        value = self.value if math.isfinite(self.value) else None
        return attrs.asdict(self) | {"value": value, "met": self.met}


@attrs.frozen
class Outcome:
    workload: str
    flops: int
    optimize_seconds: float
    predicted: dict[str, int]
    """Working memory by engine, as the report of `anfopt optimize` gives it."""
    engines: dict[str, Measurement]

    def targets(self) -> list[Target]:
        """The targets that the engines measured can decide."""
        found = [
            Target(f"error, {ENGINES[name]}", got.error, tolerance(torch.float32))
            for name, got in self.engines.items()
            if name in ("anfopt", "saved") and got.error is not None
        ]
        ours, eager, compiled = map(self.engines.get, ("anfopt", "eager", "compile"))
        if ours and eager:
            found.append(Target("speed over eager", eager.seconds / ours.seconds, 2, True))
        if ours and compiled:
            found.append(Target("speed over compile", compiled.seconds / ours.seconds, 1.1, True))
        if ours and eager and ours.memory is not None and eager.memory is not None:
            share = ours.memory / eager.memory if eager.memory else math.inf
            found.append(Target("share of eager's memory", share, 0.25))
        return [*found, Target("seconds to optimize", self.optimize_seconds, 30)]

    def to_json(self) -> dict[str, object]:
        return attrs.asdict(self) | {"targets": [target.to_json() for target in self.targets()]}


def print_outcome(outcome: Outcome, rate: float) -> None:
    eager = outcome.engines.get("eager")
    rows = [
        [
            ENGINES[name],
            f"{got.seconds:.3f} s",
            f"{eager.seconds / got.seconds:.2f}x" if eager else "-",
            f"{outcome.flops / got.seconds / rate:.0%}",
            size(got.memory),
            size(outcome.predicted.get(name)),
            "-" if got.error is None else f"{got.error:.1e}",
        ]
        for name, got in outcome.engines.items()
    ]
    title = f"{outcome.workload}, {flops(outcome.flops)}FLOP"
    table([title, "time", "speed-up", "of matmul", "memory", "predicted", "error"], rows)
    say()


def print_targets(targets: Sequence[tuple[str, Target]]) -> None:
    rows = [
        [
            workload,
            target.name,
            f"{target.value:.4g}",
            f"{'>=' if target.at_least else '<='} {target.bound:.4g}",
            "met" if target.met else "MISSED",
        ]
        for workload, target in targets
    ]
    table(["workload", "target", "measured", "bound", ""], rows, left=2)
