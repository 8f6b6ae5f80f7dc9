"""Products and softmaxes over the positions of a map are gathered strip by strip."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anfopt
from anfopt import formats
from anfopt.ops import MatMul, Softmax
from anfopt.ops.gram import Gram
from anfopt.testing import assert_equivalent, assert_region_rule

X = torch.randn(1, 1, 512, 64, generator=torch.Generator().manual_seed(0))
MAP = 8 * X.nbytes


def between_channels(q, k, v):
    return (F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT * 50).softmax(-1) @ v


ATTENTIONS = {
    "between channels": between_channels,
    "in one operator": F.scaled_dot_product_attention,
    "linear": lambda q, k, v: (v @ k.softmax(-1).mT) @ q,
    "log softmax": lambda q, k, v: k.log_softmax(-1) + q + v,
}


class Attending(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.qkv, self.out, self.attention = (
            nn.Conv2d(1, 24, 3, 1, 1),
            nn.Conv2d(8, 1, 1),
            attention,
        )

    def forward(self, x):
        q, k, v = self.qkv(x).reshape(1, 6, 4, -1).chunk(3, 1)
        return self.out(self.attention(q, k, v).reshape(1, 8, *x.shape[2:]))


def test_it_is_cut_along_its_batch():
    assert assert_region_rule(Gram((2,), 2), [torch.randn(2, 3, 4, 5)]) == {2, 3, 4}


def test_half_types_are_summed_in_float32():
    sums = Gram((0,), 1).lower(torch.full((4096, 2), 8, dtype=torch.float16))
    assert sums.dtype == torch.float32 and sums.item() == 4096 * 64


@pytest.mark.parametrize("name", ATTENTIONS)
def test_no_map_is_whole(name, tmp_path):
    torch.manual_seed(0)
    module = Attending(ATTENTIONS[name]).eval()
    graph = anfopt.optimize(anfopt.from_torch(module, (X,)), max_memory=MAP).graph
    assert_equivalent(graph, module, [X])
    assert_equivalent(graph, anfopt.to_module(graph), [X])
    for file in ("m.onnx", "m.pt2") if name == "linear" else ():
        anfopt.save(graph, tmp_path / file)
        run = formats.source_runner(tmp_path / file)
        assert_equivalent(graph, lambda x, run=run: run([x]), [X])


def test_an_ordinary_attention_is_left_as_it_is():
    class Ordinary(nn.Module):
        def forward(self, x):
            return (x @ x.mT).softmax(-1) @ x

    nodes = anfopt.from_torch(Ordinary(), (torch.randn(1, 4096, 2),)).cnodes()
    long = [node for node in nodes if isinstance(node.callee, MatMul | Softmax)]
    assert len(long) == 3 and not any(node.callee.expand(node) for node in long)
