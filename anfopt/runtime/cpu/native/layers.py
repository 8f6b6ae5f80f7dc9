"""The native kernels other than convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ....ir import AbstractTensor, AnfNode, CNode, Shares
from ....ops import AvgPool, BatchNorm, MaxPool, Normalize, Pad, Reduce, Resize, Upsample
from ....ops.pool import PoolBase
from ...weights import Weights
from ..pieces import Pieces
from .abi import Kind, Sampling
from .epilogue import Epilogue
from .geometry import Axes, Geometry
from .launch import TYPES, Launch, Result, Source
from .library import Library

_FASTER_IN_TORCH = {
    torch.bfloat16: ("amx_bf16", "bf16"),
    torch.float16: ("amx_fp16", "avx512_fp16", "fp16_arith"),
}
"""With any of these features, a processor multiplies the type several times as fast as float32."""


def has_feature(*names: str) -> bool:
    return any(map(torch.cpu.get_capabilities().get, names))


def is_plain(node: AnfNode) -> bool:
    """Whether the value is a tensor of a fixed shape and some elements, in a type that suits."""
    like = node.abstract
    if not isinstance(like, AbstractTensor) or like.dtype not in TYPES:
        return False
    return (
        like.is_static and like.numel > 0 and not has_feature(*_FASTER_IN_TORCH.get(like.dtype, ()))
    )


def is_single(node: AnfNode) -> bool:
    """Whether it is plain, and float32 too."""
    return is_plain(node) and node.tensor.dtype == torch.float32


def suits(node: AnfNode) -> bool:
    """Whether the kernels can read or write this node's value with its own axes."""
    return is_plain(node) and 3 <= node.tensor.rank <= 5


def can_pool(node: CNode) -> bool:
    op = node.callee
    assert isinstance(op, PoolBase)
    span = math.prod(k * d for k, d in zip(op.kernel, op.dilations, strict=True))
    if node.tensor.rank != len(op.kernel) + 2 or span > 256:
        return False
    return isinstance(op, MaxPool) or _divisor(node) is not None


def _divisor(node: CNode) -> int | None:
    """Of an AvgPool, if all its windows have the same."""
    assert isinstance(node.callee, AvgPool) and node.args[0].tensor.is_static
    op = node.callee.floored(node.args[0].tensor.sizes[2:])
    is_even = (op.count_include_pad or max(map(max, op.pads)) <= 0) and not any(op.uncounted)
    return op.divisor or (math.prod(op.kernel) if is_even else None)


def pooling(node: CNode, library: Library, weights: Weights, operand: Pieces) -> Launch:
    """An average is a depthwise convolution with ones, whose sums are divided."""
    op, (batch, channels, *size) = node.callee, node.tensor.sizes
    assert isinstance(op, PoolBase)
    axes, kind, fields = Axes.of(range(len(size))), Kind.MAXIMUM, {}
    if isinstance(op, AvgPool):
        lanes, divisor = library.machine.lanes, _divisor(node)
        assert divisor is not None
        shape = 1 + math.prod(op.kernel), channels + -channels % lanes
        terms = weights.made((AvgPool, shape), [], lambda: _zeros_then_ones(shape))
        after = Epilogue((), scales=float(divisor), divides=True)
        kind, fields = Kind.DEPTHWISE, after.fields_in_order(weights, channels, lanes)
        fields |= {"bias": terms[0], "weights": terms[1:]}
    kernel, stride, dilation = map(axes.along, (op.kernel, op.stride, op.dilations))
    geometry = Geometry(kind, batch, axes.along(size), channels, channels, kernel, stride, dilation)
    pad = (0, *axes.along([before for before, _ in op.pads], 0))
    result = Result.channels_last(node.tensor.sizes, axes.dims)
    return Launch(library, geometry, result, axes.dims, [operand], pad=pad, **fields)


def _zeros_then_ones(shape: tuple[int, int]) -> torch.Tensor:
    rows = torch.ones(shape, dtype=torch.float32, device="cpu")
    rows[0] = 0
    return rows


def joining(library: Library, operand: Pieces) -> Launch:
    """Copies the pieces together."""
    return by_element(Kind.COPY, library, [operand])


def elementwise(
    node: CNode, library: Library, weights: Weights, after: Epilogue, operands: Sequence[Pieces]
) -> Launch:
    """Applies `node` if it is a norm, and then the epilogue."""
    op, lanes = node.callee, library.machine.lanes
    fields = after.fields_in_order(weights, operands[0].sizes[1], lanes)
    if isinstance(op, Normalize):
        terms = node.args[1]
        fields |= {"others": [Source.along(terms, _triples(terms.tensor.rank))], "term_count": 1}
    elif isinstance(op, BatchNorm):

        def stacked(*vectors: torch.Tensor) -> torch.Tensor:
            mean, variance, weight, bias = (vector.double() for vector in vectors)
            rows = torch.stack([mean, weight * (variance + op.eps).rsqrt(), bias]).float()
            return F.pad(rows, (0, -len(mean) % lanes))

        fields["weights"] = weights.made((op, lanes), node.args[1:], stacked)
    return by_element(Kind.ELEMENTWISE, library, operands, **fields)


def is_zero_padding(node: CNode) -> bool:
    op = node.callee
    assert isinstance(op, Pad)
    is_spatial = len(op.pads) <= node.tensor.rank - 2
    return op.mode == "constant" and op.value == 0 and op.shares is Shares.NONE and is_spatial


def padding(
    node: CNode, library: Library, weights: Weights, after: Epilogue, operands: Sequence[Pieces]
) -> Launch:
    op, (batch, channels, *size) = node.callee, node.tensor.sizes
    assert isinstance(op, Pad)
    axes = Axes.of(range(len(size)))
    geometry = Geometry(Kind.ELEMENTWISE, batch, axes.along(size), channels, channels)
    fields = after.fields_in_order(weights, channels, library.machine.lanes)
    befores = [0] * (len(size) - len(op.pads)) + [before for before, _ in op.pads]
    result = Result.channels_last(node.tensor.sizes, axes.dims)
    pad = 0, *axes.along(befores, 0)
    return Launch(library, geometry, result, axes.dims, operands, pad=pad, **fields)


def moments(library: Library, operand: Pieces) -> Launch:
    """Over all spatial axes."""
    batch, channels, *size = operand.sizes
    launch = by_element(Kind.MOMENTS, library, [operand])
    shape = (batch, channels, *[1] * len(size), 3)
    launch.result = Result.channels_last(shape, _triples(len(shape)))
    return launch


def sums(node: CNode, library: Library, operand: Pieces) -> Launch:
    """A sum or a mean over all spatial axes."""
    op = node.callee
    assert isinstance(op, Reduce)
    divisor = math.prod(operand.sizes[2:]) if op.kind == "mean" else op.divisor or 1
    launch = by_element(Kind.SUMS, library, [operand], scale=divisor)
    launch.result = Result.channels_last(node.tensor.sizes, (0, -1, -1, -1, 1))
    return launch


def _triples(rank: int) -> tuple[int, ...]:
    """The dims of three numbers for each sample and channel: they lie along W."""
    return 0, -1, -1, rank - 1, 1


def by_element(kind: Kind, library: Library, operands: Sequence[Pieces], **fields: Any) -> Launch:
    """A kernel whose result has the shape of its operands."""
    batch, channels, *size = sizes = operands[0].sizes
    axes = Axes.of(range(len(size)))
    extents, dims = axes.along(size), axes.dims
    if axes.d < 0 and kind not in (Kind.MOMENTS, Kind.SUMS) and "others" not in fields:
        # Samples are alike, so the batch can stand for D, and a task take several small ones.
        batch, extents, dims = 1, (batch, *extents[1:]), [-1, 0, *dims[2:]]
    geometry = Geometry(kind, batch, extents, channels, channels, depth=channels)
    return Launch(library, geometry, Result.channels_last(sizes, dims), dims, operands, **fields)


def resampling(
    node: CNode, library: Library, weights: Weights, after: Epilogue, operands: Sequence[Pieces]
) -> Launch:
    """A Resize or an Upsample, as tables of rows and their shares."""
    batch, channels, *size = node.tensor.sizes
    axes = Axes.of(range(len(size)))
    tables = [_table(node, axis) for axis in axes]
    # As windows, which bound the input that a box of the result reads.
    spans = [int((picks[:, -1] - picks[:, 0]).max()) + 1 for picks, _ in tables]
    paces = [int(picks.diff(dim=0, prepend=picks[:1]).max().clamp(min=1)) for picks, _ in tables]
    kernel, stride = map(Axes(0, 1, 2).along, (spans, paces))
    geometry = Geometry(
        Kind.RESAMPLE,
        batch,
        axes.along(size),
        channels,
        channels,
        kernel,
        stride,
        depth=channels,
    )
    samplings = (Sampling(p.shape[1], p.data_ptr(), shares.data_ptr()) for p, shares in tables)
    fields = after.fields_in_order(weights, channels, library.machine.lanes)
    fields["samplings"] = (Sampling * 3)(*samplings)
    result = Result.channels_last(node.tensor.sizes, axes.dims)
    return Launch(library, geometry, result, axes.dims, operands, held=tables, **fields)


def _table(node: CNode, axis: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row of the result along a spatial axis, the rows that it reads and their shares."""
    op = node.callee
    taps: Sequence[tuple[torch.Tensor, torch.Tensor | None]]
    if axis < 0:
        taps = [(torch.zeros(1, dtype=torch.int64, device="cpu"), None)]
    elif isinstance(op, Upsample):
        taps = [(torch.arange(node.tensor.sizes[2 + axis], device="cpu") // op.factors[axis], None)]
    else:
        assert isinstance(op, Resize)
        size = node.args[0].tensor.sizes[2 + axis]
        taps = op.taps(op.axes[axis], size, torch.float32, torch.device("cpu"))
    shares = [torch.ones_like(rows) if share is None else share for rows, share in taps]
    return torch.stack([rows for rows, _ in taps], 1), torch.stack(shares, 1).float()
