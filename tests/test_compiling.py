import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import anfopt
from anfopt import plans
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
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Net().eval()


@pytest.fixture
def planned(monkeypatch):
    """The result of each plan that is made."""
    results = []

    def optimize(*args, **kwargs):
        results.append(anfopt.optimize(*args, **kwargs))
        return results[-1]

    monkeypatch.setattr(plans, "optimize", optimize)
    return results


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
    with pytest.raises(InputError, match="not a object"):
        fast(x, gain=object())


def test_it_stands_in_for_the_original(net):
    outer = nn.Sequential(net)
    keys = list(outer.state_dict())
    fast = outer[0] = anfopt.compile(net)
    assert list(outer.state_dict()) == keys
    assert fast.config is net.config and fast.stem is net.stem and not hasattr(fast, "absent")
    assert next(fast.parameters()) is next(net.parameters())
    assert outer.train() and net.training and fast.training
    with pytest.raises(InputError, match=r"Net is training: call \.eval"):
        fast(image())
    twin = copy.deepcopy(outer.eval())
    assert twin[0].stem is not net.stem
    with torch.inference_mode():
        same(anfopt.compile(twin.eval()), net, image())


def test_no_change_to_the_model_leaves_a_stale_plan(net, planned):
    fast, x = anfopt.compile(net), image()
    changes = [
        lambda: None,
        lambda: fast.load_state_dict(Net().state_dict()),
        lambda: net.stem[0].weight.data.mul_(-2),
        lambda: setattr(fast, "shift", 2.0),
        lambda: net.stem.__setitem__(2, nn.Tanh().eval()),
        lambda: fast.to(torch.float64),
    ]
    for change in changes:
        change()
        same(fast, net, x.to(net.stem[0].weight.dtype))
    assert len(planned) == len(changes)


def test_threads_share_one_plan_and_cached_shapes_do_not_wait(net, planned):
    tracing, release = threading.Event(), threading.Event()

    def hold(_, args):
        if args[0].shape[2] == 12 and torch.compiler.is_exporting():
            tracing.set()
            assert release.wait(60)

    net.head.register_forward_pre_hook(hold)
    fast, small, large = anfopt.compile(net), image(), image(12)
    want = net(small), net(large)
    fast(small)
    with ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(fast, large) for _ in range(3)]
        try:
            assert tracing.wait(60)
            got = fast(small)
            assert not any(call.done() for call in waiting)
        finally:
            release.set()
    torch.testing.assert_close(
        [got, *(call.result() for call in waiting)], [want[0], *[want[1]] * 3]
    )
    assert len(planned) == 2


def test_planning_allocates_no_activation_and_bad_uses_are_explained(net):
    with pytest.raises(BudgetError, match="smallest budget"):
        anfopt.compile(net, max_memory="1GiB")(torch.zeros(()).expand(1, 3, 1 << 17, 1 << 17))
    for keywords in ({"max_memory": "lots"}, {"max_plans": 0}):
        with pytest.raises(InputError, match="must be a positive"):
            anfopt.compile(net, **keywords)
    with pytest.raises(InputError, match="Module, not a function"):
        anfopt.compile(same)
    with torch.autocast("cpu"), pytest.raises(InputError, match="autocast"):
        anfopt.compile(net)(image())
    with torch.enable_grad(), pytest.warns(UserWarning, match="no gradients"):
        anfopt.compile(net)(image().requires_grad_())


@pytest.mark.parametrize("dynamic", [None, True])
def test_the_torch_compile_backend(net, planned, dynamic):
    torch.compiler.reset()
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


def test_the_backend_refuses_unknown_options_and_training(net):
    torch.compiler.reset()
    with pytest.raises(Exception, match="did you mean 'max_memory'"):
        torch.compile(net, backend="anfopt", options={"max_memroy": 1})(image())
    with pytest.raises(Exception, match="updates its weights"):
        torch.compile(net.train(), backend="anfopt")(image())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_backend_keeps_writes_to_inputs_across_a_graph_break(mode):
    def broken(x):
        y = x * 2
        torch._dynamo.graph_break()
        y.relu_()
        torch._dynamo.graph_break()
        return y + 1

    torch.compiler.reset()
    with mode():
        same(torch.compile(broken, backend="anfopt"), broken, image())
