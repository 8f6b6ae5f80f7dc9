"""`anfopt.compile`: a module for inputs of any size."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from typing import Any, Self

import torch
from torch import nn

from .api import StrategyLike
from .errors import InputError
from .plans import PLAIN, Plans, Settings
from .sizes import Size

__all__ = ["compile"]

_SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


def compile(
    module: nn.Module,
    *,
    max_memory: Size | None = None,
    device: str | torch.device | None = None,
    strategy: StrategyLike | None = None,
    max_plans: int = 8,
    tune: bool = False,
) -> nn.Module:
    """A stand-in for `module` that plans each new input shape and runs on the tuned runtime.

    It keeps the `max_plans` plans used last. `device` defaults to that of the weights. With `tune`,
    the first call at each shape times a few plans and kernels.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"expected a torch.nn.Module, not a {type(module).__name__}")
    settings = Settings(
        max_memory=max_memory, device=device, strategy=strategy, max_plans=max_plans, tune=tune
    )
    return Compiled(_unwrapped(module), settings)


class Compiled(nn.Module):
    """Its parameters, children, mode and other attributes are the original's own."""

    _original: nn.Module
    _plans: Plans

    def __init__(self, original: nn.Module, settings: Settings) -> None:
        super().__init__()
        del vars(self)["training"]
        vars(self).update({name: vars(original)[name] for name in _SHARED})
        vars(self).update(_original=original, _plans=Plans(settings))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        weights, state = _contents(self._original)
        return self._plans.call(lambda: _twin(self._original), weights, state, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name == "forward":  # hooks, and wrappers of the call
            vars(self)[name] = value
        else:
            setattr(self._original, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self._original, self._plans.settings)

    def train(self, mode: bool = True) -> Self:
        self._original.train(mode)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._original._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._original.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._original._load_from_state_dict(*args, **kwargs)


def _unwrapped(module: nn.Module) -> nn.Module:
    return module._original if isinstance(module, Compiled) else module


def _contents(root: nn.Module) -> tuple[list[torch.Tensor], Hashable]:
    """The tensors of a model, and the rest of what an export freezes: layers, hooks, settings."""
    tensors: list[torch.Tensor] = [*root.parameters(), *root.buffers()]
    state: list[object] = []
    for name, wrapper in root.named_modules():
        module = _unwrapped(wrapper)
        if module.training:
            subject = f"layer {name!r}" if name else type(module).__name__
            raise InputError(f"anfopt is for inference, but {subject} is training: call .eval()")
        state += name, type(module), *module._forward_hooks, *module._forward_pre_hooks
        for key, value in vars(module).items():
            items = value if type(value) in (tuple, list) else [value]
            tensors += (item for item in items if isinstance(item, torch.Tensor))
            state += ((key, repr(item)) for item in items if isinstance(item, PLAIN))
    return tensors, tuple(state)


def _twin(root: nn.Module) -> nn.Module:
    """New modules around the same tensors.

    An export swaps a module's tensors for fakes while it traces, which other threads must not see.
    """
    twins: dict[nn.Module | None, nn.Module] = {}
    registries = vars(nn.Module())
    for wrapper in root.modules():
        module = _unwrapped(wrapper)
        twin = twins[wrapper] = object.__new__(type(module))
        for key, value in vars(module).items():
            vars(twin)[key] = copy.copy(value) if key in registries else value
    for twin in twins.values():
        twin._modules.update({name: twins.get(child) for name, child in twin._modules.items()})
    return twins[root]
