"""The backend of `torch.compile(module, backend="anfopt", options={...})`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
from torch import fx
from torch._dynamo.backends.distributed import DDPOptimizer

from ..errors import BudgetError, InputError
from ..support.suggest import did_you_mean
from .captured import Job
from .dynamo import allow_one_more_capture, capture, skipped_caller
from .ledger import BREAKS, Ledger
from .plans import Plans
from .settings import Settings

_carried = threading.local()
"""Its `ledger` has the tensors that this thread's last graph left for the next, at a break."""

_cut_at_buckets = DDPOptimizer.compile_fn


def _uncut(self: Any, graph: fx.GraphModule, examples: Any, **settings: Any) -> Any:
    """Under DistributedDataParallel dynamo cuts a graph at each bucket of gradients. Tensors would
    be whole there, so this backend gets the graph as it is."""
    wrapper = getattr(self.backend_compile_fn, "_torchdynamo_orig_backend", None)
    if getattr(wrapper, "compiler_fn", None) is backend:
        return self.backend_compile_fn(graph, examples, **settings)
    return _cut_at_buckets(self, graph, examples, **settings)


DDPOptimizer.compile_fn = _uncut  # type: ignore[method-assign, assignment]


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """For `torch.compile`. `options` are the keywords of `anfopt.compile`."""
    known = attrs.fields_dict(Settings)
    for name in (*(options or ()), *(["mode"] if mode else ())):
        if name not in known:
            hint = did_you_mean(name, known) or f"; its options are {', '.join(known)}"
            raise InputError(f"the anfopt backend has no option {name!r}{hint}")
    plans = Plans(Settings(**(options or {})))
    if plans.settings.max_memory:
        allow_one_more_capture()
    captured = capture(graph, example_inputs)

    def run(*args: Any) -> Any:
        inputs = captured.inputs(args)
        if plans.settings.max_memory and (name := skipped_caller()):
            raise BudgetError(
                f"torch.compile runs {name} in plain torch, where a backend cannot hold a budget: "
                f"use anfopt.compile, or remove the graph break; {BREAKS}"
            )
        ledger = vars(_carried).pop("ledger", None)
        if ledger is None or not ledger.holds_any(inputs):
            ledger = Ledger(plans.settings.call_budget)
        outputs = captured.run(Job(plans, ledger), args)
        if captured.ends_at_break:
            _carried.ledger = ledger
        return outputs

    return run
