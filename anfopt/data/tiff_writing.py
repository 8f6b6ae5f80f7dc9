"""Writing a TIFF whose tiles come in any order.

tifffile writes the file with every tile empty. Tiles are appended as they come, and their places
are filled in at the end.
"""

from __future__ import annotations

import itertools
import math
import threading
from typing import Any

import imagecodecs
import numpy as np
import tifffile

from . import tiff_tags
from .base import Array, Box, nbytes, pieces
from .staging import Layout, Writer

BIG = (1 << 32) - (1 << 26)
"""From so many bytes before compression it is a BigTIFF. The margin is for tags and for noise."""
_TILE = 256
_WIDEST_STRIP = {False: 1024, True: 8192}
"""By whether the input came from ImageJ, which opens no tiles."""
_ENCODER = 1 << 20


class FileWriter(Writer):
    def __init__(self, layout: Layout) -> None:
        self._layout, self._lock = layout, threading.Lock()
        times, depth, height, width, channels = map(layout.size, "TZYXC")
        meta, dtype = layout.meta, layout.dtype
        from_imagej = meta.flavour == "imagej"
        wish = dict(zip(layout.axes or "", layout.chunks or (), strict=False))
        columns = wish.get("X", width if width <= _WIDEST_STRIP[from_imagej] else _TILE)
        self._tiled = columns < width
        rows = wish.get("Y", _TILE if self._tiled else max(1, _TILE**2 // width))
        if self._tiled:
            rows, columns = (-(-size // 16) * 16 for size in (min(rows, height), columns))
        else:
            rows, columns = min(rows, height), width
        grid = -(-height // rows), -(-width // columns)
        stored = (times, depth, grid[0] * rows, grid[1] * columns, channels)
        big = nbytes(stored, dtype) + 64 * times * depth * channels * math.prod(grid) >= BIG

        named_ome = ".ome." in layout.name
        imagej = from_imagej and dtype.char in "BHf" and not (self._tiled or big or named_ome)
        ome = not imagej and (named_ome or from_imagej or meta.flavour == "ome-tiff")
        ome |= not imagej and times * depth > 1
        alpha = meta.alpha and channels in (2, 4) and not (ome or imagej)
        rgb = channels == 3 + alpha and dtype.char in ("B" if ome or imagej else "BH")
        # Microscopy's readers want a page for each channel.
        samples = 1 if (ome or imagej) and not rgb else channels

        self._tile = (1, 1, rows, columns, samples)
        self._counts = np.zeros((times, depth, channels // samples, *grid), np.int64)
        self._offsets = np.zeros_like(self._counts)
        self._predicted = dtype.kind in "iu" and dtype.itemsize <= 2
        sizes = {"Y": rows, "X": columns, "C": channels}
        self.chunks = tuple(sizes.get(axis, 1) for axis in layout.axes or "")
        self.held_bytes = 3 * nbytes(self._tile, dtype) + _ENCODER + 16 * self._counts.size
        self.held_bytes += 160 * math.prod(grid)  # one page's places, as Python's numbers

        pages = _page_order(layout.given_axes or "") if ome else "TZC"
        self._order = tuple(map("TZC".index, pages))
        shape = (*(self._counts.shape[at] for at in self._order), height, width, samples)
        axes = f"{pages}YXS"
        kept = [at for at, axis in enumerate(axes) if axis in "YX" or shape[at] > 1]
        axes = "".join(axes[at] for at in kept)
        options: dict[str, Any] = {"metadata": None, **tiff_tags.resolution(meta)}
        if ome or imagej:
            options = (tiff_tags.ome_options if ome else tiff_tags.imagej_options)(meta, axes)
        if samples > 1:
            others = samples - (3 if rgb else 1)
            options |= {
                "planarconfig": "contig",
                "extrasamples": [0] * (others - alpha) + [2] * alpha,
            }
        options |= {"tile": (rows, columns)} if self._tiled else {"rowsperstrip": rows}
        with tifffile.TiffWriter(layout.path, bigtiff=big, ome=ome, imagej=imagej) as file:
            file.write(
                itertools.repeat(b""),
                shape=tuple(shape[at] for at in kept),
                dtype=dtype,
                photometric="rgb" if rgb else "minisblack",
                compression="adobe_deflate",
                predictor=self._predicted,
                iccprofile=meta.profile_for(samples) if rgb or samples - alpha == 1 else None,
                extratags=tiff_tags.extra_tags(meta, dtype),
                software="anfopt",
                **options,
            )
        self._file = layout.closing.enter_context(layout.path.open("ab", buffering=0))
        self._end = layout.path.stat().st_size

    def write(self, box: Box, array: Array) -> None:
        box, array = self._layout.spread(box, array, "TZYXC")
        for (time, layer, row, column, page), inside, part in pieces(box, self._tile):
            values = array[part][0, 0]
            if self._tiled and values.shape != self._tile[2:]:
                values = np.zeros(self._tile[2:], array.dtype)
                values[inside[2:]] = array[part][0, 0]
            if self._predicted:
                values = imagecodecs.delta_encode(np.ascontiguousarray(values), axis=1)
            left = memoryview(imagecodecs.deflate_encode(values.tobytes(), level=1))
            index = time, layer, page, row, column
            with self._lock:
                self._offsets[index], self._counts[index] = self._end, len(left)
                self._end += len(left)
                while left:
                    left = left[self._file.write(left) :]

    def finish(self) -> None:
        if not self._counts.all():
            raise ValueError("a part of it was never written")
        kind, pages = "Tile" if self._tiled else "Strip", math.prod(self._counts.shape[:3])
        offsets, counts = (
            each.transpose(*self._order, 3, 4).reshape(pages, -1)
            for each in (self._offsets, self._counts)
        )
        with tiff_tags.complaints(), tifffile.TiffFile(self._layout.path, mode="r+") as file:
            file.pages.cache = False
            for index in range(pages):
                tags = file.pages[index].aspage().tags
                tags[f"{kind}Offsets"].overwrite(offsets[index].tolist())
                tags[f"{kind}ByteCounts"].overwrite(counts[index].tolist())


def _page_order(axes: str) -> str:
    """That of the axes before the rows, and then the others."""
    return "".join(a for a in dict.fromkeys(axes.partition("Y")[0] + "TZC") if a in "TZC")
