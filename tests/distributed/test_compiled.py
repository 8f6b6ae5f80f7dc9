"""A compiled model on two ranks, against one eager process on the whole batch, in float64."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import anfopt
from anfopt.distributed import ShardedOptimizer, shard_gradients


def sharded(model, budget):
    fast = anfopt.compile(shard_gradients(model), max_memory=budget)
    return fast, ShardedOptimizer(model, torch.optim.AdamW)


def sharded_outside(model, budget):
    fast = shard_gradients(anfopt.compile(model, max_memory=budget))
    return fast, ShardedOptimizer(fast, torch.optim.AdamW)


def replicated(model, budget):
    fast = DistributedDataParallel(anfopt.compile(model, max_memory=budget))
    return fast, torch.optim.AdamW(fast.parameters())


def replicated_inside(model, budget):
    fast = anfopt.compile(DistributedDataParallel(model), max_memory=budget)
    return fast, torch.optim.AdamW(fast.parameters())


def replicated_by_the_backend(model, budget):
    inner = torch.compile(model, backend="anfopt", options={"max_memory": budget})
    fast = DistributedDataParallel(inner)
    return fast, torch.optim.AdamW(fast.parameters())


def check_each_way():
    device = os.environ["RANK_DEVICE"]
    for way in (sharded, sharded_outside, replicated, replicated_inside, replicated_by_the_backend):
        torch.manual_seed(0)
        layers = nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.Tanh(), nn.Conv2d(4, 1, 3)
        eager = nn.Sequential(*layers).to(device, torch.float64)
        model = copy.deepcopy(eager)
        fast, optimizer = way(model, "400KiB" if device == "cpu" else "24MiB")
        plain = torch.optim.AdamW(eager.parameters())
        for x in torch.randn(3, 2, 1, 96, 16).to(device, torch.float64):
            own = x.chunk(dist.get_world_size())[dist.get_rank()]
            for called, stepped, given in ((fast, optimizer, own), (eager, plain, x)):
                called(given).sin().mean().backward()
                stepped.step()
                stepped.zero_grad()
        got, want = model.state_dict(), eager.state_dict()
        torch.testing.assert_close(got, want, rtol=0, atol=1e-9, msg=way.__name__)


def test_it_composes_with_each_way_to_share_gradients(ranks):
    ranks(2).run(check_each_way)


@pytest.mark.cuda
def test_it_composes_on_nccl(ranks):
    ranks(min(torch.cuda.device_count(), 2), "cuda").run(check_each_way)
