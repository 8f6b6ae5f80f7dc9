"""`--input`: a model's inputs, from the user's files."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..check.samples import Sample
from ..errors import InputError
from ..ir import AbstractScalar, AbstractTensor, AnfNode, CNode, Depend, FuncGraph, Parameter
from ..ops import Foreign
from ..signature.model import Signature
from ..support.suggest import did_you_mean
from .arrays import as_tensor, opened


@contextmanager
def given_sample(graph: FuncGraph, items: Sequence[str]) -> Iterator[Sample | None]:
    """The input that the user gave for a check, if any."""
    if not items:
        yield None
        return
    with tempfile.TemporaryDirectory() as scratch:
        name = " and ".join(os.path.basename(item) for item in items)
        yield Sample(name, read_inputs(graph, items, Path(scratch)))


def read_inputs(graph: FuncGraph, items: Sequence[str], scratch: Path) -> list[Any]:
    """The flat inputs, checked against the graph. Those fixed at export need no item."""
    named = [p for p in graph.parameters if isinstance(p.abstract, AbstractTensor | AbstractScalar)]
    names = [parameter.name for parameter in named]
    signature = Signature.of(graph)
    needed = [name for name in names if name not in signature.constants]
    files = _files(items, names, needed)
    if missing := [f"--input {name}=FILE.npy" for name in needed if name not in files]:
        raise InputError(f"an input is missing: pass {' '.join(missing)}")
    written = _written(graph)
    inputs = [
        _read(p, files[p.name], scratch, p in written)
        if p.name in files
        else signature.constants.get(p.name)
        for p in graph.parameters
    ]
    signature.check(inputs)
    return inputs


def _files(items: Sequence[str], names: Sequence[str], needed: Sequence[str]) -> dict[str, str]:
    """The file of each input that `[NAME=]FILE` items give. A file's own name may hold a "="."""
    files: dict[str, str] = {}
    for item in items:
        name, equals, path = (part.strip() for part in item.partition("="))
        if not equals or (name not in names and os.path.exists(item)):
            if len(needed) != 1:
                raise InputError(
                    f"--input {item} does not say which input it is for: write NAME=FILE.npy; "
                    f"the model's inputs are {', '.join(needed) or 'all fixed'}"
                )
            name, path = needed[0], item
        if not name or not path:
            raise InputError(f"--input takes FILE.npy or NAME=FILE.npy, not {item!r}")
        if name not in names:
            hint = did_you_mean(name, names) or f"; its inputs are {', '.join(names)}"
            raise InputError(f"the model has no input {name!r}{hint}")
        if name in files:
            raise InputError(f"--input {name!r} is given twice")
        files[name] = path
    return files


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


def _read(parameter: Parameter, path: str, scratch: Path, writable: bool) -> Any:
    array = opened(path, f"input {parameter.name!r}: cannot read {path}")
    if isinstance(parameter.abstract, AbstractScalar):
        if array.size != 1:
            raise InputError(f"input {parameter.name!r} is one number, but {path} holds more")
        return array.item()
    return as_tensor(array, parameter.tensor.dtype, scratch, writable=writable)
