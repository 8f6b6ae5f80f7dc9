"""Step kernels. Without a GPU, a recording of torch's operators stands in for a CUDA graph."""

import contextlib
import shutil
import threading

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import anfopt
from anfopt.check.compare import relative_error
from anfopt.errors import DeviceError, ModelError, StrategyError
from anfopt.runtime.cpu.device import Cpu
from anfopt.runtime.cuda import graphs as cuda_graph
from anfopt.runtime.cuda.device import Cuda
from anfopt.runtime.device import Workspace

TILES = [{"H": 1}, {"H": 8}, {"H": 8, "W": 8}]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, 3, 5, padding=2), nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x):
        return self.b(torch.sin(self.a(x))) + x


def case(dtype=torch.float64):
    torch.manual_seed(0)
    module = Net().to(dtype).eval().requires_grad_(False)
    inputs = [torch.randn(1, 3, 64, 24, dtype=dtype) for _ in range(2)]
    return module, anfopt.from_torch(module, (inputs[0],)), inputs


def planned(graph, kernels, tile, **keywords):
    strategy = {"regions": [{"tile": tile, "kernels": kernels}]}
    return anfopt.optimize(graph, strategy=strategy, **keywords)


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it replays the same work on the same memory, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        made = function(*args, **(kwargs or {}))
        self.calls.append((function, args, kwargs or {}, made))
        return made

    def replay(self):
        self.replays += 1
        for function, args, kwargs, made in self.calls:
            if not function.is_view and "empty" not in function.name():
                again = tree_leaves(function(*args, **kwargs))
                for old, new in zip(tree_leaves(made), again, strict=True):
                    old.copy_(new)


class Stream:
    def __init__(self, device=None):
        self.awaited = []

    def wait_stream(self, other):
        self.awaited.append(other)


@pytest.fixture
def recordings(monkeypatch):
    made, stream = [], Stream()
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: made.append(Recording()) or made[-1])
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, **_: graph)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda self, stream: None)
    monkeypatch.setattr(cuda_graph, "_side_stream", Stream)
    monkeypatch.setattr(Cpu, "replayed", Cuda.replayed)
    return made


def replayed(tile):
    module, graph, inputs = case()
    return module, anfopt.to_module(planned(graph, "graph", tile, device="cuda").graph), inputs


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_a_step_is_captured_once_and_replayed(tile, recordings):
    module, fast, (x, y) = replayed(tile)
    with torch.inference_mode():
        first = fast(x)
    count = len(recordings)
    assert relative_error(fast(y), module(y)) < 1e-10
    assert relative_error(first, module(x)) < 1e-10
    assert len(recordings) == count > 0 and all(each.replays >= 4 for each in recordings)


def test_a_strip_may_be_stored_after_the_next_replay(recordings, monkeypatch):
    class Late(Workspace):
        def __init__(self, place):
            super().__init__(place)
            self.waiting = []

        def store(self, strip, place):
            self.waiting.append((strip, place))

        def close(self):
            for strip, place in self.waiting:
                place.copy_(strip)

    monkeypatch.setattr(Cpu, "workspace", lambda self, _: Late(self.place))
    module, fast, (x, _) = replayed({"H": 8})
    assert relative_error(fast(x), module(x)) < 1e-10


def test_rows_that_are_views_of_the_fixed_inputs_survive(recordings):
    def swap(args, given):
        a, b, window = args
        return a[:], b + window, a[:]

    def steps(run):
        kept, strips = [torch.ones(2), torch.zeros(2)], []
        for number in range(4):
            strip, *kept = run([*kept, torch.full((2,), float(number))], {})
            strips.append(strip)
        return torch.stack([*strips, *kept])

    step = cuda_graph.ReplayedStep("swap", swap, 1, torch.device("cpu"))
    assert torch.equal(steps(step.stage(4)), steps(swap))


def test_callers_that_overlap_have_a_capture_each(recordings, monkeypatch):
    module, fast, inputs = replayed({"H": 8})
    in_step, replay, got = threading.Barrier(2, timeout=600), Recording.replay, {}
    monkeypatch.setattr(Recording, "replay", lambda self: (in_step.wait(), replay(self)))
    threads = [threading.Thread(target=lambda x=x: got.update({x: fast(x)})) for x in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(recordings) == 2
    assert [relative_error(got[x], module(x)) < 1e-10 for x in inputs] == [True, True]


def test_a_caller_on_another_stream_waits_for_the_last(recordings, monkeypatch):
    _, fast, (x, _) = replayed({"H": 8})
    fast(x)
    first, second = torch.cuda.current_stream(None), Stream()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: second)
    fast(x)
    assert second.awaited == [first]


def test_a_failed_capture_names_its_cause(recordings, monkeypatch):
    def refuse(graph, **_):
        raise RuntimeError("operation not permitted when stream is capturing\nadvice")

    monkeypatch.setattr(torch.cuda, "graph", refuse)
    _, fast, (x, _) = replayed({"H": 8})
    with pytest.raises(DeviceError, match=r"cannot be captured: operation not .* capturing$"):
        fast(x)


def test_a_cuda_graph_does_not_run_on_the_cpu():
    with pytest.raises(DeviceError, match="needs a cuda device, not cpu"):
        replayed({"H": 8})


@pytest.mark.parametrize("kernels", ["graph", "compiled"])
def test_step_kernels_need_a_repeated_step_and_no_budget(kernels):
    _, graph, _ = case()
    (refusal,) = planned(graph, kernels, {"H": 32}, device="cuda").report.refusals
    assert "needs a step that repeats" in refusal.detail
    result = planned(graph, kernels, {"H": 8, "W": 12}, device="cuda")
    assert not result.report.refusals
    with pytest.raises(StrategyError, match="cannot be used with a budget"):
        planned(graph, kernels, {"H": 8}, device="cuda", max_memory="1GiB")
    with pytest.raises(StrategyError, match="start from the source"):
        anfopt.optimize(result.graph, device="cuda", max_memory="1GiB")


@pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_step_is_compiled_once_and_leaves_no_setting_behind():
    from torch._inductor import config

    module, graph, (x, y) = case(torch.float32)
    fast = anfopt.to_module(planned(graph, "compiled", {"H": 8}).graph)
    assert not config.freezing
    with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile() as profile:
        assert relative_error(fast(x), module(x)) < 1e-5
        with torch.inference_mode():
            got = fast(y.contiguous(memory_format=torch.channels_last))
    assert relative_error(got, module(y)) < 1e-5
    assert sum("Torch-Compiled Region" in event.name for event in profile.events()) >= 10


def test_a_failed_compilation_names_its_cause(monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("no working C++ compiler\nadvice")

    monkeypatch.setattr(torch, "compile", refuse)
    with pytest.raises(ModelError, match=r"torch.compile failed on .*: no working C\+\+ compiler$"):
        anfopt.to_module(planned(case()[1], "compiled", {"H": 8}).graph)


@pytest.mark.cuda
@pytest.mark.parametrize("home", ["cpu", "cuda"])
@pytest.mark.parametrize("kernels", ["graph", "compiled"])
@pytest.mark.parametrize("tile", TILES[1:], ids=str)
def test_step_kernels_on_a_gpu(tile, kernels, home):
    module, graph, inputs = case()
    fast = anfopt.to_module(planned(graph, kernels, tile, device="cuda").graph, "cuda")
    errors = []

    def call(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            errors.extend(relative_error(fast(x.to(home)), module(x)) for _ in range(3))

    threads = [threading.Thread(target=call, args=[x]) for x in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(errors) == 6 and max(errors) < 1e-10
