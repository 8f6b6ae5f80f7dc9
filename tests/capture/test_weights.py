"""A plan follows its weights, and a change to them is noticed."""

import weakref

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

import anfopt
from anfopt.capture.stamps import Stamp
from anfopt.ir import FuncGraphManager, Parameter, weight_of
from anfopt.ir.variables import Settled, Variables, settled
from anfopt.ops import ConvTranspose
from anfopt.runtime import weights
from anfopt.testing import assert_equivalent, graphs


@given(graphs(dtypes=[torch.float64, torch.float32], tall=True))
def test_a_graph_planned_at_other_values_gives_the_answer_for_these(graph):
    """Weights that are all alike tempt the passes to merge them, and ones to drop products."""
    variables, manager, real = Variables(), FuncGraphManager(graph.clone()), {}
    made = {}
    for node in [node for node in manager.node_users if weight_of(node)]:
        value = weight_of(node).load()
        assume(value.is_floating_point())
        if weight_of(node) not in made:
            made[weight_of(node)] = variables.add(torch.ones_like(value))
        real[made[weight_of(node)]] = Settled.of(value)
        manager.replace(node, Parameter.weight(node.name, made[weight_of(node)]))
    planned = anfopt.optimize(manager.root).graph
    variables.values = real
    variables.check_conditions()
    assert_equivalent(graph, anfopt.to_module(settled(planned)))


def test_an_upsampling_that_joins_its_convolution_follows_the_weights(planned):
    net = torch.nn.Sequential(torch.nn.Upsample(scale_factor=2), torch.nn.Conv2d(16, 16, 3, 1, 1))
    fast, x = anfopt.compile(net.eval(), max_memory="3MiB"), torch.randn(1, 16, 128, 32)
    for _ in range(2):
        net[1].reset_parameters()
        torch.testing.assert_close(fast(x), net(x))
    assert any(isinstance(node.callee, ConvTranspose) for node in planned[0].graph.all_cnodes())
    assert len(planned) == 1


@pytest.mark.parametrize("kernels", ["auto", "library"])
@pytest.mark.parametrize("budget", [None, "3MiB"])
def test_sizes_share_their_packed_weights_until_one_changes(
    budget, kernels, planned, no_grad, monkeypatch
):
    """What the runtime packs, it loads first. The layers cover each way to derive a weight."""
    loaded, made, load, record = [], [], weights._loaded, weights._Made

    def recorded(value):
        made.append(weakref.ref(each := record(value)))
        return each

    monkeypatch.setenv("ANFOPT_KERNELS", kernels)
    monkeypatch.setattr(weights, "_loaded", lambda node: loaded.append(node.name) or load(node))
    monkeypatch.setattr(weights, "_Made", recorded)
    net = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.PReLU(16)),
        *(nn.utils.parametrizations.weight_norm(nn.Conv2d(16, 16, 1)), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16, affine=False)),
        *(nn.Upsample(scale_factor=2), nn.Conv2d(16, 8, 3, padding=1)),
    ).eval()
    fast = anfopt.compile(net, max_memory=budget)

    def loads(height):
        x = torch.randn(1, 3, height, 64)
        loaded.clear()
        torch.testing.assert_close(fast(x), net(x), rtol=1e-4, atol=1e-4)
        return list(loaded)

    assert loads(96) and loads(112) == []
    old = list(made)
    assert all(each() for each in old)
    net[1].running_var.mul_(3)
    assert loads(112) and not any(each() for each in old)
    assert loads(96) == [] and len(planned) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@given(st.sampled_from([2, 64]), st.booleans(), st.integers(0, 3))
def test_a_stamp_shows_what_a_sum_would_not(dtype, channels, channels_last, offset):
    weight = torch.empty(channels * 64 * 9 + offset, dtype=dtype)[offset:].view(channels, 64, 3, 3)
    weight = weight.permute(0, 3, 1, 2) if channels_last else weight
    weight.normal_()
    changes = [
        lambda: weight.copy_(weight.flip(1)),
        lambda: weight.copy_(weight.flip(0)),
        lambda: weight[..., 1].neg_(),
        lambda: weight[-1, -1, -1, -1].mul_(1 + 2 * torch.finfo(dtype).eps),
        lambda: weight[1, 1, 1, 1].fill_(torch.nan),
    ]
    for change in changes:
        before = Stamp([weight])
        assert before.matches([weight])
        change()
        assert not before.matches([weight])
