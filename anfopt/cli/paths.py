"""Output paths: checking one before the work that fills it, and taking a write back."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..errors import InputError
from ..support.files import writing


def require_writable(path: Path, suffixes: Sequence[str]) -> None:
    if path.suffix.lower() not in suffixes:
        raise InputError(f"cannot write {path}: the name must end in {' or '.join(suffixes)}")
    with writing(path) as target:
        try:
            tempfile.TemporaryFile(dir=target.parent).close()
        except OSError as error:
            raise InputError(f"cannot write {path}: {target.parent}: {error.strerror}") from error


@contextmanager
def restored_on_failure(path: Path) -> Iterator[None]:
    """If the block raises, put back the file that was at `path`, or the lack of one.

    Two files cannot take their names at once. So the one that is cheap to keep a copy of goes
    first, within this block, and the other last.
    """
    with writing(path) as target:
        folder = tempfile.TemporaryDirectory(prefix=".anfopt-", dir=target.parent)
    with folder:
        copy, before = Path(folder.name, "previous"), _identity(target)
        if before is not None:
            with writing(path):
                shutil.copy2(target, copy)
        try:
            yield
        except BaseException:
            if before is None:
                target.unlink(missing_ok=True)
            elif _identity(target) != before:
                copy.replace(target)
            raise


def _identity(path: Path) -> int | None:
    return path.stat().st_ino if os.path.exists(path) else None
