"""Loops that run from a tape, against the same loops taken step by step."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

from anfopt.check.compare import relative_error
from anfopt.errors import InputError
from anfopt.runtime.cpu import taping
from anfopt.runtime.cpu.tape import Place, Tape, _Buffers
from anfopt.runtime.execution import Execution

from ..test_steps import WIDTH, Net, nets, streamed, tiles


@contextlib.contextmanager
def counted(owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as calls:
        yield calls


def untaped():
    return mock.patch.object(taping.TapedLoop, "__call__", return_value=False)


@given(nets, tiles, st.integers(1, 2), st.sampled_from(["planar", "channels last", "cut"]))
def test_a_tape_gives_the_answer_of_the_steps(layers, tile, batch, layout):
    torch.manual_seed(0)
    module, x = Net([("conv", 0, 0), *layers]), torch.randn(batch, WIDTH, 36, 20)
    tuned = streamed(module, x, tile=tile)
    if layout == "channels last":
        x = x.contiguous(memory_format=torch.channels_last)
    elif layout == "cut":
        x = F.pad(x, (1, 2, 3, 0))[..., 3:, 1:-2]
    with counted(Tape, "play") as played:
        first, second = tuned(x), tuned(-x)
    assume(played.called)
    with untaped():
        torch.testing.assert_close((first, second), (tuned(x), tuned(-x)), rtol=1e-5, atol=1e-5)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.gate = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 32, 1)
        self.last = nn.Conv2d(32, 12, 3, padding=1)

    def forward(self, x):
        y = F.mish((self.first(x) - 0.4) / 0.2)
        y = F.avg_pool2d(y * F.hardsigmoid(self.gate(y.mean((2, 3), keepdim=True))), 3, 1, 1)
        return (F.pixel_shuffle(self.last(F.elu(y)), 2) + F.interpolate(x, None, 2)).tanh()


@pytest.fixture(scope="module")
def gated():
    torch.manual_seed(0)
    module, x = Gated(), torch.rand(1, 3, 64, 40)
    return streamed(module, x, tile={"H": 8}), x, module(x)


def test_gates_pools_shuffles_and_few_channels_need_no_step_in_python(gated):
    tuned, x, want = gated
    with counted(Execution, "step") as stepped, counted(Tape, "play") as played:
        assert relative_error(tuned(x), want) < 1e-5
    assert played.call_count > 1 and not stepped.called


def test_threads_share_a_tape(gated):
    tuned, x, _ = gated
    inputs = [x * scale for scale in torch.linspace(0.1, 1, 12)]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(tuned, inputs), map(tuned, inputs)))


@pytest.mark.parametrize(
    "place",
    [
        lambda y: torch.zeros_like(y),
        lambda y: torch.zeros_like(y, memory_format=torch.channels_last),
        lambda y: torch.zeros(1, 6, 128, 170)[:, ::2, :, 5:165:2],
        lambda y: torch.zeros_like(y, dtype=torch.float64),
    ],
    ids=["planar", "channels last", "with gaps", "float64"],
)
def test_an_output_goes_into_the_callers_memory(gated, place):
    tuned, x, want = gated
    out = place(want)
    version = out._version
    assert tuned.run_flat([x], {0: out})[0] is out and out._version > version
    assert relative_error(out.float(), want) < 1e-5
    assert out._base is None or out._base.count_nonzero() == want.count_nonzero()


def test_memory_that_does_not_suit_is_refused(gated):
    tuned, x, want = gated
    with pytest.raises(RuntimeError):
        tuned.run_flat([x], {0: torch.zeros(1, 3, 64, 80)})
    with pytest.raises(RuntimeError, match="single memory location"):
        tuned.run_flat([x], {0: torch.zeros(1, 1, 128, 80).expand(want.shape)})
    with pytest.raises(InputError, match="expected f32"):
        tuned.run_flat([x.half()])


def test_a_negated_view_is_read_as_its_numbers(gated):
    tuned, x, want = gated
    assert relative_error(tuned(torch._neg_view(-x)), want) < 1e-5


def test_a_block_that_is_mostly_gaps_is_not_used():
    buffers = _Buffers(0)
    buffers.keep_only([])
    _, pin = buffers.take(16 << 20), buffers.take(64)
    assert not copy.deepcopy(buffers).is_wasteful()
    buffers.keep_only([Place(0, 0, (), pin)])
    buffers.take(17 << 20)
    assert buffers.is_wasteful()


def test_a_loop_of_very_many_steps_is_not_recorded():
    module, x = nn.Conv1d(16, 16, 3), torch.randn(1, 16, 400)
    with mock.patch.object(taping, "_MOST_READS", 100), counted(Tape, "play") as played:
        assert relative_error(streamed(module, x, tile={"W": 4})(x), module(x)) < 1e-5
    assert not played.called


@given(st.lists(st.tuples(st.lists(st.sampled_from([1, 64, 700, 4096])), st.randoms()), max_size=8))
def test_buffers_that_are_alive_together_lie_apart(steps):
    buffers, live = _Buffers(640), {}
    for sizes, random in steps:
        live = {start: size for start, size in live.items() if random.random() < 0.5}
        buffers.keep_only([Place(0, 0, (), start) for start in live])
        for size in sizes:
            start = buffers.take(size)
            assert start % 64 == 0 and 640 <= start <= buffers.end - size
            assert all(start + size <= other or other + n <= start for other, n in live.items())
            live[start] = size
