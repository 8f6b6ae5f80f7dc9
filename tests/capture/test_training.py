"""Training through `compile`, against eager torch in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import anfopt
from anfopt.analysis.reserve import SEGMENT, library_bytes
from anfopt.capture import training
from anfopt.errors import BudgetError, InputError
from anfopt.ops.gram import Gram
from anfopt.ops.loop import holds_loop
from anfopt.passes.regions.search import Searcher
from anfopt.passes.training.fitting import StepPlanner
from anfopt.runtime.cpu.native.convolution import Convolution
from anfopt.target import machine

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


@pytest.fixture
def steps(monkeypatch):
    """Each plan that is made. On a GPU, a budget is beside what any step takes there."""
    made, plan_step = [], training.plan_step

    def recorded(model, target, budget):
        if target.has_own_memory and budget and budget < 16 << 20:
            budget += SEGMENT + library_bytes(model.graph.cnodes(), target)
        made.append(plan_step(model, target, budget))
        return made[-1]

    monkeypatch.setattr(training, "plan_step", recorded)
    return made


def streams(plan):
    return any(action.is_backward and holds_loop(action.graph) for action in plan.backward)


class UNet(nn.Module):
    """With a skip, a residual, a pooled second output, and shared and frozen weights."""

    def __init__(self, dims, norm):
        super().__init__()
        conv, self.dims = getattr(nn, f"Conv{dims}d"), dims

        def block(given, width):
            return nn.Sequential(conv(given, width, 3, padding=1), norm(width), nn.ReLU(True))

        self.down, self.deep, self.last = block(1, 2), block(2, 2), block(4, 2)
        self.up = getattr(nn, f"ConvTranspose{dims}d")(2, 2, 2, 2).requires_grad_(False)
        self.head = nn.Linear(2, 3)

    def forward(self, x):
        skip = self.down(x)
        deep = self.deep(getattr(F, f"max_pool{self.dims}d")(skip, 2))
        deep = deep + self.deep(deep)
        pooled = deep.mean(list(range(2, 2 + self.dims)))
        return self.last(torch.cat([skip, self.up(deep)], 1)), self.head(pooled)


def loss_of(outputs):
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return sum(y.sin().mean() for y in outputs)


def pair(model, device="cpu", compile=anfopt.compile, **options):
    """The compiled model, and an eager twin."""
    model = model.double().to(device)
    return compile(model, **options), copy.deepcopy(model)


def backend(model, **options):
    return torch.compile(model, backend="anfopt", options=options)


def batch(*shape, device="cpu"):
    """On a slope: flat noise would hide statistics of strips."""
    slope = torch.linspace(-1, 1, shape[2]).reshape(-1, *[1] * (len(shape) - 3))
    return (torch.randn(shape) + slope).to(device, torch.float64)


def same(models, tolerance=1e-9):
    got, want = (
        [*model.state_dict().values(), *(p.grad for p in model.parameters())] for model in models
    )
    torch.testing.assert_close(got, want, rtol=0, atol=tolerance)


def train(models, batches, loss=loss_of):
    for model in models:
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
        for x in batches:
            optimizer.zero_grad()
            loss(model(x)).backward()
            optimizer.step()
    same(models)


@DEVICES
@pytest.mark.parametrize(
    ("norm", "shape", "budget"),
    [
        (nn.BatchNorm2d, (2, 1, 96, 16), "600KiB"),
        (lambda n: nn.BatchNorm1d(n, momentum=None), (2, 1, 2048), "600KiB"),
        (lambda n: nn.GroupNorm(1, n), (2, 1, 96, 16), "600KiB"),
        (lambda n: nn.InstanceNorm3d(n, track_running_stats=True), (2, 1, 40, 4, 4), "900KiB"),
    ],
    ids=["batch", "cumulative", "group", "instance"],
)
def test_optimizer_steps_leave_what_eager_leaves(steps, device, norm, shape, budget):
    models = pair(UNet(len(shape) - 2, norm), device, max_memory=budget)
    train(models, [batch(*shape, device=device) for _ in range(3)])
    (plan,) = steps
    assert streams(plan)


@pytest.fixture
def small():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 1, 3, padding=1)
    )


def test_sizes_and_modes_may_change_from_step_to_step(compiled, small, steps):
    models = pair(small, compile=compiled, max_memory="400KiB")
    for mode, height in ((True, 64), (False, 64), (True, 51), (True, 51)):
        train([model.train(mode) for model in models], [batch(2, 1, height, 16)])
    assert len(steps) == 3 and all(map(streams, steps))
    x = batch(2, 1, 51, 16)
    with torch.no_grad():
        torch.testing.assert_close(*(model(x) for model in models))
    same(models)


def test_gradients_accumulate_and_reach_hooks_and_inputs(small):
    found, xs = [], [batch(2, 1, 64, 16) for _ in range(2)]
    for model in (models := pair(small, max_memory="400KiB")):
        found.append(seen := [])
        model[0].weight.register_hook(lambda g, seen=seen: seen.append(g.clone()) or 2 * g)
        first, second = (x.clone().requires_grad_() for x in xs)
        loss = loss_of((model(first).relu_(), model(second)))
        loss.backward(retain_graph=True)
        loss.backward()
        seen += first.grad, second.grad
    same(models)
    torch.testing.assert_close(*found, rtol=0, atol=1e-12)


def test_what_only_an_unused_output_needs_gets_no_gradient():
    models = pair(UNet(1, nn.BatchNorm1d), max_memory="600KiB")
    train(models, [batch(2, 1, 2048)], lambda outputs: loss_of(outputs[1]))
    assert models[0].last[0].weight.grad is None


def test_a_call_in_eval_mode_plans_a_step_only_when_a_backward_pass_comes(small, steps):
    fast, eager = pair(small.eval(), max_memory="400KiB")
    outputs = [model(batch(2, 1, 64, 16).fill_(1)) for model in (fast, eager)]
    assert not steps
    loss_of(tuple(outputs)).backward()
    same((fast, eager))
    assert len(steps) == 1


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.norm, self.channels = nn.BatchNorm2d(4), nn.Dropout2d(0.3)

    def forward(self, x):
        F.dropout(x, 0.5)  # which moves the generator, though nothing reads it
        x = F.dropout(self.first(x), 0.4)
        depth = x.new_empty(len(x), 1, 1, 1).bernoulli_(0.7).div_(0.7)
        x = x + depth * self.channels(self.norm(self.second(x)))
        return F.dropout(x.tanh() + 1, 0.2, inplace=True).mean((2, 3))


@DEVICES
@pytest.mark.parametrize("mode", [True, False])
def test_random_layers_draw_what_eager_draws(steps, device, mode):
    models = pair(Noisy().train(mode), device, max_memory="900KiB" if mode else None)
    train(models, [batch(3, 1, 64, 16, device=device) for _ in range(2)])
    assert streams(steps[0]) or not mode


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1, 32, 1, 1))

    def forward(self, x):
        return F.dropout(F.avg_pool2d(x, 1) * self.weight, 0.25).mean((2, 3))


@DEVICES
def test_a_mask_too_large_to_draw_whole_is_the_same_in_both_passes(steps, device):
    fast, _ = pair(Dropping(), device, max_memory="1MiB")
    x = torch.ones(1, 1, 256, 32, dtype=torch.float64, device=device)
    means = fast(x)
    means.sum().backward()
    torch.testing.assert_close(fast.weight.grad.flatten(), means.flatten())
    deviation = (0.25 / 0.75 / x.numel()) ** 0.5
    assert 0.6 * deviation < (means - 1).square().mean().sqrt() < 1.4 * deviation
    assert not torch.equal(fast(x), means)


class Spread(Dropping):
    """Its forward pass alone has room for eager's mask, but not beside its output's gradient."""

    def forward(self, x):
        return F.dropout(F.avg_pool2d(x, 1) * self.weight, 0.25)


class SpreadAndBroken(Spread):
    def forward(self, x):
        y = super().forward(x)
        torch._dynamo.graph_break()
        return y


def test_all_plans_of_a_call_draw_the_same_masks():
    x = torch.ones(1, 1, 256, 32, dtype=torch.float64, requires_grad=True)
    fast, _ = pair(SpreadAndBroken(), max_memory="4800KiB")
    (y := fast(x)).sum().backward()
    torch.testing.assert_close(fast.weight.grad.flatten(), y.sum((0, 2, 3)))
    y = checkpoint(pair(Spread(), max_memory="4800KiB")[0], x, use_reentrant=True)
    with pytest.raises(BudgetError):
        y.sum().backward()


class Peaks(nn.Conv2d):
    def forward(self, x):
        y = super().forward(x)
        return F.adaptive_max_pool2d(y, 1), torch.min(y, dim=-1).values, y.max(1, True)[0]


def test_the_first_of_equal_maxima_gets_the_gradient_and_global_pooling_streams():
    x, found = batch(1, 2, 256, 16).sign(), []
    for model in pair(Peaks(2, 16, 1), max_memory="500KiB"):  # less than the convolution's result
        found += torch.autograd.grad(loss_of(model(x.requires_grad_())), x)
    torch.testing.assert_close(*found, rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", ["full_backward_hook", "full_backward_pre_hook"])
def test_a_backward_hook_on_a_layer_has_its_effect(small, kind):
    models, x = pair(small), batch(2, 1, 8, 8)
    train(models, [x])
    for model in models:
        getattr(model[3], f"register_{kind}")(lambda _, gradients, *rest: (2 * gradients[0],))
    train(models, [x])


class WithFeatures(nn.Sequential):
    def forward(self, x):
        features = self[0](x)
        return features, self[3](features)


@pytest.mark.parametrize("observe", [torch.Tensor.retain_grad, lambda y: y.register_hook(abs)])
def test_the_gradient_of_an_output_is_shown_whole_or_not_at_all(small, observe):
    fast, x = pair(WithFeatures(*small))[0], batch(2, 1, 8, 8)
    observe((outputs := fast(x))[1])
    loss_of(outputs).backward()
    observe((outputs := fast(x))[0])
    with pytest.raises(InputError, match="hook or retain_grad"):
        loss_of(outputs).backward()


class Looping(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


def test_the_backend_streams_a_cumulative_average(small, steps):
    small[1].momentum = None
    fast, eager = pair(small, compile=backend, max_memory="400KiB")
    train((fast, eager), [batch(2, 1, 64, 16) for _ in range(2)])
    assert streams(steps[0])


@pytest.mark.parametrize("kind", [nn.Sequential, Looping])
def test_the_backend_refuses_a_budget_where_it_would_get_no_graph(small, kind):
    small[3].register_full_backward_hook(lambda *_: None)
    fast = backend(kind(*small), max_memory="1MiB")
    for _ in range(2):
        with pytest.raises(BudgetError, match=rf"{kind.__name__}\.forward in plain torch"):
            fast(torch.ones(2, 1, 8, 8))


def test_another_backend_gets_the_graph_that_dynamo_makes():
    calls = []

    def other(graph, _):
        calls.extend(node.target for node in graph.graph.nodes if node.op == "call_function")
        return graph

    backend(nn.Tanh())  # which imports it
    torch.compile(Looping(nn.Conv2d(1, 1, 1)), backend=other)(torch.ones(1, 1, 2, 2))
    assert calls == [torch.conv2d]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Guarded(nn.Module):
    """Each way to stop or change a gradient, and a buffer of its own."""

    def __init__(self):
        super().__init__()
        self.conv = nn.utils.parametrizations.spectral_norm(nn.Conv1d(1, 3, 3))
        self.register_buffer("level", torch.zeros(1, 3, 1))

    def forward(self, x):
        y = self.conv(x)
        with torch.no_grad():
            scale = y.abs().mean()
            self.level.mul_(0.5).add_(y.mean((0, 2), keepdim=True))
        lengths = F.normalize(y.relu(), dim=1)  # some are zero
        return Reversed.apply(y) * y.detach() / scale + y.data * self.level + lengths, y.amax(2)


def test_what_stops_a_gradient_in_eager_stops_it_here():
    train(pair(Guarded(), max_memory="2MiB"), [batch(2, 1, 512) for _ in range(2)])


class Broken(nn.Sequential):
    def forward(self, x):
        skip = self[0](x)
        x = self[1](skip)
        torch._dynamo.graph_break()
        return self[3](x.relu_() + skip)


def test_a_step_goes_on_past_a_graph_break(small):
    train(pair(Broken(*small), max_memory="1MiB"), [batch(2, 1, 64, 16) for _ in range(2)])


class Masked(nn.Conv1d):
    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.3, 0.3)
        return super().forward(x)


@pytest.mark.parametrize("mode", [True, False])
def test_a_step_that_cannot_be_planned_is_left_to_torch_unless_there_is_a_budget(mode):
    with pytest.warns(UserWarning, match="leaves a graph to plain torch"):
        train(pair(Masked(1, 2, 3).train(mode)), [batch(2, 1, 16)])
    with pytest.raises(BudgetError, match="past clamp_"):
        train(pair(Masked(1, 2, 3).train(mode), max_memory="1MiB"), [batch(2, 1, 16)])


def test_an_operator_left_to_torch_must_have_room_for_its_gradients():
    class Skipped(nn.PReLU):
        forward = torch.compiler.disable(nn.PReLU.forward)

    fast, x = anfopt.compile(Skipped(), max_memory="128KiB"), torch.ones(8192, requires_grad=True)
    assert torch.equal(fast.eval()(x), x)
    with pytest.raises(BudgetError, match="outside the graphs"):
        fast.train()(x)


@DEVICES
def test_autocast_is_as_close_to_float64_as_eager_is(small, steps, device):
    x, exact = batch(2, 1, 96, 16, device=device), copy.deepcopy(small).double().to(device)
    loss_of(exact(x)).backward()
    errors = []
    for model in (anfopt.compile(copy.deepcopy(small), max_memory="400KiB"), small):
        with torch.autocast(device, torch.bfloat16):
            y = model.to(device)(x.float())
        assert y.dtype == torch.bfloat16
        loss_of(y.float()).backward()
        pairs = zip(model.parameters(), exact.parameters(), strict=True)
        errors.append(max((p.grad - q.grad).abs().max() for p, q in pairs))
    assert errors[0] < 4 * errors[1] and streams(steps[0])


@pytest.mark.parametrize("mode", [True, False])
def test_what_cannot_be_done_is_an_error_that_says_so(small, mode):
    fast, x = pair(small.train(mode))[0], batch(2, 1, 8, 8)
    with pytest.raises(InputError, match="second derivative"):
        torch.autograd.grad(loss_of(fast(x)), small[0].weight, create_graph=True)
    for changed, name in ((x, "an input"), (small[3].weight, "'3.weight'")):
        loss = loss_of(fast(x))
        changed.detach().add_(1)
        with pytest.raises(RuntimeError, match=f"{name} was modified by an inplace operation"):
            loss.backward()
    (loss := loss_of(fast(x))).backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        loss.backward()


def test_float32_steps_pack_each_steps_weights_for_the_native_kernels(steps, monkeypatch):
    made, launch = [], Convolution.launch
    monkeypatch.setattr(Convolution, "launch", lambda *args: made.append(1) or launch(*args))
    layers = nn.Conv2d(3, 32, 1), nn.BatchNorm2d(32), nn.Tanh(), nn.Conv2d(32, 32, 3, padding=1)
    model = nn.Sequential(*layers, nn.Tanh(), nn.AdaptiveAvgPool2d(1))
    eager, x = copy.deepcopy(model).double(), batch(1, 3, 128, 96)
    for run, given in ((anfopt.compile(model, max_memory="12MiB"), x.float()), (eager, x)):
        optimizer = torch.optim.SGD(run.parameters(), 1)
        for _ in range(2):
            loss_of(run(given)).backward()
            optimizer.step()
    same((model.double(), eager), 1e-5)
    assert made and streams(steps[0])


def test_a_hopeless_budget_is_refused_without_a_search(monkeypatch):
    model = nn.Sequential(*(nn.Conv2d(2, 2, 3, padding=1) for _ in range(18))).double()
    x = batch(1, 2, 32, 8).requires_grad_()
    with monkeypatch.context() as patch, pytest.raises(BudgetError) as refusal:
        patch.delattr(Searcher, "search")
        anfopt.compile(model.append(nn.Dropout(0.1)), max_memory=1024)(x)
    anfopt.compile(model, max_memory=refusal.value.smallest)(x)


def test_a_refusal_names_a_budget_that_will_do(small):
    x = batch(1, 1, 64, 16)
    with pytest.raises(BudgetError, match="no training step fits") as caught:
        pair(small, max_memory="8KiB")[0](x)
    train(pair(small, max_memory=caught.value.smallest), [x])


@DEVICES
def test_the_budget_holds_for_the_whole_step(device):
    """Its tensors are large beside what the CPU's libraries cache, and cheap to compute."""
    layers = [nn.Conv2d(1, 16, 1)]
    for _ in range(3):
        layers += nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 1)
    model, budget = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)).to(device), 112 << 20
    fast = anfopt.compile(model, max_memory=budget)
    x = torch.randn(1, 1, 1024, 384, device=device)
    loss_of(fast(x)).backward()
    meter = machine.meter(device)
    meter.start()
    loss_of(fast(x)).backward()
    assert 0 < meter.peak() <= budget


def test_tensors_that_are_dropped_are_made_again_with_their_masks(steps):
    layers = [nn.Conv1d(1, 2, 3)]
    for _ in range(6):
        layers += nn.InstanceNorm1d(2), nn.Dropout1d(0.1), nn.Tanh(), nn.Conv1d(2, 2, 3)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1))
    train(pair(model, max_memory="6MiB"), [batch(2, 1, 1 << 15)])
    assert any(not action.is_backward for action in steps[0].backward)


@DEVICES
def test_parked_tensors_and_their_gradients_are_streamed_like_any_other(
    small, steps, device, monkeypatch
):
    def parking(planner, candidates):
        return [(frozenset(candidates), set(candidates))]

    monkeypatch.setattr(StepPlanner, "_starts", parking)
    monkeypatch.setattr(StepPlanner, "search", lambda self, kept, _, *rest: self.plan(kept, *rest))
    train(pair(small, device, max_memory="600KiB"), [batch(2, 1, 96, 16, device=device)])
    assert steps[0].parked


class BetweenChannels(nn.Conv2d):
    def forward(self, x):
        rows = super().forward(x).flatten(2) if len(x) > 1 else super().forward(x)
        return ((rows.tanh() @ rows.mT / 4096).softmax(-1) @ rows).mean(-2)


@pytest.mark.parametrize(("shape", "budget"), [((2, 1, 64, 64), 2), ((1, 1, 4, 1024), 8)])
def test_a_product_over_positions_is_gathered_unless_strips_cut_its_features(steps, shape, budget):
    train(pair(BetweenChannels(1, 4, 3, padding=1), max_memory=budget << 20), [batch(*shape)])
    backward = (node for each in steps[0].backward for node in each.graph.cnodes())
    assert any(isinstance(node.callee, Gram) for node in backward) == (shape[0] == 1)
