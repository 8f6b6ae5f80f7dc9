from pathlib import Path

import pytest
import torch

import anfopt
from anfopt import passbase
from anfopt.editor import Editor
from anfopt.ir import (
    AbstractTensor,
    CNode,
    FuncGraph,
    FuncGraphManager,
    MakeTuple,
    Parameter,
    ValueNode,
)
from anfopt.ops import Foreign, Pointwise
from anfopt.ops.foreign import Operand
from anfopt.passes import RewritePass
from anfopt.pattern import call, const, either, rewrite, rule
from anfopt.testing import assert_equivalent

TENSOR = AbstractTensor(torch.float32, (2, 3))


@pytest.fixture
def x():
    return Parameter("x", TENSOR)


def fn(function, *args, origin=None, **options):
    nodes = [a if isinstance(a, CNode | Parameter) else ValueNode(a) for a in args]
    return CNode(Pointwise(function), nodes, origins=(origin,) if origin else (), **options)


def graph_of(x, *outputs):
    return FuncGraph("main", [x], CNode(MakeTuple(), outputs))


def captures(pattern, x, *outputs):
    found = []
    look = rule(pattern)(lambda m: found.append(dict(m.captured)))
    rewrite(Editor(FuncGraphManager(graph_of(x, *outputs))), [look])
    return found


@rule(call("Neg", call("Neg", "x")))
def double_negation(m):
    return m["x"]


def applied(graph, *rules):
    return rewrite(Editor(FuncGraphManager(graph)), rules).total()


def test_a_name_used_twice_means_one_node(x):
    y = fn("relu", x)
    assert captures(call("Add", "a", "a"), x, fn("add", y, y), fn("add", x, y)) == [{"a": y}]


def test_operands_commute_only_when_asked(x):
    w = Parameter.weight("w", torch.ones(3))
    y = fn("mul", w, x)
    assert captures(call("Mul", "a", const("c")), x, y) == []
    assert captures(call("Mul", "a", const("c"), commutes=True), x, y) == [{"a": x, "c": w}]


def test_the_number_of_operands_counts_unless_the_rest_is_left_open(x):
    y = fn("hardtanh", x, 0.0, 6.0)
    assert captures(call(Pointwise, "a"), x, y) == []
    assert captures(call(Pointwise, "a", ...), x, y) == [{"a": x}]
    with pytest.raises(ValueError, match="last operand"):
        call(Pointwise, ..., "a")


def test_once_and_where_narrow_a_call(x):
    shared, own = fn("relu", x), fn("tanh", x)
    outputs = fn("neg", shared), shared, fn("neg", own)
    assert captures(call("Neg", call(name="a", once=True)), x, *outputs) == [{"a": own}]
    is_relu = call(name="a", where=lambda node: node.type_name == "Relu")
    assert captures(call("Neg", is_relu), x, *outputs) == [{"a": shared}]


def test_a_failed_alternative_captures_nothing(x):
    pattern = either(call("Add", "a", call("Relu")), call("Add", "b", const()))
    assert captures(pattern, x, fn("add", x, 1)) == [{"b": x}]


def test_a_rewrite_pass_reaches_a_fixed_point_and_keeps_the_names(x):
    class Negations(RewritePass):
        name = "negations"

        def rules(self, context):
            return [double_negation]

    y = fn("relu", x, origin="act")
    for i in range(4):
        y = fn("neg", y, origin=f"n{i}")
    graph = graph_of(x, y)
    result = anfopt.optimize(graph, passes=Negations())
    assert_equivalent(graph, result.graph)
    assert result.graph.output.args[0].origins == ("act", "n0", "n1", "n2", "n3")
    assert [d.detail for d in result.report.decisions] == ["double negation: 2"]


def test_an_output_does_not_become_an_input_or_another_output(x):
    y = fn("relu", x)
    assert not applied(graph_of(x, fn("neg", fn("neg", x))), double_negation)
    assert not applied(graph_of(x, y, fn("neg", fn("neg", y))), double_negation)


def test_placed_and_split_nodes_stay(x):
    for options in ({"device": "cuda:0"}, {"is_split": True}):
        y = fn("relu", fn("neg", fn("neg", x, **options)))
        assert not applied(graph_of(x, y), double_negation)


def test_a_random_operator_is_not_dropped(x):
    first = rule(call("Add", "a", "b"))(lambda m: m["a"])
    noise = CNode(Foreign("aten", "rand_like.default", (Operand(0),), (), TENSOR), [x])
    assert not applied(graph_of(x, fn("add", fn("relu", x), noise)), first)
    assert applied(graph_of(x, fn("add", fn("relu", x), fn("tanh", x))), first)


def test_the_example_in_the_manual_works(x, monkeypatch):
    monkeypatch.setattr(passbase, "registry", {})
    manual = (Path(__file__).parent.parent / "docs" / "passes.md").read_text()
    scope = {"__name__": __name__}
    exec(manual.split("```python")[1].split("```")[0], scope)
    graph = graph_of(x, fn("mul", fn("sigmoid", x), x))
    result = anfopt.optimize(graph, passes=scope["FuseSilu"]()).graph
    assert [node.type_name for node in result.cnodes()] == ["Silu", "MakeTuple"]
    assert_equivalent(graph, result)
