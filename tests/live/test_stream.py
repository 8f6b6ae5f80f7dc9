"""`anfopt.stream`, as its users meet it."""

import copy
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anfopt
from anfopt.analysis.memory import peak_memory
from anfopt.errors import BudgetError, InputError, ModelError
from anfopt.live import plan
from anfopt.ops import Loop

from .chains import Chain, assert_same, joined, streamed


class Model(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.eval().requires_grad_(False)

    def forward(self, *args):
        return self.function(self, *args)


def causal(self, x):
    y = self.first(x)[..., : x.shape[-1]].relu()
    return self.last(F.pad(y + self.mix(F.pad(y, (4, 0))), (1, 0), "replicate"))


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    first, mix = nn.Conv1d(2, 16, 3, padding=2), nn.Conv1d(16, 16, 3, dilation=2)
    return Model(causal, first=first, mix=mix, last=nn.Conv1d(16, 1, 2))


@pytest.fixture(scope="module")
def first(net):
    return anfopt.stream(net, torch.zeros(1, 2, 1))


@pytest.fixture
def live(first):
    return copy.copy(first)


def chunks(*sizes):
    dice = random.Random(0)
    return lambda: dice.choice(sizes)


def test_a_causal_model_answers_each_sample_at_once(net, live):
    x = torch.randn(1, 2, 30)
    parts = [live.push(row) for row in x.split(1, 2)]
    assert live.delay == 0 and {y.shape for y in parts} == {(1, 1, 1)}
    assert_same(joined([*parts, live.flush()]), net(x))


def test_the_caller_may_overwrite_chunks_and_results(net, live):
    x, buffer, parts = torch.randn(1, 2, 40), torch.empty(1, 2, 4), []
    for chunk in x.split(4, 2):
        y = live.push(buffer.copy_(chunk))
        parts.append(y.clone())
        buffer.fill_(torch.nan), y.fill_(torch.nan)
    assert_same(joined([*parts, live.flush()]), net(x))


@pytest.mark.parametrize(
    "bad",
    [
        [torch.zeros(1, 3, 4)],
        [torch.zeros(1, 2)],
        [torch.zeros(1, 2, 4, 1)],
        [torch.zeros(1, 2, 4).double()],
        [torch.zeros(1, 2, 4, device="meta")],
        [[1.0]],
        [],
        [torch.zeros(1, 2, 4)] * 2,
    ],
)
def test_a_bad_chunk_leaves_the_stream_usable(net, live, bad):
    x = torch.randn(1, 2, 9)
    head = live.push(x[..., :5])
    with pytest.raises(InputError, match=r"float32 1x2x\?, not|takes 1 chunks"):
        live.push(*bad)
    assert_same(joined([head, live.push(x[..., 5:]), live.flush()]), net(x))


def test_a_flushed_stream_starts_again_only_when_reset(net, live):
    assert live.flush().shape == (1, 1, 0)
    with pytest.raises(InputError, match="flushed: call reset"):
        live.push(torch.zeros(1, 2, 1))
    live.reset()
    live.push(torch.full((1, 2, 9), torch.nan))
    x = torch.randn(1, 2, 20, requires_grad=True)
    with torch.inference_mode():
        assert_same(streamed(live, x, chunks(3)), net(x))
    assert_same(streamed(live, x, chunks(3)), net(x))


def test_an_interrupted_push_does_not_go_on_with_half_its_state(live, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(plan.Plan, "program", lambda *_: 1 / 0)
        live.push(torch.zeros(1, 2, 3))
    with pytest.raises(InputError, match="interrupted"):
        live.push(torch.zeros(1, 2, 3))


def test_streams_share_a_plan_on_their_own_threads(net, live):
    others = [live, copy.deepcopy(live), anfopt.stream(net, torch.zeros(1, 2, 1))]
    assert {id(each._plan) for each in others} == {id(live._plan)}
    inputs = [torch.randn(1, 2, 150) for _ in others]
    with ThreadPoolExecutor(3) as pool:
        answers = pool.map(lambda each, x: streamed(each, x, chunks(1, 5)), others, inputs)
    for got, x in zip(answers, inputs, strict=True):
        assert_same(got, net(x))


def test_a_copy_goes_on_from_the_same_place(net, live):
    x, y = torch.randn(2, 1, 2, 30)
    head = [live.push(row) for row in x.split(1, 2)]
    other = copy.copy(live)
    live.push(y[..., :1]), live.push(y[..., :1])
    assert_same(joined([*head, other.push(y), other.flush()]), net(torch.cat([x, y], 2)))


def test_a_stream_keeps_the_weights_that_it_was_made_with():
    graph, x = Chain(0, ["with_residual"]).graph(30), torch.randn(1, 2, 30).double()
    want, old = anfopt.to_module(graph)(x), anfopt.stream(graph, x)
    next(iter(graph.weights())).load().add_(1)
    assert_same(streamed(old, x, chunks(4)), want)
    assert_same(streamed(anfopt.stream(graph, x), x, chunks(4)), anfopt.to_module(graph)(x))


def test_memory_stays_flat_while_the_lengths_change(monkeypatch):
    monkeypatch.setattr(plan, "_MOST_STEPS", 4)
    x = torch.randn(1, 2, 40).double()
    live, sizes = anfopt.stream(Chain(1, ["with_crop"]).graph(30), x), chunks(*range(40))

    steps, held = weakref.WeakSet(), set()
    for _ in range(40):
        live.push(x[..., : sizes()])
        steps.update(live._plan._steps.values())
        held.add(sum(each.untyped_storage().nbytes() for each in (*live._state, *live._waiting)))
    assert len(steps) == 4 and max(held) <= x[..., :4].nbytes


def test_several_inputs_at_their_own_rates_and_named_outputs():
    def forward(self, mel, source, speaker):
        y = self.up(mel) + source
        y = self.mix(torch.cat([y, speaker[..., None].expand(-1, -1, y.shape[2])], 1))
        return {"wave": y.transpose(1, 2), "gate": mel.sigmoid()}

    net = Model(forward, up=nn.ConvTranspose1d(3, 1, 8, 4, 2), mix=nn.Conv1d(3, 2, 3, padding=1))
    mel, source, speaker = torch.randn(2, 3, 9), torch.randn(2, 1, 36), torch.randn(2, 2)
    live = anfopt.stream(net, (mel, source, speaker), (2, 2, None))
    with pytest.raises(InputError, match="a multiple of 1 and 4 rows"):
        live.push(mel[..., :2], source[..., :4])
    parts = [*map(live.push, mel.split(2, 2), source.split(8, 2)), live.flush()]
    want = net(mel, source, speaker)
    for name, axis in (("wave", 1), ("gate", 2)):
        assert_same(joined([part[name] for part in parts], axis), want[name])


def test_a_model_that_pads_to_its_stride_ends_as_it_does_offline():
    def forward(self, x):
        return self.up(self.down(F.pad(x, (0, -x.shape[2] % 4))))[..., : x.shape[2]] + x

    net = Model(forward, down=nn.Conv1d(1, 2, 8, 4, 2), up=nn.ConvTranspose1d(2, 1, 8, 4, 2))
    live = anfopt.stream(net, torch.zeros(1, 1, 16))
    for length in (1, 21, 22, 23, 24):
        x = torch.randn(1, 1, length)
        assert_same(streamed(live, x, chunks(3)), net(x))


def test_a_length_that_the_model_refuses_can_be_made_up():
    chain, x = Chain(0, ["with_skip"]), torch.randn(1, 2, 32).double()
    live = anfopt.stream(chain.graph(64), x)
    head = live.push(x[..., :31])
    with pytest.raises(InputError, match="cannot take a recording of 31 rows"):
        live.flush()
    assert_same(joined([head, live.push(x[..., 31:]), live.flush()]), chain.offline(x))


def test_settings_in_buffers_are_followed():
    net = Model(
        lambda self, x: self.conv(F.pad(x, (max(self.reach, 1), 0))), conv=nn.Conv1d(1, 1, 3)
    )
    net.register_buffer("reach", torch.tensor(2))
    x = torch.randn(1, 1, 9)
    assert_same(streamed(anfopt.stream(net, x), x, chunks(2)), net(x))
    assert type(net.reach) is torch.Tensor


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_from_torch(kind):
    layer = kind(2, 3, num_layers=2, bias=kind != nn.RNN, batch_first=True)
    net = Model(lambda self, x: self.layer(x)[0], layer=layer)
    live, x = (
        anfopt.stream(anfopt.from_torch(net, torch.zeros(2, 3, 2)), torch.zeros(2, 0, 2), 1),
        torch.randn(2, 12, 2),
    )
    assert live.delay == 0
    assert_same(streamed(live, x, chunks(1, 2), 1, 1), net(x))


def test_a_two_way_layer_may_run_across_each_frame():
    def forward(self, x):
        return self.layer(x[0])[0]

    net = Model(forward, layer=nn.GRU(2, 3, batch_first=True, bidirectional=True))
    x = torch.randn(1, 7, 3, 2)
    live = anfopt.stream(anfopt.from_torch(net, x), x, 1)
    assert_same(streamed(live, x, chunks(1, 2), 1, 0), net(x))


@pytest.mark.parametrize(
    ("layer", "forward", "words"),
    [
        (nn.GroupNorm(1, 2), lambda s, x: s.layer(x), "GroupNorm 'layer'.*whole recording"),
        (nn.AdaptiveAvgPool1d(1), lambda s, x: x * s.layer(x), "'layer.*whole recording"),
        (nn.Softmax(2), lambda s, x: s.layer(x), "Softmax 'layer'.*whole recording"),
        (nn.LSTM(2, 2, bidirectional=True), lambda s, x: s.layer(x[0].T)[0], "'layer'.*whole"),
        (nn.CircularPad1d(1), lambda s, x: s.layer(x), "'layer'.*wrap around"),
        (nn.Upsample(None, 2, "linear", True), lambda s, x: s.layer(x), "'layer'.*the length"),
        (None, lambda _, x: x.flip(2), "Flip 'flip'.*whole recording"),
        (None, lambda _, x: F.scaled_dot_product_attention(*[x.mT] * 3), "Attention.*whole"),
        (None, lambda _, x: x - x[..., :1], "taken from an end"),
        (None, lambda _, x: torch.cat([x[..., -1:], x], 2), "taken from an end"),
        (None, lambda _, x: torch.cat([x, x], 2), "Concat.*depends on the length"),
        (None, lambda _, x: x + torch.arange(6.0), "position in time"),
        (None, lambda _, x: x[..., -1], "does not grow"),
    ],
)
def test_what_needs_the_whole_recording_is_named(layer, forward, words):
    x = torch.zeros(1, 2, 6)
    with pytest.raises(ModelError, match=words):
        anfopt.stream(anfopt.from_torch(Model(forward, layer=layer), x), x)


def test_a_model_may_work_in_place_on_its_input():
    net, x = Model(lambda _, x: x.mul_(2).cos()), torch.randn(1, 2, 9)
    before = x.clone()
    got = streamed(anfopt.stream(anfopt.from_torch(net, x), x), x, chunks(2))
    assert x.equal(before)
    assert_same(got, net(before))


def test_bad_arguments_are_named(net):
    x, graph = torch.zeros(1, 2, 6).double(), Chain(0, ["with_conv"]).graph(64)
    for model, example, axis, words in [
        (graph, x, 3, "no axis 3"),
        (graph, x, (2, 2), "axis must be"),
        (graph, [1.0], 0, "must be a tensor"),
        (graph, (x, x), 2, "takes 1 inputs"),
        (graph, x.float(), 2, "must be float64"),
        (graph, x[:, :1], 2, "must have shape"),
        (3, x, 2, "not a int"),
        (nn.Sequential(nn.Dropout()), x, 2, "'0' is training"),
    ]:
        with pytest.raises(InputError, match=words):
            anfopt.stream(model, example, axis)


def test_each_frame_of_a_video_is_streamed_under_a_budget():
    layers = (
        nn.Conv3d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv3d(16, 1, (1, 3, 3), padding=(0, 1, 1)),
    )
    net, x = nn.Sequential(*layers).requires_grad_(False), torch.randn(1, 1, 3, 192, 128)
    graph, budget = anfopt.from_torch(net, x), 2 << 20
    live = anfopt.stream(graph, x[:, :, :1], 2, max_memory=budget)
    assert_same(streamed(live, x, chunks(1), 2, 2), net(x))
    steps = [step for step in live._plan._steps.values() if step.rows[0]]
    assert all(peak_memory(step.graph) > budget for step in steps)
    for step in steps:
        assert any(
            isinstance(each.node.callee, Loop) for each in step.program.instructions if each.label
        )
    with pytest.raises(BudgetError, match="with the rows that it keeps") as caught:
        anfopt.stream(graph, x, 2, max_memory="256KiB")
    assert 2 * x[:, :, :2].nbytes < caught.value.smallest <= budget
