"""`anfopt verify`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from .. import formats
from ..check.engines import tuned_runner
from ..check.reference import compared
from ..check.running import NotComparedError, Source, fits
from ..check.samples import sized_for
from ..errors import InputError, MismatchError
from ..ir import FuncGraph, compatible
from ..ir.abstract import described
from ..jobs.settings import Settings
from ..pipeline.arguments import Shapes, unfixed_inputs, with_shapes
from ..report.differences import failure_of
from ..target import CPU
from .inputs import given_sample
from .optimizing import print_check
from .terminal import progress, say


def verify_files(
    a: Path, b: Path, shape: Shapes, inputs: Sequence[str], settings: Settings, *, trust: bool
) -> None:
    with progress() as step:
        step(f"Reading {a} and {b}")
        first, second = (with_shapes(formats.load(path, trust=trust), shape) for path in (a, b))
        if not same_inputs(first, second):
            raise InputError(
                f"{a} takes ({_listed(first)}), but {b} takes ({_listed(second)}): "
                "no input suits both"
            )
        first, second = _fixed_like(first, second), _fixed_like(second, first)
        with given_sample(first, inputs, settings) as given:
            source = _runnable(sized_for(first, given), a, trust)
            other = _runnable(sized_for(second, given), b, trust)
            (check,), notes = compared(
                source, {other.name: lambda: other.run}, given, progress=step
            )
    if failure := failure_of(check):
        raise MismatchError(failure.message)
    print_check(check)
    for note in notes:
        say(note, "yellow")


def same_inputs(a: FuncGraph, b: FuncGraph) -> bool:
    """Whether one list of flat inputs could suit both graphs."""
    return len(a.parameters) == len(b.parameters) and all(
        compatible(p.abstract, q.abstract) for p, q in zip(a.parameters, b.parameters, strict=True)
    )


def _runnable(graph: FuncGraph, path: Path, trust: bool) -> Source:
    try:
        return Source.of_file(graph, path, trust=trust)
    except NotComparedError:
        if not fits(graph, CPU):
            raise
    name = f"{path.name} on the tuned runtime (it would not fit in memory otherwise)"
    return Source(graph, name, tuned_runner(graph, "cpu"))


def _fixed_like(graph: FuncGraph, other: FuncGraph) -> FuncGraph:
    """`graph` with its dynamic inputs fixed to the sizes that `other` requires."""
    unfixed = unfixed_inputs(graph)
    pairs = zip(graph.parameters, other.parameters, strict=True)
    return with_shapes(
        graph,
        {p.name: q.tensor.sizes for p, q in pairs if p.name in unfixed and q.tensor.is_static},
    )


def _listed(graph: FuncGraph) -> str:
    return ", ".join(f"{p.name}: {described(p.abstract)}" for p in graph.parameters)
