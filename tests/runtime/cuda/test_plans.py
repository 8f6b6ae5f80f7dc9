"""Plans for a GPU, against runs of their programs on fake tensors."""

import collections
import contextlib
import functools
import json
import types
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import anfopt
from anfopt.analysis.layout import Spot
from anfopt.check.compare import relative_error, tolerance
from anfopt.demo import demo_model
from anfopt.ir import AbstractTensor, to_text
from anfopt.ops.loop import holds_loop
from anfopt.runtime.cuda import device as cuda
from anfopt.runtime.cuda import ground, housing, norms, reserving
from anfopt.runtime.device import Workspace

MIB = 1 << 20
aten = torch.ops.aten


class Allocator:
    """Torch's caching allocator: the best fit among the free blocks of a stream's pool, which are
    joined within a segment only. Segments are given back only by `empty_cache`."""

    def __init__(self):
        self.reserved = self.most_reserved = self.live = self.end = 0
        self.stream = "default"
        self.pools = collections.defaultdict(list)  # of segments: lists of [size, start, is_free]

    def take(self, size):
        size = -(-size // 512) * 512
        small = size <= MIB
        pool = self.pools[small, self.stream]
        fits = [(block, seg) for seg in pool for block in seg if block[2] and block[0] >= size]
        if not fits:
            whole = 2 * MIB if small else 20 * MIB if size < 10 * MIB else size + -size % (2 * MIB)
            pool.append([[whole, self.end + 2 * MIB, True]])
            self.reserved, self.end = self.reserved + whole, self.end + whole + 2 * MIB
            self.most_reserved = max(self.most_reserved, self.reserved)
            fits = [(pool[-1][0], pool[-1])]
        block, segment = min(fits, key=lambda pair: pair[0])
        if block[0] - size > (511 if small else MIB):
            segment.insert(segment.index(block) + 1, [block[0] - size, block[1] + size, True])
            block[0] = size
        block[2] = False
        self.live += block[0]
        return block, segment

    def give(self, block, segment):
        block[2] = True
        self.live -= block[0]
        for index in reversed(range(1, len(segment))):
            if segment[index - 1][2] and segment[index][2]:
                segment[index - 1][0] += segment.pop(index)[0]

    def empty_cache(self):
        for pool in self.pools.values():
            pool[:] = [segment for segment in pool if not all(block[2] for block in segment)]
        self.reserved = sum(block[0] for p in self.pools.values() for s in p for block in s)

    @contextlib.contextmanager
    def on(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    def stats(self, device):
        now = {"reserved_bytes": self.reserved, "active_bytes": self.live}
        return {name: {"all": {"current": size}} for name, size in now.items()}


class Gpu(TorchDispatchMode):
    """Counts launches, and gives each new tensor to the allocator. A convolution takes this share
    of its operand and its result as workspace."""

    def __init__(self, workspace=0):
        super().__init__()
        self.workspace, self.allocator = workspace, Allocator()
        self.launches = self.cats = 0
        self.known, self.addresses = weakref.WeakSet(), weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        read, made = (
            [x for x in tree_leaves(nest) if isinstance(x, torch.Tensor)]
            for nest in ((args, kwargs), result)
        )
        if not made:
            return result
        self.known.update(x.untyped_storage() for x in read)
        new = [x for x in made if x.untyped_storage() not in self.known]
        for x in new:
            self.known.add(storage := x.untyped_storage())
            if x.is_cuda and storage.nbytes():
                taken = self.allocator.take(storage.nbytes())
                self.addresses[storage] = taken[0][1]
                weakref.finalize(storage, self.allocator.give, *taken)
        self.launches += bool(new or func._schema.is_mutable) and "empty" not in name
        self.cats += name == "cat"
        if func is aten.convolution.default:
            self.launches += args[2] is not None  # cuDNN leaves the bias to a kernel of torch's
            if size := int(self.workspace * (args[0].nbytes + result.nbytes)):
                self.allocator.give(*self.allocator.take(size))
        return result

    def launch(self, *_):
        self.launches += 1


@contextlib.contextmanager
def fake_gpu(gpu):
    replaced = [
        (torch.cuda, "device_count", lambda: 1),
        (torch.cuda, "memory_stats_as_nested_dict", gpu.allocator.stats),
        (cuda.Cuda, "workspace", lambda self, needs: Workspace(self.place)),
        (torch.cuda, "get_allocator_backend", lambda: "native"),
        (torch.cuda, "empty_cache", gpu.allocator.empty_cache),
        (torch.cuda, "Stream", lambda place: mock.Mock()),
        (torch.cuda, "current_stream", lambda place: mock.Mock()),
        (torch.cuda, "stream", gpu.allocator.on),
        (torch.cuda, "device", contextlib.nullcontext),
        (torch.Tensor, "record_stream", lambda *_: None),
        (housing, "_idle", collections.defaultdict(list)),
        (ground, "address", lambda storage: gpu.addresses.get(storage, 0)),
        (reserving, "is_live", lambda: True),
        (reserving, "start_libraries", lambda *_: None),
        (reserving, "choose_plan", lambda *_: None),
        (F, "scaled_dot_product_attention", lambda q, *_, **__: q.clone()),  # as one kernel
        (norms, "can_launch", lambda place: True),
        (norms, "_counters", lambda place: None),
        (norms, "launch", gpu.launch),
    ]
    with contextlib.ExitStack() as stack:
        for each in replaced:
            stack.enter_context(mock.patch.object(*each))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield


def run(graph, workspace=0, calls=1):
    """The real program, on fake inputs that lie on the GPU."""
    with fake_gpu(gpu := Gpu(workspace)), torch.no_grad():
        program = anfopt.to_module(graph, "cuda:0").program
        likes = [p.tensor for p in graph.parameters]
        inputs = [torch.empty(x.sizes, dtype=x.dtype, device="cuda:0") for x in likes]
        with gpu:
            for _ in range(calls):
                [y.contiguous() for y in tree_leaves(program(*inputs))]
    return gpu


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def conv(before, after, **keywords):
    return nn.Conv2d(before, after, 3, **{"padding": 1} | keywords)


def upscaler():
    body = [layer for n in (3, *[64] * 5) for layer in (conv(n, 64), nn.PReLU(64))]
    return nn.Sequential(*body, conv(64, 3))


def decoder():
    def normed(n):
        return nn.GroupNorm(8, n), nn.SiLU(), conv(n, n)

    grow = nn.Upsample(scale_factor=2), conv(64, 32)
    return nn.Sequential(conv(4, 64), Residual(*normed(64)), *grow, *normed(32), conv(32, 3))


def classifier():
    stem = nn.Conv2d(3, 32, 7, 2, 3), nn.BatchNorm2d(32), nn.ReLU6()
    blocks = [Residual(conv(32, 32, groups=32), nn.Hardswish(), nn.Conv2d(32, 32, 1)) for _ in "ab"]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(*stem, *blocks, nn.MaxPool2d(3, 2, 1), conv(32, 64, stride=2), *head)


def volume():
    middle = nn.Conv3d(16, 16, 3, padding=1, bias=False), nn.InstanceNorm3d(16), nn.LeakyReLU()
    return nn.Sequential(nn.Conv3d(1, 16, 3, padding=1), nn.GELU(), *middle, nn.Conv3d(16, 1, 3))


def vocoder():
    block = Residual(nn.LeakyReLU(0.1), nn.Conv1d(32, 32, 5, padding=6, dilation=3))
    grow = nn.ConvTranspose1d(8, 32, 8, 4, 2)
    return nn.Sequential(grow, block, nn.ELU(), nn.Conv1d(32, 1, 7, padding=3), nn.Tanh())


MODELS = {  # with a large input in its usual type, and a small one
    demo_model: ((1, 3, 2048, 2048), torch.float32, (1, 3, 128, 16)),
    upscaler: ((1, 3, 2160, 3840), torch.float16, (2, 3, 96, 12)),
    decoder: ((1, 4, 1024, 1024), torch.bfloat16, (1, 4, 48, 10)),
    classifier: ((1, 3, 4096, 4096), torch.float16, (1, 3, 200, 24)),
    volume: ((1, 1, 256, 256, 256), torch.float32, (1, 1, 64, 6, 7)),
    vocoder: ((1, 8, 1 << 20), torch.float32, (2, 8, 300)),
}


@functools.cache
def case(make, shape, dtype):
    torch.manual_seed(0)
    module = make().eval().requires_grad_(False).to(dtype)
    return module, anfopt.from_torch(module, (torch.empty(shape, dtype=dtype),))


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
