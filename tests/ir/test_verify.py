import pytest
import torch

from anfopt import ops
from anfopt.ir import (
    AbstractTensor,
    CNode,
    FuncGraph,
    FuncGraphManager,
    IRError,
    Parameter,
    Return,
    ValueNode,
    parse,
    verify,
)

TEXT = """
weight @w: f32[4]
graph $inner(%p: f32[4]) { %q = Pointwise{"neg"}(%p) return %q }
graph $main(%x: f32[4]) {
  %a = Pointwise{"add"}(%x, @w)
  %b = $inner(%a)
  return %b
}
"""
OTHER = AbstractTensor(torch.float32, (5,))
EMPTY = FuncGraph("empty", [], ValueNode(None))
FAULTS = {
    "depends on itself": lambda set_edge, a, b, q, main: set_edge(a, 1, b),
    "calls itself": lambda set_edge, a, b, q, main: set_edge(q, 0, ValueNode(main)),
    "not one of its parameters": lambda set_edge, a, b, q, main: set_edge(q, 1, a.args[0]),
    "in both graph": lambda set_edge, a, b, q, main: (set_edge(q, 1, a), set_edge(a, 1, a.args[1])),
    "but computes": lambda set_edge, a, b, q, main: setattr(a, "abstract", OTHER),
    "but holds": lambda set_edge, a, b, q, main: setattr(a.args[1], "abstract", OTHER),
    "do not broadcast": lambda set_edge, a, b, q, main: set_edge(
        a, 2, Parameter.weight("v", torch.ones(5))
    ),
    "but is given": lambda set_edge, a, b, q, main: set_edge(b, 1, CNode(ops.Slice(0, 0, 2), [a])),
    "takes 0 arguments": lambda set_edge, a, b, q, main: set_edge(b, 0, ValueNode(EMPTY)),
    "Return is used": lambda set_edge, a, b, q, main: set_edge(b, 1, CNode(Return(), [a])),
    "lists the weight": lambda set_edge, a, b, q, main: setattr(main, "parameters", a.args),
}


@pytest.mark.parametrize("message", FAULTS)
def test_each_kind_of_fault_is_caught(message):
    main = parse(TEXT)
    verify(main)
    a, b = main.cnodes()
    FAULTS[message](FuncGraphManager(main).set_edge, a, b, b.callee.output, main)
    with pytest.raises(IRError, match=message):
        verify(main)


def test_a_call_takes_no_other_callee_and_no_edit_but_the_managers():
    main = parse(TEXT)
    a, _ = main.cnodes()
    with pytest.raises(IRError, match="neither a primitive nor"):
        FuncGraphManager(main).set_edge(a, 0, ValueNode(1))
    with pytest.raises(AttributeError, match="only a FuncGraphManager"):
        a.args = ()
    verify(main)
