"""Export each workload, optimize it with the real command, and measure every engine on it."""

import functools
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import attrs
import torch
import typer

from anfopt.check.measure import Job, measure
from anfopt.cli import execute
from anfopt.cli.paths import require_writable
from anfopt.cli.terminal import complain, say
from anfopt.errors import InputError
from anfopt.pipeline.arguments import default_device
from anfopt.support.files import replacing
from anfopt.support.sizes import format_flops
from anfopt.target.machine import require_present

from .budgets import print_budgets, run_budgets
from .engines import ONNX_PEERS, eager, export
from .peak import peak_rate
from .results import (
    ENGINES,
    PEERS,
    joint_targets,
    print_outcome,
    print_small,
    print_summary,
    print_targets,
)
from .speed import Case, run_small, run_speed
from .turns import Engines
from .workloads import SIZES, WORKLOADS

SUITES = ("speed", "budgets", "all")

app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command()
def benchmark(
    workloads: Annotated[
        list[str] | None,
        typer.Argument(help=f"Of {', '.join(WORKLOADS)}, and on a GPU sd_vae. The default is all."),
    ] = None,
    suite: Annotated[
        str, typer.Option(help="speed, budgets, or all; they share the export and eager's figures.")
    ] = "speed",
    calls: Annotated[int, typer.Option(min=1, help="The time is the best of this many.")] = 3,
    engines: Annotated[
        str | None,
        typer.Option(
            help=f"Which to measure for speed, of {','.join(ENGINES)}. The default is all but "
            "saved; on a GPU, eager,anfopt. Errors and budgets are relative to eager."
        ),
    ] = None,
    small: Annotated[
        bool | None,
        typer.Option(
            "--small/--no-small",
            help="Also time anfopt and eager on small inputs. It is the default on the CPU, where "
            "both are measured for speed.",
        ),
    ] = None,
    scale: Annotated[float, typer.Option(min=0.001, help="Multiplies each spatial extent.")] = 1.0,
    device: Annotated[
        str, typer.Option(help="On cuda, the speed suite has larger inputs.")
    ] = "cpu",
    json_path: Annotated[Path | None, typer.Option("--json", help="Write the figures too.")] = None,
) -> None:
    """Measure the reference workloads against their targets; exit 1 if one is missed."""
    device = default_device(device)
    sizes = "cuda" if device != "cpu" and suite == "speed" else "standard"
    usual = [*PEERS, "anfopt"] if device == "cpu" else ["eager", "anfopt"]
    asked = usual if engines is None else [name.strip() for name in engines.split(",")]
    for kind, given, known in (
        ("suite", [suite], SUITES),
        ("workload", workloads or [], SIZES[sizes]),
        ("engine", asked, ENGINES),
    ):
        if unknown := [name for name in given if name not in known]:
            raise InputError(f"there is no {kind} {unknown[0]!r}; choose from {', '.join(known)}")
    chosen = [name for name in ENGINES if name in asked]
    if suite != "speed" and "eager" not in chosen:
        raise InputError("budgets are shares of eager's memory: add eager to --engines")
    if device != "cpu" and (unfit := [name for name in chosen if name in ONNX_PEERS]):
        raise InputError(f"{unfit[0]} is measured on the CPU only: remove it from --engines")
    if small is None:
        small = device == "cpu" and suite != "budgets" and {"eager", "anfopt"} <= set(chosen)
    if json_path:
        require_writable(json_path, (".json",))
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # every engine is measured in full float32
    require_present(device)
    rate, threads = peak_rate(device), torch.get_num_threads()
    peak = format_flops(rate, "FLOP/s")
    say(f"torch {torch.__version__}, {device}, {threads} threads, peak {peak}\n")
    setting = {"torch": torch.__version__, "device": device, "threads": threads, "scale": scale}
    done: dict[str, list] = {"workloads": [], "small": [], "budgets": []}
    for name in dict.fromkeys(workloads or SIZES[sizes]):
        with tempfile.TemporaryDirectory() as folder:
            model, inputs, outputs = (Path(folder, n) for n in ("model.pt2", "inputs", "outputs"))
            complain(f"{name}: exporting...")
            export(name, scale, model, inputs, sizes)
            engine = functools.partial(eager, name, scale, sizes=sizes)
            job = Job("eager", engine, inputs, device, calls, keep=outputs)
            case = Case(name, scale, sizes, model, job)
            if "eager" not in chosen:
                case = case._replace(job=attrs.evolve(job, keep=None))
            with Engines() as loaded:
                if suite != "budgets":
                    done["workloads"].append(got := run_speed(case, chosen, loaded))
                    print_outcome(got, rate)
                if small and name in SIZES["small"]:
                    done["small"].append(run_small(case, loaded))
            if suite != "speed":
                plain = measure(job) if suite == "budgets" else got.engines["eager"]
                job = attrs.evolve(job, keep=None, reference=outputs)
                done["budgets"].append(fit := run_budgets(name, scale, model, job, plain))
                print_budgets(fit)
        joint = joint_targets(done["workloads"])
        if json_path:
            figures = {key: [o.to_json() for o in each] for key, each in done.items()}
            figures["targets"] = [target.to_json() for target in joint]
            data = {"version": 1, **setting, "calls": calls, "peak_rate": rate, **figures}
            with replacing(json_path) as temporary:
                temporary.write_text(json.dumps(data, indent=2) + "\n")
    if done["small"]:
        print_small(done["small"])
    print_summary(done["workloads"], rate)
    targets = [(o.workload, t) for each in done.values() for o in each for t in o.targets()]
    targets += [("all", target) for target in joint]
    print_targets(targets)
    if not all(target.met for _, target in targets):
        raise typer.Exit(1)


if __name__ == "__main__":
    sys.exit(execute(app, "python -m benchmarks"))
