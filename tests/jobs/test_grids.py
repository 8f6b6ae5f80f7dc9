"""A ramp through filters that average comes out as the positions of the output's pixels."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anfopt
from anfopt.jobs.grids import follow


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def box(k, count=1):
    return torch.full((count, 1, k, k), 1 / k**2)


def tent(*taps):
    return torch.outer(torch.tensor(taps), torch.tensor(taps))[None, None]


def shuffled(x):
    y = F.conv2d(x, box(3, 9), padding=1).view(1, 1, 3, 3, 48, 60)
    return y.permute(0, 1, 4, 2, 5, 3).reshape(1, 1, 144, 180)


CASES = {
    "valid": lambda x: F.conv2d(x, box(5)),
    "even kernel": lambda x: F.conv2d(x, box(2)),
    "strided": lambda x: F.conv2d(x, box(3), stride=2, padding=1),
    "dilated": lambda x: F.conv2d(x, box(3), stride=3, dilation=2),
    "pool": lambda x: F.avg_pool2d(x, 4),
    "transposed": lambda x: F.conv_transpose2d(x, tent(1.0, 1.0), stride=2),
    "odd transposed": lambda x: F.conv_transpose2d(x, tent(0.5, 1, 0.5), None, 2, 1, 1),
    "nearest": lambda x: F.interpolate(x, scale_factor=3),
    "bilinear": lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "corners": lambda x: F.interpolate(x, (77, 91), mode="bilinear", align_corners=True),
    "bicubic": lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"),
    "antialiased": lambda x: F.interpolate(x, scale_factor=0.5, mode="bilinear", antialias=True),
    "shuffle": lambda x: F.pixel_shuffle(F.conv2d(x, box(3, 4)), 2),
    "shuffle by hand": shuffled,
    "unshuffle": lambda x: F.pixel_unshuffle(x, 2).mean(1, keepdim=True),
    "pad and crop": lambda x: F.pad(x, (3, 0, 1, 5), "reflect")[..., 4::2, 1:-2],
    "circular": lambda x: F.conv2d(F.pad(x, (2, 2, 2, 2), "circular"), box(3)),
    "flip": lambda x: F.conv2d(x.flip(2), box(3)),
    "neighbours": lambda x: (x[..., 1:, :] + x[..., :-1, :]) / 2,
    "transpose": lambda x: F.avg_pool2d(x, (2, 3)).transpose(2, 3),
}


def places_of(graph):
    return follow(graph, {"x": (2, 3)})[graph.output][0]


@pytest.mark.parametrize("case", CASES)
def test_a_ramp_shows_the_grid(case, graph_of):
    net = Call(CASES[case])
    places = places_of(graph_of(net, 1, 1, 48, 60))
    assert sorted(place.axis for place in places.values()) == [2, 3]
    for axis, place in places.items():
        ramp = torch.meshgrid(torch.arange(48.0), torch.arange(60.0), indexing="ij")[place.axis - 2]
        y = net(ramp[None, None])[0, 0].movedim(axis - 2, 0)
        seen = y[:, y.shape[1] // 2].numpy()
        rows = np.arange(6) + len(seen) // 2 - 3
        error = seen[rows] - (place.step * rows + place.offset)
        assert abs(error.mean()) < 1e-3 and abs(error).max() < 0.5


def test_a_skip_connection_decides(graph_of):
    def net(x):
        return F.interpolate(F.conv2d(x, box(3), stride=2, padding=1), scale_factor=2) + x

    places = places_of(graph_of(Call(net), 1, 1, 8, 8))
    assert [(place.step, place.offset) for place in places.values()] == [(1, 0), (1, 0)]


def test_an_impulse_lands_where_the_grid_says_on_a_tiny_input(graph_of):
    net = Call(lambda x: F.conv2d(F.conv2d(x, box(7), stride=2, padding=3), box(7), padding=2))
    place = places_of(graph_of(net, 1, 1, 6, 6))[2]
    x = torch.zeros(1, 1, 64, 64)
    x[..., 32, 32] = 1
    weights = net(x).sum((0, 1, 3))
    centre = (weights * torch.arange(len(weights))).sum() / weights.sum()
    assert place.step * centre.item() + place.offset == pytest.approx(32)


def test_a_model_that_is_already_split_has_the_same_grid(graph_of):
    net = nn.Sequential(nn.Conv2d(1, 8, 5), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.Conv2d(8, 1, 3))
    graph = graph_of(Call(net), 1, 1, 400, 64)
    split = anfopt.optimize(graph, max_memory="300KiB").graph
    assert any(node.type_name == "Loop" for node in split.cnodes())
    assert [p[:4] for p in places_of(split).values()] == [("x", 2, 2, 5), ("x", 3, 2, 5)]
