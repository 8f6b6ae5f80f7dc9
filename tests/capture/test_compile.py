import copy
import gc
import multiprocessing
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import anfopt
from anfopt.capture import plans
from anfopt.errors import BudgetError, InputError

pytestmark = pytest.mark.usefixtures("no_grad")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.shift = {"width": 32}, 0.5
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        self.head = nn.Sequential(nn.GroupNorm(4, 32), nn.Conv2d(32, 3, 3, padding=1))

    def forward(self, x, other=None, *, gain=1):
        y = self.head(self.stem(x)) * gain + self.shift
        return y if other is None else {"sum": y + other}


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Net().eval()


def image(height=8, width=8):
    return torch.randn(1, 3, height, width) + torch.linspace(-1, 1, height)[:, None]


def same(fast, net, *args, **kwargs):
    torch.testing.assert_close(fast(*args, **kwargs), net(*args, **kwargs), rtol=1e-4, atol=1e-4)


def test_each_shape_is_planned_once_within_the_budget_and_old_plans_are_dropped(net, planned):
    fast = anfopt.compile(net, max_memory="400KiB", max_plans=2)
    counts = []
    for height in (160, 8, 160, 9, 160, 8):
        same(fast, net, image(height, 32))
        counts.append(len(planned))
    assert counts == [1, 2, 2, 3, 3, 4]
    report = planned[0].report
    assert report.after.memory_tuned <= 400 << 10 < report.before.memory_tuned


def test_other_arguments_are_part_of_the_key(net):
    fast, x = anfopt.compile(net), image()
    same(fast, net, x, gain=2)
    same(fast, net, x, gain=3)
    same(fast, net, x, other=x)
    same(fast, net, x, other=image())


def test_it_stands_in_for_the_original(net):
    outer = nn.Sequential(net)
    keys = list(outer.state_dict())
    fast = outer[0] = anfopt.compile(net)
    assert list(outer.state_dict()) == keys
    assert fast.config is net.config and fast.stem is net.stem and not hasattr(fast, "absent")
    assert next(fast.parameters()) is next(net.parameters())
    assert outer.train() and net.training and fast.training
    twin = copy.deepcopy(outer.eval())
    assert twin[0].stem is not net.stem
    with torch.inference_mode():
        same(anfopt.compile(twin.eval()), net, image())


def test_a_container_keeps_its_items(net):
    fast = copy.deepcopy(anfopt.compile(net.stem))
    assert len(fast) == 3 and list(fast) == list(fast.children()) and fast[-1] is fast._original[2]
    assert anfopt.compile(net) and not hasattr(anfopt.compile(net), "__len__")


def test_a_copy_keeps_its_hooks(net):
    fast, x = anfopt.compile(net), image()
    fast.register_forward_hook(doubled)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert twin.stem is not net.stem
        same(twin, lambda x: 2 * net(x), x)


def doubled(module, args, output):
    return 2 * output


def test_a_strategy_names_layers_as_an_export_does(planned):
    class Nested(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Net(), Net()])
            self.heads = nn.ModuleDict({"mask": nn.Conv2d(3, 3, 1)})

        def forward(self, x):
            for block in self.blocks:
                x = block(x).relu()
            return self.heads["mask"](self.heads["mask"](self.blocks[-1].stem[0](x)[:, :3]))

    def names(graph):
        return sorted(node.name for node in graph.cnodes())

    net, x = Nested().eval(), image()
    same(
        anfopt.compile(net, strategy={"nodes": {"blocks.1.head.1": {"axis": "H", "parts": 2}}}),
        net,
        x,
    )
    assert names(planned[0].source) == names(anfopt.from_torch(net, x))
    assert any("blocks.1.head.1" in each.node for each in planned[0].report.decisions)


def test_weights_cost_no_new_plan_however_they_are_written(net, planned, compiled):
    fast, x = compiled(net), image()
    stem, norm, _ = net.stem
    alias = stem.weight.detach().numpy()
    changes = [
        lambda: None,
        lambda: stem.weight.data.mul_(-2),
        lambda: alias.__setitem__(..., alias[:, ::-1].copy()),
        lambda: norm.running_mean.add_(1),
        lambda: norm.weight.data.uniform_(),
        lambda: net.load_state_dict(Net().state_dict()),
        lambda: net.load_state_dict(Net().state_dict(), assign=True),
        lambda: setattr(stem.bias, "data", torch.randn(32)),
    ]
    for change in changes:
        change()
        same(fast, net, x)
    assert len(planned) == 1


def test_weights_that_a_plan_does_not_suit_get_another(planned):
    class Picking(nn.Sequential):
        def forward(self, x):
            return super().forward(x).index_select(1, self.order)

    net, x = Picking(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4, eps=1e-30)).eval(), image()
    net.register_buffer("order", torch.tensor([0, 1, 2]))
    fast = anfopt.compile(net)
    same(fast, net, x)
    net.order[0] = 3
    same(fast, net, x)
    net[1].running_var[3] = 0  # folded into the convolution, these would overflow
    net[0].weight[3], x = 1e30, x * 1e-30
    net[0].bias[3] = 0
    same(fast, net, x)
    assert len(planned) == 3


def test_no_old_copy_of_the_weights_is_left(monkeypatch, compiled):
    built, build = weakref.WeakSet(), plans._Plan.bind

    def bind(*args):
        built.add(module := build(*args))
        return module

    monkeypatch.setattr(plans._Plan, "bind", bind)
    net = Net().eval()
    fast = compiled(net)
    for height in (8, 9, 10):
        net.stem[0].weight.data.mul_(2)
        same(fast, net, image(height))
        assert len(built) == 1
    old = weakref.ref(net.head[1].weight.untyped_storage())
    del net, fast
    gc.collect()
    assert not built and old() is None


@pytest.fixture
def held(monkeypatch, planned):
    """The next plan stops halfway, until `held.release` is set."""
    plan, held = plans.plan, threading.Event()
    held.release = threading.Event()

    def slow(*args, **kwargs):
        if len(planned) == 2:
            held.set()
            assert held.release.wait(60)
        return plan(*args, **kwargs)

    monkeypatch.setattr(plans, "plan", slow)
    return held


def test_threads_share_one_plan_and_cached_shapes_do_not_wait(net, planned, held):
    fast, small, large = anfopt.compile(net), image(), image(12)
    want = net(small), net(large)
    fast(image(10)), fast(small)
    with ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(torch.no_grad()(fast), large) for _ in range(3)]
        try:
            assert held.wait(60)
            got = fast(small)
            assert not [call.result() for call in waiting if call.done()]
        finally:
            held.release.set()
    torch.testing.assert_close(
        [got, *(call.result() for call in waiting)], [want[0], *[want[1]] * 3]
    )
    assert len(planned) == 3


def test_a_child_forked_while_another_thread_plans_can_plan(net, held):
    fast = anfopt.compile(net)
    fast(image()), fast(image(10))
    with ThreadPoolExecutor(1) as pool:
        planning = pool.submit(torch.no_grad()(fast), image(12))
        assert held.wait(60)
        threading.Timer(0.2, held.release.set).start()
        child = multiprocessing.get_context("fork").Process(target=alone, args=(fast, net))
        child.start()
        child.join(60)
        child.kill()
    assert child.exitcode == 0 and planning.result().shape[2] == 12


def alone(fast, net):
    torch.set_num_threads(1)
    same(fast, net, image(12))
    same(fast, net, image(13))


def test_planning_allocates_no_activation_and_bad_uses_are_explained(net):
    with pytest.raises(BudgetError, match="smallest budget"):
        anfopt.compile(net, max_memory="1GiB")(torch.zeros(()).expand(1, 3, 1 << 17, 1 << 17))
    for keywords in ({"max_memory": "lots"}, {"max_plans": 0}):
        with pytest.raises(InputError, match="must be a positive"):
            anfopt.compile(net, **keywords)
    with pytest.raises(InputError, match="Module, not a function"):
        anfopt.compile(same)


@pytest.mark.parametrize("dynamic", [None, True])
def test_the_torch_compile_backend(net, planned, dynamic):
    options = {"max_memory": "400KiB"}
    fast = torch.compile(net, backend="anfopt", options=options, dynamic=dynamic, fullgraph=True)
    for height in (160, 9, 10, 9):
        same(fast, net, image(height, 32), gain=height / 8)
    assert len(planned) == 3
    assert all(len(result.graph.parameters) == 1 for result in planned)
    assert planned[0].report.after.memory_tuned <= 400 << 10
    net.stem[1].running_mean.add_(1)
    same(fast, net, image(9, 32), gain=9 / 8)
    other = Net().eval()
    fast = torch.compile(other, backend="anfopt", options=options, dynamic=dynamic)
    same(fast, other, image(9, 32), gain=9 / 8)
    assert len(planned) == 3


def test_the_backend_refuses_unknown_options(net):
    with pytest.raises(Exception, match="did you mean 'max_memory'"):
        torch.compile(net, backend="anfopt", options={"max_memroy": 1})(image())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_backend_keeps_writes_to_inputs_across_a_graph_break(mode):
    def broken(x):
        y = x * 2
        torch._dynamo.graph_break()
        y.relu_()
        torch._dynamo.graph_break()
        return y + 1

    with mode():
        same(torch.compile(broken, backend="anfopt"), broken, image())
