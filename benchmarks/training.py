"""Step time and memory per rank, beside DistributedDataParallel with ZeroRedundancyOptimizer.

Run it as `python -m benchmarks.training`. In each round every engine in turn gets fresh ranks of
one thread, on loopback. Time is the best step of all rounds; memory is the median of the rounds.
"""

import json
import os
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import torch
import torch.distributed as dist
import typer
from torch import nn

from anfopt.cli import execute
from anfopt.cli.terminal import say, table
from anfopt.distributed import ShardedOptimizer, shard_gradients
from anfopt.support.host import ResidentMeter
from anfopt.support.sizes import format_size

from .results import Target, print_targets

OURS = "anfopt"
ENGINES = ("DDP + ZeRO", "DDP + ZeRO, bucket views", OURS)
_WARM_UP = 2


def _convnet() -> tuple[nn.Module, tuple[int, ...]]:
    """Most of a step is compute."""
    layers: list[nn.Module] = []
    channels = 3
    for width, depth in ((64, 2), (128, 3), (256, 4), (512, 5)):
        for stride in (2, *[1] * (depth - 1)):
            layers += [nn.Conv2d(channels, width, 3, stride, 1), nn.GroupNorm(8, width), nn.ReLU()]
            channels = width
    return nn.Sequential(*layers), (8, 3, 96, 96)


def _transformer() -> tuple[nn.Module, tuple[int, ...]]:
    """Most of a step is communication and the optimizer."""
    layers = (nn.TransformerEncoderLayer(512, 8, 2048, 0.0, batch_first=True) for _ in range(8))
    return nn.Sequential(*layers), (2, 32, 512)


MODELS = {"convnet": _convnet, "transformer": _transformer}


def _rank(rank: int, ranks: int, name: str, engine: str, steps: int, folder: str) -> None:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    torch.set_num_threads(1)
    store = dist.FileStore(os.path.join(folder, "store"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    torch.optim.AdamW([torch.zeros(1)]).step()  # its imports are not part of any engine's memory
    meter = ResidentMeter()
    meter.start()
    torch.manual_seed(0)
    model, shape = MODELS[name]()
    weights = sum(p.nbytes for p in model.parameters())
    if engine == OURS:
        optimizer = ShardedOptimizer(shard_gradients(model), torch.optim.AdamW, lr=1e-4)
    else:
        views = engine.endswith("views")
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=views)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-4)
    torch.manual_seed(rank)
    x, times = torch.randn(shape), []
    for _ in range(_WARM_UP + steps):
        start = time.perf_counter()
        loss = (model(x) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()  # a step lasts until the slower rank has finished it
        times.append(time.perf_counter() - start)
    found = {
        "seconds": min(times[_WARM_UP:]),
        "memory": meter.peak(),
        "loss": loss.item(),
        "weights": weights,
    }
    Path(folder, f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


def measure(name: str, engine: str, ranks: int, steps: int) -> dict[str, float]:
    """The largest of each figure over the ranks."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (ranks, name, engine, steps, folder), ranks)
        found = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    return {key: max(each[key] for each in found) for key in found[0]}


def compare(name: str, ranks: int, steps: int, rounds: int) -> dict[str, dict[str, float]]:
    """The engines take turns, so that a slow spell of the machine falls on all of them."""
    runs = [
        {engine: measure(name, engine, ranks, steps) for engine in ENGINES} for _ in range(rounds)
    ]
    return {
        engine: runs[0][engine]
        | {
            "seconds": min(run[engine]["seconds"] for run in runs),
            "memory": statistics.median(run[engine]["memory"] for run in runs),
        }
        for engine in ENGINES
    }


app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command(help=__doc__)
def main(
    ranks: Annotated[int, typer.Option(min=2, help="At most the number of cores.")] = 2,
    steps: Annotated[int, typer.Option(min=1, help="How many steps a round times.")] = 5,
    rounds: Annotated[int, typer.Option(min=1, help="How often each engine runs.")] = 3,
) -> None:
    targets = []
    for name in MODELS:
        found = compare(name, ranks, steps, rounds)
        rows = [
            [
                engine,
                f"{got['seconds']:.3f} s",
                format_size(int(got["memory"])),
                f"{got['loss']:.6f}",
            ]
            for engine, got in found.items()
        ]
        ours = found.pop(OURS)
        table([f"{name}, {format_size(int(ours['weights']))}", "step", "memory", "last loss"], rows)
        say()
        for key, label, bound in (("seconds", "step time", 1.1), ("memory", "memory", 1.0)):
            best = min(got[key] for got in found.values())
            targets.append((name, Target(f"{label} over the better peer", ours[key] / best, bound)))
    print_targets(targets)
    if not all(target.met for _, target in targets):
        raise typer.Exit(1)


if __name__ == "__main__":
    sys.exit(execute(app, "python -m benchmarks.training"))
