"""Torch operators from outside, which stream because a plugin has said what they read.

Nothing is known of how such an operator pads, so a piece is the operator itself on an excerpt of
its operands. The rows that the excerpt's false borders have spoilt are then cropped.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, Self, TypeAlias

import attrs
import torch

from ..ir import Abstract, AbstractTensor, ShapeError, as_tensor
from .base import (
    Inputs,
    Layout,
    Need,
    Op,
    Piece,
    Refusal,
    dense,
    extent,
    put,
    require,
    spatial_axes,
)
from .foreign import Foreign, Operand, mapped
from .pointwise import broadcast, broadcast_needs
from .statistics import widened
from .tracers import unwatched
from .window import Pads, padded, slid, under_window

Arguments: TypeAlias = Mapping[str, Any]
"""A call's arguments by the names of the schema. A tensor has only its `shape` and `dtype`."""


class Excerpt(NamedTuple):
    """Given `needs` of the tensor arguments with these names and all of the others, the operator
    yields its result from row `first` on.

    `pace` is how far the needs move for each row of the result. `arguments` replace the call's.
    """

    needs: Mapping[str, Need]
    first: int
    pace: Fraction | int = 1
    arguments: Arguments | None = None


RegionRule: TypeAlias = Callable[[Arguments, int, int, int], Excerpt | None]
"""For the arguments, an axis and the rows `lo` and `hi`. None refuses the axis."""

REGION_RULES: dict[str, RegionRule] = {}
"""By the operator's full name, as in "mylib.blur.default"."""


@attrs.frozen
class Custom(Op):
    """A custom torch operator whose region rule a plugin gives, less `crops` rows of its result.

    `call` has the result's dtype, but no shape. A call is taken to hold `scratch` times the bytes
    of its operands and result.
    """

    call: Foreign
    crops: Pads = attrs.field(default=(), kw_only=True)
    scratch: int = attrs.field(default=0, kw_only=True)

    computes_halo = True
    result_layout = Layout.ROW_MAJOR

    @property
    def type_name(self) -> str:
        return self.call.type_name

    @property
    def dtype(self) -> torch.dtype:
        return as_tensor(self.call.result).dtype

    def infer(self, inputs: Inputs) -> Abstract:
        self.call.infer(inputs)
        whole = self._uncropped([as_tensor(each) for each in inputs])
        require(len(self.crops) in (0, whole.rank), "needs a crop for every axis")
        for axis, crop in enumerate(self.crops):
            whole = whole.resized(axis, slid(whole.dims[axis], 1, 1, 1, (-crop[0], -crop[1])))
        return whole

    def lower(self, *args: Any) -> Any:
        result = dense(self.call.lower(*map(dense, args)))
        return padded(result, [(-before, -after) for before, after in self.crops])

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        crops = self.crops or ((0, 0),) * output.rank
        start, stop = lo + crops[axis][0], hi + crops[axis][0]
        piece = self._covering(axis, start, stop, [as_tensor(each) for each in inputs])
        assert isinstance(piece.op, Custom)
        crops = put(crops, axis, (start - piece.lo, piece.hi - stop))
        op = attrs.evolve(piece.op, crops=crops if any(map(any, crops)) else ())
        return Piece(op, piece.needs, lo, hi, piece.pace)

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        return as_tensor(output).numel

    def scratch_bytes(self, inputs: Inputs, output: Abstract) -> int:
        operands = [as_tensor(each) for each in inputs]
        return self.scratch * widened([*operands, self._uncropped(operands)])

    def _uncropped(self, operands: list[AbstractTensor]) -> AbstractTensor:
        require(all(each.is_static for each in operands), "its region rule needs fixed sizes")
        return _on_meta(self.call, tuple(operands))

    def _covering(self, axis: int, lo: int, hi: int, operands: list[AbstractTensor]) -> Piece:
        """The piece, before any crop, whose rows include `[lo, hi)` of the uncropped result."""
        rule = REGION_RULES.get(f"{self.call.domain}.{self.call.name}")
        if rule is None:
            raise Refusal(f"no plugin has given {self.type_name} a region rule")
        if (excerpt := rule(self.call.named(operands), axis, lo, hi)) is None:
            raise Refusal(f"the rule of {self.type_name} refuses axis {axis}")
        needs = {i: n for name, n in excerpt.needs.items() for i in places(self.call, name)}
        given = [
            each.resized(needs[i].axis, needs[i].hi - needs[i].lo) if i in needs else each
            for i, each in enumerate(operands)
        ]
        op = self._with_arguments(excerpt.arguments or {})
        end = excerpt.first + op._uncropped(given).sizes[axis]
        return Piece(op, tuple(map(needs.get, range(len(given)))), excerpt.first, end, excerpt.pace)

    def _with_arguments(self, changed: Arguments) -> Self:
        names = [formal.name for formal in self.call.schema.arguments]
        args, kwargs = list(self.call.args), dict(self.call.kwargs)
        for name, value in changed.items():
            if (place := names.index(name)) < len(args):
                args[place] = value
            else:
                kwargs[name] = value
        args_now, kwargs_now = mapped((args, list(kwargs.items())), lambda item: item)
        return attrs.evolve(self, call=attrs.evolve(self.call, args=args_now, kwargs=kwargs_now))


def places(call: Foreign, name: str) -> list[int]:
    """Which operands are the tensors of the argument `name`."""
    names = [formal.name for formal in call.schema.arguments]
    if name not in names:
        raise KeyError(f"there is no argument {name!r}, only {', '.join(names)}")
    items: list[Any] = []
    mapped((dict(zip(names, call.args, strict=False)) | dict(call.kwargs)).get(name), items.append)
    return [item.index for item in items if isinstance(item, Operand)]


@functools.lru_cache(maxsize=1024)
def _on_meta(call: Foreign, operands: tuple[AbstractTensor, ...]) -> AbstractTensor:
    """What the operator's fake kernel gives."""
    with unwatched():
        empty = [torch.empty(each.sizes, dtype=each.dtype, device="meta") for each in operands]
        try:
            return AbstractTensor.of(call.lower(*empty))
        except Exception as error:  # it is the plugin's code
            raise ShapeError(f"its fake kernel failed: {error}") from error


@attrs.frozen
class CustomPointwise(Custom):
    """A custom torch operator that is declared pointwise, with torch's broadcasting."""

    is_elementwise = True

    def _uncropped(self, operands: list[AbstractTensor]) -> AbstractTensor:
        return AbstractTensor(self.dtype, broadcast([each.dims for each in operands]))

    def _covering(self, axis: int, lo: int, hi: int, operands: list[AbstractTensor]) -> Piece:
        rank = max(each.rank for each in operands)
        return Piece(self, broadcast_needs(axis, lo, hi, operands, rank), lo, hi)


@attrs.frozen
class CustomWindow(Custom):
    """A custom torch operator that is declared a window on the last axes of the operands `over`.

    It reads the whole axis before those, and makes `channels` of it, or else as many. Any earlier
    axes are a batch, which can be cut if it `parts_batch`.
    """

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    pads: Pads
    over: tuple[int, ...] = (0,)
    channels: int | None = None
    parts_batch: bool = True

    def flops(self, inputs: Inputs, output: Abstract) -> int:
        return 2 * as_tensor(output).numel * math.prod(self.kernel)

    def named_axes(self, output: AbstractTensor) -> dict[str, int]:
        return spatial_axes(output, len(self.kernel))

    def _uncropped(self, operands: list[AbstractTensor]) -> AbstractTensor:
        x, count = operands[self.over[0]], len(self.kernel)
        require(all(operands[i].rank == x.rank >= count for i in self.over), "the ranks differ")
        windows = zip(x.dims[-count:], self.kernel, self.stride, self.pads, strict=True)
        spatial = (slid(size, kernel, stride, 1, pads) for size, kernel, stride, pads in windows)
        leading = (
            x.dims[:-count] if self.channels is None else (*x.dims[: -count - 1], self.channels)
        )
        return AbstractTensor(self.dtype, (*leading, *spatial))

    def _covering(self, axis: int, lo: int, hi: int, operands: list[AbstractTensor]) -> Piece:
        x = operands[self.over[0]]
        i = axis - (x.rank - len(self.kernel))
        if i == -1 or (i < 0 and not self.parts_batch):
            raise Refusal(f"{self.type_name} reads the whole of axis {axis}")
        kernel, stride, pads = (self.kernel[i], self.stride[i], self.pads[i]) if i >= 0 else _SAME
        rows = under_window(lo, hi, kernel, stride, 1, pads[0])
        first = max(rows.start // stride, 0)  # the excerpt starts in phase with the stride
        need = Need(axis, first * stride, min(rows.stop, extent(x, axis)))
        made = slid(need.hi - need.lo, kernel, stride, 1, pads)
        assert isinstance(made, int)
        needs = tuple(need if place in self.over else None for place in range(len(operands)))
        return Piece(self, needs, first, first + made, stride)


_SAME = 1, 1, (0, 0)
"""The kernel, stride and padding along an axis of a batch."""
