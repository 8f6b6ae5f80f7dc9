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
    ],
)
def test_what_depends_on_the_length_is_named(forward):
    with pytest.raises(ModelError, match="depends on the length"):
        anfopt.stream(Model(forward), EXAMPLE)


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
    net = nn.Upsample(scale_factor=256, mode="linear")
    anfopt.stream(anfopt.from_torch(net, EXAMPLE), EXAMPLE)
    assert max(rows) < 256 * 300  # not 256 times the rows of the result
