"""What `anfopt.compile` costs beyond the call itself: at first, and at each new size.

    python -m benchmarks.first_call [NAME...] [--all] [--checkout FOLDER] [--max-memory SIZE]

Each model has a fresh process with one thread. The first result includes importing anfopt, but
not torch and the model's library. `--checkout` measures the anfopt of another folder.
"""

import compileall
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

ROOT = Path(__file__).parent.parent

# name: (where it comes from, the least input, whose last extents are also its strides)
MODELS: dict[str, tuple[str, tuple[int, ...]]] = {
    "resnet18": ("torchvision", (1, 3, 32, 32)),
    "vae": ("workloads", (1, 4, 4, 4)),
    "unet3d": ("workloads", (1, 1, 16, 16, 16)),
    "resnet50": ("torchvision", (1, 3, 32, 32)),
    "mobilenet_v3_small": ("torchvision", (1, 3, 32, 32)),
    "convnext_v2": ("survey", (1, 3, 32, 32)),
    "efficientnet": ("survey", (1, 3, 32, 32)),
    "segformer": ("survey", (1, 3, 32, 32)),
    "swin2sr": ("survey", (1, 3, 16, 16)),
    "mobilevit": ("survey", (1, 3, 64, 64)),
    "kl_encoder": ("survey", (1, 3, 32, 32)),
    "tiny_decoder": ("survey", (1, 4, 4, 4)),
    "diffusion_unet": ("survey", (1, 3, 32, 32)),
    "segresnet": ("survey", (1, 1, 8, 8, 8)),
    "attention_unet": ("survey", (1, 1, 32, 32)),
    "densenet": ("survey", (1, 3, 32, 32)),
}

USUAL = ("resnet18", "vae", "unet3d", "segformer", "diffusion_unet")

# For each call: the batch, and the multiples of the least input's extents.
CALLS = [(1, (4, 4, 2)), (1, (5, 3, 3)), (1, (3, 6, 2)), (2, (3, 2, 2))]


def _model(name: str, clock: Callable[[], float]) -> tuple[Any, float]:
    """The model, and the seconds that importing anfopt takes."""
    import torch._dynamo  # as the libraries below do

    start = clock()
    import anfopt  # before the modules below would import it unseen

    imported = clock() - start
    anfopt.__path__.append(str(Path(anfopt.__file__).parent.parent))  # the checkout's own passes
    torch.manual_seed(0)
    if MODELS[name][0] == "torchvision":
        import torchvision

        return torchvision.models.get_model(name).eval(), imported
    if MODELS[name][0] == "workloads":
        from benchmarks.workloads import WORKLOADS, enliven

        return enliven(WORKLOADS[name][0]()).eval(), imported
    from benchmarks.survey.catalog import ARCHITECTURES

    return ARCHITECTURES[name].module(), imported


def measure(name: str, max_memory: str | None, clock: Callable[[], float]) -> dict[str, Any]:
    import torch
    from torch._dynamo.utils import counters

    model, setup = _model(name, clock)
    import anfopt

    start = clock()
    fast = anfopt.compile(model, max_memory=max_memory)
    setup += clock() - start
    least, seconds, errors = MODELS[name][1], [], []
    for batch, factors in CALLS:
        x = torch.randn(batch, least[1], *(n * k for n, k in zip(least[2:], factors, strict=False)))
        with torch.no_grad():
            times = [clock()]
            for _ in range(2):
                got = fast(x)
                times.append(clock())
            want = model(x)
        seconds.append((times[1] - times[0], times[2] - times[1]))
        errors.append(float((got - want).abs().max() / want.abs().max()))
    return {
        "first": setup + seconds[0][0],
        "new": [first - again for first, again in seconds[1:]],
        "captures": counters["stats"]["unique_graphs"],
        "error": max(errors),
    }


def main(
    names: Annotated[list[str] | None, typer.Argument(help=", ".join(MODELS))] = None,
    every: Annotated[bool, typer.Option("--all", help="Not just the usual five.")] = False,
    checkout: Annotated[Path, typer.Option(help="The folder whose anfopt is measured.")] = ROOT,
    max_memory: Annotated[str | None, typer.Option(help="A budget, such as 64MiB.")] = None,
    cpu_time: Annotated[bool, typer.Option(help="Count CPU time, on a busy machine.")] = False,
    here: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    if unknown := sorted(set(names or ()) - set(MODELS)):
        raise typer.BadParameter(f"{', '.join(unknown)}: choose from {', '.join(MODELS)}")
    if here and names:
        clock = time.process_time if cpu_time else time.perf_counter
        typer.echo(json.dumps(measure(names[0], max_memory, clock)))
        return
    for package in ("anfopt", "passes"):  # as installing them would
        compileall.compile_dir(checkout / package, quiet=1)
    flags = ["--here", *["--cpu-time"] * cpu_time, *["--max-memory", max_memory] * bool(max_memory)]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(checkout.resolve())}
    typer.echo(f"{'':20}{'first result':>14}{'new size':>10}{'slowest':>10}{'captures':>10}  error")
    for name in names or (MODELS if every else USUAL):
        command = [sys.executable, "-P", __file__, name, *map(str, flags)]
        done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=False)
        if done.returncode:
            raise typer.Exit(1)
        found = json.loads(done.stdout.splitlines()[-1])
        typer.echo(
            f"{name:20}{found['first']:12.2f} s{statistics.median(found['new']):8.2f} s"
            f"{max(found['new']):8.2f} s{found['captures']:10}  {found['error']:.0e}"
        )


if __name__ == "__main__":
    typer.run(main)
