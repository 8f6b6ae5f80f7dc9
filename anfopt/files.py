"""Reading a file of bounded size, and writing one whole or not at all."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from .errors import InputError

__all__ = ["replacing"]

Check: TypeAlias = Callable[[Path], None]
"""Given a new file before it takes the old one's place, which it prevents by raising."""

_PREFIX = ".anfopt-"
_CHUNK = 1 << 24


def read_at_most(path: Path, limit: int) -> bytes | None:
    """The content of a file or a pipe; None if it is longer than `limit` bytes."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > limit:
            return None
        # `read` reserves all that it is asked for, so a pipe, which has no size, comes in chunks.
        chunks = [file.read(size)]
        while size <= limit and (chunk := file.read(min(_CHUNK, limit + 1 - size))):
            chunks.append(chunk)
            size += len(chunk)
    return b"".join(chunks) if size <= limit else None


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield the file that `path` leads to. A failure of the system becomes an InputError."""
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {path}: it is not a regular file")
        yield target
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write, which becomes `path` if the block succeeds.

    It has the same file name, in a hidden folder beside `path`. A symbolic link is written
    through, and a file that is replaced keeps its permissions. Other files that the block
    writes into that folder, such as a model's data, move beside `path` first. The folder of a
    process that is killed stays until `path` is written again.
    """
    with writing(path) as target:
        name = Path(path).name
        _remove_abandoned(target.parent, name)
        with (
            tempfile.TemporaryDirectory(prefix=_PREFIX, dir=target.parent) as folder,
            _locked(Path(folder)),
        ):
            temporary = Path(folder, name)
            temporary.touch()
            mode = (target if target.exists() else temporary).stat().st_mode
            yield temporary
            files = sorted(Path(folder).iterdir(), key=lambda file: file == temporary)
            for written in files:  # a full disk may show only now, so nothing has moved yet
                with written.open("r+b") as file:
                    os.fsync(file.fileno())
                written.chmod(mode)
            for written in files:
                written.replace(target if written == temporary else target.with_name(written.name))


def _remove_abandoned(parent: Path, name: str) -> None:
    """A writer locks its folder before it makes the file: a file and no lock mean that it died."""
    for folder in parent.glob(f"{_PREFIX}*"):
        if os.path.exists(folder / name):
            with _locked(folder) as is_ours:
                if is_ours:
                    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Yield whether this process holds the folder's lock. Some file systems have no locks."""
    handle, held = None, False
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
    try:
        yield held
    finally:
        if handle is not None:
            os.close(handle)
