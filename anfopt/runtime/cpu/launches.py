"""Makes the native kernels that were picked, from the pieces that their operands lie in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set

from ...analysis.storage import Storage
from ...ir import AnfNode, CNode, Parameter
from ...ops import Border, Concat, Reshape
from .native import copies, layers
from .native.launch import Launch
from .native.library import Library
from .picking import Picker
from .pieces import dissolved, in_order, is_move, pieces_of, with_channels
from .views import View, view_of

Made = dict[CNode, Launch | None]


def launches(picker: Picker, storage: Storage) -> Made:
    """Also None for the slices, concatenations and views that are read through, and a native copy
    for those that must be made of such pieces, or with their channels innermost."""
    if not (picker.native or picker.inner) or not (found := picker.library()):
        return {}
    moves = {n for n in picker.nodes if is_move(n) and all(map(layers.suits, (n, *n.args)))}
    joins = {n for n in moves if n in picker.inner and isinstance(n.callee, Concat | Border)}
    taken = {node: last for last, native in picker.native.items() for node in native.chain}
    readers = {node: last for node, last in taken.items() if picker.native[last].operands}
    through = dissolved(storage, moves, readers, joins)
    made: Made = dict.fromkeys(through)
    for node, (_, operands, make, order) in picker.native.items():
        given = [pieces_of(*operand, through) for operand in operands]
        if len(given) > 1:  # the second is an epilogue's
            given[1] = given[1].broadcast(in_order(node.tensor.sizes, order))
        made[node] = launch = make(given)
        launch.result = launch.result.for_node(order)
    for node in moves - through:
        if node in joins or not through.isdisjoint(node.args):
            made[node] = _joining(node, picker.inner.get(node, 1), through, found)
    free = [node for node in picker.nodes if node not in picker.kernels and node not in made]
    views = _views(free, made, found)
    for launch in filter(None, made.values()):
        launch.read_through(views)
    for node in reversed(free):
        if node in views and all(user in made or user in taken for user in storage.users[node]):
            made.setdefault(node, None)
    return made


def _joining(node: CNode, channels: int, through: Set[AnfNode], found: Library) -> Launch:
    order = with_channels(channels, node.tensor.rank)
    launch = layers.joining(found, pieces_of(node, order, through, opened=True))
    launch.result = launch.result.for_node(order)
    return launch


def _views(free: Sequence[CNode], made: Made, found: Library) -> Mapping[AnfNode, View]:
    """The results of launches, and those of the `free` nodes that lie in them. A reshape of such a
    value that is no view gets a native copy in `made`."""
    views: dict[AnfNode, View] = {n: View(n, 0, k.result.strides) for n, k in made.items() if k}
    for node in free:
        if not node.args or node.args[0] not in views or not layers.is_plain(node):
            continue
        if view := view_of(node, views[node.args[0]]):
            views[node] = view
        elif isinstance(node.callee, Reshape) and (launch := _reshaping(node, views, found)):
            made[node], views[node] = launch, View(node, 0, launch.result.strides)
    return views


def _reshaping(node: CNode, views: dict[AnfNode, View], found: Library) -> Launch | None:
    (x,) = node.args
    memory = Parameter("memory", x.abstract)  # stands for where the operand starts
    views[memory] = views[x]
    return copies.reshaping(found, memory, views[x].strides, node.tensor.sizes)
