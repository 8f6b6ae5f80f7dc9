"""Norms and dropout in training mode, as pure operators that a training step can plan.

Torch's own hide a statistic of the whole batch, a write to a buffer or a random draw within one
call. Those that have no kernel here only mark a place: `passes.training` spells them out.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch._prims_common import suggest_memory_format
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..ops.statistics import accumulator

LIBRARY = torch.library.Library("anfopt", "FRAGMENT")
_STATE_UPDATES: dict[Any, Any] = {torch.Tensor.add_: torch.add, torch.Tensor.lerp_: torch.lerp}
_EXTREMES = (torch.max, torch.min, torch.Tensor.max, torch.Tensor.min)
_MAX_POOLS = {F.adaptive_max_pool1d: 1, F.adaptive_max_pool2d: 2, F.adaptive_max_pool3d: 3}


def _marker(schema: str) -> Callable[[Callable[..., torch.Tensor]], Any]:
    """Defines an operator by what it gives for tensors without data."""

    def define(fake: Callable[..., torch.Tensor]) -> Any:
        name = LIBRARY.define(f"{schema} -> Tensor")
        torch.library.register_fake(f"anfopt::{name}", fake, lib=LIBRARY)
        operator = getattr(torch.ops.anfopt, name).default
        # The copy costs nothing, and shows that the result is no view.
        return lambda *args: operator(*args).clone()

    return define


@_marker("moments(Tensor x, int[] axes)")
def _moments(x: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    return x.new_empty((*shape, 3), dtype=accumulator(x.dtype))


@_marker("normalize(Tensor x, Tensor moments, Tensor weight, Tensor bias, float eps)")
def _normalize(x: torch.Tensor, *terms: Any) -> torch.Tensor:
    return torch.empty_like(x, memory_format=suggest_memory_format(x))


@_marker("noise(Tensor x, float p, int[] strides, bool in_place)")
def _noise(x: torch.Tensor, *settings: Any) -> torch.Tensor:
    return torch.empty_like(x)


def _averaged(old: torch.Tensor, moments: torch.Tensor, item: int, momentum: float) -> torch.Tensor:
    """A running mean (`item` 1) or unbiased variance (2), after one more batch."""
    count, new = moments[..., 0], moments[..., item]
    new = (new if item == 1 else new / (count - 1)).mean(0).flatten()
    return (old * (1 - momentum) + new * momentum).to(old.dtype)


_running = _marker("running(Tensor old, Tensor moments, int item, float momentum)")(
    lambda old, *_: torch.empty_like(old)
)
LIBRARY.impl("running", _averaged, "CompositeExplicitAutograd")


class Marking(TorchFunctionMode):
    """Around a trace on the arguments `state`. It puts markers in the place of torch's calls.

    What a norm writes to its buffers goes to `updated` instead, by the buffer's id, and later calls
    read it from there. To remove such writes afterwards would take torch seconds.
    """

    def __init__(self, state: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._state = {id(x) for x in state if x.dim() < 2}
        self._written: list[torch.Tensor] = []
        self.updated: dict[int, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.batch_norm, F.instance_norm, F.dropout):
            call = inspect.signature(func).bind(*args, **kwargs)
            call.apply_defaults()
            marked = self._dropout if func is F.dropout else self._norm
            if (result := marked(**call.arguments)) is not None:
                return result
        if func in _STATE_UPDATES and id(args[0]) in self._state:
            self._write(args[0], _STATE_UPDATES[func](*self.current(args), **self.current(kwargs)))
            return args[0]
        result = func(*self.current(args), **self.current(kwargs))
        if func in _EXTREMES and isinstance(result, tuple):
            return _picked(result, *self.current(args), **self.current(kwargs))
        if func in _MAX_POOLS and isinstance(result, torch.Tensor):
            return _pooled(result, self.current(args[0]), _MAX_POOLS[func])
        if args and id(args[0]) in self._state and _holds_view(result, args[0]):
            self._state.remove(id(args[0]))  # a write must show in that view
        return result

    def current(self, values: Any) -> Any:
        if not self.updated:
            return values
        return tree_map_only(torch.Tensor, lambda x: self.updated.get(id(x), x), values)

    def _write(self, old: torch.Tensor, new: torch.Tensor) -> None:
        self._written.append(old)  # so that no other tensor gets its id
        self.updated[id(old)] = new.to(old.dtype)

    def _norm(self, input: torch.Tensor, momentum: float, eps: float, **given: Any) -> Any:
        if not (given.get("training") or given.get("use_input_stats")) or not input.numel():
            return None
        x, axes = self.current(input), list(range(2, input.dim()))
        if "training" in given:
            axes.insert(0, 0)
        else:
            x = x.contiguous()
        if math.prod(x.shape[axis] for axis in axes) == 1:
            return None  # torch refuses it
        moments = _moments(x, axes)
        for item, name in enumerate(("running_mean", "running_var"), 1):
            if (old := given[name]) is not None:
                self._write(old, _running(self.current(old), moments.detach(), item, momentum))
        weight, bias = (
            x.new_full(x.shape[1:2], idle) if given[name] is None else self.current(given[name])
            for name, idle in (("weight", 1), ("bias", 0))
        )
        return _normalize(x, moments, weight, bias, eps)

    def _dropout(self, input: torch.Tensor, p: float, training: bool, inplace: bool) -> Any:
        if not training or not p or not input.numel():
            return input
        x = self.current(input)
        strides = torch.empty_like(x).stride()
        noise = _noise(x, p, strides, inplace) if p < 1 else 0
        return x.mul_(noise) if inplace else x * noise


def _picked(found: Any, input: torch.Tensor, dim: int = 0, *_: Any, **named: Any) -> Any:
    """What `max` or `min` has `found` along an axis, with all its gradient for the element at the
    index. The IR's maximum is `amax`, where equal elements share it."""
    if not input.is_floating_point() or not input.dim() or named.get("out") is not None:
        return found
    axis = named.get("axis", dim) % input.dim()
    is_kept = found.indices.dim() == input.dim()
    rows = torch.arange(input.shape[axis], device=input.device)
    rows = rows.view(-1, *[1] * (input.dim() - 1 - axis))
    is_picked = rows == (found.indices if is_kept else found.indices.unsqueeze(axis))
    values = torch.where(is_picked, input, 0).sum(axis, is_kept, dtype=input.dtype)
    return type(found)((values, found.indices))


def _pooled(found: torch.Tensor, x: torch.Tensor, count: int) -> torch.Tensor:
    """The same where max pooling takes whole axes. From the last axis on, that picks the first of
    equal maxima, as torch does, and lets the earlier axes stream."""
    axes = [axis for axis in range(-1, -1 - count, -1) if found.shape[axis] != x.shape[axis]]
    if not axes or any(found.shape[axis] != 1 for axis in axes):
        return found
    for axis in axes:
        x = _picked(x.max(axis, True), x, axis).values
    return x


def _holds_view(result: Any, x: torch.Tensor) -> bool:
    others = (y for y in tree_leaves(result) if isinstance(y, torch.Tensor) and y is not x)
    return any(y.untyped_storage() is x.untyped_storage() for y in others)
