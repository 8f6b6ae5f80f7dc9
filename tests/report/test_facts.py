import itertools
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import anfopt
from anfopt.analysis.memory import peak_memory, total_flops
from anfopt.errors import BudgetError, InputError
from anfopt.ir import CNode, FuncGraph, Parameter
from anfopt.ir.abstract import AbstractTensor
from anfopt.ops import Conv, Loop
from anfopt.target import CPU, PLAIN_TORCH
from anfopt.testing import graphs, strategies


def optimized(graph, **entries):
    return anfopt.optimize(graph, strategy={"version": 1, **entries})


def by_name(report):
    return {node.name: node for node in report.nodes}


def test_each_node_says_what_became_of_it(streamed):
    report = streamed.report
    nodes = by_name(report)
    assert {name: (node.outcome, node.regions) for name, node in nodes.items()} == {
        "image": ("input", ()),
        "stem.0": ("streamed", (0,)),
        "stem.1": ("merged", (0,)),
        "stem.2": ("streamed", (0,)),
        "block.conv": ("streamed", (1,)),
        "block.norm": ("streamed", (2,)),
        "block.relu": ("streamed", (2,)),
        "block.add": ("streamed", (2,)),
        "cumsum": ("refused", ()),
        "head": ("streamed", (3,)),
    }
    assert [name for name, node in nodes.items() if node.barrier] == ["block.norm"]
    assert "stem.0" in nodes["stem.1"].reason
    (refusal,) = (report.decisions[i] for i in nodes["cumsum"].decisions)
    assert refusal.detail in nodes["cumsum"].reason
    assert [report.nodes[i].name for i in nodes["block.add"].inputs] == ["stem.2", "block.relu"]
    assert (nodes["block.add"].module, nodes["head"].module) == (("block",), ())
    assert nodes["head"].bytes == 4 * 2 * 64 * 48
    assert report.regions[1].results == ("block.conv", "block.norm.moments")
    assert "4 strips" in report.regions[0].detail


def test_splits_refusals_and_devices(graph):
    split = {"axis": "W", "ratio": [1, 3], "devices": ["cpu", "cuda:1"]}
    report = optimized(graph, nodes={"head": split, "stem.*": {"axis": "H", "parts": 99}}).report
    nodes = by_name(report)
    assert (nodes["head"].outcome, set(nodes["head"].devices)) == ("split", {"cpu", "cuda:1"})
    assert nodes["stem.0"].outcome == "refused"
    assert "99 parts" in nodes["stem.0"].reason
    assert nodes["block.conv"].reason == "Nothing in the strategy splits it."
    assert report.outputs[0].borders == ((), (), (), (12,))


def test_a_region_on_two_devices_is_one_region(graph):
    region = {"to": "stem.2", "axis": "H", "parts": 4, "devices": ["cuda:0", "cuda:1"]}
    report = optimized(graph, regions=[region]).report
    assert [region.devices for region in report.regions] == [("cuda:0", "cuda:1")]
    assert by_name(report)["stem.2"].devices == ("cuda:0", "cuda:1")
    loops = [step.device for step in report.after.timeline_tuned if step.region == 0]
    assert loops == ["cuda:0", "cuda:1"] * 2


def test_a_recomputed_node_is_in_several_regions(graph):
    report = optimized(graph, regions=[{"axis": "H", "parts": 4, "barriers": "recompute"}]).report
    assert by_name(report)["stem.0"].regions == (0, 1)
    assert "regions 1 and 2" in by_name(report)["stem.0"].reason


def test_a_refused_region_names_all_of_its_nodes(graph):
    nodes = by_name(optimized(graph, regions=[{"axis": "H", "parts": 99}]).report)
    for name in ("stem.0", "stem.2", "block.conv", "block.norm", "block.relu", "head"):
        assert "99 parts are more than its 64 rows" in nodes[name].reason


def test_a_global_pool_is_a_barrier():
    net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(1)).eval()
    graph = anfopt.from_torch(net, (torch.randn(1, 1, 34, 8),))
    nodes = optimized(graph, regions=[{"axis": "H", "parts": 4}]).report.nodes
    assert [(node.outcome, node.barrier) for node in nodes[1:]] == [
        ("streamed", False),
        ("streamed", True),
    ]


@pytest.mark.parametrize(
    ("passes", "name", "outcome", "words"),
    [
        (None, "block.conv", "whole", "planner found no region"),
        (None, "block.norm", "whole", "planner found no region"),
        (["cleanup"], "block.conv", "whole", "No pass that splits"),
        (["fuse_kernels"], "block.relu", "fused", "inside the kernel"),
    ],
)
def test_why_a_node_is_not_split(graph, passes, name, outcome, words):
    node = by_name(anfopt.optimize(graph, passes=passes).report)[name]
    assert node.outcome == outcome
    assert words in node.reason


def test_an_operator_without_a_rule_says_so_far_from_any_region():
    class Sorted(nn.Module):
        def forward(self, x):
            return x.cumsum(2).cumprod(3)

    report = anfopt.optimize(anfopt.from_torch(Sorted(), (torch.randn(1, 1, 8, 8),))).report
    assert all("cannot be cut into strips" in node.reason for node in report.nodes[1:])


def test_nodes_built_by_hand_are_followed_by_their_names():
    x = Parameter("x", AbstractTensor(torch.float32, (1, 1, 32, 8)))
    conv, weight = Conv((1, 1), ((1, 1), (1, 1)), (1, 1)), torch.ones(1, 1, 3, 3)
    node = CNode(conv, [x, Parameter.weight("w", weight)], name="/net/layer.0/Conv")
    result = optimized(FuncGraph("main", [x], node), regions=[{"axis": "H", "parts": 2}])
    last = result.report.nodes[-1]
    assert (last.module, last.outcome, last.regions) == (("net", "layer.0"), "streamed", (0,))


def test_without_paths_in_their_names_nodes_take_the_modules_of_their_weights(graph):
    flat = graph.clone()
    for number, node in enumerate(flat.cnodes()):
        node.name, node.origins = f"node_{number}", ()
    modules = [node.module for node in anfopt.optimize(flat, passes=[]).report.nodes]
    assert modules == [(), *[("stem",)] * 3, *[("block",)] * 5, ()]


def test_a_node_in_a_branch_says_so():
    class Branching(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    report = anfopt.optimize(anfopt.from_torch(Branching(), (torch.randn(1, 1, 8, 8),))).report
    assert {node.type for node in report.nodes if "inside cond" in node.reason} == {"Sin", "Cos"}


def test_a_source_that_is_already_streamed_lists_its_loops(streamed):
    report = anfopt.optimize(streamed.graph).report
    loops = [node.regions for node in report.nodes if node.type == "Loop"]
    assert loops == [(0,), (1,), (2,), (3,)]


@pytest.mark.parametrize("widest", [0, 1, 2])
@pytest.mark.parametrize("cut", [{"axis": "H", "parts": 8}, {"tile": {"H": 16, "W": 16}}])
def test_the_peak_of_a_region_is_at_the_layers_around_its_widest_tensor(widest, cut):
    widths = [2, *(256 if place == widest else 2 for place in range(4)), 2]
    layers = (nn.Conv2d(a, b, 3, padding=1) for a, b in itertools.pairwise(widths))
    net = nn.Sequential(*(nn.Sequential(layer, nn.Tanh()) for layer in layers)).eval()
    report = optimized(anfopt.from_torch(net, (torch.randn(1, 2, 64, 32),)), regions=[cut]).report
    around = {f"{widest}.0", f"{widest}.1", f"{widest + 1}.0"}
    assert report.peak_of(report.before).layer in around
    assert report.peak_of(report.after).layer in around
    assert report.peak_of(report.after).region == 0


def test_every_step_names_a_node_of_the_source(graph, streamed):
    convolutions = optimized(graph, nodes={"head": {"axis": "W", "parts": 2}})
    fused = anfopt.optimize(graph, passes=["fuse_kernels"])
    for report in (
        r.report for r in (streamed, convolutions, fused, anfopt.optimize(streamed.graph))
    ):
        for summary in (report.before, report.after):
            steps = summary.timeline_tuned + summary.timeline_plain
            assert {step.layer for step in steps} <= by_name(report).keys()


def test_borders_are_where_the_strips_and_bands_meet(graph, streamed):
    assert streamed.report.outputs[0].borders == ((), (), (16, 32, 48), ())
    tiled = optimized(graph, regions=[{"tile": {"H": 24, "W": 32}}])
    assert tiled.report.outputs[0].borders == ((), (), (24, 48), (32,))


@given(graphs(tall=True), st.data())
def test_the_facts_agree_with_the_graphs(graph, data):
    result = anfopt.optimize(graph, strategy=data.draw(strategies(graph)))
    report = result.report
    for summary, each in ((report.before, graph), (report.after, result.graph)):
        for steps, target in ((summary.timeline_tuned, CPU), (summary.timeline_plain, PLAIN_TORCH)):
            assert max((s.memory for s in steps), default=0) == peak_memory(each, target)
            assert sum(step.flops for step in steps) == total_flops(each)
    looped = {o for n in result.graph.cnodes() if isinstance(n.callee, Loop) for o in n.origins}
    convolutions = {n.name for n in graph.cnodes() if isinstance(n.callee, Conv)}
    for place, node in enumerate(report.nodes):
        assert all(read < place for read in node.inputs)
        assert node.reason or node.outcome == "input"
        assert node.regions or node.name not in looped
        assert node.outcome != "streamed" or node.regions
        assert node.outcome != "removed" or node.name not in convolutions
    assert all("strips" in region.detail for region in report.regions)


def test_a_budget_error_carries_a_report_of_the_source(graph):
    with pytest.raises(BudgetError) as raised:
        anfopt.optimize(graph, max_memory=1000)
    report = raised.value.report
    assert (report.budget, report.after, report.failure.kind) == (1000, None, "over_budget")
    assert report.failure.smallest == raised.value.smallest
    assert by_name(report)[report.failure.node].outcome == "unplanned"
    assert report.before.memory_tuned == peak_memory(graph)


def test_the_json_report_keeps_its_keys_and_is_strict_json(streamed, tmp_path):
    want = torch.ones(1, 2, 64, 48)
    anfopt.save_report(streamed.report, tmp_path / "r.Json", got=want * torch.nan, want=want)
    data = json.loads((tmp_path / "r.Json").read_text(), parse_constant=pytest.fail)
    released = "decisions passes before after checks notes budget ranks saved_flops"
    assert {*released.split(), "recomputed_flops"} < data.keys()
    assert {"nodes", "weights", "flops", "memory_tuned", "memory_plain", "peaks"} < {*data["after"]}
    assert data["version"] == 1
    assert (data["checks"][0]["ok"], data["checks"][0]["error"]) == (False, None)
    assert "NaNs" in data["failure"]["message"]
    assert (streamed.report.checks, streamed.report.failure) == ([], None)


def test_bad_arguments_write_nothing(streamed, tmp_path):
    for report, name, outputs, words in (
        (streamed, "r.html", {}, "not a Result"),
        (streamed.report, "r.txt", {}, ".json or .html"),
        (streamed.report, "r.html", {"got": torch.ones(2)}, "both got and want"),
        (streamed.report, "absent/r.html", {}, "cannot write"),
    ):
        with pytest.raises(InputError, match=words):
            anfopt.save_report(report, tmp_path / name, **outputs)
    assert not list(tmp_path.iterdir())
