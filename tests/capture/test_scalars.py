"""A layer that computes its padding from whole numbers in tensors, as audio codecs do."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anfopt
from anfopt.check.compare import relative_error
from anfopt.ops import Foreign


class Padded(nn.Conv1d):
    def __init__(self, inputs, outputs, stride):
        super().__init__(inputs, outputs, 2 * stride, stride)
        self.register_buffer("hop", torch.tensor(stride), persistent=False)
        self.before = torch.tensor(stride)

    def forward(self, x):
        length = x.shape[-1]
        after = torch.ceil(length / self.hop).long() * self.hop - length
        if length <= max(self.before, after):
            x = F.pad(x, (0, 8))
        return super().forward(F.pad(x, (self.before, after), "reflect"))


class Counting(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.count(self)
        return x + 1 if self.calls > 1 else x * 2


@pytest.fixture
def codec():
    torch.manual_seed(0)
    return nn.Sequential(Padded(1, 32, 2), nn.ELU(), Padded(32, 1, 5)).eval().requires_grad_(False)


def test_it_is_exported_with_fixed_sizes(codec):
    x, hop = torch.randn(1, 1, 203), codec[0].hop
    graph = anfopt.from_torch(codec, (x,))
    assert not [node for node in graph.cnodes() if isinstance(node.callee, Foreign)]
    assert relative_error(anfopt.to_module(graph)(x), codec(x)) < 1e-5
    assert codec[0].hop is hop and not codec._forward_hooks


def test_it_is_compiled_within_a_budget_and_follows_the_numbers(codec):
    fast = anfopt.compile(codec, max_memory="1MiB")  # the first layer makes 2.4 MiB
    for length, before in (40_003, 5), (40_003, 3), (3, 3):
        x = torch.randn(1, 1, length)
        codec[2].before.fill_(before)
        assert relative_error(fast(x), codec(x)) < 1e-5


@pytest.mark.parametrize(
    "count", [lambda m: m.calls.add_(1), lambda m: setattr(m, "calls", m.calls + 1)]
)
def test_a_number_that_changes_is_no_constant(count):
    module, x = Counting(count).eval(), torch.tensor([3.0])
    with pytest.raises(anfopt.errors.ModelError, match="cannot export"):
        anfopt.from_torch(module, (x,))
    fast = anfopt.compile(module)
    assert [fast(x).item() for _ in range(3)] == [6, 4, 4] and module.calls == 3
