"""Following edges of any kind, at any depth."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def reached(start: T, step: Callable[[T], Iterable[T]]) -> dict[T, None]:
    """`start` and all that `step` leads to, each after what it leads to. There is no cycle."""
    found: dict[T, None] = {}
    path = [(start, iter(step(start)))]
    while path:
        following = next(path[-1][1], None)
        if following is None:
            found[path.pop()[0]] = None
        elif following not in found:
            path.append((following, iter(step(following))))
    return found
