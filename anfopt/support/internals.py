"""What happens when torch no longer has one of the private names that anfopt uses.

Any release may drop one. Where a public function can stand in, the code asks `private` for the
name. Elsewhere it simply uses it, and the entry points turn its absence into a clear error.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import traceback
import types
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import AnfoptError

NEWEST_TESTED = "2.16"


@functools.cache
def private(name: str) -> Any:
    """What torch has under `module:attribute`, or None."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


@contextlib.contextmanager
def needing_torch() -> Iterator[None]:
    """Around an entry point, or as its decorator."""
    try:
        yield
    except Exception as error:
        if lack := version_error(error):
            raise lack from error
        raise


def version_error(error: BaseException) -> AnfoptError | None:
    """What to raise instead, if `error` or a cause of it is anfopt not finding a name in torch."""
    if not (_concerns_torch(error) and _is_ours(error)):
        return version_error(error.__cause__) if error.__cause__ else None
    return AnfoptError(
        f"anfopt needs something here that torch {torch.__version__} lacks "
        f"({str(error).partition(' (')[0]}). Upgrade anfopt, or install torch {NEWEST_TESTED}, "
        "the newest that it is tested with"
    )


def _concerns_torch(error: BaseException) -> bool:
    if isinstance(error, ImportError):
        return (error.name or "").startswith("torch.")
    if not isinstance(error, AttributeError):
        return False
    if isinstance(owner := error.obj, types.ModuleType):
        return _package(owner.__name__) == "torch"
    kind = owner if isinstance(owner, type) else type(owner)
    return _package(kind.__module__) == "torch" and (error.name or "").startswith("_")


def _is_ours(error: BaseException) -> bool:
    """Whether anfopt's own code asked for the name, and not the user's model or torch itself."""
    askers = [
        _package(frame.f_globals.get("__name__", ""))
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_name != "__getattr__"
    ]
    return [name for name in askers if name != "importlib"][-1:] == [_package(__name__)]


def _package(module: str) -> str:
    return module.partition(".")[0]


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    """On every device. The public way takes some microseconds more for each call."""
    disabled = private("torch._C:_DisableAutocast") or _without_autocast_by_device
    return disabled()


@contextlib.contextmanager
def _without_autocast_by_device() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield
