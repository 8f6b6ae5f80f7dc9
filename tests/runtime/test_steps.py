"""Streamed models that are wide enough for the native kernels, their pieces and the arena."""

import collections

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import anfopt
from anfopt.check.compare import relative_error
from anfopt.runtime.cpu.native.abi import Kind
from anfopt.runtime.cpu.native.batch import Batch
from anfopt.testing import assert_equivalent, graphs, strategies

WIDTH = 16


class Net(nn.Module):
    """Each layer reads one or two earlier values, so lifetimes overlap in every way."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers
        self.modules_ = nn.ModuleList(MAKERS[kind][0]() for kind, _, _ in layers)

    def forward(self, x):
        values = [x]
        for (kind, a, b), module in zip(self.layers, self.modules_, strict=True):
            first, second = (values[-1 - back % len(values)] for back in (a, b))
            values.append(MAKERS[kind][1](module, first, second))
        return values[-1], values[len(values) // 2] * 2


def conv(kernel, inputs=WIDTH, **options):
    return lambda: nn.Conv2d(inputs, WIDTH, kernel, padding="same", **options)


def batch_norm():
    norm = nn.BatchNorm2d(WIDTH)
    for vector in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
        vector.data.uniform_(0.5, 1.5)
    return norm


MAKERS = {
    "conv": (conv(3), lambda m, a, b: m(a)),
    "residual": (conv(3), lambda m, a, b: F.relu(m(a) + b)),
    "late residual": (conv(1), lambda m, a, b: m(a) + b.tanh()),
    "depthwise": (conv(3, groups=WIDTH), lambda m, a, b: F.relu6(m(a))),
    "dilated": (conv(3, dilation=2), lambda m, a, b: F.leaky_relu(m(a), 0.1)),
    "joined": (conv(3, 2 * WIDTH), lambda m, a, b: m(torch.cat([a, b], 1))),
    "joined early": (
        conv(1, 2 * WIDTH),
        lambda m, a, b: (lambda c, t: m(c) * t)(torch.cat([a, b], 1), a.sigmoid()),
    ),
    "swapped": (nn.Identity, lambda m, a, b: torch.cat([a[:, 5:], b[:, :5]], 1)),
    "pool": (lambda: nn.MaxPool2d(3, 1, 1), lambda m, a, b: m(a)),
    "down and up": (
        lambda: nn.ConvTranspose2d(WIDTH, WIDTH, 4, 2, 1),
        lambda m, a, b: m(F.max_pool2d(a, 2)),
    ),
    "norm": (lambda: nn.GroupNorm(4, WIDTH), lambda m, a, b: F.silu(m(a))),
    "norm and add": (lambda: nn.GroupNorm(2, WIDTH), lambda m, a, b: m(a) + b),
    "batch norm": (batch_norm, lambda m, a, b: F.relu(m(torch.cat([a[:, 5:], b[:, :5]], 1)))),
    "bilinear": (
        lambda: nn.Upsample(None, 2, "bilinear"),
        lambda m, a, b: m(F.avg_pool2d(a, 2)) + b,
    ),
    "nearest": (lambda: nn.Upsample(None, 2), lambda m, a, b: m(F.max_pool2d(a, 2))),
    "shuffled": (
        lambda: nn.Conv2d(WIDTH, 4 * WIDTH, 2, 2),
        lambda m, a, b: F.pixel_shuffle(m(a), 2) + b,
    ),
    "channel gate": (conv(1), lambda m, a, b: a * m(a.mean((2, 3), keepdim=True)).sigmoid() + b),
    "far": (conv(3, dilation=5), lambda m, a, b: F.elu(m(a)) + b),
    "padded": (lambda: nn.MaxPool2d(3, 1), lambda m, a, b: m(F.pad(a, (2, 0, 0, 2)))),
    "channel shuffle": (lambda: nn.ChannelShuffle(4), lambda m, a, b: m(a) + b),
    "prelu": (lambda: nn.PReLU(WIDTH), lambda m, a, b: m(a)),
    "sum": (nn.Identity, lambda m, a, b: a + b),
    "gate": (nn.Identity, lambda m, a, b: a.sigmoid() * b),
}
backs = st.sampled_from([0, 0, 0, 1, 2, 3])
nets = st.lists(st.tuples(st.sampled_from(list(MAKERS)), backs, backs), min_size=2, max_size=9)
tiles = st.sampled_from([{"H": 2}, {"H": 4}, {"H": 6}, {"W": 4}, {"H": 4, "W": 10}])


def streamed(module, x, **region):
    graph = anfopt.from_torch(module.eval().requires_grad_(False), (x,))
    return anfopt.to_module(anfopt.optimize(graph, strategy={"regions": [region]}).graph)


def steady_step(tuned):
    (loop,) = (i.function for i in tuned.program.instructions if i.label == "Loop")
    return loop.bodies[max(loop.loop.stages, key=lambda stage: stage.count).body].program


def kinds(program):
    batches = (i.function for i in program.instructions if isinstance(i.function, Batch))
    return collections.Counter(each.geometry.kind for b in batches for each in b.launches)


@given(nets, tiles, st.integers(1, 2))
def test_streamed_nets_give_the_same_answer_on_every_call(layers, tile, batch):
    torch.manual_seed(0)
    module, x = Net([("conv", 0, 0), *layers]), torch.randn(batch, WIDTH, 36, 20)
    tuned = streamed(module, x, tile=tile)
    first, second = tuned(x), tuned(x + 1)
    for got, want in zip((*first, *second), (*module(x), *module(x + 1)), strict=True):
        assert relative_error(got, want) < 2e-5


@settings(max_examples=2 * settings().max_examples)
@given(graphs(dtypes=[torch.float32], min_layers=2, wide=True), st.data())
def test_wide_random_graphs_keep_their_answer(graph, data):
    for each in (graph, anfopt.optimize(graph, strategy=data.draw(strategies(graph))).graph):
        module = anfopt.to_module(each)
        assert_equivalent(graph, lambda *inputs, module=module: module.run_flat(inputs))


@pytest.mark.parametrize("shuffle", [nn.PixelShuffle(2), nn.PixelUnshuffle(2)])
def test_a_volume_of_a_native_kernel_is_shuffled(shuffle):
    module, x = nn.Sequential(nn.Conv3d(3, WIDTH, 1), shuffle), torch.randn(1, 3, 8, 12, 12)
    tuned = anfopt.to_module(anfopt.from_torch(module.eval(), (x,)))
    assert relative_error(tuned(x), module(x)) < 1e-5


CHAIN = [("conv", 0, 0), ("residual", 0, 0), ("depthwise", 0, 0), ("joined", 0, 2)]


def test_a_steady_step_copies_only_the_rows_that_it_keeps():
    step = steady_step(streamed(Net(CHAIN), torch.randn(1, WIDTH, 96, 48), tile={"H": 8}))
    batches = [i.function for i in step.instructions if isinstance(i.function, Batch)]
    copies = [k.result.shape for b in batches for k in b.launches if k.geometry.kind is Kind.COPY]
    assert kinds(step)[Kind.WINOGRAD] == 3 and step.arena_bytes
    assert copies and all(rows < 8 for _, channels, rows, _ in copies if channels > WIDTH)
    assert not any(i.label == "Pad" for i in step.instructions)


def test_rows_that_wait_for_several_steps_are_kept_by_the_same_call():
    layers = [("conv", 0, 0)] * 6 + [("residual", 0, 5)]
    step = steady_step(streamed(Net(layers), torch.randn(1, WIDTH, 96, 48), tile={"H": 2}))
    assert sum(isinstance(i.function, Batch) for i in step.instructions) == 1


@pytest.mark.parametrize(
    ("kernels", "used"),
    [
        ("auto", {Kind.WINOGRAD, Kind.DEPTHWISE}),
        ("direct", {Kind.DIRECT, Kind.DEPTHWISE}),
        ("library", set()),
    ],
)
def test_a_region_picks_its_kernels(kernels, used):
    module, x = Net(CHAIN), torch.randn(1, WIDTH, 96, 48)
    tuned = streamed(module, x, tile={"H": 8}, kernels=kernels)
    assert set(kinds(steady_step(tuned))) - {Kind.COPY, Kind.ELEMENTWISE} == used
    assert relative_error(tuned(x)[0], module(x)[0]) < 1e-5


@pytest.mark.parametrize("value", [1e20, -9.97e36])
def test_a_mark_for_missing_data_spoils_only_the_windows_that_hold_it(value):
    module, x = Net(CHAIN[:1]), torch.randn(1, WIDTH, 96, 48)
    tuned = streamed(module, x, tile={"H": 8})
    x[0, 3, 41, 21] = value
    torch.testing.assert_close(tuned(x), module(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_nan_spreads_no_further_than_under_torch(value):
    module, x = Net(CHAIN), torch.randn(1, WIDTH, 96, 48)
    tuned = streamed(module, x, tile={"H": 8})
    x[0, 3, 41, 21] = value
    torch.testing.assert_close(tuned(x), module(x), equal_nan=True, rtol=1e-4, atol=1e-4)
