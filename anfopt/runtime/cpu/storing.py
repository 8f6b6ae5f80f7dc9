"""Copies strips into outputs. Strips have their channels innermost and outputs do not, and torch
turns one into the other a number at a time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ...ir import AbstractTensor, Parameter
from ..buffers import is_channels_last
from .arena import ArenaWorkspace
from .native import copies
from .native.batch import Batch, is_addressable, on_heap
from .native.library import Library, library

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
    return is_addressable(x) and x.dtype is torch.float32 and x.numel() >= _FEWEST


@functools.lru_cache(maxsize=64)
def _transposer(shape: Sequence[int], strides: Sequence[int]) -> Batch | None:
    """A place that is expanded is left to torch, which refuses it."""
    found = library()
    if not found or strides[-1] != 1 or 0 in strides:
        return None
    return storer(found, AbstractTensor(torch.float32, tuple(shape)), 1, strides)


def storer(
    found: Library, like: AbstractTensor, inner: int | None, strides: Sequence[int]
) -> Batch | None:
    """Copies a strip, which is adjacent along `inner`, into a place with these strides."""
    launch = copies.restriding(found, Parameter("strip", like), inner, strides)
    place = Parameter("place", like)
    return Batch({place: launch}, [place], {}, on_heap) if launch else None
