"""`anfopt.run`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import formats
from ..api import StrategyLike
from ..data import format_of, open_source
from ..errors import InputError
from ..ir import FuncGraph
from ..pipeline.arguments import default_device
from ..pipeline.plugins import Files, run_files
from ..runtime import TunedModule
from ..support.internals import needing_torch
from ..support.progress import doing
from ..support.sizes import Size
from ..target.machine import require_present
from .events import Listener, on_stderr
from .folders import FolderRun, items_of
from .planning import Planner
from .runner import Runner, Written
from .safety import Guarded, is_folder, is_path
from .settings import Numbers, Settings
from .targets import archived, is_archive, require_writable

ByInput = Mapping[str, Any]


class Ran(NamedTuple):
    """The outputs that were written, and sentences on what was assumed."""

    outputs: Sequence[Written]
    assumed: Sequence[str]


class SkippedError(InputError):
    """Some files of a folder were skipped: `failed` says why, by path. `ran` has the others."""

    def __init__(self, message: str, failed: Mapping[str, str], ran: Ran) -> None:
        super().__init__(message)
        self.failed, self.ran = failed, ran


@needing_torch()
def run(
    model: formats.StrPath | FuncGraph | nn.Module,
    source: Any,
    sink: Any,
    *,
    max_memory: Size | None = None,
    scale: float | str | ByInput | None = None,
    mean: Numbers | ByInput | None = None,
    std: Numbers | ByInput | None = None,
    argmax: bool = False,
    dtype: Any = None,
    axes: str | ByInput | None = None,
    any_size: bool = False,
    device: str | torch.device | None = None,
    strategy: StrategyLike | None = None,
    tune: bool = False,
    plugins: Files = None,
    trust: bool = False,
) -> Ran:
    """Run `model` from `source` to `sink` by windows, within `max_memory`.

    Each is the path of a file or a folder, or anything with a shape, a dtype and slicing; or a
    mapping of those by the names of inputs or outputs. The model sees `(x * scale - mean) / std`.
    `argmax` writes labels in place of scores, and `dtype` is the type that is written. `axes` names
    the source's, as in "YXC". With `any_size`, a model that was exported at one size takes others.
    `plugins` are Python files that define or declare custom operators.
    What was assumed is printed to standard error, and returned.
    """
    settings = Settings.of(scale, mean, std, axes, argmax, dtype, any_size)
    guarded = [model] if is_path(model) else []
    if isinstance(model, TunedModule):
        raise InputError("pass the graph that this module was made from, or its file")
    if isinstance(model, nn.Module):
        model = vars(model).get("_original", model)  # that of `anfopt.compile`
        device = device or next((each.device for each in model.parameters()), None)
    elif not isinstance(model, FuncGraph) and not is_path(model):
        raise InputError(f"expected a path, a graph or a module, not a {type(model).__name__}")
    require_present(default_device(device))
    run_files(plugins)
    with on_stderr() as listener:
        if not isinstance(model, FuncGraph | nn.Module):
            with doing(f"Reading {model}"):
                model = formats.load(model, trust=trust)
        planner = Planner(model, default_device(device), max_memory, strategy, tune)
        runner = Runner(model, settings, planner)
        return run_with(runner, _by_name(source), _by_name(sink), guarded, listener)


def _by_name(given: Any) -> Mapping[str, Any]:
    return given if isinstance(given, Mapping) and not hasattr(given, "dtype") else {"": given}


def run_with(
    runner: Runner,
    sources: Mapping[str, Any],
    sinks: Mapping[str, Any],
    guarded: Sequence[Any],
    listener: Listener,
) -> Ran:
    """A source or a sink with the name "" is the model's only one. `guarded` are other files that
    must not be overwritten."""
    sources = runner.named(sources)
    if not sinks:
        raise InputError("no output is named")
    require_inputs(sources)
    if not any(map(is_folder, sources.values())):
        return Ran(_one(runner, sources, sinks, guarded, listener), listener.notes)
    items = items_of(sources, sinks, runner.settings.argmax, guarded, listener)
    (folder := FolderRun(runner, listener, items)).run()
    ran = Ran(folder.written, listener.notes)
    if failed := folder.failed:
        names = ", ".join(list(failed)[:5]) + ", ..." * (len(failed) > 5)
        raise SkippedError(
            f"{len(failed)} of {len(items)} files were skipped: {names}", failed, ran
        )
    return ran


def require_inputs(sources: Mapping[str, Any]) -> None:
    """Before a missing folder is taken for a file."""
    for each in sources.values():
        if is_path(each) and not format_of(each) and not os.path.exists(os.path.expanduser(each)):
            raise InputError(f"cannot read {each}: there is no such file or folder")


def require_outputs(sinks: Mapping[str, Any], guarded: Sequence[Any]) -> None:
    """Of a run on one file."""
    guard = Guarded(guarded)
    for name, target in sinks.items():
        if is_folder(target):
            raise InputError(f"cannot write {target}: it is a folder, and the input is not")
        if is_archive(target) and (name or len(sinks) > 1):
            raise InputError(f"{target} takes all the outputs: give it alone, with no name")
        require_writable(target)
        guard.admit(target)


def _one(
    runner: Runner,
    inputs: Mapping[str, Any],
    sinks: Mapping[str, Any],
    guarded: Sequence[Any],
    listener: Listener,
) -> Sequence[Written]:
    require_outputs(sinks, [*guarded, *inputs.values()])
    with ExitStack() as stack:
        sources = {name: stack.enter_context(open_source(each)) for name, each in inputs.items()}
        label = next((source.name for source in sources.values()), "")
        archive = sinks[""] if is_archive(sinks.get("")) else None
        runner.model(sources)
        targets: Mapping[int, Any]
        if archive:
            targets = stack.enter_context(archived(archive, runner.output_names))
        else:
            targets = runner.targets(sources, sinks)
        job = runner.adapted(sources, targets)
        for note in job.notes:
            listener.note(note if len(sources) > 1 else f"{label}: {note}")
        computed = runner.compute(job, targets, lambda share: listener.advance(label, share, 1))
        with doing("Writing"):
            computed.commit()
    return [each._replace(target=archive or each.target) for each in computed.written]
