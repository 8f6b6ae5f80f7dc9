"""Putting a call under dynamo."""

from __future__ import annotations

import builtins
import contextlib
import itertools
import logging
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias
from unittest import mock

import torch
from torch import nn
from torch._dynamo import (
    config,
    convert_frame,
    eval_frame,
    exc,
    graph_region_tracker,
    output_graph,
    symbolic_convert,
)
from torch._dynamo.hooks import Hooks
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables import BuiltinVariable, SkipFunctionVariable
from torch.fx.experimental import symbolic_shapes

from ..formats.pt2.scalars import scalars_of
from ..support.collector import uncollected
from ..support.frames import roomy
from ..support.progress import doing
from .layers import whole_layers
from .ledger import unmetered
from .scalars import known, only_reading
from .unsized import unsized

Function: TypeAlias = Callable[..., Any]

_log = logging.getLogger(__name__)
_serial = itertools.count()

_LEVELS = ("debug", "info", "warning", "error")
_CONFIG = {
    "recompile_limit": sys.maxsize,
    "accumulated_recompile_limit": sys.maxsize,
    # A module that counts its calls is not captured again for each.
    "allow_unspec_int_on_nn_module": True,
    # Each of these would otherwise break the graph.
    "allow_rnn": True,
    "capture_scalar_outputs": True,
    "use_numpy_random_stream": True,  # rather than torch's
    "suppress_errors": True,  # code that dynamo fails on is left to Python, under the ledger
    # These run after the graph, instead of breaking it.
    "reorderable_logging_functions": {
        print,
        warnings.warn,
        *(getattr(owner, level) for owner in (logging, logging.Logger) for level in _LEVELS),
    },
}

# Dynamo replays just the outermost function's list of such calls, so inlined ones must share it.
InliningInstructionTranslator.debug_locals = property(  # type: ignore[assignment]
    lambda inlined: inlined.output.root_tx.debug_locals, lambda inlined, fresh: None
)

_MOST_CAPTURES = 64
"""Dynamo forgets no graph, and a list that grows with each call makes a new one each time."""


def call(module: nn.Module, function: Function, args: Any, kwargs: Any) -> Any:
    module.training  # noqa: B018  (dynamo names each layer by the path on which it first met it)
    return function(*args, **kwargs)


class Entry:
    """`call` under dynamo. It has code of its own, since that is where dynamo keeps its graphs.

    A call is captured as one graph for all sizes if it can be, else as one with the module's
    scalars for constants, and else in dynamo's usual way. With `fullgraph`, a graph break is then
    an error.
    """

    def __init__(self, backend: Function, fullgraph: bool) -> None:
        name = f"anfopt_{next(_serial)}"
        code = self._code = call.__code__.replace(co_name=name, co_qualname=name)
        self._verdict: Any = None
        self.has_broken = False
        """Whether a graph break has kept a call from being captured for all sizes."""
        hooks = Hooks()
        whole: Function = convert_frame.convert_frame_assert(backend)
        with_scalars: Function = convert_frame.convert_frame_assert(only_reading(backend))
        in_parts: Function = convert_frame.convert_frame(backend, hooks)

        @roomy
        @unmetered()  # dynamo sees to that itself, but not under DistributedDataParallel
        def convert(frame: Any, *args: Any, **kwargs: Any) -> Any:
            progress = doing("Capturing the model")
            with progress, config.patch(_CONFIG), _briskly(), _past_script_checks(), whole_layers():
                if frame.f_code is not code:
                    return in_parts(frame, *args, **kwargs)
                try:
                    with unsized():
                        return whole(frame, *args, **kwargs)
                except exc.TorchDynamoException as error:
                    _log.debug("the call is not captured for all sizes: %s", error)
                    self.has_broken |= isinstance(error, exc.Unsupported)
                if scalars := scalars_of(frame.f_locals["module"]):
                    with contextlib.suppress(exc.TorchDynamoException), known(scalars):
                        return with_scalars(frame, *args, **kwargs)
                result = (whole if fullgraph else in_parts)(frame, *args, **kwargs)
                if result.guarded_code is None and result.apply_to_code:
                    self._verdict, result.apply_to_code = result.frame_exec_strategy, False
                return result

        # Under DistributedDataParallel, dynamo asks for a clone that cuts the graph at its buckets.
        vars(convert).update(
            _torchdynamo_orig_backend=backend, _clone_with_backend=lambda _: convert
        )
        # This is torch.compile without its debugging wrapper, which imports half of inductor.
        context = eval_frame._optimize_catch_errors(convert, hooks)
        scope = {"__name__": __name__, "__builtins__": builtins}
        self._call: Function = context(types.FunctionType(code, scope, name))

    def __call__(self, *args: Any) -> Any:
        """Dynamo gives up for good on code that it fails on. A bad input is no reason to."""
        self._verdict = None
        result = self._call(*args)
        if (verdict := self._verdict) is not None:
            torch._C._dynamo.eval_frame.set_code_exec_strategy(self._code, verdict)
        return result

    def is_full(self) -> bool:
        cached = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(self._code)
        return len(cached) >= _MOST_CAPTURES


def _past_script_checks() -> contextlib.AbstractContextManager[Any]:
    """Models written for TorchScript call `torch.jit.isinstance`, which would break their graph."""
    skip = SkipFunctionVariable.call_function

    def called(function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if (
            function.value is torch.jit.isinstance
            and len(args) == 2
            and args[1].is_python_constant()
        ):
            kind = args[1].as_python_constant()
            if isinstance(kind, type) and kind not in (list, tuple, dict):
                return BuiltinVariable(isinstance).call_function(tx, args, kwargs)
        return skip(function, tx, args, kwargs)

    return mock.patch.object(SkipFunctionVariable, "call_function", called)


@contextlib.contextmanager
def _briskly() -> Iterator[None]:
    """Without work that serves only dynamo's logs and its other backends."""
    # The first tokenizes each source file, and the others import torch.export or all backends.
    idle: list[tuple[object, str]] = [(symbolic_convert, "get_funcname")]
    idle += (output_graph, "uninteresting_files"), (symbolic_shapes, "uninteresting_files")
    idle.append((convert_frame, "_is_registered_backend"))
    if getattr(config, "side_effect_replay_policy", None) not in ("warn", "error"):
        idle.append((output_graph.OutputGraph, "get_replayed_side_effect_source_refs"))
    if not (config.use_graph_deduplication or config.track_nodes_for_deduplication):
        idle.append((graph_region_tracker, "InputPickler"))
    if torch._C._functorch.peek_interpreter_stack() is None:
        idle.append((symbolic_convert.InstructionTranslator, "_throw_if_in_functorch"))
    with uncollected(), contextlib.ExitStack() as stack:
        for owner, name in idle:
            stack.enter_context(mock.patch.object(owner, name, lambda *_, **__: (), create=True))
        yield
