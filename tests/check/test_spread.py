"""A GPU's TF32 is the source's own rounding, where torch's settings allow it."""

import copy

import pytest
import torch
from torch import nn

import anfopt
from anfopt import cli
from anfopt.check.engines import graph_runner
from anfopt.check.reference import Reference
from anfopt.check.running import Source, outputs_of
from anfopt.check.samples import Sample


def stack():
    torch.manual_seed(0)
    layers = [nn.Conv2d(16, 32, 3, padding=1), nn.SiLU(), nn.Conv2d(32, 16, 3, padding=1)]
    return nn.Sequential(*layers).eval().requires_grad_(False), torch.randn(1, 16, 48, 40)


def judged(model, x, got, device):
    graph = anfopt.from_torch(model, (x,))
    source = Source(graph, "the source", graph_runner(graph), devices=frozenset({device}))
    return Reference(source, Sample("x", [x])).judge([got], "it").outputs[0]


def with_ten_bits(model, x):
    """Float16 has as many as TF32."""
    model = copy.deepcopy(model)
    for layer in model.modules():
        if hasattr(layer, "weight"):
            layer.weight.copy_(layer.weight.half())
            layer.register_forward_pre_hook(lambda _, args: args[0].half().float())
    return model(x)


def test_convolutions_may_round_on_a_gpu_unless_that_is_turned_off(monkeypatch):
    model, x = stack()
    got = with_ten_bits(model, x)
    output = judged(model, x, got, "cuda:1")
    assert (output.ok, output.rule) == (True, "spread")
    assert output.spread == pytest.approx(output.error, rel=0.1)
    assert not judged(model, x, got * 1.003, "cuda:1").ok
    assert not judged(model, x, got, "cpu").ok
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert not judged(model, x, got, "cuda:1").ok


def test_matrix_products_may_round_only_when_that_is_turned_on():
    torch.manual_seed(0)
    model, x = nn.Linear(32, 32).requires_grad_(False), torch.randn(64, 32)
    assert not judged(model, x, with_ten_bits(model, x), "cuda:0").ok
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert judged(model, x, with_ten_bits(model, x), "cuda:0").ok
    finally:
        matmul.fp32_precision = previous


def test_a_check_runs_under_the_users_settings():
    assert outputs_of(lambda _: [torch.backends.cudnn.conv.fp32_precision], []) == ["tf32"]


@pytest.mark.cuda
def test_a_gpu_rounds_no_more_than_is_allowed_for():
    model, x = stack()
    got = copy.deepcopy(model).cuda()(x.cuda()).cpu()
    assert judged(model, x, got, "cuda:0").ok


@pytest.mark.cuda
@pytest.mark.parametrize("flags", [[], ["--tune"]])
def test_a_split_model_passes_its_check_on_a_gpu(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    model, x = stack()[0], torch.randn(1, 16, 768, 512)
    torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    plan = ["--device", "cuda:0", "--max-memory", "112MiB", *flags]
    assert cli.main(["optimize", "model.pt2", "-o", "out.pt2", *plan]) == 0
