"""Files that are planned for stock torch."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import anfopt
from anfopt.analysis.memory import peak_memory
from anfopt.errors import ModelError
from anfopt.formats import source_runner
from anfopt.formats.pt2 import filling
from anfopt.ir import IRError
from anfopt.target import Target
from anfopt.target.cost import has_convolution_kernels


class Net(nn.Module):
    """A skip, a stride, a norm and a gate."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.down = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, 2, 1)
        self.norm, self.last = nn.GroupNorm(4, 16), nn.Conv2d(16, 1, 3, padding=1)

    def forward(self, x):
        y = self.down(F.relu(self.first(x)))
        return self.last(self.norm(y) * y.mean((2, 3), keepdim=True) + y)


def stock(graph, path):
    anfopt.save(graph, path)
    return torch.export.load(path).module()


def same(got, want):
    assert got.shape == want.shape and got.is_contiguous()
    assert (got - want).abs().max() <= 1e-4 * want.abs().max()


class Live(torch.overrides.TorchFunctionMode):
    """The most bytes that results of operators hold at once, in subgraphs too."""

    def __init__(self, x):
        super().__init__()
        self.sizes, self.peak = weakref.WeakKeyDictionary({x.untyped_storage(): 0}), 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if isinstance(func, torch._ops.HigherOrderOperator):
            args = [self.entered(a) if isinstance(a, nn.Module) else a for a in args]
        result = func(*args, **(kwargs or {}))
        for item in tree_leaves(result):
            if isinstance(item, torch.Tensor):
                self.sizes.setdefault(item.untyped_storage(), item.untyped_storage().nbytes())
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result

    def entered(self, graph):
        def call(*args):
            with self:
                return graph(*args)

        return call


def live_bytes(module, x):
    with Live(x) as live:
        module(x)
    return live.peak


def test_results_are_filled_in_place(tmp_path):
    net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 16, 3, padding=1))
    x = torch.randn(1, 3, 400, 100)
    graph, output = anfopt.from_torch(net.eval(), (x,)), 16 * 400 * 100 * 4
    result = anfopt.optimize(graph, max_memory=int(1.3 * output), runtime="plain")
    predicted = result.report.after.memory_plain
    assert result.report.runtime == "plain"
    assert predicted == peak_memory(result.graph, Target(runtime="plain")) <= 1.3 * output
    module = stock(result.graph, tmp_path / "plain.pt2")
    same(module(x), net(x))
    assert output < live_bytes(module, x) <= predicted
    # The same loop, in a file that torch can trace.
    scanned = anfopt.optimize(graph, strategy=result.strategy)
    held = live_bytes(stock(scanned.graph, tmp_path / "scan.pt2"), x)
    assert 2 * output <= held <= scanned.report.after.memory_plain
    with pytest.raises(RuntimeError):
        module(x.requires_grad_())


@pytest.fixture(scope="module")
def dynamic(tmp_path_factory):
    path, net = tmp_path_factory.mktemp("plain") / "m.pt2", Net().eval().requires_grad_(False)
    sizes = {"x": {0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO}}
    graph = anfopt.from_torch(net, (torch.randn(2, 3, 24, 20),), dynamic_shapes=sizes)
    planned = anfopt.optimize(graph, max_shape=(2, 3, 600, 40), max_memory="2MiB", runtime="plain")
    return net, planned.graph, path, stock(planned.graph, path)


@pytest.mark.parametrize("sizes", [(2, 3, 600, 40), (2, 3, 599, 39), (2, 3, 5, 40), (2, 3, 4, 4)])
def test_a_dynamic_file_holds_its_budget(dynamic, sizes):
    net, _, _, module = dynamic
    x = torch.randn(sizes)
    same(module(x), net(x))
    assert live_bytes(module, x) <= 2 << 20 < live_bytes(net, torch.zeros(2, 3, 600, 40))


def test_a_drain_that_cannot_be_typed_is_measured(dynamic, monkeypatch, tmp_path):
    def refuse(*_):
        raise IRError("no")

    net, graph, _, _ = dynamic
    monkeypatch.setattr(filling, "retyped", refuse)
    x = torch.randn(3, 3, 777, 9)
    same(stock(graph, tmp_path / "m.pt2")(x), net(x))


def test_a_file_that_has_lost_its_graph_is_refused(dynamic, tmp_path):
    """Its subgraphs write in place, and their tables do not tell their sizes."""
    torch.export.save(torch.export.load(dynamic[2]), tmp_path / "again.pt2")
    with pytest.raises(ModelError):
        anfopt.load(tmp_path / "again.pt2")


class Skip(Net):
    def forward(self, x):
        y = self.first(x)
        return self.last(F.interpolate(self.down(y), size=x.shape[2:]) + y)


def test_a_resize_to_the_size_of_the_input(tmp_path):
    net, sizes = Skip().eval(), {"x": {2: Dim.AUTO, 3: Dim.AUTO}}
    graph = anfopt.from_torch(net, (torch.randn(1, 3, 24, 20),), dynamic_shapes=sizes)
    planned = anfopt.optimize(graph, max_shape=(1, 3, 2000, 32), max_memory="8MiB", runtime="plain")
    module = stock(planned.graph, tmp_path / "m.pt2")
    for rows in (5, 1000, 1999):
        x = torch.randn(1, 3, rows, 20)
        same(module(x), net(x))


def test_a_dynamic_onnx_plan_converts(tmp_path):
    pytest.importorskip("onnxruntime")
    sizes = {"input": {2: Dim.AUTO}}
    net = nn.Sequential(nn.Conv1d(2, 8, 5, 2, 2), nn.Tanh(), nn.ConvTranspose1d(8, 1, 4, 2, 1))
    graph = anfopt.from_torch(net.eval(), (torch.randn(1, 2, 30),), dynamic_shapes=sizes)
    options = {"max_shape": (1, 2, 50_000), "max_memory": "1MiB", "runtime": "onnxruntime"}
    anfopt.save(anfopt.optimize(graph, **options).graph, tmp_path / "m.onnx")
    anfopt.save(anfopt.load(tmp_path / "m.onnx"), tmp_path / "m.pt2")
    assert "while_loop" in str(torch.export.load(tmp_path / "m.pt2"))
    for length in (7, 20_001):
        x = torch.randn(1, 2, length)
        same(*source_runner(tmp_path / "m.pt2")([x]), net(x))


@pytest.mark.skipif(not has_convolution_kernels(torch.float32), reason="needs oneDNN")
def test_strips_of_a_volume_are_not_unfolded(tmp_path):
    net = nn.Sequential(nn.Conv3d(2, 4, 3, (1, 2, 1), 1), nn.Conv3d(4, 4, 3, 1, 2, 2, 2, False))
    x = torch.randn(1, 2, 24, 10, 9)
    strategy = {"version": 1, "regions": [{"tile": {"D": 3}}]}
    graph = anfopt.optimize(anfopt.from_torch(net.eval(), (x,)), strategy=strategy, runtime="plain")
    module = stock(graph.graph, tmp_path / "m.pt2")
    same(module(x), net(x))
    with torch.profiler.profile() as profile:
        module(x)
    names = {event.name for event in profile.events()}
    assert "aten::mkldnn_convolution" in names and not any("slow_conv" in n for n in names)
