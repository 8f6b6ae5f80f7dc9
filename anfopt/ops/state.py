"""State edges: the tokens that put effects in order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from ..ir import Abstract, AbstractState, AnfNode, CNode, Depend
from .base import Inputs, Op, require


class StateOp(Op):
    """An operator on a chain of effects. No pass drops, merges or folds it."""

    __slots__ = ()

    @property
    def has_effect(self) -> bool:
        return True


@attrs.frozen
class InitialState(StateOp):
    """The state before any effect."""

    def infer(self, inputs: Inputs) -> Abstract:
        require(not inputs, "takes no operands")
        return AbstractState()

    def lower(self, *args: Any) -> Any:
        return None


@attrs.frozen
class UpdateState(StateOp):
    """The state, its first operand, once the effects that follow it have started."""

    def infer(self, inputs: Inputs) -> Abstract:
        is_state = inputs and isinstance(inputs[0], AbstractState)
        require(is_state, "takes a state, then the effects that it comes after")
        return AbstractState()

    def lower(self, *args: Any) -> Any:
        return None


class Effects:
    """Builds a chain of effects, which start in the order that they are added."""

    def __init__(self, state: AnfNode | None = None) -> None:
        self.state = state

    def add(self, op: Op, args: Sequence[AnfNode] = (), **keywords: Any) -> CNode:
        """A call of `op` on `args` and the state. `keywords` are those of CNode."""
        state = self.state or CNode(InitialState(), [], name="state")
        node = CNode(op, [*args, state], **keywords)
        self.state = CNode(UpdateState(), [state, node], name="state", device=node.device)
        return node

    def after(self, value: AnfNode) -> AnfNode:
        """`value`, once every effect so far has finished. An output must lead to the last one."""
        return value if self.state is None else CNode(Depend(), [value, self.state])
