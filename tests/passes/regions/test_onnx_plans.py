import pytest
import torch
from torch import nn

import anfopt
from anfopt.check.compare import relative_error
from anfopt.errors import InputError
from anfopt.formats import source_runner

pytest.importorskip("onnxruntime")


def case():
    layers = [nn.Conv2d(3, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.SiLU(), nn.Conv2d(32, 1, 3)]
    module, x = nn.Sequential(*layers).eval(), torch.randn(1, 3, 256, 256).cumsum(2)
    return anfopt.from_torch(module, (x,)), x, module(x).detach()


@pytest.mark.parametrize("budget", [16 << 20, 2 << 20])
def test_a_budget_binds_the_runtime_that_will_run_the_file(budget, tmp_path):
    graph, x, want = case()
    anfopt.save(graph, tmp_path / "source.onnx")
    for result in (
        anfopt.optimize(graph, max_memory=budget, runtime="onnxruntime"),
        anfopt.optimize(anfopt.load(tmp_path / "source.onnx"), max_memory=budget),
    ):
        after = result.report.after
        assert 1.5 * after.memory_tuned < after.memory_plain <= budget
        anfopt.save(result.graph, tmp_path / "m.onnx")
        assert relative_error(source_runner(tmp_path / "m.onnx")([x])[0], want) < 1e-4


def test_an_unknown_runtime_is_refused():
    with pytest.raises(
        InputError, match="runtime must be 'torch', 'onnxruntime' or 'plain', not 'tvm'"
    ):
        anfopt.optimize(case()[0], runtime="tvm")
