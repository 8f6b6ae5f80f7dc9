"""`--tune`: times a few plans, then a few kernels, on this machine, and keeps the fastest."""

from __future__ import annotations

import functools
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import torch

from .. import formats
from ..check.engines import tuned_runner
from ..check.measure import Runner, matmul_rate, moved
from ..check.reference import Reference, references
from ..check.running import NotComparedError, Source, devices_of, memory_to_check, outputs_of
from ..errors import AnfoptError, InputError
from ..ir import to_text
from ..ops.gradients import communicating_nodes
from ..passbase import PassContext
from ..pipeline.result import Result
from ..report.differences import failure_of
from ..report.model import Decision
from ..support.host import available_memory
from ..support.sizes import format_size
from ..target import CPU, machine
from . import candidates, timing

NAME = "tune"
"""The `pass_name` of its decisions."""

ALLOWANCE = 180.0
"""Seconds for all of it. Plans get two thirds, if there are kernels to try after them."""

_DEFAULT = "the default plan"
_ADVICE = "tune a smaller --shape with `anfopt plan --tune`, and pass the result as --strategy"
_ONE_AT_A_TIME = threading.Lock()

Planner = Callable[[PassContext], Result]


class _Unfit(Exception):
    """Why a candidate is not timed."""


class _Trial(NamedTuple):
    label: str
    result: Result
    call: Callable[[], object]


def tuned(planner: Planner, context: PassContext) -> Result:
    """The fastest result of `planner` on `context` and on variations of it."""
    machine.require_present(context.device)
    if context.target.has_own_memory and not context.target.is_tuned:
        raise InputError(f"--tune times ONNX Runtime on the CPU only, not on {context.device}")
    default = planner(context)
    if found := communicating_nodes(default.graph):
        raise InputError(f"--tune runs in one process, but {found[0].name!r} needs ranks")
    with _ONE_AT_A_TIME, tempfile.TemporaryDirectory() as folder:
        return _Tuner(planner, context, default, Path(folder)).run()


class _Tuner:
    def __init__(
        self, planner: Planner, context: PassContext, default: Result, folder: Path
    ) -> None:
        self.planner, self.context, self.default, self.folder = planner, context, default, folder
        self.devices = sorted(devices_of(default.graph, context.device))
        for device in self.devices:
            machine.require_present(device)
        self.decisions: list[Decision] = []
        self.seen = {to_text(default.graph)}
        self.inputs: list[Any] = []
        self.reference: Reference
        self.pace = 0.0
        """The seconds that a call of the incumbent takes."""

    def run(self) -> Result:
        start, context = timing.clock(), self.context
        with torch.random.fork_rng(machine.within_reach(self.devices)), torch.no_grad():
            try:
                best = self._first()
            except _Unfit as error:
                self._note(_DEFAULT, "refused", f"nothing was timed: {error}; {_ADVICE}")
                return self._reported(self.default)
            except NotComparedError as error:
                self._note(_DEFAULT, "refused", f"no other plan could be checked: {error}")
                return self._reported(self.default)
            share = 2 / 3 if any(candidates.kernels(self.default, context)) else 1
            rivals = candidates.plans(self.default, context)
            best, _ = self._contest(best, rivals, start + share * ALLOWANCE)
            plan, rivals = best.label, candidates.kernels(best.result, context)
            best, raced = self._contest(best, rivals, start + ALLOWANCE)
        if not self.decisions:
            why = "the strategy, an earlier run or the model's size leaves one plan"
            self._note(_DEFAULT, "refused", f"there is nothing to compare it with: {why}")
        elif not any(decision.outcome == "timed" for decision in self.decisions):
            self._note(_DEFAULT, "refused", "no other candidate could be timed")
        else:
            both = plan if best.label == plan else f"{plan}, {best.label}"
            why = "no other was clearly faster" if both == _DEFAULT else "it was the fastest"
            self._note(both, "chosen", why)
        strategy = best.result.strategy
        settled = candidates.with_kernels(strategy, "auto") if raced else strategy
        return self._reported(attrs.evolve(best.result, strategy=settled))

    def _first(self) -> _Trial:
        """Run the default, whose answer every rival must give."""
        after, longest = self.default.report.after, ALLOWANCE / (2 * timing.ROUNDS + 2)
        work = (after.flops or 0) if after else 0
        if (
            work / self.context.target.cost.flops > longest
        ):  # perhaps this machine is faster than that
            seconds = work / matmul_rate(self.context.device)
            if seconds > longest:
                raise _Unfit(f"a call would take over {seconds:.0f} s")
        self._require_room(self.default)
        run = self._runner(self.default)

        def paced(inputs: list[Any]) -> Sequence[Any]:
            start = timing.clock()
            outputs = moved(run(self._placed(inputs)), "cpu")
            self.pace = timing.clock() - start
            if self.pace > longest:
                raise _Unfit(f"a call takes {self.pace:.0f} s")
            return outputs

        in_onnx_runtime = self.context.target.runtime == "onnxruntime"
        devices = frozenset(self.devices)
        source = Source(self.default.source, _DEFAULT, paced, in_onnx_runtime, devices)
        self.reference = next(references(source))
        self.inputs = self._placed(self.reference.sample.inputs)
        return _Trial(
            _DEFAULT, self.default, functools.partial(_finished, run, self.inputs, self.devices)
        )

    def _placed(self, inputs: Sequence[Any]) -> list[Any]:
        return list(inputs) if self.context.mapped_outputs else moved(inputs, self.context.device)

    def _contest(
        self, incumbent: _Trial, rivals: Iterable[candidates.Candidate], deadline: float
    ) -> tuple[_Trial, bool]:
        """The winner, and whether there was a race."""
        field = [incumbent]
        for label, job in rivals:
            try:
                calls = (len(field) + 1) * timing.ROUNDS + 1
                if timing.clock() + calls * self.pace > deadline:
                    raise _Unfit("there was no time left")
                result = self.planner(job)
                if (text := to_text(result.graph)) not in self.seen:
                    self.seen.add(text)
                    self._require_no_loss(result)
                    self._require_room(result)
                    field.append(self._trial(label, result))
            except (_Unfit, AnfoptError, torch.OutOfMemoryError) as error:
                self._note(label, "skipped", str(error).partition("\n")[0])
        if len(field) == 1:
            return incumbent, False
        entrants = [timing.Entrant(trial.call) for trial in field]
        winner = timing.race(entrants[0], entrants[1:], deadline)
        for trial, entrant in zip(field, entrants, strict=True):
            self._note(
                trial.label,
                "timed",
                f"{entrant.best * 1000:,.2f} ms, the best of {len(entrant.times)}; "
                f"{format_size(self._memory(trial.result))} predicted",
            )
        self.pace = winner.best
        return field[entrants.index(winner)], True

    def _trial(self, label: str, result: Result) -> _Trial:
        """Load a result and call it once, which also warms it up."""
        run, inputs = self._runner(result), self.inputs
        check = self.reference.judge(outputs_of(run, inputs), "it")
        if failure := failure_of(check):
            raise _Unfit(failure.message)
        return _Trial(label, result, functools.partial(_finished, run, inputs, self.devices))

    def _runner(self, result: Result) -> Runner:
        if self.context.target.is_tuned:
            return tuned_runner(result.graph, self.context.device)
        suffix = ".pt2" if self.context.target.is_plain else ".onnx"
        path = self.folder / f"{len(self.seen)}{suffix}"
        formats.save(result.graph, path)
        return formats.source_runner(path)

    def _require_no_loss(self, result: Result) -> None:
        """A rival must do all that the default does of what was asked."""
        known = {(each.node, each.detail) for each in self.default.report.refusals}
        for refusal in result.report.refusals:
            if (refusal.node, refusal.detail) not in known:
                raise _Unfit(f"{refusal.node}: {refusal.detail}")

    def _require_room(self, result: Result) -> None:
        """Beside the candidates that are loaded already."""
        needed = memory_to_check(result.graph, CPU)
        if not self.context.target.is_tuned:
            needed += self._memory(result)
        free = [available_memory(), *machine.free_device_memory(self.devices)]
        if needed > min(free):
            raise _Unfit(f"it needs {format_size(needed)}, and {format_size(min(free))} are free")

    def _memory(self, result: Result) -> int:
        after = result.report.after
        assert after is not None
        return (after.memory_tuned if self.context.target.is_tuned else after.memory_plain) or 0

    def _note(self, label: str, outcome: str, detail: str) -> None:
        self.decisions.append(Decision(NAME, label, outcome, detail))

    def _reported(self, result: Result) -> Result:
        result.report.decisions += self.decisions
        return result


def _finished(run: Runner, inputs: list[Any], devices: list[str]) -> None:
    run(inputs)
    machine.synchronize(devices)
