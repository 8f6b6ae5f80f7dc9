"""One part of the run: `calibration DEVICE`, or `WORKLOAD DEVICE ENGINE FOLDER`.

Eager leaves its figures and its outputs in the folder, for the other engines.
"""

import functools
import json
import os
import platform
import sys
from importlib import metadata
from pathlib import Path

import attrs
import torch

import anfopt
from anfopt.check.compare import relative_error, tolerance
from anfopt.check.measure import Job, Measurement, Runner, Session
from anfopt.check.spread import TIMES
from anfopt.errors import AnfoptError, BudgetError
from anfopt.pipeline.arguments import default_device
from anfopt.target.calibrate import calibrate
from anfopt.target.machine import require_present

from ..engines import compiled, eager
from ..networks import in_tiles
from ..results import Target
from ..workloads import build
from .running import found

_TILES = {
    "gpu": {"sd_vae": 64, "upscaler": 512, "unet3d": 128},
    "rehearsal": {"sd_vae": 4, "upscaler": 64, "unet3d": 64},
}
"""In pixels of the input. The decoder's is that of `diffusers` for Stable Diffusion."""


def calibration(device: str) -> None:
    wanted = {"torch", "triton", "numpy", "onnx", "onnxruntime", "pytest", "hypothesis"}
    versions = {each.name: each.version for each in metadata.distributions() if each.name in wanted}
    found(versions=versions | {"python": platform.python_version()})
    found(machine={"system": platform.platform(), "cores": os.cpu_count()})
    if device != "cpu":
        gpu = torch.cuda.get_device_properties(device)
        found(versions={"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()})
        found(machine={"gpu": gpu.name, "memory": gpu.total_memory})
        found(machine={"gpus": torch.cuda.device_count()})
    found(**calibrate(device))


@attrs.frozen
class Workload:
    name: str
    device: str
    folder: Path

    @property
    def sizes(self) -> str:
        return "rehearsal" if self.device == "cpu" else "gpu"

    def file(self, kind: str) -> Path:
        return self.folder / f"{self.name}.{kind}"

    def run(self, engine: str) -> None:
        if engine == "eager":
            return self._eager()
        if not self.file("json").exists():
            sys.exit("eager left no figures to compare with")
        baseline = json.loads(self.file("json").read_text())
        if engine == "compile":
            self._measure(functools.partial(compiled, self.name, 1, sizes=self.sizes), True)
        elif engine == "tiles":
            self._measure(self._tiled)
        else:
            self._anfopt(baseline, is_bound=engine == "quarter")

    def _eager(self) -> None:
        module, (x,) = build(self.name, 1, self.sizes)
        torch.save([x], self.file("inputs"))
        limit = tolerance(x.dtype)
        found(shape=list(x.shape), dtype=str(x.dtype), tolerance=limit)
        got = self._measure(functools.partial(eager, self.name, 1, sizes=self.sizes), keeps=True)
        baseline = {"seconds": got.seconds, "memory": got.memory, "tolerance": limit}
        self.file("json").write_text(json.dumps(baseline))
        # Its own rounding: against itself in float32, without TF32.
        torch.backends.cudnn.allow_tf32 = False
        (want,) = torch.load(self.file("outputs"), weights_only=True)
        wide = module.to(self.device, torch.float32)(x.to(self.device, torch.float32))
        spread = relative_error(want.float(), wide)
        found(spread=spread)
        if not spread < 1:
            sys.exit("eager's answer is not finite, or is all rounding: nothing can be compared")
        baseline["tolerance"] = max(limit, TIMES * spread)
        self.file("json").write_text(json.dumps(baseline))
        found(tolerance=baseline["tolerance"])

    def _tiled(self, device: str) -> Runner:
        module, tile = build(self.name, 1, self.sizes)[0].to(device), _TILES[self.sizes][self.name]
        found(tile=tile)
        return lambda inputs: [in_tiles(module, inputs[0], tile)]

    def _anfopt(self, baseline: dict[str, float], is_bound: bool) -> None:
        """If a quarter is refused, the least that is accepted is measured."""
        graph = anfopt.from_torch(*build(self.name, 1, self.sizes))
        budget = max(baseline["memory"] // 4, 1) if is_bound else None
        try:
            result = anfopt.optimize(graph, device=self.device, max_memory=budget)
        except BudgetError as error:
            found(refusal=str(error))
            budget = error.smallest
            result = anfopt.optimize(graph, device=self.device, max_memory=budget)
        brief = functools.partial(attrs.asdict, filter=lambda field, _: field.repr)  # no timelines
        found(budget=budget, before=brief(result.report.before), after=brief(result.report.after))

        def engine(device: str) -> Runner:
            module = anfopt.to_module(result.graph, device)
            return lambda inputs: [module(*inputs)]

        got = self._measure(engine)
        found(targets=[each.to_json() for each in targets(got, baseline, is_bound)])

    def _measure(self, engine: object, compiles: bool = False, keeps: bool = False) -> Measurement:
        outputs = {"keep" if keeps else "reference": self.file("outputs")}
        job = Job(self.name, engine, self.file("inputs"), self.device, compiles=compiles, **outputs)
        session, calls = Session(job), []
        for _ in range(job.calls):
            calls.append(session.call())
            found(calls=calls)
        found(**attrs.asdict(got := session.measurement()))
        return got


def targets(got: Measurement, eager: dict[str, float], is_bound: bool) -> list[Target]:
    judged = [
        Target("error", got.error, eager["tolerance"]),
        Target("time over eager's", got.seconds / eager["seconds"], 1.1 if is_bound else 1),
    ]
    share = got.memory / max(eager["memory"], 1)
    return judged + [Target("share of eager's memory", share, 0.25)] * is_bound


def main(name: str, device: str, engine: str = "", folder: str = "") -> None:
    try:
        require_present(device := default_device(device))
    except AnfoptError as error:
        found(no_device=str(error))
        sys.exit(str(error))
    with torch.no_grad():
        if name == "calibration":
            calibration(device)
        else:
            Workload(name, device, Path(folder)).run(engine)


if __name__ == "__main__":
    main(*sys.argv[1:])
