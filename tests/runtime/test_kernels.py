import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anfopt
from anfopt.check.compare import relative_error
from anfopt.runtime.cpu import onednn

needs_onednn = pytest.mark.skipif(
    not onednn.has_convolution_kernels(torch.float32), reason="no oneDNN"
)


@pytest.fixture(params=["auto", "library"], autouse=True)
def kernels(request, monkeypatch):
    monkeypatch.setenv("ANFOPT_KERNELS", request.param)


class Then(nn.Module):
    def __init__(self, conv, after):
        super().__init__()
        self.conv, self.after = conv, after

    def forward(self, x):
        return self.after(self.conv(x), x)


def called(module, x):
    """The torch operators that the tuned runtime calls, once its answer has been checked."""
    tuned, original = anfopt.to_module(anfopt.from_torch(module.eval(), (x,))), x.clone()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = tuned(x)
    assert torch.equal(x, original)
    assert got.is_contiguous()
    assert relative_error(got, module(x).detach()) < 1e-5
    return {event.key for event in profile.key_averages()}


EPILOGUES = {
    "relu": lambda y, x: F.relu(y),
    "relu6": lambda y, x: F.relu6(y),
    "hardtanh": lambda y, x: F.hardtanh(y, -0.5, 2.0),
    "leaky_relu": lambda y, x: F.leaky_relu(y, 0.3),
    "silu": lambda y, x: F.silu(y),
    "gelu": lambda y, x: F.gelu(y),
    "gelu.tanh": lambda y, x: F.gelu(y, approximate="tanh"),
    "hardswish": lambda y, x: F.hardswish(y),
    "hardsigmoid": lambda y, x: F.hardsigmoid(y),
    "sigmoid": lambda y, x: y.sigmoid(),
    "tanh": lambda y, x: y.tanh(),
    "add": lambda y, x: x + y,
    "relu.add": lambda y, x: F.relu(y + x),
}
LOSE_NANS = {"relu", "relu6", "hardtanh", "hardsigmoid"}


@needs_onednn
@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize("kernels", ["library"], indirect=True)
def test_the_private_kernel_applies_the_epilogue(name, dims):
    conv = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[dims - 1](8, 8, 3, padding=1)
    names = called(Then(conv, EPILOGUES[name]), 5 * torch.randn(2, 8, *[6] * dims))
    assert "mkldnn::_convolution_pointwise" in names
    fused = set(name.split(".")) - LOSE_NANS
    assert not {f"aten::{part}{suffix}" for part in fused for suffix in ("", "_")} & names


@needs_onednn
def test_batch_norm_and_padding_are_folded():
    module = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
    module[2].running_mean.normal_()
    names = called(module, torch.randn(1, 3, 8, 8))
    assert not [name for name in names if "batch_norm" in name or "pad" in name]


@pytest.mark.parametrize("size", [5, 70, 71])
@pytest.mark.parametrize("pads", [(0, 1), (1, 0), (2, 1), (0, 4), (3, 3)])
@pytest.mark.parametrize("stride", [1, 2])
def test_uneven_padding(size, pads, stride):
    module = nn.Sequential(nn.ZeroPad2d((*pads, *pads[::-1])), nn.Conv2d(2, 4, 3, stride))
    called(module, torch.randn(1, 2, size, size))


@pytest.mark.parametrize("width", [3, 4])
def test_a_half_type_with_a_stride_and_one_column(width):
    conv, x = nn.Conv2d(8, 16, 3, (1, 2), (1, 0)).eval(), torch.randn(1, 8, 7, width)
    want = conv(x).detach()
    graph = anfopt.from_torch(conv.bfloat16(), (x.bfloat16(),))
    assert relative_error(anfopt.to_module(graph)(x.bfloat16()).float(), want) < 2e-2


def test_a_value_that_is_still_needed_is_not_overwritten():
    def after(y, x):
        view = y[:, :, 1:]
        return torch.cat([y.exp(), view, y.transpose(2, 3).sin() * y, x.abs()], 2)

    called(Then(nn.Conv2d(4, 4, 1), after), torch.randn(1, 4, 6, 6))


@pytest.mark.parametrize("length", [8192, 9001])
@pytest.mark.parametrize(
    "module",
    [
        Then(nn.Conv1d(4, 4, 7, padding=9, dilation=3), lambda y, x: F.relu(x + y)),
        nn.Conv1d(4, 2, 5, stride=2, groups=2),
        nn.ConvTranspose1d(4, 2, 8, 4, 2),
        nn.ConvTranspose1d(4, 2, 2, 2, 5),
    ],
)
def test_long_audio(module, length):
    called(module, torch.randn(2, 4, length))


class Branches(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.body = body

    def forward(self, x):
        return self.body(self.a(x), x, self.b)


def activation_after_its_residual_is_spent(h, x, conv):
    y, gate = conv(x) + h, h.sigmoid()
    return y.relu() * gate


def activation_after_its_input_is_spent(h, x, conv):
    y, gate = conv(h), h.sigmoid()
    return y.relu() * gate


@pytest.mark.parametrize(
    "body",
    [
        lambda h, x, conv: conv(h) + h.sigmoid(),
        lambda h, x, conv: conv(h.transpose(2, 3)) + h.sigmoid(),
        activation_after_its_residual_is_spent,
        activation_after_its_input_is_spent,
    ],
)
def test_a_fused_convolution_reads_its_operands_before_they_are_overwritten(body):
    called(Branches(body), torch.randn(1, 4, 6, 6))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("strategy", [{}, {"regions": [{"tile": {"H": 4}}]}])
def test_nans_and_infinities_land_where_torch_puts_them(strategy, value):
    class Each(nn.ModuleList):
        def forward(self, x):
            return [layer(x) for layer in self]

    torch.manual_seed(0)
    layers = [Then(nn.Conv2d(4, 4, 3, padding=1), after) for after in EPILOGUES.values()]
    module, x = Each([*layers, nn.ConvTranspose2d(4, 4, 3, 2)]).eval(), torch.randn(1, 4, 12, 8)
    graph = anfopt.optimize(anfopt.from_torch(module, (x,)), strategy=strategy).graph
    x[0, 1, 5, 5] = value
    with torch.no_grad():
        got, want = anfopt.to_module(graph)(x), module(x)
    for name, a, b in zip([*EPILOGUES, "transposed"], got, want, strict=True):
        if name == "gelu":  # torch's own makes a NaN of an infinity on some processors
            a, b = (y.masked_fill(y.isinf(), torch.nan) for y in (a, b))
        torch.testing.assert_close(a, b, equal_nan=True)


@needs_onednn
@pytest.mark.parametrize("shape", [(1, 1, 9), (2, 1, 5, 6), (1, 4, 1, 1), (1, 1, 3, 4, 5)])
@pytest.mark.parametrize("kernels", ["library"], indirect=True)
def test_a_residual_of_one_channel_or_one_position_is_added_apart(shape):
    conv = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(shape) - 3](shape[1], shape[1], 3, padding=1)
    assert {"aten::add", "aten::add_"} & called(Then(conv, EPILOGUES["add"]), torch.randn(shape))
