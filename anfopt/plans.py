"""One tuned module for each way that a model is called, made on first use."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree

from . import formats
from .api import optimize
from .arguments import default_device
from .errors import InputError
from .modules import tuned_module
from .runtime import TunedModule
from .sizes import parse_size
from .strategy import Strategy
from .strategy_file import load_strategy

PLAIN = (bool, int, float, str, type(None))

_EXPORTING = threading.RLock()
"""torch.export changes the state of the whole process while it traces."""


def _require_count(_: object, field: attrs.Attribute[int], value: object) -> None:
    if type(value) is not int or value < 1:
        raise InputError(f"{field.name} must be a positive whole number, not {value!r}")


def _require_bool(_: object, field: attrs.Attribute[bool], value: object) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{field.name} must be True or False, not {value!r}")


@attrs.frozen(kw_only=True)
class Settings:
    """The keywords of `anfopt.compile`, checked."""

    max_memory: int | None = attrs.field(
        default=None, converter=attrs.converters.optional(parse_size)
    )
    device: str | None = attrs.field(
        default=None, converter=attrs.converters.optional(default_device)
    )
    strategy: Strategy | None = attrs.field(
        default=None, converter=attrs.converters.optional(load_strategy)
    )
    max_plans: int = attrs.field(default=8, validator=_require_count)
    tune: bool = attrs.field(default=False, validator=_require_bool)


@attrs.define
class _Slot:
    lock: threading.Lock = attrs.Factory(threading.Lock)
    module: TunedModule | None = None


class Plans:
    """Keeps the plans used last. A thread waits only for the plan that it needs itself."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._lock = threading.Lock()
        self._slot = functools.lru_cache(settings.max_plans)(lambda key: _Slot())

    def call(
        self,
        source: Callable[[], torch.nn.Module],
        weights: Sequence[torch.Tensor],
        state: Hashable,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """Run `source()`, whose answer depends on just its `weights`, `state` and arguments."""
        leaves, nesting = pytree.tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        home = next((t.device for t in (*weights, *tensors)), torch.device("cpu"))
        device = self.settings.device or default_device(home)
        _require_inference(tensors, device)
        key = (device, state, _fingerprint(weights), repr(nesting), *map(_described, leaves))
        with self._lock:
            slot = self._slot(key)
        with slot.lock:
            if slot.module is None:
                slot.module = self._build(source(), args, kwargs, home, device)
        return slot.module.forward(*args, **kwargs)

    def _build(
        self,
        source: torch.nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        home: torch.device,
        device: str,
    ) -> TunedModule:
        def stand_in(x: torch.Tensor) -> torch.Tensor:
            """Dense, beside the weights, distinct from every other input, and without data."""
            return torch.empty(x.shape, dtype=x.dtype, device=home)

        with _EXPORTING, torch.inference_mode(False):
            with FakeTensorMode():
                args, kwargs = pytree.tree_map_only(torch.Tensor, stand_in, (args, kwargs))
            graph = formats.from_torch(source, args, kwargs)
        budget, strategy, tune = (
            self.settings.max_memory,
            self.settings.strategy,
            self.settings.tune,
        )
        result = optimize(graph, strategy=strategy, max_memory=budget, device=device, tune=tune)
        return tuned_module(result.graph, device)


def _require_inference(inputs: Iterable[torch.Tensor], device: str) -> None:
    if torch.is_autocast_enabled(torch.device(device).type):
        raise InputError("anfopt does not run under autocast: cast the model and its inputs")
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        warnings.warn(
            "anfopt computes no gradients, but an input requires them: use torch.no_grad()",
            stacklevel=2,
        )


def _described(argument: Any) -> Hashable:
    if isinstance(argument, torch.Tensor):
        return argument.shape, argument.dtype
    if isinstance(argument, PLAIN):
        return repr(argument)
    raise InputError(
        "arguments must be tensors, numbers, strings, None, or containers of those, "
        f"not a {type(argument).__name__}"
    )


def _fingerprint(weights: Iterable[torch.Tensor]) -> Hashable:
    """Changes with the weights. The sum shows writes through `.data`, which no version counts."""
    return tuple(
        (
            w.data_ptr(),
            w.shape,
            w.stride(),
            w.dtype,
            None if w.is_inference() else w._version,
            repr(w.detach().sum(dtype=torch.float32 if w.itemsize < 4 else None).item()),
        )
        for w in weights
    )
