"""Which nodes the names, globs and regions of a strategy pick."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Container, Iterable

from anfopt.editor import called_by
from anfopt.errors import StrategyError
from anfopt.ir import CNode, FuncGraph, MakeTuple
from anfopt.ir.origins import names_of
from anfopt.ops import ConvBase, Loop, node_type
from anfopt.signature.model import shape_flags
from anfopt.strategy.model import RegionStrategy, Strategy
from anfopt.support.suggest import did_you_mean


def open_cnodes(graph: FuncGraph, closed: Container[CNode] = ()) -> list[CNode]:
    """All calls, less the `closed` ones and what lies inside those or inside loops."""
    nodes, graphs, seen = [], [graph], {graph}
    while graphs:
        for node in graphs.pop().cnodes():
            if node not in closed and not isinstance(node.callee, Loop):
                nodes.append(node)
                for called in called_by(node):
                    if called not in seen:
                        seen.add(called)
                        graphs.append(called)
    return nodes


def open_entries(graph: FuncGraph, strategy: Strategy) -> dict[CNode, RegionStrategy]:
    """The convolutions that `nodes` and `ops` cut along an axis whose extent is not fixed, each as
    a region of its own: only a loop can make a number of parts that is not known."""
    keys, owners = governing_keys(graph, strategy), region_owners(graph, strategy)
    found = {}
    for node in graph.cnodes():
        if not isinstance(op := node.callee, ConvBase) or node in owners or node.is_split:
            continue
        key = keys.get((*names_of(node), node.name)[0])
        entry = strategy.ops.get(node_type(node)) if key is None else strategy.nodes[key]
        if entry is not None:
            axes, tile = op.named_axes(node.tensor), dict(entry.tile)
            cut = [axes.get(label) for label in tile or [entry.axis]]
            extents = [node.tensor.dims[axis] for axis in cut if axis is not None]
            if len(extents) == len(cut) and not all(isinstance(n, int) for n in extents):
                found[node] = RegionStrategy(
                    axis=None if tile else entry.axis,
                    ratio=entry.ratio,
                    tile=tile,
                    halo="recompute",
                    place=entry.place,
                )
    return found


def origin_names(graph: FuncGraph) -> list[str]:
    """Every name that a strategy may use, those in called graphs and loop steps included."""
    return list(dict.fromkeys(name for node in graph.all_cnodes() for name in names_of(node)))


def matching_names(pattern: str, names: Iterable[str], place: str) -> set[str]:
    """The name that equals `pattern`, else those that it matches as a glob; never none."""
    names = dict.fromkeys(names)
    if pattern in names:
        return {pattern}
    if found := set(filter(re.compile(fnmatch.translate(pattern)).match, names)):
        return found
    if any(name.startswith(f"{pattern}.") for name in names):
        hint = f"; did you mean {pattern + '.*'!r}?"
    else:
        hint = did_you_mean(pattern, names, cutoff=0)
    raise StrategyError(f"{place}: no node matches {pattern!r}{hint}")


def matching(pattern: str, nodes: Iterable[CNode], place: str) -> list[CNode]:
    """The nodes that a name or glob picks; a call stands for all that is inside it.

    Raises StrategyError, with the nearest name, if there is none.
    """
    return _matching_any([pattern], _names_by_node(nodes), place)


def region_nodes(graph: FuncGraph, region: RegionStrategy) -> list[CNode]:
    """The nodes on the paths from a `from` match to a `to` match, in execution order."""
    order = graph.cnodes()
    names = _names_by_node(order)
    after = set(_matching_any(region.first, names, region.place) if region.first else order)
    before = set(_matching_any(region.last, names, region.place) if region.last else order)
    for node in order:
        if not after.isdisjoint(node.args):
            after.add(node)
    for node in reversed(order):
        if node in before:
            before.update(arg for arg in node.args if isinstance(arg, CNode))
    inside = after & before
    if region.first and region.last and not inside:
        first, last = (", ".join(map(repr, ends)) for ends in (region.first, region.last))
        raise StrategyError(f"{region.place}: no path leads from {first} to {last}")
    return [node for node in order if node in inside and not isinstance(node.callee, MakeTuple)]


def region_owners(graph: FuncGraph, strategy: Strategy | None) -> dict[CNode, RegionStrategy]:
    """The region that each node lies in, if any, but for one that takes the rest.

    Raises StrategyError where regions overlap.
    """
    owners: dict[CNode, RegionStrategy] = {}
    for region in strategy.regions if strategy else ():
        for node in () if region.takes_the_rest else region_nodes(graph, region):
            if node in owners and names_of(node):
                raise StrategyError(
                    f"{region.place}: this region overlaps the one at {owners[node].place}: "
                    f"both hold {names_of(node)[0]!r}"
                )
            owners[node] = region
    return owners


def check_strategy(graph: FuncGraph, strategy: Strategy) -> None:
    """Raise StrategyError, naming the entry, unless the strategy suits this model."""
    owners = region_owners(graph, strategy)
    claimed = {name: owners[n] for n, names in _names_by_node(owners).items() for name in names}
    carriers: dict[str, list[CNode]] = {}
    for node in graph.all_cnodes():
        for name in names_of(node):
            carriers.setdefault(name, []).append(node)
    convolutions = {
        name: None for name, nodes in carriers.items() if any(_convolves(n, name) for n in nodes)
    }
    for pattern, entry in strategy.nodes.items():
        place = strategy.place_of(pattern)
        if pattern not in carriers:
            matching_names(pattern, carriers, place)
        elif pattern in claimed:
            raise StrategyError(
                f"{place}: node {pattern!r} lies inside the region at {claimed[pattern].place}; "
                "remove this entry or narrow the region"
            )
        elif entry is not None and pattern not in convolutions:
            node = carriers[pattern][0]
            own = names_of(node)[0]
            kind = f"of type {node_type(node)}" if own == pattern else f"folded into {own!r}"
            raise StrategyError(
                f"{place}: node {pattern!r} is {kind}; `nodes` splits convolutions, `regions` "
                f"other operators{did_you_mean(pattern, convolutions)}"
            )


def governing_keys(graph: FuncGraph, strategy: Strategy) -> dict[str, str]:
    """The key of `nodes` that governs each name: the name itself, else the first glob."""
    names = dict.fromkeys(origin_names(graph))
    keys = {key: key for key in strategy.nodes if key in names}
    for glob in [key for key in strategy.nodes if key not in names]:
        keys = dict.fromkeys(matching_names(glob, names, strategy.place_of(glob)), glob) | keys
    return keys


def unfixed_shape_hint(graph: FuncGraph) -> str:
    """A clause that names the `--shape` flags which would fix the extents of the inputs."""
    if not (flags := shape_flags(graph)):
        return "it depends on the input's values, so --shape cannot fix it"
    return f"pass {flags}, with a size for each ?"


def _convolves(node: CNode, name: str) -> bool:
    """Whether `node` is the convolution of that name, or a loop that may have absorbed it."""
    callee = node.callee
    return isinstance(callee, Loop) or (isinstance(callee, ConvBase) and names_of(node)[0] == name)


def _names_by_node(nodes: Iterable[CNode]) -> dict[CNode, list[str]]:
    inner: dict[FuncGraph, list[str]] = {}
    names = {node: list(names_of(node)) for node in nodes}
    for node, found in names.items():
        for called in called_by(node):
            if called not in inner:
                inner[called] = origin_names(called)
            found += inner[called]
    return names


def _matching_any(
    patterns: Iterable[str], names: dict[CNode, list[str]], place: str
) -> list[CNode]:
    known = [name for found in names.values() for name in found]
    picked = {name for pattern in patterns for name in matching_names(pattern, known, place)}
    return [node for node, found in names.items() if not picked.isdisjoint(found)]
