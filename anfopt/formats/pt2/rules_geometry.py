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
from ...ops.foreign import Literal
from ...ops.window import Pads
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


@rule("index_select")
def _index_select(call: Call) -> Found:
    weight = weight_of(call["index"])
    if weight is None or not weight.abstract.numel:
        return None
    return _picked(call, call.x, call.axis("dim"), weight.load().flatten().long())


def _rolled(call: Call, x: AnfNode, axis: int, first: int) -> AnfNode:
    """The rows from `first` on, and then those before it."""
    if not first:
        return x
    ends = (first, x.tensor.sizes[axis]), (0, first)
    return call.emit(Concat(axis), *(call.emit(Border(axis, *rows), x) for rows in ends))


def _picked(call: Call, x: AnfNode, axis: int, rows: torch.Tensor) -> AnfNode:
    size = x.tensor.sizes[axis]
    whole = torch.arange(size)
    if rows.equal(whole.roll(-int(rows[0]))):
        return _rolled(call, x, axis, int(rows[0]))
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
    """One axis of decomposed circular padding: a tensor is written into the middle of a larger
    one, whose borders are then copied from the far ends."""
    last, sizes = _write(call), call.result.sizes
    if last.source.abstract == call.result:
        return last.source
    axis, base = last.axis, call.x
    write: _Write | None = last
    copies = set()
    for _ in "ab":
        if write and write.axis == axis and getattr(write.source, "args", ()) == (write.base,):
            copies.add((write.start, write.stop, callee_of(write.source)))
            base, write = write.base, _earlier_write(call, write.base)
    later: Pads = ()
    if isinstance(base, CNode) and isinstance(op := base.callee, Pad) and op.mode == "circular":
        later, write = op.pads, _earlier_write(call, base.args[0])
    between = len(sizes) - axis - 1 - len(later)
    if not copies or write is None or write.axis != axis or between < 0:
        return None
    _, x, _, start, stop = write
    before, after = start, sizes[axis] - stop
    borders = {
        (0, before, Slice(axis, stop - before, stop)),
        (stop, stop + after, Slice(axis, start, start + after)),
    }
    if copies != {border for border in borders if border[0] < border[1]}:
        return None
    return call.emit(Pad(((before, after), *[(0, 0)] * between, *later), mode="circular"), x)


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
    dense = call["layout"] in (None, Literal("layout", "strided"))
    if not isinstance(value, int | float) or not dense:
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
        x = _rolled(call, x, dim % x.tensor.rank, -shift % x.tensor.sizes[dim])
    return x


@rule("glu")
def _glu(call: Call) -> Found:
    axis = call.axis("dim")
    half = call.result.sizes[axis]
    value, gate = (call.emit(Slice(axis, start, start + half), call.x) for start in (0, half))
    return call.emit(Pointwise("mul"), value, call.emit(Pointwise("sigmoid"), gate))
