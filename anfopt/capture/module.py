"""`anfopt.compile`: a module for inputs of any size."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy
import torch
from torch import nn
from torch.utils import _pytree as pytree

from ..api import StrategyLike
from ..errors import InputError
from ..signature.model import FOR_FILES
from ..support.sizes import Size
from .calling import Caller
from .settings import Settings

__all__ = ["compile"]

_SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_BORROWED = (*_SHARED, "_original", "_caller")


def compile(
    module: nn.Module,
    *,
    max_memory: Size | None = None,
    device: str | torch.device | None = None,
    strategy: StrategyLike | None = None,
    max_plans: int = 8,
    tune: bool = False,
) -> nn.Module:
    """A stand-in for `module` whose calls, and methods such as `decode`, run through plans.

    It keeps the plans of `max_plans` shapes. `device` defaults to that of the weights. With `tune`,
    the first call at each shape times a few plans and kernels.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"expected a torch.nn.Module, not a {type(module).__name__}")
    settings = Settings(
        max_memory=max_memory, device=device, strategy=strategy, max_plans=max_plans, tune=tune
    )
    original = module._original if isinstance(module, Compiled) else module
    return (CompiledContainer if hasattr(type(original), "__getitem__") else Compiled)(
        original, settings
    )


class Compiled(nn.Module):
    """Its parameters, children, mode and other attributes are the original's own."""

    _original: nn.Module
    _caller: Caller

    def __init__(self, original: nn.Module, settings: Settings) -> None:
        super().__init__()
        del vars(self)["training"]
        vars(self).update({name: vars(original)[name] for name in _SHARED})
        vars(self).update(_original=original, _caller=Caller(original, settings))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._caller(self._original, args, kwargs)
        except (TypeError, AttributeError) as error:
            if any(isinstance(x, numpy.memmap) for x in pytree.tree_leaves((args, kwargs))):
                raise InputError(f"the module failed on an np.memmap: {FOR_FILES}") from error
            raise

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self._original, name)
        is_method = isinstance(value, types.MethodType | types.FunctionType | functools.partial)
        return self._method(name, value) if is_method else value

    def _method(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            if _may_compute(self._original, name, (args, kwargs)):
                result = self._caller(original, args, kwargs)
            else:
                result = original(*args, **kwargs)
            return self if result is self._original else result

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name == "forward":  # hooks, and wrappers of the call
            vars(self)[name] = value
        else:
            setattr(self._original, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        own = {key: value for key, value in vars(self).items() if key not in _BORROWED}
        return _blank, (type(self),), (self._original, self._caller.plans.settings, own)

    def __setstate__(self, state: Any) -> None:
        original, settings, own = state
        Compiled.__init__(self, original, settings)
        vars(self).update(own)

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


class CompiledContainer(Compiled):
    """For a Sequential and its like. Its items are the original's own."""

    _original: Any

    def __len__(self) -> int:
        return len(self._original)

    def __bool__(self) -> bool:
        return bool(self._original)

    def __iter__(self) -> Iterator[Any]:
        yield from self._original

    def __getitem__(self, key: Any) -> Any:
        return self._original[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._original[key] = value


def _blank(kind: type[Compiled] = Compiled) -> Compiled:
    """What a copy starts from, since its hooks may lead back to it."""
    return kind.__new__(kind)


def _may_compute(module: nn.Module, name: str, arguments: object) -> bool:
    """Whether a method is given arrays, or is the model's own. Those of a library's base class,
    such as `save_pretrained`, look after the model rather than run it."""
    if any(isinstance(x, torch.Tensor | numpy.ndarray) for x in pytree.tree_leaves(arguments)):
        return True
    owner = next((cls for cls in type(module).__mro__ if name in vars(cls)), type(module))
    return getattr(owner, "forward", nn.Module.forward) is not nn.Module.forward
