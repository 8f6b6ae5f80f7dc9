"""The nodes from a source's stored values to a model's input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..data import Scale, Source, format_of
from ..errors import InputError
from ..ir import AbstractTensor, AnfNode
from ..ops import Concat, Pad, Reduce
from .feeding import Feed
from .nodes import along, apply, arranged, call, cast, numpy_type, rows

_LUMA = (0.299, 0.587, 0.114)
_MOST_CANCELLED = 32
"""Where the mean is more deviations than this from 0, float32 would lose digits to it."""


class Entered(NamedTuple):
    value: AnfNode
    missing: AnfNode | None = None
    """Where integers are nodata. Floats are NaN there."""


def nodata_of(source: Source) -> float | None:
    """The declared value, if the source's type has it."""
    value = source.meta.nodata
    if value is None or source.dtype.kind == "f":
        return value
    if source.dtype.kind not in "iu" or not float(value).is_integer():
        return None
    return int(value) if np.iinfo(source.dtype).min <= value <= np.iinfo(source.dtype).max else None


def entered(
    feed: Feed, stored: AnfNode, wanted: AbstractTensor, notes: list[str], *, masks: bool = True
) -> list[Entered]:
    """The input of each run of the model. With `masks`, nodata is told from data."""
    nodata, x = nodata_of(feed.source) if masks else None, stored
    parts = [x]
    if feed.axes and "C" in feed.axes and not feed.is_plain:
        count = feed.channels // feed.copies
        parts = [
            rows(x, feed.axes.index("C"), i * count, (i + 1) * count) for i in range(feed.copies)
        ]
    found = []
    for part in parts:
        x = _channels_of(feed, part)
        missing = None if nodata is None or math.isnan(nodata) else apply("eq", x, nodata)
        if wanted.dtype.is_floating_point:
            x, missing = _scaled(feed, x, missing, wanted.dtype, notes), None
        else:
            x = _unscaled(feed, x, wanted.dtype)
        found.append(Entered(_padded(x, wanted.sizes), missing and _padded(missing, wanted.sizes)))
    return found


def _channels_of(feed: Feed, x: AnfNode) -> AnfNode:
    """In the model's order of axes."""
    channel = feed.layout.channel
    if feed.mixing == "luma" and channel is None:
        assert feed.axes is not None
        return arranged(x, (*feed.order, feed.axes.index("C")))
    x = arranged(x, feed.order)
    if feed.mixing == "repeat" and channel is not None:
        return call(Concat(channel), *[x] * feed.shape[channel])
    return x


def _unscaled(feed: Feed, x: AnfNode, dtype: torch.dtype) -> AnfNode:
    source, wanted = feed.source, numpy_type(dtype)
    if feed.reading.scales or feed.mixing == "luma":
        cause = "--scale, --mean and --std need" if feed.reading.scales else "mixing colours needs"
        raise InputError(f"{cause} a model that takes floats, and this one takes {wanted}")
    if not np.can_cast(source.dtype, wanted, "same_kind" if dtype.is_complex else "safe"):
        raise InputError(
            f"the model takes {wanted}, which cannot hold the {source.dtype} of {source.name}"
        )
    if source.scale not in (None, Scale(1)) and not _is_media(source):
        raise InputError(f"the model takes {wanted}, and {source.name} scales its values to floats")
    return cast(x, dtype)


def _scaled(
    feed: Feed, x: AnfNode, missing: AnfNode | None, dtype: torch.dtype, notes: list[str]
) -> AnfNode:
    """`((x * slope + intercept) * scale - mean) / std`, as `(x - centre) * gain`."""
    source, reading, channel = feed.source, feed.reading, feed.layout.channel
    slope, intercept = _own_scale(feed, notes)
    count = 1 if channel is None else feed.shape[channel]
    mean = _per_channel("--mean", reading.mean or (0.0,), count)
    std = _per_channel("--std", reading.std or (1.0,), count)
    scale = reading.scale or 1.0
    centres = [(m - intercept * scale) / (slope * scale) for m in mean]
    gains = [slope * scale / s for s in std]
    cancels = any(abs(c * g) > _MOST_CANCELLED for c, g in zip(centres, gains, strict=True))
    is_wide = dtype == torch.float64 or cancels or (source.dtype == np.float64 and reading.scales)
    if any(centres) or set(gains) != {1} or feed.mixing == "luma":
        x = cast(x, torch.float64 if is_wide else torch.float32)
    else:
        x = cast(x, dtype)
    if missing is not None:
        x = apply("masked_fill", x, missing, math.nan)
    if feed.mixing == "luma":
        axis = x.tensor.rank - 1 if channel is None else channel
        x = call(Reduce((axis,)), apply("mul", x, along(x, axis, _LUMA)))
        x = arranged(x, range(len(feed.order)))
    if any(centres):
        x = apply("sub", x, along(x, channel, centres))
    if set(gains) != {1}:
        x = apply("mul", x, along(x, channel, gains))
    return cast(x, dtype)


def _own_scale(feed: Feed, notes: list[str]) -> Scale:
    source, scale = feed.source, feed.reading.scale
    if source.dtype.kind == "c":
        raise InputError(f"the model takes real numbers, and {source.name} holds {source.dtype}")
    format = format_of(source.name)
    has_rule = source.scale is not None or (format is not None and format.name == "NIfTI")
    if source.dtype.kind in "iu" and scale is None and not has_rule:
        raise InputError(
            f"{source.name} holds {source.dtype}, and the model takes floats. Raw values and 0..1 "
            f"are both common: pass --scale 1 or --scale 1/{np.iinfo(source.dtype).max}"
        )
    if source.scale not in (None, Scale(1)):
        assert source.scale is not None
        how = "{:g} x + {:g}, as its header says".format(*source.scale).replace("+ -", "- ")
        if _is_media(source):
            how = "-1..1" if source.dtype.kind == "i" else "0..1"
        more = "" if scale is None else f", and then multiplied by {scale:g} (--scale)"
        notes.append(f"its {source.dtype} values are read as {how}{more}")
    return source.scale or Scale(1)


def _is_media(source: Source) -> bool:
    format = format_of(source.name)
    return format is not None and format.kind != "array"


def _per_channel(flag: str, values: Sequence[float], count: int) -> Sequence[float]:
    if len(values) not in (1, count):
        raise InputError(f"{flag} has {len(values)} values, and the model takes {count} channels")
    return list(values) * (count // len(values))


def _padded(x: AnfNode, sizes: Sequence[int]) -> AnfNode:
    """At the ends, so that the grid starts where it did."""
    pads = [(0, new - old) for old, new in zip(x.tensor.sizes, sizes, strict=True)]
    while pads and not pads[0][1]:
        del pads[0]
    return call(Pad(tuple(pads), mode="replicate"), x) if pads else x
