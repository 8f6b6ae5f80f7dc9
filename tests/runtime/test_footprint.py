"""Fused and native kernels hold no more memory than is predicted for them."""

import pytest
import torch
from torch import nn

import anfopt
from anfopt.ops import Loop
from anfopt.runtime.cpu.native.batch import Batch
from anfopt.runtime.loop import LoopRunner

MIB = 1 << 20


def calls(model, shape, strategy=None):
    graph = anfopt.from_torch(model.eval(), (torch.empty(shape),))
    graph = anfopt.optimize(graph, strategy=strategy).graph if strategy else graph
    assert bool(strategy) == any(isinstance(node.callee, Loop) for node in graph.cnodes())
    return [each.function for each in anfopt.to_module(graph).program.instructions]


@pytest.mark.parametrize(
    ("layer", "shape", "threads", "native"),
    [
        (nn.Conv2d(2048, 2048, 3, padding=36, dilation=36, groups=2048), (1, 2048, 64, 64), 32, 0),
        (nn.Conv2d(512, 512, 3, padding=36, dilation=36, groups=512), (1, 512, 64, 64), 32, 1),
        (nn.Conv2d(1024, 1024, 31, padding=15, groups=1024), (1, 1024, 40, 40), 32, 0),
        (nn.Conv2d(256, 8, 32, stride=32), (1, 256, 256, 256), 8, 0),
        (nn.Conv3d(256, 32, 3, padding=1), (1, 256, 32, 96, 96), 64, 1),
    ],
)
def test_scratch_is_bounded(layer, shape, threads, native, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    batches = [each for each in calls(layer, shape) if isinstance(each, Batch)]
    assert len(batches) == native
    assert all(4 * batch.launches[0].layer.scratch <= MIB for batch in batches)


class Branches(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Conv2d(3, width, 1), nn.Conv2d(width, 8, 1)) for _ in range(2)
        )

    def forward(self, x):
        return self.branches[0](x) + self.branches[1](x)


@pytest.mark.parametrize(("width", "inputs"), [(128, [3, 128, 3, 128]), (8, [3, 3, 8, 8])])
def test_a_convolution_waits_for_its_addition_only_if_its_operand_is_small(width, inputs):
    batches = [each for each in calls(Branches(width), (1, 3, 512, 512)) if isinstance(each, Batch)]
    assert [batch.launches[0].geometry.inputs for batch in batches] == inputs


@pytest.mark.parametrize(("rows", "placed"), [(16, True), (512, False)])
def test_strips_that_are_counted_once_have_no_block(rows, placed):
    model = nn.Sequential(nn.Conv2d(3, 64, 1), nn.ReLU(), nn.Conv2d(64, 3, 1))
    found = calls(model, (1, 3, 1024, 1024), {"regions": [{"tile": {"H": rows}}]})
    (loop,) = (each for each in found if isinstance(each, LoopRunner))
    assert any(body.program.arena_bytes for body in loop.bodies.values()) == placed
