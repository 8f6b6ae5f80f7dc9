"""Scratch files. They have no name, so nothing is left of them, however the process ends."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

import psutil

from ..errors import InputError
from .base import Array, Box, DType, Shape, extents, failing, nbytes
from .raw import Raw

VARIABLE = "ANFOPT_SCRATCH"

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")


class Scratch:
    """The folder that `ANFOPT_SCRATCH` names, or else the first that is on a disk of the
    system's temporary folder, those `beside` these paths, and /var/tmp."""

    def __init__(self, beside: Iterable[Path] = ()) -> None:
        self._files = weakref.WeakSet[IO[bytes]]()
        self.folder: Path | None
        if named := os.environ.get(VARIABLE):
            self.folder = Path(os.path.expanduser(named))
            if not _is_writable(self.folder):
                raise InputError(f"{VARIABLE} is {named}, which is no folder that can be written")
        else:
            folders = Path(tempfile.gettempdir()), *(p.parent for p in beside), Path("/var/tmp")
            self.folder = next((f for f in folders if _is_writable(f) and is_on_disk(f)), None)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.folder).free if self.folder else 0

    def file(self, owner: object) -> IO[bytes]:
        """It lasts as long as `owner`, or until `close`."""
        if self.folder is None:
            raise InputError(f"found no folder on a disk for scratch files: set {VARIABLE}")
        with self.failing():
            file = tempfile.TemporaryFile(buffering=0, dir=self.folder)  # noqa: SIM115
        weakref.finalize(owner, file.close)
        self._files.add(file)
        return file

    def failing(self) -> AbstractContextManager[None]:
        return failing(f"cannot use a scratch file in {self.folder} ({VARIABLE} can name another)")

    def close(self) -> None:
        for file in list(self._files):
            file.close()


def is_on_disk(folder: Path) -> bool:
    folder = folder.resolve()
    mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    kind = next((mounts[above] for above in (folder, *folder.parents) if above in mounts), None)
    return kind not in _IN_MEMORY


def _is_writable(folder: Path) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)


class Shelf:
    """Blocks of at most `shape` that wait on disk. The room of a dropped one is used again."""

    def __init__(self, scratch: Scratch, shape: Shape, dtype: DType) -> None:
        self._scratch, self._size, self._dtype = scratch, nbytes(shape, dtype), dtype
        self._file: IO[bytes] | None = None
        self._slots: dict[Shape, tuple[int, Shape]] = {}
        self._vacant: list[int] = []

    def __contains__(self, index: Shape) -> bool:
        return index in self._slots

    def put(self, index: Shape, block: Array) -> None:
        self._slots[index] = self._vacant.pop() if self._vacant else len(self._slots), block.shape
        self.write(index, whole(block.shape), block)

    def write(self, index: Shape, box: Box, array: Array) -> None:
        with self._scratch.failing():
            self._raw(index).write(box, array)

    def read(self, index: Shape, box: Box | None = None) -> Array:
        with self._scratch.failing():
            return self._raw(index).read(box or whole(self._slots[index][1]))

    def drop(self, index: Shape) -> None:
        if index in self._slots:
            self._vacant.append(self._slots.pop(index)[0])

    def _raw(self, index: Shape) -> Raw:
        self._file = self._file or self._scratch.file(self)
        slot, shape = self._slots[index]
        return Raw(self._file, slot * self._size, shape, self._dtype)


class Parked:
    """A whole array on disk. The first box that is written decides how it lies there: the axes
    that it cuts are the slowest, and axis 1, which mostly has the channels, is the fastest."""

    def __init__(self, scratch: Scratch, shape: Shape, dtype: DType) -> None:
        self._scratch, self._shape, self._dtype = scratch, shape, dtype
        self._raw: Raw | None = None
        self._order: list[int] = []

    def write(self, box: Box, array: Array) -> None:
        with self._scratch.failing():
            if self._raw is None:
                self._raw = self._begun(extents(box))
            self._raw.write(tuple(box[axis] for axis in self._order), array.transpose(self._order))

    def read(self, box: Box, axis: int | None = None) -> Array:
        assert self._raw is not None
        with self._scratch.failing():
            array = self._raw.read(tuple(box[axis] for axis in self._order))
        return array.transpose([self._order.index(axis) for axis in range(len(box))])

    def _begun(self, first: Shape) -> Raw:
        shape = self._shape
        self._order = sorted(range(len(shape)), key=lambda a: (first[a] == shape[a], a == 1))
        stored = tuple(shape[axis] for axis in self._order)
        raw = Raw(self._scratch.file(self), 0, stored, self._dtype)
        raw.reserve()
        return raw


def whole(shape: Shape) -> Box:
    return tuple(slice(0, size) for size in shape)
