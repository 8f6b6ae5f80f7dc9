"""Runs every part in turn and writes the file. It imports neither torch nor anfopt, so that it
outlives whatever they do."""

import collections
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from .checkout import ROOT, environment
from .running import Part, Runner, Stage, write_whole

WORKLOADS = ("sd_vae", "upscaler", "unet3d")
TRAINED = ("unet2d", "resnet18", "unet3d")
JUDGED = ("anfopt", "quarter")
"""anfopt with no budget, and with a quarter of eager's memory."""

_SECONDS = 510
"""For all parts."""
_LIMITS = {"calibration": 45, "tests": 135}
_LIMITS |= {"eager": 60, "anfopt": 70, "quarter": 70, "tiles": 40, "compile": 120, "training": 50}

Records = dict[str, dict[str, Any]]


def stages(device: str, folder: Path, stretch: float) -> list[Stage]:
    """What is timed runs alone. The peers that no target depends on come last."""

    def alone(name: str, kind: str, *arguments: str) -> Stage:
        part = Part(name, ["-m", "benchmarks.gpu.parts", *arguments])
        return Stage([part], _LIMITS[kind] * stretch)

    pytest = ["-m", "pytest", "-q", "--tb=short", "-m", "cuda", f"--rootdir={ROOT}"]
    pytest += ["-p", "benchmarks.gpu.outcomes", "-p", "no:cacheprovider"]
    tests = [
        Part(path.relative_to(ROOT).as_posix(), [*pytest, str(path)])
        for path in sorted((ROOT / "tests").rglob("test_*.py"))
        if "pytest.mark.cuda" in path.read_text()
    ]
    pairs = [(name, engine) for name in WORKLOADS for engine in ("eager", *JUDGED)]
    peers = [(name, engine) for engine in ("tiles", "compile") for name in WORKLOADS]
    training = [
        Part(f"{name}/training", ["-m", "benchmarks.gpu.training", name, device, str(folder)])
        for name in TRAINED
    ]
    return [
        alone("calibration", "calibration", "calibration", device),
        Stage(tests, _LIMITS["tests"] * stretch, max((os.cpu_count() or 1) // 2, 1)),
        *(alone(f"{w}/{engine}", engine, w, device, engine, str(folder)) for w, engine in pairs),
        *(Stage([part], _LIMITS["training"] * stretch) for part in training),
        *(alone(f"{w}/{engine}", engine, w, device, engine, str(folder)) for w, engine in peers),
    ]


def faults(records: Records, is_rehearsal: bool) -> list[str]:
    """A rehearsal is too small for its times and memory to mean anything."""
    found = [
        f"{name}: {each['status']}" for name, each in records.items() if each["status"] != "ok"
    ]
    found += (
        f"{name}: {_judged(target)}"
        for name, each in records.items()
        for target in each.get("targets", ())
        if not target["met"] and (target["name"] == "error" or not is_rehearsal)
    )
    outcomes = {outcome for each in records.values() for outcome in each.get("tests", {}).values()}
    return found + ["no test passed"] * (not is_rehearsal and "passed" not in outcomes)


def _judged(target: dict[str, Any]) -> str:
    value = "not finite" if target["value"] is None else f"{target['value']:.3g}"
    verdict = "met" if target["met"] else "MISSED"
    return f"{target['name']} {value}, at most {target['bound']:.3g}: {verdict}"


def _lines(name: str, record: dict[str, Any]) -> list[str]:
    tests = record.get("tests", {})
    facts = [f"{n} {outcome}" for outcome, n in collections.Counter(tests.values()).items()]
    reasons = record.get("reasons", {})
    facts += sorted({why for test, why in reasons.items() if tests[test] == "skipped"})
    if "seconds" in record:
        facts += [f"{record['seconds'] * 1000:,.1f} ms", f"{record['memory'] / 2**20:,.0f} MiB"]
    if record.get("error") is not None:
        facts.append(f"error {float(record['error']):.1e}")
    details = [
        f"{engine}: {got['seconds'] * 1000:,.1f} ms; {got['memory'] / 2**20:,.0f} MiB"
        for engine, got in record.get("engines", {}).items()
    ]
    details += [*map(_judged, record.get("targets", ())), *record.get("log", [])[-1:]]
    head = f"{name}: {record['status']} after {record['elapsed']:.0f} s"
    return ["; ".join([head, *facts]), *(f"    {line}" for line in details)]


def main(
    device: Annotated[str, typer.Option(help="cuda, cuda:N, or cpu to rehearse.")] = "cuda",
    path: Annotated[Path, typer.Option("--json", dir_okay=False)] = Path("build/gpu.json"),
    stretch: Annotated[float, typer.Option(min=0.01, help="Multiplies every time limit.")] = 1,
) -> None:
    """Test, calibrate and benchmark a GPU. Exits 1 if a part fails or a target is missed."""
    start = time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the parts are ended
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)

        def write(finished: bool = False) -> list[str]:
            found = faults(runner.records, device == "cpu")
            head = {"version": 1, "device": device, "finished": finished}
            head |= {"elapsed": round(time.monotonic() - start, 1), "faults": found}
            write_whole(path, head | {"parts": runner.records})
            return found

        def changed(name: str) -> None:
            write()
            record = runner.records[name]
            if "no_device" in record:
                _refuse(f"{record['no_device']}. To rehearse: make gpu DEVICE=cpu")
            if "elapsed" in record:
                print(*_lines(name, record), sep="\n", flush=True)

        runner = Runner(
            stages(device, folder, stretch), folder, environment(folder / "site"), changed
        )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write()
        except OSError as error:
            _refuse(f"cannot write {path}: {error.strerror}")
        runner.run(start + _SECONDS * stretch)
        found = write(finished=True)
    if device == "cpu":
        print("\nThis was a rehearsal: its times and memory are not held to the targets.")
    print(f"\nFaults: {len(found)}. The figures and logs are in {path}.", *found, sep="\n")
    raise typer.Exit(bool(found))


def _refuse(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)
    raise typer.Exit(2)


if __name__ == "__main__":
    typer.run(main)
