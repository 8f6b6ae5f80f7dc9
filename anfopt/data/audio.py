"""WAV and FLAC, as frames by channels. 24 bits are the top of an int32."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

from .base import Array, Box, Source, extents, nbytes
from .meta import Meta
from .raw import BUFFER, Raw, Spool
from .staging import Layout, Writer

BIG = (1 << 32) - (1 << 16)
"""From so many bytes of samples, a WAV is written as RF64."""
_DTYPES = {"PCM_24": "int32", "PCM_32": "int32", "DOUBLE": "float64"}
_DTYPES |= dict.fromkeys(("PCM_U8", "PCM_S8", "PCM_16", "ULAW", "ALAW"), "int16")
_SUBTYPES = {"int16": "PCM_16", "int32": "PCM_32", "float32": "FLOAT", "float64": "DOUBLE"}
_SHORT = "it is cut short: its header declares more samples"
_FLAC_FRAMES = 1 << 14
_UNKNOWN_LENGTH = (0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF)
"""What programs that write to a pipe put in the header."""


class Reader(Source):
    axes = "TC"
    held_bytes = 3 * BUFFER

    def __init__(self, path: Path) -> None:
        path.open("rb").close()  # for the system's own reason
        self._lock = threading.Lock()
        try:
            file = self._file = soundfile.SoundFile(_native(path))
        except soundfile.LibsndfileError as error:
            raise ValueError(error.error_string) from error
        self.shape = (file.frames, file.channels)
        self.dtype = np.dtype(_DTYPES.get(file.subtype, "float32"))
        self.chunks = (1, 1)
        if file.format == "FLAC":
            self.chunks = (max(1, min(file.frames, _FLAC_FRAMES)), file.channels)
        flavour = file.subtype == "PCM_24"
        self.meta = Meta(sample_rate=file.samplerate, flavour="24-bit" if flavour else None)
        if _is_short(file.extra_info) or not _has_end(file):
            file.close()
            raise ValueError(_SHORT)
        self._spool = None
        if not file.seekable():  # telephone codecs
            blocks = map(np.ndarray.tobytes, self._blocks(file.frames))
            self._spool = Spool(lambda: blocks, self.shape, self.dtype)

    def _read(self, box: Box) -> Array:
        if self._spool:
            return self._spool.read(box)
        frames, channels = box
        result, done = np.empty(extents(box), self.dtype), 0
        with self._lock:
            if self._file.tell() != frames.start:
                self._file.seek(frames.start)
            for block in self._blocks(len(result)):
                result[done : done + len(block)] = block[:, channels]
                done += len(block)
        return result

    def _blocks(self, frames: int) -> Iterator[Array]:
        step = max(1, BUFFER // nbytes(self.shape[1:], self.dtype))
        for left in range(frames, 0, -step):
            block = self._file.read(min(step, left), self.dtype.name, always_2d=True)
            if len(block) != min(step, left):
                raise ValueError(_SHORT)
            yield block

    def close(self) -> None:
        self._file.close()
        if self._spool:
            self._spool.close()


def _has_end(file: soundfile.SoundFile) -> bool:
    try:
        if file.frames and file.seekable():
            file.seek(file.frames - 1)
            return len(file.read(1)) == 1
    except soundfile.LibsndfileError:
        return False
    return True


def _is_short(log: str) -> bool:
    """libsndfile only notes that in its log, and reads what is there."""
    wav = r"(?m)^data : (?P<declared>\d+) \(should be (?P<held>\d+)\)"
    rf64 = r"frame count (?P<held>\d+) does not match .* of (?P<declared>\d+)"
    if found := re.search(wav, log) or re.search(rf64, log):
        return int(found["held"]) < int(found["declared"]) not in _UNKNOWN_LENGTH
    return False


class FileWriter(Writer):
    """Samples wait in a scratch file, since they may come in any order."""

    held_bytes = 4 * BUFFER

    def __init__(self, layout: Layout) -> None:
        rate = layout.meta.sample_rate
        if rate is None:
            raise ValueError("audio needs a sample rate, and the input has none")
        if abs(rate - round(rate)) > 1e-6 * rate:
            raise ValueError(f"audio has a whole sample rate, and this one would be {rate:g}")
        self._layout, self.chunks = layout, (1,) * len(layout.shape)
        self._shape = layout.size("T"), layout.size("C")
        big = nbytes(self._shape, layout.dtype) >= BIG or layout.name.endswith(".rf64")
        kind = "FLAC" if layout.name.endswith(".flac") else "RF64" if big else "WAV"
        subtype = _SUBTYPES[layout.dtype.name]
        if subtype == "PCM_32" and (kind == "FLAC" or layout.meta.flavour == "24-bit"):
            subtype = "PCM_24"
        self._raw = Raw(layout.scratch(), 0, self._shape, layout.dtype)
        self._raw.reserve()
        try:
            file = soundfile.SoundFile(
                _native(layout.path), "w", round(rate), self._shape[1], subtype, format=kind
            )
        except soundfile.LibsndfileError as error:
            raise ValueError(error.error_string) from error
        self._file = layout.closing.enter_context(file)

    def write(self, box: Box, array: Array) -> None:
        self._raw.write(*self._layout.spread(box, array, "TC"))

    def finish(self) -> None:
        frames, channels = self._shape
        step = max(1, BUFFER // nbytes((channels,), self._layout.dtype))
        for start in range(0, frames, step):
            block = self._raw.read((slice(start, min(frames, start + step)), slice(0, channels)))
            if self._file.subtype == "PCM_24":  # libsndfile drops the low byte without rounding
                block = np.minimum(block, np.iinfo(np.int32).max - 128) + 128
            self._file.write(block)
        self._file.close()
        with Reader(self._layout.path) as written:  # closing does not report a full disk
            if written.shape != self._shape:
                raise ValueError("its end could not be written")


def _native(path: Path) -> str | bytes:
    """soundfile would refuse a name that is not UTF-8."""
    return str(path) if os.name == "nt" else os.fsencode(path)
