"""An optimizer whose state is divided among the ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..errors import InputError
from ..ops import AllReduce, Group
from ..ops.groups import world
from ..runtime.trainable import TrainableModule
from .gradients import reducers
from .owners import broadcast_data, broadcast_tensors


class ShardedOptimizer(torch.optim.Optimizer):
    """`optimizer(params, **defaults)`, where each rank steps the parameters that it owns and then
    broadcasts them. Every rank makes the same calls.

    `model` comes from `shard_gradients`, or from `to_module` after the pass `add_reduce_op`.
    `params` are parameters or groups of them, by default all of the model's.
    """

    _step_supports_amp_scaling = True
    """Makes a GradScaler call `step`, which refuses it, instead of skipping it on some ranks."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Callable[..., torch.optim.Optimizer],
        params: Iterable[Any] | None = None,
        **defaults: Any,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise InputError("ShardedOptimizer takes the model itself, not its parameters")
        if isinstance(optimizer, torch.optim.Optimizer):
            raise InputError("ShardedOptimizer takes an optimizer's class, not an instance")
        self._model = model
        self._reducers = [reducers[each] for each in model.modules() if each in reducers]
        self._owners, self._group = _ownership(model)
        self._rank = world()[0]
        self._changing: dict[torch.Tensor, int] = {}
        # It is given every parameter, but steps, and keeps state for, only those with a gradient.
        self._inner = optimizer(model.parameters() if params is None else params, **defaults)
        if isinstance(self._inner, torch.optim.LBFGS):
            raise InputError("LBFGS needs every gradient on one rank, and cannot be sharded")
        self.__setstate__({"defaults": self._inner.defaults})
        self._adopt()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)
        self._adopt()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for reducer in self._reducers:
            reducer.finish()
        self._inner.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Also gives every rank the first one's buffers, such as running statistics."""
        if hasattr(self, "found_inf"):
            raise InputError("a GradScaler sees only one rank's gradients; autocast to bfloat16")
        with torch.enable_grad():
            loss = closure() if closure else None
        for reducer in self._reducers:
            reducer.require_attached()
            reducer.finish()
        self._note_trainable()
        self._inner.step()
        first = self._group.members()[0]
        buffers = ((buffer, first) for buffer in self._model.buffers())
        broadcast_tensors([*self._changing.items(), *buffers], self._group)
        return loss

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Like torch's function of this name, with the norm taken over all the ranks' gradients."""
        if not norm_type > 0:
            raise InputError(f"norm_type must be positive, not {norm_type}")
        parameters = self._parameters()
        gradients = [p.grad for p in parameters if p.grad is not None]
        own = torch.nn.utils.get_total_norm(gradients, norm_type)
        own = own.to(parameters[0].device, torch.float64)
        op, power = ("max", 1.0) if math.isinf(norm_type) else ("sum", norm_type)
        total: torch.Tensor = AllReduce(group=self._group, op=op).lower(own**power, None)
        total **= 1 / power
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, total)
        return total

    def state_dict(self) -> dict[str, Any]:
        """All the ranks' state, on the CPU, as the plain optimizer would give it."""
        own = self._inner.state_dict()
        state: dict[int, Any] = {}
        for rank in self._group.members():
            state |= broadcast_data(own["state"], rank, self._group)
        return own | {"state": dict(sorted(state.items()))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep this rank's part of a state that was saved by any number of ranks, or by one."""
        numbers = [n for group in state_dict["param_groups"] for n in group["params"]]
        pairs = zip(numbers, self._parameters(), strict=False)
        owned = {number for number, p in pairs if self._owners.get(p) == self._rank}
        state = {number: value for number, value in state_dict["state"].items() if number in owned}
        self._inner.load_state_dict(state_dict | {"state": state})
        self._adopt()

    def _parameters(self) -> list[torch.Tensor]:
        return [p for group in self._inner.param_groups for p in group["params"]]

    def _adopt(self) -> None:
        """Share the groups, so that what a scheduler sets here holds there."""
        self.param_groups, self.state = self._inner.param_groups, self._inner.state
        self._note_trainable()
        for parameter in [p for p in self.state if self._owners.get(p) != self._rank]:
            del self.state[parameter]

    def _note_trainable(self) -> None:
        """One that is frozen later may still have a gradient on its owner, and so still change."""
        for parameter in self._parameters():
            if parameter.requires_grad and parameter not in self._changing:
                if parameter not in self._owners:
                    names = {id(p): repr(name) for name, p in self._model.named_parameters()}
                    raise InputError(
                        f"no rank owns {names.get(id(parameter), 'a stray parameter')}: "
                        "give its module to shard_gradients, or name it in add_reduce_op's roots"
                    )
                self._changing[parameter] = self._owners[parameter]


def _ownership(model: torch.nn.Module) -> tuple[dict[torch.Tensor, int], Group]:
    owners: dict[torch.Tensor, int] = {}
    groups = set()
    for module in model.modules():
        if module in reducers:
            owners |= reducers[module].owners
            groups.add(reducers[module].group)
        elif isinstance(module, TrainableModule):
            named = dict(module.named_parameters())
            owners |= {named[name]: op.root_id for name, op in module.reductions.items()}
            groups |= {op.group for op in module.reductions.values()}
    if len(groups) > 1:
        raise InputError("the model's gradients are sharded over several groups of ranks")
    return owners, groups.pop() if groups else Group()
