"""Models in and out. The suffix of a path picks the format."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch

from ..errors import InputError, ModelError
from ..ir import AbstractTuple, FuncGraph
from ..ops import evaluate
from ..ops.gradients import communicating_nodes
from . import anf, pt2
from .pt2 import fix_shapes, from_torch

__all__ = ["fix_shapes", "from_torch", "load", "save", "source_runner"]

StrPath: TypeAlias = str | os.PathLike[str]
Runner: TypeAlias = Callable[[Sequence[Any]], list[Any]]


class _Format(NamedTuple):
    read: Callable[[Path, bool], FuncGraph]
    write: Callable[[FuncGraph, Path], None]
    runner: Callable[[Path, bool], Runner]


def _anf_runner(path: Path, trust: bool) -> Runner:
    graph = anf.read(path)

    def run(flat: Sequence[Any]) -> list[Any]:
        with torch.no_grad():
            result = evaluate(graph, flat)
        return list(result) if isinstance(graph.output.abstract, AbstractTuple) else [result]

    return run


_FORMATS = {
    ".pt2": _Format(pt2.read, pt2.write, pt2.runner),
    ".anf": _Format(lambda path, trust: anf.read(path), anf.write, _anf_runner),
}


def _format(path: StrPath, error: type[Exception]) -> _Format:
    found = _FORMATS.get(Path(path).suffix.lower())
    if found is None:
        if os.path.isdir(path):
            raise error(f"{path} is a directory, not a model file")
        raise error(f"{path}: the name of a model file must end in {' or '.join(_FORMATS)}")
    return found


def load(path: StrPath, *, trust: bool = False) -> FuncGraph:
    """Read a model. A file that could run code is refused, unless `trust` is set."""
    return _format(path, ModelError).read(Path(path), trust)


def save(graph: FuncGraph, path: StrPath) -> None:
    """Write a model, whole or not at all."""
    chosen = _format(path, InputError)
    if chosen is not _FORMATS[".anf"] and (found := communicating_nodes(graph)):
        raise InputError(
            f"cannot write {path}: {found[0].name!r} is a collective ({found[0].type_name}), "
            "and a graph with collectives saves only to .anf"
        )
    chosen.write(graph, Path(path))


def source_runner(path: StrPath, *, trust: bool = False) -> Runner:
    """The file in its own runtime, as a function from flat inputs to flat outputs."""
    return _format(path, ModelError).runner(Path(path), trust)
