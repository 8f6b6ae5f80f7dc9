"""Python's cycle collector, which walks all of torch's objects whenever a graph has grown."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Around work that makes many small objects and few cycles. Those are collected after it."""
    if not gc.isenabled():  # whoever turned it off turns it on
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()


@contextlib.contextmanager
def importing_torch() -> Iterator[None]:
    """For a command's first imports. What they make stays to the end, so it is never walked."""
    is_first = "torch" not in sys.modules
    with uncollected():
        yield
        if is_first:
            gc.freeze()
