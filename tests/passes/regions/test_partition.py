import random

import torch
from torch import nn

import anfopt
from anfopt.passes.regions.axes import all_flows
from anfopt.passes.regions.partition import Partition
from anfopt.passes.regions.respell import respelt
from anfopt.passes.regions.sweep import Sweep


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Conv2d(4, 4, 3, padding=1) for _ in range(2))
        self.norm = nn.GroupNorm(2, 4)

    def forward(self, x):
        y = self.first(x).relu()
        return x + self.second(self.norm(y)) * y


def listed(tasks):
    return [(task.nodes, task.outputs) if isinstance(task, Sweep) else task for task in tasks]


def test_the_tasks_do_not_depend_on_what_was_asked_before():
    model = nn.Sequential(Block(), Block(), Block()).eval()
    source = anfopt.from_torch(model, (torch.ones(1, 4, 16, 16),))
    graph, _ = respelt(source, dict.fromkeys(source.cnodes()), lambda _: False)
    flows = all_flows(graph.cnodes())
    home = dict.fromkeys(flows["H"], (0, ("H",)))
    used, kept, draw = Partition(graph, flows, home), set(), random.Random(0)
    for _ in range(300):
        kept ^= {draw.choice(list(home))}
        kept = set(list(filter(kept.__contains__, home))[-4:]) if len(kept) > 6 else kept
        assert listed(used.tasks(kept)) == listed(Partition(graph, flows, home).tasks(kept))
