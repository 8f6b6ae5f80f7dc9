"""The native kernels of transformers, and the views between them, against torch in float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from anfopt.ir import AbstractTensor, CNode, FuncGraph, MakeTuple, Parameter, ValueNode
from anfopt.ops import (
    Attention,
    Border,
    Concat,
    Expand,
    LayerNorm,
    Linear,
    MatMul,
    Permute,
    Pointwise,
    Reduce,
    Reshape,
    Slice,
    Softmax,
    evaluate,
)
from anfopt.ops.lanes import RMSNorm
from anfopt.runtime import TunedModule
from anfopt.runtime.cpu.native.abi import Kind

from .cases import Case, assert_same, channels_last, machine  # noqa: F401

FEWER = settings(max_examples=settings().max_examples // 2)
features = st.sampled_from([4, 7, 16, 20, 33, 48])


def call(fn, *args):
    return CNode(Pointwise(fn), [ValueNode(a) if isinstance(a, int | float) else a for a in args])


def weight(*sizes):
    return Parameter.weight("w", torch.randn(sizes))


def given_tensor(case, x):
    case.inputs.append(x)
    case.parameters.append(Parameter(f"x{len(case.inputs)}", AbstractTensor.of(x)))
    return case.parameters[-1]


def tokens(case, width):
    leading = case.each(case.draw(st.integers(0, 3)), st.integers(1, 3))
    return case.operand([*leading, case.draw(st.integers(8, 19)), width], depth=1)


@FEWER
@given(st.data(), features, features, st.sampled_from(["bias", "bare", "matmul"]))
def test_products_with_a_constant_matrix(data, inputs, outputs, form):
    case = Case(data.draw)
    x = tokens(case, inputs)
    if form == "matmul":
        y = CNode(MatMul(), [x, weight(inputs, outputs)])
    else:
        y = CNode(Linear(), [x, weight(outputs, inputs), *[weight(outputs)] * (form == "bias")])
    order = tuple(data.draw(st.permutations(range(x.tensor.rank))))
    moved = CNode(Permute(order), [y])
    last = case.epilogue(moved, order.index(x.tensor.rank - 1))
    case.spoil()
    assert_same(*case.check(y if last is moved else last, Kind.DIRECT))


def spelled_norm(form, x, axis):
    def mean(value):
        return CNode(Reduce((axis,), "mean"), [value])

    sizes = x.tensor.sizes[axis], *[1] * (x.tensor.rank - 1 - axis)
    if form == "length":
        length = call("sqrt", CNode(Reduce((axis,)), [call("square", x)]))
        return call("div", x, CNode(Expand(x.tensor.sizes), [call("clamp_min", length, 2.5)]))
    if form == "rms":
        return call("mul", x, call("rsqrt", call("add", mean(call("mul", x, x)), 0.1)))
    centred = call("sub", x, mean(x))
    spread = call("sqrt", call("add", mean(call("pow", centred, 2)), 0.1))
    return call("add", call("mul", weight(*sizes), call("div", centred, spread)), weight(*sizes))


@FEWER
@given(st.data(), features, st.sampled_from([LayerNorm, RMSNorm, "length", "rms", "layer"]))
def test_norms_of_each_token(data, width, form):
    case = Case(data.draw)
    x = tokens(case, width)
    if form is LayerNorm:
        y = CNode(LayerNorm(), [x, weight(width), weight(width)])
    elif form is RMSNorm:
        y = CNode(RMSNorm(), [x, *[weight(width)] * data.draw(st.booleans())])
    else:
        y = spelled_norm(form, x, x.tensor.rank - 1)
    y = case.epilogue(y, x.tensor.rank - 1)
    case.spoil()
    assert_same(*case.check(y, Kind.NORM))


def test_a_norm_of_channels_far_from_zero():
    case = Case(lambda _: 1)
    x = torch.randn(2, 21, 3, 5) + 1e4
    x[0, :, 0, 0] = 12345.678
    y = spelled_norm("layer", channels_last(given_tensor(case, x)), 1)
    torch.testing.assert_close(*case.check(y, Kind.NORM), rtol=0, atol=2e-6)


def test_a_norm_whose_parts_are_wanted_too():
    case = Case(lambda _: 1)
    y = spelled_norm("rms", given_tensor(case, torch.randn(1, 9, 16)), 2)
    graph = FuncGraph("case", case.parameters, CNode(MakeTuple(), [y, y.args[1]]))
    got = TunedModule(graph).run_flat(case.inputs)
    torch.testing.assert_close(tuple(got), tuple(evaluate(graph, case.inputs)))


def masked(case, sizes):
    """Some keys are hidden, at times all of a query's."""
    mask = torch.randn([n if case.draw(st.booleans()) else 1 for n in sizes[:-1]] + [sizes[-1]])
    hidden = case.draw(st.sampled_from([-100, -math.inf]))
    mask[torch.rand(mask.shape) < 0.3] = hidden
    if hidden == -math.inf:
        mask[..., :1, : case.draw(st.sampled_from([1, 130, 999]))] = hidden
    return given_tensor(case, mask)


@FEWER
@given(
    st.data(),
    st.sampled_from([(), (3,), (2, 3), (2, 1, 2)]),
    st.sampled_from([16, 49, 140]),
    st.sampled_from([1, 33, 64, 150]),
    st.sampled_from([1, 10, 16, 33]),
    st.booleans(),
)
def test_attention(data, batch, queries, keys, depth, is_spelled):
    case, width = Case(data.draw), min(keys, data.draw(features))
    shared = tuple(n if data.draw(st.booleans()) else 1 for n in batch)
    q, v = case.operand([*batch, queries, depth], 0), case.operand([*shared, keys, width], 0)
    sizes = (*batch, queries, keys)
    if is_spelled:
        scores = CNode(MatMul(), [call("mul", q, 0.5), case.operand([*shared, depth, keys], 0)])
        if data.draw(st.booleans()):
            scores = call("mul", call("div", scores, 2), weight(*batch[-1:], queries, 1))
        for _ in range(data.draw(st.integers(0, 2))):
            scores = call("add", scores, masked(case, sizes))
        y = CNode(MatMul(), [CNode(Softmax(len(sizes) - 1), [scores]), v])
    else:
        masks = [masked(case, sizes)] if data.draw(st.booleans()) else []
        y = CNode(Attention(), [q, case.operand([*shared, keys, depth], 0), v, *masks])
    x = data.draw(st.sampled_from([None, *case.inputs]))
    if x is not None and is_spelled:
        x[(0,) * x.dim()] = torch.nan
    assert_same(*case.check(y, Kind.ATTENTION))


def test_a_hidden_key_and_its_huge_value_reach_nothing():
    case = Case(lambda _: 1)
    q, k, v, mask = *torch.randn(3, 1, 20, 8), torch.zeros(20, 20)
    v[:, 3], mask[:, 3] = 1e38, -math.inf
    y = CNode(Attention(), [given_tensor(case, x) for x in (q, k, v, mask)])
    assert_same(*case.check(y, Kind.ATTENTION))


@pytest.mark.parametrize("images", [1, 2])
def test_shifted_windows_need_no_kernel_of_torch(images):
    """A roll, windows, heads that are cut from one tensor, and a mask for each window."""
    case, count = Case(lambda _: 1), 6 * images

    def moved(x, shape, order=None):
        x = CNode(Reshape(shape), [x])
        return CNode(Permute(order), [x]) if order else x

    x = given_tensor(case, torch.randn(images, 8, 12, 18))
    x = CNode(LayerNorm(), [x, weight(18), weight(18)])
    x = CNode(Concat(2), [CNode(Border(2, *rows), [x]) for rows in [(2, 12), (0, 2)]])
    x = moved(moved(x, (images, 2, 4, 3, 4, 18), (0, 1, 3, 2, 4, 5)), (count, 16, 18))
    x = moved(CNode(Linear(), [x, weight(54, 18)]), (count, 16, 3, 3, 6), (2, 0, 3, 1, 4))
    q, k, v = (moved(CNode(Slice(0, i, i + 1), [x]), (count, 3, 16, 6)) for i in range(3))
    scores = CNode(MatMul(), [call("mul", q, 0.01), CNode(Permute((0, 1, 3, 2)), [k])])
    scores = moved(call("add", scores, weight(3, 16, 16)), (images, 6, 3, 16, 16))
    scores = moved(call("add", scores, weight(6, 1, 16, 16)), (count, 3, 16, 16))
    y = CNode(Permute((0, 2, 1, 3)), [CNode(MatMul(), [CNode(Softmax(3), [scores]), v])])
    y = CNode(Linear(), [moved(y, (count, 16, 18)), weight(18, 18)])
    assert_same(*case.check(y, Kind.DIRECT))
    assert case.labels == ["LayerNorm", "Border", "Concat", "Reshape", "Linear", "MatMul", "Linear"]
