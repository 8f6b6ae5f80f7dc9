"""The commands and their flags. Each imports its work, and so torch, only when it runs."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import attrs
import typer

from ..support.collector import importing_torch
from .options import (
    CheckInputs,
    Data,
    Inputs,
    Model,
    Plan,
    Plugins,
    Shape,
    Trust,
    assignments,
    with_data,
    with_plan,
)

RANK_TIMEOUT = 300

app = typer.Typer(
    help="Run convolutional models on huge inputs: the same answer, in less memory, faster.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _run_plugins(files: list[Path] | None) -> None:
    """Before a model is read, which may hold their operators."""
    from ..pipeline.plugins import run_files

    run_files(files)


@app.command()
@with_plan
@with_data
def optimize(
    model: Model,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="OUT", help=".pt2, .onnx or .anf.")
    ],
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE.html|FILE.json", help="Also write a report, even on exit 1."),
    ] = None,
    inputs: CheckInputs = None,
    no_verify: Annotated[
        bool, typer.Option("--no-verify", help="Do not compare the result with the source.")
    ] = False,
    passes: Annotated[
        list[str] | None,
        typer.Option(
            "--pass", metavar="NAME[:KEY=VALUE,...]", help="Run just these passes. Repeatable."
        ),
    ] = None,
    live: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]AXIS:CHUNK",
            help="Write one step of a live stream, with its state as inputs and outputs.",
        ),
    ] = None,
    plugins: Plugins = None,
    trust: Trust = False,
    *,
    plan: Plan,
    data: Data,
) -> None:
    """Split a model, check the result and save it."""
    data.require_inputs(inputs)
    if inputs and no_verify:
        raise typer.BadParameter(
            "it is for the check, which --no-verify skips", param_hint="--input"
        )
    with importing_torch():
        from .optimizing import optimize_file

    _run_plugins(plugins)
    optimize_file(
        model,
        output,
        plan,
        passes or None,
        report,
        plugins=plugins or (),
        inputs=inputs or (),
        settings=data.settings(),
        live=assignments("--live", live, unnamed=True),
        verify=not no_verify,
        trust=trust,
    )


@app.command("plan")
@with_plan
def write_plan(
    model: Model,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="STRATEGY.yaml")],
    plugins: Plugins = None,
    trust: Trust = False,
    *,
    plan: Plan,
) -> None:
    """Write the automatic plan as a strategy file that can be edited."""
    with importing_torch():
        from .planning import plan_file

    _run_plugins(plugins)
    plan_file(model, output, plan, trust=trust)


@app.command()
@with_plan
@with_data
def run(
    model: Model,
    outputs: Annotated[
        list[str],
        typer.Option(
            "-o",
            "--output",
            metavar="[NAME=]FILE|FOLDER",
            help="Its suffix picks the format. Repeatable; an .npz takes all outputs.",
        ),
    ],
    inputs: Inputs = None,
    any_size: Annotated[
        bool, typer.Option("--any-size", help="Let a model that has one size take others.")
    ] = False,
    argmax: Annotated[
        bool, typer.Option("--argmax", help="Write labels: the channel with the highest score.")
    ] = False,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="The type to write. Integers are rounded and clamped."),
    ] = None,
    ranks: Annotated[
        int | None,
        typer.Option(min=1, max=1024, metavar="N", help="Split the input over N processes."),
    ] = None,
    timeout: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=1_000_000,
            metavar="SECONDS",
            help=f"The longest that a rank waits for another.  [default: {RANK_TIMEOUT}]",
        ),
    ] = None,
    plugins: Plugins = None,
    trust: Trust = False,
    *,
    plan: Plan,
    data: Data,
) -> None:
    """Run a model from files to files, which need not fit in memory.

    It reads and writes TIFF, Zarr, NIfTI, PNG, JPEG, WAV, FLAC and .npy, keeps their metadata, and
    prints what it assumed. With --ranks, or under torchrun, each rank computes its own rows.
    """
    data.require_inputs(inputs)
    files, launched = inputs or (), "TORCHELASTIC_RUN_ID" in os.environ
    if plan.runtime not in (None, "torch"):
        raise typer.BadParameter(
            f"`run` uses the tuned runtime; `optimize` writes a file for {plan.runtime}",
            param_hint="--runtime",
        )
    plan = attrs.evolve(plan, runtime=None)
    if ranks and launched:
        raise typer.BadParameter("torchrun has already started the ranks", param_hint="--ranks")
    if (ranks or launched) and plan.tune:
        raise typer.BadParameter("it times one process, not several ranks", param_hint="--tune")
    if (ranks or launched) and plan.max_shape:
        raise typer.BadParameter("ranks plan for their input's own size", param_hint="--max-shape")
    if ranks or launched:
        _run_plugins(plugins)  # a faulty one fails here, before any rank starts
        from .launching import Run, join_job, launch

        settings = data.settings(argmax, dtype, any_size)
        job = Run(
            model, files, outputs, plan, settings, trust, timeout or RANK_TIMEOUT, plugins or ()
        )
        return launch(job, ranks) if ranks else join_job(job)
    if timeout:
        raise typer.BadParameter("it needs --ranks, or torchrun", param_hint="--timeout")
    with importing_torch():
        from .running import run_file

    _run_plugins(plugins)
    return run_file(
        model, files, outputs, plan, data.settings(argmax, dtype, any_size), trust=trust
    )


@app.command()
def show(
    model: Model,
    ir: Annotated[bool, typer.Option("--ir", help="Print the text form instead.")] = False,
    shape: Shape = None,
    plugins: Plugins = None,
    trust: Trust = False,
) -> None:
    """List a model's nodes: names, types, shapes, FLOPs and memory."""
    with importing_torch():
        from .showing import show_file

    _run_plugins(plugins)
    show_file(model, assignments("--shape", shape), ir=ir, trust=trust)


@app.command()
@with_data
def verify(
    a: Annotated[Path, typer.Argument(metavar="A", help="The reference model.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The model to compare with it.")],
    inputs: CheckInputs = None,
    shape: Shape = None,
    plugins: Plugins = None,
    trust: Trust = False,
    *,
    data: Data,
) -> None:
    """Check that two models give the same answer; exit 1 if not."""
    data.require_inputs(inputs)
    with importing_torch():
        from .verifying import verify_files

    _run_plugins(plugins)
    verify_files(a, b, assignments("--shape", shape), inputs or (), data.settings(), trust=trust)


@app.command()
@with_plan
def bench(
    models: Annotated[
        list[Path], typer.Argument(metavar="MODEL...", help=".pt2, .onnx or .anf files.")
    ],
    plugins: Plugins = None,
    trust: Trust = False,
    *,
    plan: Plan,
) -> None:
    """Measure time, memory and error, plain and on the tuned runtime.

    With --strategy, --max-memory, --runtime or --tune, each is also optimized and measured again.
    """
    from .benching import bench_files

    _run_plugins(plugins)
    bench_files(models, plan, plugins=plugins or (), trust=trust)


@app.command()
def passes(plugins: Plugins = None) -> None:
    """List the passes and their options."""
    from .showing import show_passes

    show_passes(plugins or ())


@app.command()
def demo(
    size: Annotated[int, typer.Option(min=8, help="The image's height and width.")] = 1536,
) -> None:
    """Optimize a built-in U-Net, and measure it before and after."""
    from .benching import run_demo

    run_demo(size)
