"""The one place where edges are edited."""

from __future__ import annotations

from collections.abc import Iterator, KeysView, Mapping
from contextlib import contextmanager

from .abstract import compatible
from .errors import IRError
from .node import AnfNode, CNode, FuncGraph, graph_of

Use = tuple[CNode, int]
"""A user, and the index of the input through which it reads a node."""


class _Users(Mapping[AnfNode, KeysView[Use]]):
    def __init__(self, uses: dict[AnfNode, dict[Use, None]]) -> None:
        self._uses = uses

    def __getitem__(self, node: AnfNode) -> KeysView[Use]:
        return self._uses[node].keys()

    def __iter__(self) -> Iterator[AnfNode]:
        return iter(self._uses)

    def __len__(self) -> int:
        return len(self._uses)


class FuncGraphManager:
    """Tracks who uses each node of a graph and of the graphs that it calls, across edits.

    `node_users[node]` is an ordered set of (user, input index), so `add(x, x)` counts twice.
    A new node joins when an edit makes it reachable and leaves with its last use; the
    parameters of a reachable graph stay.
    """

    def __init__(self, root: FuncGraph) -> None:
        self.root = root
        self._uses: dict[AnfNode, dict[Use, None]] = {}
        self._references: dict[FuncGraph, int] = {}
        self._parameters: set[AnfNode] = set()
        self._undo: list[tuple[CNode, int, AnfNode]] | None = None
        self.node_users: Mapping[AnfNode, KeysView[Use]] = _Users(self._uses)
        self._register(self._enter(root))

    @property
    def func_graphs(self) -> KeysView[FuncGraph]:
        return self._references.keys()

    def references(self, graph: FuncGraph) -> int:
        """How many nodes hold `graph`."""
        return self._references[graph]

    def users(self, node: AnfNode) -> list[CNode]:
        """The distinct calls that read `node`."""
        return list(dict.fromkeys(user for user, _ in self._uses[node]))

    def set_edge(self, user: CNode, index: int, new: AnfNode) -> None:
        """Make `new` input `index` of `user`."""
        if user not in self._uses:
            raise IRError(f"node {user.name!r} is not in the graph")
        if not 0 <= index < len(user.inputs):
            raise IRError(f"node {user.name!r} has no input {index}")
        if new is user:
            raise IRError(f"node {user.name!r} cannot be its own input")
        if self._undo is not None:
            self._undo.append((user, index, user.inputs[index]))
        self._rewire(user, index, new)

    def replace(self, old: AnfNode, new: AnfNode) -> bool:
        """Point every user of `old` at `new`, and say whether there was any.

        `new` may itself read `old`: that is how a node is wrapped.
        """
        if old not in self._uses:
            raise IRError(f"node {old.name!r} is not in the graph")
        if not compatible(old.abstract, new.abstract):
            raise IRError(f"cannot replace {old.name!r}, {old.abstract}, by {new.abstract}")
        uses = [use for use in self._uses[old] if use[0] is not new and old is not new]
        for user, index in uses:
            if user in self._uses:
                self.set_edge(user, index, new)
        return bool(uses)

    @contextmanager
    def transact(self) -> Iterator[FuncGraphManager]:
        """Undo the block's edits if it raises. Transactions nest."""
        outer = self._undo
        log = self._undo = [] if outer is None else outer
        mark = len(log)
        try:
            yield self
        except BaseException:
            while len(log) > mark:
                self._rewire(*log.pop())
            raise
        finally:
            self._undo = outer

    def _rewire(self, user: CNode, index: int, new: AnfNode) -> None:
        old = user.inputs[index]
        if old is new:
            return
        user._rewire(index, new)
        self._register([(new, (user, index))])
        self._release([(old, (user, index))])

    def _enter(self, graph: FuncGraph) -> list[tuple[AnfNode, Use | None]]:
        self._references[graph] = self._references.get(graph, 0) + 1
        if self._references[graph] > 1:
            return []
        self._parameters.update(graph.parameters)
        return [(node, None) for node in (graph.return_node, *graph.parameters)]

    def _leave(self, graph: FuncGraph) -> list[tuple[AnfNode, Use | None]]:
        self._references[graph] -= 1
        if self._references[graph]:
            return []
        del self._references[graph]
        self._parameters.difference_update(graph.parameters)
        return [(node, None) for node in (graph.return_node, *graph.parameters)]

    def _register(self, edges: list[tuple[AnfNode, Use | None]]) -> None:
        while edges:
            node, use = edges.pop()
            if node not in self._uses:
                self._uses[node] = {}
                if isinstance(node, CNode):
                    edges += reversed([(arg, (node, i)) for i, arg in enumerate(node.inputs)])
                elif graph := graph_of(node):
                    edges += self._enter(graph)
            if use is not None:
                self._uses[node][use] = None

    def _release(self, edges: list[tuple[AnfNode, Use | None]]) -> None:
        while edges:
            node, use = edges.pop()
            if use is not None:
                del self._uses[node][use]
            if self._uses[node] or node in self._parameters:
                continue
            del self._uses[node]
            if isinstance(node, CNode):
                edges += [(arg, (node, i)) for i, arg in enumerate(node.inputs)]
            elif graph := graph_of(node):
                edges += self._leave(graph)
