import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from anfopt.check.compare import relative_error
from anfopt.cli import benching
from anfopt.tune import timing

STREAMED = "regions: [{tile: {H: 4}}]"


@pytest.fixture(autouse=True)
def steady_clock(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(timing, "clock", lambda: next(ticks) / 8)


def test_plan_writes_the_winner(anfopt, model, strategy):
    ran = anfopt("plan", model, "--strategy", strategy(STREAMED), "--tune", "-o", "s.yaml")
    assert ran.status == 0 and "kernels: library: 125.00 ms" in ran.out
    assert yaml.safe_load(Path("s.yaml").read_text())["regions"][0]["kernels"] == "auto"


def test_optimize_reports_the_candidates(anfopt, model, strategy):
    flags = ["--strategy", strategy(STREAMED), "--tune", "-o", "m.anf", "--report", "r.json"]
    assert anfopt("optimize", model, *flags).status == 0
    decisions = json.loads(Path("r.json").read_text())["decisions"]
    outcomes = [each["outcome"] for each in decisions if each["pass_name"] == "tune"]
    assert outcomes == ["timed"] * 3 + ["chosen"]


def test_run_takes_the_shape_from_its_input(anfopt, net, dynamic_model):
    np.save("x.npy", (x := torch.randn(1, 3, 40, 20)).numpy())
    ran = anfopt("run", dynamic_model, "--input", "image=x.npy", "-o", "y.npy", "--tune")
    assert ran.status == 0 and "nothing to compare" in ran.err
    assert relative_error(torch.from_numpy(np.load("y.npy")), net(x)) < 1e-5


def test_bench_measures_the_tuned_plan(anfopt, model, measure_in_process, monkeypatch):
    measure_in_process(benching)
    monkeypatch.setattr(benching, "matmul_rate", lambda device: 1e9)
    ran = anfopt("bench", model, "--tune")
    assert ran.status == 0 and "optimized" in ran.out and "nothing to compare" in ran.out


def test_refusals(anfopt, model, dynamic_model):
    assert "--shape image=" in anfopt("plan", dynamic_model, "--tune", "-o", "s.yaml").error
    assert "not several ranks" in anfopt("run", model, "--tune", "--ranks", 2, "-o", "y.npy").error


def test_a_plan_with_cuda_graphs_is_checked_on_any_machine(anfopt, model, strategy):
    graphs = strategy("regions: [{tile: {H: 4}, kernels: graph}]")
    ran = anfopt("optimize", model, "--strategy", graphs, "--device", "cuda", "-o", "m.anf")
    assert ran.status == 0 and "on the tuned runtime against" in ran.out
    assert 'kernels="graph"' in Path("m.anf").read_text()
