"""A planned step of a random graph, against autograd on the whole of it."""

import random
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from anfopt.analysis.reserve import SEGMENT, library_bytes
from anfopt.errors import BudgetError
from anfopt.ir import FuncGraph, FuncGraphManager, Parameter, weight_of
from anfopt.ops import BatchNorm, evaluate
from anfopt.ops.loop import holds_loop
from anfopt.passes.training import Model, plan_step
from anfopt.runtime.training import Step, Tape
from anfopt.target import Target
from anfopt.testing.builder import Builder
from anfopt.testing.layers import LAYERS
from anfopt.testing.random_graphs import finished, grow, random_inputs


def drawn(seed):
    """A graph whose weights are arguments, their values, and the places of those that train."""
    dice = random.Random(seed)
    b = Builder(dice.randint)
    inputs = random_inputs(b, dice.randint(1, 3), torch.float64, tall=True)
    while len(b.tensors) < len(inputs) + 2:
        grow(b, list(LAYERS), dice.randint(2, 6))
    graph = finished(b, inputs)
    manager, generator = FuncGraphManager(graph), torch.Generator().manual_seed(seed)
    values = {p: torch.randn(p.tensor.sizes, generator=generator).double() for p in inputs}
    statistics = {x for n in graph.cnodes() if isinstance(n.callee, BatchNorm) for x in n.args[1:3]}
    for node in dict.fromkeys(x for n in graph.cnodes() for x in n.args if weight_of(x)):
        if node.tensor.dtype == torch.float64 and node not in statistics:
            manager.replace(node, new := Parameter(node.name, node.abstract))
            values[new] = weight_of(node).load()
    trained = frozenset(place for place in range(len(values)) if not place or dice.random() < 0.8)
    return FuncGraph("main", values, graph.output), list(values.values()), trained


def tight(model, target):
    """With a third of what it takes to split nothing, or else the least that will do. Beside the
    plan comes what it allows for tensors."""
    fixed = (SEGMENT + library_bytes(model.graph.cnodes(), target)) * target.has_own_memory
    try:
        plan = plan_step(model, target, fixed + (plan_step(model, target, None).peak - fixed) // 3)
    except BudgetError as error:
        plan = plan_step(model, target, error.smallest)
        assert plan.peak <= error.smallest
    return plan, plan.peak - fixed


class Counting(TorchDispatchMode):
    """The most bytes that torch's operators have made and that are alive at once."""

    def __init__(self, given):
        super().__init__()
        self.sizes = weakref.WeakKeyDictionary({x.untyped_storage(): 0 for x in given})
        self.peak = 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for made in tree_leaves(result):
            if isinstance(made, torch.Tensor) and not made.is_meta:
                self.sizes.setdefault(made.untyped_storage(), made.untyped_storage().nbytes())
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def check(seed):
    """Returns the backward actions. A plan for a GPU, which allows the allocator less, runs on the
    CPU as well."""
    graph, values, trained = drawn(seed)
    leaves = [x.clone().requires_grad_(place in trained) for place, x in enumerate(values)]
    want = evaluate(graph, leaves)
    given = [torch.randn_like(y) if y.requires_grad else None for y in want]
    ends = [pair for pair in zip(want, given, strict=True) if pair[1] is not None]
    if ends:
        torch.autograd.backward(*zip(*ends, strict=True))
    plan, allowed = tight(Model(graph, trained), Target(("cpu", "cuda:0")[seed % 2]))
    tape = Tape(Step(plan, "cpu"), values, torch.get_rng_state())
    with Counting(values) as counted:
        tape.forward()
        got = tape.take_outputs()[0]
        found = tape.backward([each if each is None else each.clone() for each in given])
    torch.testing.assert_close(got, list(want), rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(found, [x.grad for x in leaves], rtol=1e-8, atol=1e-8)
    assert 0 < counted.peak <= allowed or plan.parked
    return plan.backward


@pytest.mark.parametrize("first", [0, 8])
def test_a_step_has_the_gradients_of_the_whole_graph_within_its_budget(first):
    actions = [each for seed in range(first, first + 8) for each in check(seed)]
    assert any(each.is_backward and holds_loop(each.graph) for each in actions)
