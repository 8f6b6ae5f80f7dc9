import pytest
import torch
from torch import nn

import anfopt
from anfopt.check.compare import relative_error

STRATEGIES = [
    {"regions": [{"tile": tile, "barriers": "host", "host": ["3"]}]}
    for tile in ({"H": 8}, {"H": 8, "W": 32})
]


def case(height=64):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 3, 3)]
    module, x = nn.Sequential(*layers).eval(), torch.randn(1, 3, height, 96).cumsum(2)
    return anfopt.from_torch(module, (x,)), x, module(x).detach()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strips_that_are_stored_a_step_late_all_arrive(strategy, gpus):
    graph, x, want = case(32)
    graph = anfopt.optimize(graph, strategy=strategy, device="cuda:0").graph
    with gpus.entered():
        got = anfopt.to_module(graph, "cuda:0")(x)
        assert got.device.type == "cpu"
    assert relative_error(got, want) < 1e-5


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", [2, 3])
def test_half_type_weights_are_laid_out_once(gpus, rank, transposed):
    torch.manual_seed(0)
    layer = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")(4, 6, 3).bfloat16()
    x = torch.randn(1, 4, *[8] * rank, dtype=torch.bfloat16)
    graph = anfopt.from_torch(layer, (x,))
    graph = anfopt.optimize(graph, strategy={"regions": [{"tile": {"H": 3}}]}).graph
    with gpus.entered():
        got = anfopt.to_module(graph, "cuda:0")(x).cpu()
    assert relative_error(got, layer(x).detach()) < 2e-2
    operands = [strides for function, _, strides in gpus.calls if "conv" in function.name()]
    assert len(operands) > 1 and {weight[1] for _, weight, _ in operands} == {1}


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


@pytest.mark.cuda
def test_later_calls_reserve_no_more_of_a_gpu():
    graph, x, _ = case(1024)
    graph = anfopt.optimize(graph, device="cuda", strategy=STRATEGIES[0]).graph
    module, reserved = anfopt.to_module(graph, "cuda"), []
    for _ in range(8):
        module(x)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2]
