"""Writes the Triton source of the kernels for norms.

Extents and strides are arguments, so that one compiled kernel serves strips of any size. As in
`codegen`, a program takes a tile of `x`, here the channels of each sample, by `r`, the other axes.
Moments are triples of a count, a mean and a sum of squared deviations.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...analysis.norms import NormKernel, channel_axes
from ...ir import CNode
from ...ops import GroupNorm, NormTerms
from ...ops.statistics import accumulator
from .codegen import (
    PRELUDE,
    Source,
    converted,
    expression,
    indented,
    merged_axes,
    power_of_two,
    type_name,
)

PROGRAMS = 704
"""A tensor is cut into about this many programs. Seven fit on a multiprocessor, so they fill a
large GPU and leave none to run alone after the others."""
_TILE = 2048
_ROWS = 32
"""Of a tile, where channels lie innermost: whole sectors of memory, even in half types."""
_STEPS = 4
"""The fewest tiles that are worth a program of their own."""

_HELPERS = """
@triton.jit
def pooled(count, mean, squares):
    total = tl.sum(count, 1)[:, None]
    share = count / total
    centre = tl.sum(share * mean, 1)[:, None]
    centre += tl.sum(share * (mean - centre), 1)[:, None]
    apart = mean - centre
    return total, centre, tl.sum(squares + count * apart * apart, 1)[:, None]

@triton.jit
def merged(triples, x_in, n, ROWS: tl.constexpr, LANES: tl.constexpr):
    count = tl.full([ROWS, LANES], 0, triples.dtype.element_ty)
    mean = count
    squares = count
    for first in range(0, n, LANES):
        lane = first + tl.arange(0, LANES)[None, :]
        at, known = triples + 3 * lane, x_in & (lane < n)
        more = tl.load(at, known, 0.0, cache_modifier=".cg")
        apart = tl.load(at + 1, known, 0.0, cache_modifier=".cg") - mean
        share = more / tl.maximum(count + more, 1.0)
        mean += share * apart
        squares += tl.load(at + 2, known, 0.0, cache_modifier=".cg") + count * share * apart * apart
        count += more
    return pooled(count, mean, squares)

@triton.jit
def store3(at, x_in, first, second, third):
    tl.store(at, first, x_in)
    tl.store(at + 1, second, x_in)
    tl.store(at + 2, third, x_in)

"""


class Code(NamedTuple):
    """The kernel takes its tensors, and then `numbers`."""

    source: Source
    numbers: tuple[int, ...]
    parts: int = 1
    """How many programs share each channel."""


class _Space:
    """How programs cover a node's first operand. `strides` are its own, and then those of its
    result and of other operands, along its axes."""

    def __init__(self, node: CNode, strides: Sequence[Sequence[int]]) -> None:
        shape, channels, own = node.args[0].tensor.sizes, channel_axes(node), strides[0]
        moving = [axis for axis, n in enumerate(shape) if n > 1]
        inward = sorted(moving, key=lambda axis: -own[axis])
        self.axes = {
            "x": merged_axes(shape, [axis for axis in moving if axis in channels], strides),
            "r": merged_axes(shape, [axis for axis in inward if axis not in channels], strides),
        }
        kept, length = (math.prod(axis.size for axis in self.axes[index]) for index in "xr")
        # The tile is long in the direction of memory. Each of its few shapes is compiled apart.
        self.is_channels_last = not moving or any(
            min(moving, key=each.__getitem__) in channels for each in strides[:2]
        )
        if self.is_channels_last:
            self.rows = min(power_of_two(kept), _ROWS)
        else:
            self.rows = next((rows for rows in (64, 8) if length * rows <= 2 * _TILE), 1)
        self.columns = max(_TILE // self.rows, 1)
        tiles = -(-kept // self.rows)
        self.parts = max(min(PROGRAMS // tiles, length // (_STEPS * self.columns)), 1)
        self.programs = tiles * self.parts
        self.numbers = {"kept": kept, "length": length, "tiles": tiles, "parts": self.parts}
        reach = max(
            sum((n - 1) * step for n, step in zip(shape, each, strict=True)) for each in strides
        )
        self.is_large = max(reach, 3 * kept, 2 * length) + _TILE >= 1 << 31

    def offset(self, tensor: int, index: str) -> str:
        """What `x` or `r` adds to a tensor's address."""
        text, left = "", index
        for number, axis in reversed(list(enumerate(self.axes[index]))):
            size, stride = f"{index}_size{number}", f"{index}_stride{number}_{tensor}"
            if number:
                self.numbers[size] = axis.size
            if axis.strides[tensor]:
                self.numbers[stride] = axis.strides[tensor]
                text += f" + {left}{f' % {size}' * bool(number)} * {stride}"
            left += f" // {size}"
        return text or f" + {index} * 0"

    def at(self, pointer: str, tensor: int) -> str:
        return f"{pointer}{self.offset(tensor, 'x')}{self.offset(tensor, 'r')}"

    def steps(self, body: Sequence[str]) -> list[str]:
        """The parts take the tiles along `r` in turn."""
        return [
            f"for first in range(part * {self.columns}, length, parts * {self.columns}):",
            f"    r = first + tl.arange(0, {self.columns})[None, :]",
            "    r_in = r < length",
            *indented(body),
        ]

    def code(self, pointers: Sequence[str], body: Sequence[str]) -> Code:
        start = [
            "program = tl.program_id(0)" + ".to(tl.int64)" * self.is_large,
            "tile, part = program % tiles, program // tiles",
            f"x = tile * {self.rows} + tl.arange(0, {self.rows})[:, None]",
            "x_in = x < kept",
        ]
        # Triton compiles anew for multiples of 16, which pays only in the direction of memory.
        across = ("length", "r_size") if self.is_channels_last else ("kept", "x_size")
        plain = [name for name in self.numbers if name.startswith(("tiles", "parts", *across))]
        text = _text([*pointers, *self.numbers], plain, [*start, *body])
        return Code(Source(text, self.programs), tuple(self.numbers.values()), self.parts)


def moments(node: CNode, strides: Sequence[int]) -> Code:
    """Takes the operand, the result, room for the triples of the parts, and a zero for each tile.

    Each lane follows Welford's method. The part that finishes last merges them all, in an order
    that does not depend on which it is, and puts the zero back.
    """
    space, wide = _Space(node, [strides]), type_name(accumulator(node.tensor.dtype))
    rows, columns = space.rows, space.columns
    step = [
        f"value = tl.load({space.at('source', 0)}, x_in & r_in, 0.0).to({wide})",
        "seen += 1",
        "apart = tl.where(r_in, value - mean, 0.0)",
        "mean += apart * (1 / seen)",
        "squares += apart * (value - mean)",
    ]
    body = [
        f"seen = tl.full([], 0, {wide})",
        f"mean = tl.full([{rows}, {columns}], 0, {wide})",
        "squares = mean",
        *space.steps(step),
        f"last = part + (length - 1 - part * {columns}) // (parts * {columns}) * parts",
        f"short = last * {columns} + tl.arange(0, {columns})[None, :] >= length",
        f"counts = tl.broadcast_to(seen - short.to({wide}), [{rows}, {columns}])",
        "count, centre, spread = pooled(counts, mean, squares)",
        "if parts == 1:",
        "    store3(result + 3 * x, x_in, count, centre, spread)",
        "else:",
        "    store3(partial + 3 * (x * parts + part), x_in, count, centre, spread)",
        "    tl.debug_barrier()",
        '    if tl.atomic_add(finished + tile, 1, sem="acq_rel") == parts - 1:',
        f"        n, m, s = merged(partial + 3 * x * parts, x_in, parts, {rows}, {512 // rows})",
        "        store3(result + 3 * x, x_in, n, m, s)",
        "        tl.store(finished + tile, 0)",
    ]
    return space.code(["source", "result", "partial", "finished"], body)


def normalized(kernel: NormKernel, strides: Sequence[Sequence[int]], term_stride: int) -> Code:
    """Takes the operand, the result, the terms and the kernel's weights, which have `strides`.

    A GroupNorm has its weight and its bias for terms, and takes the moments of its channels last.
    """
    node, dtype = kernel.node, kernel.node.tensor.dtype
    space, op, wide = _Space(node, strides), node.callee, accumulator(dtype)
    terms = ["weight", "bias"] if isinstance(op, GroupNorm) else ["terms"]
    pointers = ["source", "result", *terms, *(f"w{i}" for i in range(len(kernel.weights)))]

    def loaded(pointer: str, more: str = "", like: torch.dtype = dtype) -> str:
        value = f"tl.load({pointer}{space.offset(pointers.index(pointer), 'x')}{more}, x_in)"
        return value + f".to({type_name(accumulator(like))})" * like.is_floating_point

    if isinstance(op, GroupNorm):
        body = _group_terms(op, node.tensor.sizes[1], space.rows, wide, loaded("weight"))
        body.append(f"shift = {loaded('bias')}")
    else:
        space.numbers["term"], wide = term_stride, accumulator(node.args[1].tensor.dtype)
        body = [
            f"{name} = {loaded('terms', f' + {i} * term', wide)}"
            for i, name in enumerate(("mean", "scale", "shift"))
        ]
    names = {each: f"v{i}" for i, each in enumerate((node, *kernel.activation, *kernel.weights))}
    body += (
        f"{names[weight]} = {loaded(f'w{i}', like=weight.tensor.dtype)}"
        for i, weight in enumerate(kernel.weights)
    )
    step = [
        f"value = tl.load({space.at('source', 0)}, x_in & r_in)",
        f"value = value.to({type_name(accumulator(dtype))})",
        f"v0 = {converted('((value - mean) * scale + shift)', wide, dtype)}",
        *(f"{names[each]} = {expression(each, names)}" for each in kernel.activation),
        f"tl.store({space.at('result', 1)}, {names[kernel.result]}.to({type_name(dtype)}), "
        "x_in & r_in)",
    ]
    return space.code(pointers + ["triples"] * isinstance(op, GroupNorm), body + space.steps(step))


def merged_moments(node: CNode) -> Code:
    """Takes the operand of a MergeMoments, contiguous, and the result."""
    parts = node.args[0].tensor.numel // node.tensor.numel
    body = [
        f"count, mean, squares = merged(triples + 3 * x * n, x_in, n, {_ROWS}, 16)",
        "store3(result + 3 * x, x_in, count, mean, squares)",
    ]
    return _for_each_triple(node, ["triples", "result"], parts, body)


def norm_terms(node: CNode) -> Code:
    """Takes the operands of a NormTerms, contiguous, and the result."""
    op, channels, wide = node.callee, node.tensor.sizes[1], accumulator(node.tensor.dtype)
    assert isinstance(op, NormTerms)
    weight, bias = (f"tl.load({p} + x % n, x_in).to({type_name(wide)})" for p in ("weight", "bias"))
    body = _group_terms(op, channels, _ROWS, wide, weight)
    body.append(f"store3(result + 3 * x, x_in, mean, scale, {bias})")
    return _for_each_triple(node, ["triples", "weight", "bias", "result"], channels, body)


def _group_terms(
    op: GroupNorm | NormTerms, channels: int, rows: int, wide: torch.dtype, weight: str
) -> list[str]:
    """The `mean` and the `scale` of each `x`, from the `triples` of its group."""
    each = channels // op.groups
    lanes = min(power_of_two(each), 16)
    return [
        f"group = triples + 3 * (x - x % {each})",
        f"count, mean, squares = merged(group, x_in, {each}, {rows}, {lanes})",
        f"eps = tl.full([1, 1], {float(op.eps)!r}, {type_name(wide)})",
        f"scale = {weight} / root(squares / count + eps)",
    ]


def _for_each_triple(node: CNode, pointers: Sequence[str], n: int, body: Sequence[str]) -> Code:
    kept = node.tensor.numel // 3
    start = [
        f"x = tl.program_id(0).to(tl.int64) * {_ROWS} + tl.arange(0, {_ROWS})[:, None]",
        "x_in = x < kept",
    ]
    text = _text([*pointers, "kept", "n"], ["kept", "n"], [*start, *body])
    return Code(Source(text, -(-kept // _ROWS)), (kept, n))


def _text(parameters: Sequence[str], unspecialized: Sequence[str], body: Sequence[str]) -> str:
    lines = [
        f"@triton.jit(do_not_specialize={list(unspecialized)})",
        f"def kernel({', '.join(parameters)}):",
        *indented(body),
        "",
    ]
    return PRELUDE + _HELPERS + "\n".join(lines)
