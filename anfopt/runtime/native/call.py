"""One call of the library: the layer is described once, and each run passes only its tensors."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...errors import InputError
from ...ir import AnfNode
from ..pieces import Pieces
from ..subpixel import cropped
from . import abi
from .library import Library
from .tasks import Geometry, tasks_for

Allocator = Callable[[Sequence[int], Sequence[int]], torch.Tensor]
"""Makes a float32 tensor of these sizes and dense strides."""


def on_heap(sizes: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    return torch.empty_strided(sizes, strides, dtype=torch.float32, device="cpu")


class NativeCall:
    """Takes the values of `sources`, and returns a channels-last tensor of `shape`, less `crops`.

    `dims` has the tensors' dimension for each of N, D, H, W and C, or -1. `fields` are those of
    abi.Layer that the geometry does not give; tensors among them are passed by address.
    `terms` is the second operand of a Normalize, with one set of terms for each channel.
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
        **fields: Any,
    ) -> None:
        nodes = (piece.source for operand in operands for piece in operand.pieces)
        self.sources: list[AnfNode] = list(dict.fromkeys(nodes))
        self._operands = len(self.sources)
        self.sources += [terms] if terms else []
        self.geometry, self._library, self._crops, self._dims = geometry, library, crops, dims
        self.allocate: Allocator = on_heap
        self.nbytes = 4 * math.prod(shape)
        self._expected = [torch.Size(source.tensor.sizes) for source in self.sources[: self._operands]]
        self._shape = tuple(shape)
        self._strides = [math.prod(shape[i + 1 :]) * shape[1] for i in range(len(shape))]
        self._strides[:2] = math.prod(shape[1:]), 1
        self._pack = struct.Struct(f"{(len(self.sources) + 1) * (len(shape) + 1)}q").pack
        self._held = fields  # the layer points into them

        machine = library.machine
        tasks = tasks_for(geometry, machine, torch.get_num_threads())
        defaults = {"pad": (0,) * 4, "spread": (1,) * 4}
        self._layer = abi.Layer(
            kind=geometry.kind,
            tensors=len(self.sources) + 1,
            rank=len(shape),
            dims=tuple(dims),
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
            **defaults
            | {k: v.data_ptr() if isinstance(v, torch.Tensor) else v for k, v in fields.items()},
        )
        self._address = ctypes.addressof(self._layer)

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        result = self.allocate(self._shape, self._strides)
        words = [result.data_ptr(), *self._strides]
        for tensor, shape in zip(tensors, self._expected, strict=False):
            if tensor.shape != shape or tensor.dtype is not torch.float32 or not tensor.is_cpu:
                raise InputError(
                    f"expected float32 of shape {tuple(shape)} on the CPU, not {tensor.dtype} of "
                    f"shape {tuple(tensor.shape)} on {tensor.device}"
                )
            if tensor.is_neg():  # its memory holds the opposite numbers
                return self(*(each.resolve_neg() for each in tensors))
            words.append(tensor.data_ptr())
            words += tensor.stride()
        for terms in tensors[self._operands :]:  # the three terms of a channel lie along W
            steps = terms.stride(0) * (len(terms) > 1), *terms.stride()[1:-2], terms.stride(-1)
            words += terms.data_ptr(), *steps
        _, run, team = self._library
        if run(self._address, self._pack(*words), team, torch.get_num_threads()):
            raise MemoryError("there is no memory left for a kernel's scratch")
        return cropped(result, self._crops)

    def _operand(self, operand: Pieces) -> abi.Operand:
        def along(values: Sequence[int], missing: int) -> tuple[int, ...]:
            return tuple(missing if dim < 0 else values[dim] for dim in self._dims)

        number = {source: i for i, source in enumerate(self.sources, 1)}
        pieces = [
            abi.Piece(number[source], along(at, 0), along(start, 0), along(size, 1))
            for source, at, start, size in operand.pieces
        ]
        array = (abi.Piece * len(pieces))(*pieces)
        return abi.Operand(len(pieces), along(operand.sizes, 1), array)
