"""TF32, in which a GPU multiplies float32 numbers unless torch is told otherwise."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .devices import is_gpu

_DROPPED = 13
"""The bits of a float32 that TF32 lacks."""


def tf32_operands(devices: Iterable[str]) -> dict[str, slice]:
    """By ATen operator, the arguments that any of `devices` rounds under torch's present
    settings."""
    backends: Any = torch.backends
    factors = {"mm": slice(2), "bmm": slice(2), "addmm": slice(1, 3), "baddbmm": slice(1, 3)}
    settings = [
        (backends.cudnn.conv, {"convolution": slice(2)}),
        (backends.cudnn.rnn, {"mkldnn_rnn_layer": slice(3)}),
        (backends.cuda.matmul, factors),
    ]
    return {
        name: places
        for setting, operators in (settings if any(map(is_gpu, devices)) else ())
        for name, places in operators.items()
        if setting.fp32_precision == "tf32"
    }


class AsTf32(TorchDispatchMode):
    """Rounds these operands on any device. Which layers cuDNN rounds depends on their shapes, so
    a run of the whole model on a GPU would not show the rounding that its strips may get."""

    def __init__(self, operands: Mapping[str, slice]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._operands = operands
        self.has_rounded = False

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        given = list(args)
        if places := self._operands.get(func.__name__.partition(".")[0]):
            given[places] = map(self._rounded, given[places])
        return func(*given, **(kwargs or {}))

    def _rounded(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype != torch.float32:
            return x
        self.has_rounded = True
        bits = x.view(torch.int32) + (1 << _DROPPED - 1)
        return bits.bitwise_and_(-1 << _DROPPED).view(x.dtype).masked_fill_(x.isnan(), torch.nan)
