import pytest
import torch

from anfopt.ir import AbstractTensor, CNode, FuncGraph, Parameter
from anfopt.ops import Conv, Moments
from anfopt.runtime import TunedModule


def test_the_mean_of_flat_data_with_few_channels_is_exact():
    x = torch.full((3, 185, 2, 9, 2), 1.1691852).movedim(-1, 1)
    given = Parameter("x", AbstractTensor.of(x))
    graph = FuncGraph("moments", [given], CNode(Moments((2, 3, 4)), [given]))
    (moments,) = TunedModule(graph).run_flat([x])
    assert torch.equal(moments[..., 1].flatten(), x[:, :, 0, 0, 0].flatten())
    assert moments[..., 2].max() < 1e-10


@pytest.mark.parametrize("is_constant", [True, False])
def test_a_volume_of_one_slice_in_bfloat16(is_constant, monkeypatch):
    monkeypatch.setenv("ANFOPT_KERNELS", "library")
    x = torch.randn(1, 1, 2, 1, 9).bfloat16().movedim(-1, 1)
    weight = torch.randn(144, 1, 5, 5, 5).bfloat16()
    op = Conv((1, 3, 3), ((2, 2), (4, 4), (4, 4)), (1, 2, 1), 9)
    given = [Parameter(name, AbstractTensor.of(t)) for name, t in (("x", x), ("w", weight))]
    y = CNode(op, [given[0], Parameter.weight("k", weight) if is_constant else given[1]])
    module, want = TunedModule(FuncGraph("slice", given, y)), op.lower(x.float(), weight.float())
    for _ in range(5):
        stale = [torch.full((n,), 1e3, dtype=torch.bfloat16) for n in range(8, 3000, 64)]
        del stale
        torch.testing.assert_close(module.run_flat([x, weight])[0], want.bfloat16())
