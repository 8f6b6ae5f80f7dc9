"""Candidates really run, but the clock moves by what each test says that they cost."""

import attrs
import pytest
import torch
from torch import nn

import anfopt
from anfopt import api, formats
from anfopt.check.compare import relative_error
from anfopt.errors import DeviceError, InputError
from anfopt.ir import to_text
from anfopt.ops import Loop
from anfopt.passbase import PassContext
from anfopt.target import cost
from anfopt.tune import candidates, timing
from anfopt.tune import tuner as tuning

SMALL = {"cache": 1 << 17, "call_seconds": 2e-6}
"""A machine on which the test model is worth streaming."""


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(16, 2, 1)).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def graph(module):
    return anfopt.from_torch(module, (torch.randn(1, 3, 256, 32),))


def loops(graph):
    return [node.callee for node in graph.cnodes() if isinstance(node.callee, Loop)]


def steps(graph):
    return sum(stage.count for loop in loops(graph) for stage in loop.stages)


def said(result, outcome):
    decisions = result.report.decisions
    return {d.node: d.detail for d in decisions if (d.pass_name, d.outcome) == ("tune", outcome)}


@attrs.define
class Machine:
    seconds: object = lambda graph: 1.0
    answer: object = lambda graph, outputs: outputs
    now: float = 0.0
    ran: list = attrs.Factory(list)


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    state, real, cpu = Machine(), tuning.tuned_runner, attrs.evolve(cost.CPU, **SMALL)

    def runner(graph, device):
        outputs = []
        state.ran.append(graph)

        def run(inputs):
            state.now += state.seconds(graph)
            outputs[:] = outputs or real(graph, device)(inputs)
            return state.answer(graph, outputs)

        return run

    monkeypatch.setattr(tuning, "tuned_runner", runner)
    monkeypatch.setattr(timing, "clock", lambda: state.now)
    monkeypatch.setattr(cost, "CPU", cpu)
    monkeypatch.setattr(candidates, "cache_size", lambda device: 1 << 21)
    return state


def test_the_default_stays_when_nothing_is_faster(graph, machine):
    state = torch.get_rng_state()
    result = anfopt.optimize(graph, tune=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert to_text(result.graph) == to_text(anfopt.optimize(graph).graph)
    assert list(said(result, "chosen")) == ["the default plan"]
    timed = said(result, "timed")
    assert {"the default plan", "kernels: direct", "kernels: library"} < set(timed)
    assert timed["kernels: direct"].startswith("1,000.00 ms, the best of 3")
    assert len({to_text(each) for each in machine.ran}) == len(machine.ran) == len(timed)
    assert len({steps(each) for each in machine.ran}) > 2
    assert result.strategy.regions[0].kernels == "auto"


def test_the_fastest_plan_and_kernels_are_recorded(graph, machine):
    usual = steps(anfopt.optimize(graph).graph)
    machine.seconds = lambda g: (
        1 - 0.2 * (steps(g) not in (0, usual)) - 0.2 * ('kernels="library"' in to_text(g))
    )
    result = anfopt.optimize(graph, tune=True)
    assert steps(result.graph) not in (0, usual)
    assert {loop.kernels for loop in loops(result.graph)} == {"library"}
    (chosen,) = said(result, "chosen")
    assert chosen.startswith("the plan for a cache of") and chosen.endswith(", kernels: library")
    strategy = anfopt.plan(graph, tune=True)
    assert to_text(anfopt.optimize(graph, strategy=strategy).graph) == to_text(result.graph)


def test_unsplit_may_win_but_not_over_the_budget(graph, machine):
    machine.seconds = lambda g: 1.0 if loops(g) else 0.5
    result = anfopt.optimize(graph, tune=True)
    assert not loops(result.graph)
    assert not loops(anfopt.optimize(graph, strategy=result.strategy).graph)
    budget = result.report.after.memory_tuned // 3
    machine.ran.clear()
    assert anfopt.optimize(graph, tune=True, max_memory=budget).report.budget == budget
    assert len(machine.ran) > 2
    assert all(api.summarize(each).memory_tuned <= budget for each in machine.ran)


def test_a_faster_wrong_answer_loses(graph, machine):
    machine.seconds = lambda g: 0.5 if '"direct"' in to_text(g) else 1.0
    machine.answer = lambda g, outputs: [y * (1 + 1e-3 * (machine.seconds(g) < 1)) for y in outputs]
    result = anfopt.optimize(graph, tune=True)
    assert "differs from the default plan" in said(result, "skipped")["kernels: direct"]
    assert list(said(result, "chosen")) == ["the default plan"]


@pytest.mark.parametrize("region", [{"tile": {"H": 16}}, {"sweeps": {"4": {"H": 16}}}], ids=str)
def test_what_a_strategy_fixes_is_not_varied(graph, machine, region):
    given = anfopt.optimize(graph, strategy={"regions": [region]}).graph
    anfopt.optimize(graph, strategy={"regions": [region]}, tune=True)
    assert [steps(each) for each in machine.ran] == [steps(given)] * 3
    fixed = {"regions": [region | {"kernels": "library"}]}
    result = anfopt.optimize(graph, strategy=fixed, tune=True)
    assert "nothing to compare" in said(result, "refused")["the default plan"]


def test_kernels_are_tried_where_they_apply(graph):
    def tried(graph, device="cpu", **job):
        result = anfopt.optimize(graph, strategy={"regions": [{"tile": {"H": 8}}]}, device=device)
        found = candidates.kernels(result, PassContext(device=device, **job))
        return [label.removeprefix("kernels: ") for label, _ in found]

    assert tried(graph) == ["direct", "library"]
    assert tried(graph, "cuda:0") == ["graph"]
    assert tried(graph, "cuda:0", max_memory=1 << 30) == []
    layers = nn.Sequential(nn.Conv2d(3, 3, 3), nn.Tanh(), nn.SiLU(), nn.ELU(), nn.GELU()).double()
    pointwise = anfopt.from_torch(layers.eval(), (torch.randn(1, 3, 64, 8).double(),))
    assert tried(pointwise) == ["compiled"]
    assert tried(pointwise, max_memory=1 << 30) == []


def test_time_is_bounded(graph, machine):
    machine.seconds = lambda g: 10.0
    result = anfopt.optimize(graph, tune=True)
    assert machine.now <= tuning.ALLOWANCE and said(result, "timed")
    assert "there was no time left" in said(result, "skipped").values()
    machine.now, machine.seconds = 0.0, lambda g: 100.0
    (reason,) = said(anfopt.optimize(graph, tune=True), "refused").values()
    assert machine.now == 100 and "a call takes 100 s; tune a smaller --shape" in reason


def test_what_is_too_large_never_runs(graph, machine, monkeypatch):
    monkeypatch.setattr(tuning, "available_memory", lambda: 1 << 10)
    assert "are free" in said(anfopt.optimize(graph, tune=True), "refused")["the default plan"]
    monkeypatch.setattr(tuning, "ALLOWANCE", 1e-6)
    monkeypatch.setattr(tuning, "matmul_rate", lambda device: 1e3)
    result = anfopt.optimize(graph, tune=True)
    assert "would take over" in said(result, "refused")["the default plan"]
    assert not machine.ran and loops(result.graph)


def test_a_plan_for_onnx_runtime_is_timed_there(graph, machine, monkeypatch):
    opened, real = [], formats.source_runner
    monkeypatch.setattr(cost, "ONNX_RUNTIME", attrs.evolve(cost.ONNX_RUNTIME, **SMALL))
    monkeypatch.setattr(formats, "source_runner", lambda path: opened.append(path) or real(path))
    monkeypatch.setattr(timing, "_MOST_CALLS", 1)
    result = anfopt.optimize(graph, runtime="onnxruntime", tune=True)
    assert not machine.ran and result.report.runtime == "onnxruntime"
    assert [path.suffix for path in opened] == [".onnx"] * len(said(result, "timed"))
    assert len(opened) > 1 and result.strategy.regions[0].kernels is None


def test_compile_tunes_each_shape_once(module, machine):
    fast, x = anfopt.compile(module, tune=True), torch.randn(1, 3, 256, 32)
    assert relative_error(fast(x), module(x)) < 1e-5
    count = len(machine.ran)
    fast(x)
    assert len(machine.ran) == count > 1


def test_where_it_cannot_apply(module, graph):
    absent = f"cuda:{torch.cuda.device_count()}"
    with pytest.raises(DeviceError, match=f"has no {absent}"):
        anfopt.optimize(graph, device=absent, tune=True)
    with pytest.raises(DeviceError, match=f"has no {absent}"):
        anfopt.optimize(graph, strategy={"regions": [{"devices": absent}]}, tune=True)
    with pytest.raises(InputError, match="would ignore --tune: add the pass 'split_regions'"):
        anfopt.optimize(graph, passes="cleanup", tune=True)
    with pytest.raises(InputError, match="True or False"):
        anfopt.optimize(graph, tune="no")
    with pytest.raises(InputError, match="True or False"):
        anfopt.compile(module, tune="no")
