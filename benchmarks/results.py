"""What was measured on a workload, the targets, and the tables."""

import math
import statistics
from collections.abc import Sequence

import attrs
import torch

from anfopt.check.compare import tolerance
from anfopt.check.measure import Measurement
from anfopt.cli.terminal import say, table
from anfopt.support.sizes import format_flops, format_size

from .workloads import WORKLOADS

ENGINES = {
    "eager": "eager torch",
    "compile": "torch.compile, freezing",
    "onnx": "ONNX Runtime",
    "openvino": "OpenVINO",
    "anfopt": "anfopt, tuned runtime",
    "saved": "saved file, plain torch",
}
PEERS = ("eager", "compile", "onnx", "openvino")


def memory_share(workload: str, device: str) -> float | None:
    """The share of eager's working memory that is the workload's budget, if it has one."""
    if device != "cpu":
        return 1 / 4
    return 1 / 3 if workload in ("vae", "unet3d") else None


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
    device: str = "cpu"
    budget: int | None = None

    @property
    def fastest_peer(self) -> str | None:
        """Of those that were measured."""
        measured = (name for name in PEERS if name in self.engines)
        return min(measured, key=lambda name: self.engines[name].seconds, default=None)

    @property
    def lead(self) -> float | None:
        return self.speed_over(self.fastest_peer)

    @property
    def share(self) -> float | None:
        """anfopt's working memory over eager's."""
        ours, eager = (getattr(self.engines.get(n), "memory", None) for n in ("anfopt", "eager"))
        if ours is None or eager is None:
            return None
        return ours / eager if eager else math.inf

    def speed_over(self, peer: str | None) -> float | None:
        if not {"anfopt", peer} <= self.engines.keys():
            return None
        return self.engines[peer].seconds / self.engines["anfopt"].seconds

    def targets(self) -> list[Target]:
        """The targets that the engines measured can decide."""
        found = [
            Target(f"error, {ENGINES[name]}", got.error, tolerance(torch.float32))
            for name, got in self.engines.items()
            if name in ("anfopt", "saved") and got.error is not None
        ]
        limit = memory_share(self.workload, self.device)
        bounds = [("share of eager's memory", self.share, limit or 0.25, False)]
        if self.device != "cpu":
            speed = self.speed_over("eager")
            bounds.append(("time over eager's", speed and 1 / speed, 1.1, False))
        else:
            bounds.append(("speed over the fastest peer", self.lead, 1.15, True))
        if not limit:
            bounds.append(("speed over eager", self.speed_over("eager"), 2, True))
        found += (Target(*bound) for bound in bounds if bound[1] is not None)
        return [*found, Target("seconds to optimize", self.optimize_seconds, 30)]

    def to_json(self) -> dict[str, object]:
        return attrs.asdict(self) | {"targets": [target.to_json() for target in self.targets()]}


@attrs.frozen
class Small:
    """The best times on a small input."""

    workload: str
    shape: tuple[int, ...]
    eager_seconds: float
    seconds: float
    error: float

    def targets(self) -> list[Target]:
        return [
            Target("small input: error", self.error, tolerance(torch.float32)),
            Target("small input: time over eager's", self.seconds / self.eager_seconds, 1.05),
        ]

    def to_json(self) -> dict[str, object]:
        return attrs.asdict(self) | {"targets": [target.to_json() for target in self.targets()]}


def joint_targets(outcomes: Sequence[Outcome]) -> list[Target]:
    """Geometric means, if every workload was measured on the CPU."""
    if {each.workload for each in outcomes if each.device == "cpu"} != WORKLOADS.keys():
        return []
    bounds = [
        ("mean speed over the fastest peer", [each.lead for each in outcomes], 1.75, True),
        ("mean share of eager's memory", [each.share for each in outcomes], 0.1, False),
    ]
    return [
        Target(name, statistics.geometric_mean(values) if all(values) else 0, bound, at_least)
        for name, values, bound, at_least in bounds
        if None not in values
    ]


def print_summary(outcomes: Sequence[Outcome], peak: float) -> None:
    """anfopt beside the fastest peer, for each workload that has both."""
    rows = [
        [
            got.workload,
            ENGINES[got.fastest_peer],
            f"{got.engines[got.fastest_peer].seconds:.3f} s",
            f"{got.engines['anfopt'].seconds:.3f} s",
            f"{got.lead:.2f}x",
            "-" if got.share is None else f"{got.share:.1%}",
            f"{got.flops / got.engines['anfopt'].seconds / peak:.0%}",
        ]
        for got in outcomes
        if got.lead
    ]
    if not rows:
        return
    heads = ["workload", "fastest peer", "its time", "anfopt", "lead", "of eager's memory"]
    table([*heads, "of peak"], rows, left=2)
    if absent := [ENGINES[name] for name in PEERS if name not in outcomes[0].engines]:
        say(f"Peers that were not measured: {'; '.join(absent)}.")
    say()


def print_small(outcomes: Sequence[Small]) -> None:
    rows = [
        [
            got.workload,
            "x".join(map(str, got.shape)),
            f"{got.eager_seconds * 1000:.2f} ms",
            f"{got.seconds * 1000:.2f} ms",
            f"{got.eager_seconds / got.seconds:.2f}x",
            f"{got.error:.1e}",
        ]
        for got in outcomes
    ]
    table(["small input", "shape", "eager torch", "anfopt", "speed-up", "error"], rows, left=2)
    say()


def print_outcome(outcome: Outcome, peak: float) -> None:
    eager = outcome.engines.get("eager")
    rows = [
        [
            ENGINES[name],
            f"{got.seconds:.3f} s",
            f"{eager.seconds / got.seconds:.2f}x" if eager else "-",
            f"{outcome.flops / got.seconds / peak:.0%}",
            format_size(got.memory),
            format_size(outcome.predicted.get(name)),
            "-" if got.error is None else f"{got.error:.1e}",
        ]
        for name, got in outcome.engines.items()
    ]
    title = f"{outcome.workload}, {format_flops(outcome.flops)}FLOP"
    title += f", budget {format_size(outcome.budget)}" if outcome.budget else ""
    table([title, "time", "speed-up", "of peak", "memory", "predicted", "error"], rows)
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
