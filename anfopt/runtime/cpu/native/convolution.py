"""Which algorithm a convolution gets, and its weights for that."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ....ir import AbstractTensor, AnfNode, CNode, Parameter
from ....ops import Conv, ConvBase, ConvTranspose, MatMul, Permute, Reshape
from ....ops.conv import is_exact
from ...weights import Weights
from .. import subpixel
from ..pieces import Pieces
from . import abi, packing
from .abi import Kind
from .epilogue import Epilogue
from .geometry import Axes, Geometry
from .launch import Launch, Result
from .layers import has_feature
from .library import Library
from .tasks import most_scratch, tasks_for

MOST_TRANSFORMED = 16 << 20
"""Winograd's largest tile makes weights several times as large: a layer's may become this large."""

_WIDE = 128
"""From so many channels on, multiplying takes far longer than an epilogue that is not fused."""

_PANELS = (2, 1), (3, 1), (1, 1), (2, 2), (3, 2), (2, 4), (1, 4), (1, 8)
"""The vectors and folds that product.h has kernels for."""

_WINOGRAD_MARGIN = 1.15
"""Winograd must gain clearly, for its larger weights and rounding errors."""

_REPACKING_MARGIN = 1.15
"""So must a layout that would lie in memory beside one that another plan has packed."""


class Choice(NamedTuple):
    """`rows` are those of a Winograd tile, and `vectors` those of a panel. A panel with few
    channels for its vectors takes `fold` input channels at once."""

    kind: Kind
    axes: Axes
    rows: int = 1
    vectors: int = 1
    fold: int = 1


class Convolution:
    """A convolution node. A transposed one is an ordinary one for each phase of its stride."""

    def __init__(self, node: CNode, library: Library, weights: Weights) -> None:
        op = node.callee
        assert isinstance(op, ConvBase)
        self.node, self.op, self.library, self.weights = node, op, library, weights
        self.inputs, self.outputs = op.channels(node.args[1].tensor)
        self.kernel: Sequence[int] = node.args[1].tensor.sizes[2:]
        self.size: Sequence[int] = node.tensor.sizes[2:]
        self.phases: Sequence[int] = (1,) * len(self.kernel)
        self.conv, self.crops = op, list[tuple[int, int, int]]()
        if isinstance(op, ConvTranspose):
            sizes = node.args[0].tensor.sizes, self.kernel, node.tensor.sizes
            self.conv, self.kernel, self.size, self.crops = subpixel.blocks(op, *sizes)
            self.phases = op.stride
        extents = zip(
            node.args[0].tensor.sizes[2:],
            self.kernel,
            node.tensor.sizes[2:],
            self.conv.pads,
            self.phases,
            strict=True,
        )
        self.axes = Axes.of(i for i, each in enumerate(extents) if each != (1, 1, 1, (0, 0), 1))
        """Those along which anything happens."""

    def agreed(self, winograd: bool) -> Choice | None:
        """All of a module's steps share one packed weight: the first to meet it chooses."""
        op, weight, choices = self.op, self.node.args[1], self.weights.choices
        key = self.weights.key(weight), op.type_name, op.stride, op.dilation, op.groups, self.axes
        if (key, winograd) not in choices:
            choice = self.choose(winograd)
            is_tiled = choice and choice.kind is Kind.WINOGRAD
            if is_tiled and not self.weights.made(_suits_winograd, [weight], _suits_winograd):
                choice = self.choose(False)
            choices[key, winograd] = choice
        found: Choice | None = choices[key, winograd]
        return found

    def choose(self, winograd: bool) -> Choice | None:
        """The algorithm that is estimated to be fastest, or None if torch's should be."""
        threads, cycles = torch.get_num_threads(), dict[Choice, float]()
        for choice in self._choices(winograd):
            tasks = tasks_for(self.geometry(choice), self.library.machine, threads)
            if tasks.scratch <= most_scratch(threads):
                margin = _WINOGRAD_MARGIN if choice.kind is Kind.WINOGRAD else 1
                if self.weights.has_made(*self._stored_as(choice)):
                    margin /= _REPACKING_MARGIN
                cycles[choice] = tasks.cycles * margin
        best = min(cycles, key=cycles.__getitem__, default=None)
        return None if best and best.kind is Kind.DIRECT and self._gains_by_pairs() else best

    def _gains_by_pairs(self) -> bool:
        """Whether the layer is wide, and torch multiplies its type two numbers to a lane."""
        is_wide = min(self.inputs, self.outputs) >= _WIDE * self.op.groups
        return is_wide and self.node.tensor.dtype == torch.bfloat16 and has_feature("avx512_bf16")

    def geometry(self, choice: Choice) -> Geometry:
        groups = 1 if choice.kind is Kind.DEPTHWISE else self.op.groups
        width = self._width(choice)
        panels = math.prod(self.phases) * groups * math.ceil(self.outputs / groups / width)
        batch, size = self.node.tensor.sizes[0], choice.axes.along(self.size)
        if self._stacks_samples(choice):
            batch, size = 1, (batch, *size[1:])
        return Geometry(
            choice.kind,
            batch,
            size,
            self.inputs,
            self.outputs,
            choice.axes.along(self.kernel),
            choice.axes.along(self.conv.stride),
            choice.axes.along(self.conv.dilation),
            depth=self.inputs // groups,
            vectors=choice.vectors,
            panels=1 if choice.kind is Kind.DEPTHWISE else panels,
            rows=choice.rows,
            fold=choice.fold,
            phases=math.prod(self.phases),
            is_half=self.node.tensor.dtype != torch.float32,
        )

    def launch(self, choice: Choice, after: Epilogue, operands: Sequence[Pieces]) -> Launch:
        layout, by_lane = self._layout(choice), functools.partial(self._by_lane, choice)
        fields = self._weights_for(choice) | after.fields(
            self.weights, layout, self.outputs, by_lane
        )
        dims = [-1, 0, *choice.axes.dims[2:]] if self._stacks_samples(choice) else choice.axes.dims
        grown = (n * phase for n, phase in zip(self.size, self.phases, strict=True))
        result = Result.channels_last((self.node.tensor.sizes[0], self.outputs, *grown), dims)
        return Launch(
            self.library,
            self.geometry(choice),
            result._replace(crops=self.crops),
            dims,
            operands,
            pad=(0, *choice.axes.along([before for before, _ in self.conv.pads], 0)),
            spread=(1, *choice.axes.along(self.phases)),
            **fields,
        )

    def _width(self, choice: Choice) -> int:
        """The channels of a panel."""
        return choice.vectors * self.library.machine.lanes // choice.fold

    def _layout(self, choice: Choice) -> Hashable:
        """All that decides how the weights are packed."""
        lanes, phases = self.library.machine.lanes, choice.axes.along(self.phases)
        tile = choice if choice.kind is Kind.WINOGRAD else choice._replace(axes=Axes.of([]))
        return tile, self.op.type_name, self.op.groups, phases, lanes

    def _choices(self, winograd: bool) -> list[Choice]:
        op, machine = self.op, self.library.machine
        if op.groups > 1 and op.groups == self.inputs == self.outputs:
            return [Choice(Kind.DEPTHWISE, self.axes)]
        each = self.outputs // op.groups
        depth = self.inputs // op.groups
        most_fold = max(fold for _, fold in _PANELS if depth % fold == 0)
        if op.groups * math.prod(self.phases) > 1 and 2 * each * most_fold < machine.lanes:
            return []  # most lanes would be idle
        panel = _panel(each, depth, math.prod(self.kernel), machine.lanes)
        direct = Choice(Kind.DIRECT, self.axes, 1, *panel)
        is_tileable = winograd and (op.groups == 1 or depth >= machine.lanes)
        return [direct, *self._winograd()] if is_tileable else [direct]

    def _winograd(self) -> list[Choice]:
        op, axes, lanes = self.op, self.axes, self.library.machine.lanes
        if max(self.conv.stride) > 1 or subpixel.adds_taps(self.node):
            return []
        deep, height, width = axes.along(self.kernel)
        panel = _panel(self.outputs // op.groups, self.inputs // op.groups, deep, lanes)
        choices, is_flat = [], axes.d < 0 and isinstance(op, Conv)
        if width >= 3 and is_flat:  # the other axis is summed over, as D is
            choices.append(Choice(Kind.WINOGRAD, Axes(axes.h, -1, axes.w), 1, *panel))
        if height == width == 3:
            choices.append(Choice(Kind.WINOGRAD, axes, 2, *panel))
        transformed = 4 * self.node.args[1].tensor.numel * ((width + 3) / width) ** 2
        if height == width in (2, 3) and transformed <= MOST_TRANSFORMED:
            choices.append(Choice(Kind.WINOGRAD, axes, 4, *panel))
        return choices

    def _stacks_samples(self, choice: Choice) -> bool:
        """Whether the batch stands for D, so that one task can take several small samples."""
        return choice.axes.d < 0

    def _stored_as(self, choice: Choice) -> tuple[Hashable, Sequence[AnfNode]]:
        """The key of the packed weights, and the nodes whose values they are made of."""
        layout, operands = self._layout(choice), self.node.args[1:]
        if choice.kind is Kind.WINOGRAD:
            return (layout, *map(self.weights.key, operands)), ()
        return layout, operands

    def _weights_for(self, choice: Choice) -> dict[str, Any]:
        """Winograd's weights are made of the direct kernel's, on which it also falls back."""
        is_tiled = choice.kind is Kind.WINOGRAD
        plain = choice._replace(kind=Kind.DIRECT, axes=self.axes, rows=1) if is_tiled else choice
        pack = functools.partial(self._packed, plain)
        fields: dict[str, Any] = self.weights.made(*self._stored_as(plain), pack)
        if is_tiled:
            transform = functools.partial(self._transformed, choice, fields["weights"])
            return fields | dict(self.weights.made(*self._stored_as(choice), transform))
        return fields

    def _transformed(self, choice: Choice, direct: torch.Tensor) -> dict[str, torch.Tensor]:
        kernel, groups = choice.axes.along(self.kernel), self.op.groups
        plain = packing.unfolded(direct, choice.fold)
        by_input = plain.reshape(groups, -1, self.inputs // groups, plain.shape[2])
        gains = [packing.gains(group, self.library.machine.lanes) for group in by_input]
        return {
            "weights": packing.for_winograd(direct, kernel, choice.rows),
            "gains": torch.cat(gains),
            "direct_weights": direct,
        }

    def _packed(
        self, choice: Choice, weight: torch.Tensor, bias: torch.Tensor | None = None
    ) -> dict[str, Any]:
        op, width, weight = self.op, self._width(choice), weight.float()
        lanes = self._by_lane(choice, weight.new_zeros(self.outputs) if bias is None else bias)
        if choice.kind is Kind.DEPTHWISE:
            taps = F.pad(weight.flatten(1).T, (0, -self.outputs % width)).contiguous()
            return {"weights": taps, "bias": lanes}
        phases, kernel = map(choice.axes.along, (self.phases, weight.shape[2:]))
        depth = self.inputs // op.groups
        table = packing.panel_table(phases, kernel, op.groups, depth, self.outputs, width)
        fields = {"bias": lanes, "panels": (abi.Panel * len(table))(*table)}
        weight = subpixel.weights(op, weight)[0] if isinstance(op, ConvTranspose) else weight
        direct = packing.for_direct(weight, math.prod(phases) * op.groups, width)
        return fields | {"weights": packing.folded(direct, choice.fold)}

    def _by_lane(self, choice: Choice, values: torch.Tensor) -> torch.Tensor:
        """A value for each output channel, laid out as the panels are."""
        phases, groups = math.prod(self.phases), self.op.groups
        parts = 1 if choice.kind is Kind.DEPTHWISE else phases * groups
        panels = packing.in_panels(values.float().repeat(phases), parts, self._width(choice))
        return F.pad(panels.flatten(), (0, self.library.machine.lanes))  # a whole vector is read


def as_convolution(product: CNode, sizes: Sequence[int], weights: Weights) -> CNode:
    """A Linear, or a MatMul with a constant matrix, on an operand of these channels-first sizes."""
    (_, matrix, *bias), ones = product.args, (1,) * (len(sizes) - 2)
    turned = [CNode(Permute((1, 0)), [matrix])] if isinstance(product.callee, MatMul) else []
    matrix = [matrix, *turned][-1]
    weight = CNode(Reshape((*matrix.tensor.sizes, *ones)), [matrix])
    weights.add([*turned, weight])
    x = Parameter("x", AbstractTensor(product.tensor.dtype, tuple(sizes)))
    return CNode(Conv(ones, ((0, 0),) * len(ones), ones), [x, weight, *bias])


def _suits_winograd(weight: torch.Tensor) -> bool:
    return not is_exact(weight) and not _is_sparse(weight)


def _is_sparse(weight: torch.Tensor) -> bool:
    """Whether filters leave out much of their window, as masked and diagonal ones do. Winograd's
    guard would take an output to be as strong as inputs that it does not read."""
    used = (weight != 0).flatten(2)
    filters, channels = (used.any(dim=(axis, 2)).count_nonzero() for axis in (1, 0))
    return bool(used.count_nonzero() < 0.75 * filters * channels * used.shape[2])


def _panel(outputs: int, depth: int, taps: int, lanes: int) -> tuple[int, int]:
    """The vectors and the fold that take the fewest instructions for a pixel."""

    def instructions(shape: tuple[int, int]) -> float:
        vectors, fold = shape
        finishing = 3 * math.ceil(vectors / fold)
        finishing += sum(2 * math.ceil(vectors / n) for n in (2, 4, 8) if n <= fold)
        step = vectors if vectors > 1 else 1.25  # a single one leaves the multipliers waiting
        panels = math.ceil(outputs * fold / (vectors * lanes))
        return panels * (taps * depth / fold * step + finishing)

    return min((p for p in _PANELS if depth % p[1] == 0 and p[1] <= lanes), key=instructions)
