"""No output takes the place of an input or of another output, by whatever name or link."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch

from ..data import format_of
from ..errors import InputError

_Identity: TypeAlias = tuple[int, int]


def is_path(what: object) -> bool:
    return isinstance(what, str | os.PathLike)


def is_folder(what: Any) -> bool:
    """Whether it is a folder of files. One that is a Zarr array is not."""
    return is_path(what) and os.path.isdir(os.path.expanduser(what)) and not _is_zarr(what)


class Guarded:
    """The inputs of a run, as paths or arrays."""

    def __init__(self, inputs: Iterable[Any]) -> None:
        self._arrays: list[Any] = []
        self._own: dict[_Identity, Path] = {}
        self._around: dict[_Identity, Path] = {}
        self._outputs: set[Path] = set()
        for each in inputs:
            self._arrays += [] if is_path(each) else [each]
            if (path := _path_of(each)) and (identity := _identity(path)):
                self._own[identity] = path
                for parent in (*path.absolute().parents, *path.resolve().parents):
                    self._around.setdefault(_identity(parent) or identity, path)

    def admit(self, target: Any) -> None:
        """Raises InputError if writing `target` would change an input, or an earlier output."""
        if any(_overlap(target, each) for each in self._arrays):
            raise InputError("the output is the input itself, whose rows are still needed")
        if (path := _path_of(target)) is None:
            return
        real = Path(os.path.realpath(path))
        for place in (real, *real.parents):
            if found := self._own.get(_identity(place) or (0, 0)):
                where = "is" if place == real else "is inside"
                raise InputError(f"cannot write {path}: it {where} the input {found}")
        if found := self._around.get(_identity(real) or (0, 0)):
            raise InputError(f"cannot write {path}: it holds the input {found}")
        if real in self._outputs:
            raise InputError(f"cannot write {path}: another output goes to the same file")
        self._outputs.add(real)


def _is_zarr(path: Any) -> bool:
    format = format_of(path)
    return format is not None and format.name == "Zarr"


def _path_of(what: Any) -> Path | None:
    """That of a file, of a mapped array, or of a Zarr array on this machine."""
    if is_path(what):
        return Path(os.path.expanduser(what))
    if isinstance(what, np.memmap) and what.filename:
        return Path(what.filename)
    root = getattr(getattr(what, "store", None), "root", None)
    return Path(root, getattr(what, "path", "")) if isinstance(root, Path) else None


def _identity(path: Path) -> _Identity | None:
    try:
        found = path.stat()
    except (OSError, ValueError):
        return None
    return found.st_dev, found.st_ino


def _overlap(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return bool(np.may_share_memory(a, b))
    handles = [getattr(each, "id", None) or getattr(each, "store_path", None) for each in (a, b)]
    return a is b or (handles[0] is not None and bool(handles[0] == handles[1]))
