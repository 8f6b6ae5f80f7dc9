"""NumPy's `.npy`, in either memory order and byte order."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from .base import Array, Box, Source, nbytes
from .raw import BUFFER, Raw
from .staging import Layout, Writer


class Reader(Source):
    def __init__(self, path: Path) -> None:
        try:
            with np.errstate(over="ignore"):  # a size that overflows is an error too
                mapped = np.lib.format.open_memmap(path, mode="r")
        except OSError:
            raise
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise ValueError(f"it is not a whole .npy file of numbers ({cause})") from error
        self.shape, self.dtype = mapped.shape, mapped.dtype.newbyteorder("=")
        self.chunks = (1,) * mapped.ndim
        self.held_bytes = 3 * min(BUFFER, mapped.nbytes)
        self._file = path.open("rb", buffering=0)
        fortran = not mapped.flags.c_contiguous
        self.order = tuple(reversed(range(mapped.ndim))) if fortran else None
        self._raw = Raw(self._file, mapped.offset, self.shape, mapped.dtype, fortran=fortran)

    def _read(self, box: Box) -> Array:
        return self._raw.read(box)

    def close(self) -> None:
        self._file.close()


class FileWriter(Writer):
    def __init__(self, layout: Layout) -> None:
        mode = "r" if layout.joining else "w+"
        start = np.lib.format.open_memmap(layout.path, mode, layout.dtype, layout.shape).offset
        self.chunks = (1,) * len(layout.shape)
        self.held_bytes = 3 * min(BUFFER, nbytes(layout.shape, layout.dtype))
        self._file = layout.open("r+")
        self._raw = Raw(self._file, start, layout.shape, layout.dtype)
        if not layout.joining:
            self._raw.reserve()

    def write(self, box: Box, array: Array) -> None:
        self._raw.write(box, array)

    def finish(self) -> None:
        os.fsync(self._file.fileno())
