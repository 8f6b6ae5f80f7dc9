import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import anfopt
from anfopt.analysis.memory import peak_memory, total_flops
from anfopt.errors import StrategyError
from anfopt.ir import parse, to_text
from anfopt.ops import Loop
from anfopt.testing import assert_equivalent, graphs

SAME = "stride=(1, 1), pads=((1, 1), (1, 1)), dilation=(1, 1)"


def unet(height, width=24, channels=4):
    c = channels
    return parse(f"""
        weight @in: f32[{c}, 3, 3, 3]
        weight @w: f32[{c}, {c}, 3, 3]
        weight @up: f32[{c}, {c}, 2, 2]
        weight @out: f32[2, {2 * c}, 3, 3]
        weight @b: f32[{c}]
        graph $main(%x: f32[1, 3, {height}, {width}]) {{
          %stem = Conv{{{SAME}}}(%x, @in, @b)
          %skip = Pointwise{{"relu"}}(%stem)
          %pool = MaxPool{{(2, 2), (2, 2), ((0, 0), (0, 0))}}(%skip)
          %a = Conv{{{SAME}}}(%pool, @w, @b)
          %b = Conv{{{SAME}}}(%a, @w, @b)
          %c = Conv{{{SAME}}}(%b, @w, @b)
          %sum = Pointwise{{"add"}}(%c, %pool)
          %up = ConvTranspose{{(2, 2), ((0, 0), (0, 0)), (1, 1)}}(%sum, @up, @b)
          %cat = Concat{{1}}(%skip, %up)
          %head = Conv{{{SAME}}}(%cat, @out)
          return (%head,)
        }}""")


def split(graph, **region):
    return anfopt.optimize(graph, strategy={"version": 1, "regions": [region]})


def loops(graph):
    return [node for node in graph.cnodes() if isinstance(node.callee, Loop)]


def assert_same_everywhere(graph, result):
    assert_equivalent(graph, result)
    module = anfopt.to_module(result)
    assert_equivalent(graph, lambda *inputs: module.run_flat(inputs))


REGIONS = [
    {"axis": "H", "parts": 2},
    {"axis": "H", "parts": 7},
    {"axis": "H", "parts": 96},
    {"axis": "H", "ratio": [1, 50, 3]},
    {"axis": "H"},
    {"axis": "W", "parts": 3},
    {"tile": {"H": 1}},
    {"tile": {"H": 2}},
    {"tile": {"H": 5}},
    {"tile": {"H": 8}, "halo": "recompute"},
    {"tile": {"H": 4, "W": 6}},
    {"tile": {"H": 7, "W": 5}, "halo": "recompute"},
    {"axis": "H", "parts": 3, "devices": ["cpu", "cpu"]},
    {"axis": "H", "parts": 6, "devices": ["cpu", "cpu"], "halo": "keep"},
    {"tile": {"H": 4}, "devices": ["cpu", "cpu", "cpu"]},
]


@pytest.mark.parametrize("region", REGIONS, ids=str)
def test_a_region_gives_the_same_answer(region):
    graph = unet(96)
    result = split(graph, **region)
    assert loops(result.graph) and not result.report.refusals
    assert_same_everywhere(graph, result.graph)
    assert to_text(split(result.graph, **region).graph) == to_text(result.graph)


@given(graphs(tall=True), st.data())
def test_any_tile_of_any_graph_gives_the_same_answer(graph, data):
    labels = "DHW"[5 - graph.parameters[0].tensor.rank :]
    chosen = data.draw(st.sets(st.sampled_from(labels), min_size=1))
    tile = {label: data.draw(st.integers(1, 6)) for label in sorted(chosen)}
    halo = data.draw(st.sampled_from(["keep", "recompute"]))
    assert_same_everywhere(graph, split(graph, tile=tile, halo=halo).graph)


@pytest.mark.parametrize("rows", [1, 2, 5, 16])
def test_streaming_recomputes_nothing(rows):
    graph = unet(96)
    assert total_flops(split(graph, tile={"H": rows}).graph) == total_flops(graph)
    assert total_flops(split(graph, tile={"H": rows}, halo="recompute").graph) > total_flops(graph)


def test_the_graph_and_its_memory_do_not_grow_with_the_input():
    small, large = (split(unet(height), tile={"H": 4}) for height in (400, 40_000_000))
    assert small.report.after.nodes == large.report.after.nodes
    beside_output = [peak_memory(r.graph) - r.graph.output.abstract.nbytes for r in (small, large)]
    assert beside_output[0] == beside_output[1]
    (loop,) = loops(large.graph)
    assert max(stage.count for stage in loop.callee.stages) > 9_999_990


def test_parts_divide_the_output_in_their_ratio():
    (loop,) = loops(split(unet(96), axis="H", ratio=[1, 2, 3]).graph)
    bodies = [loop.args[stage.body].value for stage in loop.callee.stages if stage.writes]
    assert [body.output.args[0].tensor.sizes[2] for body in bodies] == [16, 32, 48]


def test_parts_take_devices_in_turn():
    result = split(unet(96), axis="H", parts=3, devices=["cuda:1", "cpu"])
    assert [node.device for node in loops(result.graph)] == ["cuda:1", "cpu", "cuda:1"]
    assert_equivalent(unet(96), result.graph)


def test_from_and_to_bound_the_region():
    result = split(unet(96), **{"from": "a", "to": "c", "axis": "H", "parts": 4})
    (loop,) = loops(result.graph)
    assert loop.origins == ("a", "b", "c")
    assert_same_everywhere(unet(96), result.graph)


def test_too_many_parts_are_an_error_by_name_and_a_refusal_by_glob():
    graph = unet(8)
    with pytest.raises(StrategyError, match=r"cannot split 'c'.*9 parts are more than its 4 rows"):
        split(graph, **{"from": "a", "to": "c", "axis": "H", "parts": 9})
    result = split(graph, **{"from": "a*", "to": "su*", "axis": "H", "parts": 9})
    assert "9 parts" in result.report.refusals[0].detail
    assert to_text(result.graph) == to_text(graph)


class Interrupted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = (torch.nn.Conv2d(3, 3, 3, padding=1) for _ in range(2))

    def forward(self, x):
        y = self.a(x)
        return self.b(y.cumsum(2)) + y


def test_an_operator_without_a_rule_ends_the_region():
    graph = anfopt.from_torch(Interrupted(), (torch.randn(1, 3, 40, 9),))
    result = split(graph, axis="H", parts=4)
    assert len(loops(result.graph)) == 2
    assert [d.detail for d in result.report.refusals] == ["aten.cumsum has no region rule"]
    assert_same_everywhere(graph, result.graph)


def test_an_unknown_extent_names_the_flag():
    graph = parse(f"""
        weight @w: f32[3, 3, 3, 3]
        graph $main(%x: f32[1, 3, h, 8]) {{
          %conv = Conv{{{SAME}}}(%x, @w)
          return %conv
        }}""")
    result = anfopt.optimize(graph, runtime="onnxruntime")
    assert "--shape x=1x3x?x8" in result.report.refusals[0].detail


def test_the_automatic_plan_streams_only_what_gains():
    small, large = unet(64, 64, 16), unet(2048, 2048, 16)
    assert to_text(anfopt.optimize(small).graph) == to_text(small)
    result = anfopt.optimize(large)
    assert peak_memory(result.graph) < peak_memory(large) / 8
    assert total_flops(result.graph) == total_flops(large)
    assert to_text(anfopt.optimize(result.graph).graph) == to_text(result.graph)


@pytest.mark.parametrize("halo", ["keep", "recompute"])
def test_an_output_that_gets_a_row_only_every_few_steps(halo):
    graph = parse("""
        weight @w: f32[2, 2, 3]
        graph $main(%x: f32[1, 2, 16]) {
          %a = Conv{(1,), ((0, 0),), (1,)}(%x, @w)
          %coarse = MaxPool{(1,), (6,), ((0, 0),)}(%a)
          %fine = Pointwise{"relu"}(%a)
          return (%coarse, %fine)
        }""")
    assert_equivalent(graph, split(graph, tile={"W": 1}, halo=halo).graph)
