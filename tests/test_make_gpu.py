"""`make gpu`: what keeps it going and within its time, its targets, and its networks."""

import importlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from anfopt.check.compare import relative_error
from anfopt.check.measure import Measurement

ROOT = Path(__file__).parent.parent


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


@pytest.fixture
def run(load, tmp_path):
    """Runs stages, and returns their records and each version of the file."""
    running, path, versions = load("gpu.running"), tmp_path / "out.json", []

    def run(*stages, seconds=600):
        def changed(name):
            running.write_whole(path, runner.records)
            versions.append(json.loads(path.read_text()))

        environment = load("gpu.checkout").environment(tmp_path / "site")
        runner = running.Runner(stages, tmp_path, environment, changed)
        runner.run(time.monotonic() + seconds)
        return runner.records, versions

    return run


def script(running, name, code, seconds=60):
    start = "import os, subprocess, sys, time; from benchmarks.gpu.running import *\n"
    return running.Stage([running.Part(name, ["-c", start + code])], seconds)


def test_it_goes_on_past_a_failure_a_crash_and_a_hang(load, run):
    running = load("gpu.running")
    hang = "rank = subprocess.Popen(['sleep', '600'], start_new_session=True)\n"
    records, versions = run(
        script(running, "fails", "found(error=float('inf')); 1 / 0"),
        script(running, "crashes", "open(os.environ[FINDINGS], 'a').write('{\"'); os.kill(0, 9)"),
        script(running, "hangs", hang + "found(rank=rank.pid); time.sleep(600)", seconds=4),
        script(running, "works", "found(a={'b': 1}); found(a={'c': 2})"),
    )
    assert [each["status"] for each in records.values()] == ["failed", "crashed", "timed out", "ok"]
    assert records["fails"]["log"][-1].startswith("ZeroDivisionError")
    assert (records["fails"]["error"], records["works"]["a"]) == ("Infinity", {"b": 1, "c": 2})
    rank = records["hangs"]["rank"]
    assert not psutil.pid_exists(rank) or psutil.Process(rank).status() == psutil.STATUS_ZOMBIE
    assert [each["status"] for each in versions[0].values()] == ["running", *["not run"] * 3]
    assert versions[-1] == records


def test_all_parts_get_a_turn_within_nine_minutes_though_each_hangs(load, monkeypatch, tmp_path):
    running, main, clock, turns = load("gpu.running"), load("gpu.__main__"), [0.0], []

    def hang(self, stage, end):
        turns.append(end - clock[0])
        clock[0] = end + 1

    monkeypatch.setattr(running, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    monkeypatch.setattr(running.Runner, "_run", hang)
    stages = main.stages("cuda", tmp_path, 1)
    running.Runner(stages, tmp_path, {}, print).run(main._SECONDS)
    assert clock[0] < 9 * 60 - 15
    assert all(s.seconds / 5 < turn <= s.seconds for s, turn in zip(stages, turns, strict=True))
    assert "tests/runtime/cuda/test_norms.py" in [part.name for part in stages[1].parts]


def test_each_test_is_recorded_as_it_goes(load, run, tmp_path):
    running = load("gpu.running")
    files = {
        "test_a.py": "import os\ndef test_1(): 0\ndef test_2(): 1 / 0\ndef test_3(): os._exit(3)",
        "test_b.py": "import not_installed",
        "test_c.py": "import anfopt.moved",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    flags = ["-m", "pytest", "-p", "benchmarks.gpu.outcomes", f"--rootdir={tmp_path}"]
    parts = [running.Part(name, [*flags, str(tmp_path / name)]) for name in files]
    a, b, c = run(running.Stage(parts, 120, 2))[0].values()
    assert list(a["tests"].values()) == ["passed", "failed", "unfinished"]
    assert [each["status"] for each in (a, b, c)] == ["failed", "ok", "failed"]
    assert b["reasons"] == {"test_b.py": "needs not_installed"}


def test_a_checkout_is_found_as_if_it_were_installed(load, tmp_path):
    code = (
        "import anfopt, importlib.metadata as m, importlib.util as u\n"
        "(point,) = m.entry_points(group='torch_dynamo_backends', name='anfopt')\n"
        "print(point.value, u.find_spec('anfopt.passes').origin)"
    )
    environment = load("gpu.checkout").environment(tmp_path)
    command = [sys.executable, "-S", "-c", code]  # without what is installed here
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.stdout == f"anfopt.capture:backend {tmp_path}/anfopt/passes/__init__.py\n"


def test_the_targets_and_the_faults(load):
    eager = {"seconds": 2.0, "memory": 1000, "tolerance": 0.03}

    def faults(figures, is_bound, is_rehearsal=False, outcome="passed"):
        targets = load("gpu.parts").targets(Measurement(*figures), eager, is_bound)
        records = {"w": {"status": "ok", "targets": [each.to_json() for each in targets]}}
        records["t"] = {"status": "ok", "tests": {"a": outcome}}
        return [line.split()[1] for line in load("gpu.__main__").faults(records, is_rehearsal)]

    assert faults((2.2, 250, 0.03), True) == faults((2.0, 2000, 0), False) == []
    assert faults((2.21, 251, 0.031), True) == ["error", "time", "share"]
    assert faults((2.01, 0, 0), False) == ["time"]
    assert faults((9, 999, float("inf")), True, True, "skipped") == ["error"]
    assert faults((1, 1, 0), True, outcome="skipped") == ["test"]


def test_a_workload_runs_on_its_engines(load, tmp_path, monkeypatch):
    parts, records = load("gpu.parts"), []
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(parts, "found", lambda **findings: records[-1].update(findings))
    workloads = load("workloads")
    small = (lambda: workloads.Upscaler(8, 2), (1, 3, 100, 20), ())
    monkeypatch.setitem(workloads.SIZES["rehearsal"], "upscaler", small)
    for engine in ("eager", "anfopt", "quarter", "tiles"):
        records.append({})
        parts.main("upscaler", "cpu", engine, str(tmp_path))
    eager, whole, quarter, tiles = records
    assert 0 < eager["spread"] < eager["tolerance"] == 2e-2
    assert max(whole["error"], quarter["error"]) < 4 * eager["spread"] < tiles["error"]
    assert whole["budget"] is None and quarter["after"]["memory_tuned"] <= quarter["budget"]
    assert [len(each["targets"]) for each in (whole, quarter)] == [2, 3]


@pytest.mark.parametrize("shape", [(1, 2, 37, 16), (2, 1, 29, 5, 40)])
def test_tiles_blend_into_the_whole_where_pixels_are_independent(load, shape):
    model, x = torch.nn.Upsample(scale_factor=2.0), torch.randn(shape)
    assert relative_error(load("networks").in_tiles(model, x, 16), model(x)) < 1e-6


@pytest.mark.parametrize(("name", "shape"), [("vae", (1, 4, 4, 3)), ("unet3d", (1, 1, 32, 16, 16))])
@torch.no_grad()
def test_the_networks_are_those_of_their_libraries(load, name, shape):
    networks, x = load("networks"), torch.randn(shape)
    theirs = load("workloads").build(name, 0.01)[0]
    ours = networks.vae_decoder((32, 64, 128, 128)) if name == "vae" else networks.UNet3D()
    used = []
    for model in (ours, theirs):
        used.append([])
        for layer in model.modules():
            layer.register_forward_pre_hook(lambda m, _: used[-1].extend(m.parameters(False)))
        want = model(x)
    for own, weight in zip(*used, strict=True):
        own.copy_(weight)
    assert relative_error(ours(x), want) < 1e-4
