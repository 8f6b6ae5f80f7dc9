"""Calling a module, or one of its methods, under dynamo and within one budget."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx, nn
from torch._dynamo import exc
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree

from ..ops.tracers import is_script_traced
from ..support.internals import needing_torch
from .captured import Job
from .conditions import Unsuited
from .dynamo import capture, guard_on
from .entry import Entry, Function, call
from .ledger import Ledger, unmetered
from .plans import Plans
from .settings import Settings

_job: contextvars.ContextVar[Job] = contextvars.ContextVar("job")


def _backend(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """One for all modules, so that dynamo's caches keep no module's plans alive."""
    captured = capture(graph, example_inputs)
    if captured.is_unsized:
        _job.get().suited.add(captured)
        guard_on(lambda: captured not in _job.get().unsuited, "the model goes the same way")
    return lambda *args: captured.run(_job.get(), args)


class Caller:
    """Makes the calls of one compiled module."""

    def __init__(self, module: nn.Module, settings: Settings) -> None:
        self.module, self.plans = module, Plans(settings)
        self._entries: dict[bool, Entry] = {}
        self._untraceable: set[frozenset[type]] = set()
        self._broken_at: list[torch.Size] | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @needing_torch()
    def __call__(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """`function` is the module, or one of its methods."""
        if is_script_traced() or torch._guards.active_fake_mode():
            return call(self.module, function, args, kwargs)
        if isinstance(self.module, DistributedDataParallel):
            # Dynamo cannot follow what it does around the model, which needs no plan.
            inner = functools.partial(self._within_budget, self.module.module)
            with mock.patch.object(self.module, "_run_ddp_forward", lambda *a, **k: inner(a, k)):
                return function(*args, **kwargs)
        return self._within_budget(function, args, kwargs)

    def _within_budget(self, function: Function, args: Any, kwargs: Any) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        outer = _job.get(None)
        ledger = Ledger(
            self.plans.settings.call_budget, self.module, outer.ledger if outer else None
        )
        token = _job.set(Job(self.plans, ledger))
        try:
            with unmetered():
                if special := [x for x in leaves if _is_subclass(x)]:
                    return self._with_subclasses(special, function, args, kwargs)
                return self._captured(function, args, kwargs)
        finally:
            _job.reset(token)

    def _captured(self, function: Function, args: Any, kwargs: Any, fullgraph: bool = False) -> Any:
        entry = self._entries.get(fullgraph)
        is_first = entry is None
        if entry is None or entry.is_full() or self._deserves_retry((args, kwargs)):
            entry = self._entries[fullgraph] = Entry(_backend, fullgraph)
        while True:  # a graph turns a call away before any effect, and at most once
            with contextlib.suppress(Unsuited), _job.get().ledger.watching():
                result = entry(self.module, function, args, kwargs)
                if is_first and entry.has_broken:
                    self._broken_at = _shapes((args, kwargs))
                return result

    def _deserves_retry(self, given: Any) -> bool:
        """Often only the first call breaks, to set something up under a lock. So when new sizes
        need a new capture in any case, one for all sizes is tried once more."""
        if self._broken_at is None or self._broken_at == _shapes(given):
            return False
        self._broken_at = None
        return True

    def _with_subclasses(
        self, special: Sequence[torch.Tensor], function: Function, args: Any, kwargs: Any
    ) -> Any:
        """If dynamo cannot follow a subclass through each operator, as with MONAI's MetaTensor,
        the subclass is shown the whole call as one torch function."""
        kinds = frozenset(map(type, special))
        if kinds not in self._untraceable:
            try:
                with warnings.catch_warnings(action="ignore"):
                    return self._captured(function, args, kwargs, fullgraph=True)
            except exc.TorchDynamoException:
                self._untraceable.add(kinds)
        with torch._C.DisableTorchFunctionSubclass():
            result = self._captured(function, args, kwargs)

        def converted(output: torch.Tensor) -> Any:
            def forward(*inputs: torch.Tensor) -> torch.Tensor:
                return output

            return torch.overrides.handle_torch_function(forward, special, *special)

        return pytree.tree_map_only(torch.Tensor, converted, result)


def _shapes(given: Any) -> list[torch.Size]:
    return [x.shape for x in pytree.tree_leaves(given) if type(x) is torch.Tensor]


def _is_subclass(x: object) -> bool:
    return isinstance(x, torch.Tensor) and type(x) not in (torch.Tensor, nn.Parameter)
