"""Python's stack of frames, which it keeps in blocks of 16 KiB.

A block is mapped by the call that needs it, and unmapped when that call returns. So a busy function
that happens to lie at a block's end makes two system calls and a page fault each time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_WORDS = 1 << 15
"""Blocks come in powers of two, so a frame just over one leaves as much again to its callees."""


def roomy(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates work that makes many deep calls: they all get one large block."""

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_stacksize=_WORDS)
    return functools.wraps(function)(call)
