"""Public architectures in a quarter of eager torch's working memory.

    python -m benchmarks.survey [NAME...] [--source pt2|onnx|module]... [--calls N] [--keep FOLDER]

Each model has a forked process with one thread, and times are CPU times. Exits 1 if an answer
differs, a budget does not hold, or anfopt fails on a model.
"""

import collections
import concurrent.futures
import importlib
import multiprocessing
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import nn

from .building import Architecture
from .catalog import ARCHITECTURES
from .trial import Outcome, Source, Subject, trials

SLOW = 0.8
"""The target is that no model runs under this multiple of eager's speed."""

_HEADER = "", "source", "eager", "MiB", "budget", "used", "speed", "error", "again", "planning", ""
_ROW = "{:18}{:7}{:>7}{:>6}{:>7}{:>6}{:>7}{:>8}{:>7}{:>9}  {}"


def _outcomes(name: str, folder: Path, sources: Sequence[Source], calls: int) -> list[Outcome]:
    return list(trials(Subject(name, ARCHITECTURES[name], folder), sources, calls))


def forked(name: str, folder: Path, sources: Sequence[Source], calls: int) -> list[Outcome]:
    """The child starts with what is imported here, and takes its caches and its heap with it."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(_outcomes, name, folder, sources, calls).result()
        except concurrent.futures.BrokenExecutor:
            return [Outcome(name, source, failure="its process died") for source in sources]


def warm_up(names: Sequence[str], folder: Path, sources: Sequence[Source]) -> None:
    """Pay once for what every child would import or load."""
    for name in names:
        if Source.MODULE in sources or not all((folder / f"{name}.{s}").exists() for s in sources):
            importlib.import_module(ARCHITECTURES[name].library)
    layers = Architecture(
        "torch.nn",
        lambda _: nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 3, 3)),
        (1, 3, 256, 256),
    )
    with tempfile.TemporaryDirectory() as scratch:
        list(trials(Subject("layers", layers, Path(scratch)), sources, calls=1))


def show(outcome: Outcome) -> None:
    def cell(value: float | None, form: str, unit: int = 1) -> str:
        return "" if value is None else form.format(value / unit)

    eager, measured = outcome.eager, outcome.measured
    sizes = eager and eager.memory, outcome.budget, measured and measured.memory
    cells = [
        cell(eager and eager.seconds, "{:.2f} s"),
        *(cell(size, "{:.0f}", 1 << 20) for size in sizes),
        cell(outcome.speed, "{:.2f}x"),
        cell(outcome.error, "{:.0e}"),
        cell(outcome.recomputed, "{:.0%}"),
        cell(outcome.planning_seconds, "{:.1f} s"),
    ]
    typer.echo(_ROW.format(outcome.name, outcome.source, *cells, outcome.verdict))
    whole = [f"{count} whole, {why}" for why, count in outcome.whole.items()]
    for line in filter(None, [outcome.failure, outcome.refusal, *whole]):
        typer.echo(f"    {line}")


def summary(outcomes: Sequence[Outcome]) -> str:
    counts = collections.Counter(outcome.verdict for outcome in outcomes)
    text = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    speeds = {each.name: each.speed for each in outcomes if each.verdict == "fits" and each.speed}
    if not speeds:
        return text
    slow = ", ".join(name for name, speed in speeds.items() if speed < SLOW) or "none"
    return f"{text}; median speed {statistics.median(speeds.values()):.1f}x; under {SLOW}x: {slow}"


def main(
    names: Annotated[list[str] | None, typer.Argument(help=", ".join(ARCHITECTURES))] = None,
    source: Annotated[list[Source] | None, typer.Option(help="Default: pt2 and onnx.")] = None,
    calls: Annotated[int, typer.Option(min=0, help="Of each plan. 0 only plans.")] = 2,
    keep: Annotated[
        Path | None, typer.Option(help="Keep the exports and eager's results here, and reuse them.")
    ] = None,
) -> None:
    if unknown := sorted(set(names or ()) - set(ARCHITECTURES)):
        raise typer.BadParameter(f"{', '.join(unknown)}: choose from {', '.join(ARCHITECTURES)}")
    names, sources = names or list(ARCHITECTURES), source or [Source.PT2, Source.ONNX]
    torch.set_num_threads(1)
    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        warm_up(names, folder, sources)
        typer.echo(_ROW.format(*_HEADER))
        for name in names:
            for outcome in forked(name, folder, sources, calls):
                show(outcome)
                outcomes.append(outcome)
    for each in sources:
        typer.echo(f"{each}: {summary([o for o in outcomes if o.source is each])}")
    raise typer.Exit(any(outcome.verdict.isupper() for outcome in outcomes))


if __name__ == "__main__":
    typer.run(main)
