from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import anfopt
from anfopt.distributed import shard_inference
from anfopt.target import machine

GIB = 1 << 30


def automatic_budget(hosts):
    torch.manual_seed(0)
    graph = anfopt.from_torch(nn.Conv2d(3, 4, 3).eval(), (torch.zeros(1, 3, 32, 8),))
    rank = dist.get_rank()
    with (
        mock.patch.object(machine, "available_memory", lambda: (20 + 10 * rank) * GIB),
        mock.patch("anfopt.distributed.budget.socket", gethostname=lambda: hosts[rank]),
    ):
        return round(shard_inference(graph, max_memory="auto").report.budget / GIB)


def test_ranks_divide_the_memory_that_they_share_and_agree_on_the_least(ranks):
    assert ranks(2).run(automatic_budget, "aa") == [9, 9]
    assert ranks(2).run(automatic_budget, "ab") == [18, 18]
