import pytest
import torch

from anfopt.errors import StrategyError
from anfopt.ir import AbstractTensor, CNode, FuncGraph, MakeTuple, Parameter
from anfopt.ops import Conv, Pointwise
from anfopt.passes.selection import check_strategy, matching, origin_names, region_nodes
from anfopt.strategy.file import load_strategy
from anfopt.strategy.model import RegionStrategy

TENSOR = AbstractTensor(torch.float32, (1, 2, 8))


@pytest.fixture
def graph():
    """stem.conv -> body.0 -> body.act -> add -> head, with a skip to add and a side output."""

    def conv(x, *origins):
        weight = Parameter.weight("w", torch.ones(2, 2, 1))
        return CNode(Conv((1,), ((0, 0),), (1,)), [x, weight], origins=origins)

    x, y = Parameter("x", TENSOR), Parameter("y", TENSOR)
    stem = conv(x, "stem.conv", "stem.bn")
    act = CNode(Pointwise("relu"), [conv(stem, "body.0")], origins=("body.act",))
    add = CNode(Pointwise("add"), [act, stem], origins=("add",))
    head = CNode(FuncGraph("head", [y], conv(y, "head.conv")), [add], origins=("head",))
    return FuncGraph("model", [x], CNode(MakeTuple(), [head, conv(stem, "body.[0]")]))


def names(nodes):
    return [node.name for node in nodes]


def test_names_and_globs(graph):
    assert {"stem.bn", "head.conv"} <= set(origin_names(graph))
    assert names(matching("body.[0]", graph.cnodes(), "here")) == ["body.[0]"]
    assert names(matching("body.[0-9]", graph.cnodes(), "here")) == ["body.0"]
    assert names(matching("*.conv", graph.cnodes(), "here")) == ["stem.conv", "head"]


@pytest.mark.parametrize(
    ("first", "last", "want"),
    [
        (["stem.bn"], ["add"], ["stem.conv", "body.0", "body.act", "add"]),
        (["body.act"], [], ["body.act", "add", "head"]),
        ([], ["body.0", "body.[0]"], ["stem.conv", "body.0", "body.[0]"]),
        (["add"], ["add"], ["add"]),
    ],
)
def test_a_region_is_every_node_on_a_path(graph, first, last, want):
    assert names(region_nodes(graph, RegionStrategy(tuple(first), tuple(last)))) == want


SPLIT = "{axis: W, parts: 2}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nodes:\n stem.cnov: none", r"s\.yaml:2: no node matches 'stem.cnov'.*'stem.conv'"),
        ("nodes:\n Body.*: none", r"s\.yaml:2: no node matches 'Body.\*'.*did you mean 'body"),
        ("nodes:\n body: none", r"did you mean 'body.\*'"),
        (f"nodes:\n body.act: {SPLIT}", r"s\.yaml:2: node 'body.act' is of type Relu"),
        (f"nodes:\n stem.bn: {SPLIT}", "folded into 'stem.conv'"),
        ("regions:\n- from: ad", r"s\.yaml:2: no node matches 'ad'.*'add'"),
        ("regions:\n- {from: add, to: body.0}", "no path leads from 'add' to 'body.0'"),
        ("regions:\n- to: add\n- from: add", r"s\.yaml:3: .*overlaps .*s\.yaml:2.*'add'"),
        ("regions:\n- to: add\nnodes:\n body.0: none", r"s\.yaml:4: .*inside the region at .*:2"),
    ],
)
def test_a_strategy_that_does_not_suit_the_model(graph, tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(text)
    strategy = load_strategy(tmp_path / "s.yaml")
    with pytest.raises(StrategyError, match=message):
        check_strategy(graph, strategy)


def test_regions_that_end_in_different_outputs_do_not_overlap(graph):
    strategy = load_strategy({"regions": [{"from": "add"}, {"from": "body.[0]"}]})
    check_strategy(graph, strategy)
    held = [names(region_nodes(graph, region)) for region in strategy.regions]
    assert held == [["add", "head"], ["body.[0]"]]
