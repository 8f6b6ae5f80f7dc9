import torch

from anfopt.ir import AbstractTensor, CNode, FuncGraph, Parameter
from anfopt.ops import Moments
from anfopt.runtime import TunedModule


def test_the_mean_of_flat_data_with_few_channels_is_exact():
    x = torch.full((3, 185, 2, 9, 2), 1.1691852).movedim(-1, 1)
    given = Parameter("x", AbstractTensor.of(x))
    graph = FuncGraph("moments", [given], CNode(Moments((2, 3, 4)), [given]))
    (moments,) = TunedModule(graph).run_flat([x])
    assert torch.equal(moments[..., 1].flatten(), x[:, :, 0, 0, 0].flatten())
    assert moments[..., 2].max() < 1e-10
