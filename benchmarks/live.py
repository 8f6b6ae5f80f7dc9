"""The vocoder on a live stream, beside overlapped chunks in ONNX Runtime and tract's pulsing."""

import importlib
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
import torch
import typer

import anfopt
from anfopt import formats
from anfopt.cli import execute
from anfopt.cli.terminal import complain, table
from anfopt.live.lengths import Lengths
from anfopt.live.models import Model
from anfopt.live.saved import saved_step

from .engines import onnx_runtime
from .results import Target, print_targets
from .workloads import build

HOP, MILLISECONDS = 256, 16
"""The samples of a frame, and how long it lasts."""

CHUNKS = (1, 13)
"""In frames: the nearest to 20 ms and to 200 ms."""

WARM = 40
"""Pushes that are not timed, so that every engine is past the start of the recording."""

CLOCKS = {"wall": time.perf_counter, "cpu": time.thread_time}

Push = Callable[[torch.Tensor], torch.Tensor]

app = typer.Typer(add_completion=False, rich_markup_mode=None)


class Timing(NamedTuple):
    median: float
    slow: float
    """The 99th percentile."""
    error: float


def live(path: Path, frames: int, delay: int) -> Push:
    return anfopt.stream(path, torch.zeros(1, frames, 80), axis=1).push


def overlapped(path: Path, frames: int, delay: int) -> Push:
    """Each chunk with the context on both sides that makes it exact."""
    run, window = onnx_runtime(path, "cpu"), torch.zeros(1, frames + 2 * delay, 80)

    def push(chunk: torch.Tensor) -> torch.Tensor:
        window.copy_(torch.cat([window[:, frames:], chunk], 1))
        return run([window])[0][..., delay * HOP : (delay + frames) * HOP]

    return push


def saved(path: Path, frames: int, delay: int) -> Push:
    """What `--live` writes, in ONNX Runtime."""
    timeline = Lengths(Model(anfopt.load(path), [torch.zeros(1, frames, 80)], [1])).timeline
    step, file = saved_step(timeline, frames, [0]), path.with_name("step.onnx")
    formats.save(anfopt.optimize(step, runtime="onnxruntime").graph, file)
    run = onnx_runtime(file, "cpu")
    state = [torch.zeros(x.tensor.sizes, dtype=x.tensor.dtype) for x in step.parameters[1:]]

    def push(chunk: torch.Tensor) -> torch.Tensor:
        y, *state[:] = run([chunk, *state])
        return y

    return push


def pulsed(path: Path, frames: int, delay: int) -> Push:
    tract = importlib.import_module("tract")
    model = tract.onnx().load(str(path))
    model.set_input_fact(0, "1,S,80,f32")
    model.set_output_fact(0, None)
    model = model.into_model()
    model.transform(tract.Pulse(str(frames), symbol="S"))
    state = model.into_runnable().spawn_state()
    return lambda chunk: torch.from_numpy(state.run([chunk.numpy()])[0].to_numpy())


ENGINES = {
    "anfopt.stream": live,
    "ONNX Runtime, overlapped": overlapped,
    "tract, pulsed": pulsed,
    "saved step in ONNX Runtime": saved,
}
PEERS = tuple(ENGINES)[1:3]


def timed(name: str, folder: Path, frames: int, pushes: int, clock: str) -> Timing:
    x, want, delay = torch.load(folder / "case")
    push, now = ENGINES[name](folder / "model.onnx", frames, delay), CLOCKS[clock]
    parts, seconds = [], []
    for chunk in x[:, : (WARM + pushes) * frames].split(frames, 1):
        start = now()
        parts.append(push(chunk))
        seconds.append(now() - start)
    # Engines differ in how much they put before the first sample, so the last ones are looked for.
    got, end = torch.cat(parts, -1)[0, -4 * HOP :], (WARM + pushes) * frames * HOP
    places = want[0, end - (delay + frames + 8) * HOP : end].unfold(0, len(got), 1)
    error = (places - got).abs().amax(1).min() / want.abs().max()
    return Timing(*np.percentile(seconds[WARM:], [50, 99]), error.item())


def offline(folder: Path, clock: str) -> float:
    """The tuned runtime's seconds for each frame of the whole recording."""
    x, now = torch.load(folder / "case")[0], CLOCKS[clock]
    module = anfopt.to_module(anfopt.load(folder / "model.onnx"))
    marks = [(module(x), now())[1] for _ in range(4)]
    return float(np.diff(marks).min() / x.shape[1])


def export(folder: Path, frames: int) -> None:
    module, (x,) = build("vocoder", frames / 8192)
    graph = anfopt.from_torch(module, x, None, ({1: torch.export.Dim.AUTO},))
    anfopt.save(graph, folder / "model.onnx")
    torch.save((x, module(x), anfopt.stream(graph, x, axis=1).delay), folder / "case")


def alone(function: Callable, *args: object):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


@app.command()
def benchmark(
    pushes: Annotated[int, typer.Option(min=1, help="How many are timed at each size.")] = 500,
    clock: Annotated[
        Literal["wall", "cpu"],
        typer.Option(help="On a busy machine, use cpu, with OMP_NUM_THREADS=1."),
    ] = "wall",
) -> None:
    """Exits with 1 if a target is missed. tract is measured if it is installed."""
    rows, targets = [], []
    with tempfile.TemporaryDirectory() as scratch:
        export(folder := Path(scratch), (WARM + pushes) * max(CHUNKS))
        whole = alone(offline, folder, clock)
        for frames in CHUNKS:
            size, found = f"{frames * MILLISECONDS} ms", dict[str, Timing]()
            for name in ENGINES:
                try:
                    found[name] = each = alone(timed, name, folder, frames, pushes, clock)
                except Exception as error:
                    if name != "tract, pulsed":
                        raise
                    complain(f"{name} is left out: {error}")
                    continue
                times = (f"{1e3 * seconds:.2f} ms" for seconds in each[:2])
                ratio = each.median / frames / whole
                rows.append([size, name, *times, f"{ratio:.2f}x", f"{each.error:.1e}"])
            ours = found["anfopt.stream"]
            targets += [Target(f"{size}: error", ours.error, 1e-4)]
            targets += [
                Target(f"{size}: share of {name}", ours.median / found[name].median, 1)
                for name in PEERS
                if name in found
            ]
        targets += [Target(f"{size}: share of offline", ours.median / frames / whole, 1.5)]
    table(["chunk", "engine", "median", "99th percentile", "of offline", "error"], rows)
    print_targets([("vocoder", target) for target in targets])
    if not all(target.met for target in targets):
        raise typer.Exit(1)


if __name__ == "__main__":
    sys.exit(execute(app, "python -m benchmarks.live"))
