"""Models in and out. The suffix of a path picks the format."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch

from ..errors import InputError, IRError, ModelError
from ..ir import Abstract, AbstractTuple, AnfNode, FuncGraph
from ..ir.limits import require_within_limits
from ..ops import OnnxOp, evaluate
from ..ops.foreign_onnx import RANDOM
from ..ops.gradients import communicating_nodes
from ..support.files import Check
from ..support.internals import needing_torch
from . import anf, pt2
from .pt2 import from_torch

__all__ = [
    "evaluate_foreign",
    "fix_shapes",
    "for_torch",
    "from_torch",
    "largest_result",
    "load",
    "save",
    "source_runner",
]

StrPath: TypeAlias = str | os.PathLike[str]
Runner: TypeAlias = Callable[[Sequence[Any]], list[Any]]


class _Format(NamedTuple):
    read: Callable[[Path, bool], FuncGraph]
    write: Callable[[FuncGraph, Path, Check | None], None]
    runner: Callable[[Path, bool], Runner]


def _anf_runner(path: Path, trust: bool) -> Runner:
    graph = for_torch(seeded(anf.read(path)))

    def run(flat: Sequence[Any]) -> list[Any]:
        with torch.no_grad():
            result = evaluate(graph, flat)
        return list(result) if isinstance(graph.output.abstract, AbstractTuple) else [result]

    return run


def _onnx() -> Any:
    try:
        return importlib.import_module(f"{__name__}.onnx")
    except ModuleNotFoundError as error:
        advice = "pip install 'anfopt[onnx]'"
        raise ModelError(f"ONNX models need the package {error.name!r}: {advice}") from error


_FORMATS = {
    ".pt2": _Format(
        pt2.read,
        lambda graph, path, check: pt2.write(_without_onnx(graph), path, check),
        pt2.runner,
    ),
    ".onnx": _Format(
        lambda path, trust: _onnx().read(path),
        lambda graph, path, check: _onnx().write(graph, path, check),
        lambda path, trust: _onnx().runner(path),
    ),
    ".anf": _Format(lambda path, trust: anf.read(path), anf.write, _anf_runner),
}


def _format(path: StrPath, error: type[Exception]) -> _Format:
    found = _FORMATS.get(Path(path).suffix.lower())
    if found is None:
        if os.path.isdir(path):
            raise error(f"{path} is a directory, not a model file")
        raise error(f"{path}: the name of a model file must end in {' or '.join(_FORMATS)}")
    return found


@needing_torch()
def load(path: StrPath, *, trust: bool = False) -> FuncGraph:
    """Read a model. A file that could run code is refused, unless `trust` is set."""
    graph = _format(path, ModelError).read(Path(path), trust)
    _require_within_limits(graph, f"cannot read {path}", ModelError)
    return graph


def require_packages(path: StrPath) -> None:
    """Raise now, not after long work, if the format of `path` needs a package that is missing."""
    if _format(path, InputError) is _FORMATS[".onnx"]:
        _onnx()


@needing_torch()
def save(graph: FuncGraph, path: StrPath) -> None:
    """Write a model, whole or not at all."""
    save_checked(graph, path, None)


def save_checked(graph: FuncGraph, path: StrPath, check: Check | None) -> None:
    """`save`, unless `check` raises when it is given the new file under a temporary name."""
    chosen = _format(path, InputError)
    _require_within_limits(graph, f"cannot write {path}", ModelError)
    if chosen is not _FORMATS[".anf"] and (found := communicating_nodes(graph)):
        raise InputError(
            f"cannot write {path}: {found[0].name!r} is a collective ({found[0].type_name}), "
            "and a graph with collectives saves only to .anf"
        )
    chosen.write(graph, Path(path), check)


def _require_within_limits(graph: FuncGraph, place: str, kind: type[Exception]) -> None:
    try:
        require_within_limits(graph)
    except IRError as error:
        raise kind(f"{place}: {error}") from error


def source_runner(path: StrPath, *, trust: bool = False) -> Runner:
    """The file in its own runtime, as a function from flat inputs to flat outputs."""
    return _format(path, ModelError).runner(Path(path), trust)


def runner_without_rewrites(path: StrPath) -> Runner:
    """An ONNX file in ONNX Runtime, with the runtime's own rewrites of the graph off."""
    run: Runner = _onnx().runner(Path(path), rewrites=False)
    return run


def has_onnx_operators(root: FuncGraph) -> bool:
    return any(isinstance(node.callee, OnnxOp) for node in root.all_cnodes())


def fix_shapes(graph: FuncGraph, shapes: Mapping[str, Sequence[int]]) -> FuncGraph:
    """A copy of `graph` whose named inputs have these sizes, as do all that depend on them."""
    fixed = pt2.fix_shapes(graph, shapes)
    fixed = _onnx().refined(fixed) if has_onnx_operators(fixed) else fixed
    _require_within_limits(fixed, "the model cannot take these sizes", InputError)
    return fixed


def for_torch(graph: FuncGraph) -> FuncGraph:
    """`graph`, ready to run: with torch's operators for ONNX's, and ONNX Runtime for the rest."""
    return _onnx().for_torch(graph) if has_onnx_operators(graph) else graph


def _without_onnx(graph: FuncGraph) -> FuncGraph:
    return _onnx().without_onnx(graph) if has_onnx_operators(graph) else graph


def draws_onnx_noise(root: FuncGraph) -> bool:
    ops = (node.callee for node in root.all_cnodes())
    return any(isinstance(op, OnnxOp) and op.op_type in RANDOM for op in ops)


def seeded(graph: FuncGraph) -> FuncGraph:
    """`graph`, whose first call draws the numbers that a `source_runner`'s of its file does."""
    return _onnx().seeded(graph) if draws_onnx_noise(graph) else graph


def largest_result(op: OnnxOp, args: Sequence[AnfNode]) -> Abstract:
    """The result of an ONNX operator at its largest, where its operands are."""
    result: Abstract = _onnx().largest(op, args)
    return result


def evaluate_foreign(op: OnnxOp, args: Sequence[Any]) -> Any:
    """The value of an ONNX operator on constants; None if it must be left to run time."""
    return _onnx().evaluate(op, args)
