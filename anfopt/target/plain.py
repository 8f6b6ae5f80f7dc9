"""The mark of a graph that is planned for stock torch."""

from __future__ import annotations

from ..ir import FuncGraph

_KEY = "runtime"


def mark_for_plain(graph: FuncGraph) -> None:
    graph.attrs = {**graph.attrs, _KEY: "plain"}


def is_for_plain(graph: FuncGraph) -> bool:
    """Whether its `.pt2` is written to take the least memory, rather than to be traced again."""
    return bool(graph.attrs.get(_KEY) == "plain")
