"""Export each workload, optimize it with the real command, and measure every engine on it."""

import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer

from anfopt.api import default_device
from anfopt.cli import execute
from anfopt.cli.paths import require_writable
from anfopt.cli.terminal import complain, flops, say
from anfopt.engines import plain_file, require_present, tuned_file
from anfopt.errors import InputError, ModelError
from anfopt.files import replacing
from anfopt.measure import Job, matmul_rate, measure

from .engines import compiled, eager, export
from .results import ENGINES, Outcome, print_outcome, print_targets
from .workloads import WORKLOADS

DEFAULT_WORKLOADS = ["resnet50", "mobilenet", "unet2d", "upscaler"]

app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command()
def benchmark(
    workloads: Annotated[
        list[str] | None,
        typer.Argument(help=f"Of {', '.join(WORKLOADS)}. The default is the first four."),
    ] = None,
    engines: Annotated[
        str, typer.Option(help="Which to measure. Errors are relative to eager.")
    ] = ",".join(ENGINES),
    scale: Annotated[float, typer.Option(min=0.001, help="Multiplies each spatial extent.")] = 1.0,
    device: str = "cpu",
    json_path: Annotated[Path | None, typer.Option("--json", help="Write the figures too.")] = None,
) -> None:
    """Measure the reference workloads against their targets; exit 1 if one is missed."""
    workloads = workloads or DEFAULT_WORKLOADS
    chosen = [name.strip() for name in engines.split(",")]
    for kind, given, known in (("workload", workloads, WORKLOADS), ("engine", chosen, ENGINES)):
        if unknown := [name for name in given if name not in known]:
            raise InputError(f"there is no {kind} {unknown[0]!r}; choose from {', '.join(known)}")
    if json_path:
        require_writable(json_path, (".json",))
    device = default_device(device)
    require_present(device)
    rate, threads = matmul_rate(device), torch.get_num_threads()
    say(f"torch {torch.__version__}, {device}, {threads} threads, matmul {flops(rate)}FLOP/s\n")
    setting = {"torch": torch.__version__, "device": device, "threads": threads, "scale": scale}
    outcomes = []
    for name in workloads:
        with tempfile.TemporaryDirectory() as folder:
            outcomes.append(run_workload(name, chosen, scale, device, Path(folder)))
        print_outcome(outcomes[-1], rate)
        if json_path:
            done = {"matmul_rate": rate, "workloads": [outcome.to_json() for outcome in outcomes]}
            with replacing(json_path) as temporary:
                temporary.write_text(json.dumps({"version": 1} | setting | done, indent=2) + "\n")
    print_targets(outcomes)
    if not all(target.met for outcome in outcomes for target in outcome.targets()):
        raise typer.Exit(1)


def run_workload(
    name: str, chosen: Sequence[str], scale: float, device: str, folder: Path
) -> Outcome:
    model, saved, report = folder / "model.pt2", folder / "saved.pt2", folder / "report.json"
    inputs, outputs = folder / "inputs", folder / "outputs"
    complain(f"{name}: exporting...")
    export(name, scale, model, inputs)

    complain(f"{name}: optimizing...")
    flags = ["-o", saved, "--device", device, "--report", report, "--no-verify"]
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "anfopt", "optimize", model, *flags], capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    if done.returncode:
        raise ModelError(f"anfopt optimize failed on {name}:\n{done.stderr}")

    reference = outputs if "eager" in chosen else None
    job = functools.partial(Job, inputs=inputs, device=device, reference=reference)
    jobs = [
        job("eager", functools.partial(eager, name, scale), keep=outputs, reference=None),
        job("compile", functools.partial(compiled, name, scale), compiles=True),
        job("anfopt", functools.partial(tuned_file, saved)),
        job("saved", functools.partial(plain_file, saved), calls=1),
    ]
    measured = {}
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
