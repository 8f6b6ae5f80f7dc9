"""Time against memory for a training step, beside eager torch and `torch.utils.checkpoint`.

Run it as `python -m benchmarks.backward`. Each engine has a process of its own, in float32, with
its norms in training mode. A step is a forward pass, a cross-entropy and a backward pass. Its
memory is all that it adds, the loss's included, but for the gradients of the weights.
"""

import concurrent.futures
import functools
import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import typer
from torch import nn
from torch.utils.checkpoint import checkpoint

import anfopt
from anfopt.cli import execute
from anfopt.cli.terminal import say, table
from anfopt.errors import BudgetError, InputError
from anfopt.support.sizes import format_size
from anfopt.target import machine

from .networks import Block, UNet2D, UNet3D, resnet18
from .results import Target, print_targets
from .workloads import ramp_input

MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "resnet18": (resnet18, (2, 3, 1536, 1536)),
    "unet2d": (UNet2D, (1, 3, 2048, 2048)),
    "unet3d": (UNet3D, (1, 1, 160, 160, 160)),
}
PEERS = ("eager", "checkpoint")
ENGINES = (*PEERS, "1/2", "1/4", "1/8")
"""anfopt goes by its budget, as a share of eager's memory."""

_LIBRARIES = 64 << 20
"""What a budget allows the CPU's libraries beside it."""

Figures = dict[str, Any]


def measure(name: str, engine: str, scale: float, device: str, steps: int, folder: Path) -> Figures:
    """In this process. Eager leaves its figures and gradients in `folder`, for the others."""
    torch.manual_seed(0)
    make, (batch, channels, *sizes) = MODELS[name]
    model = make().to(device)
    x = ramp_input((batch, channels, *(16 * max(round(n * scale / 16), 2) for n in sizes)))
    x, eager = x.to(device), folder / f"{name}.pt"
    found: Figures = {"shape": list(x.shape)}
    run: Callable[[torch.Tensor], torch.Tensor] = model
    if engine == "checkpoint":
        for block in (each for each in model.modules() if isinstance(each, Block)):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        checkpoint(torch.sin, x[..., :1], use_reentrant=False)  # its imports are no part of a step
    elif engine != "eager":
        run, found["budget"] = _planned(model, x, torch.load(eager)["memory"] // int(engine[2:]))

    weights, times, peaks = list(model.parameters()), [], []
    for _ in range(steps):
        for weight in weights:  # they are there when the meter starts, and so do not count
            weight.grad = torch.ones_like(weight)
        meter = machine.meter(device)
        model.zero_grad()
        meter.start()
        times.append(_step(run, x, device))
        peaks.append(meter.peak())
    if machine.within_reach([device]):  # the meter has emptied torch's cache, which costs time
        times += (model.zero_grad() or _step(run, x, device) for _ in range(steps))
    found |= {"seconds": min(times), "memory": max(peaks)}
    gradient = torch.cat([weight.grad.flatten().cpu() for weight in weights])
    if engine == "eager":
        torch.save(found | {"gradient": gradient}, eager)
    want = torch.load(eager)
    return found | {
        "error": float((gradient - want["gradient"]).norm() / want["gradient"].norm()),
        "time_ratio": found["seconds"] / want["seconds"],
        "memory_ratio": found["memory"] / max(want["memory"], 1),
    }


def _planned(model: nn.Module, x: torch.Tensor, budget: int) -> tuple[nn.Module, int]:
    """Captured and planned. If the budget is refused, for the least that is accepted."""
    try:
        (fast := anfopt.compile(model, max_memory=budget))(x)
    except BudgetError as error:
        (fast := anfopt.compile(model, max_memory=(budget := error.smallest)))(x)
    return fast, budget


def _step(run: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, device: str) -> float:
    machine.synchronize([device])
    start = time.perf_counter()
    scores = run(x)
    labels = torch.zeros((), dtype=torch.int64, device=device).expand(scores[:, 0].shape)
    F.cross_entropy(scores, labels).backward()
    machine.synchronize([device])
    return time.perf_counter() - start


def targets(engine: str, got: Figures, device: str) -> list[Target]:
    if engine in PEERS:
        return []
    allowed = got["budget"] + _LIBRARIES * (device == "cpu")
    return [Target("memory over what its budget allows", got["memory"] / allowed, 1)]


app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command(help=__doc__)
def main(
    only: Annotated[list[str] | None, typer.Option(help=", ".join(MODELS))] = None,
    engine: Annotated[list[str] | None, typer.Option(help="eager, checkpoint or 1/N.")] = None,
    scale: Annotated[float, typer.Option(min=0.01, help="Of each spatial extent.")] = 1,
    device: str = "cpu",
    steps: Annotated[int, typer.Option(min=1, help="The best of so many is taken.")] = 2,
    folder: Annotated[Path | None, typer.Option(help="Keeps eager's results for later.")] = None,
) -> None:
    for name in set(only or ()) - MODELS.keys():
        raise InputError(f"no model is named {name!r}; there are {', '.join(MODELS)}")
    for name in set(engine or ()) - set(PEERS):
        if not (name.startswith("1/") and name[2:].isdigit() and int(name[2:])):
            raise InputError(f"an engine is eager, checkpoint or a share such as 1/8, not {name!r}")
    judged = []
    with tempfile.TemporaryDirectory() as scratch:
        (folder := folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name in only or MODELS:
            needed = [] if (folder / f"{name}.pt").exists() else ["eager"]
            rows = []
            for each in dict.fromkeys([*needed, *(engine or ENGINES)]):
                got = _in_a_new_process(measure, name, each, scale, device, steps, folder)
                (folder / f"{name}.{each.replace('/', '_')}.json").write_text(json.dumps(got))
                rows.append(_row(each, got))
                judged += ((f"{name}, {each}", target) for target in targets(each, got, device))
                if each == "1/8":
                    judged.append(
                        (f"{name}, 1/8", Target("time over eager's", got["time_ratio"], 1.5))
                    )
            title = f"{name}, {'x'.join(map(str, got['shape']))}"
            table([title, "budget", "memory", "of eager's", "step", "of eager's", "error"], rows)
            say()
    print_targets(judged)
    if not all(target.met for _, target in judged):
        raise typer.Exit(1)


def _in_a_new_process(function: Callable[..., Figures], *args: Any) -> Figures:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _row(engine: str, got: Figures) -> list[str]:
    return [
        engine if engine in PEERS else f"anfopt, {engine}",
        format_size(got.get("budget")),
        format_size(got["memory"]),
        f"{got['memory_ratio']:.2f}",
        f"{got['seconds']:.2f} s",
        f"{got['time_ratio']:.2f}",
        f"{got['error']:.0e}",
    ]


if __name__ == "__main__":
    sys.exit(execute(app, "python -m benchmarks.backward"))
