"""Origin names: what `show` prints and what strategies match."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable

from ...ir import CNode, FuncGraph, Shares
from ...ops import ConvBase, Foreign, Op, Pad, Pointwise
from ...support.names import Names

_LABELS = {"BatchNorm": "batch_norm", "MakeTuple": "tuple", "TupleGetItem": "getitem"}


def label(node: CNode) -> str:
    """A word for the operator: "conv2d", "add", "softmax"."""
    op = node.callee
    if isinstance(op, Foreign):
        return op.base_name.strip("_")
    if isinstance(op, Pointwise):
        return "prelu" if op.fn == "_prelu_kernel" else op.fn
    return (
        _LABELS.get(node.type_name) or re.sub("(?<=[a-z])([A-Z])", r"_\1", node.type_name).lower()
    )


def calls(root: FuncGraph) -> list[CNode]:
    """The calls of all graphs, in the order in which they were made."""
    return sorted(root.all_cnodes(), key=lambda n: n.serial)


def module_paths(root: FuncGraph) -> set[str]:
    """The modules of a decoded graph that call other modules, the root among them."""
    paths = {node.origins[0] for node in calls(root) if node.origins}
    parts = [path.split(".") for path in paths if "parametrizations" not in path]
    return {"", *(".".join(words[:i]) for words in parts for i in range(len(words)))}


def _rank(node: CNode) -> tuple[bool, bool, int]:
    """The main operator of a module is its convolution, else the last of those that compute."""
    op = node.callee
    computes = isinstance(op, Op) and op.shares is Shares.NONE and not isinstance(op, Pad)
    return isinstance(op, ConvBase), computes, node.serial


def name_origins(root: FuncGraph, containers: set[str]) -> None:
    """Replace the module path that each call has as its origin by a name of its own."""
    nodes = calls(root)
    scopes: dict[tuple[str, str], list[CNode]] = {}
    for node in nodes:
        if node.origins and node.origins[0] not in containers:
            scopes.setdefault((node.origins[0], node.name), []).append(node)
    main = {max(members, key=_rank) for members in scopes.values()}
    wishes = {
        node: node.origins[0]
        if node in main
        else ".".join(filter(None, (*node.origins, label(node))))
        for node in nodes
    }
    grant([(n, wishes[n]) for n in sorted(nodes, key=lambda node: node not in main)], set())


def name_additions(root: FuncGraph, before: FuncGraph) -> None:
    """Tell apart the calls that have come to share an origin which one call had `before`."""
    counts = collections.Counter(node.origins for node in calls(before))
    groups: dict[tuple[str, ...], list[CNode]] = {}
    for node in calls(root):
        if node.origins and counts[node.origins] == 1:
            groups.setdefault(node.origins, []).append(node)
    wishes = []
    for origins, members in groups.items():
        main = max(members, key=_rank)
        wishes += [(node, f"{origins[0]}.{label(node)}") for node in members if node is not main]
    grant(wishes, {name for origins in counts for name in origins})


def grant(wishes: Iterable[tuple[CNode, str]], taken: set[str]) -> None:
    """Give each call the name it wishes for, with "@2", "@3"... where that is taken."""
    names = Names(taken, mark="@", first=2)
    for node, wish in wishes:
        node.name = names.new(wish)
        node.origins = (node.name,)
