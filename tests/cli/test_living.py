"""`anfopt optimize --live`."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from anfopt.live import saved


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv1d(1, 4, 4, 2, 1, padding_mode="reflect")
        self.up = nn.ConvTranspose1d(4, 1, 4, 2, 1)
        self.eval().requires_grad_(False)

    def forward(self, x, gain):
        return self.up(self.down(x).tanh()) * gain + x


@pytest.fixture(scope="module")
def codec(export):
    torch.manual_seed(0)
    return (net := Codec()), export(net, torch.zeros(1, 1, 30), torch.ones(1))


def in_onnx_runtime(path):
    session = onnxruntime.InferenceSession(path)
    inputs = session.get_inputs()
    state = [torch.zeros(x.shape, dtype=torch.long if "int" in x.type else None) for x in inputs]

    def step(*args):
        feed = {x.name: value.numpy() for x, value in zip(inputs, args, strict=True)}
        return map(torch.from_numpy, session.run(None, feed))

    return step, state[2:]


def in_torch(path):
    program = torch.export.load(path)
    inputs = (x for x in program.graph.nodes if x.name in program.graph_signature.user_inputs)
    state = [torch.zeros(x.meta["val"].shape, dtype=x.meta["val"].dtype) for x in inputs]
    return program.module(), state[2:]


def looped(step, state, x, gain):
    """As the guide does it."""
    parts, sent = [], 0
    while not state[0][2]:
        chunk = x[..., sent : sent + 4]
        if chunk.shape[2] < 4:
            state[0][1] = x.shape[2]
        y, *state = step(
            nn.functional.pad(chunk, (0, 4 - chunk.shape[2]), value=np.nan), gain, *state
        )
        parts.append(y[..., state[0][3] : state[0][4]])
        sent += 4
    return torch.cat(parts, 2)


@pytest.mark.parametrize(("name", "load"), [("step.onnx", in_onnx_runtime), ("step.pt2", in_torch)])
def test_the_step_runs_in_a_stock_runtime(anfopt, codec, name, load):
    net, path = codec
    ran = anfopt("optimize", path, "-o", name, "--live", "2:4")
    assert ran.status == 0, ran
    text = " ".join(ran.out.split())
    assert f"Same answer: {name} in a loop" in text and "must leave 0 when divided by 2" in text
    (step, state), gain = load(name), torch.tensor([3.0])
    for length in (2, 22, 24):
        x = torch.randn(1, 1, length)
        got = looped(step, [each.clone() for each in state], x, gain)
        torch.testing.assert_close(got, net(x, gain), atol=1e-5, rtol=0)
    with pytest.raises(Exception, match=r"out of (data bounds|range)"):
        looped(step, state, torch.randn(1, 1, 21), gain)


def test_a_wrong_step_is_not_written(anfopt, codec, monkeypatch, tmp_path):
    monkeypatch.setattr(saved, "_folded", lambda at, *_: at)
    ran = anfopt("optimize", codec[1], "-o", "step.onnx", "--live", "x=-1:4")
    assert ran.status == 1 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("2", "AXIS:CHUNK"),
        ("2:0", "AXIS:CHUNK"),
        ("2:3", "a multiple of 2 rows"),
        ("5:4", "no input has that axis"),
        ("gain=2:4", "'gain' has no axis 2"),
        ("y=2:4", "no input 'y'"),
    ],
)
def test_a_bad_flag_is_named(anfopt, codec, flag, words):
    assert words in " ".join(
        anfopt("optimize", codec[1], "-o", "s.onnx", "--live", flag).error.split()
    )
