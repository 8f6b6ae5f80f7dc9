"""What is kept between calls: plans, and for each the modules that hold its packed weights."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Hashable, Sequence

import attrs
import torch
from torch._dynamo.convert_frame import compile_lock

from ..api import optimize
from ..ir import FuncGraph, Weight
from ..ir.variables import Outdated, Variables
from ..pipeline.modules import tuned_module
from ..runtime import TunedModule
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

_packings: weakref.WeakSet[_Packing] = weakref.WeakSet()


class _Packing:
    """A plan's module for one set of tensors, until one of them changes or dies."""

    def __init__(self, module: TunedModule, weights: Sequence[torch.Tensor], stamp: Stamp) -> None:
        self.contents: tuple[TunedModule, Stamp] | None = module, stamp
        self.ids = set(map(id, weights))
        dropped = weakref.WeakMethod(self.drop)
        self._weights = [weakref.ref(w, lambda _: (drop := dropped()) and drop()) for w in weights]

    def drop(self) -> None:
        self.contents = None

    def current(self) -> TunedModule | None:
        """The module, if the weights are still as they were."""
        contents = self.contents
        weights = [weight for each in self._weights if (weight := each()) is not None]
        if contents and contents[1].matches(weights):
            return contents[0]
        self.drop()
        return None


class _Plan:
    """A planned graph whose weights are variables. It holds no value of theirs."""

    def __init__(self, source: Source, weights: Sequence[torch.Tensor], settings: Settings) -> None:
        self._device = settings.device or "cpu"
        self._variables = Variables()
        self._roots = [self._variables.add(weight) for weight in weights]
        self._packings: dict[tuple[int, ...], _Packing] = {}
        self._graph = optimize(
            source(self._roots),
            strategy=settings.strategy,
            max_memory=settings.max_memory,
            device=settings.device,
            tune=settings.tune,
        ).graph

    def packed(self, weights: Sequence[torch.Tensor]) -> TunedModule | None:
        packing = self._packings.get(tuple(map(id, weights)))
        return packing.current() if packing else None

    def pack(self, weights: Sequence[torch.Tensor]) -> TunedModule:
        """Raises Outdated if the plan does not hold for these values."""
        stamp, values = Stamp(weights), (weight.detach() for weight in weights)
        self._variables.values = dict(zip(self._roots, values, strict=True))
        try:
            self._variables.check_conditions()
            module = tuned_module(self._graph, self._device)
        finally:
            self._variables.values = {}
        _packings.add(packing := _Packing(module, weights, stamp))
        kept = {key: each for key, each in self._packings.items() if each.contents}
        self._packings = kept | {tuple(map(id, weights)): packing}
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
        if use and (module := use.plan.packed(weights)) is not None:
            use.last_call = call
            return module
        with PLANNING, torch.inference_mode(False), torch.no_grad():
            _drop_stale(weights)
            module, plan = None, _plans.get((key, repr(settings)))
            if plan:
                with contextlib.suppress(Outdated):
                    module = plan.packed(weights) or plan.pack(weights)
            if plan is None or module is None:
                plan = _plans[key, repr(settings)] = _Plan(source, weights, settings)
                module = plan.pack(weights)
            self._keep(self._uses | {key: _Use(plan, call)})
            return module

    def _keep(self, uses: dict[Hashable, _Use]) -> None:
        latest = sorted({use.last_call for use in uses.values()})[-self.settings.max_plans :]
        self._uses = {key: use for key, use in uses.items() if use.last_call >= latest[0]}


def _drop_stale(weights: Sequence[torch.Tensor]) -> None:
    """Free the old copies of these weights in every plan, before new ones are made."""
    ids = set(map(id, weights))
    for packing in list(_packings):
        if packing.ids & ids:
            packing.current()
