"""What a call reserves of a GPU: its segment, the places in it, and cuDNN's workspace."""

import contextlib
import types
from unittest import mock

import pytest
import torch
from torch import nn

import anfopt
from anfopt.analysis.layout import Spot
from anfopt.check.compare import relative_error, tolerance
from anfopt.ir import AbstractTensor
from anfopt.runtime.cuda import ground, housing, reserving

from .faked import MIB, MODELS, Gpu, Residual, case, conv, fake_gpu, run, upscaler


def levels():
    """Kept tensors of several sizes, with whole layers before them."""

    def normed(before, after):
        return nn.GroupNorm(8, before), nn.SiLU(), conv(before, after)

    grow = nn.Upsample(scale_factor=2)
    middle = Residual(*normed(64, 64), *normed(64, 64)), *normed(64, 32)
    return nn.Sequential(
        conv(4, 64), grow, conv(64, 64), *middle, grow, *normed(32, 16), *normed(16, 3)
    )


@pytest.mark.parametrize("budget", [450, 700, 1100])
def test_kept_tensors_lie_in_their_planned_places(budget, monkeypatch):
    graph = case(levels, (1, 4, 768, 768), torch.bfloat16)[1]
    result = anfopt.optimize(graph, device="cuda:0", max_memory=budget * MIB)
    taken, take = [], ground.Ground.take

    def watched(self, span):
        if (block := take(self, span)) is not None:
            taken.append(ground.address(block.untyped_storage()) == span.start)
        return block

    monkeypatch.setattr(ground.Ground, "take", watched)
    assert run(result.graph, workspace=1 / 8).allocator.most_reserved <= budget * MIB
    assert taken and all(taken)


def test_what_the_caller_keeps_takes_no_second_segment():
    shape, dtype, _ = MODELS[upscaler]
    result = anfopt.optimize(case(upscaler, shape, dtype)[1], device="cuda:0", max_memory="2GiB")
    with fake_gpu(gpu := Gpu()), torch.no_grad():
        program, kept = anfopt.to_module(result.graph, "cuda:0").program, []
        with gpu:
            for _ in range(3):
                kept += [x := torch.empty(shape, dtype=dtype, device="cuda:0"), program(x)]
    assert gpu.allocator.most_reserved <= result.report.after.memory_tuned + 5 * (x.nbytes + MIB)


def test_a_result_that_a_temporary_displaced_is_moved_to_its_place():
    with fake_gpu(gpu := Gpu()), gpu:
        place = torch.device("cuda:0")
        segment = ground.Ground(100 * MIB, place)
        span = segment.span(Spot(at_top=True, depth=10 * MIB, size=20 * MIB))
        fences = segment.fences(span)
        temporary = torch.empty(2, 5 * MIB // 2, device=place)
        assert ground.address(temporary.untyped_storage()) == span.start
        result = temporary.t() + 1
        del temporary, fences
        moved = segment.settled(result, span)
        assert ground.address(moved.untyped_storage()) == span.start
        assert (moved.shape, moved.stride()) == (result.shape, result.stride())
    assert segment.is_sound and gpu.allocator.most_reserved == 100 * MIB


def test_kept_tensors_borrow_the_output_and_the_answer_is_the_same(on_cpu, monkeypatch):
    """On real numbers: the segment has no room to give, and so only the output is lent."""
    layers = conv(3, 4), nn.GroupNorm(2, 4), conv(4, 8), nn.GroupNorm(2, 8), conv(8, 16)
    model, x = nn.Sequential(*layers).eval().requires_grad_(False), torch.randn(1, 3, 640, 512)
    strategy = {"regions": [{"axis": "H", "parts": 3, "barriers": "keep"}]}
    graph = anfopt.optimize(
        anfopt.from_torch(model, (x,)), device="cuda:0", strategy=strategy
    ).graph
    program = anfopt.to_module(graph, "cuda:0").program
    places, out = program._places(False), torch.full((1, 16, 640, 512), torch.nan)
    assert len(places.lent) == 1 and not program._places(True).lent
    no_room = mock.Mock(take=lambda _: None, fences=lambda _: [], settled=lambda value, _: value)
    assert program._run_on(no_room, places, [x], {0: out})[0] is out
    assert relative_error(out, model(x)) <= tolerance(torch.float32)


def test_an_allocator_that_rounds_sizes_up_is_not_steered():
    with fake_gpu(gpu := Gpu()), gpu:
        take = gpu.allocator.take
        gpu.allocator.take = lambda size: take(1 << (size - 1).bit_length())
        assert housing._Yard(torch.device("cuda:0")).ground(100 * MIB, False) is None
    assert not gpu.allocator.reserved


def test_sizes_that_grow_are_cut_from_one_segment():
    reserved = []
    for first in (0, 300 * MIB):
        with fake_gpu(gpu := Gpu()), gpu:
            reserving.reserve(first, torch.device("cuda:0"), multiplies=False)
            for size in (100, 200, 300):
                torch.empty(size * MIB, dtype=torch.uint8, device="cuda:0")
            reserving.reserve(first, torch.device("cuda:0"), multiplies=False)
        reserved.append(gpu.allocator.reserved // MIB)
    assert reserved == [600, 300]


class Cudnn:
    """Runs the plan that it remembers, or else the first whose workspace can be allocated."""

    def __init__(self, workspaces):
        self.workspaces, self.plan, self.allocated, self.fraction = workspaces, None, 0, 0.9

    def lower(self, *operands):
        for size in (self.plan, *self.workspaces):
            if size is not None and size * MIB <= self.fraction * (16 << 30):
                self.plan, self.allocated = size, self.allocated + size * MIB
                return
        raise RuntimeError("GET was unable to find an engine to execute this computation")


@pytest.mark.parametrize(
    ("workspaces", "chosen"), [([90, 0], 90), ([8000, 900, 60, 0], 60), ([8000, 900], 8000)]
)
def test_a_greedy_convolution_has_to_choose_again(workspaces, chosen, monkeypatch):
    cudnn = Cudnn(workspaces)
    stand_ins = types.SimpleNamespace(
        memory_stats_as_nested_dict=lambda _: {
            "allocated_bytes": {"all": {"allocated": cudnn.allocated}}
        },
        memory_reserved=lambda _: 0,
        mem_get_info=lambda _: (0, 16 << 30),
        empty_cache=lambda: None,
        get_per_process_memory_fraction=lambda _: cudnn.fraction,
        set_per_process_memory_fraction=lambda share, _: setattr(cudnn, "fraction", share),
    )
    for name, function in vars(stand_ins).items():
        monkeypatch.setattr(torch.cuda, name, function)
    like = AbstractTensor(torch.float32, (1, 1, 1, 1))
    warns = pytest.warns(match="cuDNN takes 7.8 GiB") if chosen > 100 else contextlib.nullcontext()
    with warns:
        convolution = reserving.Convolution(cudnn, like, like, True, 100 * MIB)
        reserving.choose_plan(convolution, torch.device("cpu"))
    assert (cudnn.plan, cudnn.fraction) == (chosen, 0.9)


@pytest.mark.cuda
@pytest.mark.parametrize("make", MODELS)
def test_a_gpu_reserves_no_more_than_the_budget(make):
    shape, dtype, _ = MODELS[make]
    graph = case(make, shape, dtype)[1]
    budget = anfopt.optimize(graph, device="cuda").report.before.memory_plain // 4
    result = anfopt.optimize(graph, device="cuda", max_memory=budget)
    module, x = anfopt.to_module(result.graph, "cuda"), torch.randn(shape, dtype=dtype).cuda()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    for _ in range(3):
        module(x)
    assert torch.cuda.max_memory_reserved() - before <= budget
