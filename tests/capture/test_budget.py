"""The budget binds whatever computes, or the call fails."""

import functools

import diffusers
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import anfopt
from anfopt.errors import BudgetError

pytestmark = pytest.mark.usefixtures("no_grad")

BUDGET = 400 << 10


class Wide(nn.Module):
    """Its inner tensor alone is over the budget."""

    def __init__(self, between=lambda y: y):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 3, 3, padding=1)
        self.between = between
        self.eval()

    def forward(self, x):
        return self.b(self.between(self.a(x)))

    def sample(self, rows):
        return self(torch.ones(1, 3, rows, 32))

    def shrink(self, factor):
        for weight in self.parameters():
            weight.data.mul_(factor)
        return self


def image():
    return torch.randn(1, 3, 160, 32)


def same(got, want):
    assert got.shape == want.shape
    assert (got - want).abs().max() <= 1e-4 * want.abs().max()


def within(planned, budget):
    return all(
        r.report.after.memory_tuned <= budget < r.report.before.memory_tuned for r in planned
    )


def test_every_method_that_computes_is_planned(planned):
    net = Wide()
    fast = anfopt.compile(net, max_memory=BUDGET)
    same(fast.sample(320), net.sample(320))
    want = net.a.weight / 2
    assert fast.train().shrink(0.5) is fast and net.a.weight.equal(want)
    assert len(planned) == 1 and within(planned, BUDGET)


def test_autoencoders_decode_and_encode(planned, tmp_path):
    vae = diffusers.AutoencoderKL(block_out_channels=(32,)).eval()
    fast, z = anfopt.compile(vae, max_memory="8MiB"), torch.randn(1, 4, 96, 32)
    same(fast.decode(z).sample, vae.decode(z).sample)
    x = torch.randn(1, 3, 96, 32)
    same(fast.encode(x).latent_dist.mode(), vae.encode(x).latent_dist.mode())
    fast.save_pretrained(tmp_path)
    assert len(planned) == 2 and {result.report.budget for result in planned} == {8 << 20}


@pytest.mark.parametrize("whole", [True, False])
def test_a_video_autoencoder_that_caches_frames(whole, planned):
    vae = diffusers.AutoencoderKLWan(
        base_dim=4, z_dim=2, dim_mult=[1, 1], num_res_blocks=0, temperal_downsample=[True]
    ).eval()
    z = torch.randn(1, 2, 2, 4, 4)
    want = vae.decode(z).sample
    if whole:
        vae = anfopt.compile(vae, max_memory="8MiB")
    else:
        vae.decoder = anfopt.compile(vae.decoder, max_memory="8MiB")
    same(vae.decode(z).sample, want)
    assert want.shape[2] == 3 and len(planned) == (1 if whole else 2)


def test_models_past_the_limit_of_dynamo_are_planned(planned):
    for number in range(10):
        net = nn.Sequential(nn.Conv2d(3, 4, 1), *[nn.Tanh()] * number).eval()
        x = torch.randn(1, 3, 4, 4)
        same(torch.compile(net, backend="anfopt", options={"max_memory": BUDGET})(x), net(x))
    assert len(planned) == 10


def test_printing_breaks_no_graph(planned, capsys):
    def shown(y):
        print("rows", y.shape[2])
        return y

    net, x = Wide(shown), image()
    fast = anfopt.compile(net, max_memory=BUDGET)
    fast(x), fast(x)
    assert capsys.readouterr().out == "rows 160\n" * 2
    assert len(planned) == 1 and within(planned, BUDGET)


def broken(y):
    torch._dynamo.graph_break()
    return y


def test_a_tensor_that_crosses_a_break_counts(compiled, planned):
    net, x = Wide(broken), image()
    with pytest.raises(BudgetError, match="split by a graph break"):
        compiled(net, max_memory=BUDGET)(x)
    inner, budget = 32 * 160 * 32 * 4, 2 << 20
    same(compiled(net, max_memory=budget)(x), net(x))
    assert planned[-1].report.budget == budget - inner


def test_code_that_dynamo_leaves_to_torch_counts():
    net, x = Wide(torch.compiler.disable(lambda y: y.repeat(1, 1, 8, 1)[:, :, ::8])), image()
    with pytest.raises(BudgetError, match=r"aten.repeat.*test_budget.py, line \d+"):
        anfopt.compile(net, max_memory="3MiB")(x)
    same(anfopt.compile(net, max_memory="30MiB")(x), net(x))


def test_a_compiled_part_keeps_within_the_budget_of_the_whole(planned):
    net, x = Wide(), image()
    outer = nn.Sequential(anfopt.compile(net)).eval()
    same(anfopt.compile(outer, max_memory=BUDGET)(x), net(x))
    assert len(planned) == 1 and within(planned, BUDGET)


def test_a_method_that_is_set_on_the_instance_is_planned(planned):
    net = Wide()
    fast, want = anfopt.compile(net, max_memory=BUDGET), net.sample(320)
    net.sample = torch.no_grad()(net.sample)
    same(fast.sample(320), want)
    fast.sample = functools.partial(fast.sample, 320)
    same(fast.sample(), want)
    assert len(planned) == 1 and within(planned, BUDGET)


def test_work_on_a_weight_alone_is_planned(planned):
    net = Wide()
    net.forward = lambda: nn.functional.interpolate(net.a.weight, scale_factor=32).amax(0)
    same(anfopt.compile(net, max_memory="2MiB")(), net())
    assert len(planned) == 1 and within(planned, 2 << 20)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(3, 3)

    def forward(self, x):
        self.rnn.flatten_parameters()
        return self.rnn(x[0, :, :4, 0].T)[0]


def test_checkpoints_recurrent_layers_and_numbers_from_tensors_break_no_graph(planned):
    net = Wide(lambda y: checkpoint(torch.relu, y, use_reentrant=False))
    net, x, seen = nn.Sequential(net, Recurrent()).eval(), image(), {}
    net[0].register_forward_hook(lambda module, args, y: seen.update(largest=y.max().item()))
    want, largest = net(x), seen.pop("largest")
    same(anfopt.compile(net, max_memory=BUDGET)(x), want)
    assert seen == {"largest": pytest.approx(largest, rel=1e-4)}
    assert len(planned) == 1 and within(planned, BUDGET)


def test_the_backend_refuses_a_budget_that_a_break_in_a_loop_would_pass():
    net = nn.Sequential(Wide(), Wide(broken)).eval()
    with pytest.raises(BudgetError, match=r"Sequential\.forward in plain torch"):
        torch.compile(net, backend="anfopt", options={"max_memory": "8MiB"})(image())
