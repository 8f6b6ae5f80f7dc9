"""One architecture, from each source, in this process."""

import collections
import copy
import enum
import json
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import attrs
import onnxruntime
import torch
from torch import Tensor, nn

import anfopt
from anfopt.check.compare import relative_error, tolerance
from anfopt.errors import BudgetError
from anfopt.support.host import ResidentMeter

from ..workloads import ramp_input
from .building import Architecture, enliven

SHARE = 4
"""The budget is eager's working memory over this."""
SPREADS = 4
"""Where eager's own rounding is large, an answer may differ from it by this many times as much."""
SLACK = 64 << 20
"""What the libraries' own caches may add to a budget."""


class Source(enum.StrEnum):
    """How the model gets to anfopt: as a file of either format, or through `anfopt.compile`."""

    PT2 = "pt2"
    ONNX = "onnx"
    MODULE = "module"


@attrs.frozen
class Cost:
    """The least CPU time of some calls, and their largest working memory."""

    seconds: float
    memory: int


@attrs.define
class Outcome:
    """What is known of a model from one source. A `failure` leaves the rest unfinished."""

    name: str
    source: Source
    eager: Cost | None = None
    budget: int | None = None
    """A quarter of eager's memory or, after a `refusal`, the smallest budget that it named."""
    refusal: str | None = None
    planning_seconds: float | None = None
    recomputed: float | None = None
    whole: dict[str, int] = attrs.field(factory=dict)
    """Why nodes whose results are large beside the budget ran whole, and how many of each."""
    measured: Cost | None = None
    error: float | None = None
    tolerance: float = tolerance(torch.float32)
    failure: str | None = None

    @property
    def verdict(self) -> str:
        if self.failure:
            return "no export" if self.failure.startswith(_NO_EXPORT) else "FAILED"
        if self.error is not None and self.error > self.tolerance:
            return "WRONG"
        if self.measured and self.measured.memory > self.budget + SLACK:
            return "OVER"
        return "refused" if self.refusal else "fits"

    @property
    def speed(self) -> float | None:
        """As a multiple of eager's."""
        return self.measured and self.eager.seconds / self.measured.seconds


_NO_EXPORT = "torch cannot export it"


class ExportError(Exception):
    """Not anfopt's fault: there is no file to give it."""


def cost_of(model: Callable[[Tensor], Tensor], x: Tensor, calls: int) -> tuple[Cost, Tensor]:
    given = x.clone()  # some models overwrite their input
    meter, times, peaks = ResidentMeter(), [], []
    for _ in range(calls):
        y = None  # or the last result would count towards this call
        given.copy_(x)
        meter.start()
        start = time.thread_time()
        y = model(given)
        times.append(time.thread_time() - start)
        peaks.append(meter.peak())
    return Cost(min(times), max(peaks)), y


class Subject:
    """A model and its files in `folder`. Whatever is there already is not made again."""

    def __init__(self, name: str, architecture: Architecture, folder: Path) -> None:
        self.name, self._architecture, self._stem = name, architecture, folder / name
        torch.manual_seed(0)
        self.x = ramp_input(architecture.shape)
        self._module: nn.Module | None = None

    def module(self) -> nn.Module:
        if self._module is None:
            self._module = self._architecture.module()
            enliven(self._module, self.x.clone())
        return self._module

    def eager(self) -> tuple[Cost, Tensor]:
        figures, result = self._stem.with_suffix(".json"), self._stem.with_suffix(".result")
        if not figures.exists():
            cost, y = cost_of(self.module(), self.x, calls=1)  # `enliven` has made the first
            if not (y.isfinite().all() and y.std() > 0):
                raise ValueError("its result is constant or not finite, and would prove nothing")
            torch.save(y, result)
            figures.write_text(json.dumps(attrs.astuple(cost)))
        return Cost(*json.loads(figures.read_text())), torch.load(result, weights_only=True)

    def spread(self, result: Tensor) -> float:
        """The error of eager's own `result`, against the model in float64."""
        path = self._stem.with_suffix(".wide")
        if not path.exists():
            torch.save(copy.deepcopy(self.module()).double()(self.x.double()), path)
        return relative_error(result.double(), torch.load(path, weights_only=True))

    def file(self, source: Source) -> Path:
        path = self._stem.with_suffix(f".{source}")
        if not path.exists():
            module = self.module()
            try:
                _EXPORTERS[source](module, self.x.clone(), path)
            except Exception as error:
                raise ExportError(f"{_NO_EXPORT}: {_first_line(error)}") from error
        return path


def _export_pt2(module: nn.Module, x: Tensor, path: Path) -> None:
    torch.export.save(torch.export.export(module, (x,)), path)


def _export_onnx(module: nn.Module, x: Tensor, path: Path) -> None:
    """By tracing, as most published files were made."""
    torch._C._jit_set_onnx_log_output_stream("stderr")  # a failure prints the whole graph
    torch.onnx.export(module, (x,), path, dynamo=False, opset_version=17)
    try:
        onnxruntime.InferenceSession(path)
    except Exception:  # tracing can write a file that is not valid
        path.unlink()
        raise


_EXPORTERS = {Source.PT2: _export_pt2, Source.ONNX: _export_onnx}


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _within_budget(outcome: Outcome, plan: Callable[[int], object]) -> object:
    """What `plan` makes of the budget, or else of the smallest that its refusal names."""
    start = time.process_time()
    try:
        return plan(outcome.budget)
    except BudgetError as error:
        outcome.budget, outcome.refusal = error.smallest, str(error)
    finally:
        outcome.planning_seconds = time.process_time() - start
    return plan(outcome.budget)


def _from_file(subject: Subject, outcome: Outcome) -> nn.Module:
    graph = anfopt.load(subject.file(outcome.source))
    result = _within_budget(
        outcome, lambda budget: anfopt.optimize(graph, max_memory=budget, runtime="torch")
    )
    report = result.report
    outcome.recomputed = report.recomputed_flops / report.before.flops
    large = (node for node in report.nodes if node.bytes * SHARE > outcome.eager.memory // SHARE)
    whole = (node for node in large if node.outcome in ("whole", "refused"))
    outcome.whole = dict(collections.Counter(f"{node.type}: {node.reason}" for node in whole))
    return anfopt.to_module(result.graph)


def _from_module(subject: Subject, outcome: Outcome) -> nn.Module:
    def compiled(budget: int) -> nn.Module:
        fast = anfopt.compile(module, max_memory=budget)
        fast(subject.x.clone())
        return fast

    module = subject.module()
    return _within_budget(outcome, compiled)


@torch.no_grad()
def trials(subject: Subject, sources: Sequence[Source], calls: int) -> Iterator[Outcome]:
    """With no `calls`, files are only planned."""
    warnings.simplefilter("ignore")
    for source in sources:
        outcome = Outcome(subject.name, source)
        try:
            outcome.eager, want = subject.eager()
            outcome.budget = outcome.eager.memory // SHARE
            model = (_from_module if source is Source.MODULE else _from_file)(subject, outcome)
            if calls:
                outcome.measured, got = cost_of(model, subject.x, calls)
                outcome.error = relative_error(got, want)
                if outcome.error > outcome.tolerance:
                    outcome.tolerance = max(outcome.tolerance, SPREADS * subject.spread(want))
        except ExportError as error:
            outcome.failure = str(error)
        except Exception as error:  # one model's failure is a finding, and the survey goes on
            outcome.failure = _first_line(error)
        yield outcome
