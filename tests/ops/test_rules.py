"""Shape rules and region rules, on every operator that random graphs hold."""

from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from anfopt import ops
from anfopt.ir import AbstractTensor, FuncGraph
from anfopt.signature.model import example_inputs
from anfopt.testing import assert_region_rule, graphs
from anfopt.testing.layers import LAYERS


def calls(graph):
    """Each operator of the graph, with the values of its arguments."""
    inputs = example_inputs(graph)
    for node in graph.cnodes()[:-1]:
        reading = (FuncGraph("arg", graph.parameters, arg) for arg in node.args)
        if isinstance(node.callee, ops.Op):  # tuples have no rows
            yield node.callee, [ops.evaluate(each, inputs) for each in reading]


def whole_axes(op, rank):
    """The axes along which an operator may refuse to be cut."""
    match op:
        case ops.Reshape():
            return range(rank)
        case ops.PixelShuffle():
            return [1]
        case ops.Reduction(axes):
            return axes
        case ops.GroupNorm():
            return range(1, rank)
        case ops.LayerNorm(count):
            return range(rank - count, rank)
        case ops.Softmax(axis) | ops.Flip(axis) | ops.ArgReduce(axis):
            return [axis]
        case ops.Pad(pads, _, "circular"):
            return [axis for axis, pair in enumerate(pads, rank - len(pads)) if any(pair)]
    return []


@pytest.mark.parametrize("layer", LAYERS)
@given(data=st.data())
def test_a_box_computed_alone_equals_the_slice_of_the_whole(layer, data):
    def cuts(shape):
        for axis in data.draw(st.permutations(range(len(shape)))):
            lo = data.draw(st.integers(0, shape[axis] - 1))
            yield axis, lo, data.draw(st.integers(lo + 1, shape[axis]))

    for op, args in calls(data.draw(graphs(layers=[layer], max_layers=1))):
        shape = op.lower(*args).shape
        refused = assert_region_rule(op, args, [list(cuts(shape))])
        assert refused <= set(whole_axes(op, len(shape)))


ONE, NONE = (1, 1), (0, 0)
BORDERS = [
    ops.Conv((1, 1), ((5, 6), NONE), (1, 1)),
    ops.Conv((3, 1), ((7, -1), ONE), (2, 1)),
    ops.ConvTranspose((4, 1), ((0, -3), NONE), (1, 1)),
    ops.ConvTranspose((2, 2), ((-4, 3), ONE), (3, 1)),
    ops.Pad(((4, 5), NONE), 2.0),
    ops.Pad(((-6, 3), ONE)),
    ops.Pad(((6, 5), ONE), mode="reflect"),
    ops.Pad(((-5, 6), NONE), mode="reflect"),
    ops.Pad(((9, -2), ONE), mode="replicate"),
    ops.Resize((ops.Sampling(7, 14), ops.Sampling(4, 8))),
    ops.Resize((ops.Sampling(7, 14), ops.Sampling(4, 5)), "cubic"),
    ops.Resize((ops.Sampling(7, 3, 0.5), ops.Sampling(4, 2)), "cubic"),
    ops.Resize((ops.Sampling(7, 9, 4 / 3), ops.Sampling(4, 4))),
    ops.Resize((ops.Sampling(7, 10, 1.5), ops.Sampling(4, 4)), "nearest", "asymmetric"),
    ops.Resize((ops.Sampling(7, 13), ops.Sampling(4, 9)), "linear", "align_corners"),
    ops.ArgReduce(1),
    ops.ArgReduce(3, "min"),
    ops.MaxPool((3, 3), (2, 2), (ONE, ONE), True, (2, 1)),
    ops.MaxPool((2, 2), (1, 1), ((3, 3), NONE)),
    ops.AvgPool((4, 3), (3, 2), (ONE, ONE), True, True),
    ops.AvgPool((4, 3), (3, 2), ((2, 2), ONE), True, False),
    ops.AvgPool((2, 2), (1, 1), ((3, 3), NONE)),
    ops.AvgPool((5, 3, 1), (1, 2, 1), ((2, 2), ONE, NONE), False, False),
    ops.AvgPool((1, 5, 1), (1, 1, 1), (NONE, (2, 2), NONE), False, False),
    ops.AvgPool((1, 3, 1), (1, 7, 1), (NONE, ONE, NONE)),
]


@pytest.mark.parametrize("op", BORDERS, ids=str)
def test_every_run_of_rows_including_those_that_are_all_padding(op):
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 2, 7, 4), (2, 2, 3, 3), (2,)][: 3 if isinstance(op, ops.ConvBase) else 1]
    args = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]
    rows = op.lower(*args).shape[2]
    runs = [[(2, lo, hi)] for hi in range(1, rows + 1) for lo in range(hi)]
    assert not assert_region_rule(op, args, runs)


def test_a_convolution_needs_exactly_the_rows_under_its_windows():
    op = ops.Conv((2,), ((3, 3),), (2,))
    inputs = [AbstractTensor(torch.float32, shape) for shape in [(1, 1, 40), (1, 1, 3)]]
    first, second, third = (op.region(2, a, a + 4, inputs, op.infer(inputs)) for a in (0, 4, 8))
    assert (first.needs[0], first.op.pads) == ((2, 0, 8), ((3, 0),))
    assert (second.needs[0], second.op.pads) == ((2, 5, 16), ((0, 0),))
    assert second.op == third.op


def test_an_unknown_extent_is_refused():
    op, x = ops.MaxPool((2,), (2,), (NONE,)), AbstractTensor(torch.float32, (1, 1, "n"))
    with pytest.raises(ops.Refusal, match="not fixed"):
        op.region(2, 0, 1, [x], op.infer([x]))


@pytest.mark.parametrize(
    ("op", "pace"),
    [
        (ops.Conv((3,), (ONE,), (2,)), 3),
        (ops.ConvTranspose((3,), (ONE,), (2,)), Fraction(1, 3)),
        (ops.MaxPool((3,), (2,), (ONE,)), 2),
        (ops.Slice(2, 1, 90, 4), 4),
        (ops.Upsample((2,)), Fraction(1, 2)),
        (ops.Resize((ops.Sampling(96, 128),)), Fraction(3, 4)),
    ],
    ids=str,
)
def test_needs_move_at_the_pace_that_a_piece_states(op, pace):
    shapes = [(1, 1, 96), (1, 1, 3)][: 2 if isinstance(op, ops.ConvBase) else 1]
    inputs = [AbstractTensor(torch.float32, shape) for shape in shapes]
    first, later = (op.region(2, lo, lo + 1, inputs, op.infer(inputs)) for lo in (6, 18))
    assert first.pace == pace
    assert later.needs[0].lo - first.needs[0].lo == 12 * pace


def test_a_piece_of_causal_attention_can_be_cut_again():
    args = torch.randn(3, 1, 9, 4, generator=torch.Generator().manual_seed(0)).unbind()
    assert not assert_region_rule(ops.Attention(causal=1), args, [[(1, 3, 8), (1, 2, 4)]])


def test_partial_sums_of_a_half_type_do_not_overflow():
    x = torch.full((1, 8, 100), 300, dtype=torch.float16)
    partial, combine = ops.Reduce((1, 2), "mean").partial(AbstractTensor.of(x))
    strips = torch.cat([partial.lower(strip) for strip in x.split([3, 5], 1)], 1)
    assert torch.equal(combine.lower(strips), x[:, :1, :1])
