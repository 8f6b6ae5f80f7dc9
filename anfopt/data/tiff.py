"""Reading a TIFF: tifffile finds and decodes its tiles or strips, one at a time."""

from __future__ import annotations

import io
import math
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import imagecodecs  # noqa: F401  (without it, tifffile would fail only at the first tile)
import numpy as np
import tifffile
from attrs import evolve

from .base import Array, Box, Source, extents, nbytes, pieces, shifted
from .raw import BUFFER, DEFLATE_RATIO, Raw, Spool, inflate, read_bytes
from .tiff_tags import complaints, declared_pages, read_meta
from .tiff_writing import FileWriter

__all__ = ["FileWriter", "Reader"]

MOST_PAGES = 1 << 24
LONGEST_STRIP = 1 << 24
"""A Deflate strip of more bytes is decoded forwards into a scratch file."""
_DEFLATE, _JPEG = (8, 32946), (6, 7, 33007, 34892)
_RATIOS = {1: 1, 5: 4096, 32773: 128, **dict.fromkeys(_DEFLATE, DEFLATE_RATIO)}
"""The most that data can expand: uncompressed, LZW, PackBits and Deflate."""
_PHOTOMETRIC = tifffile.PHOTOMETRIC


class _Page(NamedTuple):
    path: str
    offsets: Array
    counts: Array
    tables: bytes | None = None


class Reader(Source):
    """Inside, the axes are those across pages, then planes, depth, rows, columns and samples."""

    _spool: Spool | None = None

    def __init__(self, path: Path) -> None:
        with complaints() as notes, tifffile.TiffFile(path.absolute()) as file:
            if not len(file.pages):  # which follows their chain to its end
                raise ValueError("it holds no image")
            if (pages := declared_pages(file)) > MOST_PAGES:
                raise ValueError(
                    f"its header declares {pages} pages, and the limit is {MOST_PAGES}"
                )
            series = self._chosen(file)
            key = self._key = series[0].keyframe
            if key.dtype is None or 0 in key.shaped:
                raise ValueError(f"it holds {key.shape} samples of {key.bitspersample} bits")
            self._stored = key.dtype.newbyteorder(file.byteorder)
            self.dtype = key.dtype.newbyteorder("=")
            self.meta = read_meta(file, key)
            self._decode = key.decode
            self._lay_out(series)
            self._find_pages(series)
            self._choose_colours()
        self.assumed += tuple(f"tifffile notes: {each}" for each in notes)
        self._name_axes()

    def _chosen(self, file: tifffile.TiffFile) -> list[tifffile.TiffPageSeries]:
        """The image. Frames that were saved one by one are a series each."""
        found = [each for each in file.series if not each.keyframe.is_mask] or file.series
        if len(found) < len(file.series):
            self.assumed += ("its mask is left aside",)
        alike = len({(each.shape, each.keyframe.hash) for each in found}) == 1
        if found[0].kind == "shaped" and alike:
            return found
        chosen = found[0] if found[0].kind == "ome" else max(found, key=lambda each: each.size)
        if len(found) > 1:
            which = "first" if chosen is found[0] else "largest"
            self.assumed += (f"it holds {len(found)} images, of which the {which} is read",)
        if chosen.is_pyramidal:
            self.assumed += ("it is a pyramid, whose full level is read",)
        if chosen.transform is not None:
            raise ValueError(f"the values of a {chosen.kind} file are not stored as they are meant")
        return [chosen]

    def _lay_out(self, series: list[tifffile.TiffPageSeries]) -> None:
        key, first = self._key, series[0]
        named = [("Q", len(series)), *zip(first.axes, first.shape, strict=True)]
        named = [(axis, size) for axis, size in named if size != 1]
        inner = [size for size in key.shaped if size != 1]
        across = named[: max(0, len(named) - len(inner))]
        letters = list("SZYXS")
        if [size for _, size in named[len(across) :]] != inner:
            across = [("Q", len(series) * first.size // key.size)]
        elif first.kind == "shaped":  # it may have its own names for the axes of a page
            given = iter(axis for axis, _ in named[len(across) :])
            renamed = [
                next(given) if n != 1 else a for a, n in zip(letters, key.shaped, strict=True)
            ]
            letters = renamed if {"X", "Y"} <= set(renamed) else letters
        self._across = tuple(size for _, size in across)
        self._letters = [*(axis for axis, _ in across), *letters]
        self._full = (*self._across, *key.shaped)
        if key.is_tiled:
            self._segment = (1, key.tiledepth, key.tilelength, key.tilewidth, key.shaped[4])
        else:
            self._segment = (1, 1, min(key.rowsperstrip, key.imagelength), *key.shaped[3:])
        self._grid = tuple(-(-n // step) for n, step in zip(key.shaped, self._segment, strict=True))

    def _find_pages(self, series: list[tifffile.TiffPageSeries]) -> None:
        key, count = self._key, math.prod(self._across)
        size = nbytes(key.shaped, self._stored)
        start = series[0].dataoffset if len(series) == 1 else None
        if start is not None:  # one run of bytes, for which ImageJ may list only the first page
            path = key.parent.filehandle.path
            _check_end(path, start + count * size)
            pages = [
                _Page(path, np.array([start + n * size]), np.array([size])) for n in range(count)
            ]
        else:
            pages = [self._listed(page) for each in series for page in each]
        if len(pages) != count:
            raise ValueError(f"it has {len(pages)} of its {count} pages")
        self._pages = pages
        self._plain = start is not None or (
            key.is_final and all(_is_one_run(page, size) for page in pages)
        )
        if empty := sum(int(np.sum(page.counts == 0)) for page in pages):
            self.assumed += (
                f"{empty} tiles or strips are left out, and read as {self.meta.nodata or 0:g}",
            )
        segment = nbytes(self._segment, self._stored)
        if (
            segment > LONGEST_STRIP
            and key.compression in _DEFLATE
            and (key.fillorder, key.bitspersample) == (1, 8 * self._stored.itemsize)
            and not (key.is_tiled or key.is_subsampled or empty)
        ):
            self._spool = Spool(self._inflated, (count, *key.shaped), self.dtype)
        if self._plain or self._spool:
            self._unit: tuple[int, ...] = (1,) * 5
            self.held_bytes = (12 if self._spool else 6) * max(
                BUFFER, nbytes(key.shaped[3:], self._stored)
            )
        else:
            self._unit = self._segment
            self.held_bytes = 3 * segment + max(int(page.counts.max()) for page in pages) + BUFFER
        self.held_bytes += sum(2048 + 96 * len(page.offsets) for page in pages)

    def _listed(self, page: tifffile.TiffPage | tifffile.TiffFrame | None) -> _Page:
        if page is None:
            raise ValueError("some of its pages are missing")
        if page.keyframe is None or page.keyframe.hash != self._key.hash:
            raise ValueError("its pages are not all stored in the same way")
        needed, path = math.prod(self._grid), page.parent.filehandle.path
        offsets, counts = (
            np.array(x[:needed], np.int64) for x in (page.dataoffsets, page.databytecounts)
        )
        if not len(offsets) == len(counts) == needed or min(offsets.min(), counts.min()) < 0:
            raise ValueError(f"it lists {len(counts)} of the {needed} tiles or strips of a page")
        counts[offsets == 0] = 0
        _check_end(path, int((offsets + counts).max()))
        key = self._key
        visible = (
            math.prod(map(min, self._segment, key.shaped)) * int(np.min(key.bitspersample)) // 8
        )
        if 0 < int(counts[0]) * _RATIOS.get(key.compression, 0) < visible and not key.is_subsampled:
            raise ValueError(f"it is far too short for the {key.shape} that its header declares")
        return _Page(path, offsets, counts, page.jpegtables)

    def _choose_colours(self) -> None:
        key, self._palette, self._white = self._key, None, None
        # In microscopy and on maps the numbers are the data, and colours only show them.
        measured = self.meta.flavour or self.meta.geo
        if key.photometric == _PHOTOMETRIC.PALETTE and key.colormap is not None:
            if measured or key.samplesperpixel != 1:
                self.assumed += ("its palette is left aside: the values are read as stored",)
                return
            shift = 8 if key.colormap.max() > 255 else 0
            self._palette = (key.colormap.T >> shift).astype(np.uint8)
            self._full, self.dtype = (*self._full[:-1], 3), np.dtype(np.uint8)
            self._unit = (*self._unit[:4], 3)
            self.held_bytes += 4 * math.prod(self._unit) + 12 * BUFFER
            self.assumed += ("its palette is expanded to RGB",)
        elif key.photometric == _PHOTOMETRIC.MINISWHITE:
            if (
                262 in key.tags
                and self.dtype.kind in "bu"
                and key.samplesperpixel == 1
                and not measured
            ):
                self._white = self.dtype.type((1 << key.bitspersample) - 1)
                self.assumed += ("it stores white as 0, and is inverted",)
        elif key.photometric not in (_PHOTOMETRIC.MINISBLACK, _PHOTOMETRIC.RGB) and not (
            key.photometric == _PHOTOMETRIC.YCBCR and key.compression in (*_JPEG, 33003)
        ):
            name = getattr(key.photometric, "name", key.photometric)
            self.assumed += (f"its colours ({name}) are read as stored, not as RGB",)
            self.meta = evolve(self.meta, alpha=False)

    def _name_axes(self) -> None:
        plane = range(len(self._full))[-3:-1]
        self._shown = [at for at, size in enumerate(self._full) if size != 1 or at in plane]
        chunks = (*[1] * len(self._across), *self._unit)
        self.shape = tuple(self._full[at] for at in self._shown)
        self.chunks = tuple(min(chunks[at], self._full[at]) for at in self._shown)
        axes = "".join(self._letters[at] for at in self._shown)
        axes = axes if "C" in axes else axes.replace("S", "C")
        if len(re.findall("[QI]", axes)) == 1 and "Z" not in axes:
            axes = re.sub("[QI]", "Z", axes)
            self.assumed += (f"its {self.shape[axes.index('Z')]} pages are taken as depth",)
        self.axes = axes if len(set(axes)) == len(axes) and "Q" not in axes else None

    def _read(self, box: Box) -> Array:
        given = dict(zip(self._shown, box, strict=True))
        full = tuple(given.get(at, slice(0, 1)) for at in range(len(self._full)))
        lead = len(self._across)
        result = np.empty(extents(full), self.dtype)
        for index, _, part in pieces(full[:lead], (1,) * lead):
            number = int(np.ravel_multi_index(index, self._across)) if lead else 0
            self._read_page(number, full[lead:], result[part].reshape(result.shape[lead:]))
        return result.reshape(extents(box))

    def _read_page(self, number: int, box: Box, into: Array) -> None:
        page, key, samples = self._pages[number], self._key, box[4]
        if self._palette is not None:
            box = (*box[:4], slice(0, 1))
        unit = self._segment
        if self._plain or self._spool:
            rows = BUFFER // nbytes(extents(box)[3:], self._stored)
            unit = (1, 1, max(1, rows), *key.shaped[3:])
        with open(page.path, "rb", buffering=0) as file:
            for index, inside, part in pieces(box, unit):
                if self._plain or self._spool:
                    window = shifted(part, box)
                    if self._spool:
                        values = self._spool.read((slice(number, number + 1), *window))[0]
                    else:
                        values = Raw(file, int(page.offsets[0]), key.shaped, self._stored).read(
                            window
                        )
                else:
                    values = self._decoded(file, page, index)[inside]
                if self._palette is not None:
                    values = self._palette[values[..., 0].astype(np.uint16), samples]
                elif self._white is not None:
                    values = values ^ self._white
                if values.shape[:4] != extents(part)[:4]:
                    raise ValueError("a tile or strip is smaller than its header declares")
                into[part[:4]] = values

    def _decoded(self, file: io.RawIOBase, page: _Page, index: tuple[int, ...]) -> Array:
        number = int(np.ravel_multi_index(index, self._grid))
        if not (count := int(page.counts[number])):
            return np.broadcast_to(np.array(self.meta.nodata or 0, self._stored), self._segment)
        data = read_bytes(file, int(page.offsets[number]), count)
        jpeg = {"jpegtables": page.tables, "jpegheader": self._key.jpegheader}
        try:
            values = self._decode(data, number, **(jpeg if self._key.compression in _JPEG else {}))[
                0
            ]
        except Exception as error:
            raise ValueError(f"tile or strip {number} cannot be decoded ({error})") from error
        return np.asarray(values)[None]

    def _inflated(self) -> Iterator[bytes]:
        """The rows of all pages, in native byte order."""
        key = self._key
        row = nbytes(key.shaped[3:], self._stored)
        restore = partial(tifffile.TIFF.UNPREDICTORS[key.predictor], axis=-2)
        for page in self._pages:
            with open(page.path, "rb", buffering=0) as file:
                for number, (offset, count) in enumerate(
                    zip(page.offsets, page.counts, strict=True)
                ):
                    first = number % self._grid[2] * self._segment[2]
                    size = row * min(self._segment[2], key.imagelength - first)
                    for block in inflate(file, int(offset), int(count), size, row):
                        # The predictor for floats has an order of bytes of its own.
                        stored = self._stored if key.predictor <= 2 else key.dtype
                        values = np.frombuffer(block, stored).astype(key.dtype)
                        yield restore(values.reshape(-1, *key.shaped[3:])).tobytes()

    def close(self) -> None:
        if self._spool:
            self._spool.close()


def _is_one_run(page: _Page, size: int) -> bool:
    ends = page.offsets + page.counts
    return bool((ends[:-1] == page.offsets[1:]).all() and page.counts.sum() >= size)


def _check_end(path: str, end: int) -> None:
    if (size := os.path.getsize(path)) < end:
        raise ValueError(f"it is cut short: {size} bytes, where its header needs {end}")
