"""One capture serves every size, for as long as the model's Python goes the same way."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anfopt
from anfopt.capture import calling, tracing
from anfopt.capture.stamps import Stamp

pytestmark = pytest.mark.usefixtures("no_grad")


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.down, self.norm = nn.Conv2d(3, 4, 3, 2, 1), nn.GroupNorm(2, 4)
        self.function = function
        self.eval()

    def forward(self, x, *others):
        return self.function(self.norm(self.down(x)).relu_(), x, *others)


@pytest.fixture
def captures(monkeypatch):
    made, capture = [], calling.capture
    monkeypatch.setattr(calling, "capture", lambda *args: made.append(capture(*args)) or made[-1])
    return made


@pytest.fixture
def no_export(monkeypatch):
    monkeypatch.setattr(tracing, "exported", lambda *args: pytest.fail("it was exported"))


def same(fast, model, *args):
    torch.testing.assert_close(fast(*args), model(*args), rtol=1e-4, atol=1e-4)


def counts(function, shapes, captures):
    """How many captures there have been after each shape."""
    model = Model(function)
    fast = anfopt.compile(model)
    return [same(fast, model, torch.randn(shape)) or len(captures) for shape in shapes]


def attending(y, x):
    batch, channels, height, width = y.shape
    assert channels == 4 and torch.jit.isinstance(y, torch.Tensor)
    rows = y.view(batch, 1, channels, height * width).transpose(2, 3)
    y = F.scaled_dot_product_attention(rows, rows, rows).transpose(2, 3).reshape(y.shape)
    y = F.interpolate(y, size=x.shape[2:], mode="bilinear") * torch.tensor(0.5)
    return y + torch.arange(x.size(3)) / width, height + 1, y.shape


def test_batch_and_extents_vary_down_to_one(captures, planned, no_export):
    shapes = [(1, 3, 8, 8), (1, 3, 9, 14), (3, 3, 4, 4), (1, 3, 1, 1), (1, 3, 8, 8)]
    assert counts(attending, shapes, captures) == [1] * 5
    assert len(planned) == 4


def test_a_branch_on_a_size_is_captured_once_each_way(captures, no_export):
    def padded(y, x):
        return F.pad(y, (0, 0, 0, 1)) if y.shape[2] % 2 else -y

    shapes = [(1, 3, height, 5) for height in (8, 12, 6, 16, 10, 8, 6)]
    assert counts(padded, shapes, captures) == [1, 1, 2, 2, 2, 2, 2]


@pytest.mark.parametrize(
    "function",
    [
        lambda y, x: y * y.squeeze().dim(),
        lambda y, x: sum(part.sum() * n for n, part in enumerate(y.split(2, 2))),
        lambda y, x: torch.stack([row * n for n, row in enumerate(y)]),
        lambda y, x: y + y[:, :, :, :4].is_contiguous(),
        lambda y, x: y + (y.shape[2:] == x[:, :, ::3, ::2].shape[2:]),
        lambda y, x: y + {4: 1.0}.get(int(y.shape[2]), 2.0),
        lambda y, x: y + (torch.numel(y) > 70) + y.stride(2),
        lambda y, x: y.unsqueeze_(0) * y.shape[3],
        lambda y, x: y * y.amax().item() * y.shape[3],
    ],
)
def test_whatever_is_asked_of_a_tensor_is_asked_again(function, captures):
    counts(function, [(1, 3, 8, 8), (2, 3, 3, 10), (1, 3, 8, 8)], captures)
    assert len(captures) <= 2


def test_an_input_of_which_only_the_size_is_read(captures):
    model = Model(lambda y, x, like: y + 1 if like.shape[0] > 3 else y * len(like))
    fast = anfopt.compile(model)
    for length in (5, 2, 3, 4):
        same(fast, model, torch.randn(1, 3, 4, 4), torch.empty(length))
    assert len(captures) == 2


def test_a_call_that_is_turned_away_leaves_no_trace():
    def run(wrap):
        def noting(y, x, seen):
            seen.append(y.shape[2])
            x += 1
            with torch.autocast("cpu"):
                return y + torch.rand(1) + (random.random() if y.shape[2] > 3 else 2)

        torch.manual_seed(0), random.seed(0)
        call, results = wrap(Model(noting)), []
        for height in (4, 8, 5, 12):
            x, seen = torch.randn(1, 3, height, 4), []
            results.append((call(x, seen), x, seen, torch.is_autocast_enabled("cpu")))
        return results

    torch.testing.assert_close(run(anfopt.compile), run(lambda model: model), rtol=1e-4, atol=1e-4)


def test_a_size_that_the_model_refuses_is_refused_as_in_eager(captures, planned):
    def checked(y, x):
        if y.shape[2] > 4:
            raise ValueError("too tall")
        return F.max_pool2d(y, 2)

    model = Model(checked)
    fast = anfopt.compile(model)
    same(fast, model, torch.randn(1, 3, 8, 8))
    with pytest.raises(ValueError, match="too tall"):
        fast(torch.randn(1, 3, 10, 8))
    with pytest.raises(RuntimeError, match="too small"):
        fast(torch.randn(1, 3, 2, 8))
    before, plans = len(captures), len(planned)
    same(fast, model, torch.randn(1, 3, 6, 8))
    assert len(captures) == before and len(planned) == plans + 1
    assert len(planned[-1].source.cnodes()) == len(planned[0].source.cnodes())


def test_random_sizes_and_layouts_within_a_budget(captures, planned):
    def joined(y, x):
        y = F.interpolate(y, scale_factor=2)
        if y.shape[3] != x.shape[3]:
            x = F.pad(x, (0, y.shape[3] - x.shape[3], 0, 0), "replicate")
        return torch.cat([y[:, :, : x.shape[2]], x], 1)

    model = Model(joined)
    fast, draw = anfopt.compile(model, max_memory="256KiB"), random.Random(0).randint
    for number in range(8):
        x = torch.randn(draw(1, 2), 3, draw(1, 40), draw(1, 24))
        same(fast, model, x.to(memory_format=torch.channels_last) if number % 3 else x)
    assert len(captures) == 2 and len(planned) == 8
    assert all(result.report.after.memory_tuned <= 256 << 10 for result in planned)


@pytest.mark.parametrize(
    "change",
    [
        lambda net: setattr(net[0], "stride", (2, 1)),
        lambda net: setattr(net[0], "bias", nn.Parameter(torch.randn(4))),
        lambda net: setattr(net[1], "eps", 0.5),
        lambda net: setattr(net[2], "negative_slope", 0.5),
        lambda net: nn.utils.parametrizations.spectral_norm(net[0]).eval(),
    ],
)
def test_a_standard_layer_is_read_on_every_call(change, captures):
    net = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.LeakyReLU()).eval()
    fast, x = anfopt.compile(net), torch.randn(1, 3, 8, 8)
    same(fast, net, x)
    change(net)
    same(fast, net, x)
    assert len(captures) == 2


def test_a_layer_that_the_call_itself_changes():
    class Changing(Model):
        def forward(self, x):
            self.down.stride = (1, 1)
            y = self.down(x)
            self.down.stride = (2, 2)
            return y, self.down(x)

    model = Changing(None)
    same(anfopt.compile(model), model, torch.randn(1, 3, 8, 8))


def caught(y, x):
    try:
        return y.view(-1, 7)
    except RuntimeError:
        return -y


@pytest.mark.parametrize(
    "function",
    [
        caught,
        lambda y, x: y + (x.contiguous() is x),
        lambda y, x: y + len({x, x.contiguous()}),
        lambda y, x: y + (y[:, :, :4].reshape(-1)._base is None),
        lambda y, x: (
            y + torch.broadcast_tensors(torch.ones(1, 4, 4, 4), y[:, :, :1, :1])[0].size(0)
        ),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_what_torch_decides_by_size_or_layout_is_decided_again(function, order):
    model = Model(function)
    fast = anfopt.compile(model)
    inputs = [torch.randn(1, 3, 8, 8), torch.randn(2, 3, 10, 14), torch.randn(1, 3, 8, 8).mT]
    for x in inputs[::order]:
        same(fast, model, x)


def test_a_fixed_tensor_may_change_its_shape_in_place(captures):
    shapes = [(1, 3, height, 4) for height in (4, 6, 8)]
    assert counts(lambda y, x: y + torch.ones(2).unsqueeze_(0), shapes, captures) == [1] * 3


def test_a_graph_break_on_the_first_call_alone(captures):
    class Lazy(Model):
        is_ready = False

        def forward(self, x):
            if not self.is_ready:
                torch._dynamo.graph_break()
                self.is_ready = True
            return self.down(x)

    model = Lazy(None)
    fast, kinds = anfopt.compile(model), []
    for height in (8, 8, 10, 12, 6):
        same(fast, model, torch.randn(1, 3, height, 8))
        kinds.append([each.is_unsized for each in captures])
    assert kinds[2][-1] and kinds[2] == kinds[-1]


def test_a_new_size_reads_the_weights_once(monkeypatch):
    fast, summarize, reads = anfopt.compile(Model(lambda y, x: y)), Stamp._summarize, []
    monkeypatch.setattr(Stamp, "_summarize", lambda stamp: reads.append(1) or summarize(stamp))
    for height in range(4, 8):
        fast(torch.randn(1, 3, height, 4))
    assert len(reads) == 4
