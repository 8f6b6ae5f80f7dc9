"""Which nodes the native kernels take, and with which algorithm."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ...ir import AbstractTensor, AnfNode, CNode
from ...ops import Conv, ConvBase, ConvTranspose, MaxPool
from .. import subpixel
from ..pieces import Pieces
from . import abi, weights
from .abi import Kind
from .epilogue import Epilogue, Once
from .launch import Launch
from .library import Library, Machine
from .tasks import Geometry, Triple, tasks_for

MOST_TRANSFORMED = 16 << 20
"""Winograd's largest tile makes weights four times as large: it may make a layer's this large."""

_MOST_SCRATCH = 8
"""In cores' caches. Only the windows of a very dilated convolution are spread wider."""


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


class Choice(NamedTuple):
    """A kind of kernel, and the spatial axis of the tensors that each of D, H and W stands for."""

    kind: Kind
    axes: tuple[int, ...]
    rows: int = 1
    vectors: int = 1

    def along(self, values: Sequence[int], missing: int = 1) -> Triple:
        d, h, w = (missing if axis < 0 else values[axis] for axis in self.axes)
        return d, h, w

    @property
    def dims(self) -> list[int]:
        return [0, *(-1 if axis < 0 else axis + 2 for axis in self.axes), 1]


def _plain_axes(count: int) -> tuple[int, ...]:
    return tuple(max(-1, axis) for axis in range(count - 3, count))


class Convolution:
    """A convolution node. A transposed one is an ordinary one for each phase of its stride."""

    def __init__(self, node: CNode, library: Library) -> None:
        op = node.callee
        assert isinstance(op, ConvBase)
        self.node, self.op, self.library = node, op, library
        self.inputs, self.outputs = op.channels(node.args[1].tensor)
        self.kernel: Sequence[int] = node.args[1].tensor.sizes[2:]
        self.size: Sequence[int] = node.tensor.sizes[2:]
        self.phases: Sequence[int] = (1,) * len(self.kernel)
        self.conv, self.crops = op, list[tuple[int, int, int]]()
        if isinstance(op, ConvTranspose):
            sizes = node.args[0].tensor.sizes, self.kernel, node.tensor.sizes
            self.conv, self.kernel, self.size, self.crops = subpixel.blocks(op, *sizes)
            self.phases = op.stride

    def choose(self, winograd: bool) -> Choice | None:
        """The algorithm that is estimated to be fastest, or None if torch's should be."""
        op, machine = self.op, self.library.machine
        axes = _plain_axes(len(self.kernel))
        if op.groups > 1 and op.groups == self.inputs == self.outputs:
            choices = [Choice(Kind.DEPTHWISE, axes)]
        elif op.groups > 1 and 2 * self.outputs < op.groups * min(machine.lanes, 8):
            return None
        else:
            vectors = _vectors(math.ceil(self.outputs / op.groups / machine.lanes))
            choices = [Choice(Kind.DIRECT, axes, 1, vectors)]
            choices += self._winograd(axes, vectors) if winograd else ()
        tasks = {c: tasks_for(self.geometry(c), machine, torch.get_num_threads()) for c in choices}
        # Winograd must gain clearly, for its larger weights and rounding errors.
        best = min(tasks, key=lambda c: tasks[c].cycles * (1.15 if c.kind is Kind.WINOGRAD else 1))
        return best if self._is_compact(best, machine) else None

    def needs_finite(self, choice: Choice) -> bool:
        """Whether a NaN or an infinity would reach outputs whose windows do not hold it."""
        return choice.kind is Kind.WINOGRAD or subpixel.adds_taps(self.node)

    def geometry(self, choice: Choice) -> Geometry:
        groups = 1 if choice.kind is Kind.DEPTHWISE else self.op.groups
        width = choice.vectors * self.library.machine.lanes
        panels = math.prod(self.phases) * groups * math.ceil(self.outputs / groups / width)
        return Geometry(
            choice.kind,
            self.node.tensor.sizes[0],
            choice.along(self.size),
            self.inputs,
            self.outputs,
            choice.along(self.kernel),
            choice.along(self.conv.stride),
            choice.along(self.conv.dilation),
            depth=self.inputs // groups,
            vectors=choice.vectors,
            panels=1 if choice.kind is Kind.DEPTHWISE else panels,
            rows=choice.rows,
        )

    def launch(
        self, choice: Choice, operands: Sequence[Pieces], after: Epilogue, once: Once
    ) -> Launch:
        geometry, phases = self.geometry(choice), choice.along(self.phases)
        key = choice, self.op.groups, self.op.type_name, phases
        fields = once(key, self.node.args[1:], functools.partial(self._packed, choice), True)
        fields = fields | after.fields(
            once, key, self.outputs, functools.partial(self._by_lane, choice)
        )
        grown = (n * phase for n, phase in zip(self.size, self.phases, strict=True))
        return Launch(
            self.library,
            geometry,
            choice.dims,
            operands,
            (geometry.batch, self.outputs, *grown),
            self.crops,
            pad=(0, *choice.along([before for before, _ in self.conv.pads], 0)),
            spread=(1, *phases),
            **fields,
        )

    def _winograd(self, axes: tuple[int, ...], vectors: int) -> list[Choice]:
        op, kernel = self.op, self.kernel
        if not isinstance(op, Conv) or max(*op.stride, op.groups) > 1:
            return []
        three = [k == 3 and d == 1 for k, d in zip(kernel, op.dilation, strict=True)]
        choices = []
        if three[-1] and len(kernel) < 3:  # any other axis is summed over, as D is
            choices.append(Choice(Kind.WINOGRAD, (axes[1], -1, axes[2]), 1, vectors))
        if three[-2:] == [True, True]:
            choices += [Choice(Kind.WINOGRAD, axes, rows, vectors) for rows in (2, 4)]
        size = self.node.args[1].abstract.nbytes
        return [
            c for c in choices if c.rows == 1 or size * (c.rows + 2) * 2 / 3 <= MOST_TRANSFORMED
        ]

    def _is_compact(self, choice: Choice, machine: Machine) -> bool:
        scratch = tasks_for(self.geometry(choice), machine, torch.get_num_threads()).scratch
        return 4 * scratch <= _MOST_SCRATCH * machine.core_cache

    def _packed(
        self, choice: Choice, weight: torch.Tensor, bias: torch.Tensor | None = None
    ) -> dict[str, Any]:
        op, width = self.op, choice.vectors * self.library.machine.lanes
        lanes = self._by_lane(choice, weight.new_zeros(self.outputs) if bias is None else bias)
        if choice.kind is Kind.DEPTHWISE:
            taps = F.pad(weight.flatten(1).T, (0, -self.outputs % width)).contiguous()
            return {"weights": taps, "bias": lanes}
        if choice.kind is Kind.WINOGRAD:
            shaped = weight.reshape(*weight.shape[:2], *choice.along(self.kernel))
            packed = weights.for_winograd(shaped, choice.rows, width)
        else:
            weight = subpixel.weights(op, weight)[0] if isinstance(op, ConvTranspose) else weight
            packed = weights.for_direct(weight, math.prod(self.phases) * op.groups, width)
        depth = self.inputs // op.groups
        table = weights.panel_table(
            choice.along(self.phases), op.groups, depth, self.outputs, width
        )
        return {"weights": packed, "bias": lanes, "panels": (abi.Panel * len(table))(*table)}

    def _by_lane(self, choice: Choice, values: torch.Tensor) -> torch.Tensor:
        """A value for each output channel, laid out as the panels are."""
        phases, groups = math.prod(self.phases), self.op.groups
        parts = 1 if choice.kind is Kind.DEPTHWISE else phases * groups
        width = choice.vectors * self.library.machine.lanes
        return weights.in_panels(values.repeat(phases), parts, width)


def _vectors(needed: int) -> int:
    """The vectors in a panel that waste the least. A single one leaves the multipliers waiting."""
    return min((2, 3, 1), key=lambda n: math.ceil(needed / n) * (n if n > 1 else 1.2))


def can_pool(node: CNode, machine: Machine) -> bool:
    op = node.callee
    return (
        isinstance(op, MaxPool)
        and node.tensor.rank == len(op.kernel) + 2
        and node.tensor.sizes[1] >= machine.lanes
        and math.prod(k * d for k, d in zip(op.kernel, op.dilations, strict=True)) <= 256
    )


def pooling(node: CNode, library: Library, operand: Pieces) -> Launch:
    op, (batch, channels, *size) = node.callee, node.tensor.sizes
    assert isinstance(op, MaxPool)
    choice = Choice(Kind.MAXIMUM, _plain_axes(len(size)))
    kernel, stride, dilation = map(choice.along, (op.kernel, op.stride, op.dilations))
    geometry = Geometry(
        choice.kind, batch, choice.along(size), channels, channels, kernel, stride, dilation
    )
    pad = (0, *choice.along([before for before, _ in op.pads], 0))
    return Launch(library, geometry, choice.dims, [operand], node.tensor.sizes, pad=pad)


def joining(library: Library, operand: Pieces) -> Launch:
    """Copies the pieces together."""
    return _by_element(Kind.COPY, library, [operand])


def elementwise(
    library: Library, operands: Sequence[Pieces], terms: AnfNode | None, after: Epilogue, once: Once
) -> Launch:
    """Normalizes the first operand, if there are `terms`, and applies the epilogue."""
    by_lane = functools.partial(weights.in_panels, parts=1, width=library.machine.lanes)
    fields = after.fields(once, Kind.ELEMENTWISE, operands[0].sizes[1], by_lane)
    return _by_element(Kind.ELEMENTWISE, library, operands, terms=terms, **fields)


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
    choice = Choice(kind, _plain_axes(len(size)))
    geometry = Geometry(kind, batch, choice.along(size), channels, channels, depth=channels)
    return Launch(library, geometry, choice.dims, operands, shape or operands[0].sizes, **fields)
