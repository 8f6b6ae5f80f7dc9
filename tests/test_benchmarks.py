import importlib
import json
from pathlib import Path
from types import SimpleNamespace

from anfopt import cli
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


def test_budget_targets_are_judged_from_the_measurements(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    budgets, mib = importlib.import_module("benchmarks.budgets"), 1 << 20

    def trial(label, budget, predicted, seconds, used):
        got = Measurement(seconds, used * mib, 1e-6)
        return budgets.Trial(label, budget * mib, 1.0, 0, predicted * mib, measured=got)

    trials = {
        3: trial("1/3", 400, 400, 10.1, 390),
        8: trial("1/8", 150, 149, 39.0, 215),
        16: budgets.Trial("1/16", 75 * mib, 11.0, 0, 90 * mib, refusal="no plan fits"),
    }
    outcome = budgets.Budgets("vae", "cpu", Measurement(10.0, 1200 * mib, None), trials)
    assert {target.name for target in outcome.targets() if not target.met} == {
        "budgets measured",
        "1/3: time over eager's",
        "1/8: MiB used",
        "1/8: MiB mispredicted",
        "1/8: share of eager's memory",
        "1/16: seconds to plan",
    }


def test_a_small_workload_runs_end_to_end(tmp_path, monkeypatch, measure_in_process):
    monkeypatch.syspath_prepend(ROOT)
    main, budgets = (importlib.import_module(f"benchmarks.{n}") for n in ("__main__", "budgets"))
    measure_in_process(main, budgets)

    def run(command, **_):
        return SimpleNamespace(returncode=cli.main([str(word) for word in command[3:]]), stderr="")

    monkeypatch.setattr(main, "subprocess", SimpleNamespace(run=run))
    monkeypatch.setattr(main, "matmul_rate", lambda device: 1e9)
    monkeypatch.setattr(budgets, "_used", lambda eager: 48 << 20)  # too little to measure here
    flags = ["upscaler", "--suite", "all", "--scale", "0.05", "--calls", "1"]
    flags += ["--engines", "eager,anfopt", "--json", str(tmp_path / "out.json")]
    status = cli.execute(main.app, "benchmarks", flags)
    figures = json.loads((tmp_path / "out.json").read_text())
    (speed,), (fitted,) = figures["workloads"], figures["budgets"]
    assert list(speed["engines"]) == ["eager", "anfopt"]
    assert fitted["eager"] == speed["engines"]["eager"]
    runs = [speed["engines"]["anfopt"], *(t["measured"] for t in fitted["trials"].values())]
    assert [run["error"] < 1e-4 for run in runs] == [True] * 4
    assert status == any(not target["met"] for target in speed["targets"] + fitted["targets"])


def test_the_fusion_benchmark_runs_and_judges(monkeypatch, measure_in_process):
    monkeypatch.syspath_prepend(ROOT)
    fusion = importlib.import_module("benchmarks.fusion")
    module, _, dtype = fusion.CASES["rows"]
    monkeypatch.setitem(fusion.CASES, "rows", (module, (4, 2048), dtype))
    measure_in_process(fusion)
    targets = fusion.run_case("rows", "cpu", compiled=False, bandwidth=1e9)
    assert [target.met for target in targets if target.name.endswith("error")] == [True] * 3
    assert "rows: speed-up" in [target.name for target in targets]
