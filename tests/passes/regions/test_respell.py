import pytest
import torch
from torch import nn

import anfopt
from anfopt.check.compare import relative_error
from anfopt.passes.selection import origin_names


@pytest.mark.parametrize(
    ("dims", "factor", "kernel", "padding", "share"),
    [
        (2, 2, 3, 1, 4 / 9),
        (2, 2, 5, 0, 9 / 25 * (128 / 124) ** 2),
        (1, 3, 7, 8, 3 / 7),
        (3, 2, 3, 1, 8 / 27),
    ],
)
def test_an_upsampling_joins_its_convolution(dims, factor, kernel, padding, share):
    conv = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[dims - 1]
    module = nn.Sequential(nn.Upsample(scale_factor=factor), conv(16, 2, kernel, 1, padding))
    x = torch.randn(1, 16, *[(4000, 64, 16)[dims - 1]] * dims)
    result = anfopt.optimize(anfopt.from_torch(module, (x,)), max_memory=3 * module(x).nbytes)
    report = result.report
    assert 1 - report.saved_flops / report.before.flops == pytest.approx(share, rel=0.04)
    assert {"0", "1"} <= set(origin_names(result.graph))
    assert relative_error(anfopt.to_module(result.graph)(x), module(x).detach()) < 1e-5
