"""Putting a call under dynamo."""

from __future__ import annotations

import builtins
import contextlib
import gc
import itertools
import logging
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias
from unittest import mock

import torch
from torch import nn
from torch._dynamo import convert_frame, eval_frame, exc, symbolic_convert
from torch._dynamo.hooks import Hooks

from .unsized import unsized

Function: TypeAlias = Callable[..., Any]

_log = logging.getLogger(__name__)
_serial = itertools.count()

_MOST_CAPTURES = 64
"""Dynamo forgets no graph, and a list that grows with each call makes a new one each time."""


def call(module: nn.Module, function: Function, args: Any, kwargs: Any) -> Any:
    module.training  # noqa: B018  (dynamo names each layer by the path on which it first met it)
    return function(*args, **kwargs)


class Entry:
    """`call` under dynamo. It has code of its own, since that is where dynamo keeps its graphs.

    A call is captured as one graph for all sizes if it can be, and else in dynamo's usual way.
    With `fullgraph`, a graph break is then an error.
    """

    def __init__(self, backend: Function, fullgraph: bool) -> None:
        name = f"anfopt_{next(_serial)}"
        code = self._code = call.__code__.replace(co_name=name, co_qualname=name)
        hooks = Hooks()
        whole: Function = convert_frame.convert_frame_assert(backend)
        in_parts: Function = convert_frame.convert_frame(backend, hooks)

        def convert(frame: Any, *args: Any, **kwargs: Any) -> Any:
            with _briskly():
                if frame.f_code is not code:
                    return in_parts(frame, *args, **kwargs)
                try:
                    with unsized():
                        return whole(frame, *args, **kwargs)
                except exc.TorchDynamoException as error:
                    _log.debug("the call is not captured for all sizes: %s", error)
                return (whole if fullgraph else in_parts)(frame, *args, **kwargs)

        vars(convert).update(_torchdynamo_orig_backend=backend)
        # This is torch.compile without its debugging wrapper, which imports half of inductor.
        context = eval_frame._optimize_catch_errors(convert, hooks)
        scope = {"__name__": __name__, "__builtins__": builtins}
        self.call: Function = context(types.FunctionType(code, scope, name))

    def is_full(self) -> bool:
        cached = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(self._code)
        return len(cached) >= _MOST_CAPTURES


@contextlib.contextmanager
def _briskly() -> Iterator[None]:
    """Without work that serves only dynamo's logs and its other backends."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(uncollected())
        # This one tokenizes each source file.
        stack.enter_context(mock.patch.object(symbolic_convert, "get_funcname", lambda *_: None))
        if torch._C._functorch.peek_interpreter_stack() is None:  # this one imports each backend
            translator = symbolic_convert.InstructionTranslator
            stack.enter_context(
                mock.patch.object(translator, "_throw_if_in_functorch", lambda _: None)
            )
        yield


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
