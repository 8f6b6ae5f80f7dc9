"""Checking that two model files give the same answer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from . import formats
from .banding import in_bands
from .engines import graph_runner, own_runtime, present_devices, torch_obstacle, tuned_runner
from .errors import MismatchError, ModelError
from .host import available_memory
from .ir import FuncGraph, FuncGraphManager, ValueNode
from .measure import Runner, moved
from .memory import peak_memory
from .ops import Loop
from .report import Check, Report
from .reporting.differences import checked, failure_of
from .signature import Signature, example_inputs

_BAND_COUNTS = (4, 16, 64)
_MARGIN = 1.5
"""Room for what a prediction leaves out: scratch space, and memory that malloc holds on to."""


def memory_to_check(graph: FuncGraph, *, tuned: bool) -> float:
    """The bytes that it takes to run `graph` and compare its outputs with a reference."""
    inputs = sum(parameter.abstract.nbytes for parameter in graph.parameters)
    weights = sum(weight.abstract.nbytes for weight in graph.weights())
    held = 2 * (inputs + weights + graph.output.abstract.nbytes)
    return held + _MARGIN * peak_memory(graph, tuned=tuned)


def fits(graph: FuncGraph, *, tuned: bool) -> bool:
    return memory_to_check(graph, tuned=tuned) <= available_memory()


def reference_for(graph: FuncGraph, path: Path, *, trust: bool) -> tuple[str, Runner] | None:
    """The best reference that fits in memory for the file `path`, and its description."""
    if fits(graph, tuned=False):
        return f"{path.name} under {own_runtime(path)}", formats.source_runner(path, trust=trust)
    for count in () if torch_obstacle(graph) else _BAND_COUNTS:
        banded = in_bands(graph, count)
        if fits(banded, tuned=False):
            how = f"{path.name} computed in {count} bands (it would not fit in memory whole)"
            return how, graph_runner(banded)
    return None


def check_saved(
    source: FuncGraph,
    source_path: Path,
    saved_path: Path,
    report: Report,
    *,
    device: str,
    trust: bool,
    progress: Callable[[str], None],
    pictures: bool = False,
) -> None:
    """Compare a saved file, plain and tuned, with its source; note in `report` what was done.

    Raises MismatchError if either differs, once both are in the report.
    """
    progress("Reading the saved file back")
    saved, device = _on_present_devices(formats.load(saved_path, trust=trust), device, report)
    subjects: dict[str, Callable[[], Runner]] = {}
    plain = f"{saved_path.name} under {own_runtime(saved_path)}"
    tuned = f"{saved_path.name} on the tuned runtime"
    for name, room, load in (
        (plain, fits(saved, tuned=False), lambda: formats.source_runner(saved_path, trust=trust)),
        (tuned, fits(saved, tuned=True), lambda: tuned_runner(saved, device)),
    ):
        if name == tuned and (obstacle := torch_obstacle(saved)):
            report.notes.append(f"Not checked: {name}, since {obstacle}.")
        elif room:
            subjects[name] = load
        else:
            report.notes.append(f"Not checked: {name} would not fit in this machine's memory.")
    try:
        reference = reference_for(source, source_path, trust=trust) if subjects else None
        if reference is not None:
            inputs = example_inputs(source)
            progress(f"Running {reference[0]}")
            want = outputs_of(reference[1], inputs)
    except ModelError as error:
        if not formats.has_onnx_operators(source):
            raise
        # Custom operators, or inputs that noise cannot stand for, such as strings.
        report.notes.append(f"No outputs were compared, since the source does not run: {error}")
        return
    if reference is None:
        report.notes.append(
            "No outputs were compared, for lack of memory. Checked instead: the saved file loads "
            "and is well formed. To compare outputs, use a smaller shape or a larger machine."
        )
        return
    names = Signature.of(source).output_names
    report.notes += blind_spots(want, names)
    for name, load in subjects.items():
        progress(f"Running {name}")
        got = outputs_of(load(), inputs)
        report.checks.append(checked(got, want, names, name, reference[0], pictures=pictures))
        report.failure = report.failure or failure_of(report.checks[-1])
        del got
    if report.failure:
        raise MismatchError(report.failure.message)


def outputs_of(run: Runner, inputs: Sequence[Any]) -> list[Any]:
    """Call `run` on a copy of the inputs, with a fixed seed and no TF32."""
    copies = [value.clone() if isinstance(value, torch.Tensor) else value for value in inputs]
    torch.manual_seed(0)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return moved(run(copies), "cpu")


def require_same(
    got: Sequence[Any], want: Sequence[Any], graph: FuncGraph, subject: str, reference: str
) -> Check:
    """Raise MismatchError unless the flat outputs are the same answer."""
    check = checked(got, want, Signature.of(graph).output_names, subject, reference)
    if failure := failure_of(check):
        raise MismatchError(failure.message)
    return check


def blind_spots(want: Sequence[Any], names: Sequence[str]) -> list[str]:
    """A note for each output on which a comparison can show nothing."""
    return [
        f"Output {name!r} is all NaN on the test input, so its check shows little."
        for name, value in zip(names, want, strict=True)
        if isinstance(value, torch.Tensor) and value.numel() and value.isnan().all()
    ]


def _on_present_devices(graph: FuncGraph, device: str, report: Report) -> tuple[FuncGraph, str]:
    """Move what `graph` places on devices that this machine lacks to the CPU."""
    present = {None, *present_devices()}
    absent = set() if device in present else {device}
    for called in graph.graphs():
        for node in called.cnodes():
            if node.device not in present:
                absent.add(str(node.device))
                node.device = "cpu"
    if absent:
        _without_cuda_graphs(graph)
        report.notes.append(
            f"This machine has no {', '.join(sorted(absent))}: "
            "what is planned there was checked on the CPU."
        )
    return graph, "cpu" if device in absent else device


def _without_cuda_graphs(root: FuncGraph) -> None:
    manager = FuncGraphManager(root)
    for node in root.all_cnodes():
        if isinstance(loop := node.callee, Loop) and loop.kernels == "graph":
            manager.set_edge(node, 0, ValueNode(attrs.evolve(loop, kernels="auto")))
