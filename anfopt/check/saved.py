"""Checking a saved file against the file that it was made from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from .. import formats
from ..errors import MismatchError, ModelError
from ..ir import FuncGraph, FuncGraphManager, ValueNode
from ..ops import Loop
from ..pipeline.arguments import shapes_of, unfixed_inputs, with_shapes
from ..pipeline.sized import Sized
from ..pipeline.sizes import Sizes, described, roomy_sizes, small_sizes
from ..report.differences import failure_of
from ..report.model import Check, Report
from ..target import CPU, PLAIN_TORCH
from ..target.machine import present_devices
from .engines import own_runtime, repeatable_file, tuned_runner
from .measure import Runner
from .reference import compared
from .running import NotComparedError, Source, devices_of, fits
from .samples import Sample


def check_saved(
    source: FuncGraph,
    source_path: Path,
    saved_path: Path,
    report: Report,
    *,
    given: Sample | None,
    max_shape: Sizes | None = None,
    device: str,
    trust: bool,
    progress: Callable[[str], None],
    pictures: bool = False,
) -> None:
    """Compare a saved file, plain and tuned, with its source; note in `report` what was done.

    Raises MismatchError if either differs, once both are in the report, and NotComparedError if
    neither could be compared. A dynamic model is compared on `given`, or else at `max_shape`, and
    then at a few small sizes.
    """
    progress("Reading the saved file back")
    saved = formats.load(saved_path, trust=trust)
    as_tuned = _AsTuned(saved, device, report)
    saved, device = _on_present_devices(saved, device, report)
    subjects: dict[str, Callable[[], Runner]] = {}
    runnable: dict[str, Callable[[], Runner]] = {}
    plain = f"{saved_path.name} under {own_runtime(saved_path)}"
    tuned = f"{saved_path.name} on the tuned runtime"
    first = shapes_of(source, given.inputs) if given else max_shape
    sized = with_shapes(saved, first)
    for name, load in (
        (plain, lambda: repeatable_file(saved_path, saved, trust=trust)),
        (tuned, lambda: as_tuned.run),
    ):
        runnable[name] = functools.cache(load)
        if fits(as_tuned.at(first)[0], CPU) if name == tuned else fits(sized, PLAIN_TORCH):
            subjects[name] = load
        else:
            report.notes.append(f"Not checked: {name} would not fit in this machine's memory.")
    if not subjects:
        raise NotComparedError(f"{saved_path.name} would not fit in this machine's memory")
    try:
        original = Source.of_file(with_shapes(source, first), source_path, trust=trust)
    except ModelError as error:
        raise NotComparedError(f"the source does not run: {error}") from error
    devices = devices_of(saved, device)
    original = attrs.evolve(original, devices=devices)
    checks, notes = compared(original, subjects, given, progress=progress, pictures=pictures)
    report.notes += notes
    # A deep quantized model is equal to its source in ONNX Runtime, and far from itself elsewhere.
    is_onnx = saved_path.suffix.lower() == ".onnx"
    if is_onnx and len(checks) == 2 and checks[0].ok and _is_undecided(checks[1]):
        why = next(each.problem for each in checks.pop().outputs if not each.ok)
        report.notes.append(f"Not checked: {tuned}, since {why}.")
    _record(checks, report)
    if unfixed_inputs(source):
        run = functools.cache(lambda: repeatable_file(source_path, source, trust=trust))
        name, in_onnx_runtime = own_runtime(source_path), source_path.suffix.lower() == ".onnx"
        for sizes, fixed in small_sizes(source, max_shape or roomy_sizes(source)):
            progress(f"Comparing at {described(sizes)}")
            how = f"{source_path.name} under {name}"
            small = Source(fixed, how, run(), in_onnx_runtime, devices)
            _record(_compared_at(sizes, small, runnable, pictures), report)


def _compared_at(
    sizes: Sizes, source: Source, subjects: Mapping[str, Callable[[], Runner]], pictures: bool
) -> list[Check]:
    """No checks if the source refuses this size, or if no check could fail at it."""
    try:
        checks, _ = compared(source, subjects, None, progress=lambda _: None, pictures=pictures)
    except NotComparedError:
        return []
    return [
        attrs.evolve(check, input=f"{check.input} at {described(sizes)}")
        for check in checks
        if not _is_undecided(check)
    ]


def _is_undecided(check: Check) -> bool:
    return not check.ok and all(each.ok or each.rule == "undecided" for each in check.outputs)


def _record(checks: list[Check], report: Report) -> None:
    report.checks += checks
    report.failure = next(filter(None, map(failure_of, checks)), None)
    if report.failure:
        raise MismatchError(report.failure.message)


class _AsTuned:
    """A saved graph on the tuned runtime: planned for `device` at each size, if it is dynamic, and
    then run on the devices that this machine has."""

    def __init__(self, saved: FuncGraph, device: str, report: Report) -> None:
        self._saved, self._device, self._report = saved, device, report
        self._sized = functools.cache(lambda: Sized(saved, device=device))

    def at(self, shapes: Mapping[str, Sequence[int]] | None) -> tuple[FuncGraph, str]:
        graph = self._sized().planned(shapes).clone() if shapes else self._saved
        return _on_present_devices(graph, self._device, self._report)

    def run(self, inputs: list[Any]) -> Sequence[Any]:
        return tuned_runner(*self.at(shapes_of(self._saved, inputs)))(inputs)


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
        note = (
            f"This machine has no {', '.join(sorted(absent))}: "
            "what is planned there was checked on the CPU."
        )
        if not any(each.startswith("This machine has no") for each in report.notes):
            report.notes.append(note)
    return graph, "cpu" if device in absent else device


def _without_cuda_graphs(root: FuncGraph) -> None:
    manager = FuncGraphManager(root)
    for node in root.all_cnodes():
        if isinstance(loop := node.callee, Loop) and loop.kernels == "graph":
            manager.set_edge(node, 0, ValueNode(attrs.evolve(loop, kernels="auto")))
