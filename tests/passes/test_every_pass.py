"""Each built-in pass under `assert_pass`, which must also catch a fault planted in it."""

from typing import NamedTuple

import pytest
import torch
from hypothesis import strategies as st

import anfopt
from anfopt import passes
from anfopt.ops import Conv
from anfopt.passbase import PassContext, registry
from anfopt.passes import add_reduce_op, eliminate_concat_split, fold_conv
from anfopt.passes.cleanup import constants, dead_code, duplicates, identities, layouts
from anfopt.passes.cleanup import shape_folding as shapes
from anfopt.passes.fusion import fuse_kernels, inserter
from anfopt.testing import assert_pass, graphs, strategies

from ..faults import assert_caught

CONV = "Conv{(1, 1), ((1, 1), (1, 1)), (1, 1)}"
WEIGHTS = {
    "w": "2, 2, 3, 3",
    "c": "2, 1, 1",
    "d": "2, 1, 1",
    **dict.fromkeys(("bias", "mean", "variance", "gain"), "2"),
}


def example(*steps):
    """Each step is a call, on `%x`, on weights, and on the steps before it: `%v0`, `%v1`..."""
    lines = [f"weight @{name}: f32[{shape}]" for name, shape in WEIGHTS.items()]
    lines += ["graph $main(%x: f32[1, 2, 6, 6]) {"]
    lines += [f"%v{index} = {step}" for index, step in enumerate(steps)]
    return "\n".join([*lines, f"return %v{len(steps) - 1} }}"])


def holding(*examples, **options):
    return graphs(plant=examples, max_layers=3, **options)


def fused(graph):
    return anfopt.optimize(graph, passes="fuse_kernels").graph


FOLDS = (
    example(f"{CONV}(%x, @w, @bias)", "BatchNorm(%v0, @mean, @variance, @gain, @bias)"),
    example(f"{CONV}(%x, @w)", 'Pointwise{"mul"}(%v0, @c)', 'Pointwise{"sub"}(%v1, @d)'),
    example("Pad{((1, 0), (2, 1))}(%x)", f"{CONV}(%v0, @w)"),
)
IDENTITIES = (
    example('Pointwise{"sub"}(%x, 0.0)', 'Pointwise{"div"}(%v0, 1)', 'Pointwise{"tanh"}(%v1)'),
    example("Permute{(0, 1, 2, 3)}(%x)", "Pad{((0, 0),)}(%v0)", 'Pointwise{"tanh"}(%v1)'),
)
LAYOUTS = (
    example("Permute{(0, 2, 3, 1)}(%x)", 'Pointwise{"elu"}(%v0)', "Permute{(0, 3, 1, 2)}(%v1)"),
    example("Permute{(0, 1, 3, 2)}(%x)", "Permute{(0, 2, 1, 3)}(%v0)"),
    example("Slice{2, 1, 6}(%x)", "Slice{2, 1, 4, 2}(%v0)"),
    example('Pointwise{"tanh"}(%x)', "Concat{2}(%x, %v0)", "Concat{2}(%v1, %x)"),
)
CONSTANT = example('Pointwise{"sub"}(@c, @d)', 'Pointwise{"add"}(%x, %v0)')
SIZES = example('Sizes{("e0 + 1",), (2,)}(%x)', 'Pointwise{"mul"}(%x, %v0)')
TUPLE = example(
    'Pointwise{"relu"}(%x)', "MakeTuple(%x, %v0)", "TupleGetItem{1}(%v1)", f"{CONV}(%v2, @w)"
)
COMMON = example('Pointwise{"mul"}(%x, 3)', 'Pointwise{"mul"}(%x, 3)', "Concat{1}(%v0, %v1)")
REJOINED = example('Pointwise{"tanh"}(%x)', "Concat{2}(%x, %v0)", "Slice{2, 3, 9}(%v1)")
CHAIN = example('Pointwise{"tanh"}(%x)', 'Pointwise{"sub"}(%v0, %x)', 'Pointwise{"mul"}(%v1, @c)')
MEAN = example('Pointwise{"abs"}(%x)', 'Reduce{(0, 2), "mean"}(%v0)')
BLOCK = example(f"{CONV}(%x, @w)", 'Pointwise{"relu"}(%v0)', f"{CONV}(%v1, @w)")


class Case(NamedTuple):
    graphs: st.SearchStrategy
    fault: tuple
    options: dict | None = None


SPLIT_FAULT = Conv._spatial_piece, "put(self.pads, i, pads)", "put(self.pads, i, pads[::-1])"
CASES = {
    "fold_conv": Case(holding(*FOLDS), (fold_conv._Affine._scale, " + self.step.eps", " + 1")),
    "fold_constants": Case(
        holding(CONSTANT),
        (constants._fold, "node = m.node", "node = m.node.like(m.node.callee, m.node.args[::-1])"),
    ),
    "fold_shapes": Case(holding(SIZES), (shapes._known_values, '", tensor)', '", tensor - 1)')),
    "remove_identities": Case(
        holding(*IDENTITIES), (identities._neutral, " or not (value == neutral).all()", "")
    ),
    "remove_dead_code": Case(holding(TUPLE), (dead_code._item, ".index]", ".index - 1]")),
    "merge_layouts": Case(
        holding(*LAYOUTS), (layouts._slices, "range(a.start, a.stop", "range(0, a.stop")
    ),
    "merge_common": Case(
        holding(COMMON), (duplicates._common, "key = op, repr(op), operands", "key = operands[:1]")
    ),
    "merge_weights": Case(
        graphs(layers=["twice", "conv_block"], max_layers=2),
        (duplicates.merge_weights, ", _sample, _digest)", ",)"),
    ),
    "eliminate_concat_split": Case(
        holding(REJOINED), (eliminate_concat_split._bypass, "axis), rows,", "axis), rows[::-1],")
    ),
    "cleanup": Case(
        holding(*FOLDS, *IDENTITIES, *LAYOUTS, CONSTANT, TUPLE, COMMON, REJOINED),
        (fold_conv._pad, "(a + c, b + d)", "(a + d, b + c)"),
    ),
    "parallel": Case(holding(BLOCK) | graphs(), SPLIT_FAULT),
    "split_regions": Case(holding(BLOCK) | graphs(), SPLIT_FAULT),
    "fuse_kernels": Case(
        holding(CHAIN, MEAN), (fuse_kernels._fuse, "node.callee, args)", "node.callee, args[::-1])")
    ),
    "atomic_add_clean": Case(
        holding(MEAN, dtypes=[torch.float32]).map(fused),
        (inserter.insert_for_sums, "ValueNode(divisor)", "ValueNode(divisor + 1)"),
        {"target": "gpu"},
    ),
    "add_reduce_op": Case(
        holding(CHAIN),
        (
            add_reduce_op._insert,
            "uses:\n        manager",
            "uses:\n        index = 1\n        manager",
        ),
        {"roots": {"x": 0}},
    ),
}
ELSEWHERE = {"apply_declarations", "fuse_collectives", "shard_ranks"}
"""Their own test files do the same, with a plugin or a stand-in for the transport."""


def test_no_pass_is_left_out():
    built_in = {n for n, cls in registry.items() if cls.__module__.startswith(passes.__name__)}
    assert built_in == {*CASES, *ELSEWHERE}


@pytest.mark.parametrize("name", CASES)
def test_a_pass_is_right_and_a_fault_in_it_is_caught(name):
    drawn, fault, options = CASES[name]
    transform = registry[name](**options or {})

    def contexts(graph):
        return (strategies(graph, regions=name != "parallel") | st.none()).map(PassContext)

    assert_pass(transform, drawn, contexts=contexts)
    assert_caught(fault, transform, drawn, contexts=contexts)
