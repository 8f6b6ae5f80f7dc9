"""A workload under memory budgets, each a share of what eager torch needs."""

import functools
import math
import time
from collections.abc import Sequence
from pathlib import Path

import attrs
import torch

import anfopt
from anfopt.check.compare import relative_error, tolerance
from anfopt.check.engines import plain_file, tuned_file
from anfopt.check.measure import Job, Measurement, measure
from anfopt.cli.terminal import complain, say, table
from anfopt.errors import BudgetError
from anfopt.ir import FuncGraph
from anfopt.support.sizes import format_size

from .results import Target
from .workloads import WORKLOADS, build

MIB = 1 << 20
DIVISORS = (3, 8, 16, 6, 4, 2, 1.5, 1)
"""Of eager's working memory. The first three budgets that the planner can meet are measured."""

TIME_BOUNDS = {
    "vae": {3: 1, 8: 4},
    "unet3d": {3: 1, 8: 4},
    "vocoder": {8: 1},
    "unet2d": {8: 1},
    "mobilenet": {8: 1},
}
"""The shares of eager's memory that a workload must run in, and in what multiple of its time."""

GROWN = "unet2d"
_STRIDE, _REACH, _BAND = 16, 128, 64
"""Its coarsest stride, a bound on its receptive radius, and the width of a band that is checked."""


@attrs.frozen
class Trial:
    """One budget. Either it was `measured`, or the planner gave a `refusal`."""

    label: str
    budget: int
    planning_seconds: float
    output_bytes: int
    predicted: int
    """The plan's peak or, after a refusal, the smallest budget that would do."""
    recomputed: float = 0.0
    measured: Measurement | None = None
    refusal: str | None = None

    @property
    def memory(self) -> float:
        return (
            math.inf if not self.measured or self.measured.memory is None else self.measured.memory
        )

    @property
    def seconds(self) -> float:
        return self.measured.seconds if self.measured else math.inf

    def targets(self, slack: int) -> list[Target]:
        found = [Target(f"{self.label}: seconds to plan", self.planning_seconds, 10)]
        if self.measured:
            error = math.inf if self.measured.error is None else self.measured.error
            miss, allowed = abs(self.predicted - self.memory), max(self.memory / 5, 64 * MIB)
            found += [
                Target(f"{self.label}: error", error, tolerance(torch.float32)),
                Target(f"{self.label}: MiB used", self.memory / MIB, (self.budget + slack) / MIB),
                Target(f"{self.label}: MiB mispredicted", miss / MIB, allowed / MIB),
            ]
        return found


@attrs.frozen
class Budgets:
    workload: str
    device: str
    eager: Measurement
    trials: dict[float, Trial]
    """By the divisor of eager's memory."""
    grown: Trial | None = None
    """Ten times the pixels, in the budget of an eighth plus the growth of the output."""

    @property
    def slack(self) -> int:
        """What the libraries' own caches may add to a budget."""
        return 64 * MIB if self.device == "cpu" else 0

    def targets(self) -> list[Target]:
        count = sum(trial.measured is not None for trial in self.trials.values())
        found = [Target("budgets measured", count, 3, at_least=True)]
        for divisor, trial in self.trials.items():
            found += trial.targets(self.slack)
            if bound := TIME_BOUNDS.get(self.workload, {}).get(int(divisor)):
                share, slowdown = (
                    trial.memory / _used(self.eager),
                    trial.seconds / self.eager.seconds,
                )
                found.append(Target(f"{trial.label}: share of eager's memory", share, 1 / divisor))
                found.append(Target(f"{trial.label}: time over eager's", slowdown, bound))
        if grown := self.grown:
            base = self.trials[8]
            planning = grown.planning_seconds / base.planning_seconds
            found += grown.targets(self.slack)
            found.append(
                Target(f"{grown.label}: time over 1/8's", grown.seconds / base.seconds, 11)
            )
            found.append(Target(f"{grown.label}: planning over 1/8's", planning, 2))
        return found

    def to_json(self) -> dict[str, object]:
        return attrs.asdict(self) | {"targets": [target.to_json() for target in self.targets()]}


def run_budgets(name: str, scale: float, model: Path, job: Job, eager: Measurement) -> Budgets:
    """`job` has the inputs, eager's outputs, the device and the number of calls."""
    graph = anfopt.load(model)
    trials: dict[float, Trial] = {}
    for divisor in DIVISORS:
        budget = int(_used(eager) / divisor)
        least = max((trial.predicted for trial in trials.values() if trial.refusal), default=0)
        if budget >= least or divisor in DIVISORS[:2]:
            trials[divisor] = try_budget(name, f"1/{divisor}", graph, budget, job)
            over = trials[divisor].memory - budget
            if divisor in TIME_BOUNDS.get(name, {}) and 0 < over < budget:
                # The libraries' caches come on top of a budget, but count towards a share.
                lower = int(budget - over) - 4 * MIB
                trials[-divisor] = trials.pop(divisor)  # still listed, with no share to meet
                trials[divisor] = try_budget(name, f"1/{divisor}, less caches", graph, lower, job)
        if sum(trial.measured is not None for trial in trials.values()) >= 3 and divisor != 3:
            break
    grown = _grown(scale, trials[8], job) if name == GROWN and trials[8].measured else None
    return Budgets(name, job.device, eager, trials, grown)


def _used(eager: Measurement) -> int:
    """At least a mebibyte, so that every share is a budget."""
    return max(eager.memory or 0, MIB)


def try_budget(
    name: str, label: str, graph: FuncGraph, budget: int, job: Job, runtime: str = "torch"
) -> Trial:
    complain(f"{name}: {label}, {format_size(budget)}...")
    output, start = graph.output.abstract.nbytes, time.perf_counter()
    try:
        result = anfopt.optimize(graph, max_memory=budget, device=job.device, runtime=runtime)
    except BudgetError as error:
        seconds = time.perf_counter() - start
        return Trial(label, budget, seconds, output, error.smallest, refusal=str(error))
    seconds, report = time.perf_counter() - start, result.report
    engine, file, predicted = tuned_file, "planned.anf", report.after.memory_tuned
    if runtime == "plain":
        engine, file, predicted = plain_file, "planned.pt2", report.after.memory_plain
    saved = job.inputs.with_name(file)
    anfopt.save(result.graph, saved)
    got = measure(attrs.evolve(job, name=label, engine=functools.partial(engine, saved)))
    recomputed = report.recomputed_flops / report.before.flops
    return Trial(label, budget, seconds, output, predicted, recomputed, got)


def _grown(scale: float, base: Trial, job: Job) -> Trial:
    side = WORKLOADS[GROWN][1][-1]
    extent = _STRIDE * math.ceil(side * scale * math.sqrt(10) / _STRIDE)
    module, (x,) = build(GROWN, extent / side)
    graph = anfopt.from_torch(module, (x,))
    inputs, outputs = (job.inputs.with_name(name) for name in ("grown_inputs", "grown_outputs"))
    torch.save([x], inputs)
    budget = base.budget + graph.output.abstract.nbytes - base.output_bytes
    job = attrs.evolve(job, inputs=inputs, keep=outputs, reference=None)
    trial = try_budget(GROWN, "10x pixels", graph, budget, job)
    if trial.measured is None:
        return trial
    (y,) = torch.load(outputs, weights_only=True, mmap=True)
    error = max(_band_error(module, x, y, axis) for axis in (2, 3))
    return attrs.evolve(trial, measured=attrs.evolve(trial.measured, error=error))


def _band_error(module: torch.nn.Module, x: torch.Tensor, y: torch.Tensor, axis: int) -> float:
    """`y` against eager torch on a middle band, which crosses every cut along the other axis."""
    extent = x.shape[axis]
    start = extent // 2 // _STRIDE * _STRIDE
    width = min(_BAND, extent - start)
    low, high = max(start - _REACH, 0), min(start + width + _REACH, extent)
    want = module(x.narrow(axis, low, high - low)).narrow(axis, start - low, width)
    return relative_error(y.narrow(axis, start, width), want)


def print_budgets(outcome: Budgets) -> None:
    eager = outcome.eager
    trials: Sequence[Trial] = [*outcome.trials.values(), *filter(None, [outcome.grown])]
    rows = [
        [
            "eager torch",
            "",
            "",
            "",
            format_size(eager.memory),
            "",
            f"{eager.seconds:.3f} s",
            "",
            "",
            "",
        ]
    ]
    for trial in trials:
        cells = [
            format_size(trial.budget),
            f"{trial.planning_seconds:.2f} s",
            format_size(trial.predicted),
        ]
        if got := trial.measured:
            cells += [
                format_size(got.memory),
                "yes" if trial.memory <= trial.budget + outcome.slack else "NO",
                f"{got.seconds:.3f} s",
                "-" if trial is outcome.grown else f"{got.seconds / eager.seconds:.2f}x",
                f"{trial.recomputed:.0%}",
                f"{got.error:.1e}",
            ]
        else:
            cells += ["refused", *[""] * 5]
        rows.append([trial.label, *cells])
    header = "budget,planning,predicted,measured,holds,time,of eager's,recomputed,error"
    table([outcome.workload, *header.split(",")], rows)
    for trial in trials:
        if trial.refusal:
            say(f"{trial.label}: {trial.refusal}")
    say()
