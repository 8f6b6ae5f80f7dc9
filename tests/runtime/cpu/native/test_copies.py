"""Copies between any strides, and the kernels that are only that."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from anfopt.ir import AbstractTensor, CNode, Parameter
from anfopt.ops import PixelShuffle, PixelUnshuffle
from anfopt.runtime.cpu.native import copies, library
from anfopt.runtime.cpu.native.batch import Batch, on_heap

from .cases import machine  # noqa: F401

dtypes = st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16])


def laid_out(draw, shape, dtype):
    """Zeros whose axes lie in any order and may have gaps, and the tensor that they lie in."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2])) for _ in shape]
    whole = torch.zeros([shape[axis] * steps[axis] + 1 for axis in order], dtype=dtype)
    turned = whole.permute([order.index(axis) for axis in range(len(shape))])
    return turned[tuple(slice(1, None, step) for step in steps)], whole


@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 5]), max_size=3), dtypes)
def test_restriding(data, short, dtype):
    shape = data.draw(
        st.permutations([*short, *data.draw(st.lists(st.integers(1, 70), min_size=1, max_size=2))])
    )
    (x, _), (place, whole) = (laid_out(data.draw, shape, dtype) for _ in range(2))
    x.uniform_(1, 2)
    source, made = (Parameter(name, AbstractTensor.of(x)) for name in ("x", "made"))
    inner = data.draw(st.sampled_from([None, *range(len(shape))]))
    launch = copies.restriding(library.library(), source, inner, place.stride())
    if launch is None:  # one more axis would have to stand for the channels
        assert sum(n > 1 for n in shape) == 5 and 1 not in place.stride()
        return
    Batch({made: launch}, [made], {}, on_heap).fill([x], [place])
    assert torch.equal(place, x) and whole.count_nonzero() == x.numel()


@given(st.data(), st.lists(st.sampled_from([2, 3, 4, 20]), min_size=2, max_size=4))
def test_reshaping(data, factors):
    def grouped():
        sizes = [1]
        for factor in data.draw(st.permutations(factors)):
            sizes += [sizes.pop() * factor] if data.draw(st.booleans()) else [factor]
        return sizes

    x, shape = laid_out(data.draw, grouped(), torch.float32)[0].normal_(), grouped()
    source, made = (
        Parameter("x", AbstractTensor.of(x)),
        Parameter("y", AbstractTensor.of(x.reshape(shape))),
    )
    if launch := copies.reshaping(library.library(), source, x.stride(), shape):
        assert torch.equal(Batch({made: launch}, [made], {}, on_heap)(x), x.reshape(shape))


def test_shuffled_channels_stay_innermost():
    x = torch.randn(1, 5, 7, 2, 24).permute(0, 4, 3, 1, 2)
    source = Parameter("x", AbstractTensor.of(x))
    assert (
        copies.reshaping(library.library(), source, x.stride(), (1, 48, 5, 7)).result.strides[1]
        == 1
    )


@given(st.data(), st.sampled_from([1, 3, 16, 21]), st.integers(1, 3), st.booleans(), dtypes)
def test_shuffling(data, channels, factor, spreads, dtype):
    height, width = data.draw(st.tuples(st.integers(1, 5), st.integers(1, 40)))
    op, shape = PixelShuffle(factor), (1, channels * factor**2, height, width)
    if not spreads:
        op, shape = PixelUnshuffle(factor), (1, channels, height * factor, width * factor)
    x = laid_out(data.draw, shape, dtype)[0].normal_()
    node = CNode(op, [Parameter("x", AbstractTensor.of(x))])
    got = Batch({node: copies.shuffling(library.library(), node)}, [node], {}, on_heap)(x)
    assert torch.equal(got, op.lower(x))
