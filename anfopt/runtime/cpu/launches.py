"""Makes the native kernels that were picked, from the pieces that their operands lie in."""

from __future__ import annotations

from ...analysis.storage import Storage
from ...ir import CNode
from ...ops import Concat
from .native import layers
from .native.launch import Launch
from .native.library import library
from .picking import Picker
from .pieces import dissolved, is_move, pieces_of


def launches(picker: Picker, storage: Storage) -> dict[CNode, Launch | None]:
    """Also None for the slices and concatenations that are read through, and a native copy for
    those that must be made of such pieces, or with their channels innermost."""
    if not picker.native or not (found := library()):
        return {}
    moves = {n for n in picker.nodes if is_move(n) and all(map(layers.suits, (n, *n.args)))}
    joins = {n for n in moves & picker.inner_channels if isinstance(n.callee, Concat)}
    readers = {node: last for last, native in picker.native.items() for node in native.chain}
    through = dissolved(storage, moves, readers, joins)
    made: dict[CNode, Launch | None] = dict.fromkeys(through)
    for node, (_, operands, make) in picker.native.items():
        made[node] = make([pieces_of(operand, through) for operand in operands])
    for node in moves - through:
        if node in joins or not through.isdisjoint(node.args):
            made[node] = layers.joining(found, pieces_of(node, through, opened=True))
    return made
