"""One kernel on operands of fixed shapes, described once for the library."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Sequence
from typing import Any

import torch

from ....ir import AnfNode
from ..pieces import Pieces
from . import abi
from .library import Library
from .tasks import Geometry, tasks_for


class Launch:
    """Reads `sources`, and makes a channels-last tensor of `shape`, of which `crops` are the value.

    `dims` has the tensors' dimension for each of N, D, H, W and C, or -1. `terms` is the second
    operand of a Normalize, with one set of terms for each sample and channel. `fields` are those of
    abi.Layer that the geometry does not give; tensors among them are passed by address. `held` is
    whatever else they point into.
    """

    def __init__(
        self,
        library: Library,
        geometry: Geometry,
        dims: Sequence[int],
        operands: Sequence[Pieces],
        shape: Sequence[int],
        crops: Sequence[tuple[int, int, int]] = (),
        terms: AnfNode | None = None,
        held: object = None,
        **fields: Any,
    ) -> None:
        # An axis of one row may be cut from a longer one, so even that needs a place.
        idle = (dim for dim in range(len(operands[0].sizes)) if dim not in dims)
        dims = [next(idle, -1) if dim < 0 else dim for dim in dims]
        self.library, self.geometry, self._dims, self.crops = library, geometry, dims, crops
        self.result_dims = _triples(len(shape)) if geometry.kind is abi.Kind.MOMENTS else dims
        nodes = (piece.source for operand in operands for piece in operand.pieces)
        self.sources: list[tuple[AnfNode, Sequence[int]]] = [
            (n, dims) for n in dict.fromkeys(nodes)
        ]
        """Each with its own `dims`."""
        self.sources += [(terms, _triples(terms.tensor.rank))] if terms else []
        self.operands = [node for node, _ in self.sources]
        self.shape, self.nbytes = tuple(shape), 4 * math.prod(shape)
        inner = (math.prod(shape[i + 1 :]) * shape[1] for i in range(2, len(shape)))
        self.strides = math.prod(shape[1:]), 1, *inner
        self._held = fields, held  # the layer points into them

        machine = library.machine
        tasks = tasks_for(geometry, machine, torch.get_num_threads())
        addressed = {
            k: v.data_ptr() if isinstance(v, torch.Tensor) else v for k, v in fields.items()
        }
        self.layer = abi.Layer(
            kind=geometry.kind,
            tensors=len(self.sources) + 1,
            size=(geometry.batch, *geometry.size, geometry.outputs),
            box=(1, *tasks.box),
            kernel=(1, *geometry.kernel),
            stride=(1, *geometry.stride),
            dilation=(1, *geometry.dilation),
            depth=geometry.depth,
            vectors=geometry.vectors,
            rows=geometry.rows,
            panel_count=geometry.panels,
            task_panels=tasks.panels,
            cached_panels=max(1, machine.core_cache // 16 // geometry.panel_floats(machine.lanes)),
            scratch=tasks.scratch,
            terms=len(self.sources) if terms else 0,
            **dict(zip(("input", "residual"), map(self._operand, operands), strict=False)),
            **{"spread": (1,) * 4} | addressed,
        )

    def _operand(self, operand: Pieces) -> abi.Operand:
        along = operator.itemgetter(*self._dims)  # -1 takes the value that is put last
        number = {source: i for i, source in enumerate(self.operands, 1)}
        words: list[int] = []
        for source, at, start, size in operand.pieces:
            words += number[source], *along((*at, 0)), *along((*start, 0)), *along((*size, 1))
        count = len(operand.pieces)
        array = (abi.Piece * count).from_buffer_copy(struct.pack(f"{len(words)}q", *words))
        return abi.Operand(count, along((*operand.sizes, 1)), array)


def _triples(rank: int) -> tuple[int, ...]:
    """The `dims` of three numbers for each sample and channel: they lie along W."""
    return 0, -1, -1, rank - 1, 1
