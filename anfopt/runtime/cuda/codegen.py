"""Writes the Triton source of a kernel, for operands of given strides.

Nothing of the graph reaches the source but numbers and the formulas of its operators. Each
program takes a tile of `x`, the flattened axes that are kept, by `r`, those that are summed.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ...ir import AnfNode, CNode
from ...ops.composite import Fusion, as_sum, is_sum
from ...ops.formulas import formula
from ...ops.statistics import accumulator

_TILE = 2048
_PROGRAMS = 2048
"""An atomic sum is cut into about this many programs, enough to fill a large GPU."""
_RUN = 256
"""Tiles are added in runs of this many, or the rounding error would grow with their number."""

PRELUDE = """
import triton
import triton.language as tl

@triton.jit
def larger(a, b):
    return tl.where((a > b) | (a != a), a, b)

@triton.jit
def smaller(a, b):
    return tl.where((a < b) | (a != a), a, b)

@triton.jit
def root(a):
    if a.dtype == tl.float32:
        return tl.sqrt_rn(a)
    else:
        return tl.sqrt(a)

@triton.jit
def sigmoid(a):
    return 1 / (1 + tl.exp(-a))

@triton.jit
def expm1(a):
    u = tl.exp(a)
    return tl.where(u == 1, a, tl.where(tl.abs(a) < 1, (u - 1) * (a / tl.log(u)), u - 1))

@triton.jit
def log1p(a):
    u = 1 + a
    return tl.where(u == 1, a, tl.where(tl.abs(a) < 1, tl.log(u) * (a / (u - 1)), tl.log(u)))

@triton.jit
def tanh(a):
    m = expm1(-2 * tl.abs(a))
    return tl.where(a < 0, m, -m) / (2 + m)

"""


class Source(NamedTuple):
    """`text` defines `kernel`, which takes the operands and then the results."""

    text: str
    programs: int


class Axis(NamedTuple):
    """One or more axes that lie one inside the other in every tensor, and its stride in each."""

    size: int
    strides: tuple[int, ...]


def generate(
    fusion: Fusion, order: Sequence[int], strides: Sequence[Sequence[int]], atomic: bool
) -> Source:
    """`strides` are those of each operand and result, with 0 along the axes that it lacks."""
    return _Writer(fusion, order, strides, atomic).source()


def merged_axes(
    shape: Sequence[int], axes: Sequence[int], strides: Sequence[Sequence[int]]
) -> list[Axis]:
    merged: list[Axis] = []
    for axis in axes:
        size, steps = shape[axis], tuple(own[axis] for own in strides)
        if merged and merged[-1].strides == tuple(size * step for step in steps):
            size *= merged.pop().size
        merged.append(Axis(size, steps))
    return merged


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")


def converted(value: str, own: torch.dtype, dtype: torch.dtype) -> str:
    """A value as `dtype`. Half types are held in float32, rounded as torch would store them."""
    if dtype == torch.bool:
        return value if own == dtype else f"({value} != 0)"
    wide = accumulator(dtype)
    value = value if accumulator(own) == wide else f"{value}.to({type_name(wide)})"
    return (
        value if dtype in (own, wide) else f"{value}.to({type_name(dtype)}).to({type_name(wide)})"
    )


def _number(value: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return f"tl.full([1, 1], {int(bool(value))}, tl.int1)"
    text = repr(float(value)) if math.isfinite(value) else f'float("{float(value)}")'
    return f"tl.full([1, 1], {text}, {type_name(accumulator(dtype))})"


def expression(step: CNode, names: Mapping[AnfNode, str]) -> str:
    """The value of a pointwise node, from the `names` of its operands."""
    found, dtype = formula(step), step.tensor.dtype
    assert found is not None
    operands = [
        converted(names[each], each.tensor.dtype, wanted)
        if isinstance(each, AnfNode)
        else _number(each, wanted)
        for each, wanted in found.operands
    ]
    return converted(f"({found.text.format(*operands)})", accumulator(dtype), dtype)


class _Writer:
    def __init__(
        self, fusion: Fusion, order: Sequence[int], strides: Sequence[Sequence[int]], atomic: bool
    ) -> None:
        self.fusion, self.atomic = fusion, atomic
        shape, parameters = fusion.shape, fusion.graph.parameters
        moving = [axis for axis in order if shape[axis] > 1]
        self.axes = {
            "x": merged_axes(shape, [a for a in moving if a not in fusion.axes], strides),
            "r": merged_axes(shape, [a for a in moving if a in fusion.axes], strides),
        }
        self.kept, self.summed = (math.prod(a.size for a in self.axes[index]) for index in "xr")
        # The tile is long in the direction of memory.
        if moving and moving[-1] in fusion.axes:
            self.columns = min(power_of_two(self.summed), _TILE)
            self.rows = min(power_of_two(self.kept), _TILE // self.columns)
        else:
            most = _TILE // min(power_of_two(self.summed), 16)
            self.rows = min(power_of_two(self.kept), most)
            self.columns = min(power_of_two(self.summed), _TILE // self.rows)
        self.tiles = -(-self.kept // self.rows)
        steps = -(-self.summed // self.columns)
        parts = max(min(_PROGRAMS // self.tiles, steps // 2), 1) if atomic else 1
        steps = -(-steps // parts)
        self.runs = -(-steps // _RUN)
        self.steps = -(-steps // self.runs)
        self.share = self.runs * self.steps * self.columns
        self.parts = -(-self.summed // self.share)
        reach = max(sum(n * step for n, step in zip(shape, own, strict=True)) for own in strides)
        self.is_large = max(reach, 2 * math.prod(shape)) + _TILE >= 1 << 31
        self.pointers = len(strides)
        self.targets = {node: i for i, node in enumerate(fusion.outputs, len(parameters))}
        self.targets |= {value: parameters.index(buffer) for buffer, value in fusion.added}
        self.names: dict[AnfNode, str] = {
            node: f"v{i}" for i, node in enumerate((*parameters, *fusion.steps))
        }

    def source(self) -> Source:
        sums = [node for node in self.fusion.steps if is_sum(node)]
        tile = f"[{self.rows}, {self.columns}]"

        def zeros(suffix: str) -> list[str]:
            return [
                f"{self.names[node]}{suffix} = tl.full({tile}, 0, {type_name(_wide(node))})"
                for node in sums
            ]

        lines = [
            "program = tl.program_id(0)" + ".to(tl.int64)" * self.is_large,
            f"x = program % {self.tiles} * {self.rows} + tl.arange(0, {self.rows})[:, None]",
            f"x_in = x < {self.kept}",
        ]
        if sums:
            step = [
                f"r = first + step * {self.columns} + tl.arange(0, {self.columns})[None, :]",
                f"r_in = r < {self.summed}",
                *self._body(),
            ]
            start = f"program // {self.tiles} * {self.runs} + run"
            run = [
                f"first = ({start}) * {self.steps * self.columns}",
                *zeros("_run"),
                f"for step in range({self.steps}):",
                *indented(step),
                *(f"{self.names[node]} += {self.names[node]}_run" for node in sums),
            ]
            lines += [*zeros(""), f"for run in range({self.runs}):", *indented(run)]
            lines += [line for node in sums for line in self._finish(node)]
        else:
            lines += self._body()
        header = f"def kernel({', '.join(f'p{i}' for i in range(self.pointers))}):"
        text = PRELUDE + "\n".join(["@triton.jit", header, *indented(lines), ""])
        return Source(text, self.tiles * self.parts)

    def _body(self) -> list[str]:
        lines, buffers = [], dict(self.fusion.added)
        for index, node in enumerate(self.fusion.graph.parameters):
            if node not in buffers:
                address, mask = self._address(index)
                widen = f".to({type_name(accumulator(node.tensor.dtype))})"
                widen *= node.tensor.dtype.is_floating_point
                lines.append(f"{self.names[node]} = tl.load({address}, {mask}){widen}")
                lines += self._store(node)
        for step in self.fusion.steps:
            name = self.names[step]
            if is_sum(step):
                lines.append(f"{name}_run += tl.where(r_in, {self.names[step.args[0]]}, 0.0)")
                continue
            lines.append(f"{name} = {expression(step, self.names)}")
            lines += self._store(step)
        return lines

    def _finish(self, node: CNode) -> list[str]:
        name, divisor = self.names[node], as_sum(node).divisor
        total = f"tl.sum({name}, 1)[:, None]" + (
            f" / {_number(divisor, _wide(node))}" if divisor else ""
        )
        return [f"{name}_total = {total}", *self._store(node, "_total")]

    def _store(self, node: AnfNode, suffix: str = "") -> list[str]:
        if node not in self.targets:
            return []
        index = self.targets[node]
        address, mask = self._address(index)
        value = f"{self.names[node]}{suffix}.to({type_name(node.tensor.dtype)})"
        if index < len(self.fusion.graph.parameters):
            if self.atomic:
                return [f'tl.atomic_add({address}, {value}, {mask}, sem="relaxed")']
            value = f"tl.load({address}, {mask}) + {value}"
        return [f"tl.store({address}, {value}, {mask})"]

    def _address(self, tensor: int) -> tuple[str, str]:
        """Where a tensor's elements of the tile lie, and which of them exist."""
        terms, masks = [f"p{tensor}"], []
        for index, axes in self.axes.items():
            inner, count = math.prod(axis.size for axis in axes), len(terms)
            for number, axis in enumerate(axes):
                inner //= axis.size
                if stride := int(axis.strides[tensor]):
                    term = index + f" // {inner}" * (inner > 1) + f" % {axis.size}" * (number > 0)
                    terms.append(term + f" * {stride}" * (stride > 1))
            if len(terms) > count:
                masks.append(f"{index}_in")
        # What is written has the shape of the tile even where an axis has one element.
        if "x_in" not in masks and (not masks or self.kept == 1):
            terms.append("x * 0")
            masks.append("x_in")
        return " + ".join(terms), " & ".join(masks)


def _wide(node: CNode) -> torch.dtype:
    return accumulator(node.args[0].tensor.dtype)


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]
