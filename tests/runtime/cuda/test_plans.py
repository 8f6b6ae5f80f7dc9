"""Plans for a GPU, against runs of their programs on fake tensors."""

import functools
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import anfopt
from anfopt.analysis.scratch import scratch_bytes
from anfopt.check.compare import relative_error, tolerance
from anfopt.ir import AbstractTensor, CNode, Parameter, to_text
from anfopt.ops import Moments
from anfopt.ops.loop import holds_loop
from anfopt.runtime.cuda import device as cuda
from anfopt.target import Target

from .faked import MIB, MODELS, Gpu, case, conv, decoder, fake_gpu, run, upscaler


def eager_launches(module, shape, dtype):
    with FakeTensorMode(allow_non_fake_inputs=True):
        state = {name: x.to("cuda:0") for name, x in module.state_dict().items()}
        x = torch.empty(shape, dtype=dtype, device="cuda:0")
        with torch.no_grad(), Gpu() as gpu:
            torch.func.functional_call(module, state, (x,))
    return gpu.launches


@pytest.mark.parametrize("make", MODELS)
def test_what_fits_runs_whole_in_no_more_launches_than_eager(make):
    module, graph = case(make, *MODELS[make][:2])
    result = anfopt.optimize(graph, device="cuda:0")
    before, after = result.report.before, result.report.after
    assert not holds_loop(result.graph)
    assert before.launches == eager_launches(module, *MODELS[make][:2])
    gpu = run(result.graph, workspace=1 / 8, calls=2)
    assert gpu.launches / 2 == after.launches <= before.launches
    assert gpu.allocator.most_reserved <= after.memory_tuned
    assert json.loads(result.report.to_json())["after"]["launches"] == after.launches
    just = anfopt.optimize(graph, device="cuda:0", max_memory=after.memory_tuned)
    assert not holds_loop(just.graph)


@pytest.mark.parametrize("make", MODELS)
def test_a_quarter_of_the_memory_is_reserved_in_few_launches(make):
    graph = case(make, *MODELS[make][:2])[1]
    budget = anfopt.optimize(graph, device="cuda:0").report.before.memory_plain // 4
    result = anfopt.optimize(graph, device="cuda:0", max_memory=budget)
    gpu = run(result.graph, workspace=1 / 8, calls=2)
    assert gpu.launches / 2 == pytest.approx(result.report.after.launches, abs=1)
    assert result.report.after.launches <= 12 * result.report.before.launches
    assert gpu.allocator.most_reserved <= result.report.after.memory_tuned <= budget
    if make is upscaler:
        assert not gpu.cats
    again = anfopt.optimize(graph, device="cuda:0", strategy=result.strategy)
    assert to_text(again.graph) == to_text(result.graph)


def test_the_program_for_tracers_keeps_halos_in_place_too():
    shape, dtype, _ = MODELS[upscaler]
    result = anfopt.optimize(case(upscaler, shape, dtype)[1], device="cuda:0", max_memory="1GiB")
    with fake_gpu(gpu := Gpu()):
        module = anfopt.to_module(result.graph, "cuda:0")
        module(x := torch.empty(shape, dtype=dtype, device="cuda:0"))
        with gpu:
            module(x)
    assert (gpu.launches, gpu.cats) == (result.report.after.launches, 0)


@pytest.mark.parametrize("pool", [nn.MaxPool2d(2), nn.AvgPool2d((2, 3))], ids=str)
def test_pooled_rows_are_made_in_place(pool, on_cpu):
    model = nn.Sequential(conv(3, 8), pool, conv(8, 3)).eval().requires_grad_(False)
    x = torch.randn(2, 3, 96, 12)
    x[0, 0, 40, 5] = torch.nan
    strategy = {"regions": [{"axis": "H", "parts": 3}]}
    graph = anfopt.optimize(
        anfopt.from_torch(model, (x,)), device="cuda:0", strategy=strategy
    ).graph
    with torch.profiler.profile() as profile:
        got = anfopt.to_module(graph, "cuda:0")(x)
    names = {event.name for event in profile.events()}
    assert "aten::cat" not in names and names & {"aten::amax", "aten::mean"}
    torch.testing.assert_close(got, model(x), equal_nan=True)


class Attends(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize(
    ("features", "dtype", "is_fused"),
    [(8, torch.float16, True), (8, torch.float64, False), (6, torch.float32, False)],
)
def test_scores_count_where_a_gpu_has_no_fused_attention(features, dtype, is_fused):
    graph = case(Attends, (1, 1, 16384, features), dtype)[1]
    after = anfopt.optimize(graph, device="cuda:0").report.after
    assert (after.memory_tuned < 16384**2) == (after.launches == 1) == is_fused


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_torchs_statistics_of_a_half_type_take_a_few_channels_at_once(dtype, on_cpu):
    x = (torch.randn(2, 40, 9, 7) + torch.arange(40).view(-1, 1, 1)).to(dtype)
    node = CNode(Moments((2, 3)), [Parameter("x", AbstractTensor.of(x))])
    torch.testing.assert_close(cuda.Cuda("cuda:0").kernel(node, None)(x), node.callee.lower(x))
    assert 0 < scratch_bytes(node, Target("cuda:0")) < x.nbytes / 6


def test_the_workspace_of_cublas_counts():
    graph = case(functools.partial(nn.Linear, 8, 8), (4, 8), torch.float32)[1]
    sizes = (anfopt.optimize(graph, device=d).report.after.memory_tuned for d in ("cuda:0", "cpu"))
    assert [size // MIB for size in sizes] == [32, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("make", MODELS)
def test_the_kernels_of_a_gpu_give_the_same_answer_on_the_cpu(make, streams, dtype, on_cpu):
    module, graph = case(make, MODELS[make][2], dtype)
    axis = {3: "W", 4: "H", 5: "D"}[len(MODELS[make][2])]
    strategy = {"regions": [{"axis": axis, "parts": 3}]} if streams else None
    planned = anfopt.optimize(graph, device="cuda:0", strategy=strategy).graph
    x = torch.randn(MODELS[make][2]).to(dtype)
    assert holds_loop(planned) == streams
    assert relative_error(anfopt.to_module(planned, "cuda:0")(x), module(x)) <= tolerance(dtype)


class Picks(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(conv(3, 8), nn.ReLU(), conv(8, 1))

    def forward(self, x):
        y = self.body(x).flatten()
        return y[y > y.float().median()].unsqueeze(1).repeat(1, 2).flatten().abs()


@pytest.mark.parametrize("strategy", [None, {"regions": [{"axis": "H", "parts": 3}]}])
def test_a_size_may_depend_on_the_data(strategy, on_cpu):
    module, graph = case(Picks, (1, 3, 48, 8), torch.bfloat16)
    result = anfopt.optimize(graph, device="cuda:0", strategy=strategy)
    x = torch.randn(1, 3, 48, 8, dtype=torch.bfloat16)
    assert result.report.after.launches >= result.report.before.launches > 5
    assert relative_error(anfopt.to_module(result.graph, "cuda:0")(x).max(), module(x).max()) < 2e-2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_streamed_upsampling_joins_its_convolution(dtype, on_cpu):
    module, graph = case(decoder, (1, 4, 96, 10), dtype)
    budget = anfopt.optimize(graph, device="cuda:0").report.after.memory_tuned // 2
    planned = anfopt.optimize(graph, device="cuda:0", max_memory=budget).graph
    kinds = {type(node.callee).__name__ for node in planned.all_cnodes()}
    assert "ConvTranspose" in kinds and "Upsample" not in kinds
    x = torch.randn(1, 4, 96, 10).to(dtype)
    assert relative_error(anfopt.to_module(planned, "cuda:0")(x), module(x)) <= tolerance(dtype)
