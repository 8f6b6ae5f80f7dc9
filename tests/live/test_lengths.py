"""Models that do something else at other lengths, and weights that change afterwards."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anfopt
from anfopt.cli.living import LiveStep
from anfopt.errors import InputError, ModelError
from anfopt.ops import interpolate

from .chains import assert_same, joined, streamed
from .test_stream import Model, chunks

EXAMPLE = torch.zeros(1, 2, 6)


def open_graph(net):
    return anfopt.from_torch(net, EXAMPLE, None, (({2: torch.export.Dim.AUTO},),))


@pytest.mark.parametrize(
    "forward",
    [
        lambda _, x: x / x.shape[2],
        lambda _, x: x[..., x.shape[2] // 4 :],
        lambda _, x: x * (2 if x.shape[2] > 20_000 else 3),
        lambda _, x: x * (2 if x.shape[2] % 7 == 3 else 3),
        lambda _, x: x[..., :20_000],
        lambda _, x: x[..., -20_000:],
        lambda _, x: F.pad(x, (0, 2), value=float(x.shape[2])),
        lambda _, x: x * (x.shape[2] // 5000 + 1),
        lambda _, x: x + torch.ones_like(x) / x.shape[2],
        lambda _, x: x / x.shape[2] + x,
        lambda _, x: x * (2 if int(x.shape[2]) > 20_000 else 3),
        lambda self, x: self.gru(x.mT)[0].mT * (2 if x.shape[2] > 20_000 else 3),
    ],
)
def test_what_depends_on_the_length_is_named(forward):
    with pytest.raises(ModelError, match="depends on the length"):
        anfopt.stream(Model(forward, gru=nn.GRU(2, 2, batch_first=True)), EXAMPLE)


def test_a_mask_of_late_positions_is_named():
    net = Model(lambda _, x: x * (torch.arange(x.shape[2]) < 10**7))
    with pytest.raises(ModelError, match=r"Mul 'mul'.*depends on the position"):
        anfopt.stream(net, EXAMPLE)


def test_a_mask_of_ones_and_a_recurrent_module_stream():
    def forward(self, x):
        y = self.lstm((x * torch.ones_like(x)).mT)[0].mT.clone()
        y[:, 0].relu_()
        return F.interpolate(y, scale_factor=3)

    net, x = Model(forward, lstm=nn.LSTM(2, 3, 2, batch_first=True)), torch.randn(1, 2, 20)
    assert_same(streamed(anfopt.stream(net, EXAMPLE), x, chunks(7)), net(x))


@pytest.mark.parametrize(
    "forward",
    [
        lambda _, x: x[..., :4],
        lambda _, x: x[..., -4:],
        lambda _, x: F.adaptive_avg_pool1d(x, 3),
        lambda _, x: F.interpolate(x, 12),
        lambda _, x: F.interpolate(x, 6, mode="linear").cos(),
        lambda _, x: x * (torch.arange(6) < 5000),
    ],
)
def test_one_length_does_not_show_where_a_number_of_rows_came_from(forward, tmp_path):
    torch.export.save(torch.export.export(Model(forward), (EXAMPLE,)), tmp_path / "m.pt2")
    with pytest.raises(ModelError, match="cannot run live: the graph is for one length"):
        anfopt.stream(tmp_path / "m.pt2", EXAMPLE)


def test_one_length_shows_crops_and_factors():
    net = Model(lambda _, x: F.interpolate(F.avg_pool1d(x[:, :1, 1:-1], 2), scale_factor=2))
    graph, x = anfopt.from_torch(net, EXAMPLE), torch.randn(1, 2, 21)
    assert_same(streamed(anfopt.stream(graph, EXAMPLE), x, chunks(4)), net(x))
    with pytest.raises(ModelError, match="the graph is for one length"):
        anfopt.stream(graph.clone(), EXAMPLE)


def test_onnx_of_one_length_pools_by_a_factor_but_not_to_a_few_rows(tmp_path):
    example, x, path = torch.randn(1, 2, 64), torch.randn(1, 2, 101), tmp_path / "m.onnx"
    net = Model(lambda _, x: F.max_pool1d(x, 4))
    anfopt.save(anfopt.from_torch(net, example), path)
    assert_same(streamed(anfopt.stream(path, example), x, chunks(7)), net(x))
    torch.onnx.export(net, (example,), path, dynamo=False)
    assert_same(streamed(anfopt.stream(path, example), x, chunks(7)), net(x))
    torch.onnx.export(
        Model(lambda _, x: F.adaptive_avg_pool1d(x, 4)), (example,), path, dynamo=False
    )
    with pytest.raises(ModelError, match="the graph is for one length"):
        anfopt.stream(path, example)


def test_positions_of_a_resize_stay_exact_in_a_long_recording():
    net, x = Model(lambda _, x: F.interpolate(x, None, 3, "linear")), torch.randn(1, 2, 20_000)
    got = streamed(anfopt.stream(open_graph(net), EXAMPLE), x, chunks(200))
    assert_same(got, net(x.double()).float())


@pytest.mark.parametrize(
    "forward",
    [lambda _, x: x * (2 if x.shape[2] < 20 else 3), lambda _, x: x / min(x.shape[2], 20)],
)
def test_a_recording_cannot_end_where_its_rows_would_have_been_others(forward):
    net, x = Model(forward), torch.randn(1, 2, 20)
    live = anfopt.stream(net, EXAMPLE)
    head = live.push(x[..., :9])
    with pytest.raises(InputError, match="would have made other rows"):
        live.flush()
    assert_same(joined([head, live.push(x[..., 9:]), live.flush()]), net(x))


def test_a_short_recording_is_padded_as_offline_and_has_no_saved_step():
    net = Model(lambda _, x: F.pad(x, (0, max(0, 20 - x.shape[2]))).cos())
    graph = open_graph(net)
    live = anfopt.stream(graph, EXAMPLE)
    for length in (7, 19, 25):
        x = torch.randn(1, 2, length)
        assert_same(streamed(live, x, chunks(3)), net(x))
    with pytest.raises(ModelError, match="differs in short recordings"):
        LiveStep(graph, {"": "2:4"}, None)


def test_reflected_endings_have_their_rows_and_the_first_weights():
    def forward(self, x):
        return self.conv(F.pad(x, (0, -x.shape[2] % 4), "reflect") if x.shape[2] % 4 else x)

    net = Model(forward, conv=nn.Conv1d(2, 2, 4, 4))
    live, inputs = anfopt.stream(net, EXAMPLE), [torch.randn(1, 2, n) for n in (21, 22, 23, 24)]
    wanted = [net(x) for x in inputs]
    net.conv.weight.add_(1)
    for x, want in zip(inputs, wanted, strict=True):
        assert_same(streamed(live, x, chunks(4)), want)


def test_a_long_crop_is_not_taken_for_a_cut():
    x = torch.randn(1, 2, 610)
    live = anfopt.stream(Model(lambda _, x: x[..., 600:]), EXAMPLE)
    assert_same(streamed(live, x, chunks(200)), x[..., 600:])


def test_a_large_resize_is_not_asked_about_huge_lengths(monkeypatch):
    table, rows = interpolate._table, []
    monkeypatch.setattr(
        interpolate, "_table", lambda op, dtype: rows.append(op.axes[0].rows) or table(op, dtype)
    )
    net = Model(lambda _, x: F.interpolate(x, None, 256, "linear"))
    anfopt.stream(open_graph(net), EXAMPLE)
    assert max(rows) < 1 << 18
