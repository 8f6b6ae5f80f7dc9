"""The arithmetic that this machine can really do, which workloads are given as a share of."""

import timeit

import torch
from torch import nn

import anfopt
from anfopt.check.measure import matmul_rate
from anfopt.target import Target

_WIDTHS = (192, 256, 384)
"""Whole panels for every length of vector, with weights that stay in a core's cache."""

_LAYERS, _SIDE = 48, 48
"""So many layers that the call's own cost and its two changes of layout are lost among them."""


def peak_rate(device: str = "cpu") -> float:
    """The float32 FLOP/s of the fastest matrix kernel that anfopt runs there."""
    if Target(device).has_own_memory:
        return matmul_rate(device)
    return max(map(_product_rate, _WIDTHS))


def _product_rate(width: int) -> float:
    layer, x = nn.Conv2d(width, width, 1, bias=False), torch.randn(1, width, _SIDE, _SIDE)
    nn.init.orthogonal_(layer.weight)  # numbers neither overflow nor become slow subnormal ones
    chain = nn.Sequential(*[layer] * _LAYERS).requires_grad_(False)
    module = anfopt.to_module(anfopt.from_torch(chain, (x,)))
    seconds = min(timeit.repeat(lambda: module(x), number=1, repeat=5))
    return 2 * _LAYERS * width * x.numel() / seconds
