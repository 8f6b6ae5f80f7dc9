"""What operators say of their aliasing, against what torch does."""

import pytest
import torch
from hypothesis import given, settings

from anfopt import ops
from anfopt.analysis.storage import Storage, allocates, shared
from anfopt.ir import AbstractTensor, CNode, Parameter, parse
from anfopt.testing import graphs

X = Parameter("x", AbstractTensor(torch.float32, (1, 2, 4, 4)))


def lies_in_an_operand(node):
    operands = [
        torch.ones(arg.tensor.sizes, dtype=arg.tensor.dtype)
        if isinstance(arg.abstract, AbstractTensor)
        else arg.value
        for arg in node.args
    ]
    storage = node.callee.lower(*operands).untyped_storage()
    return any(torch.is_tensor(x) and x.untyped_storage() is storage for x in operands)


@pytest.mark.parametrize(
    ("op", "is_view"),
    [
        (ops.Cast(torch.float32), True),
        (ops.Cast(torch.float64), False),
        (ops.Pad(((0, 0),)), True),
        (ops.Pad(((-1, 0),), mode="replicate"), True),
        (ops.Pad(((1, 0),)), False),
        (ops.Slice(2, 1, 3), True),
        (ops.Border(2, 1, 3), False),
    ],
)
def test_an_operator_says_whether_it_is_a_view(op, is_view):
    node = CNode(op, [X])
    assert shared(node) == ((X,) if is_view else ())
    assert allocates(node) != is_view
    assert is_view or not lies_in_an_operand(node)


def test_padding_that_also_crops_is_neither_a_view_nor_a_whole_buffer():
    node = CNode(ops.Pad(((2, -1),), mode="reflect"), [X])
    assert not shared(node) and not lies_in_an_operand(node) and not allocates(node)


@settings(max_examples=25)
@given(graphs())
def test_a_new_buffer_never_lies_in_an_operand(graph):
    for node in graph.cnodes():
        if isinstance(node.callee, ops.Op) and allocates(node):
            assert not lies_in_an_operand(node), node.callee


@pytest.mark.parametrize(
    ("made", "call", "index"),
    [
        ('Pointwise{"exp"}(%x)', '"add"}(%x, %made)', 1),
        ('Pointwise{"exp"}(%x)', '"sub"}(%x, %made)', None),
        ("Cast{f32}(%half)", '"add"}(%made, %x)', 0),
        ("Cast{f32}(%x)", '"add"}(%made, %x)', None),
        ("Cast{f32}(@w)", '"add"}(%made, %x)', None),
        ("Concat{0}(@v, @v)", '"add"}(%made, %x)', None),
    ],
)
def test_only_a_buffer_of_this_call_is_overwritten(made, call, index):
    graph = parse(
        "weight @w: f16[4]\nweight @v: f32[2]\ngraph $main(%x: f32[4], %half: f16[4]) {\n"
        f"%made = {made}\n%y = Pointwise{{{call}\nreturn %y\n}}"
    )
    assert Storage(graph).overwritten(graph.output) == index
