"""Writing a file whole or not at all."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import InputError

__all__ = ["replacing"]


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write, which becomes `path` if the block succeeds.

    It has the same file name, in a hidden folder beside `path`. A symbolic link is written
    through, and a file that is replaced keeps its permissions. Other files that the block
    writes into that folder, such as a model's data, move beside `path` first.
    """
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {path}: it is not a regular file")
        with tempfile.TemporaryDirectory(prefix=".anfopt-", dir=target.parent) as folder:
            temporary = Path(folder, Path(path).name)
            temporary.touch()
            mode = (target if target.exists() else temporary).stat().st_mode
            yield temporary
            for written in sorted(Path(folder).iterdir(), key=lambda file: file == temporary):
                with written.open("r+b") as file:
                    os.fsync(file.fileno())
                written.chmod(mode)
                written.replace(target if written == temporary else target.with_name(written.name))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
