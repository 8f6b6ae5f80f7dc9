import pytest
import torch

import anfopt
from anfopt.ir import (
    AbstractTensor,
    CNode,
    FuncGraph,
    FuncGraphManager,
    MakeTuple,
    Parameter,
    verify,
)
from anfopt.ops import Concat, Conv, Pointwise, Slice, evaluate
from anfopt.passbase import PassContext
from anfopt.passes import EliminateConcatSplit, ParallelPass
from anfopt.strategy.file import load_strategy


def eliminate(graph):
    torch.manual_seed(0)
    inputs = [torch.randn(p.tensor.sizes) for p in graph.parameters]
    want = evaluate(graph, inputs)
    changed = EliminateConcatSplit().run(FuncGraphManager(graph), PassContext())
    verify(graph)
    torch.testing.assert_close(evaluate(graph, inputs), want)
    assert not EliminateConcatSplit().run(FuncGraphManager(graph), PassContext())
    return changed


def concats(graph):
    return [node for node in graph.cnodes() if isinstance(node.callee, Concat)]


def slices_of_concat(sizes, cuts, also_whole=False):
    parts = [Parameter(f"x{i}", AbstractTensor(torch.float32, (n, 5))) for i, n in enumerate(sizes)]
    whole = CNode(Concat(0), parts)
    outputs = [CNode(Slice(*cut), [whole]) for cut in cuts] + [whole] * also_whole
    return FuncGraph("model", parts, CNode(MakeTuple(), outputs))


def test_matching_slices_are_the_operands_in_any_order():
    graph = slices_of_concat([2, 0, 3], [(0, 2, 5), (0, 0, 2)])
    negated = [CNode(Pointwise("neg"), [cut]) for cut in graph.output.args]
    graph = FuncGraph("model", graph.parameters, CNode(MakeTuple(), negated))
    assert eliminate(graph)
    assert [node.args for node in negated] == [(graph.parameters[2],), (graph.parameters[0],)]


def test_a_slice_that_is_returned_is_never_the_callers_memory():
    graph = slices_of_concat([2, 3], [(0, 0, 2), (0, 2, 4)])
    assert eliminate(graph)
    inputs = [torch.ones(2, 5), torch.ones(3, 5)]
    for output in anfopt.to_module(graph)(*inputs):
        output.zero_()
    assert all(x.all() for x in inputs)


def test_every_range_reads_the_right_rows():
    cuts = [(0, lo, hi) for lo in range(6) for hi in range(lo + 1, 7)]
    assert eliminate(slices_of_concat([2, 0, 1, 3], cuts))


@pytest.mark.parametrize(
    ("cuts", "also_whole"),
    [([(1, 0, 2), (1, 2, 5)], False), ([(0, 0, 2), (0, 2, 5)], True), ([(0, 0, 5, 2)], False)],
)
def test_a_concat_that_is_still_needed_is_untouched(cuts, also_whole):
    graph = slices_of_concat([2, 3], cuts, also_whole)
    before = graph.cnodes()
    assert not eliminate(graph)
    assert graph.cnodes() == before


def two_split_convolutions(first, second):
    node = x = Parameter("x", AbstractTensor(torch.float32, (4, 4, 12, 5)))
    for name in "ab":
        weight = Parameter.weight(name, torch.randn(4, 4, 3, 3))
        node = CNode(Conv((1, 1), ((1, 1), (1, 1)), (1, 1)), [node, weight], origins=(name,))
    graph = FuncGraph("model", [x], node)
    strategy = load_strategy({"devices": ["cuda:0", "cuda:1"], "nodes": {"a": first, "b": second}})
    ParallelPass().run(FuncGraphManager(graph), PassContext(strategy))
    return graph


@pytest.mark.parametrize(
    ("first", "second", "left"), [("N", "N", 1), ("COUT", "CIN", 0), ("H", "W", 2)]
)
def test_consecutive_splits_connect_part_to_part(first, second, left):
    graph = two_split_convolutions({"axis": first, "parts": 2}, {"axis": second, "parts": 2})
    eliminate(graph)
    assert len(concats(graph)) == left


def test_halos_come_from_neighbouring_parts_and_only_they_travel():
    graph = two_split_convolutions({"axis": "H", "parts": 2}, {"axis": "H", "parts": 2})
    assert eliminate(graph)
    read = [[(a.device, a.tensor.dims[2]) for a in node.args] for node in concats(graph)[:2]]
    assert read == [[("cuda:0", 6), ("cuda:1", 1)], [("cuda:0", 1), ("cuda:1", 6)]]
    assert [node.device for node in concats(graph)] == ["cuda:0", "cuda:1", None]
