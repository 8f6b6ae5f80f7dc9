"""One workload on every engine, with their calls taking turns; then on a small input."""

import functools
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import attrs
import torch

import anfopt
from anfopt.check.engines import plain_file, tuned_file
from anfopt.check.measure import Job
from anfopt.cli.terminal import complain
from anfopt.errors import ModelError
from anfopt.support.sizes import format_size

from .budgets import MIB
from .engines import ONNX_PEERS, compiled, eager, export_onnx, tuned
from .results import Outcome, Small, memory_share
from .turns import Engines
from .workloads import build

_ALLOWANCE = 64 * MIB
"""What the libraries' own caches may add to a budget on the CPU."""

_SMALL_ROUNDS, _SMALL_TURN = 5, 0.2


class Case(NamedTuple):
    """An exported workload. `job` is eager's, which keeps the outputs that others must match."""

    name: str
    scale: float
    sizes: str
    model: Path
    job: Job

    def other(self, name: str, *engine: object, **changes: object) -> Job:
        made = functools.partial(*engine)
        return attrs.evolve(
            self.job, name=name, engine=made, keep=None, reference=self.job.keep, **changes
        )


class _Optimized(NamedTuple):
    seconds: float
    report: dict
    budget: int | None


def run_speed(case: Case, chosen: Sequence[str], engines: Engines) -> Outcome:
    name, job, saved = case.name, case.job, case.model.with_name("saved.pt2")
    complain(f"{name}: loading the peers...")
    if "eager" in chosen:
        engines.load(job)
    if "compile" in chosen:
        peer = functools.partial(compiled, sizes=case.sizes)
        engines.load(case.other("compile", peer, name, case.scale, compiles=True))
    if readers := [each for each in ONNX_PEERS if each in chosen]:
        exported, _ = export_onnx(name, case.scale, case.model.parent)
        for each in readers:
            engines.load(case.other(each, ONNX_PEERS[each], exported))

    # The peers go on loading meanwhile. No call is timed before all of them are ready.
    share = memory_share(name, job.device) if "eager" in chosen else None
    limit = int(share * (engines.trial("eager").memory or 0)) if share else 0
    done = (limit and _optimize(case, saved, limit)) or _optimize(case, saved, None)
    if "anfopt" in chosen:
        ours = case.other("anfopt", tuned_file, saved)
        engines.load(ours)
        # The libraries' caches come on top of a budget, but count towards the share.
        tight = done.budget and job.device == "cpu" and limit > _ALLOWANCE
        over = tight and (engines.trial("anfopt").memory or 0) > 0.95 * limit
        if over and (leaner := _optimize(case, saved, limit - _ALLOWANCE)):
            done = leaner
            engines.stop(["anfopt"])
            engines.load(ours)
    if "saved" in chosen:
        engines.load(case.other("saved", plain_file, saved))

    complain(f"{name}: measuring...")
    measured = engines.measure({each: 1 if each == "saved" else job.calls for each in chosen})
    engines.stop(set(chosen) - {"eager", "anfopt"})
    before, after = done.report["before"], done.report["after"]
    predicted = {
        "eager": before["memory_plain"],
        "anfopt": after["memory_tuned"],
        "saved": after["memory_plain"],
    }
    return Outcome(
        name, before["flops"], done.seconds, predicted, measured, job.device, done.budget
    )


def run_small(case: Case, engines: Engines) -> Small:
    """The default plan against eager torch, both called as modules, over many calls."""
    complain(f"{case.name}: a small input...")
    inputs, outputs, saved = map(case.model.with_name, ("small_in", "small_out", "small.anf"))
    module, example = build(case.name, case.scale, "small")
    torch.save(list(example), inputs)
    result = anfopt.optimize(anfopt.from_torch(module, example), device=case.job.device)
    anfopt.save(result.graph, saved)
    engine = functools.partial(eager, case.name, case.scale, sizes="small")
    case = case._replace(job=attrs.evolve(case.job, engine=engine, inputs=inputs, keep=outputs))
    engines.load(case.job)
    engines.load(case.other("anfopt", tuned, saved))
    got = engines.measure(dict.fromkeys(("eager", "anfopt"), _SMALL_ROUNDS), _SMALL_TURN)
    theirs, ours = got.values()
    return Small(case.name, tuple(example[0].shape), theirs.seconds, ours.seconds, ours.error)


def _optimize(case: Case, saved: Path, budget: int | None) -> _Optimized | None:
    """Run the real command. None if the budget cannot be met; `saved` is then as it was."""
    complain(f"{case.name}: optimizing{f' for {format_size(budget)}' if budget else ''}...")
    report = saved.with_name("report.json")
    flags = ["-o", saved, "--device", case.job.device, "--report", report, "--no-verify"]
    flags += ["--max-memory", f"{budget}B"] if budget else []
    command = [sys.executable, "-m", "anfopt", "optimize", case.model, *flags]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if budget and done.returncode == 1:
        complain(f"{case.name}: {done.stderr.strip()}")
        return None
    if done.returncode:
        raise ModelError(f"anfopt optimize failed on {case.name}:\n{done.stderr}")
    return _Optimized(seconds, json.loads(report.read_text()), budget)
