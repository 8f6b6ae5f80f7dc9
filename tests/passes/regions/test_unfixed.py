"""Loops of run-time length: a graph is planned once, and then runs at any size."""

import contextlib

import pytest
import torch
from hypothesis import assume, event, given, note
from hypothesis import strategies as st

import anfopt
from anfopt.check.compare import relative_error
from anfopt.errors import InputError, ShapeError
from anfopt.formats import fix_shapes, source_runner
from anfopt.ir import AbstractTensor, FuncGraph, Parameter, to_text, verify
from anfopt.ops import OpenLoop, evaluate
from anfopt.target import Target
from anfopt.testing import graphs

pytest.importorskip("onnxruntime")

SIZE_FREE = """
    conv depthwise conv_transpose conv_block activation residual gate join max_pool avg_pool
    batch_norm group_norm pad upsample pixel_shuffle permute pad_mode perceptron lanewise
    scaled_conv twice
""".split()  # noqa: SIM905
ORT = Target(runtime="onnxruntime")


def loosened(graph, dynamic):
    """The graph with symbols for these axes of its inputs."""
    new = {}
    for p in graph.parameters:
        dims = [f"s{i}" if i in dynamic else n for i, n in enumerate(p.tensor.sizes)]
        new[p] = Parameter(p.name, AbstractTensor(p.tensor.dtype, tuple(dims)))
    for node in graph.cnodes():
        new[node] = node.like(node.callee, [new.get(arg, arg) for arg in node.args])
    return FuncGraph("main", [new[p] for p in graph.parameters], new[graph.output])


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


@given(cases(), st.randoms(use_true_random=False))
def test_a_graph_planned_once_is_right_at_every_size(tmp_path_factory, case, random):
    graph, largest, dynamic, strategy = case
    note(to_text(graph))
    max_shape = {p.name: largest for p in graph.parameters}
    planned = anfopt.optimize(
        graph, strategy=strategy, max_shape=max_shape, runtime="onnxruntime"
    ).graph
    event(f"open loops: {bool(open_loops(planned))}")
    verify(planned)
    path = tmp_path_factory.mktemp("any") / "m.onnx"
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
