"""Reading a file of bounded size, and writing one whole or not at all."""

from __future__ import annotations

import filecmp
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeAlias

from ..errors import InputError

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
    writes into that folder, such as a model's data, move beside `path` first. They never take
    the place of a file: `keep_beside` names them.
    """
    with (
        writing(path) as target,
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=target.parent) as folder,
    ):
        temporary = Path(folder, Path(path).name)
        temporary.touch()
        mode = (target if target.exists() else temporary).stat().st_mode
        yield temporary
        moves = {file: target.with_name(file.name) for file in Path(folder).iterdir()}
        del moves[temporary]
        for written, place in moves.items():
            if not _is_free(place, written):
                raise InputError(f"cannot write {path}: {place} is in the way")
        moves = {written: place for written, place in moves.items() if not place.exists()}
        moves[temporary] = target
        for written in moves:  # a full disk may show only now, so nothing has moved yet
            with written.open("r+b") as file:
                os.fsync(file.fileno())
            written.chmod(mode)
        with ExitStack() as undo:
            for written, place in moves.items():
                written.replace(place)
                if place != target:
                    undo.callback(place.unlink)
            undo.pop_all()


def keep_beside(written: Path, target: Path, tag: str, suffix: str, plain: bool = False) -> str:
    """Rename a side file in the folder of `replacing(target)`, and return its new name.

    That is `TARGET.TAG.SUFFIX`, or with `plain` just `TARGET.SUFFIX`, unless a file with other
    content has the name: an earlier output, or a copy of one, may still need that file.
    """
    first = [target.name] * plain + [f"{target.name}.{tag}"]
    stems = itertools.chain(first, (f"{target.name}.{tag}-{n}" for n in itertools.count(2)))
    names = (f"{stem}.{suffix}" for stem in stems)
    name = next(name for name in names if _is_free(target.with_name(name), written))
    written.rename(written.with_name(name))
    return name


def _is_free(place: Path, written: Path) -> bool:
    """Whether `place` holds nothing, or the very bytes of `written`."""
    return not os.path.lexists(place) or (
        place.is_file() and filecmp.cmp(place, written, shallow=False)
    )
