"""Padding, and rows that wrap around."""

from __future__ import annotations

import itertools
from typing import Any

import attrs
import torch
import torch.nn.functional as F

from ..ir import Abstract, AbstractTensor, AnfNode, CNode, Shares
from ..ir.size import ARITHMETIC
from .base import (
    Inputs,
    Need,
    Piece,
    Refusal,
    Site,
    extent,
    fixed,
    passed_through,
    put,
    require,
    tensors,
)
from .foreign import Foreign
from .layout import Concat, Slice
from .portable import ATEN, ATEN_AS_ONNX, Found, Portable, rule
from .source import AtenCall, OnnxCall, SourceCall
from .window import (
    Pads,
    clipped,
    flat_pads,
    growth,
    onnx_pads,
    padded,
    paired,
    slid,
    survives,
    written_pad,
)
from .writer import END, OnnxWriter, Value

MODES_OF_ATEN = {"reflection": "reflect", "replication": "replicate"}
MODES_OF_ONNX = {
    "constant": "constant",
    "reflect": "reflect",
    "edge": "replicate",
    "wrap": "circular",
}
_TO_ONNX = {ours: theirs for theirs, ours in MODES_OF_ONNX.items()}


@attrs.frozen
class Pad(Portable):
    """Pads the last `len(pads)` axes, and then crops where an amount is negative.

    `mode` is "constant" (with `value`), "reflect", "replicate" or "circular".
    """

    pads: Pads
    value: float = 0.0
    mode: str = "constant"

    aten_names = ("pad", "constant_pad_nd", "reflection_pad{n}d", "replication_pad{n}d")
    onnx_names = ("Pad",)

    @property
    def shares(self) -> Shares:
        amounts = flat_pads(self.pads)
        if max(amounts, default=0) <= 0:  # a crop is a view
            return Shares.FIRST
        return Shares.PART if min(amounts) < 0 else Shares.NONE

    def infer(self, inputs: Inputs) -> Abstract:
        (x,) = tensors(inputs, 1)
        first = x.rank - len(self.pads)
        require(first >= 0, "pads more axes than there are")
        require(self.mode in _TO_ONNX, f"unknown mode {self.mode!r}")
        require(self.mode == "constant" or self.value == 0, "only constant padding has a value")
        for size, pair in zip(x.dims[first:], self.pads, strict=True):
            if isinstance(size, int) and self.mode in ("reflect", "circular"):
                most = size - (self.mode == "reflect")
                require(max(pair) <= most, f"{self.mode} padding {pair} exceeds {size} rows")
        require(self.mode != "circular" or min(flat_pads(self.pads), default=0) >= 0, "cannot crop")
        grown = (slid(n, 1, 1, 1, pads) for n, pads in zip(x.dims[first:], self.pads, strict=True))
        return AbstractTensor(x.dtype, (*x.dims[:first], *grown))

    def lower(self, x: torch.Tensor) -> Any:
        if self.mode == "constant":
            return padded(x, self.pads, self.value)
        first = x.dim() - len(self.pads)
        added = [(0, 0)] * first + [*growth(self.pads)]
        native = self.mode != "circular" and 3 <= x.dim() <= 5 and x.is_floating_point()
        if native and any(flat_pads(added)) and not any(flat_pads(added[:2])):
            x = F.pad(x, flat_pads(added[2:]), self.mode)
        else:
            for axis, pair in enumerate(added):
                x = self._extended(x, axis, *pair) if any(pair) else x
        for axis, (before, after) in enumerate(self.pads, first):
            if min(before, after) < 0:
                x = torch.ops.aten.slice.Tensor(x, axis, max(-before, 0), min(after, 0) or None)
        return x

    def _extended(self, x: torch.Tensor, axis: int, before: int, after: int) -> torch.Tensor:
        if self.mode == "circular":
            head, tail = [x.narrow(axis, -before, before)], [x.narrow(axis, 0, after)]
        elif self.mode == "reflect":
            head = [x.narrow(axis, 1, before).flip(axis)]
            tail = [x.narrow(axis, -1 - after, after).flip(axis)]
        else:
            head, tail = [x.narrow(axis, 0, 1)] * before, [x.narrow(axis, -1, 1)] * after
        return torch.cat([*(head if before else ()), x, *(tail if after else ())], axis)

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        i = axis - (output.rank - len(self.pads))
        if i < 0 or not any(self.pads[i]):
            return passed_through(self, axis, lo, hi, inputs)
        if self.mode == "circular":
            raise Refusal(f"rows wrap around the ends of axis {axis}")
        a, b, size = lo - self.pads[i][0], hi - self.pads[i][0], extent(inputs[0], axis)
        if self.mode == "reflect":
            need = Need(axis, max(0, min(a, 2 * size - 1 - b)), min(size, max(b, 1 - a)))
            pads = need.lo - a, b - need.hi
        else:
            need, pads = clipped(axis, a, b, size)
        return Piece(attrs.evolve(self, pads=put(self.pads, i, pads)), (need,), lo, hi)

    def expand(self, node: CNode) -> AnfNode | None:
        """Take the rows that wrap around first; then no padded copy has to be whole."""
        (x,) = node.args
        i = next((i for i, pair in enumerate(self.pads) if any(pair)), None)
        if self.mode != "circular" or i is None or 0 in x.tensor.dims:
            return None
        axis, (before, after) = x.tensor.rank - len(self.pads) + i, self.pads[i]
        head = [node.like(Border(axis, -before, 0), [x])] if before else []
        tail = [node.like(Border(axis, 0, after), [x])] if after else []
        joined, rest = node.like(Concat(axis), [*head, x, *tail]), self.pads[i + 1 :]
        return node.like(Pad(rest, mode=self.mode), [joined]) if any(map(any, rest)) else joined

    def scratch_at(self, site: Site) -> int:
        if self.mode == "circular":
            return site.node.abstract.nbytes
        return 0 if self.mode == "constant" else site.dense_copy()

    @classmethod
    def from_aten(cls, call: AtenCall) -> Found:
        amounts = call.ints("pad" if "pad" in call.arguments else "padding")
        if not any(amounts):
            return call.x
        mode = call["mode"] or MODES_OF_ATEN.get(call.name.partition("_")[0], "constant")
        value = (mode == "constant" and call["value"]) or 0.0
        pads = tuple(zip(amounts[-2::-2], amounts[::-2], strict=True))
        return call.emit(cls(pads, value, mode), call.x) if isinstance(value, int | float) else None

    @classmethod
    def from_onnx(cls, call: OnnxCall) -> Found:
        rank, mode = call.x.tensor.rank, MODES_OF_ONNX[call.get("mode", "constant")]
        amounts = paired(call.numbers(1))
        given = dict(zip(map(call.axis, call.numbers(3, range(rank))), amounts, strict=False))
        pairs = (given.get(axis, (0, 0)) for axis in range(rank))
        pads = tuple(itertools.dropwhile(lambda pair: not any(pair), pairs))
        (value,) = (mode == "constant" and call.numbers(2)) or [0]
        if mode != "constant" and min(map(min, pads), default=0) < 0:
            return None  # ONNX crops first
        sides = zip(call.x.tensor.dims[rank - len(pads) :], pads, strict=True)
        if any(isinstance(n, int) and n + min(a, b, a + b) <= 0 for n, (a, b) in sides):
            return None  # nothing of the input is left
        if abs(value) > 1 << 53 and isinstance(value, int):
            return None
        return call.emit(cls(pads, float(value), mode), call.x) if pads else call.x

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        rank = result.rank
        amounts = onnx_pads([*[(0, 0)] * (rank - len(self.pads)), *self.pads])
        grows = max(amounts, default=0) > 0
        if self.mode == "constant" and grows and survives(x.tensor.dims, self.pads):
            return out.op("Pad", x, amounts, self.value or None)
        if self.mode != "circular" or out.opset >= 19:
            return written_pad(out, x, self.pads, rank, self.value, _TO_ONNX[self.mode])
        for axis, (before, after) in enumerate(self.pads, rank - len(self.pads)):
            head = [out.rows(x, axis, -before, END)] if before else []
            x = out.concat([*head, x, *([out.rows(x, axis, 0, after)] if after else [])], axis)
        return x


@rule(ATEN_AS_ONNX, *(f"{name}.default" for name in Pad.aten_names))
def _computed(out: OnnxWriter, op: Foreign, x: Value, amounts: list[Any], *rest: Any) -> Value:
    """Amounts that depend on sizes. ONNX crops first, which is the same only for a constant."""
    mode = MODES_OF_ATEN.get(op.base_name.partition("_")[0], "constant")
    mode = rest[0] if op.base_name == "pad" else mode
    require(mode != "circular" or out.opset >= 19, "wrapping around needs opset 19")
    whole = [0] * (x.tensor.rank - len(amounts) // 2)
    amounts = [*whole, *amounts[-2::-2], *whole, *amounts[::-2]]
    if mode == "constant":
        return out.op("Pad", x, out.vector(amounts), rest[-1] or None)

    def bounded(name: str) -> Value:
        return out.vector(
            [
                out.arithmetic(name, n, 0) if isinstance(n, Value) else ARITHMETIC[name](n, 0)
                for n in amounts
            ]
        )

    return out.op("Pad", out.op("Pad", x, bounded("Max"), mode=_TO_ONNX[mode]), bounded("Min"))


@attrs.frozen
class Border(Portable):
    """A copy of rows `[start, stop)` that are wanted far from where they lie.

    With a negative `start`, both count from the end.
    """

    axis: int
    start: int
    stop: int

    def infer(self, inputs: Inputs) -> Abstract:
        rows = (self.start, self.stop) if self.start >= 0 else (-self.stop, -self.start)
        return Slice(self.axis, *rows).infer(inputs)

    def lower(self, *args: Any) -> Any:
        return args[0].narrow(self.axis, self.start, self.stop - self.start).clone()

    def region(self, axis: int, lo: int, hi: int, inputs: Inputs, output: AbstractTensor) -> Piece:
        if axis == self.axis:
            raise Refusal(f"rows wrap around the ends of axis {axis}")
        return passed_through(self, axis, lo, hi, inputs)

    def expand(self, node: CNode) -> AnfNode | None:
        """Most of an axis is not far from where it lies, and so it may stream."""
        extent = node.args[0].tensor.dims[self.axis]
        if self.start < 0 or not isinstance(extent, int) or 2 * (self.stop - self.start) <= extent:
            return None
        return node.like(Slice(self.axis, self.start, self.stop), node.args)

    def to_onnx(self, out: OnnxWriter, result: AbstractTensor, x: Value) -> Value:
        return out.rows(x, self.axis, self.start, self.stop or END)


def rolled(call: SourceCall[Any], x: AnfNode, axis: int, first: int) -> AnfNode:
    """The rows from `first` on, and then those before it."""
    if not first:
        return x
    ends = (first, fixed(x.tensor.dims[axis])), (0, first)
    return call.emit(Concat(axis), *(call.emit(Border(axis, *rows), x) for rows in ends))


@rule(ATEN, "roll")
def _roll(call: AtenCall) -> Found:
    x, axes = call.x, call.ints("dims")
    require(axes and x.tensor.rank and 0 not in x.tensor.dims, "rolls the flattened tensor")
    for dim, shift in zip(axes, call.ints("shifts"), strict=True):
        x = rolled(call, x, dim % x.tensor.rank, -shift % call.extent(dim))
    return x
