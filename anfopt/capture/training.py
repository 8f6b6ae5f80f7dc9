"""One call of a graph, through the plans of a training step."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..analysis.training import Masks
from ..errors import BudgetError, ModelError
from ..passes.training import Model, plan_step  # type: ignore[import-not-found]
from ..pipeline.arguments import default_device
from ..pipeline.budgets import automatic_budget
from ..runtime.devices import device_named
from ..runtime.training import Step, Tape
from ..support.frames import roomy
from ..support.sizes import AUTO
from ..target import Target
from .gradients import Gradients, Saved
from .ledger import BREAKS, Ledger
from .plans import Plans
from .recording import TrainingTrace
from .settings import Settings
from .views import Results, extent

_OPTIMIZER_COPIES = 3
"""An automatic budget leaves room for this many more of each weight: a gradient, and Adam's two."""


class Training:
    """What a call leaves for its backward pass: its arguments, and perhaps a tape.

    Without a tape that pass first computes again what it needs. It gets the trace from `traced`,
    and if there is none, gradients from `plainly`, which runs the graph in torch on some
    arguments. `weights` has the places of those that a module holds.
    """

    def __init__(
        self,
        plans: Plans,
        ledger: Ledger,
        saved: Saved,
        weights: Mapping[int, str],
        home: torch.device,
        traced: Callable[[], TrainingTrace | ModelError],
        plainly: Callable[[Sequence[torch.Tensor]], Sequence[Any]],
    ) -> None:
        self._plans, self.saved, self._weights = plans, saved, weights
        self._ledger, self._traced, self._plainly = ledger, traced, plainly
        self._device = plans.settings.device or default_device(home)
        # Each tensor that has crossed a graph break will have a gradient too.
        self._held, left = ledger.held, ledger.left
        self._budget = plans.settings.max_memory if left is None else max(left - self._held, 1)
        self._generator = device_named(self._device).generator()
        self._state = self._generator.get_state()
        self._tape: Tape | None = None
        # All plans of a call must draw the same masks. One that is made within a backward pass
        # repeats an earlier call, as `checkpoint` does, whose plan had less to hold.
        self._masks = Masks.AS_EAGER if torch._C._current_graph_task_id() >= 0 else None

    def results(self, trace: TrainingTrace) -> list[Any]:
        """Those of the graph, and last the new values of what it writes."""
        return self._forward(trace, frozenset())[0]

    def taped(self, trace: TrainingTrace) -> list[Any]:
        """The same, keeping what the backward pass will need."""
        results, self._tape = self._forward(trace, self.saved.trained)
        return results

    def prepare(self, trace: TrainingTrace) -> Step:
        """Plans the backward pass that has no tape."""
        return self._step(trace, self.saved.trained, are_known=True)

    def _forward(self, trace: TrainingTrace, trained: frozenset[int]) -> tuple[list[Any], Tape]:
        tape = Tape(self._step(trace, trained, are_known=False), self.saved.values, self._state)
        tape.forward()
        results, state = tape.take_outputs()
        if state is not self._state:
            self._generator.set_state(state)
        self._ledger.add([*results, *tape.held()])
        return results, tape

    def backward(self, given: Gradients) -> Gradients:
        tape, self._tape = self._tape, None
        if tape is None:
            self._masks = self._masks or Masks.AS_EAGER  # as inference draws them
            try:
                if isinstance(trace := self._traced(), ModelError):
                    raise trace
                step = self.prepare(trace)
            except ModelError as error:
                leave_to_torch(error, self._plans)
                return self._in_plain_torch(given)
            tape = Tape(step, self.saved.values, self._state)
            tape.forward()
        return tape.backward(given)

    def _step(self, trace: TrainingTrace, trained: frozenset[int], are_known: bool) -> Step:
        values = self.saved.values
        away = frozenset(i for i, x in enumerate(values) if x.device != torch.device(self._device))
        copies = sum(values[i].nbytes for i in trace.function.written if i not in self._weights)

        @roomy
        def planned() -> Step:
            if self._plans.settings.strategy or self._plans.settings.tune:
                warnings.warn("strategy and tune apply to inference, not to training", stacklevel=1)
            names = [self._weights.get(place, "input") for place in range(len(values))]
            graph, budget = trace.function.differentiable(names), self._budget
            if budget == AUTO:
                state = sum(values[place].nbytes for place in trained if place in self._weights)
                budget = automatic_budget(graph, self._device, None) - _OPTIMIZER_COPIES * state
            model = Model(graph, trained, frozenset(self._weights), away, are_known, self._masks)
            plan = plan_step(model, Target(self._device), budget and max(budget - copies, 1))
            return Step(plan, self._device)

        key = trace.function.key, trained, are_known, self._masks, away, self._device, self._budget
        try:
            step = self._plans.step(key, planned)
        except BudgetError as error:
            beside = copies + 2 * self._held
            if not beside:
                raise
            raise BudgetError(
                f"{error} Another {beside} bytes go to inputs that the model changes in place, or "
                f"to tensors that cross a graph break and their gradients; {BREAKS}",
                error.smallest + beside,
                error.node,
            ) from None
        self._masks = step.plan.masks
        return step

    def _in_plain_torch(self, given: Gradients) -> Gradients:
        trained = self.saved.trained
        leaves = [x.detach().requires_grad_(i in trained) for i, x in enumerate(self.saved.values)]
        before = self._generator.get_state()
        self._generator.set_state(self._state)
        try:
            outputs = [y for y in self._plainly(leaves) if isinstance(y, torch.Tensor)]
        finally:
            self._generator.set_state(before)
        with torch.enable_grad():
            results = Results(leaves)
            for output in sorted(outputs, key=lambda y: -extent(y)):
                results.find(output)
        seeds = {place: seed for place, seed in enumerate(given) if seed is not None}
        torch.autograd.backward([results.dense[place] for place in seeds], list(seeds.values()))
        return [leaf.grad for leaf in leaves]


def is_best_whole(settings: Settings, home: torch.device) -> bool:
    """Where strips gain no speed and nothing bounds memory, torch's own step is the fastest."""
    is_free = not settings.max_memory and settings.device in (None, str(home))
    return is_free and not Target(str(home)).gains_from_strips


def leave_to_torch(error: ModelError, plans: Plans) -> None:
    """Nothing bounds what torch's own backward pass takes, so a budget rules that out."""
    if plans.settings.max_memory:
        raise BudgetError(f"no training step can be held to a budget: {error}") from None
    warnings.warn(f"anfopt leaves a graph to plain torch: {error}", stacklevel=1)
