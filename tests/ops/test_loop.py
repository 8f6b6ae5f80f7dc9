import pytest
import torch

from anfopt.ir import FuncGraph, ParseError, parse, to_text
from anfopt.ops import evaluate, inline
from anfopt.testing import assert_equivalent

RUNNING_SUM = """
graph $first(%row: f32[1, 2]) { return (%row, %row) }
graph $step(%kept: f32[1, 2], %row: f32[1, 2]) {
  %sum = Pointwise{"add"}(%kept, %row)
  return (%sum, %sum)
}
graph $main(%x: f32[5, 2]) {
  %loop = Loop{
    stages=(Stage{0, 1, (Window{0, 0, size=1},), (0,)},
            Stage{1, 4, (Window{0, 0, start=1, size=1, stride=1},), (0,)}),
    results=(f32[5, 2],), axes=(0,)}($first, $step, %x)
  %y = TupleGetItem{0}(%loop)
  return %y
}
"""


def test_a_loop_carries_rows_from_step_to_step():
    graph, x = parse(RUNNING_SUM), torch.arange(10.0).view(5, 2)
    for each in (graph, graph.clone(), parse(to_text(graph))):
        assert torch.equal(evaluate(each, [x]), x.cumsum(0))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Stage{1, 4", "Stage{1, 3", r"make \[4\] rows, not \[5\]"),
        ("start=1", "start=2", "leaves its source"),
        ("return (%row, %row)", "return (%row,)", "takes 2 arguments, not 1"),
        ("($first, $step", "($first, %x", "not a graph"),
    ],
)
def test_a_loop_is_checked_against_its_steps(old, new, message):
    with pytest.raises(ParseError, match=message):
        parse(RUNNING_SUM.replace(old, new))


def test_inlining_copies_the_nodes_and_keeps_the_answer():
    graph = parse(RUNNING_SUM)
    parameters = graph.clone().parameters
    copy = FuncGraph("copy", parameters, inline(graph, parameters))
    assert not set(copy.cnodes()) & set(graph.cnodes())
    assert_equivalent(graph, copy)
