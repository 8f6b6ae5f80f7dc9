"""Shape rules and lowerings against torch's own functions."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from anfopt import ops
from anfopt.ir import AbstractTensor, ParseError, ValueNode, parse
from anfopt.ops.functions import POINTWISE_FUNCTIONS

thorough = settings(max_examples=4 * settings().max_examples)


def noise(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def agrees(op, args, reference):
    try:
        want = reference()
    except RuntimeError:
        reject()
    inputs = [AbstractTensor.of(a) if torch.is_tensor(a) else ValueNode(a).abstract for a in args]
    assert op.infer(inputs) == AbstractTensor.of(want)
    torch.testing.assert_close(op.lower(*args), want, rtol=1e-12, atol=1e-12, equal_nan=True)


@st.composite
def windows(draw, most_padding=lambda kernel: 4):
    """The input, kernel, stride, padding and dilation."""

    def axes(least, most):
        return tuple(draw(st.integers(least, most)) for _ in range(count))

    count = draw(st.integers(1, 3))
    kernel = axes(1, 4)
    padding = tuple(draw(st.integers(0, most_padding(k))) for k in kernel)
    return noise(2, 4, *axes(2, 9)), kernel, axes(1, 3), padding, axes(1, 2)


def both(padding):
    return tuple((p, p) for p in padding)


@thorough
@given(windows(), st.sampled_from([1, 2, 4]), st.integers(0, 2))
def test_conv(window, groups, extra):
    x, kernel, stride, padding, dilation = window
    weight, bias = noise(8, 4 // groups, *kernel), noise(8)
    op = ops.Conv(stride, tuple((p, p + extra) for p in padding), dilation, groups)
    conv, longer = getattr(F, f"conv{len(kernel)}d"), F.pad(x, [0, extra] * len(kernel))
    agrees(op, [x, weight, bias], lambda: conv(longer, weight, bias, *window[2:], groups))


@thorough
@given(windows(), st.sampled_from([1, 2, 4]), st.data())
def test_conv_transpose(window, groups, data):
    x, kernel, stride, padding, dilation = window
    extra = [data.draw(st.integers(0, max(p) - 1)) for p in zip(stride, dilation, strict=True)]
    args = [x, noise(4, 2, *kernel), noise(2 * groups)]
    pads = tuple((p, p - q) for p, q in zip(padding, extra, strict=True))
    conv = getattr(F, f"conv_transpose{len(kernel)}d")

    def reference():
        y = conv(*args, stride, padding, extra, groups, dilation)
        return y if y.numel() else reject()

    agrees(ops.ConvTranspose(stride, pads, dilation, groups), args, reference)


@thorough
@given(windows(lambda kernel: kernel // 2), st.booleans())
def test_max_pool(window, ceil_mode):
    x, kernel, stride, padding, dilation = window
    op = ops.MaxPool(kernel, stride, both(padding), ceil_mode, dilation)
    pool = getattr(F, f"max_pool{len(kernel)}d")
    for each in (op, op.floored(x.shape[2:])):
        agrees(each, [x], lambda: pool(*window, ceil_mode))


@thorough
@given(windows(lambda kernel: kernel // 2), st.booleans(), st.booleans(), st.booleans())
def test_avg_pool(window, ceil_mode, include, fixed):
    x, kernel, stride, padding, _ = window
    divisor = [5] if fixed and len(kernel) > 1 else []
    op = ops.AvgPool(kernel, stride, both(padding), ceil_mode, include, *divisor)
    pool = getattr(F, f"avg_pool{len(kernel)}d")
    for each in (op, op.floored(x.shape[2:])):
        agrees(each, [x], lambda: pool(*window[:4], ceil_mode, include, *divisor))


def test_avg_pool_1d_with_a_divisor():
    x = noise(1, 2, 9)
    op = ops.AvgPool((3,), (2,), ((1, 1),), divisor=5)
    agrees(op, [x], lambda: F.avg_pool1d(x, 3, 2, 1) * 3 / 5)


@given(st.lists(st.integers(1, 7), min_size=1, max_size=3))
def test_upsample(factors):
    x = want = noise(1, 2, *[5] * len(factors))
    for axis, factor in enumerate(factors, 2):
        want = want.repeat_interleave(factor, axis)
    agrees(ops.Upsample(tuple(factors)), [x], lambda: want)


X, V = noise(2, 4, 5, 6), [noise(4) + i for i in (0, 9, 1, 2)]
CASES = [
    (ops.Pad(((1, -2), (0, 3)), 1.5), [X], F.pad(X, [0, 3, 1, -2], value=1.5)),
    (ops.PixelShuffle(2), [X], F.pixel_shuffle(X, 2)),
    (ops.Slice(3, 1, 6, 2), [X], X[..., 1:6:2]),
    (ops.Concat(1), [X, X[:, :1]], torch.cat([X, X[:, :1]], 1)),
    (ops.Permute((0, 2, 3, 1)), [X], X.movedim(1, 3)),
    (ops.Reshape((8, 30)), [X], X.view(8, 30)),
    (ops.Reduce((2, 3), "mean"), [X], F.adaptive_avg_pool2d(X, 1)),
    (ops.Reduce((1,), "max"), [X], X.max(1, keepdim=True).values),
    (ops.GroupNorm(2, 0.1), [X, *V[2:]], F.group_norm(X, 2, *V[2:], 0.1)),
    (ops.Cast(torch.float16), [X], X.half()),
    (ops.BatchNorm(0.1), [X, *V], F.batch_norm(X, *V, eps=0.1)),
    (ops.Pointwise("add", (("alpha", 2),)), [X, X[0, :, :1]], X + 2 * X[0, :, :1]),
    (ops.Pointwise("gelu", (("approximate", "tanh"),)), [X], F.gelu(X, approximate="tanh")),
    (ops.Pointwise("clamp"), [X, None, 0.5], X.clamp(max=0.5)),
    (ops.Pointwise("gt"), [X, 0], X > 0),
    (ops.Pointwise("where"), [X > 0, X, 0.5], X.where(X > 0, 0.5)),
    (ops.Pointwise("mul"), [X.float(), X[0, 0, 0, 0]], X.float() * X[0, 0, 0, 0]),
    (ops.Pointwise("mul"), [X.int(), 0.5], X.int() * 0.5),
]


@pytest.mark.parametrize(("op", "args", "want"), CASES, ids=[str(case[0]) for case in CASES])
def test_other_operators(op, args, want):
    agrees(op, args, lambda: want)


def test_every_pointwise_function_exists():
    assert [name for name in POINTWISE_FUNCTIONS if not hasattr(torch.ops.aten, name)] == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("Conv{(1,), ((0, 0),), (1,), 2}(%x, @w)", "takes 8 channels, not 4"),
        ("Conv{(1,), ((0, 0),), (9,)}(%x, @w)", "does not fit"),
        ("Conv{(0,), ((0, 0),), (1,)}(%x, @w)", "must be positive"),
        ("Conv{(1,), ((0, 0),), (1,)}(%x, @w, @w)", "the bias must have 2"),
        ("ConvTranspose{(1,), ((0, 0),), (1,)}(%x, @w)", "takes 2 channels"),
        ("MaxPool{(2, 2), (2,), ((0, 0),)}(%x)", "differ in length"),
        ("Slice{2, 3, 9}(%x)", "rows 3 to 9"),
        ("Concat{1}(%x, @w)", "do not line up"),
        ("Permute{(0, 1, 1)}(%x)", "each axis once"),
        ("Reshape{(5, 5)}(%x)", "cannot make"),
        ('Pointwise{"add"}(%x, @w)', "do not broadcast"),
        ('Pointwise{"add_"}(%x, %x)', "not a pointwise function"),
        ("PixelShuffle{2}(%x)", "4 does not divide 1"),
    ],
)
def test_shape_rules_refuse_bad_operands(call, message):
    with pytest.raises(ParseError, match=message):
        parse(f"weight @w: f32[2, 4, 3] graph $g(%x: f32[1, 4, 8]) {{ %y = {call} return %y }}")


@pytest.mark.parametrize("shape", [(2, 1, 140, 26), (2, 1, 14, 26, 9), (2, 3, 140, 26)])
def test_a_group_norm_is_as_exact_with_its_channels_last(shape):
    x, ones = 0.8 + torch.randn(shape) / 1000, torch.ones(shape[1])
    last = x.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
    assert ops.GroupNorm(1).lower(last, ones, ones).equal(torch.group_norm(x, 1, ones, ones))
