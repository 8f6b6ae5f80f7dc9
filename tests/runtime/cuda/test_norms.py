"""The kernels for norms against torch: on a GPU, or in test_triton.py's run of the interpreter."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import anfopt
from anfopt.analysis.norms import norm_kernels
from anfopt.analysis.storage import Storage
from anfopt.check.compare import relative_error, tolerance
from anfopt.ir import AbstractTensor, CNode, FuncGraph, Parameter, graph_of
from anfopt.ops import Loop, Moments
from anfopt.ops.formulas import FLOATS
from anfopt.runtime.cuda import normcode, norms

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda:0"
pytestmark = pytest.mark.usefixtures("interpreter") if INTERPRETED else pytest.mark.cuda


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """With tiles so small that these tensors take several parts, of several steps."""
    found, launch = [], norms.launch
    torch.manual_seed(0)
    if INTERPRETED:
        monkeypatch.setattr(normcode, "_TILE", 256)
    monkeypatch.setattr(normcode, "_STEPS", 2 if INTERPRETED else 1)
    monkeypatch.setattr(norms, "launch", lambda s, *args: found.append(s) or launch(s, *args))
    return found


class Gated(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.7 * x)


class Shared(nn.Module):
    def forward(self, x):
        return x.relu().flip(2) + x


def normed(groups, channels, activation, dtype=torch.float32):
    model = nn.Sequential(nn.GroupNorm(groups, channels), activation)
    for weight in model.parameters():
        nn.init.normal_(weight, 0.5)
    return model.eval().requires_grad_(False).to(dtype)


def laid(x, layout):
    """`x` on the device. A window is part of a larger tensor."""
    x = x.to(DEVICE)
    inner = x
    if "window" in layout:
        inner = x.new_full([*x.shape[:2], *(n + 3 for n in x.shape[2:])], torch.nan)
    if "last" in layout:
        inner = inner.movedim(1, -1).contiguous().movedim(-1, 1)
    return inner[(..., *map(slice, x.shape[2:]))].copy_(x)


def assert_same(got, want):
    assert relative_error(got.cpu(), want) <= tolerance(want.dtype)


@pytest.mark.parametrize("layout", ["first window", "last", "last window"])
@pytest.mark.parametrize(
    ("shape", "groups", "activation", "dtype"),
    [
        ((1, 8, 33, 35), 2, nn.SiLU(), torch.bfloat16),
        ((2, 40, 9, 7), 1, Gated(), torch.float32),
        ((2, 3, 5, 6, 7), 3, nn.PReLU(3), torch.float16),
        ((3, 6, 131), 2, nn.LeakyReLU(0.1), torch.float64),
    ],
)
def test_a_whole_norm_and_its_activation_take_two_launches(
    launches, layout, shape, groups, activation, dtype
):
    model, x = normed(groups, shape[1], activation, dtype), (torch.randn(shape) + 3).to(dtype)
    graph = anfopt.from_torch(model, (x,))
    module = anfopt.to_module(graph, DEVICE)
    for _ in range(2):  # the first call must leave the counters as it found them
        assert_same(module(laid(x, layout)), model(x))
    (kernel,) = norm_kernels(Storage(graph))
    assert kernel.result is graph.outputs[0]
    assert len(launches) == 2 * kernel.launches == 4


@pytest.mark.parametrize(("dtype", "axis"), list(zip(FLOATS, "HWHW", strict=True)))
def test_streamed_norms(launches, dtype, axis):
    model = nn.Sequential(nn.MaxPool2d(2, 1), normed(2, 4, nn.SiLU(), dtype), nn.MaxPool2d(2, 1))
    x = (torch.randn(2, 4, 21, 21) + torch.arange(21) / 4).to(dtype)
    strategy = {"regions": [{"tile": {axis: 8}}]}
    result = anfopt.optimize(anfopt.from_torch(model, (x,)), strategy=strategy, device=DEVICE)
    assert_same(anfopt.to_module(result.graph, DEVICE)(laid(x, "last")), model(x))
    planned = list(kernels_of_a_call(result.graph))
    kinds = {(each.node.type_name, len(each.activation)) for each in planned}
    assert kinds == {("Moments", 0), ("MergeMoments", 0), ("NormTerms", 0), ("Normalize", 1)}
    assert len(launches) == len(planned)


def kernels_of_a_call(graph):
    yield from norm_kernels(Storage(graph))
    for node in graph.cnodes():
        for stage in node.callee.stages if isinstance(node.callee, Loop) else ():
            yield from list(kernels_of_a_call(graph_of(node.args[stage.body]))) * stage.count


def test_a_norm_that_others_read_stays_apart_from_its_activation():
    model, x = normed(2, 4, Shared()), torch.randn(1, 4, 5, 6)
    assert_same(anfopt.to_module(anfopt.from_torch(model, (x,)), DEVICE)(x.to(DEVICE)), model(x))


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("axes", [(2, 3), (0, 3), (0, 1, 2, 3)])
def test_moments_of_data_far_from_zero(layout, axes):
    x = torch.randn(2, 3, 17, 41) + 1000
    source = Parameter("x", AbstractTensor.of(x))
    graph = FuncGraph("moments", [source], CNode(Moments(axes), [source]))
    (got,) = anfopt.to_module(graph, DEVICE).run_flat([laid(x, layout)])
    want = Moments(axes).lower(x.double()).float()
    for column, limit in enumerate((0, 2e-7, 1e-4)):
        assert relative_error(got[..., column].cpu(), want[..., column]) <= limit


@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_nan_stays_in_its_group_and_zeros_give_the_bias(layout):
    model, x = normed(4, 8, nn.ReLU()), torch.randn(2, 8, 12, 12)
    x[0, 1, 11, 11], x[1, 2, 0, 0], x[1, 6:] = torch.nan, torch.inf, 0
    got = anfopt.to_module(anfopt.from_torch(model, (x,)), DEVICE)(laid(x, layout)).cpu()
    assert_same(got, model(x))
    assert torch.equal(got[1, 6:], model(x)[1, 6:])


def test_library_kernels_are_torchs(launches, monkeypatch):
    monkeypatch.setenv("ANFOPT_KERNELS", "library")
    model, x = normed(2, 4, nn.SiLU()), torch.randn(1, 4, 5, 6)
    assert_same(anfopt.to_module(anfopt.from_torch(model, (x,)), DEVICE)(x.to(DEVICE)), model(x))
    assert not launches


@pytest.mark.cuda
def test_streams_do_not_share_counters():
    model = normed(32, 128, nn.SiLU())
    inputs = [torch.randn(1, 128, 256, 256) * scale for scale in (1, 5)]
    module = anfopt.to_module(anfopt.from_torch(model, (inputs[0],)), DEVICE)

    def repeat(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            placed = laid(x, "last")
            first, *others = (module(placed) for _ in range(20))
            assert all(torch.equal(first, other) for other in others)
            assert_same(first, model(x))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(repeat, inputs))


@pytest.mark.cuda
@pytest.mark.parametrize("layout", ["first", "last"])
def test_over_two_billion_elements(layout):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB on the GPU")
    model = normed(2, 32, nn.SiLU(), torch.bfloat16)
    rows = (torch.randn(1, 32, 8, 8200) + 1).bfloat16()
    x = laid(rows.to(DEVICE).repeat(1, 1, 1025, 1), layout)
    graph = anfopt.from_torch(model, (torch.empty(x.shape, dtype=x.dtype),))
    assert_same(anfopt.to_module(graph, DEVICE)(x)[:, :, -8:], model(rows))
