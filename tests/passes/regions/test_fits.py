"""Kinds of model that plan at a quarter of their memory, and without much more work."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anfopt
from anfopt.analysis.memory import peak_memory, total_flops
from anfopt.check.compare import relative_error
from anfopt.errors import BudgetError
from anfopt.ir import to_text
from anfopt.ops import Loop, Refusal, Softmax
from anfopt.passes.regions import emit


def conv(inputs, outputs, kernel=3):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2)


class Layers(nn.ModuleList):
    """`forward` is a function of the input and the layers."""

    def __init__(self, function, *layers):
        super().__init__(layers)
        self.function = function

    def forward(self, x):
        return self.function(x, *self)


def assigned(x, stem, part, head):
    y = stem(x)
    y[:, :4] = part(y[:, :4])
    return head(y)


def resampled(x, stem, offsets, head):
    y = stem(x)
    grid = F.pixel_shuffle(offsets(y), 3).permute(0, 2, 3, 1)
    return head(F.grid_sample(y, grid, padding_mode="border", align_corners=False))


def filtered_by_frame(x, spread, filters, head):
    """A vocoder's convolution, whose filters change with each frame."""
    windows = F.pad(spread(x), (1, 1)).unfold(2, 34, 32).unfold(3, 3, 1)
    y = torch.einsum("bilsk,biokl->bols", windows, filters(x).unflatten(1, (8, 8, 3)))
    return head(y.flatten(2))


def by_frame_and_in_time(x, stem, norm, in_time, head):
    video = stem(x).transpose(0, 1)[None]
    return head((video + in_time(norm(video)))[0].transpose(0, 1))


def gated(x, narrow, wide, across):
    """A bottleneck, and channel attention by a convolution across the channels."""
    y = wide(narrow(x).relu())
    return x + y * across(y.mean((2, 3))[:, None]).sigmoid().view(1, -1, 1, 1).expand_as(y)


def standardized(x, layer):
    spread, mean = torch.std_mean(layer.weight, (1, 2, 3), keepdim=True)
    return F.conv2d(x, (layer.weight - mean) / spread, layer.bias, padding=1).relu()


def nested(x, *blocks):
    """U-Net++: each block reads all before it at its level, and one from the level below."""
    rest, rows = iter(blocks), [[], [], []]
    for depth in range(3):
        rows[depth].append(next(rest)(F.max_pool2d(rows[depth - 1][0], 2) if depth else x))
        for level in reversed(range(depth)):
            below = F.interpolate(rows[level + 1][-1], scale_factor=2)
            rows[level].append(next(rest)(torch.cat([*rows[level], below], 1)))
    return next(rest)(rows[0][-1])


def normed(inputs):
    return nn.Sequential(conv(inputs, 8), nn.InstanceNorm2d(8), nn.ReLU())


def vocoder():
    layers = nn.ConvTranspose1d(2, 8, 32, 32), nn.Conv1d(2, 192, 3, padding=1), nn.Conv1d(8, 1, 1)
    return Layers(filtered_by_frame, *layers)


def temporal_decoder():
    in_time = nn.Conv3d(16, 16, (3, 1, 1), padding=(1, 0, 0))
    return Layers(by_frame_and_in_time, conv(2, 16), nn.GroupNorm(4, 16), in_time, conv(16, 1))


def video_decoder():
    widths = (2, 16), (16, 16), (16, 1)
    first, second, last = (nn.Conv3d(*pair, 3, padding=1) for pair in widths)
    return nn.Sequential(first, nn.GroupNorm(4, 16), second, nn.GroupNorm(4, 16), last)


def attending_resnet():
    blocks = (
        Layers(gated, conv(32, 4, 1), conv(4, 32), nn.Conv1d(1, 1, 3, padding=1)) for _ in range(3)
    )
    return nn.Sequential(conv(2, 32), *blocks, conv(32, 1, 1))


def assigning():
    return Layers(assigned, conv(2, 16), conv(4, 4), conv(16, 1))


def upsampler():
    return Layers(resampled, conv(2, 8), conv(8, 18, 1), conv(8, 1))


def standardizing():
    return nn.Sequential(*(Layers(standardized, conv(*n)) for n in ((2, 32), (32, 32), (32, 1))))


def nested_unet():
    return Layers(nested, *map(normed, (2, 8, 16, 8, 16, 24)), conv(8, 1, 1))


MODELS = {
    assigning: ((1, 2, 96, 32), 1),
    upsampler: ((1, 2, 64, 32), 1.5),
    vocoder: ((1, 2, 128), 1),
    temporal_decoder: ((4, 2, 96, 24), 1.5),
    video_decoder: ((1, 2, 4, 128, 16), 2.2),
    attending_resnet: ((1, 2, 128, 32), 3),
    standardizing: ((1, 2, 96, 32), 1),
    nested_unet: ((1, 2, 192, 32), 2.5),
}
"""The shape of the input, and the most work that a plan may take, over the model's own."""


@pytest.mark.parametrize("make", MODELS)
def test_it_fits_a_quarter(make):
    torch.manual_seed(0)
    shape, work = MODELS[make]
    module, x = make().eval().requires_grad_(False), torch.randn(shape)
    graph = anfopt.from_torch(module, (x,))
    budget = peak_memory(graph) // 4
    result = anfopt.optimize(graph, max_memory=budget)
    assert peak_memory(result.graph) <= budget
    assert total_flops(result.graph) <= 1.01 * work * total_flops(graph)
    assert relative_error(anfopt.to_module(result.graph)(x), module(x)) < 1e-4
    if make in (
        temporal_decoder,
        video_decoder,
    ):  # a plan records that it does not stream by frames
        assert [region.axis for region in result.strategy.regions] == ["H"]
        again = anfopt.optimize(graph, strategy=result.strategy)
        assert to_text(again.graph) == to_text(result.graph)


def test_a_sweep_that_cannot_be_built_is_left_whole(monkeypatch):
    rule = Softmax.region

    def faulty(op, axis, lo, hi, *types):
        if not lo:
            raise Refusal("the first row is special")
        return rule(op, axis, lo, hi, *types)

    monkeypatch.setattr(Softmax, "region", faulty)
    module, x = nn.Sequential(conv(2, 8), nn.Softmax(1), conv(8, 1)), torch.randn(1, 2, 32, 8)
    graph = anfopt.from_torch(module.eval(), (x,))
    result = anfopt.optimize(graph, strategy={"regions": [{"tile": {"H": 4}}]})
    assert not any(isinstance(node.callee, Loop) for node in result.graph.cnodes())
    assert [d.detail for d in result.report.decisions] == ["the first row is special"]
    with pytest.raises(BudgetError, match="the first row is special"):
        anfopt.optimize(graph, max_memory=peak_memory(graph) // 2)


def test_steps_that_all_differ_are_few(monkeypatch):
    def enlarged(x):
        return F.interpolate(x, scale_factor=3, mode="bilinear", align_corners=True).amax(1)

    bodies, body = [], emit._body
    monkeypatch.setattr(emit, "_body", lambda *args: bodies.append(1) or body(*args))
    graph = anfopt.from_torch(Layers(enlarged), (torch.empty(1, 16, 256, 256),))
    with pytest.raises(BudgetError):  # the output alone is larger
        anfopt.optimize(graph, max_memory="2MiB")
    assert len(bodies) < 1000
