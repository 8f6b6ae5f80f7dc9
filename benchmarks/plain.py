"""Each workload as a `.pt2`, before and after `--runtime plain` and a budget, in stock torch."""

import functools
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import attrs
import typer

import anfopt
from anfopt.check.engines import plain_file
from anfopt.check.measure import Job, measure
from anfopt.cli import execute
from anfopt.cli.terminal import complain
from anfopt.errors import InputError

from .budgets import MIB, Budgets, print_budgets, try_budget
from .engines import export
from .results import Target, print_targets

DIVISORS = {"unet2d": 8, "mobilenet": 8, "upscaler": 4, "vocoder": 4, "vae": 2, "unet3d": 2}
"""The budget, as a divisor of the source's working memory."""

app = typer.Typer(add_completion=False, rich_markup_mode=None)


def run(name: str, scale: float, calls: int, folder: Path) -> list[Target]:
    model, inputs, outputs = (folder / each for each in ("model.pt2", "inputs", "outputs"))
    complain(f"{name}: exporting...")
    export(name, scale, model, inputs, "standard")
    job = Job(name, functools.partial(plain_file, model), inputs, calls=calls)
    source, divisor = measure(attrs.evolve(job, keep=outputs)), DIVISORS[name]
    budget, job = max(source.memory // divisor, MIB), attrs.evolve(job, reference=outputs)
    trial = try_budget(name, f"1/{divisor}", anfopt.load(model), budget, job, "plain")
    outcome = Budgets(name, job.device, source, {divisor: trial})
    print_budgets(outcome)
    share = Target(
        "share of the source's memory", trial.memory / max(source.memory, 1), 1 / divisor
    )
    errors = [target for target in trial.targets(outcome.slack) if target.name.endswith("error")]
    return [share, *errors]


@app.command()
def benchmark(
    workloads: Annotated[
        list[str] | None, typer.Argument(help=f"Of {', '.join(DIVISORS)}. The default is all.")
    ] = None,
    scale: Annotated[float, typer.Option(min=0.001, help="Multiplies each spatial extent.")] = 1.0,
    calls: Annotated[int, typer.Option(min=2, help="Later calls may take more memory.")] = 3,
) -> None:
    """Exit 1 if a target is missed."""
    if unknown := [name for name in workloads or () if name not in DIVISORS]:
        raise InputError(f"there is no workload {unknown[0]!r}; choose from {', '.join(DIVISORS)}")
    targets = []
    for name in workloads or DIVISORS:
        with tempfile.TemporaryDirectory() as folder:
            targets += [(name, target) for target in run(name, scale, calls, Path(folder))]
    print_targets(targets)
    if not all(target.met for _, target in targets):
        raise typer.Exit(1)


if __name__ == "__main__":
    sys.exit(execute(app, "python -m benchmarks.plain"))
