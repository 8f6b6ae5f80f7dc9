import pytest
import torch
import yaml

import anfopt
from anfopt.errors import AnfoptError, StrategyError
from anfopt.ir import parse, to_text
from anfopt.ops import Loop
from anfopt.strategy.file import dump_strategy, load_strategy


@pytest.fixture(scope="module")
def graph():
    layers = (torch.nn.Conv2d(4, 4, 3, padding=1) for _ in range(4))
    return anfopt.from_torch(torch.nn.Sequential(*layers).eval(), (torch.randn(1, 4, 32, 32),))


def split(graph, *regions, **keywords):
    return anfopt.optimize(graph, strategy={"regions": list(regions)}, **keywords)


def choices(graph):
    nodes = (node for each in graph.graphs() for node in each.cnodes())
    return [node.callee.kernels for node in nodes if isinstance(node.callee, Loop)]


def refusals(result):
    return [each.detail for each in result.report.refusals]


@pytest.mark.parametrize("suffix", [".anf", ".pt2", ".onnx"])
def test_nested_loops_carry_the_choice_through_a_file(graph, tmp_path, suffix):
    result = split(graph, {"tile": {"H": 16, "W": 8}, "kernels": "Library"})
    assert len(choices(result.graph)) > 1 and set(choices(result.graph)) == {"library"}
    assert not refusals(result)
    anfopt.save(result.graph, tmp_path / f"m{suffix}")
    assert choices(anfopt.load(tmp_path / f"m{suffix}")) == choices(result.graph)
    assert load_strategy(yaml.safe_load(dump_strategy(result.strategy))) == result.strategy
    assert result.strategy.regions[0].kernels == "library"


def test_each_region_has_its_own_and_the_default_is_not_stored(graph):
    first, second = {"to": "1", "tile": {"H": 8}}, {"from": "2", "tile": {"H": 8}}
    assert choices(split(graph, first, second | {"kernels": "direct"}).graph) == ["auto", "direct"]
    assert "kernels" not in to_text(split(graph, first | {"kernels": "auto"}, second).graph)


def test_a_choice_without_effect_is_reported(graph):
    whole = split(graph, {"sweeps": {"3": "none"}, "kernels": "direct"})
    assert refusals(whole) == [
        "`kernels: direct` applies to strips, and the region is not streamed"
    ]
    region = {"sweeps": {"3": {"H": 8}}, "kernels": "direct"}
    done = split(graph, region).graph
    assert not refusals(split(done, region))
    assert "earlier run" in refusals(split(done, region | {"kernels": "library"}))[0]
    assert "ONNX Runtime" in refusals(split(graph, region, runtime="onnxruntime"))[0]


def test_a_choice_must_suit_the_device(graph):
    region = {"tile": {"H": 8}, "kernels": "graph"}
    assert choices(split(graph, region, device="cuda").graph) == ["graph"]
    with pytest.raises(StrategyError, match=r"needs a cuda device.*runs on cpu"):
        split(graph, region)
    with pytest.raises(StrategyError, match=r"needs a cpu device.*runs on cuda:1"):
        split(graph, region | {"kernels": "direct", "devices": ["cpu", "cuda:1"]})


def test_the_text_form_refuses_an_unknown_choice(graph):
    text = to_text(split(graph, {"tile": {"H": 8}, "kernels": "direct"}).graph)
    with pytest.raises(AnfoptError, match="kernels must be one of auto, direct"):
        parse(text.replace('"direct"', '"fast"'))
