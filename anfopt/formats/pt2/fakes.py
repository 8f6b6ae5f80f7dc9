"""Results without data, sooner than torch's fake tensors give them.

Torch decomposes a norm or an activation in Python just to learn that it keeps its operand's shape.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._mode_utils import no_dispatch

from ...ops.foreign import mapped

_NORMS = ("batch_norm", "group_norm", "instance_norm", "layer_norm")

_kinds: dict[Hashable, tuple[torch.dtype, torch.device]] = {}
"""What a call that keeps its shape was seen to give, for any sizes."""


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

        def kind(item: Any) -> Hashable:
            if not isinstance(item, torch.Tensor):
                return type(item)
            tensors.append(item)
            return (item.dtype, item.dim(), getattr(item, "fake_device", None))

        given = (args, list(kwargs.items()))
        kinds = func, mapped(given, kind), torch.get_default_dtype()
        if not tensors or any(getattr(x, "constant", x) is not None for x in tensors):
            return func(*args, **kwargs)  # torch follows the values of small constants
        if (shape := _kept_shape(func, tensors)) is not None:
            return self._alike(func, args, kwargs, (*kinds, *map(repr, kwargs.values())), shape)
        key = kinds, mapped(given, _layout)
        if key in self._seen:
            return stand_in(self._mode, *self._seen[key])
        result = func(*args, **kwargs)
        if _is_fresh(result, tensors) and not func._schema.is_mutable:
            self._seen[key] = result.shape, result.stride(), result.dtype, result.fake_device
        return result

    def _alike(self, func: Any, args: Any, kwargs: Any, key: Hashable, shape: torch.Size) -> Any:
        strides = make_contiguous_strides_for(shape)
        if key in _kinds:
            in_place = func._schema.is_mutable
            return args[0] if in_place else stand_in(self._mode, shape, strides, *_kinds[key])
        result = func(*args, **kwargs)
        made = result is args[0] if func._schema.is_mutable else _is_fresh(result, args)
        if made and (result.shape, result.stride()) == (shape, strides):
            _kinds[key] = result.dtype, result.fake_device
        return result


def _kept_shape(func: Any, tensors: Sequence[torch.Tensor]) -> torch.Size | None:
    """The shape of the first operand, if the result is sure to be a contiguous one of that."""
    is_norm = func.namespace == "aten" and func._opname in _NORMS
    if not is_norm and (torch.Tag.pointwise not in func.tags or func.namespace != "aten"):
        return None
    if any(
        formal.is_out or "MemoryFormat" in str(formal.type) for formal in func._schema.arguments
    ):
        return None
    shape = tensors[0].shape
    for x in tensors:
        fits = is_norm or (
            x.dim() <= len(shape)
            and all(n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False))
        )
        if not fits or not x.numel() or x.stride() != make_contiguous_strides_for(x.shape):
            return None
    return shape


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
