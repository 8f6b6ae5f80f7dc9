"""A TIFF's metadata: GeoTIFF, OME, ImageJ, Aperio and the baseline tags."""

from __future__ import annotations

import logging
import math
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, TypeAlias
from xml.etree import ElementTree

import numpy as np
import tifffile

from .base import DType
from .meta import Flavour, Geo, Meta, Ruler, as_matrix, rulers_of

Tag: TypeAlias = tuple[int, str, int, Any, bool]

_SCALE, _TIE_POINTS, _MATRIX, _RPC = 33550, 33922, 34264, 50844
_KEYS, _DOUBLES, _TEXT = 34735, 34736, 34737
_NODATA, _ORIENTATION, _PROFILE = 42113, 274, 34675
_RASTER_TYPE, _PIXEL_IS_POINT = 1025, 2

_listening = threading.Lock()

_SYMBOLS = {
    "angstrom": "Å",
    "picometer": "pm",
    "nanometer": "nm",
    "micrometer": "µm",
    "millimeter": "mm",
    "centimeter": "cm",
    "inch": "in",
    "meter": "m",
    "kilometer": "km",
    "microsecond": "µs",
    "millisecond": "ms",
    "second": "s",
    "minute": "min",
    "hour": "h",
}
"""OME's."""
_UNITS = {name: name for name in _SYMBOLS} | {symbol: name for name, symbol in _SYMBOLS.items()}
_UNITS |= dict.fromkeys(("um", "micron", "microns", "\u03bcm", r"\u00B5m"), "micrometer")
_UNITS |= {"sec": "second", "msec": "millisecond"}
_OME_SIZES = {
    "X": "PhysicalSizeX",
    "Y": "PhysicalSizeY",
    "Z": "PhysicalSizeZ",
    "T": "TimeIncrement",
}


def declared_pages(file: tifffile.TiffFile) -> int:
    """The most that an OME image claims. tifffile makes a list of that length."""
    images = ElementTree.fromstring(file.ome_metadata or "<OME/>").iterfind(".//{*}Pixels")
    return max(
        (math.prod(int(each.get(f"Size{a}", 1)) for a in "TZC") for each in images), default=1
    )


def read_meta(file: tifffile.TiffFile, page: tifffile.TiffPage) -> Meta:
    flavour: Flavour | None = "ome-tiff" if file.is_ome else "imagej" if file.is_imagej else None
    orientation = page.tags.valueof(_ORIENTATION, 1)
    return Meta(
        rulers=_rulers(file, page),
        geo=_geo(file, page),
        nodata=_nodata(page.tags.valueof(_NODATA), np.dtype(page.dtype)),
        profile=page.tags.valueof(_PROFILE),
        orientation=int(orientation) if orientation in range(1, 9) else 1,
        alpha=page.samplesperpixel in (2, 4) and tuple(page.extrasamples[-1:]) in ((1,), (2,)),
        flavour=flavour,
    )


def _nodata(text: object, dtype: DType) -> float | None:
    """Rounded as the pixels are, so that they compare equal."""
    try:
        value = float(str(text).replace(",", "."))
    except ValueError:
        return None
    return float(dtype.type(value)) if dtype.kind in "iuf" and _holds(dtype, value) else None


def _rulers(file: tifffile.TiffFile, page: tifffile.TiffPage) -> dict[str, Ruler]:
    imagej = file.imagej_metadata or {}
    unit = {2: "inch", 3: "centimeter"}.get(page.resolutionunit) or _UNITS.get(
        imagej.get("unit", "")
    )
    sizes: dict[str, tuple[Any, str | None]] = {}
    for axis, code in (("X", 282), ("Y", 283)):
        pixels, length = page.tags.valueof(code, (0, 0))[:2]
        if pixels and (unit or pixels != length):
            sizes[axis] = length / pixels, unit
    if imagej:
        depth = imagej.get("spacing", 1 if "unit" in imagej and "slices" in imagej else None)
        sizes["Z"] = depth, _UNITS.get(imagej.get("zunit", ""), unit)
        sizes["T"] = imagej.get("finterval"), _UNITS.get(imagej.get("tunit", "s"))
    if page.is_svs and (found := re.search(r"\|MPP = ([0-9.]+)", page.description)):
        sizes["X"] = sizes["Y"] = found[1], "micrometer"
    if file.ome_metadata:
        pixels = ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels")
        for axis, name in _OME_SIZES.items():
            if pixels is not None and pixels.get(name):
                symbol = pixels.get(f"{name}Unit", "s" if axis == "T" else "µm")
                sizes[axis] = pixels.get(name), _UNITS.get(symbol)
    return rulers_of(sizes)


def _centre(keys: tuple[int, ...]) -> float:
    """Where the first pixel's centre is, in GeoTIFF's raster space."""
    return 0.0 if Geo(keys=keys).key(_RASTER_TYPE) == _PIXEL_IS_POINT else 0.5


def _shift(by: float) -> Any:
    matrix = np.eye(4)
    matrix[:2, 3] = by
    return matrix


def _geo(file: tifffile.TiffFile, page: tifffile.TiffPage) -> Geo | None:
    def numbers(code: int) -> tuple[Any, ...]:
        return tuple(np.ravel(page.tags.valueof(code, ())).tolist())

    keys, scale, ties = numbers(_KEYS), numbers(_SCALE), np.reshape(numbers(_TIE_POINTS), (-1, 6))
    centre, matrix, text = _centre(keys), None, b""
    points: tuple[tuple[float, ...], ...] = ()
    if scale and scale[0] and scale[1] and len(ties):
        matrix = np.diag([scale[0], -abs(scale[1]), (*scale, 0)[2], 1])  # north is up, as in GDAL
        matrix[:3, 3] = ties[0, 3:] - matrix[:3, :3] @ ties[0, :3]
    elif _MATRIX in page.tags:
        matrix = np.reshape(numbers(_MATRIX), (4, 4))
    else:
        points = tuple(map(tuple, (ties - (centre, centre, 0, 0, 0, 0)).tolist()))
    if tag := page.tags.get(_TEXT):  # as bytes, since keys point into them
        file.filehandle.seek(tag.valueoffset)
        text = file.filehandle.read(tag.count)
    moved = None if matrix is None else as_matrix(matrix @ _shift(centre))
    geo = Geo(moved, points, keys, numbers(_DOUBLES), text, numbers(_RPC))
    return None if geo == Geo() else geo


def extra_tags(meta: Meta, dtype: DType) -> list[Tag]:
    tags: list[Tag] = []

    def add(code: int, kind: str, values: Any) -> None:
        if len(values):
            tags.append((code, kind, len(values), values, False))

    if meta.orientation != 1:
        add(_ORIENTATION, "H", [meta.orientation])
    if meta.nodata is not None and _holds(dtype, meta.nodata):
        add(_NODATA, "s", repr(float(meta.nodata) if dtype.kind == "f" else int(meta.nodata)))
    if (geo := meta.geo) is None:
        return tags
    centre = _centre(geo.keys)
    if geo.matrix is not None:
        matrix = geo.matrix @ _shift(-centre)
        if matrix[0, 1] == matrix[1, 0] == 0 and matrix[0, 0] > 0 > matrix[1, 1]:
            add(_SCALE, "d", [matrix[0, 0], -matrix[1, 1], matrix[2, 2]])
            add(_TIE_POINTS, "d", [0, 0, 0, *matrix[:3, 3]])
        else:
            add(_MATRIX, "d", matrix.ravel().tolist())
    elif geo.points:
        add(_TIE_POINTS, "d", np.add(geo.points, (centre, centre, 0, 0, 0, 0)).ravel().tolist())
    add(_KEYS, "H", geo.keys)
    add(_DOUBLES, "d", geo.doubles)
    add(_TEXT, "s", geo.text)
    add(_RPC, "d", geo.rpc)
    return tags


def _holds(dtype: DType, value: float) -> bool:
    if dtype.kind == "f":
        return not np.isfinite(value) or abs(value) <= float(np.finfo(dtype).max) * (1 + 1e-7)
    return float(value).is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def resolution(meta: Meta) -> dict[str, Any]:
    """For `TiffWriter.write`."""
    unit = "inch" if "X" in meta.rulers and meta.rulers["X"].unit == "inch" else "centimeter"
    if per := meta.per(unit):
        return _resolution(per, unit)
    if {"X", "Y"} <= meta.rulers.keys():
        return _resolution((1 / meta.rulers["X"].size, 1 / meta.rulers["Y"].size), "none")
    return {}


def _resolution(per: tuple[float, float], unit: str) -> dict[str, Any]:
    most = (1 << 32) - 1
    if not all(1 / most < each < most for each in per):
        return {}
    ratios = [Fraction(each).limit_denominator(int(most / max(1, each))) for each in per]
    return {"resolution": [r.as_integer_ratio() for r in ratios], "resolutionunit": unit}


def ome_options(meta: Meta, axes: str) -> dict[str, Any]:
    metadata: dict[str, Any] = {"axes": axes}
    for axis, name in _OME_SIZES.items():
        if (ruler := meta.rulers.get(axis)) and (axis != "T" or ruler.unit):
            symbol = _SYMBOLS.get(ruler.unit or "", "reference frame")
            metadata |= {name: ruler.size, f"{name}Unit": symbol}
    return {"metadata": metadata, **resolution(meta)}


def imagej_options(meta: Meta, axes: str) -> dict[str, Any]:
    def spelled(unit: str) -> str:
        return {"micrometer": "um", "second": "sec"}.get(unit) or (
            symbol if (symbol := _SYMBOLS.get(unit, unit)).isascii() and symbol != "in" else unit
        )

    metadata: dict[str, Any] = {"axes": axes}
    for axis, size, unit in (
        ("X", "", "unit"),
        ("Z", "spacing", "zunit"),
        ("T", "finterval", "tunit"),
    ):
        if ruler := meta.rulers.get(axis):
            metadata |= {size: ruler.size} if size else {}
            metadata |= {unit: spelled(ruler.unit)} if ruler.unit else {}
    if not {"X", "Y"} <= meta.rulers.keys():
        return {"metadata": metadata}
    per = 1 / meta.rulers["X"].size, 1 / meta.rulers["Y"].size
    return {"metadata": metadata, **_resolution(per, "none")}


@contextmanager
def complaints() -> Iterator[list[str]]:
    """tifffile logs damage, and goes on with the pages that are left. Here it is an error."""
    logger, thread = tifffile.logger(), threading.get_ident()
    notes: list[str] = []
    damage: list[str] = []

    def take(record: logging.LogRecord) -> bool:
        if record.thread != thread:
            return True
        text = re.sub(r"<tifffile\.[^>]*> ", "", record.getMessage())
        serious = record.levelno >= logging.ERROR or re.search("corrupt|missing", text)
        # Nodata is read here, since tifffile turns down some common values.
        if "GDAL_NODATA" not in text and text not in (found := damage if serious else notes):
            found.append(text)
        return False

    with _listening:
        level, disabled, logger.disabled = logger.level, logger.disabled, False
        logger.setLevel(logging.WARNING)
        logger.addFilter(take)
        try:
            yield notes
        finally:
            logger.removeFilter(take)
            logger.setLevel(level)
            logger.disabled = disabled
            if damage:
                raise ValueError(f"it is damaged or cut short ({damage[0]})")
