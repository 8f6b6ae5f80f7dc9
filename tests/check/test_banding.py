import pytest
import torch
from torch import nn

import anfopt
from anfopt.analysis.memory import peak_memory
from anfopt.check.banding import in_bands
from anfopt.check.engines import graph_runner
from anfopt.demo import demo_model
from anfopt.ir import verify
from anfopt.target import PLAIN_TORCH


class Gated(nn.Module):
    """A whole-tensor operator in the middle, and a head with more channels than rows."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 4, 3, stride=2))
        self.head = nn.Sequential(nn.Conv2d(4, 64, 3), nn.ReLU(), nn.Conv2d(64, 200, 3, stride=8))

    def forward(self, x):
        y = self.body(x)
        return self.head(y * y.cumsum(2).sigmoid()), y.sum()


class Normed(nn.Module):
    """Statistics of tensors that are too large to hold."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 64, 3), nn.GroupNorm(4, 64), nn.SiLU())
        self.second = nn.Sequential(nn.Conv2d(64, 64, 3), nn.InstanceNorm2d(64), nn.ReLU())
        self.head = nn.Conv2d(64, 2, 3)

    def forward(self, x):
        y = self.second(self.first(x + torch.linspace(-2, 2, x.shape[2])[:, None]))
        return self.head(y * y.mean((2, 3), keepdim=True).sigmoid())


@pytest.mark.parametrize("build", [demo_model, Gated, Normed])
def test_bands_give_the_same_answer_in_less_memory(build):
    module, x = build().eval().requires_grad_(False), torch.randn(1, 3, 404, 24)
    graph = anfopt.from_torch(module, (x,))
    banded = in_bands(graph, 7)
    verify(banded)
    want = module(x)
    got = graph_runner(banded)([x])
    torch.testing.assert_close(
        got, list(want) if isinstance(want, tuple) else [want], rtol=1e-4, atol=1e-4
    )
    assert peak_memory(banded, PLAIN_TORCH) < peak_memory(graph, PLAIN_TORCH) / 2
