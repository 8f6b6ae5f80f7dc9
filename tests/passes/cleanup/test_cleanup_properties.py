"""The clean-up passes together, on graphs that give them much to do."""

import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import anfopt
from anfopt.ir import (
    AbstractTensor,
    CNode,
    FuncGraph,
    FuncGraphManager,
    MakeTuple,
    Parameter,
    ValueNode,
    to_text,
)
from anfopt.ops import Permute, Pointwise
from anfopt.passbase import PassContext
from anfopt.passes import Cleanup
from anfopt.passes.selection import check_strategy, origin_names
from anfopt.testing import assert_equivalent, graphs, strategies

BUSY = (
    "idle",
    "scaled_conv",
    "twice",
    "conv_block",
    "join",
    "slice",
    "permute",
    "reshape",
    "pad",
    "expand",
)


@given(graphs(layers=BUSY, min_layers=2), st.data())
def test_names_and_the_answer_survive_and_a_second_run_finds_nothing(graph, data):
    strategy = data.draw(strategies(graph))
    cleaned = graph.clone()
    Cleanup().run(FuncGraphManager(cleaned), PassContext(strategy))
    assert_equivalent(graph, cleaned)
    assert set(origin_names(cleaned)) >= set(origin_names(graph))
    check_strategy(cleaned, strategy)
    result = anfopt.optimize(graph, strategy=strategy).graph
    assert_equivalent(graph, result)
    assert to_text(anfopt.optimize(result, strategy=strategy).graph) == to_text(result)


def chain(x, count, step):
    for i in range(count):
        op, *scalars = step
        x = CNode(op, [x, *map(ValueNode, scalars)], origins=(f"{id(x)}.{i}",), abstract=x.abstract)
    return x


def work(step, count):
    """How many functions are called to clean two equal chains, and what is left of them."""
    x = Parameter("x", AbstractTensor(torch.float32, (2, 2)))
    total = CNode(Pointwise("add"), [chain(x, count, step), chain(x, count, step)])
    graph = FuncGraph("main", [x], CNode(MakeTuple(), [total]))
    calls = 0

    def counter(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(counter)
    try:
        Cleanup().run(FuncGraphManager(graph), PassContext())
    finally:
        sys.setprofile(None)
    return calls, len(graph.cnodes())


@pytest.mark.parametrize(
    ("step", "left"),
    [((Pointwise("mul"), 1), 0), ((Permute((1, 0)),), 0), ((Pointwise("relu"),), 1200)],
    ids=["identities", "transposes", "common"],
)
def test_the_work_is_linear_in_a_chain(step, left):
    (short, _), (long, nodes) = work(step, 300), work(step, 1200)
    assert nodes == left + 2
    assert long < 4.4 * short
