"""NIfTI 1 and 2, plain or gzipped, with the axes in nibabel's order."""

from __future__ import annotations

import gzip
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header

from .base import Array, Box, Scale, Source, nbytes
from .meta import Meta, Space, as_matrix, rulers_of
from .raw import BUFFER, DEFLATE_RATIO, Raw, Spool
from .staging import Layout, Writer

_LENGTHS = {1: "meter", 2: "millimeter", 3: "micrometer"}
_TIMES = {8: "second", 16: "millisecond", 24: "microsecond"}
_QUIET = logging.Logger(__name__, logging.CRITICAL + 1)


class Reader(Source):
    """The file's first axis is its fastest, so the stored array is the transpose."""

    held_bytes = 3 * BUFFER

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        with path.open("rb") as file:
            self._zipped = file.read(2) == b"\x1f\x8b"
        with self._stream() as stream:
            header = _header(stream.read(Nifti2Header.sizeof_hdr))
        self._start = max(int(header.get_data_offset()), header.single_vox_offset)
        sizes, dtype = tuple(map(int, header.get_data_shape())), header.get_data_dtype()
        self._colours = len(dtype.names or ())
        dtype = np.dtype(np.uint8) if self._colours else dtype
        if len(sizes) == 5 and sizes[3] == 1:  # a vector at each voxel
            sizes = (*sizes[:3], sizes[4])
        elif len(sizes) == 4 and sizes[3] > 1 and not self._colours:
            self.assumed = (f"its fourth axis is taken as {sizes[3]} channels",)
        self.shape = (*sizes, self._colours) if self._colours else sizes
        self.dtype, self.chunks = dtype.newbyteorder("="), (1,) * len(self.shape)
        self.order = (*reversed(range(len(sizes))), *range(len(sizes), len(self.shape)))
        axes = "XYZT"[: len(sizes)] + "C" if self._colours else "XYZTC"[: len(sizes)]
        axes = "XYZC" if axes == "XYZT" else axes
        self.axes = axes if len(axes) == len(self.shape) else None
        slope, intercept = header.get_slope_inter()
        if slope is not None and (slope, intercept) != (1, 0) and not self._colours:
            self.scale = Scale(slope, intercept)
        self.meta = _meta(header)
        stored = (*sizes[::-1], *self.shape[len(sizes) :])
        self._file = path.open("rb", buffering=0)
        self._values: Raw | Spool
        try:
            if not self._zipped:
                self._values = Raw(self._file, self._start, stored, dtype)
                self._values.check_length()
            elif nbytes(stored, dtype) > DEFLATE_RATIO * path.stat().st_size:
                raise ValueError(f"it is far too short for the {sizes} that its header declares")
            else:
                self._values = Spool(self._blocks, stored, dtype)
        except BaseException:
            self._file.close()
            raise

    def _stream(self) -> IO[bytes] | gzip.GzipFile:
        return gzip.open(self._path) if self._zipped else self._path.open("rb")

    def _blocks(self) -> Iterator[bytes]:
        with self._stream() as stream:
            stream.seek(self._start)
            while block := stream.read(BUFFER):
                yield block

    def _read(self, box: Box) -> Array:
        rank = len(box) - bool(self._colours)
        order = [*reversed(range(rank)), *range(rank, len(box))]
        return self._values.read(tuple(box[axis] for axis in order)).transpose(order)

    def close(self) -> None:
        self._file.close()
        if isinstance(self._values, Spool):
            self._values.close()


def _header(block: bytes) -> Any:
    kinds: tuple[Any, ...] = (Nifti2Header, Nifti1Header)
    for kind in kinds:
        if kind.may_contain_header(block):
            header = kind(block[: kind.sizeof_hdr], check=False)
            if header["magic"] == kind.single_magic:
                header.check_fix(logger=_QUIET)
                return header
    raise ValueError("it does not begin with the header of a NIfTI file")


def _meta(header: Any) -> Meta:
    units = int(header["xyzt_units"])
    names = [*[_LENGTHS.get(units & 7)] * 3, _TIMES.get(units & 56)]
    sizes = header["pixdim"][1 : 1 + max(3, min(4, int(header["dim"][0])))]
    qform, sform = (
        Space(as_matrix(matrix), int(code)) if code else None
        for matrix, code in (header.get_qform(coded=True), header.get_sform(coded=True))
    )
    rulers = rulers_of(dict(zip("XYZT", zip(sizes, names, strict=False), strict=False)))
    return Meta(rulers=rulers, qform=qform, sform=sform)


class FileWriter(Writer):
    """Channels are the fourth axis, or the fifth beside time."""

    held_bytes = 5 * BUFFER

    is_transposed = True

    def __init__(self, layout: Layout) -> None:
        self._layout, self.chunks = layout, (1,) * len(layout.shape)
        later = "".join(axis for axis in "TC" if layout.size(axis) > 1)
        self._order = "XYZ" + later if later or "Z" in (layout.axes or "") else "XY"
        shape = tuple(map(layout.size, self._order))
        kind: Any = Nifti1Header if max(shape) < 1 << 15 else Nifti2Header
        header = kind()
        header.set_data_shape(shape)
        header.set_data_dtype(layout.dtype)
        header.set_data_offset(header.single_vox_offset)
        _describe(header, layout.meta)
        self._zipped = layout.name.endswith(".gz")
        self._file = layout.scratch() if self._zipped else layout.open()
        self._raw = Raw(self._file, header.single_vox_offset, shape, layout.dtype, fortran=True)
        self._raw.reserve()
        self._file.write(header.binaryblock)

    def write(self, box: Box, array: Array) -> None:
        self._raw.write(*self._layout.spread(box, array, self._order))

    def finish(self) -> None:
        if self._zipped:
            self._file.seek(0)
            with (
                self._layout.path.open("wb") as file,
                gzip.GzipFile("", "wb", 1, file, 0) as stream,
            ):
                shutil.copyfileobj(self._file, stream, BUFFER)


def _describe(header: Any, meta: Meta) -> None:
    rulers, units = meta.rulers, 0
    codes = {name: code for code, name in (_LENGTHS | _TIMES).items()}
    unit = rulers["X"].unit if "X" in rulers else None
    if unit not in codes and "X" in rulers and rulers["X"].size_in("meter"):
        unit = "micrometer" if (rulers["X"].size_in("meter") or 0) < 1e-5 else "millimeter"
    for at, axis in enumerate("XYZT", 1):
        if ruler := rulers.get(axis):
            header["pixdim"][at] = ruler.size_in(unit or "") or ruler.size
    for name in (unit, rulers["T"].unit if "T" in rulers else None):
        units |= codes.get(name or "", 0)
    header["xyzt_units"] = units
    if meta.qform:
        header.set_qform(np.array(meta.qform.matrix), meta.qform.code)
    if meta.sform:
        header.set_sform(np.array(meta.sform.matrix), meta.sform.code)
