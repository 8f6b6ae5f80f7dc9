"""PNG and JPEG. They have no windows, so the picture is held whole."""

from __future__ import annotations

import struct
import threading
import warnings
import zlib
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

from .base import Array, Box, Source, nbytes
from .meta import Meta, rulers_of
from .raw import BUFFER, DEFLATE_RATIO
from .staging import Layout, Writer

_PNG_HEADER = 33
"""The signature and the IHDR chunk."""
_PNG_SAMPLES, _PALETTE = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}, 3
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
"""By EXIF orientation: whether to transpose, and then the steps along rows and columns."""


class Reader(Source):
    """The content tells the two apart, since suffixes often lie."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path.absolute(), threading.Lock()
        self._values: Array | None = None
        self._failure: Exception | None = None
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # on odd EXIF
            start = file.read(_PNG_HEADER)
            self._is_png = start.startswith(b"\x89PNG")
            if not (self._is_png or start.startswith(b"\xff\xd8")):
                raise ValueError("it is neither a PNG nor a JPEG")
            file.seek(0)
            # Not by `Image.open`, whose limit on pixels is below real use.
            kind = PngImagePlugin.PngImageFile if self._is_png else JpegImagePlugin.JpegImageFile
            image = self._image = kind(file)
            # Not PNG's own method, which decodes the picture to look behind it.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        (width, height), info, size = image.size, image.info, path.stat().st_size
        if self._is_png:
            bits, colours = start[24:26]
            channels = _PNG_SAMPLES[colours]
            least = width * height * channels * bits // 8 // DEFLATE_RATIO
            self.dtype = np.dtype(np.uint16 if bits == 16 else np.uint8)
            if colours == _PALETTE:
                channels = 3 + ("transparency" in info)
                self.assumed += ("its palette is expanded to colours",)
            decoded = min(4, channels + ("transparency" in info)) * self.dtype.itemsize
            self.held_bytes = size + width * height * decoded + 16 * height + BUFFER
        else:
            channels, self.dtype = 1 if image.mode == "L" else 3, np.dtype(np.uint8)
            least = width * height // 1024  # half a bit for each block of 64 pixels
            coefficients = 2 * len(image.getbands()) * bool(info.get("progressive"))
            pillow = 1 if channels == 1 else 4
            self.held_bytes = width * height * (pillow + max(channels, coefficients)) + 4 * BUFFER
            if image.mode == "CMYK":
                self.assumed += ("its CMYK is converted to RGB, without a colour profile",)
        if size < least:
            raise ValueError(f"it is far too short for the {width} by {height} of its header")
        self._stored = (height, width, channels)
        self._turn = _TURNS.get(orientation, (False, 1, 1))
        dpi = tuple(map(float, info.get("dpi", (0, 0))))
        if orientation in _TURNS:
            self.assumed += ("it is turned upright, as its EXIF orientation says",)
        if self._turn[0]:
            height, width, dpi = width, height, dpi[::-1]
        self.shape = self.chunks = (height, width, channels)[: 2 + (channels > 1)]
        self.axes = "YXC"[: len(self.shape)]
        self.meta = Meta(
            rulers=rulers_of({a: (n and 1 / n, "inch") for a, n in zip("XY", dpi, strict=True)}),
            profile=None if image.mode == "CMYK" else info.get("icc_profile") or None,
            alpha=channels in (2, 4),
        )

    def _read(self, box: Box) -> Array:
        with self._lock:
            if self._failure:  # Pillow decodes an image only once
                raise self._failure
            if self._values is None:
                try:
                    values = self._png() if self._is_png else self._jpeg()
                except Exception as error:
                    self._failure = error
                    raise
                transposed, down, across = self._turn
                values = (values.swapaxes(0, 1) if transposed else values)[::down, ::across]
                self._values = values if len(self.shape) == 3 else values[..., 0]
            part = self._values[box]
        # torch takes no negative strides.
        return part.copy() if min(part.strides) < 0 else part

    def _png(self) -> Array:
        values: Array = imagecodecs.png_decode(self._path.read_bytes())
        return np.atleast_3d(values)[..., : self._stored[2]]

    def _jpeg(self) -> Array:
        height, width, channels = self._stored
        with self._path.open("rb") as file, closing(self._image) as image:
            image.fp = file
            image.load()
            values, rows = np.empty(self._stored, np.uint8), max(1, BUFFER // 4 // width)
            for top in range(0, height, rows):  # Pillow would copy the whole twice
                band = image.crop((0, top, width, min(height, top + rows)))
                band = band.convert("RGB" if channels > 1 else "L")
                values[top : top + rows] = np.atleast_3d(np.asarray(band))
        return values

    def close(self) -> None:
        self._values = None


class FileWriter(Writer):
    def __init__(self, layout: Layout) -> None:
        self._layout, self.chunks = layout, (1,) * len(layout.shape)
        self._is_png = layout.name.endswith(".png")
        shape = tuple(map(layout.size, "YXC"))
        self._values = np.zeros(shape, layout.dtype)  # not resident until it is written
        encoding = nbytes(shape, layout.dtype) * (2 if self._is_png else 4 / 3)
        self.held_bytes = self._values.nbytes + int(encoding) + 2 * BUFFER

    def write(self, box: Box, array: Array) -> None:
        box, array = self._layout.spread(box, array, "YXC")
        self._values[box] = array

    def finish(self) -> None:
        meta, channels = self._layout.meta, self._values.shape[2]
        values = self._values if channels > 1 else self._values[..., 0]
        profile, exif = meta.profile_for(channels), Image.Exif()
        if meta.orientation != 1:
            exif[ExifTags.Base.Orientation] = meta.orientation
        with self._layout.path.open("wb") as file:
            if self._is_png:
                _write_png(file, values, profile, exif, meta.per("meter"))
            else:
                options: dict[str, Any] = {"exif": exif} if exif else {}
                if (dpi := meta.per("inch")) and 1 <= min(dpi) <= max(dpi) < 65535:
                    options["dpi"] = dpi
                options |= {"quality": 95, "subsampling": 0, "icc_profile": profile}
                # Given a descriptor, Pillow writes to it and misses a short write on a full disk.
                stream: Any = SimpleNamespace(write=file.write, seek=file.seek, tell=file.tell)
                Image.fromarray(values).save(stream, "JPEG", **options)
        self._values = np.empty(0)


def _write_png(
    file: IO[bytes],
    values: Array,
    profile: bytes | None,
    exif: Image.Exif,
    per_metre: tuple[float, float] | None,
) -> None:
    """Pillow writes no 16-bit colour, and imagecodecs no metadata: so each does its part."""
    png = imagecodecs.PNG
    encoded = memoryview(
        imagecodecs.png_encode(values, 1, strategy=png.STRATEGY.RLE, filter=png.FILTER.UP)
    )
    file.write(encoded[:_PNG_HEADER])
    if profile:
        PngImagePlugin.putchunk(file, b"iCCP", b"ICC profile\0\0" + zlib.compress(profile))
    if exif:
        PngImagePlugin.putchunk(file, b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0"))
    if per_metre and 1 <= min(per_metre) <= max(per_metre) < (1 << 31) - 1:
        PngImagePlugin.putchunk(file, b"pHYs", struct.pack(">IIB", *map(round, per_metre), 1))
    file.write(encoded[_PNG_HEADER:])
