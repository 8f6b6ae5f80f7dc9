"""The nodes that a kernel may compute along with its own, and what it asks about them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ...ir import AnfNode, CNode, ValueNode
from ...ops import Loop, Pointwise
from ...target import CPU
from ..device import Scope
from .pieces import is_move, overwrites

_LONGEST_CHAIN = 10
"""Attention, with a scale, a bias, masks and the reshapes between them, is the longest."""

_LONGEST_WAIT = 32
"""A kernel is put off by at most this many nodes, to be fused with its user."""

_SLIGHT = 1 << 20
"""The bytes that it may hold meanwhile, beyond those predicted for its result."""


class Chains:
    """`free` has those of `nodes` that no kernel has taken."""

    def __init__(self, nodes: Sequence[CNode], scope: Scope) -> None:
        self.free = set(nodes)
        self._storage, self._weights = scope.storage, scope.weights
        self._position = {node: i for i, node in enumerate(scope.storage.order)}

    def of(self, node: CNode, earlier: Sequence[CNode] = ()) -> list[CNode]:
        """A node, and the sole users after it that it could wait for, with its kernel's `earlier`
        nodes."""
        chain = [node]
        while len(chain) < _LONGEST_CHAIN:
            user, *others = self._storage.users[chain[-1]]
            if others or user not in self.free or not self._can_wait([*earlier, *chain], user):
                break
            chain.append(user)
        return chain

    def joined(self, nodes: Collection[CNode]) -> list[CNode]:
        """These nodes in order, if one kernel can compute them where the last stands: nothing else
        reads the others, and their operands are still intact. Otherwise none."""
        if not self.free.issuperset(nodes):
            return []
        chain = sorted(nodes, key=self._position.__getitem__)
        if any(user not in nodes for node in chain[:-1] for user in self._storage.users[node]):
            return []
        read = {arg for node in nodes for arg in node.args}
        between = self._storage.order[self._position[chain[0]] : self._position[chain[-1]]]
        return chain if all(self._spares(n, read) for n in between if n not in nodes) else []

    def _spares(self, node: CNode, read: set[AnfNode]) -> bool:
        is_loop = isinstance(node.callee, Loop)
        return not is_loop and read.isdisjoint(overwrites(self._storage, node))

    def _can_wait(self, chain: Sequence[CNode], user: CNode) -> bool:
        """Whether the operands of `chain` are still intact when `user` runs, and can be held until
        then in the memory that is predicted for its result."""
        read = {arg for node in chain for arg in node.args}  # no buffer with a view is overwritten
        first, end = self._position[chain[-1]] + 1, self._position[user]
        if end - first > _LONGEST_WAIT:
            return False
        held = sum(a.abstract.nbytes for a in read - {*chain} if not self._weights.is_constant(a))
        lean = held <= CPU.cost.footprint(chain[-1].abstract.nbytes) + _SLIGHT
        between = self._storage.order[first:end]
        return all((lean or is_move(node)) and self._spares(node, read) for node in between)


def added_to(operand: AnfNode, node: CNode) -> tuple[AnfNode, ...]:
    """The tensor of the same shape that `node` adds to `operand`, if that is what it does."""
    others = tuple(arg for arg in node.args if arg is not operand)
    alike = [arg.abstract for arg in others] == [operand.abstract]
    return others if alike and node.callee == Pointwise("add") else ()


def scalars_of(node: CNode, operand: AnfNode) -> list[float] | None:
    """The other arguments of a call that takes `operand` and then only numbers."""
    first, *rest = node.args
    values = [arg.value if isinstance(arg, ValueNode) else None for arg in rest]
    scalars = [float(value) for value in values if isinstance(value, int | float)]
    fits = first is operand and node.abstract == operand.abstract and len(scalars) == len(rest)
    return scalars if fits else None
