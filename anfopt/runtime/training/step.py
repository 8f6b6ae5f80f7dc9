"""A planned step, and one run of it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from ...analysis.training import Action, StepPlan
from ...ir import AbstractTensor, AnfNode
from ...ops.loop import holds_loop
from ...support.internals import without_autocast
from ..buffers import is_channels_last
from ..device import Needs, Workspace
from ..devices import HOST, device_named, device_of
from ..program import Program
from .kernels import Drawn
from .native import packing
from .programs import Absent, Gradient, Paired, Programs, fetched

_UNWATCHED = 2 << 20
"""An action that takes fewer bytes than this is not worth holding to its prediction."""


class Step:
    """The programs of a plan. It holds no weight, so any number of runs may share it."""

    def __init__(self, plan: StepPlan, device: str) -> None:
        self.plan, self.device = plan, device_named(device)
        self.outputs = frozenset(plan.graph.outputs)
        programs = Programs(self.device)
        actions = {action.graph: action for action in (*plan.forward, *plan.backward)}
        self.programs: dict[object, Program] = {}
        for graph, action in actions.items():
            pairs = zip(graph.outputs, action.results, strict=True)
            dense = {own for own, result in pairs if result in self.outputs}
            is_back = action.is_backward
            self.programs[graph] = (
                programs.backward(graph) if is_back else programs.forward(graph, dense)
            )
        HOST.warm()


class Tape:
    """What a run holds between its forward and its backward pass.

    `state` is that of the random generator when the model was called.
    """

    def __init__(self, step: Step, args: Sequence[torch.Tensor], state: torch.Tensor) -> None:
        self._step, self._plan, self._device = step, step.plan, step.device
        given = (*(x.detach() for x in args), Drawn(state))
        self._values: dict[AnfNode, Any] = dict(
            zip(self._plan.graph.parameters, given, strict=True)
        )
        self._gradients: dict[AnfNode, Gradient] = {}

    def forward(self) -> None:
        self._device.reserve(self._plan.peak)
        self._run(self._plan.forward)

    def take_outputs(self) -> tuple[list[Any], torch.Tensor]:
        """The outputs, and the state that the model leaves the random generator in."""
        *outputs, last = self._plan.graph.outputs
        return [_handed_over(self._values.pop(y)) for y in outputs], self._values[last].state

    def held(self) -> list[Any]:
        return [x for node, x in self._values.items() if node not in self._plan.graph.parameters]

    def backward(self, given: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """From the gradients of the first outputs, those of the arguments. It can run only once."""
        for output, gradient in zip(self._plan.graph.outputs, given, strict=False):
            if gradient is not None:
                self._gradients[output] = Gradient(gradient, reached=True)
        try:
            self._run(self._plan.backward)
            found = map(self._gradients.get, self._plan.graph.parameters[:-1])
            return [each.total.detach() if each and each.reached else None for each in found]
        finally:
            self._values, self._gradients = {}, {}

    def _run(self, actions: Sequence[Action]) -> None:
        with without_autocast(), torch.no_grad():  # the plan has its casts
            for action in actions:
                (self._go_back if action.is_backward else self._compute)(action)
                for node in action.spent:
                    del self._values[node]

    def _compute(self, action: Action) -> None:
        args = [self._values[source] for source in action.sources]
        made = self._call(action, args, sum(result.abstract.nbytes for result in action.results))
        for result, value in zip(action.results, made, strict=True):
            self._values[result] = _without_excess(value)

    def _go_back(self, action: Action) -> None:
        found = [self._gradients.pop(result, None) for result in action.results]
        given = [each.total if each and each.reached else Absent() for each in found]
        if not all(isinstance(each, Absent) for each in given):
            self._call(action, [*(self._paired(x, action) for x in action.sources), *given], 0)

    def _paired(self, source: AnfNode, action: Action) -> Any:
        value, like = self._values[source], self._plan.gradients.get(source)
        if like is None or source in action.results:
            return value
        if source not in self._gradients:
            self._gradients[source] = Gradient(_zeros(like, value))
        return Paired(value, self._gradients[source].total, self._gradients[source])

    def _call(self, action: Action, args: list[Any], result_bytes: int) -> Sequence[Any]:
        if not holds_loop(action.graph):
            args = [fetched(arg, Workspace(self._device.place)) for arg in args]
        is_watched = action.step_bytes + result_bytes > _UNWATCHED
        needs = Needs(0, action.step_bytes if is_watched else None, result_bytes)
        workspace = self._device.workspace(needs)
        with contextlib.closing(workspace), packing(action.spare_bytes):
            return workspace.run(self._step.programs[action.graph].run, args, {})


def _zeros(like: AbstractTensor, value: torch.Tensor) -> torch.Tensor:
    """Where `value` lies, and in its layout."""
    return device_of(value).allocate(like, is_channels_last(value)).zero_()


def _without_excess(value: Any) -> Any:
    """A part of a tensor would keep the whole of it alive."""
    is_part = isinstance(value, torch.Tensor) and value.untyped_storage().nbytes() > value.nbytes
    return value.clone() if is_part else value


def _handed_over(value: Any) -> Any:
    """Autograd must not take an output for a view of the runtime's buffer."""
    return value.contiguous().detach() if isinstance(value, torch.Tensor) else value
