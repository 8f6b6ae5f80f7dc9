"""Collectives that overlap compute: each starts in its place, and is waited for when first used.

At run time a state is the collectives that are still running. UpdateState only gathers them;
Depend and the end of the graph wait for them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..analysis.storage import Storage
from ..ir import AbstractState, AnfNode, CNode, callee_of
from ..ops.collectives import Collective, Pending
from ..ops.state import UpdateState


def orders_only(user: CNode, arg: AnfNode) -> bool:
    """Whether `user` needs `arg` to have started, but not its value."""
    op = user.callee
    is_state = isinstance(arg.abstract, AbstractState)
    return isinstance(op, UpdateState) or (is_state and isinstance(op, Collective))


def may_be_running(node: AnfNode) -> bool:
    op = callee_of(node)
    return isinstance(op, UpdateState) or (isinstance(op, Collective) and not op.use_calc_stream)


def starter(node: CNode, device: torch.device, storage: Storage) -> Callable[..., Any]:
    """The function for a collective. It works in place where nothing else reads its operand."""
    op = node.callee
    assert isinstance(op, Collective)
    op.members()
    spent = len(node.args) == 2 and storage.is_spent(node.args[0], node)

    def start(*args: Any) -> Any:
        pending = op.start(args[:-1], device, spent)
        return pending.take() if op.use_calc_stream else pending

    return start


class _State(list[Pending]):
    pass


def update_state(*args: Any) -> _State:
    groups = (arg if isinstance(arg, _State) else [arg] for arg in args)
    found = (item for group in groups for item in group if isinstance(item, Pending))
    return _State(dict.fromkeys(item for item in found if item.is_running))


def finished(value: Pending | _State) -> Any:
    if isinstance(value, Pending):
        return value.take()
    for pending in value:
        pending.wait()
    return None
