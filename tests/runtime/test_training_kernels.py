"""The CPU's own convolutions in a training step, against torch's in float64."""

import math
import weakref

import pytest
import torch

from anfopt.analysis import training
from anfopt.ir import AbstractTensor, CNode, Parameter
from anfopt.ops import Conv, ConvTranspose
from anfopt.runtime.cpu.native import packing
from anfopt.runtime.devices import HOST
from anfopt.runtime.training import kernels, native
from anfopt.support.collector import uncollected

CASES = {
    "tiles": (Conv((1, 1), ((1, 1), (1, 1)), (1, 1)), (2, 32, 9, 24), (24, 32, 3, 3)),
    "strip": (Conv((1, 1), ((0, 1), (4, -1)), (2, 1)), (1, 8, 9, 12), (16, 8, 3, 3)),
    "groups": (Conv((1, 1), ((1, 1), (0, 0)), (1, 1), 2), (2, 32, 6, 7), (48, 16, 3, 2)),
    "depthwise": (Conv((1, 1), ((2, 2), (2, 2)), (1, 1), 20), (2, 20, 6, 7), (20, 1, 5, 5)),
    "strided": (Conv((2, 2), ((1, 0), (1, 1)), (1, 1)), (2, 16, 9, 10), (8, 16, 3, 3)),
    "skipping": (Conv((2, 3), ((0, 0), (0, 0)), (1, 1)), (2, 16, 8, 9), (8, 16, 1, 1)),
    "transposed": (ConvTranspose((2, 2), ((1, 0), (1, -1)), (1, 1)), (2, 8, 5, 6), (8, 16, 3, 4)),
    "volume": (
        Conv((1,) * 3, ((0, 1), (1, 1), (1, 1)), (1,) * 3),
        (1, 8, 4, 6, 8),
        (16, 8, 3, 3, 3),
    ),
}


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(training, "_FEWEST_PIXELS", 0)
    monkeypatch.setattr(training, "_FEWEST_FLOPS", 0)


def layer(name):
    op, *shapes = CASES[name]
    shapes.append((op.channels(AbstractTensor(torch.float32, shapes[1]))[1],))
    args = [torch.randn(shape, requires_grad=True) for shape in shapes]
    node = CNode(op, [Parameter("arg", AbstractTensor.of(x)) for x in args])
    return op, kernels.kernel(node, HOST), args


def with_gradients(convolve, args):
    y = convolve(*args)
    given = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y.dtype)
    return y, *torch.autograd.grad(y, args, given)


def is_native(y):
    return "_Convolved" in y.grad_fn.name()


@pytest.mark.parametrize("name", CASES)
def test_each_action_has_the_result_and_gradients_of_its_own_weights(name):
    op, convolve, args = layer(name)
    for _ in range(2):
        with native.packing(math.inf):
            got = with_gradients(convolve, args)
        assert is_native(got[0])
        want = with_gradients(op.lower, [x.double() for x in args])
        for mine, theirs in zip(got, want, strict=True):
            assert (mine - theirs).abs().max() < 5e-6 * theirs.abs().max()
        args[1].data.normal_()


def test_weights_are_packed_only_if_there_is_room_and_they_are_finite():
    _, convolve, args = layer("tiles")
    with native.packing(args[1].nbytes):
        assert not is_native(convolve(*args))
    args[1].data[0, 0, 0, 0] = math.inf
    with native.packing(math.inf):
        assert not is_native(convolve(*args))


def test_packed_weights_go_with_their_action(monkeypatch):
    packed, pack = [], packing.for_direct

    def watched(*args):
        packed.append(weakref.ref((made := pack(*args)).untyped_storage()))
        return made

    monkeypatch.setattr(packing, "for_direct", watched)
    _, convolve, args = layer("tiles")
    with uncollected():
        with native.packing(math.inf):
            with_gradients(convolve, args)
        assert [each() for each in packed] == [None, None]


def test_the_library_can_be_asked_for(monkeypatch):
    monkeypatch.setenv("ANFOPT_KERNELS", "library")
    _, convolve, args = layer("tiles")
    with native.packing(math.inf):
        assert not is_native(convolve(*args))
