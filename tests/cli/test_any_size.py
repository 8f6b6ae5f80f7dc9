"""`--max-shape`, and dynamic models in every command."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from anfopt.check.compare import relative_error
from anfopt.ops.loop import holds_loop
from anfopt.pipeline import streaming
from anfopt.runtime.compiler import Compiler


def test_a_budget_on_a_dynamic_model_names_both_flags(anfopt, dynamic_model):
    error = anfopt("optimize", dynamic_model, "-o", "o.pt2", "--max-memory", "1MiB").error
    assert "--max-shape image=1x3x?x20" in error and "--shape image=1x3x?x20" in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["1x3x2000000x20"], "at most 1048576"),
        (["1x3x3x20"], "at least 4"),
        (["1x3x64x21"], "must have shape"),
        (["image=1x3xHx20"], "positive whole numbers"),
        (["imag=1x3x64x20"], "did you mean 'image'"),
        (["=1x3x64x20"], "NAME=VALUE"),
        (["1x3x64x20", "--max-shape", "1x3x65x20"], "twice"),
        (["1x3x64x20", "--shape", "image=1x3x64x20"], "fixed"),
        (["1x3x64x20", "--tune"], "--tune times one size"),
    ],
)
def test_a_bad_maximum_is_refused(anfopt, dynamic_model, flags, message):
    assert message in anfopt("optimize", dynamic_model, "-o", "o.pt2", "--max-shape", *flags).error


def test_the_report_is_for_the_maximum_and_the_check_for_small_sizes_too(anfopt, dynamic_model):
    for flag, name in (("--max-shape", "most.json"), ("--shape", "one.json")):
        flags = [flag, "image=1x3x200x20", "--report", name]
        assert anfopt("optimize", dynamic_model, "-o", "o.pt2", *flags).status == 0
    most, one = (json.loads(Path(name).read_text()) for name in ("most.json", "one.json"))
    assert most["before"] == one["before"] and most["after"]["flops"] == one["after"]["flops"]
    assert {check["input"] for check in most["checks"]} == {
        "noise",
        *(f"noise at image=1x3x{rows}x20" for rows in (4, 19, 83)),
    }


@pytest.fixture
def ran_graphs(monkeypatch):
    graphs = []
    monkeypatch.setattr(
        streaming, "Compiler", lambda g, weights: graphs.append(g) or Compiler(g, weights)
    )
    return graphs


def test_run_follows_the_files_budget_unless_it_is_given_another(
    anfopt, dynamic_model, net, ran_graphs
):
    budget = ["--max-shape", "1x3x3000x20", "--max-memory", "1MiB"]
    assert anfopt("optimize", dynamic_model, "-o", "o.pt2", *budget).status == 0
    assert "1.0 MiB up to image=1x3x3000x20" in anfopt("show", "o.pt2").out
    np.save("x.npy", image := np.random.default_rng(0).random((1, 3, 2999, 20), np.float32))
    for model, flags, streams in (
        ("o.pt2", [], True),
        ("o.pt2", ["--device", "cpu", "--shape", "image=1x3x2999x20"], True),
        ("o.pt2", ["--max-memory", "1GiB"], False),
        (dynamic_model, [], False),
        (dynamic_model, budget, True),
    ):
        assert anfopt("run", model, "--input", "x.npy", "-o", "y.npy", *flags).status == 0
        assert holds_loop(ran_graphs.pop()) == streams
        got = torch.from_numpy(np.load("y.npy"))
        assert relative_error(got, net(torch.from_numpy(image))) < 1e-4
    run = ["run", "o.pt2", "--input", "x.npy", "-o", "y.npy", "--max-shape", "1x3x9x20"]
    assert "its own maximum" in anfopt(*run).error
    assert "ranks plan for" in anfopt(*run, "--ranks", "2").error


def test_a_dynamic_plan_for_an_absent_device_is_checked_on_the_cpu(anfopt, dynamic_model, strategy):
    placed = strategy("devices: ['cuda:6', 'cuda:7']\nops: {Conv2D: {axis: H, parts: 2}}")
    ran = anfopt("optimize", dynamic_model, "-o", "o.anf", "--strategy", placed)
    assert ran.status == 0 and "parallel: split (2)" in ran.out
    assert ran.out.count("This machine has no cuda:6, cuda:7") == 1


def test_plan_writes_the_strategy_for_the_maximum(anfopt, dynamic_model):
    flags = ["--max-shape", "1x3x3000x20", "--max-memory", "1MiB"]
    assert anfopt("plan", dynamic_model, "-o", "p.yaml", *flags).status == 0
    text = Path("p.yaml").read_text()
    assert "1x3x3000x20" in text and "--max-shape" in text and "sweeps" in text


class Padded(torch.nn.Module):
    """Pads its rows to a multiple of four, by an amount that ONNX computes from the shape."""

    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Conv2d(3, 16, 3, padding=1), torch.nn.Conv2d(16, 1, 4, 4)

    def forward(self, x, mask):
        return self.b(
            torch.nn.functional.pad(self.a(x) * mask, (0, 0, 0, (4 - x.shape[2] % 4) % 4))
        )


@pytest.mark.filterwarnings("ignore")
def test_an_onnx_model_that_torch_runs_only_at_fixed_sizes(anfopt):
    pytest.importorskip("onnxruntime")
    torch.manual_seed(0)
    net, inputs = Padded().eval(), {"x": torch.rand(1, 3, 801, 32), "m": torch.rand(1, 1, 801, 32)}
    axes = {name: {2: "rows"} for name in inputs}
    options = {"input_names": [*inputs], "dynamic_axes": axes, "dynamo": False}
    torch.onnx.export(net, (*inputs.values(),), "m.onnx", **options)
    optimize = ["optimize", "m.onnx", "-o", "o.anf", "--max-memory", "1MiB", "--max-shape"]
    assert "which input" in anfopt(*optimize, "1x3x1000x32").error
    ran = anfopt(*optimize, "x=1x3x1000x32")
    assert ran.status == 0 and ran.out.count("also on noise at x=1x3x19x32 m=1x1x19x32") == 2
    for name, value in inputs.items():
        np.save(name, value.numpy())
    files = ["--input", "x=x.npy", "--input", "m=m.npy"]
    assert anfopt("run", "o.anf", *files, "-o", "y.npy").status == 0
    assert relative_error(torch.from_numpy(np.load("y.npy")), net(*inputs.values())) < 1e-4
