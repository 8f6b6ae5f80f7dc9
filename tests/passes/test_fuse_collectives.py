import pytest
import torch
from hypothesis import strategies as st

import anfopt
from anfopt import ops
from anfopt.errors import InputError
from anfopt.ir import AbstractTensor, CNode, FuncGraph, MakeTuple, Parameter
from anfopt.ops.evaluate import lowering
from anfopt.passes import fuse_collectives
from anfopt.testing import assert_pass

from ..faults import assert_caught

PAIR = ops.Group("pair", (0, 1))
SUM = ops.AllReduce()


def chain(*steps, used=None):
    """A step is an operator, and an input's type or the number of a step to read."""
    effects, parameters, results = ops.Effects(), [], []
    for op, source in steps:
        if isinstance(source, int):
            operand = CNode(ops.Pointwise("neg"), [results[source]])
        else:
            parameters.append(operand := Parameter(f"x{len(parameters)}", source))
        node = effects.add(op, [operand], name=f"c{len(results)}")
        results.append(operand if isinstance(op, ops.Send) else node)
    outputs = [CNode(ops.Pointwise("abs"), [results[i]]) for i in used or range(len(results))]
    return FuncGraph("g", parameters, CNode(MakeTuple(), [effects.after(outputs[0]), *outputs[1:]]))


def f32(*shape):
    return AbstractTensor(torch.float32, shape)


def fused(graph, size="64MiB"):
    return anfopt.optimize(graph, passes=f"fuse_collectives:bucket_size={size}").graph


def calls(graph):
    return [node for node in graph.cnodes() if isinstance(node.callee, ops.Collective)]


def counts(graph, size="64MiB"):
    return [len(node.args) - 1 for node in calls(fused(graph, size))]


@pytest.mark.parametrize(
    "other",
    [
        (ops.AllReduce(op="max"), f32(4)),
        (ops.AllReduce(ring_id=1), f32(4)),
        (ops.Broadcast(), f32(4)),
        (SUM, AbstractTensor(torch.float64, (4,))),
        (SUM, f32("n")),
        (SUM, f32(1 << 30)),
    ],
)
def test_only_alike_and_small_ones_share_a_bucket(other):
    assert counts(chain((SUM, f32(4)), other, (SUM, f32(2, 3)))) == [2, 1]


def test_roots_stay_apart():
    assert counts(chain(*((ops.CollectiveReduce(root_id=i % 2), f32(4)) for i in range(5)))) == [
        3,
        2,
    ]


@pytest.mark.parametrize("between", [ops.Send(peer=1), ops.AllReduce(group=PAIR)])
def test_nothing_moves_past_what_only_some_ranks_see(between):
    assert counts(chain((SUM, f32(4)), (between, f32(4)), (SUM, f32(4)))) == [1, 1, 1]


def test_sizes_count_the_alignment():
    assert counts(chain(*[(SUM, f32(120))] * 4), "1024B") == [2, 2]
    assert counts(chain(*[(SUM, f32(121))] * 4), "1024B") == [1, 1, 1, 1]
    assert counts(chain(*[(ops.ReduceScatter(group=PAIR), f32(128))] * 4), "1024B") == [4]
    with pytest.raises(InputError, match="bucket_size of fuse_collectives must be"):
        counts(chain((SUM, f32(1))), "big")


def test_no_cycle_through_another_bucket():
    most = ops.AllReduce(op="max")
    assert counts(chain((SUM, f32(4)), (most, f32(4)), (most, 0), (SUM, 1))) == [1, 2, 1]


def test_a_collective_that_only_the_order_kept_alive_stays():
    effects, x = ops.Effects(), Parameter("x", f32(4))
    *_, last = (effects.add(op, [x]) for op in (SUM, ops.Broadcast(), SUM))
    assert counts(FuncGraph("g", [x], last)) == [2, 1]


def simulated(graph, inputs):
    """The outputs and the traffic, where each kind of collective is a function of its own."""
    traffic = []

    def lower(op):
        if not isinstance(op, ops.Collective):
            return lowering(op)

        def call(*args):
            traffic.extend((repr(op), x.tolist()) for x in args[:-1])
            results = tuple(x * 2 + len(repr(op)) for x in args[:-1])
            return results if len(results) > 1 else results[0]

        return call

    return [y.tolist() for y in ops.evaluate(graph, inputs, lower=lower)], sorted(traffic)


@st.composite
def chains(draw):
    kinds = [SUM, SUM, SUM, ops.Broadcast(), ops.Broadcast(root_id=1), ops.Send(peer=1)]
    steps = []
    for i in range(draw(st.integers(1, 12))):
        source = draw(st.sampled_from([f32(3), f32(200), *range(max(i - 2, 0), i)]))
        steps.append((draw(st.sampled_from(kinds)), source))
    return chain(*steps, used=draw(st.lists(st.integers(0, len(steps) - 1), min_size=1)))


def same_values_and_traffic(graph, result):
    inputs = [torch.full(p.abstract.sizes, i + 0.5) for i, p in enumerate(graph.parameters)]
    assert simulated(result, inputs) == simulated(graph, inputs), "not the same answer"
    for earlier, later in zip(calls(result), calls(result)[1:], strict=False):
        assert earlier in later.args[-1].args


@pytest.mark.parametrize("size", ["2KiB", "1MiB"])
def test_random_chains_keep_their_values_and_traffic(size):
    options = {"graphs": chains(), "compare": same_values_and_traffic}
    assert_pass(f"fuse_collectives:bucket_size={size}", **options)
    fault = fuse_collectives._results, "count = places.stop", "pass"
    assert_caught(fault, f"fuse_collectives:bucket_size={size}", **options)
