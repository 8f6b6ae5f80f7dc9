import pytest
import torch
import torch.nn.functional as F

from anfopt.ir import (
    AbstractTensor,
    CNode,
    FuncGraph,
    FuncGraphManager,
    MakeTuple,
    Parameter,
    verify,
)
from anfopt.ops import BatchNorm, Conv, ConvTranspose, Pad, evaluate
from anfopt.passbase import PassContext
from anfopt.passes import FoldConv
from anfopt.strategy.file import load_strategy

SHAPE = (2, 4, 7, 6)
PLAIN = Conv((1, 1), ((1, 1), (1, 1)), (1, 1))


@pytest.fixture
def x():
    torch.manual_seed(0)
    return Parameter("x", AbstractTensor(torch.float64, SHAPE))


def weight(*shape):
    return Parameter.weight("w", torch.rand(shape, dtype=torch.float64) + 0.1)


def vectors(count=4):
    return [weight(count) for _ in range(4)]


def conv(x, w=None, name="conv", op=PLAIN):
    return CNode(op, [x, w or weight(4, 4, 3, 3)], origins=(name,))


def norm(x, stats=None, name="bn"):
    return CNode(BatchNorm(1e-2), [x, *(stats or vectors())], origins=(name,))


def folded(x, *outputs, strategy=None):
    """The graph after the pass, which must keep the answer and have nothing left to do."""
    graph = FuncGraph("model", [x], CNode(MakeTuple(), outputs))
    data = torch.randn(SHAPE, dtype=torch.float64)
    want = evaluate(graph, [data])
    context = PassContext(strategy and load_strategy(strategy))
    changed = FoldConv().run(FuncGraphManager(graph), context)
    verify(graph)
    torch.testing.assert_close(evaluate(graph, [data]), want, rtol=1e-11, atol=1e-11)
    assert not FoldConv().run(FuncGraphManager(graph), context)
    assert len(context.report.decisions) == changed
    return graph


def origins(graph):
    return [node.origins for node in graph.cnodes()[:-1]]


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_batch_norm_equals_torch(x, transposed, groups, bias):
    op = (ConvTranspose if transposed else Conv)((2, 1), ((1, 1), (0, 0)), (1, 1), groups)
    w = weight(4, 12 // groups, 3, 2) if transposed else weight(12, 4 // groups, 3, 2)
    weights, stats = [w, weight(12)][: 1 + bias], vectors(12)
    graph = folded(x, norm(CNode(op, [x, *weights], origins=("conv",)), stats))
    assert origins(graph) == [("conv", "bn")]
    data = torch.randn(SHAPE, dtype=torch.float64)
    y = (F.conv_transpose2d if transposed else F.conv2d)(
        data, *(w.default.load() for w in weights), stride=(2, 1), padding=(1, 0), groups=groups
    )
    want = F.batch_norm(y, *(w.default.load() for w in stats), eps=1e-2)
    torch.testing.assert_close(evaluate(graph, [data])[0], want)


def test_runs_of_pads_and_norms_fold_in_one_run(x):
    pad = CNode(Pad(((0, 0), (1, 0), (0, 2))), [x], origins=("p1",))
    pad = CNode(Pad(((3, 1),)), [pad], origins=("p2",))
    graph = folded(x, norm(norm(conv(pad)), name="bn2"))
    assert origins(graph) == [("conv", "p1", "p2", "bn", "bn2")]


def test_a_block_called_twice_keeps_one_copy_of_its_weights(x):
    w, stats = weight(4, 4, 3, 3), vectors()
    graph = folded(x, norm(conv(norm(conv(x, w), stats), w, "conv@2"), stats, "bn@2"))
    assert origins(graph) == [("conv", "bn"), ("conv@2", "bn@2")]
    assert len(graph.weights()) == 2


def test_a_weight_shared_between_different_norms_is_not_copied(x):
    w = weight(4, 4, 3, 3)
    graph = folded(x, norm(conv(x, w)), norm(conv(x, w)), conv(x, w))
    assert [w.abstract.rank for w in graph.weights()].count(4) == 1


def test_a_convolution_with_another_user_keeps_its_norm(x):
    y = conv(x)
    assert origins(folded(x, norm(y), y)) == [("conv",), ("bn",)]


def test_a_fold_that_would_overflow_is_not_made():
    x = Parameter("x", AbstractTensor(torch.float16, SHAPE))
    w = Parameter.weight("w", torch.full((4, 4, 3, 3), 6e4).half())
    stats = [Parameter.weight("s", torch.full([4], v).half()) for v in (0.0, 0.01, 1.0, 0.0)]
    graph = FuncGraph("model", [x], norm(conv(x, w), stats))
    assert not FoldConv().run(FuncGraphManager(graph), PassContext())


def test_a_pad_folds_into_all_of_its_convolutions(x):
    pad = CNode(Pad(((0, 1), (0, 1))), [x], origins=("pad",))
    graph = folded(x, conv(pad, name="a"), conv(pad, name="b"))
    assert origins(graph) == [("a", "pad"), ("b", "pad")]


@pytest.mark.parametrize(
    ("pad", "op"),
    [
        (Pad(((1, 1),), 0.5), PLAIN),
        (Pad(((-1, 1),)), PLAIN),
        (Pad(((1, 0), (0, 0), (0, 0), (1, 1))), PLAIN),
        (Pad(((1, 1),)), ConvTranspose((1, 1), ((0, 0), (0, 0)), (1, 1))),
    ],
)
def test_other_pads_stay(x, pad, op):
    assert origins(folded(x, conv(CNode(pad, [x], origins=("pad",)), op=op))) == [
        ("pad",),
        ("conv",),
    ]


def test_folding_does_not_join_two_regions(x):
    strategy = {"regions": [{"to": "conv"}, {"from": "bn"}]}
    assert origins(folded(x, norm(conv(x)), strategy=strategy)) == [("conv",), ("bn",)]
