import copy
import gc
import weakref

import pytest
import torch

from anfopt import ops
from anfopt.ir import (
    AbstractTensor,
    CNode,
    FuncGraph,
    FuncGraphManager,
    Parameter,
    parse,
    remembered,
    weight_of,
)

TEXT = """
graph $inner(%p: f32[4]) {
  %q = Pointwise{"neg"}(%p)
  %r = Pointwise{"abs"}(%p)
  %s = Pointwise{"add"}(%q, %r)
  return %s
}
graph $main(%x: f32[4]) { %b = $inner(%x) return %b }
"""
OTHER = AbstractTensor(torch.float32, (5,))
EDITS = {
    "edge": lambda g, q, r, s: FuncGraphManager(g).set_edge(s, 2, q),
    "output": lambda g, q, r, s: FuncGraphManager(g).set_edge(g.return_node, 1, q),
    "serial": lambda g, q, r, s: setattr(q, "serial", s.serial),
    "device": lambda g, q, r, s: setattr(r, "device", "cuda:0"),
    "abstract": lambda g, q, r, s: setattr(r, "abstract", OTHER),
    "parameter": lambda g, q, r, s: setattr(g.parameters[0], "abstract", OTHER),
    "through another graph": lambda g, q, r, s: FuncGraphManager(
        other := FuncGraph("other", g.parameters, s)
    ).set_edge(other.cnodes()[-1], 2, q),
}


def listed(graph):
    nodes = (node for each in graph.graphs() for node in (*each.parameters, *each.cnodes()))
    return [(node.name, node.abstract, getattr(node, "device", None)) for node in nodes]


@pytest.mark.parametrize("edit", EDITS)
def test_an_answer_is_kept_until_the_graph_or_its_callee_changes(edit):
    main, ask = parse(TEXT), remembered(listed)
    inner = main.output.callee
    before = ask(main), ask(inner)
    assert ask(inner) is before[1]
    EDITS[edit](inner, *inner.cnodes())
    for graph, old in zip((main, inner), before, strict=True):
        assert ask(graph) == listed(graph) != old


def test_a_copy_follows_its_own_edits():
    inner = parse(TEXT).output.callee
    inner.cnodes()
    twin = copy.deepcopy(inner)
    q, _, s = twin.cnodes()
    FuncGraphManager(twin).set_edge(s, 2, q)
    assert (len(inner.cnodes()), len(twin.cnodes())) == (3, 2)


def test_what_a_graph_knows_keeps_no_weight_alive():
    weight = Parameter.weight("w", torch.ones(4))
    graph = FuncGraph("g", [], CNode(ops.Pointwise("neg"), [weight]))
    remembered(FuncGraph.cnodes)(graph)
    loader = weakref.ref(weight_of(weight).load)
    gc.disable()
    try:
        del weight, graph
        assert loader() is None
    finally:
        gc.enable()
