"""The native kernels that have no weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ....ir import AbstractTensor, AnfNode, CNode
from ....ops import BatchNorm, MaxPool, Normalize
from ...weights import Weights
from ..pieces import Pieces
from .abi import Kind
from .axes import Axes
from .epilogue import Epilogue
from .launch import Launch
from .library import Library
from .tasks import Geometry


def suits(node: AnfNode) -> bool:
    """Whether the kernels can read or write this node's value."""
    like = node.abstract
    return (
        isinstance(like, AbstractTensor)
        and like.dtype == torch.float32
        and like.is_static
        and 3 <= like.rank <= 5
        and like.numel > 0
    )


def can_pool(node: CNode) -> bool:
    op = node.callee
    return (
        isinstance(op, MaxPool)
        and node.tensor.rank == len(op.kernel) + 2
        and math.prod(k * d for k, d in zip(op.kernel, op.dilations, strict=True)) <= 256
    )


def pooling(node: CNode, library: Library, operand: Pieces) -> Launch:
    op, (batch, channels, *size) = node.callee, node.tensor.sizes
    assert isinstance(op, MaxPool)
    axes = Axes.of(range(len(size)))
    kernel, stride, dilation = map(axes.along, (op.kernel, op.stride, op.dilations))
    geometry = Geometry(
        Kind.MAXIMUM, batch, axes.along(size), channels, channels, kernel, stride, dilation
    )
    pad = (0, *axes.along([before for before, _ in op.pads], 0))
    return Launch(library, geometry, axes.dims, [operand], node.tensor.sizes, pad=pad)


def joining(library: Library, operand: Pieces) -> Launch:
    """Copies the pieces together."""
    return _by_element(Kind.COPY, library, [operand])


def elementwise(
    node: CNode, library: Library, after: Epilogue, weights: Weights, operands: Sequence[Pieces]
) -> Launch:
    """Applies `node` if it is a norm, and then the epilogue."""
    op, lanes = node.callee, library.machine.lanes
    fields = after.fields_in_order(weights, operands[0].sizes[1], lanes)
    if isinstance(op, Normalize):
        fields["terms"] = node.args[1]
    elif isinstance(op, BatchNorm):

        def terms(*vectors: torch.Tensor) -> torch.Tensor:
            mean, variance, weight, bias = (vector.double() for vector in vectors)
            rows = torch.stack([mean, weight * (variance + op.eps).rsqrt(), bias]).float()
            return F.pad(rows, (0, -len(mean) % lanes))

        fields["weights"] = weights.made((op, lanes), node.args[1:], terms)
    return _by_element(Kind.ELEMENTWISE, library, operands, **fields)


def moments(library: Library, operand: Pieces) -> Launch:
    """Over all spatial axes."""
    batch, channels, *size = operand.sizes
    return _by_element(Kind.MOMENTS, library, [operand], (batch, channels, *[1] * len(size), 3))


def _by_element(
    kind: Kind,
    library: Library,
    operands: Sequence[Pieces],
    shape: Sequence[int] = (),
    **fields: Any,
) -> Launch:
    batch, channels, *size = operands[0].sizes
    axes = Axes.of(range(len(size)))
    geometry = Geometry(kind, batch, axes.along(size), channels, channels, depth=channels)
    return Launch(library, geometry, axes.dims, operands, shape or operands[0].sizes, **fields)
