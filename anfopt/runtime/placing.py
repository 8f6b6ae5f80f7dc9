"""Gives the results of a step's native kernels their places in the loop's memory."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from ..ir import AnfNode, CNode, TupleGetItem
from ..storage import Storage, allocates
from . import arena
from .fusing import Call
from .native.call import NativeCall


def place_strips(calls: Mapping[CNode, Call], storage: Storage) -> int:
    """`calls` run one after the other. Returns the bytes that the step needs of the block."""
    ends: dict[AnfNode, int] = dict.fromkeys(storage.outputs, len(calls))
    lives: dict[NativeCall, tuple[int, int, int]] = {}
    for position, (node, (function, args)) in reversed(list(enumerate(calls.items()))):
        end = ends.get(node, position)
        if not isinstance(function, NativeCall):
            own = allocates(node) and not isinstance(node.callee, TupleGetItem)
            spent = storage.overwritten(node)
            shared = args if not own else () if spent is None else (node.args[spent],)
            ends.update((arg, max(end, ends.get(arg, 0))) for arg in shared)
        elif end < len(calls):
            lives[function] = position, end, function.nbytes
        else:
            function.allocate = arena.lasting
        ends.update((arg, max(position, ends.get(arg, 0))) for arg in args)
    offsets, total = arena.lay_out(lives)
    for function, offset in offsets.items():
        function.allocate = functools.partial(arena.placed, offset)
    return total
