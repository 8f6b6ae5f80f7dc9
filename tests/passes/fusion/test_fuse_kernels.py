import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anfopt
from anfopt.check.compare import relative_error
from anfopt.formats import for_torch, source_runner
from anfopt.ir import AbstractTensor, CNode, FuncGraph, MakeTuple, Parameter, to_text
from anfopt.ops import Flip, Moments, Pointwise, Reduce
from anfopt.ops.composite import Fusion
from anfopt.passes.fusion.grouping import MAX_NODES
from anfopt.passes.selection import origin_names
from anfopt.testing import assert_equivalent, graphs, strategies


def fuse(graph, *passes, inputs=None, **options):
    result = anfopt.optimize(graph, passes=passes or "fuse_kernels", **options)
    assert_equivalent(graph, result.graph, inputs)
    assert_equivalent(graph, anfopt.to_module(result.graph), inputs)
    return result


def kernels(graph):
    calls = [node for node in graph.all_cnodes() if isinstance(node.callee, FuncGraph)]
    return [[step.type_name for step in Fusion.of(node.callee).steps] for node in calls]


def test_pointwise_broadcast_cast_and_sum_share_a_kernel(traced):
    graph = traced(
        lambda x, b: (x.float() * b.expand(5, 7) + 1).sum(1), torch.ones(5, 7).half(), (7,)
    )
    result = fuse(graph)
    assert kernels(result.graph) == [["Cast", "Expand", "Mul", "Add", "ReduceSum"]]
    assert set(origin_names(result.graph)) >= set(origin_names(graph))
    assert to_text(fuse(result.graph).graph) == to_text(result.graph)


def test_values_that_are_read_outside_are_further_outputs(traced):
    def function(x):
        y = x * 2
        return y.sum(1), y + 1, y.flip(0), x.mean(1)

    graph = fuse(traced(function, (5, 7))).graph
    (call,) = (node for node in graph.cnodes() if node.type_name == "Call")
    assert [item.shape for item in call.abstract.items] == [(5, 7), (5, 1), (5, 7), (5, 1)]


def test_a_path_through_another_operator_parts_two_kernels(traced):
    def function(x):
        y = (x + 1).sin()
        return (y + y.flip(0)).cos()

    assert kernels(fuse(traced(function, (5, 7))).graph) == [["Add", "Sin"], ["Add", "Cos"]]


def test_a_sum_ends_a_kernel(traced):
    graph = traced(lambda x: (x - (x * x).sum(1, True)).abs().sum(0), (5, 7))
    assert kernels(fuse(graph).graph) == [["Mul", "ReduceSum"], ["Sub", "Abs", "ReduceSum"]]


@given(st.lists(st.tuples(st.sampled_from("aaauufsr"), st.integers(1, 5), st.integers(1, 9))))
def test_no_graph_gets_a_cycle(steps):
    x = Parameter("x", AbstractTensor(torch.float64, (3, 4)))
    ops = {"u": Pointwise("sin"), "f": Flip(0), "s": Reduce((0,)), "r": Reduce((1,))}
    nodes = [x]
    for kind, i, j in [("u", 1, 1), *steps * 3]:
        a, b = (nodes[-min(back, len(nodes))] for back in (i, j))
        nodes.append(CNode(Pointwise("add"), [a, b]) if kind == "a" else CNode(ops[kind], [a]))
    kernels(fuse(FuncGraph("g", [x], CNode(MakeTuple(), nodes[:0:-3]))).graph)


def test_a_long_chain_is_cut_into_kernels():
    node = x = Parameter("x", AbstractTensor(torch.float32, (3,)))
    for _ in range(20 * MAX_NODES):
        node = CNode(Pointwise("sin"), [node])
    assert list(map(len, kernels(fuse(FuncGraph("g", [x], node)).graph))) == [MAX_NODES] * 20


def test_devices_part_kernels():
    node = x = Parameter("x", AbstractTensor(torch.float32, (3,)))
    for device in ("cpu", None, "cuda:0", "cuda:0"):
        node = CNode(Pointwise("sin"), [node], device=device)
    graph = anfopt.optimize(FuncGraph("g", [x], node), passes="fuse_kernels").graph
    assert [node.device for node in graph.cnodes()] == [None, "cuda:0"]


def test_a_model_that_writes_to_its_input(traced):
    def function(x):
        y = x.sin() * 2
        x.add_(1)
        return y + x.cos()

    module = anfopt.to_module(fuse(traced(function, (5, 7))).graph)
    x = torch.randn(5, 7)
    copy = x.clone()
    assert torch.allclose(module(x), function(copy)) and torch.equal(x, copy)


def test_a_convolution_keeps_its_epilogue_on_the_cpu():
    conv, x = torch.nn.Conv2d(3, 3, 3, padding=1), torch.randn(1, 3, 8, 8)
    model = type("Block", (torch.nn.Sequential,), {"forward": lambda s, x: (s[0](x) + x).relu()})
    graph = anfopt.from_torch(model(conv).eval(), (x,))
    assert kernels(fuse(graph).graph) == []
    assert kernels(fuse(graph, device="cuda:0").graph) == [["Add", "Relu"]]


def test_refusals_have_reasons(traced):
    (refusal,) = fuse(traced(lambda x: x.sin().atan() + 1, (5, 7))).report.refusals
    assert refusal.node == "atan" and "no kernel computes Atan" in refusal.detail
    rows = {"args": ({0: torch.export.Dim("rows")},)}
    result = fuse(traced(lambda x: x.sin() + 1, (5, 7), dynamic_shapes=rows))
    assert [each.detail for each in result.report.refusals] == ["its shape is not fixed"] * 2


def moments(shape, dtype=torch.float32):
    x = Parameter("x", AbstractTensor(dtype, shape))
    return FuncGraph("g", [x], CNode(Moments((2, 3)), [x]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["far from zero", "odd corner", "constant", "one element"])
def test_statistics_do_not_cancel(kind, dtype):
    x = torch.randn(2, 3, 300, 401, generator=torch.manual_seed(0)) + 1000
    x[..., 0, 0] *= kind != "odd corner"
    x = {"constant": x * 0 + 0.1, "one element": x[..., :1, :1]}.get(kind, x).to(dtype)
    graph = anfopt.optimize(moments(x.shape, dtype), passes="fuse_kernels:norms=true").graph
    assert any(steps.count("ReduceSum") == 2 for steps in kernels(graph))
    got, want = anfopt.to_module(graph)(x), Moments((2, 3)).lower(x.double()).float()
    assert relative_error(got[..., :2], want[..., :2]) < 1e-6
    assert torch.allclose(got[..., 1:], want[..., 1:], rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize(
    ("rows", "device", "reason"),
    [(2048, "cpu", None), (2047, "cpu", "slower below"), (2048, "cuda:0", "not been measured")],
)
def test_statistics_are_fused_where_that_measured_faster(rows, device, reason):
    result = anfopt.optimize(moments((1, 4, rows, 1024)), passes="fuse_kernels", device=device)
    assert bool(kernels(result.graph)) == (reason is None)
    assert [reason in each.detail for each in result.report.refusals] == [True] * bool(reason)


def test_an_onnx_model_with_an_opaque_operator(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17]> g (float[5, 7] x) => (float[1, 7] z) {
        axes = Constant<value_ints = [0]>()  y = Softsign(x)  s = Mul(y, y)  z = ReduceSum(s, axes)
    }"""
    onnx.save(onnx.parser.parse_model(text), source := tmp_path / "in.onnx")
    passes = ["fuse_kernels", "atomic_add_clean:target=gpu"]
    graph = anfopt.optimize(anfopt.load(source), passes=passes).graph
    assert "Load" in [node.type_name for node in graph.cnodes()]
    x = torch.randn(5, 7)
    (want,) = source_runner(source)([x])
    assert [node.type_name for node in for_torch(graph).cnodes()].count("Call") == 2
    module = anfopt.to_module(graph)
    assert all(relative_error(module.run_flat([x])[0], want) < 1e-6 for _ in range(2))
    for name in ("out.onnx", "out.pt2"):
        anfopt.save(graph, tmp_path / name)
        assert relative_error(source_runner(tmp_path / name)([x])[0], want) < 1e-6


@settings(max_examples=settings().max_examples // 4)
@given(graphs(), st.data())
def test_split_and_streamed_graphs_keep_their_answer(graph, data):
    split = anfopt.optimize(graph, strategy=data.draw(strategies(graph))).graph
    passes = ["fuse_kernels:norms=true", "atomic_add_clean:target=gpu,cin=true", "cleanup"]
    fused = anfopt.optimize(split, passes=passes).graph
    assert_equivalent(graph, fused)
    assert_equivalent(graph, anfopt.to_module(fused))
