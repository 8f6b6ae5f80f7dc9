"""What a node is called in a strategy, and after a split."""

from __future__ import annotations

from .node import CNode

SPLIT_MARK = "_parallel"
"""What a split adds to the names of its nodes, for those who read them."""


def unmarked(name: str) -> str:
    """From the name of a loop or of its result, that of the node which the strips end at."""
    return name.removeprefix("Loop_").removesuffix(SPLIT_MARK)


def names_of(node: CNode) -> tuple[str, ...]:
    """What a strategy may call the node: its origins or, in a hand-built graph, its name."""
    if node.origins or node.name == node.type_name or node.is_split:
        return node.origins
    return (node.name,)
