"""The nodes from a model's output to the values that are stored, and their metadata."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from attrs import evolve, frozen

from ..data import Format, Meta, Step, dtype_of, format_of
from ..data.base import DType
from ..errors import InputError
from ..ir import AbstractTensor, AnfNode, CNode
from ..ops import ArgReduce, Cast, Concat, Permute, Reshape, Slice
from .entering import Entered, nodata_of
from .feeding import Feed
from .grids import Places
from .nodata import missing_along
from .nodes import apply, arranged, call, cast, numpy_type, rows, torch_type
from .settings import Settings

_WHOLE = tuple(map(np.dtype, ("uint8", "uint16", "int32", "int64")))


class BlurredError(InputError):
    """Labels were to be written to the JPEG file `target`."""

    def __init__(self, target: Any) -> None:
        super().__init__(f"cannot write {target}: JPEG would blur labels into others: use .png")
        self.target = target


@frozen
class Product:
    """What to create a sink with. The shape and the type are those of `node`."""

    node: AnfNode
    axes: str | None = None
    meta: Meta = Meta()  # noqa: RUF009
    is_labelled: bool = False
    """Whether --argmax applied."""


@frozen
class Output:
    """One output of a model: its value from each run, and where its axes lie on the inputs."""

    runs: Sequence[Entered]
    places: Places
    feed: Feed | None
    """The input that it follows, whose shape after padding is `padded`."""
    padded: Sequence[int]


def format_for(target: Any) -> Format | None:
    return format_of(target) if isinstance(target, str | os.PathLike) else None


def product_of(output: Output, target: Any, settings: Settings, notes: list[str]) -> Product:
    """`target` is the path or the array that will take it."""
    first, feed = output.runs[0].value.abstract, output.feed
    if not isinstance(first, AbstractTensor):
        return Product(output.runs[0].value)
    if feed is None or not first.is_static:
        stored = [_stored(run, None, feed, target, settings, notes) for run in output.runs]
        return Product(stored[0][0])
    roles = _roles(output, feed, first)
    channel = roles.index("C") if "C" in roles else None
    classes = first.sizes[channel] if settings.argmax and channel is not None else 0
    parts, nodata = [], None
    for value, missing in output.runs:
        count = _classes_of(value)
        value, missing = _cropped(value, output, feed), missing and _cropped(missing, output, feed)
        if classes > 1 and channel is not None:
            value, count = call(ArgReduce(channel), value), classes
            missing = missing and missing_along(missing, channel)
        value, nodata = _stored(Entered(value, missing), count, feed, target, settings, notes)
        parts.append(value)
    if channel is None and len(parts) > 1:
        parts, channel = [arranged(y, [*range(first.rank), None]) for y in parts], first.rank
        roles = [*roles, "C"]
    y = call(Concat(channel or 0), *parts) if len(parts) > 1 else parts[0]
    keeps_channel = classes < 2 and ("C" in (feed.axes or "C"))
    order, axes = _order(roles, y.tensor.sizes, feed, format_for(target), keeps_channel)
    y = arranged(y, order)
    if format_for(target) is None and hasattr(target, "shape"):
        y, axes = _as_given(y, axes, tuple(target.shape)), None
    meta = _meta(output, feed, roles, notes)
    sizes = dict(zip(axes or "", y.tensor.sizes, strict=False))
    has_alpha = meta.alpha and sizes.get("C") == feed.channels in (2, 4)
    meta = evolve(meta, nodata=nodata, alpha=has_alpha)
    is_png = (format := format_for(target)) is not None and format.name == "PNG"
    if is_png and sizes.get("C") in (2, 4) and not has_alpha:
        notes.append("the output's last channel is written as alpha: for labels, pass --argmax")
    if _classes_of(output.runs[0].value) or classes > 1:
        meta = evolve(meta, profile=None)
    return Product(y, axes, meta, classes > 1)


def _roles(output: Output, feed: Feed, y: AbstractTensor) -> list[str]:
    """For each axis of the result: the source's letter, N, C, or "" if it is none of them."""
    roles, layout = [""] * y.rank, feed.layout
    for axis, place in output.places.items():
        source_axis = feed.order[place.axis]
        letter = feed.axes[source_axis] if feed.axes and source_axis is not None else ""
        roles[axis] = letter if letter not in roles else ""
    batch = layout.batch if layout.batch is not None else _channel_as_batch(feed)
    if batch is not None and y.rank and not roles[0] and y.sizes[0] == output.padded[batch]:
        roles[0] = "N"
    others = [axis for axis, role in enumerate(roles) if not role]
    if len(others) == 1:
        roles[others[0]] = "C"
    elif others and not output.places and roles[0] == "N":  # torch's own convention
        roles[1] = "C"
    return roles


def _channel_as_batch(feed: Feed) -> int | None:
    """A first axis of one row beside the spatial ones may be either."""
    return 0 if feed.layout.channel == 0 and feed.layout.channels == 1 else None


def _cropped(y: AnfNode, output: Output, feed: Feed) -> AnfNode:
    """Without the rows that only padding has added."""
    for axis, place in output.places.items():
        size, padding = y.tensor.sizes[axis], output.padded[place.axis] - feed.shape[place.axis]
        extra = min(math.floor(padding / abs(place.step) + 1e-6), size - 1)
        y = rows(y, axis, 0, size - extra) if place.step > 0 else rows(y, axis, extra, size)
    return y


def _order(
    roles: Sequence[str],
    sizes: Sequence[int],
    feed: Feed,
    format: Format | None,
    keeps_channel: bool,
) -> tuple[list[int | None], str | None]:
    """The result's axes in the source's order, and their letters."""
    own = feed.axes or ""
    dropped = {"C"} if not keeps_channel else set()
    dropped |= {"N"} if "N" not in own and not feed.is_plain else set()
    kept = [axis for axis, role in enumerate(roles) if role not in dropped or sizes[axis] > 1]
    letters = "".join(roles[axis] for axis in kept)
    if len(letters) < len(kept):
        return [*kept], None
    order: list[int | None] = [*kept]
    if not feed.is_plain:
        if "C" not in own:  # files keep a pixel's channels together, and arrays follow torch
            first = len(own) - len(own.lstrip("NT" if len(own) > 2 else "N"))
            at = len(own) if format and format.order else first
            own = f"{own[:at]}C{own[at:]}"
        unused = {a for at, a in enumerate(feed.axes or "") if at not in feed.order and a != "C"}
        is_spatial = bool(set(letters) - {*"NC"})
        own = "".join(
            a for a in "N" * ("N" not in own) + own if a in letters or (a in unused and is_spatial)
        )
        order, letters = [roles.index(a) if a in letters else None for a in own], own
    if not (feed.source.axes or feed.reading.axes) and format and (format.order or "")[:1] == "X":
        space = iter("XYZT")  # the letters were made up, so the array is not transposed for them
        letters = "".join(a if a in "NC" else next(space) for a in letters)
    if "N" in letters and "N" in (feed.axes or "") and not feed.is_plain:
        letters = letters.replace("N", _stack_letter(feed, letters, format))
    return order, letters or None


def _stack_letter(feed: Feed, taken: str, format: Format | None) -> str:
    """What was run as a batch gets the file's own letter back, or one that the output has."""
    own = (feed.source.axes or "")[(feed.axes or "").index("N") :][:1]
    held = (format and format.order) or ""
    return next((a for a in own + "".join(a for a in "ZTC" if a in held) if a not in taken), "N")


def _as_given(y: AnfNode, axes: str | None, shape: tuple[int, ...]) -> AnfNode:
    """The caller's array may have axes of one row, and its channels first or last."""
    every = list(range(y.tensor.rank))
    orders = [every]
    if axes and "C" in axes:
        rest, first = [axis for axis in every if axes[axis] != "C"], int(axes[0] == "N")
        orders += [[*rest[:first], axes.index("C"), *rest[first:]], [*rest, axes.index("C")]]
    for order in orders:
        long = [axis for axis in order if y.tensor.sizes[axis] != 1]
        if [y.tensor.sizes[axis] for axis in long] == [n for n in shape if n != 1]:
            return arranged(y, [None if n == 1 else long.pop(0) for n in shape])
    return y


def _meta(output: Output, feed: Feed, roles: Sequence[str], notes: list[str]) -> Meta:
    meta, grid = feed.source.meta, {}
    for axis, place in output.places.items():
        offset, size = place.offset, output.runs[0].value.tensor.sizes[axis]
        is_back = math.isclose(place.step, 1) and size == output.padded[place.axis]
        if is_back and abs(offset) < place.coarsest / 2:  # it was trained to overlay its input
            offset = 0.0
        if place.step < 0:  # it was cropped at the front
            padding = output.padded[place.axis] - feed.shape[place.axis]
            offset += place.step * math.floor(padding / -place.step + 1e-6)
        grid[roles[axis]] = Step(round(place.step, 14), round(offset, 9))
        if place.guessed and meta != Meta():
            notes.append(f"the result of {place.guessed} is taken to span what its operand spans")
    return meta.moved(grid) if grid else Meta()


def _classes_of(y: AnfNode) -> int | None:
    """How many labels there are, if the model itself takes the argmax."""
    while isinstance(y, CNode) and isinstance(y.callee, Cast | Permute | Reshape | Slice):
        y = y.args[0]
    if isinstance(y, CNode) and isinstance(y.callee, ArgReduce):
        return y.args[0].tensor.sizes[y.callee.axis] if y.args[0].tensor.is_static else None
    return None


def _stored(
    run: Entered,
    classes: int | None,
    feed: Feed | None,
    target: Any,
    settings: Settings,
    notes: list[str],
) -> tuple[AnfNode, float | None]:
    """The values in the type that is written, and the one that stands for nodata."""
    (y, missing), format = run, format_for(target)
    own = numpy_type(y.tensor.dtype)
    dtype = settings.dtype or _default_type(run, classes, feed, target, settings)
    if format and (refusal := format.refusal((), dtype, None)) and dtype.name not in format.dtypes:
        raise InputError(f"cannot write {target}: {refusal}: choose a type with --dtype")
    if own.kind == "c" and dtype != own:
        raise InputError(f"the output is {own}, which --dtype {dtype} cannot hold")
    if dtype.kind not in "iu":
        y = cast(y, torch_type(dtype))
        if missing is None:
            return y, None
        notes.append("pixels that its nodata reaches are NaN")
        return y if own.kind == "f" else apply("masked_fill", y, missing, math.nan), math.nan
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    nodata = None
    if missing is not None:
        declared = feed and nodata_of(feed.source)
        is_free = declared in (low, high) and not classes and own.kind == "f"
        nodata = int(declared or 0) if is_free else low or high
        low, high = low + (nodata == low), high - (nodata == high)
        notes.append(f"pixels that its nodata reaches are {nodata}")
    if classes and classes - 1 > high:
        raise InputError(f"{dtype} cannot hold {classes} labels{' and nodata' * bool(missing)}")
    if classes and format and format.name == "JPEG":
        raise BlurredError(target)
    if own.kind == "f" and not classes:
        y = _rounded(y, dtype, low, high, format, notes)
    elif not classes and own.kind != "b" and (missing or not np.can_cast(own, dtype)):
        y = apply("clamp", cast(y, torch.int64), low, min(high, np.iinfo(np.int64).max))
    if missing is not None:
        y = y if y.tensor.dtype != torch.bool else cast(y, torch.uint8)
        y = cast(y, torch.int64) if dtype.itemsize > 4 or own.kind != "f" else y
        y = apply("masked_fill", y, missing, nodata)
    return cast(y, torch_type(dtype)), nodata


def _rounded(
    y: AnfNode, dtype: DType, low: int, high: int, format: Format | None, notes: list[str]
) -> AnfNode:
    """NaN has no integer: it becomes 0."""
    y = cast(
        y,
        torch.float32 if dtype.itemsize < 4 and y.tensor.dtype != torch.float64 else torch.float64,
    )
    if scale := format and format.scale(dtype):
        y = apply("mul", y, float(round(1 / scale.slope)))
        notes.append(
            f"the output is clamped to {'-1' if low < -1 else '0'}..1 and written as {dtype}"
        )
    else:
        notes.append(f"the output is rounded and clamped to {dtype}, and not rescaled")
    top = float(high) if float(high) <= high else math.nextafter(high, 0)
    return apply("round", apply("hardtanh", apply("nan_to_num", y), float(low), top))


def _default_type(
    run: Entered, classes: int | None, feed: Feed | None, target: Any, settings: Settings
) -> DType:
    own, format = numpy_type(run.value.tensor.dtype), format_for(target)
    held = [np.dtype(name) for name in format.dtypes] if format else [own, *_WHOLE]
    if format is None and hasattr(target, "dtype") and classes and dtype_of(target).kind in "iu":
        return dtype_of(target)
    is_kept = own in held and not settings.argmax and not (format and format.order)
    if classes and not (is_kept and run.missing is None):
        most = classes - 1 + (run.missing is not None)
        return next((t for t in _WHOLE if t in held and np.iinfo(t).max >= most), own)
    if own.kind == "b" and (own not in held or run.missing is not None):
        return _WHOLE[0]
    if own.kind != "f" or format is None:
        return own
    if feed and format.kind != "array" and feed.source.dtype in held:
        return feed.source.dtype
    return own if own in held else np.dtype(np.float32) if np.float32 in held else held[0]
