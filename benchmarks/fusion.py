"""Fused and atomic kernels against eager torch and torch.compile.

python -m benchmarks.fusion [--device cuda] [--case NAME]... [--no-compile]
python -m benchmarks.fusion --rules [--device cuda]     the sizes from which fusion pays
"""

import argparse
import functools
import math
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import anfopt
from anfopt.check.compare import tolerance
from anfopt.check.measure import Job, Runner, measure
from anfopt.cli.terminal import complain, say, table
from anfopt.errors import AnfoptError
from anfopt.pipeline.arguments import default_device
from anfopt.support.sizes import format_size
from anfopt.target.machine import require_present

from .results import Target

FUSED = ["fuse_kernels:norms=true"]
ATOMIC = [*FUSED, "atomic_add_clean:target=gpu,cin=true"]


class Sum(torch.nn.Module):
    def __init__(self, *axes: int) -> None:
        super().__init__()
        self.axes = axes

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x * x + 1).sum(self.axes)


class Variance(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.var((2, 3), correction=0)


CASES = {
    "rows": (Sum(1), (4, 1 << 25), torch.float32),
    "rows-bf16": (Sum(1), (4, 1 << 25), torch.bfloat16),
    "columns": (Sum(0), (1 << 21, 64), torch.float32),
    "channels": (Sum(0, 2, 3), (8, 16, 1023, 1025), torch.float32),
    "statistics": (Variance(), (1, 32, 2048, 2048), torch.float32),
}
ENGINES = {"fused": FUSED, "atomic": ATOMIC, "default passes": None}


def tuned(module: torch.nn.Module, x: torch.Tensor, device: str, **options) -> Runner:
    graph = anfopt.optimize(anfopt.from_torch(module, (x,)), device=device, **options).graph
    return anfopt.to_module(graph, device).run_flat


def engine(case: str, name: str, device: str) -> Runner:
    module, shape, dtype = CASES[case]
    if name in ENGINES:
        return tuned(module, torch.empty(shape, dtype=dtype), device, passes=ENGINES[name])
    call = torch.compile(module) if name == "torch.compile" else module
    return lambda inputs: [call(*inputs)]


def best_seconds(call: Callable[[], object], device: str, calls: int = 5) -> float:
    settle = (
        (lambda: None) if device == "cpu" else functools.partial(torch.cuda.synchronize, device)
    )
    best = math.inf
    for _ in range(calls + 1):
        settle()
        start = time.perf_counter()
        call()
        settle()
        best = min(best, time.perf_counter() - start)
    return best


def copy_bandwidth(device: str) -> float:
    """Bytes read and written per second by a plain copy."""
    source, target = (torch.ones(1 << 26, device=device) for _ in range(2))
    return 2 * source.nbytes / best_seconds(lambda: target.copy_(source), device)


def run_case(case: str, device: str, compiled: bool, bandwidth: float) -> list[Target]:
    _, shape, dtype = CASES[case]
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        inputs, wanted = Path(folder, "inputs"), Path(folder, "wanted")
        torch.save([torch.rand(shape, dtype=dtype, generator=torch.manual_seed(0))], inputs)
        for name in ["eager", *["torch.compile"] * compiled, *ENGINES]:
            job = Job(
                f"{case}, {name}",
                functools.partial(engine, case, name),
                inputs,
                device,
                calls=3 if device == "cpu" else 50,
                compiles=name == "torch.compile" or device != "cpu",
                keep=wanted if name == "eager" else None,
                reference=None if name == "eager" else wanted,
            )
            found[name] = measure(job)
    eager, read = found["eager"], math.prod(shape) * dtype.itemsize
    table(
        [f"{case} {'x'.join(map(str, shape))}", "time", "speed-up", "of copy", "memory", "error"],
        [
            [
                name,
                f"{got.seconds * 1e3:.2f} ms",
                f"{eager.seconds / got.seconds:.1f}x",
                f"{read / got.seconds / bandwidth:.0%}",
                format_size(got.memory),
                "-" if got.error is None else f"{got.error:.1e}",
            ]
            for name, got in found.items()
        ],
    )
    targets = [Target(f"{case}, {n}: error", found[n].error, tolerance(dtype)) for n in ENGINES]
    got = found["fused" if device == "cpu" else "atomic"]
    if device != "cpu" or case == "rows":
        targets.append(Target(f"{case}: speed-up", eager.seconds / got.seconds, 2, at_least=True))
    if device != "cpu":
        share = read / got.seconds / bandwidth
        targets.append(Target(f"{case}: share of copy bandwidth", share, 0.8, at_least=True))
        if compiled:
            slowdown = got.seconds / found["torch.compile"].seconds
            targets.append(Target(f"{case}: time over torch.compile's", slowdown, 1.1))
    elif case == "rows" and eager.memory:
        targets.append(Target(f"{case}: share of eager's memory", got.memory / eager.memory, 0.1))
    return targets


def rule_rows(device: str) -> Iterator[list[str]]:
    """Each row: what is computed, and its time on the tuned runtime unfused, fused and atomic."""

    def row(label: str, module: torch.nn.Module, shape: tuple, first=(), **options) -> list[str]:
        x, times = torch.rand(shape), []
        placed = [x.to(device)]
        for passes in ([], FUSED, ATOMIC):
            run = tuned(module, x, device, passes=[*first, *passes], **options)
            times.append(best_seconds(functools.partial(run, placed), device))
        return [f"{label} {'x'.join(map(str, shape))}", *(f"{t * 1e3:.2f} ms" for t in times)]

    for power in (18, 20, 21, 22, 23, 24):
        yield row("sum of rows", Sum(1), (4, 1 << power - 2))
    for count in (2, 16, 1024):
        yield row("sum of columns", Sum(0), (count, (1 << 24) // count))
    for rows in (16, 64, 128, 256, 512):
        yield row("statistics", Variance(), (1, 64, rows, 512))
    strategy = {"version": 1, "ops": {"Conv2D": {"axis": "CIN", "parts": 8}}}
    for side in (64, 512):
        conv = torch.nn.Conv2d(64, 8, 1).eval()
        yield row("8 CIN parts", conv, (1, 64, side, side), ["parallel"], strategy=strategy)
    streamed = torch.nn.Sequential(
        torch.nn.Conv2d(8, 32, 3, padding=1), torch.nn.GroupNorm(8, 32), torch.nn.Conv2d(32, 3, 1)
    ).eval()
    strategy = {"version": 1, "regions": [{"tile": {"H": 32}}]}
    yield row("streamed norm", streamed, (1, 8, 512, 512), ["split_regions"], strategy=strategy)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.fusion", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--case", action="append", choices=CASES)
    choice.add_argument("--rules", action="store_true")
    options = parser.parse_args(arguments)
    try:
        require_present(device := default_device(options.device))
        if options.rules:
            table(["", "unfused", "fused", "atomic"], list(rule_rows(device)))
            return 0
        bandwidth = copy_bandwidth(device)
        say(f"A copy on {device} moves {bandwidth / 1e9:.0f} GB/s.")
        targets = [
            target
            for case in options.case or CASES
            for target in run_case(case, device, not options.no_compile, bandwidth)
        ]
    except AnfoptError as error:
        complain(str(error))
        return error.exit_status
    missed = [target for target in targets if not target.met]
    for target in missed:
        say(f"missed: {target.name} is {target.value:.3g}, against {target.bound:.3g}")
    say(f"{len(targets) - len(missed)} of {len(targets)} targets met")
    return int(bool(missed))


if __name__ == "__main__":
    from . import fusion  # the processes that measure must find `engine` under this name

    sys.exit(fusion.main())
