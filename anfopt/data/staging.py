"""Outputs that are whole or absent, also after a kill or a full disk."""

from __future__ import annotations

import hashlib
import io
import itertools
import os
import re
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import filelock
import numpy as np
from attrs import frozen

from ..errors import InputError
from .base import Array, Box, DType, Shape, Sink, extents, failing
from .formats import is_zarr
from .meta import Meta


class Stage:
    """A hidden folder beside the output, in which it is written.

    Its name follows from the output's. So other ranks find it, and the next run takes over what
    a killed one left. A lock, which ends with its process, tells a dead run from a live one.
    """

    def __init__(self, path: Path, *, is_folder: bool) -> None:
        self._name, self._is_folder = str(path), is_folder
        self._target = Path(os.path.realpath(path))
        self.path = self.path_for(path)
        """Where to write."""
        self._folder = self.path.parent
        self._check_target()
        self._lock = self._locked()
        try:
            self._clear()
        except BaseException:
            self._lock.release()
            raise

    @staticmethod
    def path_for(path: Path) -> Path:
        target = Path(os.path.realpath(path))
        digest = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
        return target.with_name(f".anfopt-{digest}") / "new"

    def _check_target(self) -> None:
        target = self._target
        if not target.exists():
            return
        if not self._is_folder and not target.is_file():
            raise InputError(f"cannot write {self._name}: it is not a regular file")
        if self._is_folder and not (target.is_dir() and _is_only_zarr(target)):
            raise InputError(
                f"cannot write {self._name}: it exists, and is not just one Zarr array. "
                "Remove it or choose another name"
            )

    def _locked(self) -> filelock.BaseFileLock:
        self._folder.mkdir(exist_ok=True)
        found = self._folder.lstat()
        if not stat.S_ISDIR(found.st_mode):
            raise InputError(f"cannot write {self._name}: {self._folder} is in the way")
        self._folder.chmod(stat.S_IMODE(found.st_mode) & ~0o077)  # fails on another user's
        lock = filelock.FileLock(self._folder / "lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"cannot write {self._name}: another run is writing it") from None
        return lock

    def _clear(self) -> None:
        old = self._folder / "old"
        if old.exists() and self.path.exists() and not self._target.exists():
            old.rename(self._target)  # stopped between the two renames of `commit`
        for each in self._folder.iterdir():
            if each.is_dir():
                shutil.rmtree(each)
            elif each.name != "lock":
                each.unlink()

    def commit(self) -> None:
        self._check_target()
        _sync(self.path)  # a full disk may show only now
        if self._target.exists():
            shutil.copymode(self._target, self.path)
            if self._is_folder:
                self._target.rename(self._folder / "old")
        self.path.replace(self._target)

    def close(self) -> None:
        try:
            self._clear()
        finally:
            with suppress(OSError):
                (self._folder / "lock").unlink()
            self._lock.release()
        with suppress(OSError):  # the next run has begun
            self._folder.rmdir()


def _is_only_zarr(folder: Path) -> bool:
    """Whether it is empty, or an array or a one-level image with nothing else put into it."""
    names = {each.name for each in folder.iterdir()}
    if not is_zarr(folder):
        return not names
    names -= {"zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata"}
    if names == {"0"} and is_zarr(folder / "0"):
        return _is_only_zarr(folder / "0")
    return all(re.fullmatch(r"c|(c\.)?[0-9.]+", n) and not is_zarr(folder / n) for n in names)


def _sync(path: Path) -> None:
    """Flush a file, or all those in a folder: side by side, since each waits for the disk."""
    if not path.is_dir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        return
    files = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    with ThreadPoolExecutor(32) as pool:
        while some := list(itertools.islice(files, 1024)):
            list(pool.map(_sync, some))


@frozen
class Layout:
    """What a writer is to write, with the axes as its format orders them."""

    path: Path
    name: str
    """Of the finished file, in lower case."""
    shape: Shape
    dtype: DType
    axes: str | None
    meta: Meta
    chunks: Shape | None
    joining: bool
    closing: ExitStack
    """Unwound when the sink ends, complete or not."""
    given_axes: str | None
    """In the caller's order."""

    def open(self, mode: str = "w+") -> io.FileIO:
        return self.closing.enter_context(io.FileIO(self.path, mode))

    def scratch(self) -> io.FileIO:
        """A file beside it, for what has to be encoded from front to back at the end."""
        return self.closing.enter_context(io.FileIO(self.path.with_name("scratch"), "w+"))

    def size(self, axis: str) -> int:
        return dict(zip(self.axes or "", self.shape, strict=False)).get(axis, 1)

    def spread(self, box: Box, array: Array, order: str) -> tuple[Box, Array]:
        """Both with the axes `order`. Those that come or go have size 1."""
        axes = self.axes or ""
        kept = [axes.index(axis) for axis in order if axis in axes]
        box = tuple(box[axes.index(axis)] if axis in axes else slice(0, 1) for axis in order)
        return box, np.moveaxis(array, kept, range(len(kept))).reshape(extents(box))


class Writer:
    """What a format implements to write a file."""

    chunks: Shape
    held_bytes: int = 0
    is_transposed: bool = False
    """Whether its first axis is the file's fastest."""

    def write(self, box: Box, array: Array) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Complete the file, after the last `write`."""


class FileSink(Sink):
    """A writer on a stage. A rank that has joined has no stage of its own."""

    def __init__(
        self, writer: Writer, stage: Stage | None, closing: ExitStack, order: list[int], rank: int
    ) -> None:
        """`order` gives the caller's axis for each of the writer's."""
        self._writer, self._stage, self._order = writer, stage, order
        self._dropped = [axis for axis in range(rank) if axis not in order]
        self._closing, self._open = closing, True
        sizes = dict(zip(order, writer.chunks, strict=True))
        self.chunks = tuple(sizes.get(axis, 1) for axis in range(rank))
        self.held_bytes = writer.held_bytes
        self.order = (*self._dropped, *(order[::-1] if writer.is_transposed else order))

    def _write(self, box: Box, array: Array) -> None:
        for part, chunk, size in zip(box, self.chunks, self.shape, strict=True):
            if part.start % chunk or (part.stop % chunk and part.stop != size):
                raise ValueError(f"{box} is not made of whole chunks of {self.chunks}")
        box = tuple(box[axis] for axis in self._order)
        self._writer.write(box, array.transpose(self._order + self._dropped).reshape(extents(box)))

    def commit(self) -> None:
        if not self._open:
            raise ValueError(f"{self.name} is closed")
        try:
            with failing(f"cannot write {self.name}"):
                self._writer.finish()
                if self._stage is not None:
                    self._stage.commit()
        finally:
            self.abort()

    def abort(self) -> None:
        self._open = False
        with failing(f"cannot write {self.name}"):
            self._closing.close()
