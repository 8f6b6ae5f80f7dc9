"""`anfopt bench` and `anfopt demo`."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path

import attrs
import torch

from .. import demo, formats
from ..api import optimize, summarize
from ..check.compare import tolerance
from ..check.engines import own_runtime, plain_file, tuned_file
from ..check.measure import Job, Measurement, matmul_rate, measure, moved
from ..check.reference import Reference, references
from ..check.running import NotComparedError, Source, devices_of
from ..check.samples import samples
from ..errors import InputError, MismatchError
from ..ir import FuncGraph
from ..pipeline.arguments import Shapes, default_device, with_shapes
from ..pipeline.sizes import largest_sizes, require_bounded
from ..report.differences import failure_of
from ..report.model import Check
from ..signature.model import example_inputs
from ..support.host import available_memory
from ..support.sizes import format_flops, format_size
from ..target.machine import require_present
from ..target.model import TITLES
from .optimizing import SUFFIXES, print_report
from .options import Plan
from .terminal import progress, say, table
from .verifying import same_inputs

_DEMO_PIXEL_BYTES = 256
"""Less than eager torch takes for each pixel of the demo's image."""

_HEADER = ["time", "speed-up", "working memory", "error"]


def bench_files(
    models: Sequence[Path], plan: Plan, *, plugins: Sequence[Path], trust: bool
) -> None:
    """Models with the same inputs and outputs are compared with the first of them."""
    keywords, device = plan.keywords(), default_device(plan.device)
    shape, max_shape = keywords.pop("shape"), keywords.pop("max_shape")
    require_present(device)
    rows: list[list[str]] = []
    notes: list[str] = []
    with progress() as step, tempfile.TemporaryDirectory() as folder:
        step("Reading the models")
        graphs, shapes = zip(
            *(_fixed(path, shape, max_shape, trust) for path in models), strict=True
        )
        planned, devices = {}, {name for graph in graphs for name in devices_of(graph, device)}
        runtime = plan.runtime or "torch"
        rerun = tuned_file if runtime == "torch" else plain_file
        if plan.strategy is not None or plan.max_memory is not None or plan.tune or plan.runtime:
            for number, (path, graph) in enumerate(zip(models, graphs, strict=True)):
                step(f"{plan.activity} {path}")
                result = optimize(graph, runtime=runtime, **keywords)
                notes += (
                    f"{path}: {d.detail}" for d in result.report.refusals if d.pass_name == "tune"
                )
                devices |= devices_of(result.graph, device)
                planned[path] = Path(folder, f"optimized{number}{SUFFIXES.get(runtime, '.anf')}")
                formats.save(result.graph, planned[path])
        step("Measuring the matmul rate")
        rate = matmul_rate(device)
        baselines: dict[int, Measurement] = {}
        judges: dict[int, Reference] = {}
        for path, graph, sizes in zip(models, graphs, shapes, strict=True):
            first = next(i for i, other in enumerate(graphs) if _alike(graph, other))
            inputs, outputs = Path(folder, f"inputs{first}"), Path(folder, "outputs")
            if first not in judges:
                step(f"Picking an input for {path}")
                judges[first] = _reference(graph, path, device, frozenset(devices), trust)
                notes += (f"{path}: {spot}" for spot in judges[first].blind_spots)
                torch.save(judges[first].sample.inputs, inputs)
            work = summarize(graph).flops or 0
            engines = {own_runtime(path, device): functools.partial(plain_file, path, trust=trust)}
            tuned = functools.partial(tuned_file, path, shape=sizes, trust=trust)
            engines["the tuned runtime"] = tuned
            if planned:
                engines[f"{TITLES[runtime]}, optimized"] = functools.partial(rerun, planned[path])
            for name, engine in engines.items():
                step(f"Measuring {path} on {name}")
                got = measure(Job(str(path), engine, inputs, device, keep=outputs, plugins=plugins))
                if first in baselines:
                    check = _judged(judges[first], outputs, f"{path} on {name}")
                    got = attrs.evolve(got, error=check.error)
                    notes += _remarks(check)
                cells = _cells(got, baselines.setdefault(first, got))
                share = f"{work / got.seconds / rate:.0%}"
                rows.append([str(path), name.removeprefix("the "), *cells, share])
    table(["model", "engine", *_HEADER, "of matmul rate"], rows, left=2)
    say(f"Best of three calls on {device}; its matmul rate is {format_flops(rate)}FLOP/s.")
    for note in notes:
        say(note, "yellow")


def run_demo(extent: int) -> None:
    if extent % demo.UNet.MULTIPLE:
        raise InputError(f"--size must be a multiple of {demo.UNet.MULTIPLE}, not {extent}")
    if extent**2 * _DEMO_PIXEL_BYTES > (room := available_memory()):
        raise InputError(
            f"--size {extent} needs more memory than the {format_size(room)} available"
        )
    with progress() as step, tempfile.TemporaryDirectory() as folder:
        saved, inputs, outputs = (Path(folder, name) for name in ("unet.pt2", "inputs", "outputs"))
        step("Exporting the U-Net")
        graph = formats.from_torch(demo.demo_model(), (torch.zeros(1, 3, extent, extent),))
        torch.save(example_inputs(graph), inputs)
        step("Optimizing")
        result = optimize(graph)
        formats.save(result.graph, saved)
        step("Measuring eager torch")
        before = measure(Job("eager torch", demo.eager, inputs, keep=outputs))
        step("Measuring anfopt")
        engine = functools.partial(tuned_file, saved)
        after = measure(Job("anfopt", engine, inputs, reference=outputs))
    say(f"A U-Net on a 1x3x{extent}x{extent} image", "bold")
    print_report(result.report)
    say()
    rows = [
        ["before: eager torch", *_cells(before, before)],
        ["after: anfopt", *_cells(after, before)],
    ]
    table(["measured", *_HEADER], rows)
    if after.error is None or after.error > tolerance(torch.float32):
        raise MismatchError("the optimized U-Net does not give the same answer")


def _fixed(path: Path, shape: Shapes, max_shape: Shapes, trust: bool) -> tuple[FuncGraph, Shapes]:
    """The model at its largest, and the sizes that make it so."""
    graph = with_shapes(formats.load(path, trust=trust), shape)
    largest = largest_sizes(graph, max_shape)
    require_bounded(graph, largest, f"measuring {path}")
    return with_shapes(graph, largest), {**shape, **largest}


def _reference(
    graph: FuncGraph, path: Path, device: str, devices: frozenset[str], trust: bool
) -> Reference:
    """The file in its own runtime. It can be timed even on an input that shows no error."""
    run, runtime = plain_file(path, device, trust=trust), own_runtime(path, device)
    name, in_onnx_runtime = f"{path} under {runtime}", runtime == "ONNX Runtime"
    source = Source(graph, name, lambda flat: run(moved(flat, device)), in_onnx_runtime, devices)
    try:
        return next(references(source))
    except NotComparedError:
        return Reference(source, next(samples(graph)))


def _judged(reference: Reference, kept: Path, subject: str) -> Check:
    """A measurement keeps only the outputs that are tensors."""
    tensors = iter(torch.load(kept, weights_only=True))
    got = [next(tensors) if isinstance(x, torch.Tensor) else x for x in reference.want]
    return reference.judge(got, subject)


def _remarks(check: Check) -> list[str]:
    """What the error alone does not say."""
    if failure := failure_of(check):
        return [failure.message]
    unusual = (output for output in check.outputs if output.rule != "dtype")
    return [f"{check.subject} gives the same answer; {o.name}: {o.verdict}" for o in unusual]


def _alike(a: FuncGraph, b: FuncGraph) -> bool:
    return same_inputs(a, b) and a.output.abstract == b.output.abstract


def _cells(got: Measurement, baseline: Measurement) -> list[str]:
    error = "reference" if got.error is None else f"{got.error:.1e}"
    return [
        f"{got.seconds:.3f} s",
        f"{baseline.seconds / got.seconds:.2f}x",
        format_size(got.memory),
        error,
    ]
