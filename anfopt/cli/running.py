"""`anfopt run`."""

from __future__ import annotations

import warnings
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import formats
from ..api import optimize
from ..errors import InputError
from ..ir import AbstractTensor, FuncGraph, items_of
from ..jobs.entry import run_with
from ..jobs.events import on_stderr
from ..jobs.planning import Planner
from ..jobs.runner import Runner, Written, input_choices
from ..jobs.safety import is_folder
from ..jobs.settings import Settings
from ..jobs.targets import distinct
from ..pipeline.arguments import default_device, with_shapes
from ..pipeline.orders import has_orders
from ..pipeline.sized import BudgetWarning
from ..report.model import Report
from ..signature.model import Signature
from ..support.progress import doing
from ..target.machine import require_present
from .arrays import Array, Output
from .inputs import by_name
from .optimizing import print_refusals
from .options import Plan
from .terminal import complain, say

_Run = Callable[[Sequence[Any], Mapping[int, torch.Tensor]], list[Any]]


def run_file(
    model: Path,
    files: Sequence[str],
    outputs: Sequence[str],
    plan: Plan,
    settings: Settings,
    *,
    trust: bool,
) -> None:
    keywords, device = plan.keywords(), default_device(plan.device)
    require_present(device)
    with on_stderr() as listener, warnings.catch_warnings():
        warnings.simplefilter("always", BudgetWarning)
        warnings.showwarning = lambda message, *_: listener.note(f"warning: {message}")  # type: ignore[assignment]
        with doing(f"Reading {model}"):
            graph = with_shapes(formats.load(model, trust=trust), keywords.pop("shape"))
        sources = by_name("--input", files, input_choices(graph)[0])
        sinks = by_name("-o", outputs, distinct(Signature.of(graph).output_names), is_new=True)
        if plan.max_shape:
            graph, plan = _bounded(graph, plan, keywords), Plan()
        planner = Planner(graph, device, plan.max_memory, plan.strategy, plan.tune)
        ran = run_with(Runner(graph, settings, planner), sources, sinks, [model], listener)
    print_refusals(Report(decisions=planner.refusals), complain)
    if any(map(is_folder, sources.values())):
        say(f"Wrote {len(ran.outputs)} files to {' and '.join(sinks.values())}")
        return
    print_arrays({each.name: each for each in ran.outputs})
    say(f"Wrote {' and '.join(sinks.values())}")


def _bounded(graph: FuncGraph, plan: Plan, keywords: Mapping[str, Any]) -> FuncGraph:
    """The graph with its budget and its strategy recorded, up to --max-shape."""
    if has_orders(graph) and not (plan.strategy or plan.max_memory or plan.tune):
        raise InputError(
            "the model records its own maximum shape: pass --max-memory with a new one"
        )
    return optimize(graph, mapped_outputs=True, runtime="torch", **keywords).graph


def require_room(graph: FuncGraph, output: Path) -> None:
    count = len(Signature.of(graph).output_names)
    if output.suffix.lower() == ".npy" and count != 1:
        raise InputError(f"the model has {count} outputs: write them to an .npz file")


def write_outputs(
    graph: FuncGraph, run: _Run, inputs: Sequence[Any], target: Path, scratch: Path
) -> dict[str, Array]:
    """Call `run`, which computes `graph`, and fill the .npy or .npz file `target`."""
    names, single = Signature.of(graph).output_names, target.suffix.lower() == ".npy"
    paths = [target if single else scratch / f"{i}.npy" for i in range(len(names))]
    arrays: dict[str, Array] = {}
    for name, array in zip(names, _run(graph, run, inputs, paths, scratch), strict=True):
        while name in arrays:
            name += "_"
        if array is not None:
            arrays[name] = array
    if not single:
        _write_archive(arrays, target)
    elif not arrays:
        raise InputError("the model's only output is None: there is nothing to write")
    return arrays


def print_arrays(arrays: Mapping[str, Array | Written]) -> None:
    for name, array in arrays.items():
        say(f"{name}: {array.dtype} {'x'.join(map(str, array.shape)) or 'scalar'}")


def _run(
    graph: FuncGraph, run: _Run, inputs: Sequence[Any], paths: Sequence[Path], scratch: Path
) -> list[Array | None]:
    """Write each output to its path; as it is computed, if its shape is known beforehand."""
    mapped = {
        place: Output(paths[place], item.sizes, item.dtype, scratch)
        for place, item in enumerate(items_of(graph.output.abstract))
        if isinstance(item, AbstractTensor) and item.is_static
    }
    buffers = {place: output.buffer for place, output in mapped.items()}
    arrays: list[Array | None] = []
    for place, value in enumerate(run(inputs, buffers)):
        if place in mapped:
            mapped[place].finish()
            arrays.append(mapped[place].array)
        elif value is None:
            arrays.append(None)
        else:
            arrays.append(array := _array(value))
            with paths[place].open("wb") as file:
                np.save(file, array, allow_pickle=False)
    return arrays


def _array(value: Any) -> Array:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def _write_archive(arrays: Mapping[str, Array], path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:  # np.savez would take some names as options
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
