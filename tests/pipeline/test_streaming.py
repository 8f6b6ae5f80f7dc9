"""Runs from sources to sinks give the unsplit model's answer, by windows and within the budget."""

import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn

import anfopt
from anfopt.analysis.storage import is_parked
from anfopt.data import Sink, Source, create_sink, open_source
from anfopt.data.base import pieces
from anfopt.errors import BudgetError, InputError
from anfopt.pipeline.streaming import Streamer
from anfopt.runtime.cpu import heap


class Counted(Source):
    name = "counted"

    def __init__(self, array, chunks, fails_at=None):
        self.array, self.shape, self.dtype, self.chunks = array, array.shape, array.dtype, chunks
        self.counts = np.zeros([-(-n // c) for n, c in zip(self.shape, chunks, strict=True)], int)
        self.largest, self.fails_at = 0, fails_at

    def _read(self, box):
        for index, _, _ in pieces(box, self.chunks):
            self.counts[index] += 1
        if self.fails_at and self.counts[self.fails_at]:
            raise ValueError("a damaged tile")
        self.largest = max(self.largest, self.array[box].nbytes)
        return self.array[box]


class Filled(Sink):
    name = "filled"

    def __init__(self, like, chunks, is_full=False):
        self.array = np.zeros_like(like)
        self.shape, self.dtype, self.chunks, self.is_full = like.shape, like.dtype, chunks, is_full
        self.counts = np.zeros([-(-n // c) for n, c in zip(self.shape, chunks, strict=True)], int)

    def _write(self, box, array):
        if self.is_full:
            raise OSError(28, "No space left on device")
        for part, chunk, size in zip(box, self.chunks, self.shape, strict=True):
            assert not part.start % chunk and (not part.stop % chunk or part.stop == size)
        for index, _, _ in pieces(box, self.chunks):
            self.counts[index] += 1
        self.array[box] = array


class Wrapped(nn.Module):
    """From bytes to floats, both with their channels last and with no batch."""

    def __init__(self, rank, norm=False, width=8):
        super().__init__()
        torch.manual_seed(0)
        conv = getattr(nn, f"Conv{rank}d")
        self.first, self.down = conv(3, width, 3, padding=1), conv(width, width, 3, 2, 1)
        self.norm = nn.GroupNorm(2, width) if norm else nn.Identity()
        self.last = conv(width, 2, 3, padding=1)
        self.eval()

    def forward(self, x):
        x = self.norm(self.first(x.movedim(-1, 0)[None].float() / 255)).relu()
        x = x + nn.functional.interpolate(self.norm(self.down(x)), scale_factor=2.0)
        return self.last(x)[0].movedim(0, -1)


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def prepared(model, x, budget, **keywords):
    tensor = torch.from_numpy(x)
    with torch.no_grad():
        want = model(tensor)
    want = want.numpy() if torch.is_tensor(want) else [each.numpy() for each in want]
    return Streamer(anfopt.from_torch(model, (tensor,)), max_memory=budget, **keywords), want


def assert_same(got, want):
    assert np.abs(got - want).max() <= 1e-4 * np.abs(want).max()


def plan_of(streamer):
    return streamer._plans.values()[-1].graph


@pytest.mark.parametrize(
    ("shape", "chunks", "written", "norm"),
    [
        ((96, 12_000, 3), (32, 512, 3), (64, 256, 2), False),
        ((96, 12_000, 3), (2, 12_000, 3), (3, 12_000, 2), True),
        ((1000, 1000, 3), (1, 1, 1), (1, 1, 1), False),
        ((1_000_000, 3), (4096, 3), (1000, 2), True),
        ((64, 128, 128, 3), (16, 32, 32, 3), (32, 32, 32, 1), False),
    ],
    ids=["tiles", "strips and norms", "raw", "audio", "volume"],
)
def test_each_chunk_is_decoded_once_and_written_once(shape, chunks, written, norm):
    x = noise(*shape)
    streamer, want = prepared(Wrapped(len(shape) - 1, norm), x, "6MiB")
    is_raw = max(chunks) == 1
    source, sink, told = Counted(x, chunks), Filled(want, written), []
    if is_raw:
        source, sink._write = open_source(x), sink.array.__setitem__
    assert streamer.run([source], {0: sink}, told.append) == [None]
    assert_same(sink.array, want)
    assert want.nbytes > 6 << 20
    assert is_raw or ((source.counts == 1).all() and (sink.counts == 1).all())
    assert is_raw or source.largest < x.nbytes / 8
    assert told == sorted(told) and told[-1] == 1 and 0.2 < told[len(told) // 2] < 0.8


def test_a_norms_operand_is_parked_on_disk_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("ANFOPT_SCRATCH", str(tmp_path))
    model = Wrapped(2, norm=True)
    model.first = nn.Sequential(nn.Conv2d(3, 64, 1), nn.Conv2d(64, 8, 7, padding=3))
    x = noise(512, 512, 3)
    streamer, want = prepared(model, x, "7MiB")
    sink = Filled(want, (64, 64, 2))
    streamer.run([open_source(x)], {0: sink}, lambda _: [*tmp_path.iterdir()] and pytest.fail())
    assert_same(sink.array, want)
    assert any(map(is_parked, plan_of(streamer).cnodes()))

    monkeypatch.setattr("anfopt.data.scratch.Scratch.free_bytes", lambda _: 1 << 20)
    streamer, _ = prepared(model, x, "7MiB")
    streamer.run([open_source(x)], {0: (sink := Filled(want, (64, 64, 2)))})
    assert_same(sink.array, want)
    assert all(n.abstract.nbytes < 1 << 20 for n in plan_of(streamer).cnodes() if is_parked(n))


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding=1)

    def forward(self, x):
        y = self.conv(x)
        return y, y - y.mean(), y, x, x[:, :, 5:9].flip(2), y.amax()


def test_outputs_that_are_read_again_repeated_or_the_input_itself():
    x = noise(1, 2, 1000, 1000).astype(np.float32)
    streamer, wanted = prepared(Several().eval(), x, "7MiB")
    sinks = {i: Filled(wanted[i], (1, 1, 100, 100)) for i in range(4)}
    rest = streamer.run([Counted(x, (1, 1, 128, 128))], sinks)[4:]
    got = [*(sink.array for sink in sinks.values()), *(value.numpy() for value in rest)]
    for each, want in zip(got, wanted, strict=True):
        assert_same(each, want)


class Sorts(nn.Module):
    def forward(self, x):
        return x.flatten().median()


def test_an_input_that_an_operator_needs_whole_counts():
    x = noise(2000, 2000)
    with pytest.raises(BudgetError) as caught:
        prepared(Sorts(), x, "3MiB")[0].run([Counted(x, (64, 64))], {})
    assert caught.value.smallest > x.nbytes
    streamer, want = prepared(Sorts(), x, caught.value.smallest)
    assert streamer.run([source := Counted(x, (64, 64))], {})[0].item() == want
    assert (source.counts == 1).all()


def test_a_format_without_windows_is_refused_by_name():
    x = noise(1200, 1200, 3)
    streamer, want = prepared(Wrapped(2), x, "4MiB")
    with pytest.raises(BudgetError, match="counted can only be decoded whole"):
        streamer.run([Counted(x, x.shape)], {0: Filled(want, (64, 64, 2))})


def test_failures_and_interrupts_are_passed_on_and_leave_no_thread():
    x = noise(600, 600, 3)
    streamer, want = prepared(Wrapped(2), x, "5MiB")
    threads, chunks = threading.active_count(), (64, 64, 3)

    def interrupt(done):
        if done > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(InputError, match="cannot read counted: a damaged tile"):
        streamer.run([Counted(x, chunks, fails_at=(5, 5, 0))], {0: Filled(want, chunks)})
    with pytest.raises(InputError, match="cannot write filled: No space left"):
        streamer.run([Counted(x, chunks)], {0: Filled(want, chunks, is_full=True)})
    with pytest.raises(KeyboardInterrupt):
        streamer.run([Counted(x, chunks)], {0: Filled(want, chunks)}, interrupt)
    assert threading.active_count() == threads
    streamer.run([Counted(x, chunks)], {0: (sink := Filled(want, chunks))})
    assert_same(sink.array, want)
    assert len(streamer._plans.values()) == 1


class Changes(nn.Module):
    def forward(self, x):
        return x.add_(1) * 2


def test_a_model_that_writes_to_its_input_leaves_the_source_alone():
    x = np.ones((8, 8), np.float32)
    streamer = Streamer(anfopt.from_torch(Changes(), (torch.ones(8, 8),)))
    assert (streamer.run([open_source(x)], {})[0] == 4).all()
    assert (x == 1).all()


def test_a_plan_for_over_two_billion_pixels_is_no_larger():
    def nodes(side):
        x = np.broadcast_to(np.uint8(1), (side, side, 3))
        example = torch.empty(1, dtype=torch.uint8).expand(x.shape)
        streamer = Streamer(anfopt.from_torch(Wrapped(2), (example,)), max_memory="32MiB")
        sink = Filled(np.zeros((1, 1, 2), np.float32), (256, 256, 2), is_full=True)
        sink.shape = (side, side, 2)
        with pytest.raises(InputError, match="No space left"):  # so the run has begun
            streamer.run([open_source(x)], {0: sink})
        return len(list(plan_of(streamer).all_cnodes()))

    assert nodes(200_000) <= 2 * nodes(20_000)  # its last band may differ


MEASURED = """
import sys, anfopt
from anfopt.data import create_sink, open_source
from anfopt.pipeline.streaming import Streamer
from anfopt.target import machine
streamer, meter = Streamer(anfopt.load(sys.argv[1]), max_memory="16MiB"), machine.meter("cpu")
for _ in range(2):  # the first plans, and loads the libraries
    meter.start()
    with open_source(sys.argv[2]) as source:
        with create_sink(sys.argv[3], streamer.outputs([source])[0].sizes, "f4", "YXC") as sink:
            streamer.run([source], {0: sink})
print(meter.peak())
"""


def test_resident_memory_stays_within_the_budget(tmp_path):
    x, model = noise(200, 20_000, 3), Wrapped(2, norm=True)
    paths = [tmp_path / name for name in ("model.anf", "in.tif", "out.tif")]
    anfopt.save(anfopt.from_torch(model, (torch.from_numpy(x),)), paths[0])
    with create_sink(paths[1], x.shape, x.dtype, "YXC") as sink:
        sink.write((), x)
    printed = subprocess.check_output([sys.executable, "-c", MEASURED, *paths], text=True)
    assert 0 < int(printed) <= (16 << 20) + heap._GRACE  # the output alone has 31 MiB
    with torch.no_grad(), open_source(paths[2]) as result:
        assert_same(result.read(), model(torch.from_numpy(x)).numpy())
