"""Replacing a node without losing a name, an effect, a placement or a split."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .analysis.storage import shared
from .ir import (
    Abstract,
    AbstractTensor,
    AnfNode,
    CNode,
    FuncGraph,
    FuncGraphManager,
    Parameter,
    Return,
    compatible,
    graph_of,
)
from .ir.origins import names_of
from .ops import ConvBase, Loop
from .ops.composite import COMPOSITE_TYPE
from .support.walks import reached

__all__ = ["Editor", "is_pure"]


class Edit(NamedTuple):
    """The calls that a replacement `added`, producers first, and the old ones it `touched`."""

    added: list[CNode]
    touched: list[CNode]


def called_by(node: CNode) -> list[FuncGraph]:
    return [graph for arg in node.inputs if (graph := graph_of(arg))]


def is_pure(node: CNode) -> bool:
    """Whether the operands alone decide the result, and computing it has no effect."""
    return all(getattr(n.callee, "is_pure", True) for n in _with_insides([node]))


def _with_insides(nodes: Sequence[CNode]) -> list[CNode]:
    graphs = {g: None for node in nodes for called in called_by(node) for g in called.graphs()}
    return [*nodes, *(node for graph in graphs for node in graph.cnodes())]


class Editor:
    """Makes the replacements that keep the promises of a graph, and refuses the others.

    Call `enter` before editing a graph and `leave` afterwards.
    """

    def __init__(self, manager: FuncGraphManager) -> None:
        self.manager = manager
        self._exposed: dict[AnfNode, None] = {}
        self._inherited: dict[CNode, list[Any]] = {}

    def open_graphs(self) -> list[FuncGraph]:
        """The graphs that may be edited, callees first: all but composites and a split's own."""
        graphs, opened = self.manager.root.graphs(), {self.manager.root}
        for graph in reversed(graphs):
            for node in graph.cnodes() if graph in opened and len(graphs) > 1 else ():
                if not isinstance(node.callee, Loop) and not node.is_split:
                    opened.update(called_by(node))
        return [graph for graph in graphs if graph in opened and COMPOSITE_TYPE not in graph.attrs]

    def is_frozen(self, node: CNode) -> bool:
        """Whether a split made this node or one of its operands."""
        return any(
            isinstance(each, CNode) and (each.is_split or isinstance(each.callee, Loop))
            for each in (node, *node.args)
        )

    def is_exposed(self, node: AnfNode) -> bool:
        """Whether an output of the graph may share its memory."""
        return node in self._exposed

    def permits(self, gone: CNode, heir: CNode) -> bool:
        """Whether `heir` may stand for `gone` from now on."""
        return gone.device in (None, heir.device) and not gone.is_split

    def succeed(self, gone: CNode, heir: CNode) -> None:
        """Told of each call that has gone, and of the one that stands for it."""

    def place(self, added: CNode, like: CNode) -> None:
        """Told of each new call, and of the old one whose place it takes."""

    def enter(self, graph: FuncGraph) -> None:
        self._exposed = reached(graph.output, shared)

    def leave(self) -> None:
        """Write the inherited names. They wait in nested lists, so a long chain stays linear."""
        for heir, inherited in self._inherited.items():
            own = names_of(heir) or ((heir.name,) if isinstance(heir.callee, ConvBase) else ())
            names: dict[str, None] = {}
            stack = [inherited]
            while stack:
                item = stack.pop()
                if isinstance(item, str):
                    names[item] = None
                else:
                    stack += reversed(item)
            if names:
                heir.origins = tuple(dict.fromkeys((*own, *names)))
        self._inherited.clear()

    def replace(self, old: CNode, new: AnfNode, *, also: Sequence[CNode] = ()) -> Edit | None:
        """Point the users of `old` at `new`, which inherits the names of all that goes.

        Where `new` is no call, a user inherits them. `also` are calls that `new` stands for
        although they stay for now. Returns None, having done nothing, if it is not safe.
        """
        users = self.manager.node_users
        if new is old or not compatible(old.abstract, new.abstract):
            return None
        read = reached(new, lambda n: n.args if isinstance(n, CNode) and n not in users else ())
        added = [node for node in read if isinstance(node, CNode) and node not in users]
        gone, relieved = self._going(old, read)
        before, after = _with_insides(gone), _with_insides(added)
        if _effects(before[1:]) > _effects(after):
            return None
        readers = self.manager.users(old)
        kept = {name for node in after for name in names_of(node)}
        inner = [node for node in before[len(gone) :] if not kept.issuperset(names_of(node))]
        heir = self._heir(new, [*gone, *inner], added, readers)
        exposed = self._exposed_by(old, new)
        abstract = _sharpened(new.abstract, old.abstract)
        if heir is None or exposed is None:
            return None
        if isinstance(new, CNode):
            new.abstract = abstract
        elif abstract != new.abstract:  # a user may need what only `old` knows of the shape
            return None

        self.manager.replace(old, new)
        self._exposed |= exposed
        holder = new if isinstance(new, CNode) else heir
        names: list[Any] = []
        for node in (*reversed(gone), *also, *inner):
            own = [name for name in names_of(node) if name not in kept]
            names += own, (self._inherited.get if node in also else self._inherited.pop)(node, ())
        if isinstance(holder.callee, Return):
            return Edit(added, [])
        self._inherited.setdefault(holder, []).append(names)
        for node in (*gone, *also):
            self.succeed(node, holder)
        for node in added:
            self.place(node, heir)
        sole = [
            user for node in relieved if len(users.get(node, ())) == 1 for user, _ in users[node]
        ]
        return Edit(added, [*readers, *sole])

    def _going(self, old: CNode, read: dict[AnfNode, None]) -> tuple[list[CNode], list[AnfNode]]:
        """The calls that lose their last use with `old`, and the other nodes that lose one."""
        gone, lost = [old], Counter[AnfNode]()
        for node in gone:
            for arg in node.args:
                lost[arg] += 1
                unused = lost[arg] == len(self.manager.node_users[arg]) and arg not in read
                if unused and isinstance(arg, CNode):
                    gone.append(arg)
        return gone, list(lost)

    def _heir(
        self, new: AnfNode, gone: list[CNode], added: list[CNode], readers: list[CNode]
    ) -> CNode | None:
        """The present call whose place the names of all that goes will have."""
        if not isinstance(new, CNode):
            named = any(names_of(node) or self._inherited.get(node) for node in gone)
            options = [r for r in readers if not (named and isinstance(r.callee, Return))]
        elif added:
            options = [next((n for n in gone if n.name == new.name), gone[0])]
        else:
            options = [new]
        return next((h for h in options if all(n is h or self.permits(n, h) for n in gone)), None)

    def _exposed_by(self, old: AnfNode, new: AnfNode) -> dict[AnfNode, None] | None:
        """What outputs will share memory with; None if one would newly share it with an input,
        a weight or another output, which a caller who writes to it would notice."""
        if old not in self._exposed:
            return {}
        shares = reached(new, lambda node: () if node in self._exposed else shared(node))
        taken = {n for n in shares if n in self._exposed or isinstance(n, Parameter)}
        if isinstance(old, CNode) and called_by(old):  # the weights that it returns are exposed
            taken = {n for n in taken if not isinstance(n, Parameter) or n.default is None}
        if taken and not taken <= reached(old, lambda n: () if n in taken else shared(n)).keys():
            return None
        return shares


def _effects(nodes: Iterable[CNode]) -> int:
    """How many of the calls are impure themselves, rather than through a graph that they call."""
    return sum(not getattr(n.callee, "is_pure", True) and not called_by(n) for n in nodes)


def _sharpened(own: Abstract, other: Abstract) -> Abstract:
    """`own`, with the rank and the fixed extents that only `other` knows."""
    if not isinstance(own, AbstractTensor) or not isinstance(other, AbstractTensor):
        return own
    if own.shape is None or other.shape is None:
        return other if own.shape is None else own
    pairs = zip(own.shape, other.shape, strict=True)
    return AbstractTensor(own.dtype, tuple(m if isinstance(m, int) else n for n, m in pairs))
