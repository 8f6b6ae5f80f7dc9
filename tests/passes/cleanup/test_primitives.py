"""Each clean-up pass alone, on our own primitives and on torch's operators."""

import pytest
import torch

import anfopt
from anfopt import ops
from anfopt.ir import (
    AbstractTensor,
    AnfNode,
    CNode,
    Depend,
    FuncGraph,
    MakeTuple,
    Parameter,
    TupleGetItem,
    ValueNode,
    Weight,
)
from anfopt.ops.foreign import Operand
from anfopt.passes.selection import origin_names
from anfopt.testing import assert_equivalent

SHAPE = (1, 4, 8, 6)
TENSOR = AbstractTensor(torch.float32, SHAPE)
CONV = ops.Conv((1, 1), ((1, 1), (1, 1)), (1, 1))


@pytest.fixture
def x():
    torch.manual_seed(0)
    return Parameter("x", TENSOR)


def node(op, *args, origin=None):
    operands = [arg if isinstance(arg, AnfNode) else ValueNode(arg) for arg in args]
    op = ops.Pointwise(op) if isinstance(op, str) else op
    return CNode(op, operands, origins=(origin,) if origin else ())


def weight(*shape, data=None):
    return Parameter.weight("w", torch.rand(shape) + 0.5 if data is None else data)


def unloadable(*shape, dtype=torch.float32):
    return Parameter.weight(
        "w", Weight(AbstractTensor(dtype, shape), lambda: pytest.fail("loaded"))
    )


def aten(name, *args, result=TENSOR):
    return CNode(ops.Foreign("aten", name, tuple(map(Operand, range(len(args)))), (), result), args)


def model(x, *outputs):
    return FuncGraph("main", [x], node(MakeTuple(), *outputs))


def cleaned(spec, graph, strategy=None, compare=True):
    """The graph after a pass, which must keep the answer and the names, and then be done."""
    passes = [spec, "parallel", "split_regions"] if strategy else spec
    result = anfopt.optimize(graph, passes=passes, strategy=strategy)
    if compare:
        assert_equivalent(graph, result.graph)
    assert set(origin_names(result.graph)) >= set(origin_names(graph))
    noted = [d.pass_name for d in result.report.decisions if d.outcome in ("rewritten", "merged")]
    assert len(noted) == len(set(noted))
    assert not anfopt.optimize(result.graph, passes=spec).report.decisions or strategy
    return result.graph


def types(graph):
    return [n.type_name for n in graph.cnodes() if not isinstance(n.callee, MakeTuple)]


def test_constants_fold_up_to_the_limit(x):
    scale = node("sqrt", node(ops.Expand(SHAPE), weight(4, 1, 1)), origin="root")
    graph = model(x, node("mul", x, scale))
    assert types(cleaned("fold_constants", graph)) == ["Mul"]
    assert types(cleaned("fold_constants:max_bytes=100", graph)) == ["Expand", "Sqrt", "Mul"]


def test_a_large_weight_folds_only_where_nothing_else_keeps_it(x):
    w = weight(6, 6)
    y = node(ops.MatMul(), x, node(ops.Permute((1, 0)), w))
    assert types(cleaned("fold_constants:max_bytes=0", model(x, y))) == ["MatMul"]
    tied = model(x, node(ops.MatMul(), y, w))
    assert "Permute" in types(cleaned("fold_constants:max_bytes=0", tied))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16])
def test_a_narrow_weight_is_neither_widened_nor_loaded(x, dtype):
    wide = node(ops.Cast(torch.float32), unloadable(*SHAPE, dtype=dtype))
    graph = model(x, node("mul", node("mul", x, wide), unloadable(2**17, 1, 1, 1)))
    assert types(cleaned("cleanup", graph, compare=False)) == ["Cast", "Mul", "Mul"]


def test_random_operators_are_not_precomputed_or_merged(x):
    w = weight(*SHAPE)
    noise = node("add", aten("rand_like.default", w), aten("rand_like.default", w))
    graph = cleaned("cleanup", model(x, node("add", x, noise)), compare=False)
    assert types(graph).count("aten.rand_like") == 2


@pytest.mark.parametrize(("test", "kept"), [(True, "Sin"), (False, "Cos")])
def test_a_constant_condition_takes_its_branch(test, kept):
    class Branching(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("flag", torch.tensor(test))

        def forward(self, x):
            return torch.cond(self.flag, torch.sin, torch.cos, (x,)).relu()

    graph = anfopt.from_torch(Branching(), (torch.randn(3),))
    assert types(cleaned("cleanup", graph)) == [kept, "Relu"]


def test_unused_results_and_operands_leave_a_cond():
    class Branching(torch.nn.Module):
        def forward(self, x):
            branches = (lambda a, b: (b.exp(), a.sin())), (lambda a, b: (b.abs(), a.cos()))
            return torch.cond(x.sum() > 0, *branches, (x, x.tanh()))[1]

    graph = anfopt.from_torch(Branching(), (torch.randn(3),))
    result = cleaned("remove_dead_code", graph)
    assert [types(branch) for branch in result.graphs()[:2]] == [["Sin"], ["Cos"]]
    assert "Tanh" not in types(result)
    for sign in (1, -1):
        assert_equivalent(graph, result, [torch.ones(3) * sign])


def test_a_called_graph_is_cleaned_and_pruned(x):
    a, b = Parameter("a", TENSOR), Parameter("b", TENSOR)
    results = node("exp", b, origin="unused"), node("relu", node("mul", a, 1, origin="one"))
    called = CNode(FuncGraph("block", [a, b], node(MakeTuple(), *results)), [x, node("tanh", x)])
    graph = cleaned("cleanup", model(x, node(TupleGetItem(1), called)))
    assert [types(each) for each in graph.graphs()] == [["Relu"], ["Call", "TupleGetItem"]]


def test_only_effects_are_waited_for(x):
    noise = aten("rand_like.default", x)
    y = node(Depend(), node("relu", x), node("exp", x), node("neg", noise))
    assert "Exp" not in (left := types(cleaned("remove_dead_code", model(x, y))))
    assert "aten.rand_like" in left


def test_equal_calls_merge_but_not_those_that_only_python_holds_equal(x):
    same = [node("tanh", node("mul", x, weight(data=torch.tensor([2.0])))) for _ in "ab"]
    apart = [node("atan2", node("mul", x, zero), x) for zero in (0.0, -0.0)]
    graph = cleaned("merge_common", model(x, node("add", *same), node("sub", *apart)))
    assert (types(graph).count("Tanh"), types(graph).count("Atan2")) == (1, 2)


@pytest.mark.parametrize(
    ("strategy", "count"),
    [
        (None, 1),
        ({"nodes": {"conv*": {"axis": "COUT", "parts": 2}}}, 2),
        ({"nodes": {"conv_b": {"axis": "COUT", "parts": 2}}}, 3),
        ({"nodes": {"*a": {"axis": "COUT", "parts": 2}, "*b": {"axis": "H", "parts": 4}}}, 6),
    ],
)
def test_convolutions_merge_only_if_the_strategy_treats_them_alike(x, strategy, count):
    w = weight(4, 4, 3, 3)
    y = node("mul", node(CONV, x, w, origin="conv_a"), node(CONV, x, w, origin="conv_b"))
    assert types(cleaned("cleanup", model(x, y), strategy)).count("Conv2D") == count


def test_a_removed_node_can_still_bound_a_region(x):
    a = node(CONV, x, weight(4, 4, 3, 3), origin="a")
    b = node(CONV, node("mul", a, 1, origin="drop"), weight(4, 4, 3, 3), origin="b")
    for regions in ([{"to": "drop"}], [{"to": "a"}, {"from": "drop"}]):
        strategy = {"regions": [{**ends, "axis": "H", "parts": 2} for ends in regions]}
        assert types(cleaned("cleanup", model(x, b), strategy)).count("Loop") == len(regions)


def test_the_slices_of_a_split_weight_stay_slices(x):
    graph = model(x, node(CONV, x, weight(4, 4, 3, 3), origin="conv"))
    split = anfopt.optimize(graph, strategy={"ops": {"Conv2D": {"axis": "COUT", "parts": 2}}}).graph
    assert types(cleaned("cleanup", split)) == types(split)
    assert types(split).count("Slice") == 2


def test_weights_merge_only_if_every_bit_is_equal(x):
    data = torch.rand(SHAPE)
    other = data.clone()
    other[-1, -1, -1, -1] += 1
    y = x
    for tensor in (data, other, data.clone(), data.mT.contiguous().mT):
        y = node("mul", y, weight(data=tensor))
    assert len(cleaned("merge_weights", model(x, y)).weights()) == 2


@pytest.mark.parametrize(
    ("op", "args", "removed"),
    [
        ("mul", [1], True),
        ("mul", [weight(data=torch.ones(4, 1, 1))], True),
        ("mul", [weight(data=torch.ones(2, 1, 1, 1))], False),
        ("mul", [weight(data=torch.ones(1, dtype=torch.float64))], False),
        ("add", [0.0], True),
        ("rsub", [0], False),
        (ops.Pointwise("div", (("rounding_mode", "trunc"),)), [1], False),
        (ops.Cast(torch.float32), [], True),
        (ops.Slice(2, 0, 8), [], True),
        (ops.Slice(2, 0, 8, 2), [], False),
        (ops.Pad(((0, 0),)), [], True),
        (ops.Pad(((1, -1),)), [], False),
        (ops.Permute((0, 1, 2, 3)), [], True),
        (ops.Concat(1), [], True),
    ],
)
def test_identities(x, op, args, removed):
    graph = model(x, node("tanh", node(op, x, *args, origin="step")))
    assert len(types(cleaned("remove_identities", graph))) == 2 - removed


@pytest.mark.parametrize(("through", "left"), [(torch.float64, 1), (torch.float16, 3)])
def test_a_cast_and_back_goes_only_if_it_loses_nothing(x, through, left):
    y = node("tanh", node(ops.Cast(torch.float32), node(ops.Cast(through), x)))
    assert len(types(cleaned("remove_identities", model(x, y)))) == left


@pytest.mark.parametrize(("fn", "left"), [("add", 3), ("sub", 2)])
def test_adding_zero_stays_where_the_sign_of_zero_is_seen(x, fn, left):
    graph = model(x, node("reciprocal", node("tanh", node(fn, x, 0.0))))
    result = cleaned("remove_identities", graph)
    assert len(types(result)) == left
    zeros = [torch.full(SHAPE, -0.0)]
    assert torch.equal(ops.evaluate(result, zeros)[0], ops.evaluate(graph, zeros)[0])


@pytest.mark.parametrize(
    ("steps", "left"),
    [
        ([ops.Permute((0, 2, 3, 1)), ops.Permute((0, 3, 1, 2))], []),
        ([ops.Permute((0, 2, 3, 1)), ops.Permute((0, 2, 3, 1))], ["Permute"]),
        ([ops.Permute((0, 2, 3, 1)), "relu", ops.Permute((0, 3, 1, 2))], ["Relu"]),
        ([ops.Reshape((4, 48)), ops.Reshape(SHAPE)], []),
        ([ops.Permute((1, 0, 2, 3)), ops.Reshape((4, 48))], ["Reshape"]),
        ([ops.Permute((0, 2, 1, 3)), ops.Reshape((4, 48))], ["Permute", "Reshape"]),
        ([ops.Slice(2, 1, 8, 2), ops.Slice(2, 1, 4, 2)], ["Slice"]),
    ],
)
def test_layouts(x, steps, left):
    y = x
    for i, op in enumerate(steps):
        y = node(op, y, origin=f"step{i}")
    assert types(cleaned("merge_layouts", model(x, node("tanh", y)))) == [*left, "Tanh"]


@pytest.mark.parametrize("fn", ["add", "sub", "mul", "div"])
@pytest.mark.parametrize("shape", [(), (4, 1, 1), (6,), (2, 4, 1, 1)])
@pytest.mark.parametrize("swapped", [False, True])
def test_constants_per_channel_fold_into_a_convolution(x, fn, shape, swapped):
    operands = [node(CONV, x, weight(4, 4, 3, 3), origin="conv"), weight(*shape)]
    graph = model(x, node(fn, *operands[:: -1 if swapped else 1], origin="step"))
    folds = shape in ((), (4, 1, 1)) and not (fn == "div" and swapped)
    assert len(types(cleaned("fold_conv", graph))) == 2 - folds


@pytest.mark.parametrize(("shape", "operands"), [((0, 3), 3), ((0, 0), 2)])
def test_concats_merge_and_drop_only_operands_with_no_rows(shape, operands):
    x = Parameter("x", AbstractTensor(torch.float32, (0, 2)))
    y = node(ops.Concat(1), node(ops.Concat(1), x, weight(*shape)), x)
    joined, _ = cleaned("merge_layouts", model(x, y)).cnodes()
    assert len(joined.args) == operands
