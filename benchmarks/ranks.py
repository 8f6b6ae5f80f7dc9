"""Sharded inference on one, two and four ranks of one thread: `python -m benchmarks.ranks`."""

import json
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import attrs
import torch
import torch.distributed as dist
import typer

import anfopt
from anfopt.check.compare import relative_error, tolerance
from anfopt.cli import execute
from anfopt.cli.terminal import complain, say, table
from anfopt.distributed import shard_inference
from anfopt.distributed.inference import plan_rank
from anfopt.ops import Collective
from anfopt.passbase import Ranks
from anfopt.support.files import replacing
from anfopt.support.host import ResidentMeter
from anfopt.support.sizes import format_size

from .results import Target
from .workloads import WORKLOADS, build

SPEED = ("unet2d", "upscaler", "vae")
MEMORY = ("vae", "unet3d")
"""The workloads with a target for two ranks' speed, and for four ranks' memory."""

app = typer.Typer(add_completion=False, rich_markup_mode=None)


@attrs.frozen
class Trial:
    """The best time of the calls, rank 0's error, and figures for each rank.

    Two ranks take turns with two controls, since a host's speed drifts: the whole model in one
    process `alone`, and in both processes `side_by_side`, which shows what a second core can give.
    """

    seconds: float
    error: float
    memory: list[int]
    predicted: list[int]
    sent: list[int]
    alone: float | None = None
    side_by_side: float | None = None


def targets(name: str, trials: dict[int, Trial]) -> list[Target]:
    bound = tolerance(torch.float32)
    found = [Target(f"{name}: error on {n}", trial.error, bound) for n, trial in trials.items()]
    if name in SPEED:
        speed = trials[2].alone / trials[2].seconds
        found.append(Target(f"{name}: speed of two ranks over one", speed, 1.7, at_least=True))
    if name in MEMORY:
        share = max(trials[4].memory) / max(1, *trials[1].memory)
        found.append(Target(f"{name}: memory of each of four ranks over one's", share, 0.35))
    return found


def _rank(rank: int, count: int, calls: int, folder: Path) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    store = dist.FileStore(str(folder / f"store{count}"), count)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count)
    module = shard_inference(anfopt.load(folder / "model.anf"))
    inputs = torch.load(folder / "inputs", weights_only=True)
    whole = anfopt.to_module(anfopt.optimize(module.source).graph) if count == 2 else None

    def timed(run: Callable[..., Any] | None) -> tuple[float, Any]:
        """Until every rank has finished."""
        dist.barrier()
        start = time.perf_counter()
        result = run and run(*inputs)
        dist.barrier()
        return time.perf_counter() - start, result

    meter = ResidentMeter()
    meter.start()
    seconds, output = timed(module)
    peak, times, alone, side_by_side = meter.peak(), [seconds], [], []
    for _ in range(calls if whole else 0):
        alone.append(timed(None if rank else whole)[0])
        times.append(timed(module)[0])
        side_by_side.append(timed(whole)[0])
    memory = [torch.zeros((), dtype=torch.int64) for _ in range(count)]
    dist.all_gather(memory, torch.tensor(peak))
    if rank == 0:
        error = relative_error(output, torch.load(folder / "reference", weights_only=True))
        predicted, sent = ([getattr(r, k) for r in module.report.ranks] for k in ("memory", "sent"))
        best = min(times[1:] or times)
        controls = (min(each, default=None) for each in (alone, side_by_side))
        trial = Trial(best, error, list(map(int, memory)), predicted, sent, *controls)
        (folder / "trial.json").write_text(json.dumps(attrs.asdict(trial)))
    dist.destroy_process_group()


def measure(name: str, scale: float, calls: int) -> dict[int, Trial]:
    """Times on two ranks are the best of `calls`; the others, and memory, are of one call."""
    module, inputs = build(name, scale)
    counts = [1, *([2] if name in SPEED or name not in MEMORY else []), *[4] * (name in MEMORY)]
    trials = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        anfopt.save(anfopt.from_torch(module, inputs), folder / "model.anf")
        torch.save(inputs, folder / "inputs")
        torch.save(module(*inputs), folder / "reference")
        for count in counts:
            complain(f"{name}: {count} of one thread...")
            torch.multiprocessing.spawn(_rank, (count, calls, folder), count)
            trials[count] = Trial(**json.loads((folder / "trial.json").read_text()))
    return trials


def traffic(name: str, scale: float, counts: list[int]) -> list[list[str]]:
    """From plans alone: the work, the bytes and the messages of the busiest rank."""
    graph, rows = anfopt.from_torch(*build(name, scale)), []
    for count in counts:
        local, context = plan_rank(graph, Ranks(count, count // 2, "none"), device="cuda:0")
        report = context.report
        work = max(rank.flops for rank in report.ranks)
        messages = sum(isinstance(node.callee, Collective) for node in local.cnodes())
        sent = format_size(max(rank.sent for rank in report.ranks))
        rows.append([name, str(count), f"{work / 1e9:.1f}", sent, str(messages)])
    return rows


@app.command()
def main(
    names: Annotated[list[str] | None, typer.Argument(metavar="WORKLOAD...")] = None,
    scale: Annotated[float, typer.Option(min=0.01, help="Of each spatial extent.")] = 1.0,
    calls: Annotated[int, typer.Option(min=1)] = 3,
    plan: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Run nothing: list the traffic on this many GPUs. Repeatable."),
    ] = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", metavar="FILE.json")] = None,
) -> None:
    """Measure sharded inference; exit 1 if a target is missed."""
    names = names or list(dict.fromkeys((*SPEED, *MEMORY)))
    for name in set(names) - set(WORKLOADS):
        raise typer.BadParameter(f"{name!r} is not one of {', '.join(WORKLOADS)}")
    if plan:
        if output:
            raise typer.BadParameter("--plan only prints", param_hint="--output")
        rows = [row for name in names for row in traffic(name, scale, plan)]
        table(["workload", "ranks", "GFLOP", "sent", "messages"], rows)
        return
    results = {name: measure(name, scale, calls) for name in names}
    table(
        ["workload", "ranks", "time", "memory", "predicted", "sent", "error"],
        [
            [
                *(name, str(count), f"{trial.seconds:.2f} s"),
                *(format_size(max(each)) for each in (trial.memory, trial.predicted, trial.sent)),
                f"{trial.error:.1e}",
            ]
            for name, trials in results.items()
            for count, trial in trials.items()
        ],
    )
    for name, trials in results.items():
        if two := trials.get(2):
            say(
                f"{name}: {two.alone:.2f} s in one process; two such processes at once get through "
                f"{2 * two.alone / two.side_by_side:.2f} times its work"
            )
    judged = [target for name, trials in results.items() for target in targets(name, trials)]
    for target in judged:
        verdict = "met" if target.met else "MISSED"
        say(f"{target.name}: {target.value:.3g} against {target.bound:g}, {verdict}")
    if output:
        trials = {name: {n: attrs.asdict(t) for n, t in by.items()} for name, by in results.items()}
        found = {"version": 1, "trials": trials, "targets": [t.to_json() for t in judged]}
        with replacing(output) as path:
            path.write_text(json.dumps(found, indent=2))
    raise typer.Exit(0 if all(target.met for target in judged) else 1)


if __name__ == "__main__":
    sys.exit(execute(app, "python -m benchmarks.ranks"))
