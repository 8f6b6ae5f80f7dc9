"""Resize and Upsample as tables of rows and their shares."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ....ir import CNode
from ....ops import Resize, Upsample
from ...weights import Weights
from ..pieces import Pieces
from . import abi
from .axes import Axes
from .epilogue import Epilogue
from .launch import Launch
from .library import Library
from .tasks import Geometry

_CPU = torch.device("cpu")


def resampling(
    node: CNode, library: Library, after: Epilogue, weights: Weights, operands: Sequence[Pieces]
) -> Launch:
    batch, channels, *size = node.tensor.sizes
    axes = Axes.of(range(len(size)))
    tables = [_table(node, axis) for axis in axes]
    # As windows, which bound the input that a box of the result reads.
    spans = [int((picks[:, -1] - picks[:, 0]).max()) + 1 for picks, _ in tables]
    paces = [int(picks.diff(dim=0, prepend=picks[:1]).max().clamp(min=1)) for picks, _ in tables]
    kernel, stride = map(Axes(0, 1, 2).along, (spans, paces))
    geometry = Geometry(
        abi.Kind.RESAMPLE,
        batch,
        axes.along(size),
        channels,
        channels,
        kernel,
        stride,
        depth=channels,
    )
    samplings = (abi.Sampling(p.shape[1], p.data_ptr(), shares.data_ptr()) for p, shares in tables)
    fields = after.fields_in_order(weights, channels, library.machine.lanes)
    fields["samplings"] = (abi.Sampling * 3)(*samplings)
    return Launch(library, geometry, axes.dims, operands, node.tensor.sizes, held=tables, **fields)


def _table(node: CNode, axis: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row of the result along a spatial axis, the rows that it reads and their shares."""
    op = node.callee
    taps: Sequence[tuple[torch.Tensor, torch.Tensor | None]]
    if axis < 0:
        taps = [(torch.zeros(1, dtype=torch.int64, device=_CPU), None)]
    elif isinstance(op, Upsample):
        taps = [(torch.arange(node.tensor.sizes[2 + axis], device=_CPU) // op.factors[axis], None)]
    else:
        assert isinstance(op, Resize)
        taps = op.taps(op.axes[axis], node.args[0].tensor.sizes[2 + axis], torch.float32, _CPU)
    shares = [torch.ones_like(rows) if share is None else share for rows, share in taps]
    return torch.stack([rows for rows, _ in taps], 1), torch.stack(shares, 1).float()
