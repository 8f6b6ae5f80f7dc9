"""`assert_pass` and planting, on a pass that moves ReLU after MaxPool."""

import importlib
import re
import sys

import attrs
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from anfopt import ops
from anfopt.errors import InputError
from anfopt.ir import CNode, parse, verify, weight_of
from anfopt.passes import RewritePass
from anfopt.pattern import Rule, call, const, either
from anfopt.testing import assert_pass, graphs

RELU_THEN_POOL = call(ops.MaxPool, call("Relu", "x", name="act", once=True))
UNSHRUNK = settings(max_examples=300, phases=[Phase.generate])
EXAMPLE = """
    weight @w: f32[2, 2, 3]
    graph $main(%x: f32[1, 2, 9]) {
      %conv = Conv{(1,), ((1, 1),), (1,)}(%x, @w)
      %relu = Pointwise{"relu"}(%conv)
      %pool = MaxPool{(2,), (2,), ((0, 0),)}(%relu)
      return %pool
    }"""


def swap(m, op=None):
    act = m.call("act")
    return act.like(op or act.callee, [m.node.like(m.node.callee, [m["x"]]), *act.args[1:]])


@attrs.frozen
class Moving(RewritePass):
    pattern: object = RELU_THEN_POOL
    function: object = swap
    name = "moving"

    def rules(self, context):
        return [Rule(self.pattern, self.function, "moved")]


def test_a_right_pass_passes_on_graphs_that_hold_its_pattern():
    assert assert_pass(Moving()) > settings().max_examples // 4


def test_a_failure_shows_the_shrunk_graph():
    with pytest.raises(AssertionError, match="pass 'moving': not the same answer") as failure:
        assert_pass(Moving(function=lambda m: swap(m, ops.Pointwise("tanh"))))
    shown = parse(re.search(r"(?s)It was given:\n(.*)It left:", str(failure.value))[1])
    assert [node.type_name[:7] for node in shown.cnodes()] == ["Relu", "MaxPool", "MakeTup"]


@pytest.mark.parametrize(
    "too_wide",
    [
        call(ops.MaxPool, call(ops.Pointwise, "x", ..., name="act", once=True)),
        call((ops.MaxPool, ops.AvgPool), call("Relu", "x", name="act", once=True)),
    ],
)
@pytest.mark.parametrize("plant", [RELU_THEN_POOL, EXAMPLE], ids=["pattern", "example"])
def test_near_misses_catch_a_pass_that_matches_too_much(plant, too_wide):
    with pytest.raises(AssertionError, match="not the same answer"):
        assert_pass(Moving(too_wide), graphs(plant=plant, max_layers=0), settings=UNSHRUNK)


def test_extra_users_catch_a_pass_that_forgets_them():
    def drop_first(m):
        m.editor.manager.replace(act := m["act"], m["x"])
        return CNode(act.callee, [m.node.like(m.node.callee, [m["x"]])])

    careless = Moving(call(ops.MaxPool, call("Relu", "x", name="act")), drop_first)
    with pytest.raises(AssertionError, match="not the same answer"):
        assert_pass(careless, graphs(plant=EXAMPLE, max_layers=0), settings=UNSHRUNK)


def test_a_pass_that_never_fires_fails():
    with pytest.raises(AssertionError, match=r"changed none of \d+ graphs"):
        assert_pass(Moving(), graphs(layers=["max_pool"], max_layers=1))


def rename(manager, name):
    node = manager.root.cnodes()[0]
    changed, node.name = node.name != name, name
    return changed


def bypass_the_manager(manager):
    node = manager.root.cnodes()[1]
    node._rewire(1, node.args[0].like(node.args[0].callee, node.args[0].args))


def retype(manager):
    node = manager.root.cnodes()[0]
    node.abstract = node.tensor.resized(0, 9)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda manager: not rename(manager, "new"), "returned False, but changed it"),
        (lambda manager: rename(manager, manager.root.cnodes()[0].name + "s"), "a second run"),
        (bypass_the_manager, "the users of .* are stale"),
        (retype, "IRError: node .* is marked"),
        (
            lambda manager: weight_of(manager.root.cnodes()[0].args[1]).load().neg_()[0, 0, 0],
            "wrote",
        ),
        (lambda manager: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_each_duty_of_a_pass_is_checked(run, message):
    class Faulty(RewritePass):
        name = "faulty"

        def run(self, manager, context):
            return run(manager)

    with pytest.raises(AssertionError, match=f"pass 'faulty': .*{message}"):
        assert_pass(Faulty(), st.just(parse(EXAMPLE)))


@pytest.mark.parametrize(
    ("pattern", "kinds"),
    [
        (call("Mul", "x", call("Sigmoid", "x"), commutes=True), {"Mul", "Sigmoid"}),
        (call(ops.BatchNorm, call("Conv3D"), *[const()] * 4), {"BatchNorm", "Conv3D"}),
        (call(ops.Concat, either(call("Erf"), call("Sin")), "y"), {"Concat", "Erf", "Sin"}),
    ],
)
def test_patterns_are_planted_in_varied_graphs(pattern, kinds):
    seen, types = set(), set()

    @settings(max_examples=15)
    @given(graphs(plant=pattern, layers=["pad"], max_layers=1))
    def collect(graph):
        verify(graph)
        seen.update(node.type_name for node in graph.cnodes())
        types.add(graph.parameters[0].abstract)

    collect()
    assert seen >= kinds | {"Pad"} and len(types) > 3
    assert {each.dtype for each in types} > {torch.float32}


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (call("onnx.Gather"), "give an example graph"),
        (EXAMPLE.replace("2, 9]", "2, n]"), "fixed shape"),
        ([ops.MaxPool], "plant takes patterns, rules, graphs"),
    ],
)
def test_what_cannot_be_planted_is_refused(plant, message):
    with pytest.raises(InputError, match=message):
        graphs(plant=plant)


def test_without_hypothesis_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    with pytest.raises(ImportError, match=r"pip install 'anfopt\[testing\]'"):
        importlib.reload(sys.modules["anfopt.testing"])
