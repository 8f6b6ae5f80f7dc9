"""The backend of `torch.compile(module, backend="anfopt", options={...})`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
from torch import fx, nn
from torch._dynamo import exc
from torch._dynamo.backends.distributed import DDPOptimizer

from ..errors import BudgetError, InputError
from ..support.internals import private
from ..support.suggest import did_you_mean
from .captured import Job
from .dynamo import allow_one_more_capture, capture, skipped_caller
from .layers import whole_layers
from .ledger import BREAKS, Ledger
from .plans import Plans
from .settings import Settings

_carried = threading.local()
"""Its `ledger` has the tensors that this thread's last graph left for the next, at a break.
It `got_graph` if one has come of the frame that it converts."""

_cut_at_buckets = DDPOptimizer.compile_fn
_converter = private("torch._dynamo.convert_frame:ConvertFrameAssert")
_convert = _converter and _converter.__call__


def _options(compiler: Any) -> Mapping[str, Any] | None:
    """Those that `torch.compile` was given, if dynamo's `compiler` wraps this backend."""
    wrapper: Any = getattr(compiler, "_torchdynamo_orig_backend", None)
    is_ours = getattr(wrapper, "compiler_fn", None) is backend
    return getattr(wrapper, "kwargs", {}).get("options", {}) if is_ours else None


def _skipped(name: str) -> BudgetError:
    return BudgetError(
        f"torch.compile runs {name} in plain torch, where a backend cannot hold a budget: "
        f"use anfopt.compile, or remove the graph break; {BREAKS}"
    )


def _converted(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo's conversion of a frame. For this backend it takes layers whole, as `anfopt.compile`
    does, so `momentum=None` breaks no graph. If it gives up on a module of torch's own layers, no
    graph comes to the backend at all, so a budget must be refused here."""
    options = _options(getattr(self, "_torchdynamo_orig_backend", None))
    if options is None or not args or not hasattr(frame := args[0], "f_locals"):
        return _convert(self, *args, **kwargs)
    modules = (x for x in frame.f_locals.values() if isinstance(x, nn.Module))
    model = next((x for x in modules if next(x.parameters(), None) is not None), None)
    may_break = not getattr(self, "_one_graph", True)
    is_bounded = model is not None and options.get("max_memory") and may_break
    _carried.got_graph = False
    try:
        with whole_layers():
            result = _convert(self, *args, **kwargs)
    except exc.Unsupported as error:
        if is_bounded:
            raise _skipped(frame.f_code.co_qualname) from error
        raise
    # Dynamo wraps a module of torch's own in a function, and on a break just calls it from there.
    is_wrapper = frame.f_globals.get("__name__") == "torch._dynamo.external_utils"
    if is_bounded and is_wrapper and not _carried.got_graph:
        raise _skipped(f"{type(model).__name__}.forward")
    return result


def _uncut(self: Any, graph: fx.GraphModule, examples: Any, **settings: Any) -> Any:
    """Under DistributedDataParallel dynamo cuts a graph at each bucket of gradients. Tensors would
    be whole there, so this backend gets the graph as it is."""
    if _options(self.backend_compile_fn) is not None:
        return self.backend_compile_fn(graph, examples, **settings)
    return _cut_at_buckets(self, graph, examples, **settings)


DDPOptimizer.compile_fn = _uncut  # type: ignore[method-assign, assignment]
if _converter:  # without it, dynamo follows each layer, and only `run` refuses a budget
    _converter.__call__ = _converted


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
    captured, _carried.got_graph = capture(graph, example_inputs), True

    def run(*args: Any) -> Any:
        inputs = captured.inputs(args)
        if plans.settings.max_memory and (name := skipped_caller()):
            raise _skipped(name)
        ledger = vars(_carried).pop("ledger", None)
        if ledger is None or not ledger.holds_any(inputs):
            ledger = Ledger(plans.settings.call_budget)
        outputs = captured.run(Job(plans, ledger), args)
        if captured.ends_at_break:
            _carried.ledger = ledger
        return outputs

    return run
