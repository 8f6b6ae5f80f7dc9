"""`--input` and `-o`: the user's files, by the names of a model's inputs and outputs."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from ..check.samples import Sample
from ..data import Source, create_sink, format_of, open_source
from ..errors import InputError
from ..ir import AnfNode, CNode, Depend, FuncGraph, MakeTuple
from ..jobs.adapting import Fitted, fitted
from ..jobs.models import Model
from ..jobs.nodes import cast, numpy_type, torch_type
from ..jobs.runner import input_choices, named_inputs
from ..jobs.settings import Settings
from ..ops import Foreign
from ..pipeline.streaming import Streamer
from .arrays import as_tensor, opened
from .terminal import complain


def by_name(
    flag: str, items: Sequence[str], names: Sequence[str], is_new: bool = False
) -> dict[str, str]:
    """The paths of `[NAME=]PATH` items; one with no name has "". A path may itself hold a "="."""
    paths: dict[str, str] = {}
    for item in items:
        name, equals, path = (part.strip() for part in item.partition("="))
        is_path = os.path.exists(item) or (is_new and len(items) == 1)
        if not equals or (name not in names and is_path):
            name, path = "", item
        elif not name or not path:
            raise InputError(f"{flag} takes FILE or NAME=FILE, not {item!r}")
        if name in paths:
            raise InputError(f"{flag} {repr(name) if name else 'without a name'} is given twice")
        paths[name] = path
    return paths


def input_files(graph: FuncGraph, items: Sequence[str]) -> dict[str, str]:
    return named_inputs(graph, by_name("--input", items, input_choices(graph)[0]))


@contextmanager
def given_sample(
    graph: FuncGraph, items: Sequence[str], settings: Settings
) -> Iterator[Sample | None]:
    """The input that the user gave for a check, if any."""
    if not items:
        yield None
        return
    with tempfile.TemporaryDirectory() as scratch:
        name = " and ".join(os.path.basename(item) for item in items)
        yield Sample(name, read_inputs(graph, items, Path(scratch), settings))


def read_inputs(
    graph: FuncGraph, items: Sequence[str], scratch: Path, settings: Settings | None = None
) -> list[Any]:
    """The flat inputs as the model sees them, in mapped files. Constants need no item."""
    with ExitStack() as stack:
        files = input_files(graph, items)
        sources = {name: stack.enter_context(open_source(path)) for name, path in files.items()}
        fit = fitted(Model(graph, "cpu"), sources, settings or Settings.of())
        converted = _converted(fit, scratch)
    for note in fit.sentences:
        complain(note if len(sources) > 1 else f"{next(iter(files.values()))}: {note}")
    written, inputs = _written(graph), list(fit.inputs)
    for index, p in enumerate(graph.parameters):
        if p.name in fit.feeds:
            path = converted.get(p.name, files[p.name])
            array = opened(path, f"input {p.name!r}: cannot read {path}")
            inputs[index] = as_tensor(array, p.tensor.dtype, scratch, writable=p in written)
    return inputs


def _converted(fit: Fitted, scratch: Path) -> dict[str, str]:
    """An .npy file for each input that is not one already. Nodata is taken as data."""
    stored = fit.parameters()
    values = {
        x.name: cast(runs[0].value, torch_type(numpy_type(runs[0].value.tensor.dtype)))
        for x, runs, source in zip(
            stored, fit.entered(stored, masks=False), fit.inputs, strict=True
        )
        if isinstance(source, Source) and not (runs[0].value is x and _is_npy(source))
    }
    paths = {name: str(scratch / f"input{index}.npy") for index, name in enumerate(values)}
    if values:
        with ExitStack() as stack, torch.no_grad():
            sinks = [
                stack.enter_context(
                    create_sink(paths[name], y.tensor.sizes, numpy_type(y.tensor.dtype))
                )
                for name, y in values.items()
            ]
            graph = FuncGraph("inputs", stored, CNode(MakeTuple(), values.values()))
            Streamer(graph).run(fit.inputs, dict(enumerate(sinks)))
    return paths


def _is_npy(source: Source) -> bool:
    format = format_of(source.name)
    return format is not None and format.name == "NumPy"


def _written(graph: FuncGraph) -> set[AnfNode]:
    """What the model changes in place. A write to a read-only mapping would kill the process."""
    found = set()
    for node in graph.cnodes():
        if isinstance(node.callee, Foreign) and node.callee.writes:
            for arg in node.args:
                while isinstance(arg, CNode) and isinstance(arg.callee, Depend):
                    arg = arg.args[0]
                found.add(arg)
    return found
