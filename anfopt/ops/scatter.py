"""Assignments to slices, as in `x[:, :16] = y`. They are read as the slices that they join."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import torch

from ..ir import AnfNode, CNode, callee_of, weight_of
from .base import fixed, operands_of, put, require
from .layout import Concat, Slice, aten_slice
from .pad import Pad
from .portable import ATEN, ONNX, Found, rule
from .reshape import reshaped
from .source import AtenCall, OnnxCall, SourceCall
from .window import Pads


class _Write(NamedTuple):
    """`base`, with `source` in rows `[start, stop)` of an axis."""

    base: AnfNode
    source: AnfNode
    start: int
    stop: int


@rule(ATEN, "slice_scatter")
def _into_slice(call: AtenCall) -> Found:
    axis, source = call.axis("dim"), call["src"]
    rows = range(call.extent(axis))[aten_slice(call)]
    require(rows and source.tensor.dims[axis] == len(rows), "there are no rows")
    if rows.step > 1 and len(rows) > 1:
        return _interleaved(call, axis, rows)
    write = _Write(call.x, source, rows[0], rows[-1] + 1)
    return _wrapped(call, axis, write) or _joined(call, axis, write)


@rule(ATEN, "select_scatter")
def _into_row(call: AtenCall) -> Found:
    axis, (index,) = call.axis("dim"), call.ints("index")
    require(call.extent(axis), "there are no rows")
    row = index % call.extent(axis)
    source = reshaped(call, call["src"], put(call.x.tensor.dims, axis, 1))
    return _joined(call, axis, _Write(call.x, source, row, row + 1))


@rule(ONNX, "ScatterND")
def _into_listed(call: OnnxCall) -> Found:
    """An assignment to a slice of one axis, as it is exported: with a list of all its places."""
    table = weight_of(call.args[1])
    if table is None or call.get("reduction", "none") != "none" or not table.abstract.numel:
        return None
    places = table.load().flatten(0, -2) if table.abstract.rank > 1 else table.load()[None]
    box = [range(a, b + 1) for a, b in zip(places[0].tolist(), places[-1].tolist(), strict=True)]
    require(math.prod(map(len, box)) == len(places), "the places do not fill a box")
    in_order = torch.cartesian_prod(*(torch.tensor(rows) for rows in box))
    require(places.flatten().equal(in_order.flatten()), "the places do not fill a box")
    partial = [axis for axis, rows in enumerate(box) if rows != range(call.extent(axis))]
    axis = max(partial, default=0)
    rows = box[axis]
    require(len(partial) <= 1 and 0 <= rows.start < rows.stop <= call.extent(axis), "is no slice")
    source = reshaped(call, call.args[2], put(call.x.tensor.dims, axis, len(rows)))
    return _joined(call, axis, _Write(call.x, source, rows.start, rows.stop))


def _joined(call: SourceCall[Any], axis: int, write: _Write) -> AnfNode:
    base, source, start, stop = write
    size = call.extent(axis)
    head = [call.emit(Slice(axis, 0, start), base)] if start else []
    tail = [call.emit(Slice(axis, stop, size), base)] if stop < size else []
    return call.emit(Concat(axis), *head, source, *tail) if head or tail else source


def _interleaved(call: AtenCall, axis: int, rows: range) -> AnfNode:
    """A write to every few rows: with an axis for the rows of a period, it is one to a slice."""
    dims, step = call.x.tensor.dims, rows.step
    phase = rows.start % step
    start = rows.start - phase
    stop = min(start + len(rows) * step, call.extent(axis))
    lacking, later = (start - stop) % step, [(0, 0)] * (len(dims) - axis - 1)

    def in_periods(x: AnfNode, length: int) -> AnfNode:
        return reshaped(call, x, (*dims[:axis], len(rows), length, *dims[axis + 1 :]))

    old = call.emit(Slice(axis, start, stop), call.x)
    old = in_periods(call.emit(Pad(((0, lacking), *later)), old) if lacking else old, step)
    head = [call.emit(Slice(axis + 1, 0, phase), old)] if phase else []
    tail = [call.emit(Slice(axis + 1, phase + 1, step), old)] if phase + 1 < step else []
    new = call.emit(Concat(axis + 1), *head, in_periods(call["src"], 1), *tail)
    new = reshaped(call, new, put(dims, axis, len(rows) * step))
    new = call.emit(Slice(axis, 0, stop - start), new) if lacking else new
    return _joined(call, axis, _Write(call.x, new, start, stop))


def _parts(node: AnfNode, axis: int) -> dict[tuple[int, int], AnfNode]:
    """What a Concat joins, by the rows that each part fills."""
    parts = operands_of(node, Concat(axis))
    borders = itertools.accumulate((fixed(part.tensor.dims[axis]) for part in parts), initial=0)
    return dict(zip(itertools.pairwise(borders), parts, strict=True))


def _as_write(node: AnfNode, axis: int) -> _Write | None:
    """The inverse of `_joined`: all parts but one are rows of one tensor that stay in place."""
    bases, written = set[AnfNode](), []
    for rows, part in _parts(node, axis).items():
        stays = operands_of(part, Slice(axis, *rows))
        if stays and stays[0].abstract == node.abstract:
            bases.add(stays[0])
        else:
            written.append((part, *rows))
    return _Write(bases.pop(), *written[0]) if len(bases) == len(written) == 1 else None


def _wrapped(call: AtenCall, axis: int, last: _Write) -> AnfNode | None:
    """One axis of decomposed circular padding: a tensor is written into the middle of a larger
    one, whose borders are then copied from the far ends."""
    base, size, copies = call.x, call.extent(axis), list[object]()
    write: _Write | None = last
    while write and len(copies) < 2 and getattr(write.source, "args", ()) == (write.base,):
        copies.append((write.start, write.stop, callee_of(write.source)))
        base, write = write.base, _as_write(write.base, axis)
    later: Pads = ()
    if isinstance(base, CNode) and isinstance(op := base.callee, Pad) and op.mode == "circular":
        later, base = op.pads, base.args[0]
    between = call.result.rank - axis - 1 - len(later)
    if not copies or between < 0:
        return None
    for (start, stop), x in _parts(base, axis).items():
        before, after = start, size - stop
        borders = {
            (0, before, Slice(axis, stop - before, stop)),
            (stop, size, Slice(axis, start, start + after)),
        }
        if set(copies) == {border for border in borders if border[0] < border[1]}:
            pads = ((before, after), *[(0, 0)] * between, *later)
            return call.emit(Pad(pads, mode="circular"), x)
    return None
