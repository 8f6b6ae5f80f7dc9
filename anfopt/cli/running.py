"""`anfopt run`."""

from __future__ import annotations

import tempfile
import warnings
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch

from .. import formats
from ..analysis.bounds import worst_case
from ..api import optimize
from ..errors import InputError, ModelError
from ..ir import AbstractTensor, FuncGraph, items_of
from ..pipeline.arguments import default_device, shapes_of, unfixed_inputs, with_shapes
from ..pipeline.modules import tuned_module
from ..pipeline.orders import Orders, has_orders
from ..pipeline.sized import BudgetWarning, Sized
from ..signature.model import Signature
from ..support.files import replacing
from ..target.machine import require_present
from .arrays import Array, Output
from .inputs import read_inputs
from .optimizing import print_refusals
from .options import Plan
from .paths import require_writable
from .terminal import complain, progress, say

_Run = Callable[[Sequence[Any], Mapping[int, torch.Tensor]], list[Any]]


def run_file(model: Path, files: Sequence[str], output: Path, plan: Plan, *, trust: bool) -> None:
    keywords, device = plan.keywords(), default_device(plan.device)
    require_present(device)
    require_writable(output, (".npz", ".npy"))
    with (
        progress() as step,
        replacing(output) as temporary,
        tempfile.TemporaryDirectory(dir=temporary.parent) as scratch,
    ):
        step(f"Reading {model}")
        graph = with_shapes(formats.load(model, trust=trust), keywords.pop("shape"))
        require_room(graph, output)
        inputs = read_inputs(graph, files, Path(scratch))
        step(plan.activity)
        graph = _planned(graph, inputs, plan, keywords)
        step("Running")
        run = tuned_module(graph, device).run_flat
        arrays = write_outputs(graph, run, inputs, temporary, Path(scratch))
    print_arrays(arrays)
    say(f"Wrote {output}")


def _planned(
    graph: FuncGraph, inputs: Sequence[Any], plan: Plan, keywords: Mapping[str, Any]
) -> FuncGraph:
    """The graph to run on `inputs`. A dynamic file's own budget and strategy hold unless others
    are given; with no flag, a fixed one runs as it is."""
    shapes = shapes_of(graph, inputs)
    follows = has_orders(graph) and not (plan.strategy or plan.max_memory or plan.tune)
    if plan.max_shape and follows:
        raise InputError(
            "the model records its own maximum shape: pass --max-memory with a new one"
        )
    if plan != Plan() and not follows:
        if not plan.max_shape:
            graph = _for_torch(with_shapes(graph, shapes), plan)
        result = optimize(graph, mapped_outputs=True, runtime="torch", **keywords)
        print_refusals(result.report, complain)
        graph = result.graph
    if not unfixed_inputs(graph) and not has_orders(graph):
        return graph
    orders = attrs.evolve(Orders.of(graph), mapped_outputs=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BudgetWarning)
        graph = Sized(graph, device=plan.device, orders=orders).planned(shapes)
    for warning in caught:
        complain(f"warning: {warning.message}")
    return graph


def _for_torch(graph: FuncGraph, plan: Plan) -> FuncGraph:
    """Under a budget, a size with no bound is the first reason why the model cannot run."""
    try:
        return formats.for_torch(graph)
    except ModelError:
        if plan.max_memory:
            worst_case(graph, formats.largest_result)
        raise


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


def print_arrays(arrays: Mapping[str, Array]) -> None:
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
