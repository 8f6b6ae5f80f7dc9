"""The rules of "same answer", on answers that are made by hand."""

import copy
from math import inf, nan

import pytest
import torch
from torch import nn

import anfopt
from anfopt.check import running
from anfopt.check.engines import graph_runner
from anfopt.check.reference import Reference, references
from anfopt.check.running import Source
from anfopt.check.samples import Sample


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def source_of(function, x):
    graph = anfopt.from_torch(Function(function), (x,))
    return Source(graph, "the source", graph_runner(graph))


def judge_of(function, x):
    reference = Reference(source_of(function, x), Sample("x", [x]))
    return lambda got: reference.judge([torch.as_tensor(got)], "it").outputs[0]


def test_a_label_may_differ_only_where_its_scores_tie():
    scores = torch.tensor([[1, 0, 0.99985], [1, 0, 0.9997], [0, 1, 0]])
    judge = judge_of(lambda x: (x * 2).argmax(1), scores)
    assert (judge([0, 0, 1]).rule, judge([2, 0, 1]).rule) == ("dtype", "ties")
    assert (judge([2, 0, 1]).ok, judge([2, 0, 1]).excused) == (True, 1)
    assert not judge([0, 2, 1]).ok and not judge([2, 0, 0]).ok


def test_a_rounded_value_may_move_only_to_the_other_side_of_its_tie():
    judge = judge_of(lambda x: (x * 2).round().long(), torch.tensor([1.2499, 2.1, 50, 0]))
    assert judge([3, 4, 100, 0]).ok
    assert not any(judge(got).ok for got in ([4, 4, 100, 0], [1, 4, 100, 0], [2, 5, 100, 0]))


def test_an_input_has_no_rounding_to_excuse():
    assert not judge_of(lambda x: x > 0, torch.tensor([1e-9, -1, 1]))([False, False, True]).ok


def test_scores_that_tie_everywhere_decide_nothing():
    x = torch.rand(64, 2)
    output = judge_of(lambda x: (x + 1e5).argmax(1), x)(x.argmin(1))
    assert (output.ok, output.rule) == (False, "undecided")


def test_only_an_infinity_may_stand_for_a_nan():
    judge = judge_of(lambda x: x - x.flip(0), torch.tensor([inf, 1, 2, 3, 0]))
    assert (judge([nan, -2, 0, 2, -inf]).ok, judge([nan, -2, 0, 2, -inf]).excused) == (True, 1)
    assert not any(judge([a, b, 0, 2, -inf]).ok for a, b in ((inf, nan), (-inf, -2), (9, -2)))
    assert not judge_of(lambda x: x * 2, torch.tensor([nan, 1]))([inf, 2]).ok


@pytest.mark.parametrize("decide", [lambda y: y, lambda y: y > 0], ids=["floats", "decisions"])
def test_a_misread_source_does_not_excuse_itself(decide):
    x = torch.linspace(-1, 1, 999)
    misread = source_of(lambda x: decide(x.sin() + 0.01), x)
    source = Source(misread.graph, "the file", lambda flat: [decide(flat[0].sin())])
    assert not Reference(source, Sample("x", [x])).judge(misread.run([x]), "it").ok


def test_a_classifier_that_is_sure_gets_another_input():
    source = source_of(lambda x: (x.amax(1) * 12).sigmoid(), torch.zeros(2, 64))
    assert next(references(source)).sample.name == "faint noise"


def test_the_spread_of_a_source_too_large_to_run_is_found_in_bands(monkeypatch):
    conv = nn.Sequential(nn.Conv2d(1, 32, 3), nn.Conv2d(32, 1, 3)).requires_grad_(False)
    x = torch.randn(1, 1, 512, 32)
    source = source_of(lambda x: conv(x + 3000) - conv(x * 0 + 3000), x)
    room = running.memory_to_check(source.graph) - 1
    monkeypatch.setattr(running, "available_memory", lambda: room)
    wide = copy.deepcopy(conv).double()
    exact = wide(x.double()) - wide(x.double() * 0)
    (output,) = Reference(source, Sample("x", [x])).judge([exact.float()], "it").outputs
    assert (output.ok, output.rule) == (True, "spread")
