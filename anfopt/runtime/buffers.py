"""How tensors lie in memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def is_opaque(x: object) -> bool:
    """Whether `x` is a tensor whose numbers are not at its address: a fake or a wrapper, say."""
    return isinstance(x, torch.Tensor) and (
        torch._C._dispatch_isTensorSubclassLike(x) or x._is_zerotensor()
    )


def is_channels_last(x: torch.Tensor) -> bool:
    return x.dim() > 2 and x.stride(1) == 1 and x.shape[1] > 1 and x.stride(-1) > 1


def channels_last(x: torch.Tensor) -> torch.Tensor:
    """`x`, dense, with axis 1 innermost. Torch's own formats cover only ranks 4 and 5."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def filters_last(weight: torch.Tensor) -> torch.Tensor:
    """A channels-last copy, whose strides tell torch the layout even where an extent is 1."""
    layout = torch.channels_last if weight.dim() == 4 else torch.channels_last_3d
    return weight.clone(memory_format=layout)


def concat(parts: Sequence[torch.Tensor], axis: int) -> torch.Tensor:
    """Channels-last if any part is; torch falls back to channels-first unless all of them are."""
    if not any(map(is_channels_last, parts)):
        return torch.cat(list(parts), axis)
    moved = -1 if axis == 1 else max(axis - 1, 0)
    return torch.cat([part.movedim(1, -1) for part in parts], moved).movedim(-1, 1)


def memory_order(shape: Sequence[int], operands: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """The axes of `shape`, outermost first, as they lie in the operand that has most of them."""

    def moving(strides: Sequence[int]) -> list[int]:
        return [axis for axis, n in enumerate(shape) if n > 1 and strides[axis]]

    strides = max((x.expand(*shape).stride() for x in operands), key=lambda own: len(moving(own)))
    axes = moving(strides)
    ranked = iter(sorted(axes, key=lambda axis: -strides[axis]))
    return tuple(next(ranked) if axis in axes else axis for axis in range(len(shape)))
