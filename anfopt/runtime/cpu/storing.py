"""Copies strips into outputs. Strips have their channels innermost and outputs do not, and torch
turns one into the other a number at a time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ...ir import AbstractTensor, Parameter
from ..buffers import is_channels_last, is_opaque
from .arena import ArenaWorkspace
from .native import layers
from .native.batch import Batch, on_heap
from .native.launch import Result
from .native.library import library
from .pieces import in_order, pieces_of

_FEWEST = 1 << 15
"""The elements that are worth a kernel."""


class NativeWorkspace(ArenaWorkspace):
    """For a loop that may use the native kernels."""

    def store(self, strip: torch.Tensor, place: torch.Tensor) -> None:
        is_turned = _suits(strip) and _suits(place) and is_channels_last(strip)
        if is_turned and (copy := _transposer(place.shape, place.stride())):
            copy.fill([strip], [place])
            torch.autograd.graph.increment_version(place)  # a backward pass may have saved it
        else:
            super().store(strip, place)


def _suits(x: Any) -> bool:
    if type(x) is not torch.Tensor or is_opaque(x) or not x.is_cpu or x.is_neg():
        return False
    return x.dtype is torch.float32 and x.numel() >= _FEWEST and x.dim() <= 5


@functools.lru_cache(maxsize=64)
def _transposer(shape: Sequence[int], strides: Sequence[int]) -> Batch | None:
    """The kernel takes the last axis for its channels, and the channels for its columns. A place
    that is expanded is left to torch, which refuses it."""
    found, last = library(), len(shape) - 1
    if not found or strides[last] != 1 or 0 in strides:
        return None
    if min(shape[1], shape[last]) < found.machine.lanes:
        return None
    like, order = AbstractTensor(torch.float32, tuple(shape)), (0, last, *range(2, last), 1)
    strip, place = Parameter("strip", like), Parameter("place", like)
    launch = layers.joining(found, pieces_of(strip, order, set()))
    launch.result = Result(shape, strides, in_order(in_order(strides, order), launch.dims, 0))
    return Batch({place: launch}, [place], {}, on_heap)
