"""Python's cycle collector, which walks all of torch's objects whenever a graph has grown."""

from __future__ import annotations

import contextlib
import gc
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
