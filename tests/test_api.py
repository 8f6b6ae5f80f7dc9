import attrs
import pytest
import torch
from torch import nn

import anfopt
from anfopt.errors import DeviceError, InputError, PassError, StrategyError
from anfopt.ir import AbstractTensor, to_text

SPLIT = {"version": 1, "ops": {"Conv2D": {"axis": "W", "parts": 3}}}


@pytest.fixture(scope="module")
def net():
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 3)
    return nn.Sequential(*layers).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def graph(net):
    return anfopt.from_torch(net, (torch.randn(1, 3, 16, 16),))


def test_every_export_resolves():
    assert all(getattr(anfopt, name).__name__ == name for name in anfopt.__all__)
    assert not hasattr(anfopt, "absent")


def test_optimize_save_load_and_run(graph, net, tmp_path):
    text = to_text(graph)
    result = anfopt.optimize(graph, strategy=SPLIT)
    anfopt.save(result.graph, tmp_path / "out.pt2")
    x = torch.randn(1, 3, 16, 16)
    for each in (graph, result.graph, anfopt.load(tmp_path / "out.pt2")):
        torch.testing.assert_close(anfopt.to_module(each)(x), net(x))
    assert [node.type_name for node in result.graph.cnodes()].count("Conv2D") == 6
    assert result.report.before.nodes < result.report.after.nodes
    assert to_text(graph) == text


def test_only_the_passes_named_run(graph):
    result = anfopt.optimize(graph, strategy=SPLIT, passes=["parallel:single_user_only=True"])
    assert result.report.passes == ["parallel"]
    assert "BatchNorm" in [node.type_name for node in result.graph.cnodes()]


@pytest.mark.parametrize(
    ("strategy", "passes", "missing"),
    [
        (SPLIT, "fold_conv", "parallel"),
        ({"version": 1, "regions": [{"axis": "H", "parts": 2}]}, ["parallel"], "split_regions"),
    ],
)
def test_a_strategy_is_never_ignored(graph, strategy, passes, missing):
    with pytest.raises(StrategyError, match=f"add the pass '{missing}'"):
        anfopt.optimize(graph, strategy=strategy, passes=passes)


def test_a_pass_that_fails_or_breaks_the_graph_is_named(graph):
    @attrs.frozen
    class Bad(anfopt.Pass):
        name = "bad"
        raises: bool

        def run(self, manager, context):
            manager.root.cnodes()[0].abstract = AbstractTensor(torch.int8, ())
            if self.raises:
                raise KeyError("gone")
            return False

    text = to_text(graph)
    with pytest.raises(PassError, match="pass 'bad' failed: KeyError"):
        anfopt.optimize(graph, passes=[Bad(True)])
    with pytest.raises(PassError, match="pass 'bad' broke the graph"):
        anfopt.optimize(graph, passes=[Bad(False), "fold_conv"])
    assert to_text(graph) == text


def test_wrong_arguments_are_explained(graph):
    with pytest.raises(InputError, match="not a Result"):
        anfopt.to_module(anfopt.optimize(graph))
    with pytest.raises(InputError, match="map input names"):
        anfopt.optimize(graph, shape=(1, 3, 16, 16))
    with pytest.raises(DeviceError):
        anfopt.to_module(graph, "cuda:63")
