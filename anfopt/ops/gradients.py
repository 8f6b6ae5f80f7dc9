"""The operator that reduces a gradient, and the search for operators that need other ranks."""

from __future__ import annotations

from typing import Any

import attrs
import torch

from ..ir import Abstract, AbstractState, CNode, FuncGraph, Shares
from .base import Inputs, Op, require, tensors
from .collectives import Collective, CollectiveReduce, Pending
from .groups import WORLD, Group, world


@attrs.frozen(kw_only=True)
class ReduceGradient(Op):
    """The identity. Backward, the root gets the sum of the ranks' gradients, or with `average`
    their mean, and the other ranks get none."""

    root_id: int = 0
    group: Group = WORLD
    ring_id: int = 0
    average: bool = False

    shares = Shares.FIRST

    @property
    def has_effect(self) -> bool:
        return True

    @property
    def collective(self) -> CollectiveReduce:
        return CollectiveReduce(group=self.group, ring_id=self.ring_id, root_id=self.root_id)

    def infer(self, inputs: Inputs) -> Abstract:
        (x,) = tensors(inputs, 1)
        require(x.dtype.is_floating_point, f"a tensor of {x.dtype} has no gradient")
        return self.collective.infer([x, AbstractState()])

    def lower(self, x: torch.Tensor) -> Any:
        return _Reduced.apply(x, self) if x.requires_grad and torch.is_grad_enabled() else x

    def start(self, gradients: torch.Tensor, spent: bool) -> Pending:
        """Begin the backward step. `gradients` may be overwritten if `spent`."""
        if self.average:
            count = len(self.collective.members())
            gradients = gradients.div_(count) if spent else gradients / count
        return self.collective.start([gradients], gradients.device, spent or self.average)


class _Reduced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, op: ReduceGradient) -> torch.Tensor:
        ctx.op = op
        return x.view_as(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, None]:
        total = ctx.op.start(gradient, spent=False).take()
        return total if world()[0] == ctx.op.root_id else None, None


def communicating_nodes(root: FuncGraph) -> list[CNode]:
    """The calls, here or in a callee, that need a process group."""
    return [n for n in root.all_cnodes() if isinstance(n.callee, Collective | ReduceGradient)]


def is_trained(root: FuncGraph) -> bool:
    """Whether the graph reduces gradients, so that its weights are not constants."""
    return any(isinstance(node.callee, ReduceGradient) for node in communicating_nodes(root))
