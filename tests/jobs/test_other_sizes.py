"""A graph of one size does not show what the model's code worked out from that size."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anfopt
from anfopt.cli import main
from anfopt.errors import ModelError


class ToASize(nn.Conv2d):
    def forward(self, x):
        return F.interpolate(super().forward(x), size=(32, 32))


def test_another_size_is_refused(graph_of, tmp_path):
    """At export, that resize is a doubling."""
    graph, x = graph_of(ToASize(1, 1, 1), 1, 1, 16, 16), np.ones((1, 1, 24, 24), np.float32)
    with pytest.raises(ModelError, match=r"exported for .*16x16.*dynamic sizes.*--any-size"):
        anfopt.run(graph, x, "y.npy")
    assert not (tmp_path / "y.npy").exists()


def test_the_flag_lets_it_take_another(graph_of, same):
    net, x = nn.Conv2d(1, 2, 3), torch.randn(1, 1, 24, 31)
    anfopt.save(graph_of(net, 1, 1, 16, 16), "m.pt2")
    np.save("x.npy", x.numpy())
    command = ["run", "m.pt2", "--input", "x.npy", "-o", "y.npy"]
    assert main(command) == 2
    assert main([*command, "--any-size"]) == 0
    same(np.load("y.npy"), net(x))
    anfopt.run("m.pt2", "x.npy", "z.npy", any_size=True)
    same(np.load("z.npy"), net(x))
