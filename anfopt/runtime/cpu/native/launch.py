"""One kernel on operands of fixed shapes, described once for the library."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ....ir import AnfNode
from ..pieces import Order, Pieces, in_order
from ..views import View, dense_strides
from . import abi
from .geometry import Geometry
from .library import Library
from .tasks import tasks_for

TYPES = {
    torch.float32: abi.Type.FLOAT32,
    torch.bfloat16: abi.Type.BFLOAT16,
    torch.float16: abi.Type.FLOAT16,
}


class Source(NamedTuple):
    """A tensor that a kernel reads, from `offset` elements on. Along each of N, D, H, W and C it
    moves by `steps` times the stride of one of the tensor's `dims`; where that is -1, by
    so many elements."""

    node: AnfNode
    dims: Sequence[int]
    steps: Sequence[int]
    offset: int = 0

    @classmethod
    def along(cls, node: AnfNode, dims: Sequence[int]) -> Source:
        return cls(node, dims, [int(dim >= 0) for dim in dims])

    def within(self, view: View) -> Source:
        """The same elements, if the node's value is this view."""
        strides = in_order(view.strides, self.dims)
        steps = [step * stride for step, stride in zip(self.steps, strides, strict=True)]
        return Source(view.base, [-1] * len(steps), steps, view.offset)


class Result(NamedTuple):
    """A dense tensor, of which `crops` are the value. A kernel writes it in these `steps` along N,
    D, H, W and C."""

    shape: Sequence[int]
    strides: Sequence[int]
    steps: Sequence[int]
    crops: Sequence[tuple[int, int, int]] = ()
    dtype: torch.dtype = torch.float32

    @classmethod
    def channels_last(cls, shape: Sequence[int], dims: Sequence[int]) -> Result:
        strides = dense_strides(shape, [0, *range(2, len(shape)), 1])
        return cls(tuple(shape), strides, in_order(strides, dims, 0))

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def for_node(self, order: Order) -> Result:
        """With the axes of a node that the kernel takes in this order."""
        back = [order.index(axis) for axis in range(max(order) + 1)]
        return self._replace(shape=in_order(self.shape, back), strides=in_order(self.strides, back))


class Launch:
    """Makes `result` of the pieces of `operands`, and of whole tensors, the `others`.

    `dims` has the operands' dimension for each of N, D, H, W and C, or -1. The last `term_count` of
    the others are the layer's terms. `fields` are those of abi.Layer that the geometry does not
    give; tensors among them are passed by address. `held` is whatever else they point into.
    """

    def __init__(
        self,
        library: Library,
        geometry: Geometry,
        result: Result,
        dims: Sequence[int] = (),
        operands: Sequence[Pieces] = (),
        others: Sequence[Source] = (),
        term_count: int = 0,
        held: object = None,
        **fields: Any,
    ) -> None:
        dtype = operands[0].pieces[0].source.tensor.dtype if operands else torch.float32
        geometry = geometry._replace(is_half=dtype != torch.float32)
        self.library, self.geometry, self.result = library, geometry, result._replace(dtype=dtype)
        self.dims, self.sources = dims, list[Source]()
        described = [self._described(operand, dims) for operand in operands]
        self.sources += others
        self._held = fields, held  # the layer points into them

        machine = library.machine
        tasks = tasks_for(geometry, machine, torch.get_num_threads())
        addressed = {
            k: v.data_ptr() if isinstance(v, torch.Tensor) else v for k, v in fields.items()
        }
        self.layer = abi.Layer(
            kind=geometry.kind,
            type=TYPES[dtype],
            tensors=len(self.sources) + 1,
            size=(geometry.batch, *geometry.size, geometry.outputs),
            box=(1, *tasks.box),
            parted=abi.D + geometry.parted,
            kernel=(1, *geometry.kernel),
            stride=(1, *geometry.stride),
            dilation=(1, *geometry.dilation),
            depth=geometry.depth,
            vectors=geometry.vectors,
            fold=geometry.fold,
            rows=geometry.rows,
            panel_count=geometry.panels,
            task_panels=tasks.panels,
            cached_panels=max(1, machine.core_cache // 16 // geometry.panel_floats(machine.lanes)),
            scratch=tasks.scratch,
            terms=len(self.sources) + 1 - term_count,
            **dict(zip(("input", "residual"), described, strict=False)),
            **{"spread": (1,) * 4} | addressed,
        )

    @property
    def operands(self) -> list[AnfNode]:
        return [source.node for source in self.sources]

    @property
    def pitch(self) -> int:
        """The result repeats after so many bytes which thread writes what."""
        axis, steps = self.geometry.parted, self.result.steps
        extent = self.geometry.size[axis] * self.layer.spread[abi.D + axis]
        return int(extent * steps[abi.D + axis] * self.result.dtype.itemsize)

    def read_through(self, views: Mapping[AnfNode, View]) -> None:
        self.sources = [s.within(views[s.node]) if s.node in views else s for s in self.sources]

    def _described(self, operand: Pieces, dims: Sequence[int]) -> abi.Operand:
        """Adds the tensors that its pieces lie in to the sources."""
        # An axis of one row may be cut from a longer one, so even that needs a place.
        idle = (dim for dim in range(len(operand.sizes)) if dim not in dims)
        dims = [next(idle, -1) if dim < 0 else dim for dim in dims]
        own = in_order(operand.order, dims, -1)
        nodes = dict.fromkeys(piece.source for piece in operand.pieces)
        number = {node: i for i, node in enumerate(nodes, len(self.sources) + 1)}
        moving = [-1 if dim in operand.repeated else dim for dim in own]
        self.sources += [Source.along(node, moving) for node in nodes]
        along = operator.itemgetter(*own)  # -1 takes the value that is put last
        words: list[int] = []
        for source, at, start, size in operand.pieces:
            words += number[source], *along((*at, 0)), *along((*start, 0)), *along((*size, 1))
        count = len(operand.pieces)
        array = (abi.Piece * count).from_buffer_copy(struct.pack(f"{len(words)}q", *words))
        return abi.Operand(count, in_order(operand.sizes, dims), array)
