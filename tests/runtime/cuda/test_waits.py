"""Every wait between streams is there, and is needed: see the stand-in GPUs in conftest.py."""

import ast
import collections
import functools
import threading
import types
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import anfopt
from anfopt.runtime.cuda import graphs, housing, reserving, staging
from anfopt.runtime.devices import device_named
from anfopt.runtime.program import Instruction, Program

WAITS = {"wait_stream", "wait_event", "synchronize", "record_stream"}
SITES = [
    (module.__file__, node.lineno)
    for module in (staging, graphs, housing)
    for node in ast.walk(ast.parse(Path(module.__file__).read_text()))
    if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in WAITS
]
PACES = {
    "late": lambda gpus, stream: False,
    "copies first": lambda gpus, stream: stream not in gpus.defaults.values(),
    "kernels first": lambda gpus, stream: stream in gpus.defaults.values(),
}


@functools.cache
def planned(**region):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 4, 3, padding=1))
    model, inputs = model.double().requires_grad_(False), torch.randn(2, 1, 2, 40, 6).double()
    region = {key: list(v) if isinstance(v, tuple) else v for key, v in region.items()}
    strategy = {"regions": [region if "parts" in region else {"tile": {"H": 4}, **region}]}
    graph = anfopt.from_torch(model, (inputs[0],))
    graph = anfopt.optimize(graph, strategy=strategy, device="cuda:0").graph
    return graph, list(inputs), list(map(model, inputs))


def same(got, want):
    return torch.allclose(got.cpu(), want, rtol=1e-10, atol=1e-12)


def from_and_to_the_host(gpus):
    graph, (x, _), (want, _) = planned()
    with gpus.entered():
        module, out = anfopt.to_module(graph, "cuda:0"), torch.zeros_like(want)
        return same(module.run_flat([x], {0: out})[0], want) and same(module(x), want)


def bands_on_two_gpus(gpus):
    graph, (x, _), (want, _) = planned(axis="H", parts=2, devices=("cuda:0", "cuda:1"))
    with gpus.entered():
        return same(anfopt.to_module(graph, "cuda:0")(x.to("cuda:0") + 0), want)


def crossing(then, double=lambda x: 2 * x):
    """The second GPU takes `2 * x` from the first, which goes on with `then` once it has."""
    first, second = device_named("cuda:0"), device_named("cuda:1")
    instructions = [
        Instruction(double, (0,), 2, (), first),
        Instruction(second.received, (2,), 3, (2,), second),
        Instruction(lambda x, _: then(x), (0, 3), 4, (), first),
        Instruction(lambda y, _: y, (3, 4), 5, (3, 4), second),
    ]
    return Program([None] * 6, instructions, 5)


def a_source_that_is_freed_on_its_way(gpus):
    x, freed = torch.arange(8.0), threading.Event()

    def double(x):
        weakref.finalize((y := 2 * x).untyped_storage(), freed.set)
        return y

    def overwrite(x):
        freed.wait(5)  # the other GPU's thread may be the last to let go
        return [x + n for n in range(3)]

    with gpus.entered():
        program, given = crossing(overwrite, double), x.to("cuda:0")
        torch.cuda.current_stream("cuda:1").add(lambda: None)  # it is still busy
        return same(program(given), 2 * x)


def an_input_that_is_overwritten_after_the_call(gpus):
    x = torch.arange(8.0)
    with gpus.entered():
        first, second = device_named("cuda:0"), device_named("cuda:1")
        instructions = [
            Instruction(torch.neg, (0,), 2, (), first),
            Instruction(second.received, (0,), 3, (), second),
        ]
        got = Program([None] * 4, instructions, 3)(given := x.to("cuda:0"))
        given.zero_()
        return same(got, x)


def a_cuda_graph_on_two_streams(gpus):
    graph, inputs, wanted = planned(kernels="graph")
    with gpus.entered():
        module, (x, y) = anfopt.to_module(graph, "cuda:0"), (x.to("cuda:0") for x in inputs)
        first = module(x)
        with torch.cuda.stream(other := torch.cuda.Stream("cuda:0")):
            second = module(y)
        for _ in range(6):  # the two take turns
            for stream in (other, torch.cuda.current_stream()):
                stream.finish(stream.done + len(stream.queue) // 4)
        gpus.synchronize("cuda:0")
        return same(first, wanted[0]) and same(second, wanted[1])


def a_cuda_graph_that_is_dropped_at_work(gpus):
    def step(args, given):
        return [args[0] + 1]

    x = torch.arange(8.0)
    with gpus.entered():
        replayed, given = graphs.ReplayedStep("step", step, 1, torch.device(0)), x.to("cuda:0")
        replayed.stage(1)([given], {})
        with torch.cuda.stream(other := torch.cuda.Stream("cuda:0")):
            (got,) = replayed.stage(1)([given], {})
        del replayed
        later = [given * 0 for _ in range(3)]
        torch.cuda.current_stream().synchronize()
        other.synchronize()
        return same(got, x + 1) and all(same(each, 0 * x) for each in later)


def two_callers_of_one_segment(gpus, holds_the_output=False):
    """The second call has run before the first caller reads its output."""
    gpu, x = device_named("cuda:0"), torch.arange(8.0)
    instructions = [Instruction(id, (1,), 2, (), gpu), Instruction(torch.neg, (0,), 3, (), gpu)]
    plain, places = Program([None] * 4, instructions, 3), housing.Places(0, {}, {})
    program = housing.Housed(plain, planned()[0], "cuda:0", lambda _: places)
    ground = types.SimpleNamespace(note=id, holds=lambda _: holds_the_output)
    with (
        mock.patch.object(reserving, "is_live", lambda: True),
        mock.patch.object(housing, "_idle", collections.defaultdict(list)),
        mock.patch.object(housing._Yard, "ground", lambda *_: ground),
        gpus.entered(),
    ):
        given, later = x.to("cuda:0"), (5 * x).to("cuda:0")
        first = program(given + 1) + 0
        with torch.cuda.stream(torch.cuda.Stream("cuda:0")):
            is_right = same(program(later), -5 * x)
        return is_right and same(first, -x - 1)


def an_output_that_is_copied_from_the_segment(gpus):
    return two_callers_of_one_segment(gpus, holds_the_output=True)


def a_window_in_memory_that_is_still_in_use(gpus):
    x = torch.arange(8.0)
    with gpus.entered():
        given = x.to("cuda:0")
        doubled = (given + 1) * 2
        fetched = staging.Staging(given.device).fetch(-x)
        return same(fetched, -x) and same(doubled, 2 * x + 2)


def windows_from_another_gpu(gpus):
    x = torch.arange(8.0)
    with gpus.entered(), torch.cuda.stream(torch.cuda.Stream("cuda:0")):
        workspace, sources = staging.Staging(torch.device("cuda:1")), (x, -x)
        got = [workspace.fetch(each) + 0 for each in [each.to("cuda:0") for each in sources]]
        return all(map(same, got, sources))


CASES = [
    a_window_in_memory_that_is_still_in_use,
    windows_from_another_gpu,
    two_callers_of_one_segment,
    an_output_that_is_copied_from_the_segment,
    a_source_that_is_freed_on_its_way,
    an_input_that_is_overwritten_after_the_call,
    a_cuda_graph_that_is_dropped_at_work,
    from_and_to_the_host,
    a_cuda_graph_on_two_streams,
    bands_on_two_gpus,
]


def is_right(gpus, case, pace):
    gpus.eager = functools.partial(PACES[pace], gpus)
    answered = case(gpus)
    for device in gpus.defaults:
        gpus.synchronize(device)
    return answered and not gpus.faults


@pytest.mark.parametrize("pace", PACES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_the_answer_is_right_whichever_streams_lag(gpus, case, pace):
    assert is_right(gpus, case, pace)


@pytest.mark.parametrize("site", [None, *SITES], ids=lambda s: s and f"{Path(s[0]).name}:{s[1]}")
def test_without_any_one_wait_it_is_wrong(gpus, site):
    gpus.omitted = site
    assert all(is_right(gpus, case, pace) for case in CASES for pace in PACES) == (site is None)


def test_a_gpu_does_not_wait_for_what_another_began_later(gpus):
    """The first GPU has queued long work before the second asks for its earlier result."""
    x, queued, finished = torch.arange(8.0), threading.Event(), []

    def long_work():
        torch.cuda.current_stream("cuda:0").add(lambda: finished.append("long work"))
        queued.set()

    with gpus.entered():
        first, second = device_named("cuda:0"), device_named("cuda:1")
        instructions = [
            Instruction(lambda x: 2 * x, (0,), 2, (), first),
            Instruction(long_work, (), 3, (), first),
            Instruction(functools.partial(queued.wait, 600), (), 4, (), second),
            Instruction(second.received, (2,), 5, (), second),
            Instruction(lambda y: staging.Staging(second.place).fetch(y[:4]), (2,), 6, (), second),
            Instruction(lambda *parts: torch.cat(parts), (5, 6), 7, (), second),
        ]
        got = Program([None] * 8, instructions, 7)(x.to("cuda:0"))
        assert same(got, 2 * torch.cat([x, x[:4]])) and not finished


def test_devices_work_on_the_streams_of_each_caller(gpus):
    with gpus.entered():
        program = crossing(torch.neg)
        for _ in range(2):
            own = [torch.cuda.Stream(device) for device in gpus.defaults]
            with torch.cuda.stream(own[0]), torch.cuda.stream(own[1]):
                program(torch.ones(2).to("cuda:0"))
            assert gpus.calls[-1][1] is own[0]
        program(torch.ones(2).to("cuda:0"))
        assert gpus.calls[-1][1] is torch.cuda.current_stream("cuda:0")


def test_later_calls_take_no_new_stream_or_memory(gpus):
    graph, (x, _), (want, _) = planned()
    with gpus.entered():
        module, taken = anfopt.to_module(graph, "cuda:0"), []
        for _ in range(4):
            module.run_flat([x], {0: torch.empty_like(want)})
            taken.append((len(gpus.streams), gpus.reserved()))
    assert len(set(taken)) == 1


def test_a_loop_that_stays_on_its_gpu_never_waits(gpus):
    graph, (x, _), (want, _) = planned()
    with gpus.entered():
        module, x = anfopt.to_module(graph, "cuda:0"), x.to("cuda:0")
        before = gpus.waits
        got = module(x)
        assert gpus.waits == before and len(gpus.streams) == 2
        assert same(got, want)
