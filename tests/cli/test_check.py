"""The check accepts right results of awkward models, and still catches one wrong halo in each."""

import json
import os
from pathlib import Path

import attrs
import numpy as np
import onnx
import pytest
import torch
from torch import nn

from anfopt import Pass, formats, from_torch, ops, save
from anfopt.check import saved
from anfopt.cli import benching
from anfopt.demo import demo_model
from anfopt.ir import CNode, graph_of
from anfopt.ops import Loop, Slice
from anfopt.ops.evaluate import lowering
from anfopt.passbase import registry

SHAPE = (1, 3, 48, 40)
SHIFTED = ["--pass", "split_regions", "--pass", "shift_halo"]


@attrs.frozen
class ShiftHalo(Pass):
    """One strip hands the next a halo from one row too high."""

    name = "shift_halo"

    def run(self, manager, context):
        for node in manager.root.cnodes():
            for stage in node.callee.stages if isinstance(node.callee, Loop) else ():
                kept = graph_of(node.args[stage.body]).output.args[len(stage.writes) :]
                for rows in (arg for each in kept for arg in each.args):
                    if isinstance(op := getattr(rows, "callee", None), Slice) and op.start:
                        higher = Slice(op.axis, op.start - 1, op.stop - 1)
                        return manager.replace(rows, CNode(higher, rows.args))
        raise AssertionError("no halo is kept")


@pytest.fixture(autouse=True)
def shift_halo(monkeypatch):
    monkeypatch.setitem(registry, "shift_halo", ShiftHalo)


class Wrapped(nn.Module):
    def __init__(self, function, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        layers = [nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1)]
        self.net = nn.Sequential(*layers, nn.ReLU(), nn.Conv2d(16, 4, 3, padding=1, bias=False))
        for conv in self.net[::2]:
            nn.init.kaiming_normal_(conv.weight)
        self.function = function
        self.to(dtype).eval().requires_grad_(False)

    def forward(self, x):
        return self.function(self.net, x)


def write(function, suffix=".anf", dtype=torch.float32, shape=SHAPE):
    module, x = Wrapped(function, dtype), torch.zeros(shape, dtype=dtype)
    if suffix == ".pt2":
        torch.export.save(torch.export.export(module, (x,)), "m.pt2")
    else:
        save(from_torch(module, (x,)), f"m{suffix}")
    if suffix == ".onnx":  # as another exporter would write it
        model = onnx.load("m.onnx")
        del model.metadata_props[:]
        onnx.save(model, "m.onnx")
    return f"m{suffix}"


@pytest.fixture
def accepted(anfopt, strategy):
    """The checks of a split model, once it is seen to be refused with one halo shifted."""

    def check(model, *flags):
        out = Path(model).with_stem("out")
        plan = strategy("regions: [{axis: H, parts: 3}]")
        command = ["optimize", model, "-o", out, "--strategy", plan, "--report", "r.json", *flags]
        ran = anfopt(*command, *SHIFTED)
        assert (ran.status, out.exists()) == (1, False), ran
        wrong = json.loads(Path("r.json").read_text())["checks"]
        assert [each["ok"] for each in wrong] == [False, False]
        assert "anything would pass" not in ran.err
        ran = anfopt(*command)
        assert ran.status == 0, ran.err
        checks = json.loads(Path("r.json").read_text())["checks"]
        assert all(f"on {each['input']}: " in ran.out for each in checks)
        return checks, ran.out

    return check


def rules(checks):
    return {output["rule"] for check in checks for output in check["outputs"]}


@pytest.fixture
def jittered(monkeypatch):
    """A tuned runtime whose last convolution is off by less than the tolerance, so that ties flip
    on any processor."""

    def runner(graph, device):
        def lower(op):
            compute = lowering(op)

            def off(*args):
                y = compute(*args)
                return y + 8e-5 * y.abs().max() * torch.rand_like(y) * (y.shape[1] == 4)

            return off if isinstance(op, ops.Conv) else compute

        def run(inputs):
            made = ops.evaluate(formats.for_torch(graph), inputs, lower=lower)
            return list(made) if isinstance(made, tuple) else [made]

        return run

    monkeypatch.setattr(saved, "tuned_runner", runner)


DECISIONS = {
    "argmax": lambda y: y.argmax(1),
    "painted labels": lambda y: y.softmax(1).argmax(1, keepdim=True).to(torch.uint8) * 50,
    "threshold": lambda y: (y / 8).sigmoid() > 0.5,
    "float mask": lambda y: (y[:, :2] > y[:, 2:]).float(),
    "rounding": lambda y: (y * 40 + 128).round().clamp(0, 255).to(torch.uint8),
    "truncation": lambda y: ((y / 8).sigmoid() * 255).to(torch.uint8).permute(0, 2, 3, 1),
    "max": lambda y: y.max(1),
    "topk": lambda y: y.topk(2, 1).indices,
    "count": lambda y: (y > 0).sum(3),
}


@pytest.mark.parametrize(
    ("kind", "suffix"),
    [
        *((kind, ".anf") for kind in DECISIONS),
        *((kind, ".onnx") for kind in ("argmax", "threshold", "rounding")),
        ("argmax", ".pt2"),
    ],
)
def test_decisions_may_differ_where_their_scores_tie(accepted, jittered, kind, suffix):
    middle = Wrapped(None).net(torch.randn(SHAPE)).mean((2, 3), keepdim=True)
    model = write(lambda net, x: DECISIONS[kind](net(x) - middle), suffix, shape=(1, 3, 144, 160))
    checks, said = accepted(model)
    tied = checks[1]["outputs"][-1]
    assert (tied["rule"], tied["error"]) == ("ties", 0) and tied["excused"] > 0
    assert "scores tie within the tolerance" in said


def test_ties_are_found_inside_the_loops_of_a_source(anfopt, strategy, jittered):
    model = write(lambda net, x: (net(x) * 40).round().long(), shape=(1, 3, 144, 160))
    plan = strategy("regions: [{axis: H, parts: 6}]")
    anfopt("optimize", model, "-o", "split.anf", "--strategy", plan, "--no-verify")
    assert "scores tie" in anfopt("optimize", "split.anf", "-o", "again.anf").out
    assert anfopt("optimize", "split.anf", "-o", "o.anf", "--pass", "shift_halo").status == 1


@pytest.mark.parametrize("suffix", [".anf", ".onnx"])
def test_ties_are_found_in_a_dynamic_model(anfopt, jittered, suffix):
    module = Wrapped(lambda net, x: (net(x) * 40).round().long().flatten(1))
    sizes = {"x": {2: torch.export.Dim("height", min=4)}}
    save(from_torch(module, (torch.zeros(SHAPE),), dynamic_shapes=sizes), "m.anf")
    assert anfopt("optimize", "m.anf", "-o", f"n{suffix}", "--no-verify").status == 0
    assert "scores tie" in anfopt("optimize", f"n{suffix}", "-o", "o.anf").out


def test_the_demo_unet_with_argmax(accepted):
    unet = demo_model()
    accepted(write(lambda _, x: unet(x).argmax(1), ".pt2", shape=(1, 3, 96, 64)))


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.parametrize(
    "function",
    [lambda net, x: net((x + 3).sqrt()), lambda net, x: net(x.log())],
    ids=["sqrt", "log"],
)
def test_inputs_stay_where_the_source_is_finite(accepted, function, suffix):
    checks, _ = accepted(write(function, suffix))
    assert (checks[0]["input"], rules(checks)) == ("a picture from 0 to 1", {"dtype"})


@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: (net(x)[:, :1] - 30 * (1 - x.mean((1, 2, 3))).clamp(min=0.3) + 6).sigmoid(),
        lambda net, x: (net(x / 255) - net(x * 0) - 0.5).relu(),
    ],
    ids=["a detector that is silent on noise", "a model of values up to 255"],
)
def test_inputs_are_picked_to_draw_an_answer(accepted, function):
    checks, _ = accepted(write(function, ".onnx"))
    assert "noise" not in checks[0]["input"]


@pytest.mark.parametrize(
    ("dtype", "suffix"),
    [(torch.float16, ".onnx"), (torch.float16, ".pt2"), (torch.bfloat16, ".anf")],
)
def test_a_half_precision_upscaler_that_noise_drives_wild(accepted, dtype, suffix):
    def upscaled(net, x):
        return nn.functional.pixel_shuffle(net(x + (x * x).pow(2) * x.mul(x * x).sin()), 2)

    checks, _ = accepted(write(upscaled, suffix, dtype))
    assert checks[0]["input"] == "a picture from 0 to 1"


@pytest.mark.parametrize("suffix", [".pt2", ".onnx", ".anf"])
def test_a_sensitive_source_is_allowed_four_times_its_spread(accepted, suffix):
    checks, said = accepted(write(lambda net, x: net(x + 3000) - net(x * 0 + 3000), suffix))
    (output,) = checks[1]["outputs"]
    assert output["rule"] == "spread" and "four times the source's spread" in said
    assert 1e-4 < output["error"] <= output["tolerance"] == 4 * output["spread"] < 0.02


def test_half_precision_inside_a_float32_model(accepted):
    half = Wrapped(None, torch.float16).net
    checks, _ = accepted(write(lambda _, x: half(x.half()).float(), ".onnx"))
    assert checks[1]["outputs"][0]["rule"] == "spread"


@pytest.mark.parametrize(
    "function",
    [lambda net, x: (net(x) * 1e7).sin(), lambda net, x: (net(x) * 1e7).sin() > 0],
    ids=["floats", "decisions"],
)
def test_a_spread_under_which_anything_passes_is_no_comparison(anfopt, function):
    np.save("x.npy", torch.randn(SHAPE))
    ran = anfopt("optimize", write(function), "-o", "o.anf", "--input", "x.npy")
    assert (ran.status, os.path.exists("o.anf")) == (1, False)
    assert "anything would pass" in ran.err and "--no-verify" in ran.err


@pytest.mark.parametrize("gain", [1e7, 1e3], ids=["anything passes", "a faint seam would pass"])
def test_an_input_with_a_wide_spread_gives_way_to_the_next(anfopt, gain):
    model = write(lambda net, x: (net(x) * (1 + gain * x.amin().neg().relu())).sin())
    assert "on a picture from 0 to 1" in anfopt("optimize", model, "-o", "o.anf").out


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda net, x: net((x - 5000).sqrt()), "has no finite value"),
        (lambda net, x: net((x - 5000).relu() - 1)[..., 4:-4, 4:-4] > 0, "the same everywhere"),
    ],
)
def test_a_source_that_shows_nothing_needs_the_users_input(anfopt, accepted, function, words):
    model = write(function)
    assert words in anfopt("optimize", model, "-o", "o.anf").error
    assert words in anfopt("verify", model, model).error
    assert not os.path.exists("o.anf")
    np.save("a=b.npy", 5000 + 9 * torch.rand(SHAPE))
    checks, _ = accepted(model, "--input", "a=b.npy")
    assert checks[0]["input"] == "a=b.npy"
    assert anfopt("verify", model, "out.anf", "--input", "x=a=b.npy").status == 0


@pytest.mark.parametrize("suffix", [".pt2", ".anf"])
def test_a_source_that_does_not_run_is_written_only_unchecked(anfopt, suffix):
    model = write(lambda net, x: net(x).flatten()[x.long().abs().flatten() + 10**6], suffix)
    before = Path(model).read_bytes()
    error = anfopt("optimize", model, "-o", model).error
    assert "the source does not run" in error and "--no-verify" in error
    assert Path(model).read_bytes() == before
    assert anfopt("optimize", model, "-o", model, "--no-verify").status == 0


def test_the_users_input_gives_a_dynamic_model_its_size(anfopt, dynamic_model):
    np.save("x.npy", torch.randn(1, 3, 37, 20))
    flags = ["-o", "o.pt2", "--input", "x.npy"]
    assert anfopt("optimize", dynamic_model, *flags, "--report", "r.json").status == 0
    assert json.loads(Path("r.json").read_text())["checks"][0]["outputs"][0]["shape"][2] == 37
    assert anfopt("run", "o.pt2", "--input", "x.npy", "-o", "y.npy").status == 0
    assert np.load("y.npy").shape == (1, 2, 37, 20)
    assert "37" in anfopt("optimize", dynamic_model, *flags, "--shape", "image=1x3x8x20").error
    assert "--no-verify" in anfopt("optimize", dynamic_model, *flags, "--no-verify").error
    assert "twice" in anfopt("optimize", dynamic_model, *flags, "--input", "image=x.npy").error


def test_an_input_of_several_needs_its_name(anfopt, export):
    model = export(nn.Bilinear(2, 2, 2), torch.ones(2), torch.ones(2))
    assert "input1, input2" in anfopt("verify", model, model, "--input", "x.npy").error


def test_verify_bench_and_tune_judge_alike(anfopt, strategy, measure_in_process, monkeypatch):
    measure_in_process(benching)
    monkeypatch.setattr(benching, "matmul_rate", lambda device: 1e9)
    model = write(lambda net, x: net(x + 3000) - net(x * 0 + 3000))
    plan = ["--strategy", strategy("regions: [{axis: H, parts: 3}]"), "--no-verify"]
    anfopt("optimize", model, "-o", "right.onnx", *plan)
    anfopt("optimize", model, "-o", "wrong.anf", *plan, *SHIFTED)
    assert "four times the source's spread" in anfopt("verify", model, "right.onnx").out
    assert anfopt("verify", model, "wrong.anf").status == 1
    said = anfopt("bench", model, "wrong.anf").out
    assert "m.anf on the tuned runtime gives the same answer" in said
    assert "wrong.anf on the tuned runtime differs" in said
    said = anfopt("optimize", model, "-o", "tuned.anf", "--tune", *plan).out
    assert "tune: timed" in said and "differs" not in said


def test_the_check_leaves_torchs_newer_precision_switch_alone(anfopt, model):
    conv = torch.backends.cudnn.conv
    before, conv.fp32_precision = conv.fp32_precision, "ieee"
    try:
        assert anfopt("optimize", model, "-o", "o.pt2").status == 0
        assert conv.fp32_precision == "ieee"
    finally:
        conv.fp32_precision = before
    assert anfopt("verify", model, "o.pt2").status == 0
    assert conv.fp32_precision == before
