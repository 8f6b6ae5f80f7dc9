"""Noticing torch's tracers, and working unseen by them.

Both look at this thread alone. Torch's own flag and its stack of pre-dispatch modes belong to the
process, so they also show an export that another thread is running.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch.utils._python_dispatch import _disable_current_modes

is_script_traced: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def is_traced() -> bool:
    """Whether something watches torch's operators. It would not see those of a native kernel, and
    would take mapped memory for a constant."""
    return bool(
        is_script_traced()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    if not is_traced():
        yield
        return
    unscripted = _without_script_trace if is_script_traced() else contextlib.nullcontext
    with unscripted(), _disable_current_modes():
        yield


@contextlib.contextmanager
def _without_script_trace() -> Iterator[None]:
    """Only reached under `torch.jit.trace`, which torch is removing along with these functions."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]
