"""How the axes before and after a reshape correspond, where extents are symbolic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ..ir import Extent
from ..ir.size import dims_equal, product

Run: TypeAlias = Sequence[Extent]
Match: TypeAlias = Callable[[Run, Run], bool]


def runs_of(source: Run, target: Run) -> list[tuple[Run, Run]]:
    """Both shapes in the shortest runs of adjacent axes that hold equally many elements.

    A run that is `(n,)` in one shape may be `(n//2, 2)` in the other, if all runs are matched: had
    that one lost elements, no other could then make up for them.
    """
    runs, *rest = _leading(source, target, _divides)
    if not any(rest):
        return runs
    head, source, target = _leading(source, target, _equals)
    tail, source, target = _leading(source[::-1], target[::-1], _equals)
    middle = [(source, target)] if source or target else []
    return [*head, *((a[::-1], b[::-1]) for a, b in (*middle, *reversed(tail)))]


def _leading(source: Run, target: Run, match: Match) -> tuple[list[tuple[Run, Run]], Run, Run]:
    """The runs that the shapes start with, and what is left of each."""
    runs: list[tuple[Run, Run]] = []
    while found := _first(source, target, match):
        runs.append((source[: found[0]], target[: found[1]]))
        source, target = source[found[0] :], target[found[1] :]
    return runs, source, target


def _first(source: Run, target: Run, match: Match) -> tuple[int, int] | None:
    ones = int(1 in source[:1]), int(1 in target[:1])
    if any(ones):
        return ones
    counts = itertools.product(range(1, len(source) + 1), range(1, len(target) + 1))
    return next(((i, j) for i, j in sorted(counts, key=sum) if match(source[:i], target[:j])), None)


def _equals(source: Run, target: Run) -> bool:
    return dims_equal(product(source), product(target))


def _divides(source: Run, target: Run) -> bool:
    total, free = product(source), [n for n in target if not isinstance(n, int)]
    if len(free) != 1 or total is None:
        return _equals(source, target)
    return dims_equal(total // math.prod(n for n in target if isinstance(n, int)), free[0])
