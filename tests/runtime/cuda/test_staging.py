import contextlib

import pytest
import torch
from torch import nn

import anfopt
from anfopt.check.compare import relative_error
from anfopt.runtime.cpu.device import Cpu
from anfopt.runtime.cuda import staging

STRATEGIES = [
    {"regions": [{"tile": tile, "barriers": "host", "host": ["3"]}]}
    for tile in ({"H": 8}, {"H": 8, "W": 32})
]


def case(height=64):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 3, 3)]
    module, x = nn.Sequential(*layers).eval(), torch.randn(1, 3, height, 96).cumsum(2)
    return anfopt.from_torch(module, (x,)), x, module(x).detach()


class Stream:
    """Stands in for a CUDA stream, and for its events."""

    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    def record_event(self):
        return self

    def synchronize(self):
        pass


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strips_that_are_stored_a_step_late_all_arrive(strategy, monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "current_stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda self, stream: None)
    monkeypatch.setattr(staging, "_pinned_like", torch.empty_like)
    monkeypatch.setattr(Cpu, "workspace", lambda self, _: staging.Staging(self.place))
    monkeypatch.setenv("ANFOPT_KERNELS", "library")  # the others need the CPU's own workspace
    graph, x, want = case()
    got = anfopt.to_module(anfopt.optimize(graph, strategy=strategy).graph)(x)
    assert relative_error(got, want) < 1e-5


@pytest.mark.parametrize("strategy", [*STRATEGIES, {}])
def test_outputs_go_into_the_callers_buffers(strategy):
    graph, x, want = case()
    buffer = torch.full_like(want, torch.nan)
    module = anfopt.to_module(anfopt.optimize(graph, strategy=strategy).graph)
    assert module.run_flat([x], {0: buffer})[0] is buffer
    assert relative_error(buffer, want) < 1e-5


@pytest.mark.cuda
@pytest.mark.parametrize("plan", [*({"strategy": s} for s in STRATEGIES), {"max_memory": "2MiB"}])
def test_a_gpu_streams_from_and_to_the_host(plan, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    graph, x, want = case(4096)
    module = anfopt.to_module(anfopt.optimize(graph, device="cuda", **plan).graph, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    got = module(x)
    assert torch.cuda.max_memory_allocated() - before <= 2 << 20
    assert got.device.type == "cpu" and relative_error(got, want) < 1e-4
