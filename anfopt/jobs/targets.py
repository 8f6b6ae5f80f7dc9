"""The files and arrays that take a model's outputs."""

from __future__ import annotations

import os
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data import FORMATS, Sink, create_sink, format_of
from ..errors import InputError
from ..support.files import replacing
from ..support.suggest import did_you_mean
from .leaving import Product
from .nodes import numpy_type
from .safety import is_path
from .settings import UsageError

ARCHIVE = ".npz"


def is_archive(target: Any) -> bool:
    return is_path(target) and os.fspath(target).lower().endswith(ARCHIVE)


def distinct(names: Sequence[str]) -> list[str]:
    found: list[str] = []
    for name in names:
        while name in found:
            name += "_"
        found.append(name)
    return found


def by_place(sinks: Mapping[str, Any], names: Sequence[str]) -> dict[int, Any]:
    """The targets of the outputs `names`. That of a lone output needs no name."""
    if "" in sinks and (len(names) != 1 or len(sinks) > 1):
        raise UsageError(
            f"the model has {len(names)} outputs: write them to an .npz file, "
            f"or name each one that you want, as in -o {names[0]}=FILE; they are {', '.join(names)}"
        )
    for name in sinks.keys() - {"", *names}:
        hint = did_you_mean(name, names) or f"; its outputs are {', '.join(names)}"
        raise UsageError(f"the model has no output {name!r}{hint}")
    return {names.index(name) if name else 0: target for name, target in sinks.items()}


def require_writable(target: Any) -> None:
    """Before the work that fills it."""
    if not is_path(target):
        return
    if format_of(target) is None and not is_archive(target):
        known = ", ".join([ARCHIVE, *(suffix for each in FORMATS for suffix in each.suffixes)])
        raise InputError(f"cannot write {target}: the name must end in one of {known}")
    folder = Path(os.path.realpath(os.path.expanduser(target))).parent
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write {target}: {folder}: {error.strerror}") from error


@contextmanager
def archived(path: Any, names: Sequence[str]) -> Iterator[dict[int, Path]]:
    """Yields an .npy path for each output. Those that the block writes become the .npz file."""
    with (
        replacing(os.path.expanduser(path)) as temporary,
        tempfile.TemporaryDirectory(dir=temporary.parent) as folder,
    ):
        members = {place: Path(folder, f"{place}.npy") for place in range(len(names))}
        try:
            yield members
        except InputError as error:
            text = str(error)
            for member in members.values():
                text = text.replace(str(member), os.fspath(path))
            raise InputError(text) from error
        with zipfile.ZipFile(temporary, "w") as archive:
            for place, member in members.items():
                if member.exists():
                    archive.write(member, f"{names[place]}.npy")
                    member.unlink()


def sink_for(target: Any, product: Product, begin: Callable[..., Sink] = create_sink) -> Sink:
    tensor = product.node.tensor
    return begin(target, tensor.sizes, numpy_type(tensor.dtype), product.axes, product.meta)


def _as_array(target: Any, value: Any) -> np.ndarray[Any, Any]:
    """An ONNX sequence is stacked, and a map becomes a record with a field for each key."""
    if isinstance(value, torch.Tensor):
        return value.numpy(force=True)
    if isinstance(value, dict):
        fields = [(str(key), np.asarray(item).dtype) for key, item in value.items()]
        return np.array(tuple(value.values()), fields)
    if isinstance(value, list):
        items = [_as_array(target, item) for item in value]
        if len({item.shape for item in items}) > 1:
            raise InputError(f"cannot write {target}: the items of the sequence differ in shape")
        return np.array(items)
    array = np.asarray(value)
    return array.astype(str) if array.dtype == object else array


def filled(target: Any, value: Any) -> Sink:
    """For a value whose shape only the run has told, or that is no tensor."""
    array = _as_array(target, value)
    sink = create_sink(target, array.shape, array.dtype)
    try:
        sink.write((), array)
    except BaseException:
        sink.abort()
        raise
    return sink
