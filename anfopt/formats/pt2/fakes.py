"""Results without data, sooner than torch's fake tensors give them.

Torch decomposes a norm or an activation in Python just to learn that it keeps its operand's shape.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import cycle
from typing import Any, TypeAlias

import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import in_kernel_invocation_manager
from torch.utils._mode_utils import no_dispatch

from ...ops.foreign import mapped

_NORMS = tuple(f"{kind}_norm.default" for kind in ("batch", "group", "instance", "layer"))
_CONVOLUTIONS = tuple(f"conv{n}d.default" for n in (1, 2, 3))
_UPSAMPLINGS = tuple(
    f"upsample_{kind}.vec"
    for kind in ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "trilinear3d")
)
_VIEWS = (
    *("chunk", "narrow", "select", "slice", "split", "split_with_sizes", "unbind"),
    *("contiguous", "expand", "flatten", "reshape", "squeeze", "unflatten", "unsqueeze", "view"),
    *("permute", "t", "transpose"),
)
"""Torch's own kernels for these work on any device."""

Layout: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]
"""A shape and its strides."""

_kinds: dict[Hashable, tuple[torch.dtype, torch.device, bool]] = {}
"""What a call whose layout is foreseen was seen to give, and if in that layout or in rows."""


def stand_in(
    mode: FakeTensorMode,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> FakeTensor:
    with no_dispatch():
        return FakeTensor(
            mode, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), device
        )


class Fakes:
    """Calls ATen operators on the fake tensors of `mode`, and remembers what they give."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._seen: dict[Hashable, tuple[Any, ...]] = {}

    def call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        tensors: list[Any] = []

        def kind(item: Any) -> object:
            if not isinstance(item, torch.Tensor):
                return type(item)
            tensors.append(item)
            return (item.dtype, item.dim(), getattr(item, "fake_device", None))

        given = (args, list(kwargs.items()))
        kinds = func, mapped(given, kind), torch.get_default_dtype()
        if not tensors or any(getattr(x, "constant", x) is not None for x in tensors):
            return func(*args, **kwargs)  # torch follows the values of small constants
        if func.namespace == "aten" and func._opname in _VIEWS and len(tensors) == 1:
            return self._viewed(func, args, kwargs)
        if _may_skip(func) and (layout := _foreseen(func, args, kwargs, tensors)):
            # Whether a device keeps an unusual layout may depend on the channels.
            channels = None if layout[1] == _contiguous(layout[0]) else layout[0][1:2]
            options = mapped(list(kwargs.values()), _option)
            return self._as_foreseen(func, args, kwargs, (kinds, options, channels), layout)
        key = kinds, mapped(given, _layout)
        if key in self._seen:
            return stand_in(self._mode, *self._seen[key])
        result = func(*args, **kwargs)
        if _is_fresh(result, tensors) and not func._schema.is_mutable:
            self._seen[key] = result.shape, result.stride(), result.dtype, result.fake_device
        return result

    def _viewed(self, func: Any, args: Any, kwargs: Any) -> Any:
        with in_kernel_invocation_manager(self._mode):
            result = func(*args, **kwargs)

        def fake(x: torch.Tensor) -> Any:
            return x if x is args[0] else FakeTensor(self._mode, x, args[0].fake_device)

        with no_dispatch():
            return list(map(fake, result)) if isinstance(result, list) else fake(result)

    def _as_foreseen(self, func: Any, args: Any, kwargs: Any, key: Hashable, layout: Layout) -> Any:
        """Torch makes the first call of each kind, which shows the dtype and tests the rule."""
        in_place, (shape, strides) = func._schema.is_mutable, layout
        if key in _kinds:
            dtype, device, keeps_layout = _kinds[key]
            strides = strides if keeps_layout else _contiguous(shape)
            return args[0] if in_place else stand_in(self._mode, shape, strides, dtype, device)
        result = func(*args, **kwargs)
        if result is args[0] if in_place else _is_fresh(result, args):
            keeps_layout = result.stride() == strides
            is_reordered = func.__name__ in _NORMS and result.stride() == _contiguous(shape)
            if result.shape == shape and (keeps_layout or is_reordered):
                _kinds[key] = result.dtype, result.fake_device, keeps_layout
        return result


@functools.cache
def _may_skip(func: Any) -> bool:
    formals = func._schema.arguments
    if func.namespace != "aten" or any(f.is_out or f.name == "memory_format" for f in formals):
        return False
    known = *_NORMS, *_CONVOLUTIONS, *_UPSAMPLINGS, "linear.default", "cat.default"
    return func.__name__ in known or _is_pointwise(func)


def _is_pointwise(func: Any) -> bool:
    return torch.Tag.pointwise in func.tags or func.__name__ == "dropout.default"


def _foreseen(func: Any, args: Any, kwargs: Any, tensors: Sequence[torch.Tensor]) -> Layout | None:
    """The result's layout, where the operands leave no doubt of it."""
    x, *others = tensors
    shape, strides = tuple(x.shape), x.stride()
    if 0 in shape:
        return None
    is_plain = strides == _contiguous(shape)
    rest_is_plain = all(y.numel() and y.stride() == _contiguous(y.shape) for y in others)
    if _is_pointwise(func):
        if is_plain and rest_is_plain:
            return (shape, strides) if all(_spreads(y.shape, shape) for y in others) else None
        alike = all((y.shape, y.stride()) == (shape, strides) for y in others)
        return (
            (shape, strides) if alike and 1 not in shape[1:] and _is_dense(shape, strides) else None
        )
    if func.__name__ == "linear.default" and not kwargs:
        rows = _projected(shape, *(y.shape for y in others))
        is_flat = is_plain or (len(shape) == 3 and _is_dense(shape, strides))
        return (rows, _contiguous(rows)) if rows and is_flat and rest_is_plain else None
    if func.__name__ == "cat.default" and not kwargs:
        rows = _joined([tuple(y.shape) for y in tensors], *args[1:])
        return (rows, _contiguous(rows)) if rows and is_plain and rest_is_plain else None
    if kwargs or not rest_is_plain or not (is_plain or strides == _channels_last(shape)):
        return None
    sizes: tuple[int, ...] | None = shape
    if func.__name__ in _CONVOLUTIONS:
        sizes = _convolved(shape, tuple(others[0].shape), *args[3:])
    elif func.__name__ in _UPSAMPLINGS:
        scaled = (int(n * scale) for n, scale in zip(shape[2:], args[-1] or (), strict=False))
        sizes = (*shape[:2], *(args[1] or scaled))
    if not sizes or len(sizes) != len(shape) or min(sizes) < 1:
        return None
    made = _contiguous(sizes) if is_plain else _channels_last(sizes)
    return None if made is None else (sizes, made)


def _spreads(shape: Sequence[int], over: Sequence[int]) -> bool:
    pairs = zip(shape[::-1], over[::-1], strict=False)
    return len(shape) <= len(over) and all(n in (1, m) for n, m in pairs)


def _projected(
    shape: tuple[int, ...], weight: Sequence[int], *bias: Sequence[int]
) -> tuple[int, ...] | None:
    fits = len(weight) == 2 and shape[-1:] == weight[1:] and all(b == weight[:1] for b in bias)
    return (*shape[:-1], weight[0]) if fits else None


def _joined(shapes: Sequence[tuple[int, ...]], axis: int = 0) -> tuple[int, ...] | None:
    """None also where an extent of one leaves the layout open."""
    first = shapes[0]
    if not -len(first) <= axis < len(first) or any(1 in each[1:] for each in shapes):
        return None
    axis %= len(first)
    if len({(len(each), each[:axis], each[axis + 1 :]) for each in shapes}) > 1:
        return None
    return *first[:axis], sum(each[axis] for each in shapes), *first[axis + 1 :]


def _convolved(
    shape: Sequence[int],
    filters: Sequence[int],
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> tuple[int, ...] | None:
    if len(shape) != len(filters) or shape[1] != filters[1] * groups:
        return None
    axes = zip(shape[2:], filters[2:], *map(cycle, (stride, padding, dilation)), strict=False)
    extents = ((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)
    return shape[0], filters[0], *extents


def _channels_last(shape: Sequence[int]) -> tuple[int, ...] | None:
    """None unless these are pictures, with no extent that would leave their layout open."""
    if len(shape) != 4 or 1 in shape[1:]:
        return None
    _, channels, height, width = shape
    return height * width * channels, 1, width * channels, channels


def _contiguous(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether it is a contiguous tensor with its later axes in another order."""
    order = [0, *sorted(range(1, len(shape)), key=lambda axis: -strides[axis])]
    return tuple(strides[axis] for axis in order) == _contiguous([shape[axis] for axis in order])


def _option(item: Any) -> Hashable:
    return item if isinstance(item, str | torch.dtype) else None


def _layout(item: Any) -> Hashable:
    if isinstance(item, torch.Tensor):
        return item.shape, item.stride(), item.storage_offset()
    return repr(item)


def _is_fresh(result: Any, operands: Sequence[Any]) -> bool:
    """Whether it is one plain tensor, in memory of its own."""
    if not isinstance(result, FakeTensor) or result.layout != torch.strided:
        return False
    if result.storage_offset() or result.is_conj() or result.is_neg():
        return False
    storage = result.untyped_storage()
    return all(x.untyped_storage() is not storage for x in operands if isinstance(x, torch.Tensor))
