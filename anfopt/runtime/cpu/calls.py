"""Calls of a module, of which the last may leave its spare pages for the next.

A virtual machine that has handed freed pages to its host takes a second to get a gigabyte back.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..program import Program
from . import arena
from .pages import Pool

_keepers: list[weakref.ref[Caller]] = []
"""At most one, but for a moment where threads meet."""


class Caller:
    """Runs a module's tuned program. What it keeps goes with it, or with any other work."""

    def __init__(self, program: Program, has_loops: bool) -> None:
        self._program, self._has_loops = program, has_loops
        self.kept: list[Pool] = []

    def __call__(self, args: list[Any], given: Mapping[int, torch.Tensor], keeps: bool) -> Any:
        try:
            pool = self.kept.pop()
        except IndexError:
            pool = Pool()
        drop_kept()
        if not self._has_loops:
            return self._program.run(args, given)
        try:
            with arena.calling(pool):
                result = self._program.run(args, given)
        except BaseException:
            pool.close()
            raise
        if keeps:
            tensors = (x for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            pool.rest(sum(x.nbytes for x in tensors if not x.is_contiguous()))  # they are copied
            drop_kept()
            self.kept[:] = [pool]
            _keepers.append(weakref.ref(self))
        else:
            pool.close()
        return result


def drop_kept() -> None:
    """Before work whose budget has no room for them."""
    for reference in _keepers.copy():
        if caller := reference():
            caller.kept.clear()
    _keepers.clear()
