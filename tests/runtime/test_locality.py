"""Missing data, zeros, NaNs and infinities move only the outputs that they reach under torch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anfopt
from anfopt.ir import AbstractTensor, CNode, FuncGraph, Parameter
from anfopt.ops import Attention
from anfopt.runtime import TunedModule
from anfopt.runtime.cpu.native import convolution
from anfopt.testing import assert_local


@pytest.fixture(params=["auto", "library"], autouse=True)
def kernels(request, monkeypatch):
    monkeypatch.setenv("ANFOPT_KERNELS", request.param)
    torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self, body, *layers):
        super().__init__()
        self.body, self.layers = body, nn.ModuleList(layers)

    def forward(self, x):
        return self.body(x, *self.layers)


def conv(inputs, outputs, weight=None, **options):
    layer = nn.Conv2d(inputs, outputs, 3, **{"padding": 1} | options)
    if weight is not None:
        layer.weight.data[:] = weight
    return layer


def tuned(module, x, rows=10):
    """The module as it runs whole, and in strips."""
    graph = anfopt.from_torch(module.eval().requires_grad_(False), (x,))
    strips = anfopt.optimize(graph, strategy={"regions": [{"tile": {"H": rows}}]}).graph
    return [anfopt.to_module(each) for each in (anfopt.optimize(graph).graph, strips)]


def assert_as_torch(module, x, **tolerances):
    for fast in tuned(module, x):
        torch.testing.assert_close(fast(x), module(x), equal_nan=True, **tolerances)


def patch_among_zeros(patch):
    x = torch.zeros(1, 16, 128, 128)
    x[..., 41:78, 50:87] = patch
    return x


@pytest.mark.parametrize("mark", [-9999, -32768, -1e6, -3.4e38])
def test_a_border_of_missing_data_moves_no_pixel_out_of_its_reach(mark):
    module, x = nn.Sequential(conv(3, 32), nn.ReLU(), conv(32, 32)), torch.rand(1, 3, 64, 128)
    x[..., :37] = mark
    for fast in tuned(module, x):
        got, want = fast(x)[..., 39:], module(x)[..., 39:]
        assert (got - want).abs().max() < 1e-5 * want.abs().max()


def test_missing_data_does_not_hide_behind_a_channel_in_other_units():
    module, x = conv(16, 16), torch.rand(1, 16, 64, 64)
    module.weight.data[:, 0] /= 1e5
    x[:, 0] *= 1e5
    x[:, 1:, :, :37] = -9999
    for fast in tuned(module, x):
        got, want = fast(x)[..., 38:], module(x)[..., 38:]
        assert (got - want).abs().max() < 1e-5 * want.abs().max()


@pytest.mark.parametrize("size", [1, 1e-24, 1e24])
def test_zeros_stay_zeros(size):
    module = Model(lambda x, layer: F.normalize(layer(x) / size), conv(16, 16, bias=False))
    assert_as_torch(module, patch_among_zeros(size * torch.randn(16, 37, 37)), rtol=0, atol=1e-4)


def test_a_window_of_zeros_gives_what_torch_gives_through_a_folded_norm():
    module, x = nn.Sequential(conv(16, 16), nn.BatchNorm2d(16)), patch_among_zeros(1.0)
    for vector in (module[1].weight, module[1].bias, module[1].running_mean, module[1].running_var):
        vector.data.uniform_(0.5, 2)
    for fast in tuned(module, x):
        assert torch.equal(fast(x)[..., :49], module(x)[..., :49])


def test_a_filter_that_reads_one_channel_keeps_that_channel_s_zeros():
    blur = conv(16, 16, torch.eye(16)[..., None, None] * torch.rand(3, 3), bias=False)
    x = patch_among_zeros(1.0)
    x[:, 1:] = torch.randn(15, 128, 128)
    assert_as_torch(Model(lambda x, blur: blur(x)[:, 0] == 0, blur), x)


@pytest.mark.parametrize(
    "body",
    [
        lambda x, box: box(x) > 0,
        lambda x, box: box((x > 0).float()) == 144,
        lambda x, box: box((x > 0).float()) / 144 == 1,
        lambda x, box: box(x * x).sqrt(),
    ],
)
def test_box_sums_are_exact(body):
    x = patch_among_zeros(torch.rand(16, 37, 37) + 0.1)
    assert_as_torch(Model(body, conv(16, 16, 1, bias=False)), x)


def ratio(x):
    a, b = x.chunk(2, 1)
    return (a - b) / (a + b)


@pytest.mark.parametrize(
    ("layers", "count"),
    [
        (lambda: [conv(4, 32), conv(32, 32), conv(32, 2)], 98),
        (lambda: [conv(4, 8, groups=2), nn.ReLU()], 36),
        (lambda: [nn.ConvTranspose2d(4, 16, 3, 2), nn.ReLU6()], 144),
        (lambda: [nn.ConvTranspose2d(4, 2, (2, 5), (3, 2)), nn.Hardsigmoid()], 20),
        (lambda: [nn.Upsample(scale_factor=2), conv(4, 16), nn.LeakyReLU(0.0)], 256),
    ],
)
def test_a_nan_that_the_model_makes_lands_where_torch_puts_it(layers, count):
    module = Model(lambda x, rest: rest(ratio(x)), nn.Sequential(*layers()))
    x = torch.rand(1, 8, 64, 64) + 0.1
    x[0, ::4, 29, 30] = 0
    assert module(x).isnan().sum() == count
    assert_as_torch(module, x, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("inputs", "kernel"), [(3, 1), (3, 3), (48, 1), (32, 3), (64, 1)])
def test_a_nan_of_a_half_type_stays_in_its_windows(inputs, kernel, dtype):
    module, x = nn.Conv2d(inputs, 8, kernel).to(dtype), torch.randn(1, inputs, 40, 70).to(dtype)
    x[0, 0, 20, 36] = torch.nan
    want = F.conv2d(x.float(), module.weight.float(), module.bias.float())
    assert want.isnan().sum() == 8 * kernel**2
    for fast in tuned(module, x):
        torch.testing.assert_close(fast(x).float(), want, equal_nan=True, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("channels", [2, 16])
@pytest.mark.parametrize("corners", [True, False])
@pytest.mark.parametrize(("mode", "scale"), [("bilinear", 2), ("bilinear", (1, 3)), ("bicubic", 2)])
def test_resizing_keeps_infinities_and_nans_where_torch_does(mode, scale, corners, channels):
    module = nn.Upsample(scale_factor=scale, mode=mode, align_corners=corners)
    x = torch.randn(1, channels, 24, 20)
    x[0, 0, 10, 7] = x[0, 0, 23, 19] = torch.inf
    x[0, 1, 1, 1] = x[0, 1, 15, 9] = torch.nan
    assert_as_torch(module, x, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_spoils_only_its_own_channel(value):
    module, x = nn.Sequential(conv(16, 16, padding=0), nn.ReLU()), torch.randn(1, 16, 40, 40)
    module[0].weight.data[3, 5, 0, 1] = value
    assert_as_torch(module, x, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("queries", "keys", "causal"), [(40, 12, None), (3, 40, 0)])
def test_attention_over_a_few_keys_keeps_a_nan(queries, keys, causal):
    q, k, v = (torch.randn(2, rows, 4) for rows in (queries, keys, keys))
    q[0, 1, 2] = k[1] = torch.nan
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        want = F.scaled_dot_product_attention(q, k, v, is_causal=causal == 0)
    assert want[0, 1].isnan().all()
    torch.testing.assert_close(Attention(causal=causal).lower(q, k, v), want, equal_nan=True)


def test_a_strip_of_causal_attention_does_not_see_a_later_key():
    q, k, v = torch.randn(3, 1, 2, 600, 8)
    k[0, 0, 50], v[0, 1, 550] = torch.nan, torch.nan
    inputs = [q[:, :, 40:60], k, v]
    parameters = [Parameter(n, AbstractTensor.of(x)) for n, x in zip("qkv", inputs, strict=True)]
    strip = TunedModule(FuncGraph("strip", parameters, CNode(Attention(causal=40), parameters)))
    want = F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, :, 40:60]
    assert want.isnan().sum() == 10 * 8
    torch.testing.assert_close(strip.run_flat(inputs), [want], equal_nan=True)


def test_a_nan_costs_no_memory_and_packs_no_weights(monkeypatch):
    module = nn.Sequential(*(conv(512, 512) for _ in range(8))).eval().requires_grad_(False)
    x = torch.randn(1, 512, 12, 16)
    fast = anfopt.to_module(
        anfopt.optimize(anfopt.from_torch(module, (x,)), max_memory="32MiB").graph
    )
    monkeypatch.delattr(convolution.Convolution, "_packed")

    def allocated():
        with torch.profiler.profile(profile_memory=True) as profile:
            y = fast(x)
        return y, sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    _, usual = allocated()
    x[0, 7, 0, 0] = torch.nan
    y, needed = allocated()
    assert 0 < needed <= usual < 32 << 20
    assert torch.equal(y.isnan(), module(x).isnan())


@pytest.mark.parametrize(
    "fault",
    [
        lambda x, y: y.nan_to_num(),
        lambda x, y: y + 0 * x.roll(1, 2),
        lambda x, y: y + 1e-7 * x.nan_to_num(0, 0, 0).roll(1, 2),
        lambda x, y: y + 1e-9,
    ],
    ids=["lost", "spread", "moved", "noise"],
)
@pytest.mark.parametrize("kernels", ["auto"], indirect=True)
def test_the_assertion_notices_errors_that_are_not_local(fault):
    module, x = conv(4, 4, bias=False), torch.randn(1, 4, 24, 24)
    graph = anfopt.from_torch(module.eval(), (x,))
    assert_local(graph, module)
    with pytest.raises(AssertionError, match="are wrong"):
        assert_local(graph, lambda x: fault(x, module(x)))
