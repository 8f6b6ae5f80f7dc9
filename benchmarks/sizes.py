"""Measure what a new input size costs beyond the call, in CPU time on one thread."""

import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import Annotated

import torch
import typer
from torch import Tensor, nn

import anfopt
from anfopt.cli import execute
from anfopt.cli.terminal import complain, say
from anfopt.errors import InputError

from . import workloads

TARGET = 0.3

app = typer.Typer(add_completion=False, rich_markup_mode=None)


def _resnet18() -> nn.Module:
    from transformers import ResNetConfig, ResNetModel

    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    return workloads.enliven(workloads.Features(ResNetModel(config))).eval().requires_grad_(False)


# name: (factory, the largest input, what its extents are multiples of, a budget that binds there)
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], int, str]] = {
    "resnet18": (_resnet18, (1, 3, 768, 768), 1, "16MiB"),
    "vae": (lambda: workloads.build("vae", sizes="small")[0], (1, 4, 56, 56), 1, "56MiB"),
    "unet3d": (
        lambda: workloads.build("unet3d", sizes="small")[0],
        (1, 1, 96, 96, 96),
        16,
        "64MiB",
    ),
}


def inputs(largest: tuple[int, ...], unit: int, count: int) -> list[Tensor]:
    """Of different sizes, from half of the largest up."""
    rng, shapes = random.Random(0), dict[tuple[int, ...], None]()
    while len(shapes) < count:
        extents = (unit * rng.randint(n // unit // 2, n // unit) for n in largest[2:])
        shapes[*largest[:2], *extents] = None
    return list(map(workloads.ramp_input, shapes))


def _seconds(module: nn.Module, x: Tensor) -> float:
    start = time.process_time()
    module(x)
    return time.process_time() - start


def costs(module: nn.Module, given: list[Tensor]) -> list[float]:
    """For each input but the first, its first call less its second."""
    module(given[0])
    return [_seconds(module, x) - _seconds(module, x) for x in given[1:]]


@app.command()
def benchmark(
    models: Annotated[
        list[str] | None, typer.Argument(help=f"Of {', '.join(MODELS)}. The default is all.")
    ] = None,
    sizes: Annotated[int, typer.Option(min=1, max=50, help="How many new sizes to time.")] = 5,
    compiled: Annotated[bool, typer.Option(help="Time anfopt.compile, not to_module.")] = False,
) -> None:
    """Exit 1 if the median new size costs more than 0.3 s."""
    if unknown := [name for name in models or () if name not in MODELS]:
        raise InputError(f"there is no model {unknown[0]!r}; choose from {', '.join(MODELS)}")
    torch.set_num_threads(1)
    say(f"{'model':10}{'budget':>8}{'median':>9}{'worst':>9}")
    missed = []
    for name in models or MODELS:
        factory, largest, unit, budget = MODELS[name]
        source, given = factory(), inputs(largest, unit, sizes + 1)
        if not compiled:
            free = dict.fromkeys(range(2, len(largest)), torch.export.Dim.AUTO)
            graph = anfopt.from_torch(source, given[0], dynamic_shapes=(free,))
        for max_memory in (None, budget):
            if compiled:
                module = anfopt.compile(source, max_memory=max_memory)
            elif max_memory:
                result = anfopt.optimize(graph, max_shape=largest, max_memory=max_memory)
                module = anfopt.to_module(result.graph)
            else:
                module = anfopt.to_module(graph)
            with torch.no_grad():
                found = costs(module, given)
            median = statistics.median(found)
            say(f"{name:10}{max_memory or '-':>8}{median:7.2f} s{max(found):7.2f} s")
            missed += [name] * (median > TARGET)
    if missed:
        complain(f"missed the target: {', '.join(dict.fromkeys(missed))}")
        raise typer.Exit(1)


if __name__ == "__main__":
    sys.exit(execute(app, "python -m benchmarks.sizes"))
