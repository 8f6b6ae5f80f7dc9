import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import anfopt
from anfopt.analysis.memory import peak_memory
from anfopt.errors import PassError
from anfopt.formats import source_runner
from anfopt.ir import (
    AbstractTensor,
    CNode,
    Depend,
    FuncGraph,
    MakeTuple,
    Parameter,
    TupleGetItem,
    to_text,
)
from anfopt.ops import Pointwise, Reduce
from anfopt.ops.composite import Fusion
from anfopt.ops.state import UpdateState
from anfopt.pipeline.running import available_passes
from anfopt.runtime.cpu.blocks import BlockRunner
from anfopt.testing import assert_equivalent

ATOMIC = ["fuse_kernels:norms=true", "atomic_add_clean:target=gpu,cin=true"]
CIN = {"version": 1, "ops": {"Conv2D": {"axis": "CIN", "parts": 8}}}
CLEAN_UPS = [n for n in available_passes() if n.startswith(("clean", "fold", "merge", "remove"))]


def tensor(*shape, dtype=torch.float32):
    return Parameter("x", AbstractTensor(dtype, shape))


def types(graph):
    return [node.type_name for node in graph.all_cnodes()]


def reasons(graph, options="target=gpu"):
    result = anfopt.optimize(graph, passes=["fuse_kernels", f"atomic_add_clean:{options}"])
    found = [each.detail for each in result.report.refusals]
    assert ("InplaceAssign" in types(result.graph)) != bool(found)
    return " ".join(found)


@pytest.mark.parametrize(
    ("target", "x", "axes", "reason"),
    [
        ("gpu", tensor(4, 1024), (1,), ""),
        ("gpu", tensor(4, 1023), (1,), "fewer than 1024"),
        ("gpu", tensor(32, 5, 32), (0, 2), ""),
        ("gpu", tensor(31, 5, 33), (0, 2), "only 1023 elements"),
        ("gpu", tensor(2, 3, dtype=torch.bfloat16), (0,), ""),
        ("ascend", tensor(31, 8), (1,), ""),
        ("ascend", tensor(4, 8, 8), (2,), "32 tasks"),
        ("ascend", tensor(1, 64, 64, 2), (1, 3), ""),
        ("ascend", tensor(64, 8, dtype=torch.float16), (0,), "only float32"),
        ("cpu", tensor(4, 1 << 21), (1,), ""),
        ("cpu", tensor(16, 1 << 21), (0,), ""),
        ("cpu", tensor(15, 1 << 21), (0,), "only 15 elements"),
        ("cpu", tensor(4, (1 << 21) - 1), (1,), "fewer than 33554432"),
    ],
)
def test_the_rule_of_each_target(target, x, axes, reason):
    graph = FuncGraph("g", [x], CNode(Reduce(axes), [CNode(Pointwise("sin"), [x])]))
    found = reasons(graph, f"target={target}")
    assert reason in found if reason else not found


def test_the_target_defaults_to_the_device_and_is_checked():
    x = tensor(4, 1024)
    graph = FuncGraph("g", [x], CNode(Reduce((1,)), [x]))
    for device, is_atomic in (("cpu", False), ("cuda:0", True)):
        result = anfopt.optimize(graph, passes=["fuse_kernels", "atomic_add_clean"], device=device)
        assert ("Load" in types(result.graph)) == is_atomic
    with pytest.raises(PassError, match="gpu, ascend, cpu"):
        anfopt.optimize(graph, passes="atomic_add_clean:target=tpu")
    (refusal,) = anfopt.optimize(graph, passes="atomic_add_clean").report.refusals
    assert "run fuse_kernels first" in refusal.detail


def total(x, axis=0):
    return CNode(Reduce((axis,)), [x])


def sine(x):
    return CNode(Pointwise("sin"), [x])


def pair(a, b):
    return CNode(MakeTuple(), [a, b])


def items(call):
    return pair(*(CNode(TupleGetItem(i), [call]) for i in range(2)))


@pytest.mark.parametrize(
    ("inside", "outside", "reason"),
    [
        (lambda x: sine(total(x)), sine, "no output is a ReduceSum"),
        (lambda x: pair(s := total(x), sine(s)), items, "also read inside"),
        (lambda x: total(sine(total(x, 1))), sine, "another ReduceSum feeds"),
        (total, lambda y: CNode(Depend(), [sine(y), y]), None),
        (total, lambda y: sine(CNode(Depend(), [y])), "read by a Depend"),
        (total, lambda y: CNode(TupleGetItem(0), [pair(y, y)]), "read by a MakeTuple"),
        (total, lambda y: pair(y, y), None),
        (lambda x: pair(total(x), sine(x)), lambda y: y, "whole tuple"),
        (lambda x: pair(total(x), total(sine(x))), items, "single_sum_only"),
    ],
)
def test_the_rules_on_structure(inside, outside, reason):
    inner, x = tensor(5, 7), tensor(5, 7)
    composite = FuncGraph("k", [inner], inside(inner), {"composite_type": "fused"})
    graph = FuncGraph("g", [x], outside(CNode(composite, [x])))
    found = reasons(graph, "target=gpu,single_sum_only=true")
    assert reason in found if reason else not found
    assert_equivalent(graph, anfopt.to_module(anfopt.optimize(graph, passes=ATOMIC).graph))


def test_the_rewrite(traced):
    def function(x):
        y = x.sin()
        return y, y.mean(0, True), y + 1

    source = traced(function, torch.ones(5, 7).half())
    graph = anfopt.optimize(source, passes=ATOMIC).graph
    first, mean, last = graph.output.args
    load = mean.args[0].args[0]
    assert [node.type_name for node in (load, mean.args[0], mean)] == ["Load", "Div", "Cast"]
    buffer, state = load.args
    call = first.args[0]
    assert (first.callee, last.callee) == (TupleGetItem(0), TupleGetItem(1))
    assert state.callee == UpdateState() and state.args[1] is call and call.args[-1] is buffer
    assert buffer.callee.attrs == {"composite_type": "atomic_clean"}
    assert buffer.abstract == AbstractTensor(torch.float32, (1, 7))
    assert call.callee.output.callee == Depend() and len(call.abstract.items) == 2
    ((_, added),) = Fusion.of(call.callee).added
    assert added.callee.enable_atomic_add
    assert_equivalent(source, graph)
    assert to_text(anfopt.optimize(graph, passes=ATOMIC[1:]).graph) == to_text(graph)


@pytest.fixture(params=["sums", "cin", "norm"])
def case(request, traced):
    """A graph, and the same with atomic adds: several buffers that look alike, or many parts."""
    if request.param == "sums":

        def function(x):
            y = x * x + 1
            return y.sum(0), y.mean(0), (x - y.sum(0)).abs().sum(0), y * 1

        graph = traced(function, (33, 7))
        return graph, anfopt.optimize(graph, passes=ATOMIC).graph
    layers, first, strategy = [torch.nn.Conv2d(64, 8, 1)], "parallel", CIN
    if request.param == "norm":
        layers += [torch.nn.GroupNorm(4, 8), torch.nn.SiLU(), torch.nn.InstanceNorm2d(8)]
        first, strategy = "split_regions", {"version": 1, "regions": [{"tile": {"H": 4}}]}
    graph = anfopt.from_torch(torch.nn.Sequential(*layers).eval(), (torch.empty(1, 64, 25, 256),))
    return graph, anfopt.optimize(graph, strategy=strategy, passes=[first, *ATOMIC]).graph


def test_no_call_or_thread_sees_a_stale_buffer(case, monkeypatch):
    source, graph = case
    module = anfopt.to_module(graph)
    assert "Load" in types(graph)
    for seed in range(2):
        assert_equivalent(source, module, seed=seed)
    # Both threads are in each kernel, between its zeroing and its readers, at once.
    meeting, run = threading.Barrier(2, timeout=60), BlockRunner._run
    monkeypatch.setattr(BlockRunner, "_run", lambda *a: (meeting.wait(), run(*a), meeting.wait()))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda seed: assert_equivalent(source, module, seed=seed), range(2)))


def test_a_result_outlives_the_next_call(case):
    module, shape = anfopt.to_module(case[1]), case[1].parameters[0].tensor.sizes
    first = module.run_flat([torch.randn(shape)])
    copies = [x.clone() for x in first]
    module.run_flat([torch.randn(shape)])
    assert all(map(torch.equal, first, copies))


def test_no_clean_up_removes_merges_or_reorders_the_zeroing(case):
    source, graph = case

    def effects(graph):
        kinds = ("ZeroFill", "InplaceAssign", "InitialState", "UpdateState", "Load", "Call")
        return sorted(name for name in types(graph) if name in kinds)

    assert {"cleanup", "merge_common", "fold_constants", "remove_dead_code"} <= set(CLEAN_UPS)
    for name in CLEAN_UPS:
        cleaned = anfopt.optimize(graph, passes=name).graph
        assert effects(cleaned) == effects(graph), name
        for node in cleaned.all_cnodes():
            if isinstance(node.callee, FuncGraph) and node.args:
                assert Fusion.of(node.callee), name
        module = anfopt.to_module(cleaned)
        for seed in range(2):
            assert_equivalent(source, module, seed=seed)


@pytest.mark.parametrize("suffix", [".pt2", ".onnx", ".anf"])
def test_saved_files_hold_ordinary_operators_and_load_back_fused(case, suffix, tmp_path):
    source, graph = case
    anfopt.save(graph, path := tmp_path / f"model{suffix}")
    run = source_runner(path)
    for seed in range(2):
        assert_equivalent(source, lambda *inputs: run(inputs), seed=seed)
    assert sorted(types(anfopt.load(path))) == sorted(types(graph))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_eight_input_channel_parts_added_atomically(dtype):
    """Whole numbers add exactly, so a lost or doubled update, or a second bias, would show."""
    conv, x = torch.nn.Conv2d(64, 8, 1), torch.randint(-2, 3, (1, 64, 40, 50)).to(dtype)
    for weight in conv.parameters():
        weight.data = torch.randint(-2, 3, weight.shape).to(dtype)
    source = anfopt.from_torch(conv.eval(), (x,))
    split = anfopt.optimize(source, strategy=CIN, passes="parallel").graph
    graph = anfopt.optimize(split, passes=ATOMIC).graph
    assert (types(graph).count("ZeroFill"), types(graph).count("InplaceAssign")) == (1, 8)
    module, want = anfopt.to_module(graph), conv(x)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(got, want) for got in pool.map(module, [x] * 16))
    try:
        torch.use_deterministic_algorithms(True)
        noise = torch.randn_like(x)
        assert torch.equal(module(x), want) and torch.equal(module(noise), module(noise))
    finally:
        torch.use_deterministic_algorithms(False)
    # Each part is added as it is made: beside the buffer, no more than two are ever held.
    assert peak_memory(graph) <= peak_memory(split) + 2 * 4 * want.numel()
    (refusal,) = anfopt.optimize(split, passes="atomic_add_clean").report.refusals
    assert "cin=true" in refusal.detail
