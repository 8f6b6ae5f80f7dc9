"""Each workload as ONNX, before and after a memory budget, in stock ONNX Runtime."""

import functools
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import attrs
import torch
import typer

import anfopt
from anfopt.check.compare import tolerance
from anfopt.check.engines import plain_file
from anfopt.check.measure import Job, measure
from anfopt.cli import execute
from anfopt.cli.terminal import complain, table
from anfopt.errors import InputError
from anfopt.support.sizes import format_size

from .engines import export_onnx
from .results import Target, print_targets

BOUNDS = {
    "unet2d": (4, 1.25),
    "mobilenet": (4, 1.25),
    "upscaler": (4, 1.25),
    "vocoder": (4, 1.25),
    "vae": (2, None),
    "unet3d": (2, None),
}
"""The budget as a divisor of the original's working memory, and a multiple of its time."""

app = typer.Typer(add_completion=False, rich_markup_mode=None)


def run(name: str, scale: float, calls: int, overlapped: bool, folder: Path) -> list[Target]:
    inputs, outputs, saved = (folder / each for each in ("inputs", "outputs", "saved.onnx"))
    complain(f"{name}: exporting...")
    source, example = export_onnx(name, scale, folder)
    torch.save(example, inputs)
    job = Job(name, functools.partial(plain_file, source), inputs, calls=calls)
    before = measure(attrs.evolve(job, keep=outputs))
    job = attrs.evolve(job, engine=functools.partial(plain_file, saved), reference=outputs)
    divisor, slowdown = BOUNDS[name]
    graph, budget = anfopt.load(source), before.memory // divisor
    results = {"kept rows": anfopt.optimize(graph, max_memory=budget)}
    if overlapped and slowdown:
        strategy = {"regions": [{"halo": "recompute"}]}
        results["overlapped tiles"] = anfopt.optimize(graph, strategy=strategy, max_memory=budget)
    rows = [["original", f"{before.seconds:.2f} s", "", format_size(before.memory), "", ""]]
    measured = []
    for label, result in results.items():
        anfopt.save(result.graph, saved)
        measured.append(got := measure(job))
        cells = [
            f"{got.seconds:.2f} s",
            f"{got.seconds / before.seconds:.2f}x",
            format_size(got.memory),
        ]
        rows.append(
            [label, *cells, format_size(result.report.after.memory_plain), f"{got.error:.1e}"]
        )
    table(
        [f"{name} in {format_size(budget)}", "time", "of original", "memory", "predicted", "error"],
        rows,
    )
    after = measured[0]
    targets = [
        Target("error", after.error, tolerance(torch.float32)),
        Target("share of the original's memory", after.memory / before.memory, 1 / divisor),
    ]
    if slowdown:
        targets.append(Target("time over the original's", after.seconds / before.seconds, slowdown))
    return targets


@app.command()
def benchmark(
    workloads: Annotated[
        list[str] | None, typer.Argument(help=f"Of {', '.join(BOUNDS)}. The default is all.")
    ] = None,
    scale: Annotated[float, typer.Option(min=0.001, help="Multiplies each spatial extent.")] = 1.0,
    calls: Annotated[int, typer.Option(min=2, help="The second call takes the most memory.")] = 3,
    overlapped: Annotated[bool, typer.Option(help="Also measure `halo: recompute`.")] = False,
) -> None:
    """Exit 1 if a target is missed."""
    if unknown := [name for name in workloads or () if name not in BOUNDS]:
        raise InputError(f"there is no workload {unknown[0]!r}; choose from {', '.join(BOUNDS)}")
    targets = []
    for name in workloads or BOUNDS:
        with tempfile.TemporaryDirectory() as folder:
            targets += [(name, t) for t in run(name, scale, calls, overlapped, Path(folder))]
    print_targets(targets)
    if not all(target.met for _, target in targets):
        raise typer.Exit(1)


if __name__ == "__main__":
    sys.exit(execute(app, "python -m benchmarks.onnx_runtime"))
