"""Checks and conversions of what callers pass: graphs, devices and shapes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

from .. import formats
from ..errors import InputError
from ..ir import AbstractTensor, FuncGraph
from ..signature.model import shape_flags
from ..target.devices import parse_device

Shapes: TypeAlias = Mapping[str, str | Sequence[int]]


def default_device(device: str | torch.device | None) -> str:
    return parse_device("cpu" if device is None else str(device))


def with_shapes(graph: FuncGraph, shape: Shapes | None) -> FuncGraph:
    """`graph` with the named inputs fixed to these sizes."""
    if not shape:
        return graph
    if not isinstance(shape, Mapping):
        raise InputError("shape must map input names to sizes, as in {'x': (1, 3, 720, 1280)}")
    return formats.fix_shapes(graph, {name: _sizes(name, sizes) for name, sizes in shape.items()})


def unfixed_inputs(graph: FuncGraph) -> list[str]:
    """The names of the input tensors with a dynamic extent."""
    return [
        p.name
        for p in graph.parameters
        if isinstance(p.abstract, AbstractTensor) and not p.abstract.is_static
    ]


def shapes_of(graph: FuncGraph, inputs: Sequence[Any]) -> dict[str, Sequence[int]]:
    """The sizes that these flat inputs give to the dynamic ones."""
    given = dict(zip((p.name for p in graph.parameters), inputs, strict=True))
    return {name: given[name].shape for name in unfixed_inputs(graph)}


def require_fixed(graph: FuncGraph, subject: str = "the model") -> None:
    if flags := shape_flags(graph):
        raise InputError(f"{subject} has dynamic inputs: pass {flags}")


def _sizes(name: str, sizes: str | Sequence[int]) -> tuple[int, ...]:
    text = sizes.strip("[]() ") if isinstance(sizes, str) else "x".join(map(str, sizes))
    extents = re.split(r"\s*[xX,\u00d7]\s*", text)
    if not all(re.fullmatch(r"[1-9][0-9]{0,17}", extent) for extent in extents):
        raise InputError(
            f"the shape of {name!r} must be positive whole numbers such as 1x3x720x1280, "
            f"not {sizes!r}"
        )
    return tuple(map(int, extents))


def require_graph(graph: object) -> None:
    if not isinstance(graph, FuncGraph):
        raise InputError(
            "expected a graph (from anfopt.load, anfopt.from_torch or a result's .graph), "
            f"not a {type(graph).__name__}"
        )
