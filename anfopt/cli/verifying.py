"""`anfopt verify`."""

from __future__ import annotations

from pathlib import Path

from .. import formats
from ..arguments import Shapes, unfixed_inputs, with_shapes
from ..checking import blind_spots, fits, outputs_of, reference_for, require_same
from ..engines import tuned_runner
from ..errors import InputError
from ..ir import FuncGraph, compatible
from ..ir.abstract import described
from ..measure import Runner
from ..signature import Signature, example_inputs
from .terminal import progress, say


def verify_files(a: Path, b: Path, shape: Shapes, *, trust: bool) -> None:
    with progress() as step:
        step(f"Reading {a} and {b}")
        first, second = (with_shapes(formats.load(path, trust=trust), shape) for path in (a, b))
        if not same_inputs(first, second):
            raise InputError(
                f"{a} takes ({_listed(first)}), but {b} takes ({_listed(second)}): "
                "no input suits both"
            )
        first, second = _fixed_like(first, second), _fixed_like(second, first)
        names, results = [], []
        runs = [_runner(graph, path, trust) for graph, path in ((first, a), (second, b))]
        inputs = example_inputs(first)
        for name, run in runs:
            step(f"Running {name}")
            names.append(name)
            results.append(outputs_of(run, inputs))
        check = require_same(results[1], results[0], first, names[1], names[0])
    say(f"Same answer: {check.subject} against {check.reference}, error {check.error:.1e}")
    for note in blind_spots(results[0], Signature.of(first).output_names):
        say(note, "yellow")


def same_inputs(a: FuncGraph, b: FuncGraph) -> bool:
    """Whether one list of flat inputs could suit both graphs."""
    return len(a.parameters) == len(b.parameters) and all(
        compatible(p.abstract, q.abstract) for p, q in zip(a.parameters, b.parameters, strict=True)
    )


def _runner(graph: FuncGraph, path: Path, trust: bool) -> tuple[str, Runner]:
    if found := reference_for(graph, path, trust=trust):
        return found
    if fits(graph, tuned=True):
        name = f"{path.name} on the tuned runtime (it would not fit in memory otherwise)"
        return name, tuned_runner(graph, "cpu")
    raise InputError(f"{path} would not fit in this machine's memory")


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
