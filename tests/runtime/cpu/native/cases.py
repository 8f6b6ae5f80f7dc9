"""Graphs for one native kernel, on operands in random pieces and layouts, for each build."""

import functools
import os
import shutil
from unittest import mock

import pytest
import torch
from hypothesis import assume
from hypothesis import strategies as st

from anfopt.ir import AbstractTensor, CNode, FuncGraph, Parameter, ShapeError, ValueNode
from anfopt.ops import (
    Concat,
    Conv,
    MaxPool,
    Pointwise,
    Slice,
    evaluate,
)
from anfopt.runtime import TunedModule
from anfopt.runtime.cpu.native import building, library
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
    ("gelu",),
    ("sigmoid",),
    ("tanh",),
    ("elu", 0.7),
    ("mish",),
    ("square",),
    ("hardsigmoid",),
    ("_prelu_kernel",),
]


@functools.cache
def built(name, folder):
    variant = building.VARIANTS.get(name) or library.runnable()[-1]
    path = building.SOURCES / variant.file_name
    if name in OTHER_BUILDS or not building.is_current(variant, path):
        command = OTHER_BUILDS.get(name, "c++")
        if not shutil.which(compiler := command.split()[0]):
            pytest.skip(f"needs {compiler}")
        path = folder / f"kernels-{name}" / variant.file_name
        with mock.patch.dict(os.environ, CXX=command):
            building.Compiler.find().build(variant, path)
    return library.load(path)


@pytest.fixture(params=BUILDS, scope="module", autouse=True)
def machine(request, tmp_path_factory):
    """Each installed library that this processor can run, and stand-ins for the others."""
    loaded = built(request.param, tmp_path_factory.getbasetemp())
    threads = torch.get_num_threads()
    with mock.patch.object(library, "_fastest", return_value=loaded):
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
        return self.epilogue(applied(op, args), 1, adds=isinstance(op, Conv))

    def epilogue(self, y, axis, adds=True):
        """Any of a shift, a scale, a sum or product, and an activation, with channels on `axis`."""

        def per_channel():
            sizes = y.tensor.sizes[axis], *[1] * (y.tensor.rank - 1 - axis)
            return Parameter.weight("each", torch.randn(sizes))

        plain = y
        for fn in self.draw(
            st.sampled_from([(), (), ("mul",), ("add", "mul"), ("sub", "div", "add")])
        ):
            term = per_channel() if fn != "div" and self.draw(st.booleans()) else ValueNode(0.5)
            y = CNode(Pointwise(fn), [y, term])
        if y is plain and self.draw(st.integers(0, 3)) == 3:
            y = CNode(Pointwise("addcmul"), [per_channel(), per_channel(), y])
        steps = [self.draw(st.sampled_from(ACTIVATIONS))]
        if adds and self.draw(st.booleans()):
            steps.insert(
                self.draw(st.integers(0, 1)), (self.draw(st.sampled_from(["add", "mul"])),)
            )
        for name, *rest in filter(None, steps):
            args = [y, per_channel()] if name == "_prelu_kernel" else [y, *map(ValueNode, rest)]
            y = CNode(Pointwise(name), [self.other(y, axis), y] if name in ("add", "mul") else args)
        return y

    def other(self, y, axis):
        """An operand of the same shape, or one that is broadcast along any axes but `axis`."""
        if self.draw(st.booleans()):
            return self.operand(y.tensor.sizes)
        sizes = enumerate(y.tensor.sizes)
        return self.operand(
            [1 if i != axis and self.draw(st.booleans()) else n for i, n in sizes], 0
        )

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
        self.labels = [each.label for each in module.program.instructions if each.label]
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
