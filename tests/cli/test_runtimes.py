import json
from pathlib import Path

import pytest
import torch


def test_a_budget_binds_plain_torch(anfopt, dynamic_model, net):
    plan = "--runtime", "plain", "--max-shape", "1x3x2000x20", "--max-memory", "1MiB"
    ran = anfopt("optimize", dynamic_model, "-o", "out.pt2", *plan, "--report", "r.json")
    assert ran.status == 0, ran.err
    assert "under plain torch, at" in ran.out and "on the tuned runtime, at" not in ran.out
    report = json.loads(Path("r.json").read_text())
    assert report["runtime"] == "plain"
    assert report["after"]["memory_plain"] <= 1 << 20 < report["before"]["memory_plain"]
    x = torch.randn(1, 3, 2345, 20)
    torch.testing.assert_close(torch.export.load("out.pt2").module()(x), net(x))
    assert anfopt("plan", dynamic_model, "-o", "p.yaml", *plan).status == 0
    assert "on plain." in Path("p.yaml").read_text()


@pytest.mark.parametrize(
    ("command", "output", "flags", "message"),
    [
        ("optimize", "m.anf", ["plain"], "plain torch cannot run m.anf; write a .pt2"),
        ("optimize", "m.onnx", ["plain"], "plain torch cannot run m.onnx; write a .pt2"),
        ("optimize", "m.pt2", ["onnxruntime"], "ONNX Runtime cannot run m.pt2; write a .onnx"),
        ("optimize", "m.pt2", ["plain", "--device", "cuda:0"], "on the CPU, not on cuda:0"),
        ("optimize", "m.pt2", ["tvm"], "'tvm' is not one of"),
        ("run", "y.npy", ["plain"], "`run` uses the tuned runtime"),
    ],
)
def test_a_runtime_that_cannot_run_the_result(anfopt, model, command, output, flags, message):
    ran = anfopt(command, model, "-o", output, "--runtime", *flags)
    assert ran.status and message in ran.err
    assert not Path(output).exists()
