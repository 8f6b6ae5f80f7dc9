"""What a node is called in a strategy, and whether a split made it."""

from __future__ import annotations

from .node import CNode

SPLIT_MARK = "_parallel"
"""Part of the name of every node that a split has made."""


def is_split(node: CNode) -> bool:
    """Whether a split made this node. A source's own name may contain the mark too."""
    own = node.origins[0] if node.origins else ""
    return node.name.count(SPLIT_MARK) > (own.count(SPLIT_MARK) if own in node.name else 0)


def names_of(node: CNode) -> tuple[str, ...]:
    """What a strategy may call the node: its origins or, in a hand-built graph, its name."""
    if node.origins or node.name == node.type_name or is_split(node):
        return node.origins
    return (node.name,)
