import importlib
import json
import subprocess
import sys
from pathlib import Path

from anfopt.measure import Measurement

ROOT = Path(__file__).parent.parent


def test_targets_are_judged_from_the_measurements(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    engines = {
        "eager": Measurement(4.0, 1000, None),
        "compile": Measurement(2.1, 500, 1.0),
        "anfopt": Measurement(2.0, 251, 1e-4),
        "saved": Measurement(9.0, 900, float("inf")),
    }
    outcome = importlib.import_module("benchmarks.results").Outcome("w", 1, 29.0, {}, engines)
    assert {target.name: target.met for target in outcome.targets()} == {
        "error, anfopt, tuned runtime": True,
        "error, saved file, plain torch": False,
        "speed over eager": True,
        "speed over compile": False,
        "share of eager's memory": False,
        "seconds to optimize": True,
    }


def test_a_small_workload_runs_end_to_end(tmp_path):
    flags = ["--scale", "0.05", "--engines", "eager,anfopt", "--json", tmp_path / "out.json"]
    command = [sys.executable, "-m", "benchmarks", "upscaler", *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    (outcome,) = json.loads((tmp_path / "out.json").read_text())["workloads"]
    assert list(outcome["engines"]) == ["eager", "anfopt"]
    assert outcome["engines"]["anfopt"]["error"] < 1e-4
    assert done.returncode == any(not target["met"] for target in outcome["targets"])
