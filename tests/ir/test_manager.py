import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anfopt.ir import CNode, FuncGraphManager, IRError, graph_of, parse, to_text, toposort, verify
from anfopt.ops import Pointwise

TEXT = """
weight @w: f32[4]
graph $inner(%p: f32[4]) { %q = Pointwise{"mul"}(%p, @w) return %q }
graph $outer(%p: f32[4], %unused: f32[4]) { %q = $inner(%p) %r = $inner(%q) return %r }
graph $main(%x: f32[4], %y: f32[4]) {
  %a = Pointwise{"add"}(%x, %x)
  %b = $outer(%a, %y)
  %c = Pointwise{"mul"}(%a, @w)
  %d = $inner(%c)
  %e = Pointwise{"sub"}(%b, %d)
  return %e
}
"""


class Abort(Exception):
    pass


def named(graph):
    return {node.name: node for node in (*graph.parameters, *graph.cnodes())}


def assert_equals_a_recount(manager):
    uses = {}
    for graph in manager.root.graphs():
        for node in (*graph.parameters, *graph.cnodes(), graph.return_node):
            uses.setdefault(node, set())
            for index, arg in enumerate(getattr(node, "inputs", ())):
                uses.setdefault(arg, set()).add((node, index))
    assert {node: set(users) for node, users in manager.node_users.items()} == uses
    assert set(manager.func_graphs) == set(manager.root.graphs())


def edit(manager, draw, callees, depth=0):
    def pick(options):
        return options[draw(st.integers(0, len(options) - 1))]

    if depth < 2 and draw(st.integers(0, 3)) == 0:
        before, fails = to_text(manager.root), draw(st.booleans())
        with contextlib.suppress(Abort), manager.transact():
            for _ in range(draw(st.integers(1, 3))):
                edit(manager, draw, callees, depth + 1)
            if fails:
                raise Abort
        assert not fails or to_text(manager.root) == before
    else:
        graph = pick(manager.root.graphs()[::-1])
        old = pick([*graph.cnodes(), *graph.parameters])
        safe = [n for n in (*graph.parameters, *graph.cnodes()) if old not in toposort([n])]
        safe = safe if isinstance(old, CNode) else list(graph.parameters)
        callee = pick([Pointwise("add"), *callees[: [*callees, graph].index(graph)]])
        count = len(getattr(callee, "parameters", "ab"))
        kind = pick(["wrap", "fresh", "existing", "edge"])
        new = CNode(callee, [old if kind == "wrap" else pick(safe) for _ in range(count)])
        if kind == "edge" and isinstance(old, CNode):
            manager.set_edge(old, draw(st.integers(1, len(old.args))), pick([new, *safe]))
        else:
            manager.replace(old, pick(safe) if kind == "existing" else new)
    assert_equals_a_recount(manager)
    verify(manager.root)


@settings(max_examples=4 * settings().max_examples)
@given(st.data())
def test_the_manager_equals_a_recount_after_edits_and_rollbacks(data):
    graph = parse(TEXT)
    manager, callees = FuncGraphManager(graph), graph.graphs()[:-1]
    for _ in range(data.draw(st.integers(1, 8))):
        edit(manager, data.draw, callees)


def test_users_are_ordered_pairs():
    graph = parse(TEXT)
    nodes, manager = named(graph), FuncGraphManager(graph)
    assert list(manager.node_users[nodes["x"]]) == [(nodes["a"], 1), (nodes["a"], 2)]
    assert manager.users(nodes["a"]) == [nodes["b"], nodes["c"]]
    assert manager.users(nodes["x"]) == [nodes["a"]]


def test_wrapping_a_node_leaves_the_order_of_other_users():
    graph = parse(TEXT)
    nodes, manager = named(graph), FuncGraphManager(graph)
    manager.replace(nodes["b"], CNode(Pointwise("neg"), [nodes["b"]]))
    assert manager.users(nodes["a"]) == [nodes["b"], nodes["c"]]


def test_an_interrupt_rolls_back_too():
    graph = parse(TEXT)
    nodes, manager = named(graph), FuncGraphManager(graph)
    with pytest.raises(KeyboardInterrupt), manager.transact():
        manager.replace(nodes["b"], nodes["a"])
        raise KeyboardInterrupt
    assert to_text(graph) == to_text(parse(TEXT))


def test_a_graph_leaves_with_its_last_call():
    graph = parse(TEXT)
    nodes, manager = named(graph), FuncGraphManager(graph)
    assert manager.replace(nodes["b"], nodes["a"])
    assert graph_of(nodes["b"].inputs[0]) not in manager.func_graphs
    assert not manager.replace(nodes["y"], nodes["x"])
    with pytest.raises(IRError, match="not in the graph"):
        manager.replace(nodes["b"], nodes["a"])


def test_bad_edits_are_refused():
    graph = parse(TEXT)
    nodes, manager = named(graph), FuncGraphManager(graph)
    with pytest.raises(IRError, match="cannot replace"):
        manager.replace(nodes["a"], CNode(Pointwise("isnan"), [nodes["x"]]))
    with pytest.raises(IRError, match="no input 3"):
        manager.set_edge(nodes["a"], 3, nodes["x"])
    with pytest.raises(IRError, match="its own input"):
        manager.set_edge(nodes["a"], 1, nodes["a"])
    assert to_text(graph) == to_text(parse(TEXT))


def test_a_long_chain_needs_no_recursion():
    body = "\n".join(f'%n{i + 1} = Pointwise{{"neg"}}(%n{i})' for i in range(3000))
    graph = parse(to_text(parse(f"graph $g(%n0: f32[1]) {{ {body} return %n3000 }}"))).clone()
    verify(graph)
    manager = FuncGraphManager(graph)
    manager.replace(graph.output, graph.parameters[0])
    assert len(manager.node_users) == 3
