"""Export each workload, optimize it with the real command, and measure every engine on it."""

import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import attrs
import torch
import typer

from anfopt.api import default_device
from anfopt.cli import execute
from anfopt.cli.paths import require_writable
from anfopt.cli.terminal import complain, flops, say
from anfopt.engines import plain_file, require_present, tuned_file
from anfopt.errors import InputError, ModelError
from anfopt.files import replacing
from anfopt.measure import Job, Measurement, matmul_rate, measure

from .budgets import Budgets, print_budgets, run_budgets
from .engines import compiled, eager, export
from .results import ENGINES, Outcome, print_outcome, print_targets
from .workloads import WORKLOADS

SUITES = ("speed", "budgets", "all")
DEFAULT_WORKLOADS = ["resnet50", "mobilenet", "unet2d", "upscaler"]

app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command()
def benchmark(
    workloads: Annotated[
        list[str] | None,
        typer.Argument(help=f"Of {', '.join(WORKLOADS)}. The default is all; for speed, four."),
    ] = None,
    suite: Annotated[
        str, typer.Option(help="speed, budgets, or all; they share the export and eager's figures.")
    ] = "speed",
    calls: Annotated[int, typer.Option(min=1, help="The time is the best of this many.")] = 3,
    engines: Annotated[
        str, typer.Option(help="Which to measure for speed. Errors are relative to eager.")
    ] = ",".join(ENGINES),
    scale: Annotated[float, typer.Option(min=0.001, help="Multiplies each spatial extent.")] = 1.0,
    device: str = "cpu",
    json_path: Annotated[Path | None, typer.Option("--json", help="Write the figures too.")] = None,
) -> None:
    """Measure the reference workloads against their targets; exit 1 if one is missed."""
    for_speed = [] if suite == "budgets" else workloads or DEFAULT_WORKLOADS
    for_budgets = [] if suite == "speed" else workloads or list(WORKLOADS)
    chosen = [name.strip() for name in engines.split(",")]
    for kind, given, known in (
        ("suite", [suite], SUITES),
        ("workload", workloads or [], WORKLOADS),
        ("engine", chosen, ENGINES),
    ):
        if unknown := [name for name in given if name not in known]:
            raise InputError(f"there is no {kind} {unknown[0]!r}; choose from {', '.join(known)}")
    if for_budgets and "eager" not in chosen:
        raise InputError("budgets are shares of eager's memory: add eager to --engines")
    if json_path:
        require_writable(json_path, (".json",))
    device = default_device(device)
    require_present(device)
    rate, threads = matmul_rate(device), torch.get_num_threads()
    say(f"torch {torch.__version__}, {device}, {threads} threads, matmul {flops(rate)}FLOP/s\n")
    setting = {"torch": torch.__version__, "device": device, "threads": threads, "scale": scale}
    done: dict[str, list[Outcome | Budgets]] = {"workloads": [], "budgets": []}
    for name in dict.fromkeys([*for_speed, *for_budgets]):
        with tempfile.TemporaryDirectory() as folder:
            model, inputs, outputs = (Path(folder, n) for n in ("model.pt2", "inputs", "outputs"))
            complain(f"{name}: exporting...")
            export(name, scale, model, inputs)
            job = Job("eager", functools.partial(eager, name, scale), inputs, device, calls)
            measured = {}
            if "eager" in chosen:
                complain(f"{name}: measuring {ENGINES['eager']}...")
                measured["eager"] = measure(attrs.evolve(job, keep=outputs))
                job = attrs.evolve(job, reference=outputs)
            if name in for_speed:
                done["workloads"].append(
                    got := run_speed(name, chosen, scale, model, job, measured)
                )
                print_outcome(got, rate)
            if name in for_budgets:
                done["budgets"].append(
                    fit := run_budgets(name, scale, model, job, measured["eager"])
                )
                print_budgets(fit)
        if json_path:
            figures = {key: [outcome.to_json() for outcome in each] for key, each in done.items()}
            data = {"version": 1, **setting, "calls": calls, "matmul_rate": rate, **figures}
            with replacing(json_path) as temporary:
                temporary.write_text(json.dumps(data, indent=2) + "\n")
    targets = [(o.workload, t) for each in done.values() for o in each for t in o.targets()]
    print_targets(targets)
    if not all(target.met for _, target in targets):
        raise typer.Exit(1)


def run_speed(
    name: str,
    chosen: Sequence[str],
    scale: float,
    model: Path,
    base: Job,
    known: Mapping[str, Measurement],
) -> Outcome:
    """`base` has what the engines share, and `known` the figures that are already measured."""
    saved, report = model.with_name("saved.pt2"), model.with_name("report.json")
    complain(f"{name}: optimizing...")
    flags = ["-o", saved, "--device", base.device, "--report", report, "--no-verify"]
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "anfopt", "optimize", model, *flags], capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    if done.returncode:
        raise ModelError(f"anfopt optimize failed on {name}:\n{done.stderr}")

    job = functools.partial(attrs.evolve, base)
    jobs = [
        job(name="compile", engine=functools.partial(compiled, name, scale), compiles=True),
        job(name="anfopt", engine=functools.partial(tuned_file, saved)),
        job(name="saved", engine=functools.partial(plain_file, saved), calls=1),
    ]
    measured = dict(known)
    for each in jobs:
        if each.name in chosen:
            complain(f"{name}: measuring {ENGINES[each.name]}...")
            measured[each.name] = measure(each)
    figures = json.loads(report.read_text())
    before, after = figures["before"], figures["after"]
    predicted = {
        "eager": before["memory_plain"],
        "anfopt": after["memory_tuned"],
        "saved": after["memory_plain"],
    }
    return Outcome(name, before["flops"], seconds, predicted, measured)


if __name__ == "__main__":
    sys.exit(execute(app, "python -m benchmarks"))
