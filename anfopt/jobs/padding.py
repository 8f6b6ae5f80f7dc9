"""The least padding with which a model takes an input."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from ..errors import InputError
from ..ir import FuncGraph
from ..pipeline.sizes import Sizes, described

Extents: TypeAlias = tuple[int, ...]

_STRIDES = (2, 4, 8, 16, 32, 64, 128, 256, 48, 96, 14, 56, 224, 80, 160, 320, 512, 1024, 2048)
_PERIOD = 32
"""Valid convolutions leave a remainder. Each one of this is tried."""


def padded(
    graph_at: Callable[[Sizes], FuncGraph], shapes: Sizes, spatial: Mapping[str, Sequence[int]]
) -> tuple[FuncGraph, Sizes]:
    """The model at `shapes`, or else with the `spatial` axes longer; and its inputs' shapes.

    Inputs whose sizes are tied keep their proportion, and equal extents stay equal.
    Raises what the model says of `shapes`, if it takes none.
    """
    given = tuple(dict.fromkeys(shapes[name][a] for name, axes in spatial.items() for a in axes))
    tried: dict[Extents, tuple[FuncGraph, Sizes] | None] = {given: None}

    def taken(extents: Extents) -> tuple[FuncGraph, Sizes] | None:
        if extents not in tried:
            longer = dict(zip(given, extents, strict=True))
            sizes = {
                name: tuple(longer[n] if a in spatial[name] else n for a, n in enumerate(shape))
                for name, shape in shapes.items()
            }
            tried[extents] = None
            with contextlib.suppress(InputError):
                tried[extents] = graph_at(sizes), sizes
        return tried[extents]

    try:
        return graph_at(shapes), shapes
    except InputError as error:
        if (best := next(filter(taken, _candidates(given)), None)) is None:
            raise
        refusal = error
    for index, least in enumerate(given):  # axes may have strides of their own
        spare = best[index] - least
        shorter = sorted({spare % stride for stride in (1, *_STRIDES)} | {spare})
        options = ((*best[:index], least + extra, *best[index + 1 :]) for extra in shorter)
        best = next(filter(taken, list(options)))
    found = taken(best)
    assert found is not None
    for pair in itertools.combinations(spatial, 2):
        if _is_stretched(shapes, found[1], spatial, *pair) and not any(
            _grows_alone(graph_at, found[1], name, spatial[name]) for name in pair
        ):
            sizes = described({name: shapes[name] for name in pair})
            raise InputError(f"the inputs' sizes do not go together: {sizes}") from refusal
    return found


def _grows_alone(
    graph_at: Callable[[Sizes], FuncGraph], shapes: Sizes, name: str, axes: Sequence[int]
) -> bool:
    doubled = tuple(n * 2 if axis in axes else n for axis, n in enumerate(shapes[name]))
    try:
        graph_at({**shapes, name: doubled})
    except InputError:
        return False
    return True


def _is_stretched(
    shapes: Sizes, longer: Sizes, spatial: Mapping[str, Sequence[int]], name: str, other: str
) -> bool:
    """Whether padding changes the proportion of two inputs by a row or more of the coarser."""
    pairs = zip(spatial[name], spatial[other], strict=False)
    return len(spatial[name]) == len(spatial[other]) and any(
        abs(shapes[name][a] * longer[other][b] - shapes[other][b] * longer[name][a])
        >= max(longer[name][a], longer[other][b])
        for a, b in pairs
    )


def _candidates(given: Extents) -> Iterator[Extents]:
    for stride in _STRIDES:
        yield tuple(n + -n % stride for n in given)
    for rest in range(1, _PERIOD):
        yield tuple(n + (rest - n) % _PERIOD for n in given)
