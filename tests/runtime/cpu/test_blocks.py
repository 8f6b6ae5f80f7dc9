"""Composites on the CPU."""

import functools
import math
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import anfopt
from anfopt.analysis.memory import peak_memory
from anfopt.check.compare import compare_outputs
from anfopt.ops.composite import BLOCK
from anfopt.ops.formulas import FLOATS
from anfopt.runtime.cpu import device, pages
from anfopt.runtime.cpu.blocks import BlockRunner
from anfopt.testing import assert_equivalent
from anfopt.testing.assertions import run_flat

from ..random_composites import fusible_graphs


@pytest.mark.parametrize("atomic", [False, True])
def test_random_composites(fused, monkeypatch, atomic):
    @given(fusible_graphs(), st.sampled_from([1, 3, 10, 40]))
    def check(case, parts):
        graph, inputs = case
        block = math.ceil(inputs[0].numel() / parts)
        monkeypatch.setattr(device, "BlockRunner", functools.partial(BlockRunner, block=block))
        before = [x.clone() for x in inputs]
        got = anfopt.to_module(fused(graph, atomic)).run_flat(inputs)
        assert not [str(c) for c in compare_outputs(got, run_flat(graph, inputs)) if not c.ok]
        assert all(map(torch.equal, inputs, before))

    check()


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_formula(fused, every_formula, dtype):
    graph, inputs = every_formula(dtype)
    assert_equivalent(graph, anfopt.to_module(fused(graph)), inputs[0])


class Allocations(TorchDispatchMode):
    """The most bytes that results of operators hold at once."""

    def __init__(self, given):
        super().__init__()
        self.live, self.peak = {x.untyped_storage().data_ptr(): 0 for x in given}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if storage.data_ptr() not in self.live:
                self.live[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage.data_ptr())
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def several(x):
    y = x.exp() + x.sin()
    return (y * y).sum(1, True).sqrt() * (y + 1).cumsum(1), (y.cos() * 2).amax(1)


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize(
    ("function", "share"), [(lambda x: (x * x + 1).sum(-1), 0.13), (several, 4.2)]
)
def test_the_memory_is_as_predicted(fused, monkeypatch, function, share, atomic):
    monkeypatch.setattr(pages, "_HUGE", math.inf)
    x = torch.rand(4, 2 * BLOCK)
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    graph = fused(anfopt.from_torch(model, (x,)), atomic)
    module = anfopt.to_module(graph)
    with Allocations([x]) as seen:
        module(x)
    assert seen.peak <= share * x.nbytes
    # Beyond the tensors, it counts the gaps that blocks leave in the heap.
    assert seen.peak <= peak_memory(graph) <= 1.25 * seen.peak + 16 * BLOCK
