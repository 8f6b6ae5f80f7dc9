"""Recognition of padding modes, resizing, and the operators that only move elements."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ...ir import AnfNode, CNode, Parameter, callee_of, weight_of
from ...ops import (
    Border,
    Concat,
    Expand,
    Flip,
    Foreign,
    Pad,
    PixelUnshuffle,
    Pointwise,
    Resize,
    Sampling,
    Slice,
    Take,
)
from ...ops.base import require
from .call import Call
from .rules import Found, rule

_PAD_MODES = {"reflection": "reflect", "replication": "replicate"}


@rule("pad reflection_pad{n}d replication_pad{n}d")
def _pad(call: Call) -> Found:
    amounts = call.ints("pad" if "pad" in call.arguments else "padding")
    mode = call["mode"] or _PAD_MODES[call.op.name.partition("_")[0]]
    pads = tuple(zip(amounts[-2::-2], amounts[::-2], strict=True))
    return None if mode == "constant" else call.emit(Pad(pads, mode=mode), call.x)


@rule(
    "upsample_nearest{n}d _upsample_nearest_exact{n}d upsample_linear1d upsample_bilinear2d "
    "upsample_trilinear3d upsample_bicubic2d"
)
def _resize(call: Call) -> Found:
    name, before, after = call.op.name, call.x.tensor.dims[2:], call.result.dims[2:]
    named = [value for key, value in call.arguments.items() if key.startswith("scales")]
    scales = call["scale_factors"] or named or [None] * len(before)
    axes = []
    for old, new, scale in zip(before, after, scales, strict=True):
        if not (isinstance(old, int) and isinstance(new, int) and old):
            return None
        require(isinstance(scale, int | float | None), "the scale is not fixed")
        if call["align_corners"] or not scale or 1 / scale == old / new:
            scale = None
        elif new == old or (new == 2 * old and "nearest" in name):
            return None  # some of torch's kernels then ignore the scale, and others do not
        axes.append(Sampling(old, new, scale))
    if "nearest" in name:
        how = ("half_pixel", "round_prefer_ceil") if "exact" in name else ("asymmetric", "floor")
        return call.emit(Resize(tuple(axes), "nearest", *how), call.x)
    coordinates = "align_corners" if call["align_corners"] else "half_pixel"
    op = Resize(tuple(axes), "cubic" if "cubic" in name else "linear", coordinates)
    return call.emit(op, call.x)


@rule("index _unsafe_index")
def _index(call: Call) -> Found:
    """A constant list of rows for each of some adjacent axes: decomposed padding or resizing."""
    picks = {axis: index for axis, index in enumerate(call["indices"]) if index is not None}
    if not picks or max(picks) - min(picks) >= len(picks):
        return None
    x = call.x
    for axis, index in picks.items():
        weight, after = weight_of(index), max(picks) - axis
        if weight is None or index.tensor.dtype != torch.int64:
            return None
        rows = weight.load().flatten()
        lengthwise = (*[1] * (index.tensor.rank - after - 1), len(rows), *[1] * after)
        require(index.tensor.shape == lengthwise and len(rows), "the indices are not a grid")
        x = _picked(call, x, axis, rows)
    return x


def _picked(call: Call, x: AnfNode, axis: int, rows: torch.Tensor) -> AnfNode:
    size = x.tensor.sizes[axis]
    whole = torch.arange(size)
    if rows.equal(whole):
        return x
    for mode, before in (("reflect", int(rows[0])), ("replicate", int((rows == 0).sum()) - 1)):
        pair = before, len(rows) - size - before
        fits = min(pair) >= 0 and (mode == "replicate" or max(pair) < size)
        if fits and Pad((pair,), mode=mode).lower(whole).equal(rows):
            pads = (pair, *[(0, 0)] * (x.tensor.rank - axis - 1))
            inner = callee_of(x)
            if isinstance(x, CNode) and isinstance(inner, Pad) and inner.mode == mode:
                outer, rest = inner.pads[: -len(pads)], inner.pads[-len(pads) :]
                if outer and not any(map(any, rest)):
                    x, pads = x.args[0], (*outer, *pads)
            return call.emit(Pad(pads, mode=mode), x)
    return call.emit(Take(axis, tuple(rows.tolist())), x, Parameter.weight("rows", rows))


@rule("copy")
def _copy(call: Call) -> Found:
    source = call["src"]
    return source if source.abstract == call.result and None not in call.result.dims else None


class _Write(NamedTuple):
    """`base`, with `source` in rows `[start, stop)` of `axis`."""

    base: AnfNode
    source: AnfNode
    axis: int
    start: int
    stop: int


def _write(call: Call) -> _Write:
    axis = call.axis("dim")
    bounds = [call[name] and call.ints(name)[0] for name in ("start", "end", "step")]
    start, stop, step = slice(*bounds).indices(call.x.tensor.sizes[axis])
    require(step == 1, "the rows are not consecutive")
    return _Write(call.x, call["src"], axis, start, stop)


def _earlier_write(call: Call, node: AnfNode) -> _Write | None:
    op = callee_of(node)
    if isinstance(node, CNode) and isinstance(op, Foreign) and op.name == call.op.name:
        return _write(Call(op, node.args, {None}, call.emit))
    return None


@rule("slice_scatter")
def _wrapped(call: Call) -> Found:
    """Decomposed circular padding: a tensor is written into a larger one, whose borders are then
    copied from the far ends."""
    last, sizes = _write(call), call.result.sizes
    if last.source.abstract == call.result:
        return last.source
    write: _Write | None = last
    copies: set[tuple[int, int, Slice]] = set()
    while write and isinstance(write.source, CNode) and write.source.args == (write.base,):
        op = write.source.callee
        if not isinstance(op, Slice) or op.axis != write.axis or len(copies) > 2 * len(sizes):
            return None
        copies.add((write.start, write.stop, op))
        write = _earlier_write(call, write.base)
    pads: dict[int, tuple[int, int]] = {}
    wanted, x = set(), call.x
    while write and write.axis not in pads and wanted != copies:
        _, x, axis, start, stop = write
        before, after = pads[axis] = start, sizes[axis] - stop
        if before:
            wanted.add((0, before, Slice(axis, stop - before, stop)))
        if after:
            wanted.add((stop, stop + after, Slice(axis, start, start + after)))
        write = _earlier_write(call, x)
    if not copies or wanted != copies:
        return None
    amounts = tuple(pads.get(axis, (0, 0)) for axis in range(min(pads), len(sizes)))
    return call.emit(Pad(amounts, mode="circular"), x)


@rule("pixel_unshuffle")
def _pixel_unshuffle(call: Call) -> Found:
    return call.emit(PixelUnshuffle(call.ints("downscale_factor")[0]), call.x)


@rule("expand expand_as broadcast_to")
def _expand(call: Call) -> Found:
    return call.emit(Expand(call.result.sizes), call.x)


@rule("repeat")
def _repeat(call: Call) -> Found:
    """Of axes with one row. Unlike a broadcast, the result is dense."""
    return call.emit(Concat(0), call.emit(Expand(call.result.sizes), call.x))


@rule("full_like zeros_like ones_like new_full new_zeros new_ones")
def _filled(call: Call) -> Found:
    name = call.op.base_name
    value = call["fill_value"] if "full" in name else int("ones" in name)
    if not isinstance(value, int | float) or call["device"] is not None:
        return None
    one = torch.full((), value, dtype=call.result.dtype, device="cpu")
    return call.emit(Expand(call.result.sizes), Parameter.weight("constant", one))


@rule("repeat_interleave")
def _repeat_interleave(call: Call) -> Found:
    axis, (times,), sizes = call.axis("dim") + 1, call.ints("repeats"), call.x.tensor.sizes
    single = call.reshaped(call.x, (*sizes[:axis], 1, *sizes[axis:]))
    spread = call.emit(Expand((*sizes[:axis], times, *sizes[axis:])), single)
    return call.reshaped(call.emit(Concat(0), spread), call.result.sizes)


@rule("stack")
def _stack(call: Call) -> Found:
    axis = call.ints("dim")[0] % call.result.rank
    sizes = call.result.resized(axis, 1).sizes
    return call.emit(Concat(axis), *(call.reshaped(part, sizes) for part in call["tensors"]))


@rule("flip")
def _flip(call: Call) -> Found:
    x = call.x
    require(x.tensor.rank, "a scalar has no axes")
    for axis in call.ints("dims"):
        x = call.emit(Flip(axis % x.tensor.rank), x)
    return x


@rule("roll")
def _roll(call: Call) -> Found:
    x, axes = call.x, call.ints("dims")
    require(axes and x.tensor.rank and x.tensor.numel, "rolls the flattened tensor")
    for dim, shift in zip(axes, call.ints("shifts"), strict=True):
        axis, size = dim % x.tensor.rank, x.tensor.sizes[dim]
        if cut := -shift % size:
            parts = call.emit(Border(axis, cut, size), x), call.emit(Border(axis, 0, cut), x)
            x = call.emit(Concat(axis), *parts)
    return x


@rule("glu")
def _glu(call: Call) -> Found:
    axis = call.axis("dim")
    half = call.result.sizes[axis]
    value, gate = (call.emit(Slice(axis, start, start + half), call.x) for start in (0, half))
    return call.emit(Pointwise("mul"), value, call.emit(Pointwise("sigmoid"), gate))
