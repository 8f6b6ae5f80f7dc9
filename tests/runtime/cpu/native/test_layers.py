"""Every native kernel, on operands in random pieces and layouts, against torch in float64."""

import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from anfopt.check.compare import relative_error
from anfopt.ir import AbstractTensor, CNode, FuncGraph, Parameter, ValueNode
from anfopt.ops import (
    AvgPool,
    Conv,
    ConvTranspose,
    MaxPool,
    Moments,
    Pad,
    Pointwise,
    Reduce,
    Resize,
    Slice,
    Upsample,
    evaluate,
)
from anfopt.ops.interpolate import Sampling
from anfopt.runtime.cpu.native import convolution
from anfopt.runtime.cpu.native.abi import Kind
from anfopt.runtime.cpu.picking import Picker
from anfopt.runtime.cpu.storing import NativeWorkspace
from anfopt.runtime.device import Needs

from .cases import Case, applied, assert_same, channels_last, machine  # noqa: F401

MORE = settings(max_examples=3 * settings().max_examples)
counts, channels = st.integers(1, 3), st.sampled_from([1, 2, 3, 8, 12, 16, 20, 24, 33, 48])


@MORE
@given(st.data(), counts, channels, channels, st.sampled_from([1, 1, 2, 3]))
def test_direct(data, count, depth, each, groups):
    assume(groups == 1 or each >= 8 or depth % 8 == 0)
    case, small = Case(data.draw), st.sampled_from([1, 1, 2, 3])
    op = Conv(case.each(count, small), case.pads(count), case.each(count, small), groups)
    x = case.operand([data.draw(st.integers(1, 2)), depth * groups, *case.spatial(count)])
    shape = (each * groups, depth, *case.each(count, st.integers(1, 4)))
    with mock.patch.dict(os.environ, ANFOPT_KERNELS="direct"):
        assert_same(*case.check(case.convolution(op, x, shape, each * groups), Kind.DIRECT))


@MORE
@given(st.data(), counts, channels, channels, st.sampled_from([1, 1, 2, 3]))
def test_winograd(data, count, depth, each, groups):
    assume(groups == 1 or depth > 1)
    inputs, outputs = depth * groups, each * groups
    case, outer = Case(data.draw), min(count - 1, data.draw(st.integers(count - 2, 1).map(abs)))
    kernel = (*case.each(outer, st.integers(1, 4)), *[3] * (count - outer))
    if count < 3 and data.draw(st.booleans()):
        kernel = (*kernel[:-1], data.draw(st.integers(4, 13)))
    dilation = case.each(count, st.sampled_from([1, 1, 2, 3]))
    op = Conv((1,) * count, case.pads(count), dilation, groups)
    x = case.operand([data.draw(st.integers(1, 2)), inputs, *case.spatial(count)])
    y = case.convolution(op, x, (outputs, depth, *kernel), outputs)
    case.spoil()

    def choose(self, winograd):
        panels = [(v, f) for v, f in convolution._PANELS if depth % f == 0 and f <= 4]
        vectors, fold = data.draw(st.sampled_from(panels))
        return data.draw(st.sampled_from(self._winograd()))._replace(vectors=vectors, fold=fold)

    with mock.patch.object(convolution.Convolution, "choose", choose):
        assert_same(*case.check(y, Kind.WINOGRAD))


@MORE
@given(st.data(), st.integers(2, 3), channels, channels, st.integers(2, 3))
def test_winograd_for_the_phases_of_a_transposed_convolution(data, count, inputs, outputs, taps):
    case = Case(data.draw)
    stride = case.each(count, st.integers(1, 3))
    op = ConvTranspose(stride, case.pads(count), (1,) * count)
    x = case.operand([data.draw(st.integers(1, 2)), inputs, *case.spatial(count)])
    y = case.convolution(op, x, (inputs, outputs, *(taps * n for n in stride)), outputs)
    case.spoil()
    with mock.patch.object(convolution.Convolution, "choose", lambda own, _: own._winograd()[-1]):
        assert_same(*case.check(y, Kind.WINOGRAD))


def test_a_transposed_convolution_keeps_huge_values_and_zeros_to_themselves():
    case, x = Case(lambda _: 1), torch.randn(1, 64, 48, 48)
    x[..., 5::11, 2::9], x[..., 20:27, 19:30] = 1e9, 0
    case.inputs, case.parameters = [x], [Parameter("x", AbstractTensor.of(x))]
    weight = Parameter.weight("w", torch.randn(64, 64, 4, 4))
    y = CNode(ConvTranspose((2, 2), ((1, 1), (1, 1)), (1, 1)), [*case.parameters, weight])
    got, want = case.check(y, Kind.WINOGRAD)
    is_apart = want.abs().amax(1, keepdim=True) < 1e3
    assert relative_error(got * is_apart, want * is_apart) < 5e-6
    assert torch.equal(got == 0, want == 0)


@MORE
@given(st.data(), counts, channels)
def test_depthwise(data, count, groups):
    assume(groups > 1)
    case, small = Case(data.draw), st.sampled_from([1, 1, 2, 3])
    dilation = case.each(count, st.sampled_from([1, 1, 2, 3, 6]))
    op = Conv(case.each(count, small), case.pads(count), dilation, groups)
    x = case.operand([data.draw(st.integers(1, 2)), groups, *case.spatial(count)])
    shape = (groups, 1, *case.each(count, st.sampled_from([3, 1, 2, 5, 7])))
    assert_same(*case.check(case.convolution(op, x, shape, groups), Kind.DEPTHWISE))


@given(st.data(), counts, channels, channels)
def test_transposed(data, count, inputs, outputs):
    assume(outputs >= 8 or inputs % 8 == 0)
    case = Case(data.draw)
    op = ConvTranspose(case.each(count, st.integers(1, 3)), case.pads(count), (1,) * count)
    x = case.operand([data.draw(st.integers(1, 2)), inputs, *case.spatial(count)])
    shape = (inputs, outputs, *case.each(count, st.integers(1, 4)))
    case.spoil()
    with mock.patch.dict(os.environ, ANFOPT_KERNELS="direct"):
        assert_same(*case.check(case.convolution(op, x, shape, outputs), Kind.DIRECT))


@given(st.data(), counts, st.sampled_from([16, 19, 32]), st.booleans())
def test_max_pooling_keeps_nans(data, count, width, ceil):
    case = Case(data.draw)
    kernel, stride = case.each(count, st.integers(2, 4)), case.each(count, st.integers(1, 3))
    op = MaxPool(kernel, stride, case.each(count, st.tuples(*[st.integers(0, 1)] * 2)), ceil)
    y = applied(op, [case.operand([data.draw(st.integers(1, 2)), width, *case.spatial(count)])])
    for x in case.inputs:
        x[torch.rand(x.shape) < 0.02] = torch.nan
    torch.testing.assert_close(*case.check(y, Kind.MAXIMUM), rtol=0, atol=0, equal_nan=True)


@given(st.data(), counts, st.sampled_from([16, 19]), st.sampled_from([None, None, 5]))
def test_average_pooling(data, count, width, divisor):
    case = Case(data.draw)
    kernel, stride = case.each(count, st.integers(2, 4)), case.each(count, st.integers(1, 3))
    op = AvgPool(
        kernel, stride, case.each(count, st.tuples(*[st.integers(0, 1)] * 2)), divisor=divisor
    )
    y = applied(op, [case.operand([data.draw(st.integers(1, 2)), width, *case.spatial(count)])])
    case.spoil()
    assert_same(*case.check(y, Kind.DEPTHWISE))


@given(
    st.data(), counts, st.sampled_from([16, 19]), st.sampled_from([("sum",), ("mean",), ("sum", 7)])
)
def test_sums(data, count, width, options):
    case = Case(data.draw)
    x = case.operand([data.draw(st.integers(1, 2)), width, *case.spatial(count)])
    case.spoil()
    y = CNode(Reduce(tuple(range(2, 2 + count)), *options), [channels_last(x)])
    assert_same(*case.check(y, Kind.SUMS))


@given(st.data(), counts, st.sampled_from([1, 2, 3, 4, 8, 16]))
def test_few_channels_by_element(data, count, width):
    case = Case(data.draw)
    x = case.operand([data.draw(st.integers(1, 2)), width, *case.spatial(count)])
    with (
        mock.patch.object(Picker, "_is_wide", True),
        mock.patch.object(Picker, "_has_block", True),
    ):
        y = case.epilogue(
            CNode(Pointwise("mul"), [channels_last(x), ValueNode(2.0)]), 1, adds=False
        )
        shared = CNode(Pointwise("add"), [channels_last(y), case.operand(y.tensor.sizes)])
        assert_same(*case.check(shared, Kind.ELEMENTWISE))


@given(st.data(), st.sampled_from([3, 16, 40]), st.integers(4, 30), st.sampled_from([1, 1, 2]))
def test_taps_that_lie_far_apart(data, depth, dilation, stride):
    case = Case(data.draw)
    op = Conv((stride,) * 2, ((dilation,) * 2,) * 2, (dilation,) * 2)
    y = case.convolution(op, case.operand([1, depth, *case.spatial(2)]), (32, depth, 3, 3), 32)
    case.spoil()
    with mock.patch.dict(os.environ, ANFOPT_KERNELS="direct"):
        assert_same(*case.check(y, Kind.DIRECT))


@given(st.data(), counts, st.sampled_from([16, 19, 32]), st.sampled_from([0, 1e4]))
def test_moments_far_from_zero(data, count, width, offset):
    case = Case(data.draw)
    x = case.operand([data.draw(st.integers(1, 2)), width, *case.spatial(count)])
    for each in case.inputs:
        each += offset
    got, want = case.check(
        CNode(Moments(tuple(range(2, 2 + count))), [channels_last(x)]), Kind.MOMENTS
    )
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-6)


@MORE
@given(
    st.data(),
    counts,
    st.sampled_from([16, 19]),
    st.sampled_from(["nearest", "linear", "cubic", None]),
)
def test_resizing(data, count, width, mode):
    case = Case(data.draw)
    sizes = case.spatial(count)
    x = channels_last(case.operand([data.draw(st.integers(1, 2)), width, *sizes]))
    op = Upsample(case.each(count, st.integers(1, 3)))
    if mode:
        coordinates = data.draw(st.sampled_from(["half_pixel", "align_corners", "asymmetric"]))
        op = Resize(tuple(map(Sampling, sizes, case.spatial(count))), mode, coordinates)
    y = CNode(op, [x])
    if data.draw(st.booleans()):
        y = CNode(Pointwise("add"), [y, case.operand(y.tensor.sizes)])
    got, _ = case.check(y, Kind.RESAMPLE)
    # In float32, since positions are rounded in the operand's type.
    assert relative_error(got, evaluate(FuncGraph("plain", case.parameters, y), case.inputs)) < 2e-5


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize(
    "size", [(1,), (1, 1), (1, 9), (9, 1), (1, 1, 1), (1, 5, 9), (5, 1, 9), (5, 9, 1), (1, 9, 1)]
)
def test_an_axis_of_one_row_that_is_cut_from_a_longer_one(size, groups):
    case, count = Case(lambda _: 1), len(size)

    def cut():
        case.inputs.append(torch.randn(2, 16, *(n + 2 for n in size)))
        x = Parameter(f"x{len(case.inputs)}", AbstractTensor.of(case.inputs[-1]))
        case.parameters.append(x)
        for axis, n in enumerate(size, 2):
            x = CNode(Slice(axis, 2, n + 2), [x])
        return x

    op = Conv((1,) * count, ((0, 0),) * count, (1,) * count, groups)
    weight = Parameter.weight("w", torch.randn(16, 16 // groups, *[1] * count))
    y = CNode(Pointwise("add"), [cut(), CNode(op, [cut(), weight])])
    assert_same(*case.check(y, Kind.DIRECT if groups == 1 else Kind.DEPTHWISE))


@MORE
@given(st.data(), counts, st.sampled_from(["reflect", "replicate", "circular"]))
def test_padding_that_copies_rows_is_read_in_place(data, count, mode):
    case, amount = Case(data.draw), st.integers(0, (3, 2, 1)[count - 1])
    x = case.operand([data.draw(st.integers(1, 2)), 16, *(n + 3 for n in case.spatial(count))], 1)
    assume(sum(each.numel() for each in case.inputs) <= 2 * x.tensor.numel)  # or it is copied
    padded = CNode(Pad(case.each(count, st.tuples(amount, amount)), mode=mode), [x])
    if data.draw(st.booleans()):
        padded = CNode(Slice(2, 1, padded.tensor.sizes[2]), [padded])
    op = Conv((1,) * count, ((0, 0),) * count, (1,) * count, 16)
    y = CNode(op, [padded, Parameter.weight("w", torch.randn(16, 1, *[3] * count))])
    assert_same(*case.check(y, Kind.DEPTHWISE))
    assert "Pad" not in case.labels


def test_a_gate_that_is_cut_from_a_larger_tensor():
    case = Case(lambda _: 1)
    case.inputs = [torch.randn(1, 16, 5, 9), torch.randn(1, 16, 5, 1)]
    case.parameters = [Parameter(f"x{i}", AbstractTensor.of(x)) for i, x in enumerate(case.inputs)]
    x, gates = case.parameters
    y = CNode(Pointwise("mul"), [channels_last(x), CNode(Slice(2, 3, 4), [gates])])
    assert_same(*case.check(channels_last(y), Kind.MAXIMUM))


@pytest.mark.parametrize(
    "shape", [(2, 19, 900), (1, 48, 9, 77), (2, 16, 5, 7, 33), (3, 37, 1, 300)]
)
def test_a_strip_is_turned_into_the_rows_of_an_output(shape):
    strip = torch.randn(shape).movedim(1, -1).contiguous().movedim(-1, 1)
    whole = torch.zeros(*shape[:2], shape[2] + 2, *shape[3:])
    with mock.patch.object(torch.Tensor, "copy_", side_effect=AssertionError):
        NativeWorkspace(Needs(0, None)).store(strip, whole[:, :, 1:-1])
    assert torch.equal(whole[:, :, 1:-1], strip) and not whole[:, :, [0, -1]].any()


def test_a_turned_strip_is_a_write_like_any_of_torchs():
    strip = torch.randn(2, 9, 77, 48).movedim(-1, 1)
    store, place = NativeWorkspace(Needs(0, None)).store, torch.zeros(strip.shape)
    loss = (place * torch.ones((), requires_grad=True)).sum()
    store(strip, place)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="single memory location"):
        store(strip, place[:1].expand(strip.shape))
    with torch.inference_mode():
        store(strip, place := torch.zeros(strip.shape))
    assert torch.equal(place, strip)


SMOOTH = "silu", "sigmoid", "tanh", "elu", "mish"


def activated(op):
    """Numbers of all sizes, and what a kernel makes of them."""
    values = torch.cat([torch.linspace(-110, 110, 4001), torch.logspace(-30, 38, 200)])
    x = torch.cat([values, -values, torch.tensor([torch.inf, -torch.inf, torch.nan])])[None, None]
    case = Case(lambda _: 1)
    case.inputs, case.parameters = [x], [Parameter("x", AbstractTensor.of(x))]
    one = Parameter.weight("w", torch.ones(1, 1, 1))
    y = CNode(op, [CNode(Conv((1,), ((0, 0),), (1,)), [*case.parameters, one])])
    return x, case.check(y, Kind.DIRECT)[0]


@pytest.mark.parametrize(
    "name", [*SMOOTH, "hardswish", "hardsigmoid", "relu", "relu6", "leaky_relu"]
)
def test_activations_over_the_whole_range_of_floats(name):
    x, got = activated(Pointwise(name))
    torch.testing.assert_close(got, getattr(F, name)(x), rtol=1e-6, atol=1e-30, equal_nan=True)


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu_over_the_whole_range_of_floats(form):
    x, got = activated(Pointwise("gelu", (("approximate", form),)))
    assert torch.equal(got.isnan(), x.isnan() | x.isneginf()) and got[x.isposinf()].isposinf()
    x, got = x[x.isfinite()].double(), got[x.isfinite()]
    assert ((got - F.gelu(x, approximate=form)).abs() <= 3e-7 * x.abs()).all()
    assert not got[x < -11].any()


def test_a_loud_group_hides_nothing_from_the_guard_of_a_quiet_one():
    x, case = torch.randn(1, 128, 24, 24), Case(lambda _: 1)
    x[:, :64] *= 1e9
    x[:, 64:, 9, 9] = 1e8
    case.inputs, case.parameters = [x], [Parameter("x", AbstractTensor.of(x))]
    weight = Parameter.weight("w", torch.randn(128, 64, 3, 3))
    y = CNode(Conv((1, 1), ((1, 1), (1, 1)), (1, 1), 2), [*case.parameters, weight])
    got, want = case.check(y, Kind.WINOGRAD)
    assert relative_error(got[:, 64:, 11:], want[:, 64:, 11:]) < 5e-6


def test_winograd_rounds_little_on_a_wide_layer():
    x, case = torch.randn(1, 256, 24, 24).relu(), Case(lambda _: 1)
    case.inputs, case.parameters = [x], [Parameter("x", AbstractTensor.of(x))]
    weight = Parameter.weight("w", torch.randn(64, 256, 3, 3))
    y = CNode(Conv((1, 1), ((1, 1), (1, 1)), (1, 1)), [*case.parameters, weight])
    assert relative_error(*case.check(y, Kind.WINOGRAD)) < 5e-6


@pytest.mark.parametrize(("taps", "dilation"), [(3, 4), (5, 1), (7, 3), (10, 1), (11, 5)])
def test_long_and_dilated_filters_keep_huge_values_and_zeros_to_themselves(taps, dilation):
    case, x = Case(lambda _: 1), torch.randn(1, 64, 700)
    x[..., 301], x[..., 450:603] = 1e9, 0
    case.inputs, case.parameters = [x], [Parameter("x", AbstractTensor.of(x))]
    weight = Parameter.weight("w", torch.randn(64, 64, taps))
    y = CNode(Conv((1,), ((0, 0),), (dilation,)), [*case.parameters, weight])
    with mock.patch.object(convolution, "_WINOGRAD_MARGIN", 0):
        got, want = case.check(y, Kind.WINOGRAD)
    is_apart = want.abs().amax(1, keepdim=True) < 1e3
    assert relative_error(got * is_apart, want * is_apart) < 5e-6
    assert torch.equal(got == 0, want == 0)
