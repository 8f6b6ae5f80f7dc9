import importlib
import itertools
import json
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import anfopt
from anfopt import cli
from anfopt.check.measure import Measurement

ROOT = Path(__file__).parent.parent


class AtOnce(ThreadPoolExecutor):
    """Stands in for a process. Threads that ran side by side would share torch's seed."""

    def submit(self, *call):
        wait([future := super().submit(*call)])
        return future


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
        "speed over the fastest peer": False,
        "share of eager's memory": False,
        "seconds to optimize": True,
    }


def test_targets_against_the_peers(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    results = importlib.import_module("benchmarks.results")

    def outcome(name, seconds, memory, device="cpu"):
        times = {"eager": 9.0, "compile": 5.0, "onnx": 3.0, "openvino": 2.0}
        engines = {engine: Measurement(time, 1000, None) for engine, time in times.items()}
        engines["anfopt"] = Measurement(seconds, memory, 0.0)
        return results.Outcome(name, 1, 1.0, {}, engines, device)

    def missed(targets):
        return {target.name for target in targets if not target.met}

    peer, share = "speed over the fastest peer", "share of eager's memory"
    assert not missed(outcome("unet2d", 1.73, 250).targets())
    assert missed(outcome("unet2d", 1.75, 260).targets()) == {peer, share}
    assert not missed(outcome("vae", 1.73, 333).targets())
    assert missed(outcome("vae", 1.75, 334).targets()) == {peer, share}
    assert not missed(outcome("sd_vae", 9.8, 250, "cuda:0").targets())
    assert missed(outcome("vae", 10, 251, "cuda:0").targets()) == {"time over eager's", share}
    figures = zip(results.WORKLOADS, (0.6, 2.4, *[1.2] * 7), (20, 320, *[80] * 7), strict=True)
    every = [outcome(*each) for each in figures]
    means = results.joint_targets(every)
    assert [(round(each.value, 2), each.met) for each in means] == [(1.67, False), (0.08, True)]
    assert not results.joint_targets(every[1:])
    small = results.Small("w", (1,), 1.0, 1.06, 0.0)
    assert missed(small.targets()) == {"small input: time over eager's"}


def test_engines_take_turns(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    turns, order = importlib.import_module("benchmarks.turns"), []

    def session(job):
        return SimpleNamespace(
            call=lambda: order.append(job.name) or len(order),
            measurement=lambda compare: Measurement(0, 7, None),
        )

    monkeypatch.setattr(turns, "Session", session)
    monkeypatch.setattr(turns, "_SETTLE", 0)
    monkeypatch.setattr(turns, "_new_process", AtOnce)
    with turns.Engines() as engines:
        for name in "abc":
            engines.load(SimpleNamespace(name=name))
        assert engines.trial("b").memory == 7
        got = engines.measure({"a": 2, "b": 2, "c": 1})
        engines.load(SimpleNamespace(name="a"))
        monkeypatch.setattr(turns, "_turn", lambda name, seconds: 1 // 0)
        with pytest.raises(anfopt.errors.ModelError, match="measuring a failed: ZeroDivision"):
            engines.trial("a")
    assert "".join(order) == "babcab"
    assert [each.seconds for each in got.values()] == [2, 3, 4]


def test_a_profile_accounts_for_the_whole_call(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    profile = importlib.import_module("benchmarks.profile")
    module, inputs = profile.build("upscaler", 0.03)
    strategy = {"regions": [{"tile": {"H": 8}}]}
    graph = anfopt.optimize(anfopt.from_torch(module, inputs), strategy=strategy).graph
    ticks = itertools.count()
    timers = profile.Timers(lambda: next(ticks))
    with timers.installed():
        got = timers.profile(anfopt.to_module(graph), inputs)
    parts = sum(map(got.of_kind, profile.KINDS))
    assert [got.total, parts] == pytest.approx([next(ticks) - 1] * 2)
    assert all(map(got.of_kind, profile.KINDS))
    convolutions = [n for label, n in got.calls.items() if profile.kind_of(label) == "convolutions"]
    assert sum(convolutions) >= 2 * 10  # ten layers, in at least two strips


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
    names = ("__main__", "budgets", "speed", "turns")
    main, budgets, timed, turns = (importlib.import_module(f"benchmarks.{n}") for n in names)
    measure_in_process(main, budgets)
    monkeypatch.setattr(turns, "_new_process", AtOnce)
    monkeypatch.setattr(timed, "_SMALL_ROUNDS", 1)

    def run(command, **_):
        return SimpleNamespace(returncode=cli.main([str(word) for word in command[3:]]), stderr="")

    monkeypatch.setattr(timed, "subprocess", SimpleNamespace(run=run))
    monkeypatch.setattr(main, "peak_rate", lambda device: 1e9)
    monkeypatch.setattr(budgets, "_used", lambda eager: 48 << 20)  # too little to measure here
    flags = ["upscaler", "--suite", "all", "--scale", "0.05", "--calls", "1"]
    flags += ["--engines", "anfopt,onnx,eager", "--json", str(tmp_path / "out.json")]
    status = cli.execute(main.app, "benchmarks", flags)
    figures = json.loads((tmp_path / "out.json").read_text())
    (speed,), (small,), (fitted,) = figures["workloads"], figures["small"], figures["budgets"]
    assert list(speed["engines"]) == ["eager", "onnx", "anfopt"]
    assert small["shape"] == [1, 3, 11, 11]
    assert fitted["eager"] == speed["engines"]["eager"]
    runs = [speed["engines"]["anfopt"], *(t["measured"] for t in fitted["trials"].values())]
    runs += [speed["engines"]["onnx"], small]
    assert [run["error"] < 1e-4 for run in runs] == [True] * 6
    targets = speed["targets"] + small["targets"] + fitted["targets"]
    assert status == any(not target["met"] for target in targets)


def test_the_fusion_benchmark_runs_and_judges(monkeypatch, measure_in_process):
    monkeypatch.syspath_prepend(ROOT)
    fusion = importlib.import_module("benchmarks.fusion")
    module, _, dtype = fusion.CASES["rows"]
    monkeypatch.setitem(fusion.CASES, "rows", (module, (4, 2048), dtype))
    measure_in_process(fusion)
    targets = fusion.run_case("rows", "cpu", compiled=False, bandwidth=1e9)
    assert [target.met for target in targets if target.name.endswith("error")] == [True] * 3
    assert "rows: speed-up" in [target.name for target in targets]


def test_the_live_benchmark_gets_the_offline_answer(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT)
    live = importlib.import_module("benchmarks.live")
    with torch.no_grad():
        live.export(tmp_path, 13 * (live.WARM + 2))
        assert live.timed("saved step in ONNX Runtime", tmp_path, 13, 2, "cpu").error < 1e-4
