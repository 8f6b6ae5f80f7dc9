"""Finds the nodes that can share a kernel.

Nodes get levels that rise along every edge that cannot be fused, and only nodes of one level are
joined. So no path leaves a group and comes back, and the search takes linear time.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence

from anfopt.ir import AnfNode, CNode
from anfopt.ops.composite import as_sum, is_sum

MAX_NODES = 64
"""A longer kernel is slow to compile, and runs out of registers."""


class _Sets:
    def __init__(self) -> None:
        self._parents: dict[CNode, CNode] = {}

    def find(self, node: CNode) -> CNode:
        while (parent := self._parents.get(node, node)) is not node:
            self._parents[node] = self._parents.get(parent, parent)
            node = self._parents[node]
        return node

    def join(self, a: CNode, b: CNode) -> None:
        self._parents[self.find(a)] = self.find(b)


def groups(
    order: Sequence[CNode], kinds: Mapping[CNode, tuple[Hashable, ...]]
) -> list[list[CNode]]:
    """Groups of the nodes in `kinds`, each of one kind and in execution order.

    A kind starts with the shape that the node iterates over.
    """
    edges = [
        (arg, node, node in kinds and kinds.get(arg) == kinds[node] and not is_sum(arg))
        for node in order
        for arg in node.args
        if isinstance(arg, CNode)
    ]
    # First as late as can be, which puts each producer with its consumer.
    sets, depth = _Sets(), dict.fromkeys(order, 0)
    for arg, node, fusible in reversed(edges):
        depth[arg] = max(depth[arg], depth[node] + (not fusible))
    for arg, node, fusible in edges:
        if fusible and depth[arg] == depth[node]:
            sets.join(arg, node)

    # Then those sets as early as can be, which brings together the readers of one value.
    between = [(sets.find(arg), sets.find(node), fusible) for arg, node, fusible in edges]
    level = dict.fromkeys(order, 0)
    for arg, node, fusible in sorted(between, key=lambda edge: -depth[edge[1]]):
        level[node] = max(level[node], level[arg] + (not fusible))
    level = {node: level[sets.find(node)] for node in order}
    for arg, node, fusible in edges:
        if fusible and level[arg] == level[node]:
            sets.join(arg, node)
    readers: dict[Hashable, CNode] = {}
    for node, kind in kinds.items():
        for operand in _spanning(node.args, kind[0]):
            sets.join(node, readers.setdefault((operand, kind, level[node]), node))

    # Nothing in a group reads its sums, so those over other axes can leave it.
    axes: dict[CNode, tuple[int, ...]] = {}
    found: dict[Hashable, list[CNode]] = {}
    for node in kinds:
        root = sets.find(node)
        own = as_sum(node).axes if is_sum(node) else None
        leaves = own is not None and axes.setdefault(root, own) != own
        found.setdefault((root, own if leaves else None), []).append(node)
    return [
        group[start : start + MAX_NODES]
        for group in found.values()
        for start in range(0, len(group), MAX_NODES)
    ]


def _spanning(operands: Iterable[AnfNode], shape: object) -> list[AnfNode]:
    return [each for each in operands if getattr(each.abstract, "shape", None) == shape]
