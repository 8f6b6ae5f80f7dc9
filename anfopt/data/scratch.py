"""Scratch files. They have no name, so nothing is left of them, however the process ends."""

from __future__ import annotations

import io
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

import psutil

from ..errors import InputError
from .base import failing

VARIABLE = "ANFOPT_SCRATCH"

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")


class Scratch:
    """The folder that `ANFOPT_SCRATCH` names, or else the first that is on a disk of the
    system's temporary folder, those `beside` these paths, and /var/tmp."""

    def __init__(self, beside: Iterable[Path] = ()) -> None:
        self._files = weakref.WeakSet[io.FileIO]()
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

    def file(self, owner: object) -> io.FileIO:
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
