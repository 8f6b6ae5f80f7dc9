"""Time, working memory and error of an engine, measured in a fresh process."""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import torch

from ..errors import ModelError
from ..pipeline.plugins import run_files
from ..target import machine
from .compare import relative_error

Runner: TypeAlias = Callable[[list[Any]], Sequence[Any]]
"""From flat inputs to flat outputs."""


@attrs.frozen
class Job:
    """`engine(device)` loads a model. It must pickle: a function of a module, or a partial of one.

    The paths are files of flat tensors as `torch.save` writes them. The outputs are written to
    `keep` and compared with `reference`. With `compiles`, an extra first call is not counted.
    The files `plugins` are run first.
    """

    name: str
    engine: Callable[[str], Runner]
    inputs: Path
    device: str = "cpu"
    calls: int = 3
    compiles: bool = False
    keep: Path | None = None
    reference: Path | None = None
    plugins: Sequence[Path] = ()


@attrs.frozen
class Measurement:
    """The best time of the calls, and the largest working memory in bytes."""

    seconds: float
    memory: int
    error: float | None


def measure(job: Job) -> Measurement:
    """Run `job` in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__, str(answer)],
            input=pickle.dumps(job),
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        if not answer.exists():
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            why = "it was killed, perhaps for lack of memory" if done.returncode == -9 else last
            raise ModelError(f"measuring {job.name} ended with status {done.returncode}: {why}")
        found = json.loads(answer.read_text())
    if "failure" in found:
        raise ModelError(f"measuring {job.name} failed: {found['failure']}")
    return Measurement(**found)


def matmul_rate(device: str = "cpu", size: int = 2048) -> float:
    """The float32 FLOP/s of this machine's best of five matrix products."""
    a, b, out = (torch.randn(size, size, device=device) for _ in range(3))
    best = min(_timed(lambda: torch.mm(a, b, out=out), device)[0] for _ in range(5))
    return 2 * size**3 / best


def moved(values: Sequence[Any], device: str) -> list[Any]:
    return [value.to(device) if isinstance(value, torch.Tensor) else value for value in values]


def _timed(call: Callable[[], Any], device: str) -> tuple[float, Any]:
    def settled() -> float:
        machine.synchronize(machine.within_reach([device]))
        return time.perf_counter()

    start = settled()
    result = call()
    return settled() - start, result


class Session:
    """A job's engine, loaded into this process, and the figures of its calls so far."""

    @torch.no_grad()
    def __init__(self, job: Job) -> None:
        run_files(job.plugins)
        self._job, self._run = job, job.engine(job.device)
        self._inputs = moved(torch.load(job.inputs, weights_only=True), job.device)
        if job.compiles:
            self._run(self._inputs)
        self._meter = machine.meter(job.device)
        self._times: list[float] = []
        self._peaks: list[int] = []
        self._outputs: Sequence[Any] = ()

    @torch.no_grad()
    def call(self) -> float:
        """Returns the seconds that it took."""
        self._outputs = ()
        self._meter.start()
        seconds, self._outputs = _timed(lambda: self._run(self._inputs), self._job.device)
        self._times.append(seconds)
        self._peaks.append(self._meter.peak())
        return seconds

    def measurement(self, compare: bool = True) -> Measurement:
        """With `compare`, the last outputs are kept or compared, which takes memory of its own."""
        job, error = self._job, None
        tensors = (value.cpu() for value in self._outputs if isinstance(value, torch.Tensor))
        outputs = list(tensors) if compare else []
        if compare and job.keep:
            torch.save(outputs, job.keep)
        if compare and job.reference:
            wanted = torch.load(job.reference, weights_only=True, mmap=True)
            pairs = zip(outputs, wanted, strict=True)
            error = max((relative_error(got, want) for got, want in pairs), default=0.0)
        return Measurement(min(self._times), max(self._peaks), error)


def _measure_here(job: Job) -> Measurement:
    session = Session(job)
    for _ in range(job.calls):
        session.call()
    return session.measurement()


def _serve(answer: Path) -> None:
    """The fresh process's side of `measure`."""
    try:
        found = attrs.asdict(_measure_here(pickle.load(sys.stdin.buffer)))
    except Exception as error:
        found = {"failure": f"{type(error).__name__}: {error}"}
    answer.write_text(json.dumps(found))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
