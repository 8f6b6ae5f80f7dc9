"""Every native kernel, on operands in random pieces and layouts, against torch in float64."""

import os
import shutil
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from anfopt.check.compare import relative_error
from anfopt.ir import AbstractTensor, CNode, FuncGraph, Parameter, ShapeError, ValueNode
from anfopt.ops import (
    Concat,
    Conv,
    ConvTranspose,
    MaxPool,
    Moments,
    Pointwise,
    Resize,
    Slice,
    Upsample,
    evaluate,
)
from anfopt.ops.interpolate import Sampling
from anfopt.runtime import TunedModule
from anfopt.runtime.cpu.native import building, convolution, library
from anfopt.runtime.cpu.native.abi import Kind
from anfopt.runtime.cpu.native.batch import Batch

OTHER_BUILDS = {
    "neon-sized": "c++ -O1 -DLANES=4 -DREGISTERS=32",
    "avx512-sized": "c++ -O1 -DLANES=16 -DREGISTERS=32",
    "clang": "clang++",
}
"""Vectors that this machine lacks are spelled out by the compiler."""
RUNNABLE = [variant.name for variant in library.runnable()]
BUILDS = [*RUNNABLE, *(name for name in OTHER_BUILDS if name.partition("-")[0] not in RUNNABLE)]
ACTIVATIONS = [
    None,
    ("relu",),
    ("relu6",),
    ("hardtanh", -0.5, 1.0),
    ("leaky_relu", 0.2),
    ("silu",),
    ("hardswish",),
    ("_prelu_kernel",),
]
MORE = settings(max_examples=3 * settings().max_examples)


@pytest.fixture(params=BUILDS, scope="module", autouse=True)
def machine(request, tmp_path_factory):
    """Each installed library that this processor can run, and stand-ins for the others."""
    variant = building.VARIANTS.get(request.param) or library.runnable()[-1]
    path = building.SOURCES / variant.file_name
    if request.param in OTHER_BUILDS or not building.is_current(variant, path):
        command = OTHER_BUILDS.get(request.param, "c++")
        if not shutil.which(compiler := command.split()[0]):
            pytest.skip(f"needs {compiler}")
        path = tmp_path_factory.mktemp("kernels") / variant.file_name
        with mock.patch.dict(os.environ, CXX=command):
            building.Compiler.find().build(variant, path)
    threads = torch.get_num_threads()
    with mock.patch.object(library, "_fastest", return_value=library.load(path)):
        yield
    torch.set_num_threads(threads)


class Case:
    def __init__(self, draw):
        self.draw, self.parameters, self.inputs = draw, [], []
        torch.manual_seed(draw(st.integers(0, 99)))

    def operand(self, sizes, depth=2):
        """A tensor, a slice of a larger one, or a concatenation."""
        form = self.draw(st.sampled_from(["whole", "slice", "concat"] if depth else ["whole"]))
        axis, sizes = self.draw(st.integers(0, len(sizes) - 1)), list(sizes)

        def resized(extent):
            return self.operand([*sizes[:axis], extent, *sizes[axis + 1 :]], depth - 1)

        if form == "slice":
            return CNode(Slice(axis, 1, sizes[axis] + 1), [resized(sizes[axis] + 2)])
        if form == "concat" and sizes[axis] > 1:
            first = self.draw(st.integers(1, sizes[axis] - 1))
            return CNode(Concat(axis), [resized(first), resized(sizes[axis] - first)])
        x = torch.randn(sizes)
        if self.draw(st.booleans()):
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        self.inputs.append(x)
        self.parameters.append(Parameter(f"x{len(self.inputs)}", AbstractTensor.of(x)))
        return self.parameters[-1]

    def spatial(self, count):
        return [self.draw(st.integers(1, (70, 23, 9)[count - 1])) for _ in range(count)]

    def each(self, count, values):
        return tuple(self.draw(values) for _ in range(count))

    def pads(self, count, least=-1):
        return self.each(count, st.tuples(st.integers(least, 3), st.integers(least, 3)))

    def convolution(self, op, x, shape, outputs):
        args = [x, Parameter.weight("w", torch.randn(shape))]
        args += [Parameter.weight("b", torch.randn(outputs))] * self.draw(st.booleans())
        y = applied(op, args)
        if isinstance(op, Conv) and self.draw(st.booleans()):
            y = CNode(Pointwise("add"), [self.operand(y.tensor.sizes), y])
        if activation := self.draw(st.sampled_from(ACTIVATIONS)):
            name, *rest = activation
            rest = list(map(ValueNode, rest))
            if name == "_prelu_kernel":
                slopes = torch.randn(outputs, *[1] * (y.tensor.rank - 2))
                rest = [Parameter.weight("slopes", slopes)]
            y = CNode(Pointwise(name), [y, *rest])
        return y

    def spoil(self):
        """At times, puts NaNs among the inputs, or leaves them little but zeros."""
        mark, share = self.draw(st.sampled_from([(0, 0), (torch.nan, 1), (0, 400)]))
        for x in self.inputs:
            pixels = torch.rand(len(x), 1, *x.shape[2:]) < share / (share + 40)
            x.masked_fill_(pixels, mark)

    def check(self, output, kind):
        """One kernel of this kind does all the work, however many threads share it."""
        graph = FuncGraph("case", self.parameters, output)
        torch.set_num_threads(self.draw(st.sampled_from([1, 2, 16])))
        module = TunedModule(graph)
        torch.set_num_threads(self.draw(st.sampled_from([1, 1, 1, 3])))
        originals = [x.clone() for x in self.inputs]
        (got,) = module.run_flat(self.inputs)
        want = evaluate(graph, [x.double() for x in originals], load=lambda w: w.load().double())
        torch.testing.assert_close(self.inputs, originals, rtol=0, atol=0, equal_nan=True)
        calls = [each.function for each in module.program.instructions]
        assert isinstance(calls[-1], Batch) and calls[-1].launches[0].geometry.kind is kind
        return got, want.float()


def applied(op, args):
    try:
        node = CNode(op, args)
    except ShapeError:
        assume(False)
    sizes = zip(args[0].tensor.sizes[2:], op.pads, strict=True)
    assume(all(n + min(a, 0) + min(b, 0) > 0 for n, (a, b) in sizes))
    return node


def channels_last(x):
    """The same values, from a native kernel."""
    count = x.tensor.rank - 2
    return CNode(MaxPool((1,) * count, (1,) * count, ((0, 0),) * count), [x])


def assert_same(got, want):
    """Errors are those of the sums, whose terms are about 1, whatever an activation leaves."""
    assert got.shape == want.shape
    assert torch.equal(got.isnan(), want.isnan())
    got, want = got.nan_to_num(), want.nan_to_num()
    assert (got - want).abs().max() < 2e-5 * max(want.abs().max(), 30)


counts, channels = st.integers(1, 3), st.sampled_from([1, 2, 3, 8, 12, 16, 20, 24, 33, 48])


@MORE
@given(st.data(), counts, channels, channels, st.sampled_from([1, 1, 2, 3]))
def test_direct(data, count, depth, each, groups):
    assume(groups == 1 or each >= 8)
    case, small = Case(data.draw), st.sampled_from([1, 1, 2, 3])
    op = Conv(case.each(count, small), case.pads(count), case.each(count, small), groups)
    x = case.operand([data.draw(st.integers(1, 2)), depth * groups, *case.spatial(count)])
    shape = (each * groups, depth, *case.each(count, st.integers(1, 4)))
    whole = mock.patch.object(convolution.Convolution, "_window_bytes", lambda _: 0)
    with mock.patch.dict(os.environ, ANFOPT_KERNELS="direct"), whole:
        assert_same(*case.check(case.convolution(op, x, shape, each * groups), Kind.DIRECT))


@MORE
@given(st.data(), counts, channels, channels)
def test_winograd(data, count, inputs, outputs):
    case, outer = Case(data.draw), min(count - 1, data.draw(st.integers(count - 2, 1).map(abs)))
    kernel = (*case.each(outer, st.integers(1, 4)), *[3] * (count - outer))
    dilation = (*case.each(outer, st.integers(1, 2)), *[1] * (count - outer))
    op = Conv((1,) * count, case.pads(count), dilation)
    x = case.operand([data.draw(st.integers(1, 2)), inputs, *case.spatial(count)])
    y = case.convolution(op, x, (outputs, inputs, *kernel), outputs)
    case.spoil()

    def choose(self, winograd):
        tiles = self._winograd(data.draw(st.integers(1, 3)))
        return data.draw(st.sampled_from(tiles))

    with mock.patch.object(convolution.Convolution, "choose", choose):
        assert_same(*case.check(y, Kind.WINOGRAD))


@MORE
@given(st.data(), counts, channels)
def test_depthwise(data, count, groups):
    assume(groups > 1)
    case, small = Case(data.draw), st.sampled_from([1, 1, 2, 3])
    op = Conv(case.each(count, small), case.pads(count), case.each(count, small), groups)
    x = case.operand([data.draw(st.integers(1, 2)), groups, *case.spatial(count)])
    shape = (groups, 1, *case.each(count, st.sampled_from([3, 1, 2, 5, 7])))
    assert_same(*case.check(case.convolution(op, x, shape, groups), Kind.DEPTHWISE))


@given(st.data(), counts, channels, channels)
def test_transposed(data, count, inputs, outputs):
    assume(outputs >= 8)
    case = Case(data.draw)
    op = ConvTranspose(case.each(count, st.integers(1, 3)), case.pads(count), (1,) * count)
    x = case.operand([data.draw(st.integers(1, 2)), inputs, *case.spatial(count)])
    shape = (inputs, outputs, *case.each(count, st.integers(1, 4)))
    case.spoil()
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


@pytest.mark.parametrize("name", ["silu", "hardswish", "relu", "relu6", "leaky_relu"])
def test_activations_over_the_whole_range_of_floats(name):
    values = torch.cat([torch.linspace(-110, 110, 4001), torch.logspace(-30, 38, 200)])
    x = torch.cat([values, -values, torch.tensor([torch.inf, -torch.inf, torch.nan])])[None, None]
    case = Case(lambda _: 1)
    case.inputs, case.parameters = [x], [Parameter("x", AbstractTensor.of(x))]
    one = Parameter.weight("w", torch.ones(1, 1, 1))
    y = CNode(Pointwise(name), [CNode(Conv((1,), ((0, 0),), (1,)), [*case.parameters, one])])
    got, _ = case.check(y, Kind.DIRECT)
    torch.testing.assert_close(got, getattr(F, name)(x), rtol=1e-6, atol=1e-30, equal_nan=True)


def test_winograd_rounds_little_on_a_wide_layer():
    x, case = torch.randn(1, 256, 24, 24).relu(), Case(lambda _: 1)
    case.inputs, case.parameters = [x], [Parameter("x", AbstractTensor.of(x))]
    weight = Parameter.weight("w", torch.randn(64, 256, 3, 3))
    y = CNode(Conv((1, 1), ((1, 1), (1, 1)), (1, 1)), [*case.parameters, weight])
    assert relative_error(*case.check(y, Kind.WINOGRAD)) < 5e-6
