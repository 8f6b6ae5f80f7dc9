"""What is kept between calls: plans, their modules, and the packed weights that those share."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import attrs
import torch
from torch._dynamo.convert_frame import compile_lock

from ..ir import FuncGraph, Weight
from ..ir.variables import Outdated, Settled, Variables, settled
from ..pipeline.arguments import default_device
from ..pipeline.budgets import automatic_budget
from ..pipeline.modules import tuned_module
from ..pipeline.sized import Planned, Searches, Sized
from ..runtime import TunedModule
from ..runtime.training import Step
from ..runtime.weights import Store
from ..support.collector import uncollected
from ..support.frames import roomy
from ..support.internals import without_autocast
from ..support.progress import doing
from ..support.recent import Recent
from ..support.sizes import AUTO
from ..tune.tuner import tuned
from .settings import Settings
from .stamps import Stamp

PLANNING = compile_lock
"""Dynamo and torch.export both change the state of the whole process, so they take turns."""

if hasattr(os, "register_at_fork"):  # a child must inherit neither that state nor the lock
    os.register_at_fork(
        before=PLANNING.acquire, after_in_parent=PLANNING.release, after_in_child=PLANNING.release
    )

_STEPS_IN_A_CALL = 8
"""A graph may need two plans to train, and a call several graphs. They hold no tensors."""

Source = Callable[[Sequence[Weight]], FuncGraph]
"""Makes the graph to plan, around these weights."""

_plans: weakref.WeakValueDictionary[Hashable, _Plan] = weakref.WeakValueDictionary()
"""Dynamo captures a model again for many reasons that leave its operators as they were."""

_bindings: weakref.WeakSet[_Binding] = weakref.WeakSet()

_store = Store()
"""A tensor that changes gets a new Weight, so nothing in here is ever out of date."""


class _Bound(NamedTuple):
    module: TunedModule
    stamp: Stamp
    states: dict[int, Weight]
    """For each tensor's id, the Weight that stands for it as it was stamped."""


class _Binding:
    """A plan's module for one set of tensors, until one of them changes or dies."""

    def __init__(self, bound: _Bound, weights: Sequence[torch.Tensor]) -> None:
        self.bound: _Bound | None = bound
        self.ids = tuple(map(id, weights))
        dropped = weakref.WeakMethod(self.drop)
        self._weights = [weakref.ref(w, lambda _: (drop := dropped()) and drop()) for w in weights]

    def drop(self) -> None:
        self.bound = None

    def current(self) -> _Bound | None:
        """None unless the weights are still as they were."""
        bound = self.bound
        weights = [weight for each in self._weights if (weight := each()) is not None]
        if bound and bound.stamp.matches(weights):
            return bound
        self.drop()
        return None


def plan(graph: FuncGraph, settings: Settings, searched: Searches) -> Planned:
    """`searched` has what was found for the same model at other sizes."""
    device, budget = default_device(settings.device), settings.max_memory
    sized = Sized(
        graph,
        strategy=settings.strategy,
        max_memory=automatic_budget(graph, device, settings.strategy) if budget == AUTO else budget,
        device=device,
        tune=tuned if settings.tune else None,
        searched=searched,
    )
    return sized.explained({})


class _Plan:
    """A planned graph whose weights are variables. It holds no value of theirs."""

    @roomy
    def __init__(
        self,
        source: Source,
        weights: Sequence[torch.Tensor],
        settings: Settings,
        searched: Searches,
    ) -> None:
        self._device = default_device(settings.device or "cpu")
        # The clean-up has folded all that it can, but for the nodes that a strategy names.
        self._build = tuned_module if settings.strategy else TunedModule
        self._variables = Variables()
        self._roots = [self._variables.add(weight) for weight in weights]
        self._bindings: dict[tuple[int, ...], _Binding] = {}
        self._graph = plan(source(self._roots), settings, searched).graph

    def module(self, weights: Sequence[torch.Tensor]) -> TunedModule | None:
        binding = self._bindings.get(tuple(map(id, weights)))
        return bound.module if binding and (bound := binding.current()) else None

    @roomy
    def bind(self, weights: Sequence[torch.Tensor]) -> TunedModule:
        """Raises Outdated if the plan does not hold for these values."""
        stamp, states = _stamped(weights)
        values = (states[id(weight)] for weight in weights)
        self._variables.values = dict(zip(self._roots, values, strict=True))
        try:
            self._variables.check_conditions()
            module = self._build(settled(self._graph), self._device, _store)
        finally:
            self._variables.values = {}
        _bindings.add(binding := _Binding(_Bound(module, stamp, states), weights))
        kept = {key: each for key, each in self._bindings.items() if each.bound}
        self._bindings = kept | {tuple(map(id, weights)): binding}
        return module


@attrs.define
class _Use:
    plan: _Plan
    last_call: int


class Plans:
    """The plans of the `max_plans` latest calls that differ. A call may need several."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._uses: dict[Hashable, _Use] = {}
        self._searched = weakref.WeakKeyDictionary[object, Searches]()
        self._steps = Recent[Step](_STEPS_IN_A_CALL * settings.max_plans)

    def step(self, key: Hashable, make: Callable[[], Step]) -> Step:
        """The training step of `key`. It reads the weights as they are, so no change matters."""

        def planned() -> Step:
            with (
                PLANNING,
                uncollected(),
                doing("Planning"),
                torch.inference_mode(False),
                torch.no_grad(),
                without_autocast(),
            ):
                return make()

        return self._steps.get(key, planned)

    def module(
        self,
        call: int,
        model: object,
        key: Hashable,
        source: Source,
        weights: Sequence[torch.Tensor],
        settings: Settings,
    ) -> TunedModule:
        """The plan of `key`, with the present values of `weights`. Only new work takes a lock.

        The plans of one `model` differ in their sizes.
        """
        use = self._uses.get(key)
        if use and (module := use.plan.module(weights)) is not None:
            use.last_call = call
            return module
        pause = contextlib.nullcontext() if settings.tune else uncollected()
        with PLANNING, pause, doing("Planning"), torch.inference_mode(False), torch.no_grad():
            module, known = None, _plans.get((key, repr(settings)))
            if known:
                with contextlib.suppress(Outdated):
                    module = known.module(weights) or known.bind(weights)
            if known is None or module is None:
                searched = self._searched.setdefault(model, {})
                known = _plans[key, repr(settings)] = _Plan(source, weights, settings, searched)
                module = known.bind(weights)
            self._keep(self._uses | {key: _Use(known, call)})
            return module

    def _keep(self, uses: dict[Hashable, _Use]) -> None:
        latest = sorted({use.last_call for use in uses.values()})[-self.settings.max_plans :]
        self._uses = {key: use for key, use in uses.items() if use.last_call >= latest[0]}


def _stamped(weights: Sequence[torch.Tensor]) -> tuple[Stamp, dict[int, Weight]]:
    """A Weight for each tensor, by id: the one that other plans have, if it has not changed since.

    Modules that hold an older state are dropped here, so old copies go before new ones are made.
    Those of the same tensors share a stamp, so the weights are read once however many there are.
    """
    ids, stamp = tuple(map(id, weights)), None
    states = {id(weight): Settled.of(weight) for weight in weights}
    current: set[Stamp] = set()
    for binding in list(_bindings):
        bound, common = binding.bound, states.keys() & binding.ids
        if bound and common and (bound.stamp in current or binding.current()):
            current.add(bound.stamp)
            states |= {each: bound.states[each] for each in common}
            stamp = bound.stamp if binding.ids == ids else stamp
    return stamp or Stamp(weights), states
