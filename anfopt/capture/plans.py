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

from ..api import optimize
from ..ir import FuncGraph, Weight
from ..ir.variables import Outdated, Settled, Variables
from ..pipeline.modules import tuned_module
from ..runtime import TunedModule
from ..runtime.weights import Store
from .settings import Settings
from .stamps import Stamp

PLANNING = compile_lock
"""Dynamo and torch.export both change the state of the whole process, so they take turns."""

if hasattr(os, "register_at_fork"):  # a child must inherit neither that state nor the lock
    os.register_at_fork(
        before=PLANNING.acquire, after_in_parent=PLANNING.release, after_in_child=PLANNING.release
    )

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
        self.ids = set(bound.states)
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


class _Plan:
    """A planned graph whose weights are variables. It holds no value of theirs."""

    def __init__(self, source: Source, weights: Sequence[torch.Tensor], settings: Settings) -> None:
        self._device = settings.device or "cpu"
        self._variables = Variables()
        self._roots = [self._variables.add(weight) for weight in weights]
        self._bindings: dict[tuple[int, ...], _Binding] = {}
        self._graph = optimize(
            source(self._roots),
            strategy=settings.strategy,
            max_memory=settings.max_memory,
            device=settings.device,
            tune=settings.tune,
        ).graph

    def module(self, weights: Sequence[torch.Tensor]) -> TunedModule | None:
        binding = self._bindings.get(tuple(map(id, weights)))
        return bound.module if binding and (bound := binding.current()) else None

    def bind(self, weights: Sequence[torch.Tensor]) -> TunedModule:
        """Raises Outdated if the plan does not hold for these values."""
        stamp, states = Stamp(weights), _states(weights)
        values = (states[id(weight)] for weight in weights)
        self._variables.values = dict(zip(self._roots, values, strict=True))
        try:
            self._variables.check_conditions()
            module = tuned_module(self._graph, self._device, _store)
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

    def module(
        self,
        call: int,
        key: Hashable,
        source: Source,
        weights: Sequence[torch.Tensor],
        settings: Settings,
    ) -> TunedModule:
        """The plan of `key`, with the present values of `weights`. Only new work takes a lock."""
        use = self._uses.get(key)
        if use and (module := use.plan.module(weights)) is not None:
            use.last_call = call
            return module
        with PLANNING, torch.inference_mode(False), torch.no_grad():
            module, plan = None, _plans.get((key, repr(settings)))
            if plan:
                with contextlib.suppress(Outdated):
                    module = plan.module(weights) or plan.bind(weights)
            if plan is None or module is None:
                plan = _plans[key, repr(settings)] = _Plan(source, weights, settings)
                module = plan.bind(weights)
            self._keep(self._uses | {key: _Use(plan, call)})
            return module

    def _keep(self, uses: dict[Hashable, _Use]) -> None:
        latest = sorted({use.last_call for use in uses.values()})[-self.settings.max_plans :]
        self._uses = {key: use for key, use in uses.items() if use.last_call >= latest[0]}


def _states(weights: Sequence[torch.Tensor]) -> dict[int, Weight]:
    """A Weight for each tensor, by id: the one that other plans have, if it has not changed since.

    Modules that hold an older state are dropped here, so old copies go before new ones are made.
    """
    states = {id(weight): Settled.of(weight) for weight in weights}
    for binding in list(_bindings):
        if (common := binding.ids & states.keys()) and (bound := binding.current()):
            states |= {each: bound.states[each] for each in common}
    return states
