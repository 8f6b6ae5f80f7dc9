"""The sizes that a dynamic graph takes: the largest that it is planned for, and some to try."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from ..errors import InputError
from ..ir import Dim, FuncGraph
from ..ir.symbolic import symbols_in, value_of
from ..signature.model import Signature, example_shapes
from .arguments import Shapes, unfixed_inputs, with_shapes

Sizes: TypeAlias = Mapping[str, tuple[int, ...]]
"""The extents of every dynamic input, by name."""

MaxShape: TypeAlias = Shapes | str | Sequence[int]
"""For a model with one dynamic input, the sizes need no name, or an empty one."""

_UNITS = (1, 2, 4, 8, 16, 32, 64, 128, 7, 14, 28, 56, 224)
"""What the extents of a model may have to be multiples of, where its file does not say."""

_FEW = 8
"""An extent of at most this is taken for a batch."""


def largest_sizes(graph: FuncGraph, max_shape: MaxShape | None) -> Sizes:
    """What `max_shape` makes of each dynamic input. Raises InputError unless the model takes it."""
    if max_shape is None or max_shape == {}:
        return {}
    unfixed = unfixed_inputs(graph)
    if not isinstance(max_shape, Mapping | Sequence):
        raise InputError("max_shape must map input names to sizes, as in {'x': (1, 3, 720, 1280)}")
    given = dict(max_shape) if isinstance(max_shape, Mapping) else {"": max_shape}
    if not unfixed:
        raise InputError("--max-shape needs a dynamic input, and all of this model's are fixed")
    if "" in given:
        if len(unfixed) > 1 or unfixed[0] in given:
            raise InputError(f"--max-shape must say which input it is for: {_flags(graph)}")
        given[unfixed[0]] = given.pop("")
    for parameter in graph.parameters:
        if parameter.name in given and parameter.name not in unfixed:
            raise InputError(f"--max-shape names input {parameter.name!r}, whose shape is fixed")
    try:
        fixed = with_shapes(graph, given)
    except InputError as error:
        raise InputError(f"--max-shape: {error}") from error
    if unfixed_inputs(fixed):
        raise InputError(f"every dynamic input needs --shape or --max-shape: pass {_flags(fixed)}")
    return _sizes_in(fixed, unfixed)


def require_bounded(graph: FuncGraph, largest: Sizes, subject: str) -> None:
    if not largest and unfixed_inputs(graph):
        raise InputError(
            f"{subject} needs sizes, and the model has dynamic inputs: pass {_flags(graph)} for "
            f"every size up to that, or {_flags(graph, '--shape')} for that size alone"
        )


def described(sizes: Sizes) -> str:
    return " ".join(f"{name}={'x'.join(map(str, shape))}" for name, shape in sizes.items())


def is_within(sizes: Sizes, largest: Sizes) -> bool:
    return all(
        name in largest and all(n <= most for n, most in zip(shape, largest[name], strict=False))
        for name, shape in sizes.items()
    )


def roomy_sizes(graph: FuncGraph) -> Sizes:
    """Some size that the model takes, for a graph that has no maximum. Empty if none is known."""
    try:
        shapes = example_shapes(Signature.of(graph))
        return {name: tuple(shapes[name]) for name in unfixed_inputs(graph)}
    except (InputError, KeyError):
        return {}


def small_sizes(graph: FuncGraph, largest: Sizes) -> Iterator[tuple[Sizes, FuncGraph]]:
    """Sizes that the model takes, each with the graph fixed to it: about the least, one of a few
    rows, and one of a few strips. They are as odd as the model allows, and differ between axes."""
    seen = [largest]
    for rows in (1, 19, 83):

        def extents(index: int, most: int, unit: int, rows: int = rows) -> int:
            wanted = rows + 6 * (index % 3) * (rows > 1) if most > _FEW else min(rows, 3)
            return min(most, (-(-wanted // unit) | 1) * unit)

        for sizes, fixed in itertools.islice(_accepted(graph, largest, extents), 1):
            if sizes not in seen:
                seen.append(sizes)
                yield sizes, fixed


def just_under(graph: FuncGraph, largest: Sizes) -> Iterator[tuple[Sizes, FuncGraph]]:
    """The nearest size that the model takes below `largest`, if there is one. What divides evenly
    there may have to be padded or resampled here."""

    def extents(_: int, most: int, unit: int) -> int:
        return most if most <= max(_FEW, unit) else (most - 1) // unit * unit

    found = _accepted(graph, largest, extents)
    return itertools.islice((each for each in found if each[0] != largest), 1)


def _accepted(
    graph: FuncGraph, largest: Sizes, extents: Callable[[int, int, int], int]
) -> Iterator[tuple[Sizes, FuncGraph]]:
    """Sizes within `largest` that the model takes, for ever coarser units. `extents` gives the
    value of each unknown from its number, its value at `largest` and the unit."""
    signature = Signature.of(graph)
    most = signature.bind(largest)
    dims = {p.name: p.tensor.shape for p in graph.parameters if p.name in largest}
    tried: list[Sizes] = []
    for unit in _UNITS if largest else ():
        known: dict[str, int] = {}

        def value(unknown: str, known: dict[str, int] = known, unit: int = unit) -> int:
            low = signature.ranges.get(unknown, (None, None))[0] or 0
            chosen = extents(len(known), most[unknown], unit)
            return known.setdefault(unknown, max(chosen, low if low > 2 else 1))

        def extent(name: str, axis: int, dim: Dim) -> int:
            if isinstance(dim, int):
                return dim
            if dim and most.keys() >= set(symbols := symbols_in(dim)):
                return value_of(dim, {symbol: value(symbol) for symbol in symbols}) or 1
            return value(f"{name}.shape[{axis}]")

        sizes = {
            name: tuple(
                extent(name, i, dim) for i, dim in enumerate(shape or [None] * len(largest[name]))
            )
            for name, shape in dims.items()
        }
        if sizes not in tried and is_within(sizes, largest):
            tried.append(sizes)
            try:
                yield sizes, with_shapes(graph, sizes)
            except InputError:
                continue


def _sizes_in(fixed: FuncGraph, names: Sequence[str]) -> Sizes:
    return {p.name: p.tensor.sizes for p in fixed.parameters if p.name in names}


def _flags(graph: FuncGraph, flag: str = "--max-shape") -> str:
    """The flag for each dynamic input, with a ? for each size to fill in."""
    unfixed = unfixed_inputs(graph)
    shapes = {p.name: p.tensor.shape or [None] for p in graph.parameters if p.name in unfixed}
    return " ".join(
        f"{flag} {name}={'x'.join(str(n) if isinstance(n, int) else '?' for n in shape)}"
        for name, shape in shapes.items()
    )
