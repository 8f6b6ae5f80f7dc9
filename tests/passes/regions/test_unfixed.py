"""Loops of run-time length: a graph is planned once, and then runs at any size."""

import contextlib

import pytest
import torch
from hypothesis import assume, event, given, note, settings
from hypothesis import strategies as st

import anfopt
from anfopt import ops
from anfopt.analysis.memory import peak_memory
from anfopt.check.compare import relative_error
from anfopt.errors import BudgetError, InputError, ShapeError
from anfopt.formats import fix_shapes, source_runner
from anfopt.ir import AbstractTensor, CNode, FuncGraph, MakeTuple, Parameter, to_text, verify
from anfopt.ops import OpenLoop, evaluate
from anfopt.runtime import TunedModule
from anfopt.target import Target
from anfopt.testing import graphs
from anfopt.testing.layers import SIZE_FREE
from anfopt.testing.random_graphs import loosened

pytest.importorskip("onnxruntime")

ORT = Target(runtime="onnxruntime")


def answer(graph, sizes):
    """Inputs of these sizes and the unsplit outputs, or None if the graph does not take them."""
    try:
        fixed = fix_shapes(graph, {p.name: sizes for p in graph.parameters})
    except InputError:
        return None
    if max(node.tensor.numel for node in fixed.cnodes()[:-1]) > 2_000_000:
        return None
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(sizes, generator=generator) for _ in graph.parameters]
    return inputs, evaluate(fixed, inputs)


def assert_same(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert ours.shape == theirs.shape
        if theirs.isfinite().all() and theirs.abs().max() > 0.05:
            assert relative_error(ours, theirs) < 1e-4


def open_loops(graph):
    return [node for node in graph.all_cnodes() if isinstance(node.callee, OpenLoop)]


@st.composite
def cases(draw):
    """A dynamic graph, its largest size, and a strategy that cuts it."""
    fixed = draw(graphs(layers=SIZE_FREE, dtypes=[torch.float32], tall=False, max_layers=5))
    batch, channels, *extents = fixed.parameters[0].tensor.sizes
    dynamic = {axis for axis in (0, *range(2, 2 + len(extents))) if draw(st.integers(0, 3)) < 3}
    growth = (90, 40, 14)[len(extents) - 1]
    largest = [batch + 2 * (0 in dynamic), channels]
    largest += [n + draw(st.integers(8, growth)) * (i in dynamic) for i, n in enumerate(extents, 2)]
    graph = None
    with contextlib.suppress(ShapeError):
        graph = loosened(fixed, dynamic)
    assume(dynamic and graph and answer(graph, largest))
    first, *others = "DHW"[-len(extents) :]
    tile = {
        axis: draw(st.integers(1, 9))
        for axis in (first, *others, "N")
        if axis == first or draw(st.integers(0, 3)) == 3
    }
    region = {"tile": tile, "halo": draw(st.sampled_from(["keep", "keep", "recompute"]))}
    return graph, tuple(largest), dynamic, {"version": 1, "regions": [region]}


@settings(max_examples=settings().max_examples // 3)
@given(cases(), st.randoms(use_true_random=False))
@pytest.mark.parametrize(("runtime", "name"), [("onnxruntime", "m.onnx"), ("plain", "m.pt2")])
def test_a_graph_planned_once_is_right_at_every_size(runtime, name, tmp_path_factory, case, random):
    graph, largest, dynamic, strategy = case
    note(to_text(graph))
    max_shape = {p.name: largest for p in graph.parameters}
    planned = anfopt.optimize(graph, strategy=strategy, max_shape=max_shape, runtime=runtime).graph
    event(f"open loops: {bool(open_loops(planned))}")
    verify(planned)
    path = tmp_path_factory.mktemp("any") / name
    anfopt.save(planned, path)
    stock = source_runner(path)

    def sized(extent):
        return [extent(n) if axis in dynamic else n for axis, n in enumerate(largest)]

    every = [sized(lambda n: 1), largest, sized(lambda n: n - 1), sized(lambda n: n + 3)]
    every += [sized(lambda n: random.randint(1, n)) for _ in range(6)]
    for sizes in every:
        if found := answer(graph, sizes):
            note(sizes)
            inputs, want = found
            assert_same(evaluate(planned, inputs), want)
            assert_same(stock(inputs), want)
    if found:
        closed = fix_shapes(anfopt.load(path), dict.fromkeys(max_shape, sizes))
        verify(closed)
        assert not open_loops(closed)
        assert_same(anfopt.to_module(closed).run_flat(inputs), want)


def conv(x, cout, k=3, stride=1, name="conv"):
    """Of one or two spatial axes."""
    count, cin = x.tensor.rank - 2, x.tensor.dims[1]
    generator = torch.Generator().manual_seed(cin + cout)
    values = torch.randn(cout, cin, *[k] * count, generator=generator) / (cin * k**count) ** 0.5
    op = ops.Conv((stride,) * count, ((k // 2, k // 2),) * count, (1,) * count)
    return CNode(op, [x, Parameter.weight(f"{name}.weight", values)], origins=(name,))


def network():
    """A skip, a norm and a gate, with every extent dynamic."""
    x = Parameter("x", AbstractTensor(torch.float32, ("n", 3, "h", "w")))
    first = CNode(ops.Pointwise("relu"), [conv(x, 16, 5, name="first")])
    terms = [Parameter.weight(name, torch.linspace(0.5, 1.5, 16)) for name in ("scale", "shift")]
    y = conv(CNode(ops.GroupNorm(4), [conv(first, 16, name="second"), *terms]), 16, name="third")
    y = CNode(ops.Pointwise("mul"), [y, CNode(ops.Reduce((2, 3), "mean"), [y])])
    y = conv(CNode(ops.Concat(1), [first, y]), 1, stride=2, name="last")
    return FuncGraph("main", [x], CNode(MakeTuple(), [y]))


def test_the_budget_holds_at_every_size_up_to_the_largest():
    graph, largest, budget = network(), (2, 3, 300, 400), 6 << 20
    assert peak_memory(fix_shapes(graph, {"x": largest}), ORT) > 20 * budget
    planned = anfopt.optimize(
        graph, max_shape=largest, max_memory=budget, runtime="onnxruntime"
    ).graph
    # Thin inputs, and those that leave the drain a long rest, are the worst.
    for h, w in [(300, 400), (300, 23), (9, 400), (299, 399), (287, 383), (31, 397), (1, 1)]:
        assert peak_memory(fix_shapes(planned, {"x": (2, 3, h, w)}), ORT) <= budget


@pytest.mark.parametrize(
    "entry",
    [
        {"ops": {"Conv2D": {"axis": "H", "parts": 4}}},
        {"nodes": {"third": {"tile": {"H": 8, "W": 16}}}},
        {"regions": [{"from": "first", "to": "second", "axis": "W", "parts": 64}]},
    ],
)
def test_a_strategy_needs_no_size(entry, tmp_path):
    graph = network()
    result = anfopt.optimize(graph, strategy={"version": 1, **entry}, runtime="onnxruntime")
    assert open_loops(result.graph)
    anfopt.save(result.graph, tmp_path / "m.onnx")
    for sizes in ((1, 3, 2, 3), (2, 3, 600, 45)):
        inputs, want = answer(graph, sizes)
        assert_same(source_runner(tmp_path / "m.onnx")(inputs), want)


def test_a_planned_file_runs_on_torch_and_can_be_optimized_again(tmp_path):
    options = {"max_shape": (1, 3, 200, 200), "max_memory": "4MiB"}
    anfopt.save(network(), tmp_path / "source.onnx")
    graph = anfopt.optimize(anfopt.load(tmp_path / "source.onnx"), **options).graph
    anfopt.save(graph, tmp_path / "m.onnx")
    graph = anfopt.optimize(anfopt.load(tmp_path / "m.onnx"), **options).graph
    assert open_loops(graph)
    module = anfopt.to_module(graph)
    for sizes in ((1, 3, 5, 4), (1, 3, 131, 77)):
        inputs, want = answer(network(), sizes)
        assert_same(module.run_flat(inputs), want)


def speaker(path, opset):
    """A decoder of as many frames as the sum of its input."""
    from onnx import TensorProto, helper, numpy_helper, save

    generator = torch.Generator().manual_seed(0)
    shapes = {"wide": (32, 1, 5), "up": (32, 32, 8), "narrow": (1, 32, 7)}
    tensors = {k: torch.randn(shape, generator=generator) / 8 for k, shape in shapes.items()}
    tensors |= {
        "zero": torch.tensor(0.0),
        "one": torch.tensor(1.0),
        "row": torch.tensor([1, 1, -1]),
    }
    nodes = [
        helper.make_node("ReduceSum", ["durations"], ["total"], keepdims=0),
        helper.make_node("Range", ["zero", "total", "one"], ["frames"], name="frames"),
        helper.make_node("Reshape", ["frames", "row"], ["rows"]),
        helper.make_node("Sin", ["rows"], ["waves"]),
        helper.make_node("Conv", ["waves", "wide"], ["a"], pads=[2, 2]),
        helper.make_node("ConvTranspose", ["a", "up"], ["b"], strides=[4], pads=[2, 2]),
        helper.make_node("Tanh", ["b"], ["c"]),
        helper.make_node("Conv", ["c", "narrow"], ["y"], pads=[3, 3]),
    ]
    graph = helper.make_graph(
        nodes,
        "speaker",
        [helper.make_tensor_value_info("durations", TensorProto.FLOAT, [50])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 1, "samples"])],
        [numpy_helper.from_array(value.numpy(), name) for name, value in tensors.items()],
    )
    opsets = [helper.make_opsetid("", opset)]
    save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return anfopt.load(path)


@pytest.mark.parametrize("opset", [11, 17])
def test_a_decoder_streams_by_the_length_that_the_data_gives(opset, tmp_path):
    result = anfopt.optimize(speaker(tmp_path / "source.onnx", opset), max_memory="2MiB")
    (length,) = result.graph.attrs["assumed_lengths"].values()
    assert open_loops(result.graph)
    assert length * 4 * 32 * 4 > 2 << 20  # one layer alone would break the budget
    assert any(f"at most {length:,}" in note for note in result.report.notes)
    anfopt.save(result.graph, tmp_path / "m.onnx")
    ours, theirs = (source_runner(tmp_path / name) for name in ("m.onnx", "source.onnx"))
    for frames in (1, 777, length, 2 * length + 1):
        durations = [torch.zeros(50).index_fill(0, torch.tensor(3), frames)]
        assert_same(ours(durations), theirs(durations))


def test_a_budget_that_holds_for_no_useful_length_is_refused(tmp_path):
    with pytest.raises(BudgetError, match="the length of 'frames' depends on the data") as caught:
        anfopt.optimize(speaker(tmp_path / "source.onnx", 17), max_memory="4KiB")
    assert caught.value.node == "frames"


def test_a_loop_of_open_length_runs_on_the_tuned_runtime():
    """As after a size that the data decides: its shapes are not fixed when the module is built."""
    options = {"max_shape": (1, 3, 200, 200), "max_memory": "4MiB", "runtime": "onnxruntime"}
    planned = anfopt.optimize(network(), **options).graph
    inputs, want = answer(network(), (1, 3, 131, 177))
    assert_same(TunedModule(planned).run_flat(inputs), want)


@pytest.mark.parametrize("counted", [True, False])
def test_plain_torch_pools_a_rest_that_is_thinner_than_the_window(counted, tmp_path):
    x = Parameter("x", AbstractTensor(torch.float32, (1, 2, "d", 4, 4)))
    pool = ops.AvgPool((5, 3, 3), (1, 1, 1), ((2, 2), (1, 1), (1, 1)), False, counted)
    graph = FuncGraph("main", [x], CNode(MakeTuple(), [CNode(pool, [x])]))
    strategy = {"version": 1, "regions": [{"tile": {"D": 1}}]}
    result = anfopt.optimize(graph, strategy=strategy, max_shape=(1, 2, 40, 4, 4), runtime="plain")
    assert open_loops(result.graph)
    anfopt.save(result.graph, tmp_path / "m.pt2")
    stock = source_runner(tmp_path / "m.pt2")
    for depth in (1, 4, 5, 9, 40):
        inputs, want = answer(graph, (1, 2, depth, 4, 4))
        assert_same(stock(inputs), want)
