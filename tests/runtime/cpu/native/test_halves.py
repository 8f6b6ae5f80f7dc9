"""The native kernels on bfloat16 and float16: they compute in float32, and round once."""

from unittest import mock

import pytest
import torch
from torch import nn

import anfopt
from anfopt.check.compare import relative_error
from anfopt.ir import AbstractTensor, CNode, FuncGraph, Parameter
from anfopt.ops import Conv, ConvTranspose, LayerNorm, Linear, MaxPool, Pointwise, evaluate
from anfopt.runtime import TunedModule
from anfopt.runtime.cpu.native import layers
from anfopt.runtime.cpu.native.batch import Batch

from .cases import machine  # noqa: F401

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@pytest.fixture(autouse=True)
def without_products_of_halves():
    torch.manual_seed(0)
    with mock.patch.object(torch.cpu, "get_capabilities", dict):
        assert not layers.has_feature("amx_bf16")
        yield


def natively(op, x, *weights, added=None):
    """What one kernel makes, and the exact result."""
    inputs = [x] if added is None else [x, added]
    given = [Parameter(f"x{i}", AbstractTensor.of(each)) for i, each in enumerate(inputs)]
    y = CNode(op, [given[0], *(Parameter.weight("w", each) for each in weights)])
    graph = FuncGraph("case", given, y if added is None else CNode(Pointwise("add"), [y, given[1]]))
    module = TunedModule(graph)
    assert isinstance(module.program.instructions[-1].function, Batch)
    exact = evaluate(graph, [each.double() for each in inputs], load=lambda w: w.load().double())
    return module.run_flat(inputs)[0], exact


@pytest.mark.parametrize("factor", [1, 1.5, 0.3, 3])
def test_every_number_is_widened_and_rounded_as_torch_does(dtype, factor):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)[None, None]
    weight = torch.full((1, 1, 1), factor, dtype=dtype)
    got, _ = natively(Conv((1,), ((0, 0),), (1,)), x, weight)
    want = (x.float() * weight.float()).to(dtype)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


PADS = ((1, 1), (1, 1))
LAYERS = {
    "winograd": (Conv((1, 1), PADS, (1, 1)), [(40, 35, 3, 3), (40,)]),
    "many panels": (Conv((9, 9), PADS, (1, 1)), [(500, 35, 3, 3)]),
    "narrow": (Conv((2, 1), PADS, (1, 1)), [(3, 35, 1, 2)]),
    "depthwise": (Conv((1, 1), PADS, (1, 1), 35), [(35, 1, 3, 3)]),
    "transposed": (ConvTranspose((2, 3), PADS, (1, 1)), [(35, 20, 3, 4)]),
    "pooling": (MaxPool((3, 3), (2, 2), PADS), []),
    "linear": (Linear(), [(19, 21), (19,)]),
    "norm": (LayerNorm(), [(21,), (21,)]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_rounds_once(dtype, name):
    (op, shapes), x = LAYERS[name], torch.randn(2, 35, 13, 21).to(dtype)
    x[1, 4, 8, 8] = torch.nan
    weights = [torch.randn(shape).to(dtype) for shape in shapes]
    torch.set_num_threads(3)
    got, want = natively(op, x, *weights)
    results = [(got, want)]
    if name not in ("transposed", "pooling"):
        x = x.contiguous(memory_format=torch.channels_last)
        results.append(natively(op, x, *weights, added=torch.randn(got.shape).to(dtype)))
    for got, want in results:
        assert got.dtype == dtype
        step = torch.finfo(dtype).eps
        torch.testing.assert_close(got.double(), want, rtol=step / 2, atol=3e-4, equal_nan=True)


def test_strips_of_halves_lie_in_the_block(dtype):
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU()]
    layers += [nn.Upsample(None, 2), nn.Conv2d(16, 16, 5), nn.PReLU(16), nn.Conv2d(16, 2, 3)]
    module, x = nn.Sequential(*layers).eval().requires_grad_(False), torch.randn(1, 3, 24, 10)
    graph = anfopt.from_torch(module.to(dtype), (x.to(dtype),))
    strips = anfopt.optimize(graph, strategy={"regions": [{"tile": {"H": 6}}]}).graph
    got = anfopt.to_module(strips)(x.to(dtype))
    assert relative_error(got.float(), module.float()(x.to(dtype).float())) < 2e-2
