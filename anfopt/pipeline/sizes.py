"""The sizes that a dynamic graph takes: the largest that it is planned for, and some to try."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from ..errors import InputError
from ..ir import FuncGraph
from ..ir.symbolic import symbols_in, value_of
from ..signature.model import Signature, example_shapes, shape_flags
from .arguments import Shapes, unfixed_inputs, with_shapes

Sizes: TypeAlias = Mapping[str, tuple[int, ...]]
"""The extents of every dynamic input, by name."""

MaxShape: TypeAlias = Shapes | str | Sequence[int]
"""For a model with one dynamic input, the sizes need no name, or an empty one."""

_UNITS = (1, 2, 4, 8, 16, 32, 64, 128, 7, 14, 28, 56, 224)
"""What the extents of a model may have to be multiples of, where its file does not say."""

_TYPICAL = {4: 1024, 5: 128}
"""The extent of a picture and of a volume, by their ranks."""

_FEW = 8
"""An extent of at most this is taken for a batch."""

_max_flags = functools.partial(shape_flags, flag="--max-shape")

_Rule: TypeAlias = Callable[[int, int, int], int]
"""A new value for an unknown of the shapes, from its number, its present value and a unit."""


def largest_sizes(graph: FuncGraph, max_shape: MaxShape | None) -> Sizes:
    """What `max_shape` makes of each dynamic input. Raises InputError unless the model takes it."""
    if max_shape is None or max_shape == {}:
        return {}
    unfixed = unfixed_inputs(graph)
    if not isinstance(max_shape, Mapping | Sequence):
        raise InputError("max_shape must map input names to sizes, as in {'x': (1, 3, 720, 1280)}")
    given = dict(max_shape) if isinstance(max_shape, Mapping) else {"": max_shape}
    if not unfixed:
        raise InputError(
            "--max-shape needs a dynamic input, and the file or --shape has fixed them all"
        )
    if "" in given:
        if len(unfixed) > 1 or unfixed[0] in given:
            raise InputError(f"--max-shape must say which input it is for: {_max_flags(graph)}")
        given[unfixed[0]] = given.pop("")
    for parameter in graph.parameters:
        if parameter.name in given and parameter.name not in unfixed:
            raise InputError(
                f"--max-shape names input {parameter.name!r}, which the file or --shape has fixed"
            )
    try:
        fixed = with_shapes(graph, given)
    except InputError as error:
        raise InputError(f"--max-shape: {error}") from error
    if unfixed_inputs(fixed):
        raise InputError(
            f"every dynamic input needs --shape or --max-shape: pass {_max_flags(fixed)}"
        )
    return _sizes_in(fixed, unfixed)


def require_bounded(graph: FuncGraph, largest: Sizes, subject: str) -> None:
    if not largest and unfixed_inputs(graph):
        raise InputError(
            f"{subject} needs sizes, and the model has dynamic inputs: pass {_max_flags(graph)} "
            f"for every size up to that, or {shape_flags(graph)} for that size alone"
        )


def described(sizes: Sizes) -> str:
    return " ".join(f"{name}={'x'.join(map(str, shape))}" for name, shape in sizes.items())


def roomy_sizes(graph: FuncGraph) -> Sizes:
    """Some size that the model takes, for a graph that has no maximum. Empty if none is known."""
    try:
        shapes = example_shapes(Signature.of(graph))
        return {name: tuple(shapes[name]) for name in unfixed_inputs(graph)}
    except (InputError, KeyError):
        return {}


def typical_sizes(graph: FuncGraph) -> Sizes:
    """A size of about a million places that the model takes, or else as near as it allows."""
    sizes = {
        p.name: tuple(
            n if isinstance(n, int) else _TYPICAL.get(p.tensor.rank, 1 << 16) if axis else 1
            for axis, n in enumerate(p.tensor.dims)
        )
        for p in graph.parameters
        if p.name in unfixed_inputs(graph) and p.tensor.shape is not None
    }
    try:
        return largest_sizes(graph, sizes)
    except InputError:
        roomy = roomy_sizes(graph)
        return next((sizes for sizes, _ in _accepted(graph, roomy, _more)), roomy)


def small_sizes(graph: FuncGraph, largest: Sizes) -> Iterator[tuple[Sizes, FuncGraph]]:
    """Sizes that the model takes, each with the graph fixed to it: about the least, one of a few
    rows, and one of a few strips. They are as odd as the model allows, and differ between axes."""
    seen = [largest]
    for rows in (1, 19, 83):
        found = _accepted(graph, largest, functools.partial(_odd, rows))
        for sizes, fixed in itertools.islice(found, 1):
            if sizes not in seen:
                seen.append(sizes)
                yield sizes, fixed


def just_under(graph: FuncGraph, largest: Sizes) -> Sizes | None:
    """The nearest size that the model takes below `largest`. What divides evenly there may have to
    be padded or resampled here."""
    return next((sizes for sizes, _ in _accepted(graph, largest, _less) if sizes != largest), None)


def _odd(rows: int, index: int, given: int, unit: int) -> int:
    if index == 0 and given <= _FEW:
        return min(given, rows, 3)
    wanted = rows + 6 * (index % 3) * (rows > 1)
    return min(given, (-(-wanted // unit) | 1) * unit)


def _less(_: int, given: int, unit: int) -> int:
    return given if given <= max(_FEW, unit) else (given - 1) // unit * unit


def _more(_: int, given: int, unit: int) -> int:
    return given if given <= _FEW else max(given, _TYPICAL[4] // unit * unit)


def _accepted(graph: FuncGraph, start: Sizes, rule: _Rule) -> Iterator[tuple[Sizes, FuncGraph]]:
    """The sizes that `rule` makes of `start` and that the model takes, for ever coarser units."""
    signature = Signature.of(graph)
    tried: list[Sizes] = []
    for unit in _UNITS if start else ():
        if (sizes := _changed(signature, start, rule, unit)) not in tried:
            tried.append(sizes)
            try:
                fixed = with_shapes(graph, sizes)
            except InputError:
                continue
            yield sizes, fixed


def _changed(signature: Signature, start: Sizes, rule: _Rule, unit: int) -> Sizes:
    """The unknowns are the symbols of an extent, or else the extent itself."""
    places = {f"{name}.shape[{i}]": n for name in start for i, n in enumerate(start[name])}
    given, chosen = places | signature.presumed(signature.bind(start)), dict[str, int]()

    def value(unknown: str) -> int:
        if (text := signature.declared.get(unknown)) and value_of(text, given) == given[unknown]:
            return max(value_of(text, {s: value(s) for s in symbols_in(text)}) or 1, 1)
        low, high = signature.ranges.get(unknown, (None, None))
        wanted = max(rule(len(chosen), given[unknown], unit), low if low and low > 2 else 1)
        return chosen.setdefault(unknown, min(wanted, high or wanted))

    def extent(place: str) -> int:
        dim = signature.extents.get(place)
        if isinstance(dim, int):
            return dim
        if dim and given.keys() >= set(symbols := symbols_in(dim)):
            return value_of(dim, {symbol: value(symbol) for symbol in symbols}) or 1
        return value(place)

    return {
        name: tuple(extent(f"{name}.shape[{axis}]") for axis in range(len(shape)))
        for name, shape in start.items()
    }


def _sizes_in(fixed: FuncGraph, names: Sequence[str]) -> Sizes:
    return {p.name: p.tensor.sizes for p in fixed.parameters if p.name in names}
