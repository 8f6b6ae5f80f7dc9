"""What all streams of one model share: when to step, and the programs that do it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..analysis.memory import peak_memory
from ..errors import BudgetError, InputError
from ..ir import AnfNode, FuncGraph, ShapeError
from ..passbase import PassContext
from ..pipeline.budgets import automatic_budget
from ..pipeline.orders import Orders
from ..pipeline.running import run_passes
from ..pipeline.sized import BudgetWarning
from ..runtime.compiler import Compiler
from ..runtime.device import Role
from ..runtime.devices import device_named
from ..runtime.program import Program
from ..runtime.weights import Store, Weights
from ..support.collector import uncollected
from ..support.recent import Recent
from ..support.sizes import AUTO, budget_for, format_size
from ..target import Target
from .lengths import Lengths
from .steps import StepWriter
from .timeline import Frontier, Timeline, Twin

_STRIP_BYTES = 1 << 19
"""A long chunk is cut into steps whose largest tensor is about this, to stay in the cache."""

_LARGE = 1 << 24
"""A step that would take more memory than this is split, as any model is, for speed."""

_MOST_STEPS = 48
"""How many different steps are remembered."""

_TUNED_AFTER = 2
"""A step runs this often on torch's kernels. Tuning it costs as much as a few such runs."""

_FOR_EVER = 1 << 40


class Step:
    """A graph that takes `ticks` of the inputs and gives `rows` of each output. If it `repeats`,
    it is worth tuning."""

    def __init__(self, graph: FuncGraph, ticks: int, rows: Sequence[int], repeats: bool) -> None:
        self.graph, self.ticks, self.rows, self.repeats = graph, ticks, rows, repeats
        self.program: Program | None = None
        self.small: Program | None = None
        """The program, if it is tuned and is not split: a device has its own way to repeat it."""
        self.weights: Weights | None = None
        self.runs, self.is_tuned = 0, False


class Plan:
    """A position is a number of ticks. Positions a period apart have the same steps, once the
    start is out of reach. Several threads may use a plan at once."""

    def __init__(self, lengths: Lengths, device: str, budget: Any) -> None:
        timeline = lengths.timeline
        self.model, self.timeline, self._lengths = lengths.model, timeline, lengths
        self.target, self.device = Target(device), device_named(device)
        self._store, self._choices = Store(), dict[Any, Any]()
        self._steps, self._lock = Recent[Step](_MOST_STEPS), threading.RLock()
        self._endings = Recent[Timeline](_MOST_STEPS)

        period = timeline.period
        self._steady = timeline.settled + period
        self._given = timeline.given(self._steady + period)
        ticks = np.arange(self._steady + period)
        grows = np.diff(self._given, prepend=0).any(0)
        self._idle = (ticks - np.maximum.accumulate(ticks * grows)).tolist()
        rates = [timeline.growing[node].rate for node in timeline.graph.outputs]
        self._rises = np.array([int(rate * period) for rate in rates])
        self.delay = max(
            int((ticks + 1 + -(rows + 1) * rate.denominator // rate.numerator).max())
            for rows, rate in zip(self._given, rates, strict=True)
        )
        """The fewest ticks `d` such that after any `n`, each output has the rows of `n - d`."""

        widest = max(self._tick_bytes(node) for node in timeline.growing)
        self.longest = period * max(1, int(_STRIP_BYTES / widest / period))
        """The most ticks of a step."""
        self._twin = self._long_twin()
        self._budget, self._is_proven = budget, False
        if budget == AUTO:
            self._budget = automatic_budget(self._made(self._steady, period).graph, device, None)
        if budget:
            self._fit()
        self._is_proven = True

    def due(self, ticks: int) -> int:
        """The earliest position that gives all rows which so many ticks determine."""
        idle: int = self._idle[self._phase(ticks)]
        return ticks - idle

    def given(self, position: int) -> list[int]:
        """How many rows each output has."""
        phase = self._phase(position)
        turns = (position - phase) // self.timeline.period
        rows: list[int] = (self._given[:, phase] + turns * self._rises).tolist()
        return rows

    def step(self, position: int, ticks: int) -> Step:
        phase = self._phase(position)
        return self._steps.get((phase, ticks), lambda: self._made(phase, ticks))

    def steps(self, start: int, goal: int, recent: Sequence[int]) -> Iterator[Step]:
        """Those between two positions. Unless the distance is one of the `recent` ones, it is made
        of powers of two, so that lengths which keep changing still take few and tuned steps."""
        period, is_usual = self.timeline.period, recent.count(goal - start) > 1
        while start < goal:
            ticks = min(self.longest, goal - start)
            periods, rest = divmod(ticks, period)
            if not (is_usual or rest or ticks == self.longest) and start >= self.timeline.settled:
                ticks = period << (periods.bit_length() - 1)
            yield self.step(start, ticks)
            start += ticks

    def prepare(self, ticks: int) -> None:
        """Tune now the step that chunks of this length will take, if they all take one."""
        if 0 < ticks <= self.longest and ticks % self.timeline.period == 0:
            step = self.step(self.due(-(-2 * self._steady // ticks) * ticks), ticks)
            step.runs += _TUNED_AFTER
            self.program(step)

    def rest(self, position: int, length: int) -> list[Step]:
        """The steps from `position` to the end. Raises InputError if it cannot end there."""
        phase, stand_in = self._phase(position), self._lengths.stand_in(length)
        try:
            ending = self._endings.get(stand_in, lambda: self._ending(stand_in))
            return list(self._rest(ending, phase, length - position + phase))
        except (ShapeError, InputError) as error:
            if not position:  # a model may have another way for very short recordings
                with contextlib.suppress(InputError), self._lock:
                    return [self._whole(length)]
            rows = length * next(iter(self.model.units.values()))
            raise InputError(
                f"the model cannot take a recording of {rows} rows ({error}): push more, or reset"
            ) from error

    def program(self, step: Step) -> Program:
        step.runs += 1
        wants_tuning = step.repeats and step.runs > _TUNED_AFTER and not step.is_tuned
        if step.program is None or wants_tuning:
            with self._lock, uncollected(), torch.inference_mode(False), torch.no_grad():
                if not step.is_tuned:
                    self._compile(step)
        assert step.program is not None
        return step.program

    def _phase(self, position: int) -> int:
        steady = self._steady
        return min(position, steady + (position - steady) % self.timeline.period)

    def _tick_bytes(self, node: AnfNode) -> float:
        axis, rate, *_ = self.timeline.growing[node]
        return node.tensor.resized(axis, 1).nbytes * float(rate)

    def _long_twin(self) -> Twin:
        """No step that leaves the end open goes past it."""
        length, period = self.timeline.length, self.timeline.period
        more = self._steady + period + self.longest - length
        return self.timeline.at(length + (more // period + 2) * period)

    def _made(self, position: int, ticks: int) -> Step:
        before, after = map(self.timeline.frontier, (position, position + ticks))
        graph = StepWriter(self.timeline, self._twin, before, after).graph()
        return Step(graph, ticks, _new_rows(before, after), position >= self.timeline.settled)

    def _ending(self, stand_in: int) -> Timeline:
        with self._lock:
            return self._lengths.ending(stand_in)

    def _rest(self, timeline: Timeline, position: int, length: int) -> Iterator[Step]:
        """Under a budget the padding comes in steps too, so that none is larger than the others."""
        twin, before = timeline.at(length), self.timeline.frontier(position)
        last = timeline.frontier(_FOR_EVER, length)
        if _further(before, last) != last:
            raise InputError("it would have ended before rows that are already made")
        stride = self.longest if self._budget else _FOR_EVER
        for ticks in itertools.count(position + stride, stride):
            after = _further(before, timeline.frontier(ticks, length))
            if after.given == last.given:
                after = after._replace(held=tuple((done, done) for _, done in after.held))
            write = functools.partial(StepWriter(timeline, twin, before, after).graph)
            taken, rows = min(ticks, length) - min(ticks - stride, length), _new_rows(before, after)
            key = ticks - stride, ticks, length, position, timeline.length
            yield self._steps.get(key, lambda: Step(write(), taken, rows, False))  # noqa: B023
            if after.given == last.given:
                return
            before = after

    def _whole(self, length: int) -> Step:
        graph = self.model.at(length)
        axes = (self.timeline.growing[node].axis for node in self.timeline.graph.outputs)
        rows = [node.tensor.sizes[axis] for node, axis in zip(graph.outputs, axes, strict=True)]
        return Step(graph, length, rows, False)

    def _fit(self) -> None:
        """Shorten the steps until they hold the budget. Raises BudgetError if none does."""
        period = self.timeline.period
        while True:
            try:
                self.program(self.step(self._steady, self.longest))
                return
            except BudgetError:
                if self.longest == period:
                    raise
                self.longest = period * max(1, self.longest // period // 4)

    def _compile(self, step: Step) -> None:
        graph = step.graph
        role: Role = "root"
        if self._budget or peak_memory(graph, self.target) > _LARGE:
            graph, is_tuned = self._split(graph, sum(map(bool, step.rows))), True
        elif is_tuned := step.repeats and step.runs > _TUNED_AFTER:
            role = "step"
        weights = Weights(self._store)
        weights.choices = self._choices  # so that all steps read one packing of a weight
        program = Compiler(graph, weights, traceable=not is_tuned).program(graph, self.device, role)
        step.small = program if role == "step" else None
        step.program, step.weights, step.is_tuned = program, weights, is_tuned

    def _split(self, graph: FuncGraph, outputs: int) -> FuncGraph:
        """The planner counts neither the old state, nor the copies of the chunks in and out."""
        beside = sum(x.abstract.nbytes for x in (*graph.parameters, *graph.outputs[:outputs]))

        def within(budget: int | None) -> FuncGraph:
            context = PassContext(None, self.target.device, target=self.target, max_memory=budget)
            return run_passes(graph, Orders().passes, context)

        try:
            return within(self._budget and max(self._budget - beside, 1))
        except BudgetError as error:
            needed = error.smallest + beside
            text = (
                f"no plan fits in {format_size(self._budget)}: a step of the stream takes "
                f"{budget_for(needed)}, with the rows that it keeps"
            )
            if not self._is_proven:
                raise BudgetError(text, needed, error.node) from error
            warnings.warn(text, BudgetWarning, stacklevel=2)
            return within(error.smallest)


def _new_rows(before: Frontier, after: Frontier) -> list[int]:
    return [b - a for a, b in zip(before.given, after.given, strict=True)]


def _further(a: Frontier, b: Frontier) -> Frontier:
    held = ((max(x[0], y[0]), max(x[1], y[1])) for x, y in zip(a.held, b.held, strict=True))
    return Frontier(tuple(held), tuple(map(max, a.given, b.given)))
