"""Removes a concat whose result is only split again."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable
from typing import ClassVar, cast

import attrs

from anfopt.editor import Editor
from anfopt.ir import AnfNode, CNode, FuncGraphManager
from anfopt.ir.origins import names_of
from anfopt.ops import Concat, Slice
from anfopt.passbase import Pass, PassContext, register_pass

from .operator_info import sliced
from .selection import open_cnodes, region_owners


@register_pass
@attrs.frozen
class EliminateConcatSplit(Pass):
    """Let the slices of a concat read its operands, so that the whole is never built."""

    name: ClassVar[str] = "eliminate_concat_split"

    def run(self, manager: FuncGraphManager, context: PassContext) -> bool:
        changed = False
        # A region may be bounded by the name of a source's concat, which must then stay.
        owned = region_owners(manager.root, context.strategy)
        kept = {node for node in owned if not node.is_split}
        pending: list[AnfNode] = list(open_cnodes(manager.root))
        editor = Editor(manager)
        editor.enter(manager.root)
        while pending:
            node = pending.pop()
            if isinstance(node, CNode) and node not in kept and _is_only_sliced(manager, node):
                self.note(context, node.name, "removed", "its slices read its operands instead")
                pending += [*node.args, *_bypass(manager, node, editor.is_exposed)]
                changed = True
        return changed


def _is_only_sliced(manager: FuncGraphManager, node: CNode) -> bool:
    op = node.callee
    return (
        isinstance(op, Concat)
        and node in manager.node_users
        and len(node.args) > 1  # one operand is a copy, made on purpose
        and all(isinstance(arg.tensor.dims[op.axis], int) for arg in node.args)
        and all(
            isinstance(cut := user.callee, Slice) and (cut.axis, cut.step) == (op.axis, 1)
            for user, _ in manager.node_users[node]
        )
    )


def _bypass(
    manager: FuncGraphManager, concat: CNode, is_exposed: Callable[[AnfNode], bool]
) -> list[AnfNode]:
    """Replace each slice by the rows of the operands under it; return the replacements.

    A slice that the caller gets stays a copy, since the operand may be an input or another output.
    """
    axis, operands = cast(Concat, concat.callee).axis, concat.args
    starts = [0, *itertools.accumulate(cast(int, arg.tensor.dims[axis]) for arg in operands)]
    made: dict[tuple[Slice, str | None, bool], AnfNode] = {}
    for user in manager.users(concat):
        cut = cast(Slice, user.callee)
        readers = {reader.device for reader in manager.users(user)}
        device = readers.pop() if len(readers) == 1 else user.device
        key = cut, device, is_exposed(user)
        if key not in made:
            first = bisect.bisect_right(starts, cut.start) - 1
            rows = []
            for i in range(first, bisect.bisect_left(starts, cut.stop)):
                lo, hi = max(cut.start, starts[i]), min(cut.stop, starts[i + 1])
                if lo < hi:
                    lo, hi = lo - starts[i], hi - starts[i]
                    rows.append(
                        sliced(operands[i], axis, lo, hi, user.name, user.origins, user.is_split)
                    )
            if len(rows) > 1 or is_exposed(user):
                joined = user.like(Concat(axis), rows, user.abstract)
                joined.device = device
                rows = [joined]
            made[key] = rows[0]
        _bequeath(manager, user, [concat, user], made[key])
        manager.replace(user, made[key])
    return list(made.values())


def _bequeath(manager: FuncGraphManager, cut: CNode, gone: list[CNode], new: AnfNode) -> None:
    """Keep the names of the source's nodes that go: a strategy may use them."""
    names = [name for node in gone if not node.is_split for name in names_of(node)]
    fresh = isinstance(new, CNode) and new not in manager.node_users
    heir = cast(CNode, new) if fresh else manager.users(cut)[0]
    if names:
        heir.origins = tuple(dict.fromkeys((*(names_of(heir) or [heir.name]), *names)))
