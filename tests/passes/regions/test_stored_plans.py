"""Plans that `anfopt plan` wrote while these operators ran whole, and so ended sweeps."""

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch import nn

import anfopt
from anfopt.ops import Loop
from anfopt.testing import assert_equivalent


def assigned(net, x, y):
    y[:, :2] = net.m(y[:, :2])
    return y


def sampled(net, x, y):
    return F.grid_sample(y, net.m(x).tanh().permute(0, 2, 3, 1), align_corners=False)


def rolled(net, x, y):
    return torch.roll(y, 3, 2) + y


PLANS = {
    assigned: "keep: [b, slice], sweeps: {b: {H: 16}, slice: none, m: {H: 16}, d: {H: 8}}",
    sampled: "sweeps: {b: {H: 16}, permute: none, d: {H: 16}}",
    rolled: "keep: [add], sweeps: {b: {H: 8}, border: none, border@2: {W: 1}, add: {H: 1}, d: {H: 2}}",  # noqa: E501
}


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.middle = middle
        widths = {"a": (2, 16), "b": (16, 4), "m": (2, 2), "c": (4, 16), "d": (16, 2)}
        for name, pair in widths.items():
            self.add_module(name, nn.Conv2d(*pair, 3, padding=1))

    def forward(self, x):
        return self.d(self.c(self.middle(self, x, self.b(self.a(x).relu()))).relu())


@pytest.mark.parametrize("middle", PLANS)
def test_it_is_still_followed(middle):
    graph = anfopt.from_torch(Net(middle).eval(), torch.zeros(1, 2, 32, 8))
    region = yaml.safe_load(f"{{barriers: recompute, {PLANS[middle]}}}")
    result = anfopt.optimize(graph, strategy={"regions": [region]})
    followed = result.strategy.regions[0].sweeps
    assert all(followed[name] == region["sweeps"][name] for name in "bd")
    assert sum(isinstance(node.callee, Loop) for node in result.graph.cnodes()) > 1
    assert_equivalent(graph, result.graph)
