"""Test inputs. No one kind suits every model, so there are several, to be tried in turn."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..ir import AbstractTensor, FuncGraph
from ..pipeline.arguments import shapes_of, with_shapes
from ..report.differences import spatial_axes
from ..signature.model import example_inputs

_SETTING = 4
"""A vector of up to this many floats is a setting, such as a scale, and is the same in all."""


class Sample(NamedTuple):
    """Flat inputs, and a few words on what they are."""

    name: str
    inputs: Sequence[Any]


def samples(graph: FuncGraph) -> Iterator[Sample]:
    """Seeded inputs for `graph`, the likeliest to suit it first. Each is made when asked for.

    They differ in the float tensors alone. Noise leads, as it has both signs and no two rows
    alike; but half types have too little range and precision to spare for what it does to a
    model that was trained on pictures.
    """
    kinds = dict(_KINDS)
    if any(_is_half(weight.abstract) for weight in graph.weights()):
        kinds = {_PICTURE: kinds[_PICTURE]} | kinds
    for name, kind in kinds.items():
        inputs = example_inputs(graph)
        signals = [value for value in inputs if _is_signal(value)]
        for signal in signals:
            signal.copy_(kind(signal))
        yield Sample(name if signals else _NOISE, inputs)
        if not signals:
            return


def sized_for(graph: FuncGraph, sample: Sample | None) -> FuncGraph:
    """`graph` with its dynamic inputs fixed to the sizes of `sample`, if there is one."""
    return with_shapes(graph, shapes_of(graph, sample.inputs)) if sample else graph


def _is_half(abstract: AbstractTensor) -> bool:
    return abstract.dtype in (torch.float16, torch.bfloat16)


def _is_signal(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return False
    return value.numel() > (_SETTING if value.dim() < 2 else 0)


def _patches(noise: torch.Tensor, side: int) -> torch.Tensor:
    """`noise` in squares: along each spatial axis, `side` elements repeat the first of them."""
    for axis in spatial_axes(noise.shape):
        noise = noise.index_select(axis, torch.arange(noise.shape[axis]) // side * side)
    return noise


def _picture(noise: torch.Tensor, low: float, high: float) -> torch.Tensor:
    """Flat areas and edges at several scales, under some grain."""
    noise = noise.float()
    areas = 0.3 * noise
    for side in (3, 11, 37):
        areas += 0.4 * _patches(noise, side)
    return areas.sigmoid_().mul_(high - low).add_(low)


def _print(noise: torch.Tensor) -> torch.Tensor:
    """Lines of dark marks on a light ground, from -1 to 1. Detectors answer to little else."""
    noise = noise.float()
    axes = spatial_axes(noise.shape)
    grey = noise[tuple(slice(None if axis in axes else 1) for axis in range(noise.dim()))]
    marks = _patches(grey, 2) > _patches(grey, 8).mul(0.2) + grey.mean()
    for axis, (period, inked) in zip(reversed(axes), ((9, 7), (28, 12)), strict=False):
        places = torch.arange(noise.shape[axis]).reshape(-1, *[1] * (noise.dim() - axis - 1))
        marks &= places % period >= period - inked
    return (0.85 - 1.7 * marks + 0.03 * noise).clamp_(-1, 1)


_NOISE, _PICTURE = "noise", "a picture from 0 to 1"
_KINDS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    _NOISE: lambda noise: noise,
    _PICTURE: functools.partial(_picture, low=0, high=1),
    "a page of print from -1 to 1": _print,
    "faint noise": lambda noise: noise / 20,
    "a picture from 1 to 255": functools.partial(_picture, low=1, high=255),
    "loud noise": lambda noise: noise * 200,
}
"""Each is made from the noise of `example_inputs`."""
