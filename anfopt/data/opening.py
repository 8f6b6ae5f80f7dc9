"""From a path or an array to its source or sink."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ..errors import InputError
from ..support.sizes import format_size
from .arrays import ArraySink, ArraySource
from .base import MOST_AT_ONCE, MOST_BYTES, Sink, Source, failing, nbytes
from .formats import FORMATS, Format, format_of
from .meta import Meta
from .staging import FileSink, Layout, Stage


def open_source(what: Any) -> Source:
    """Open a path, or anything with a shape, a dtype and slicing. Only headers are read."""
    if not isinstance(what, str | os.PathLike):
        return ArraySource(what)
    path, failure = Path(os.path.expanduser(what)), f"cannot read {what}"
    with failing(failure), ExitStack() as undo:
        path.stat()
        format = _format(path, failure)
        if format.name != "Zarr" and not path.is_file():
            raise ValueError("it is not a regular file")
        source: Source = undo.enter_context(_module(format, failure).Reader(path))
        source.name = os.fspath(what)
        source.scale = source.scale or format.scale(source.dtype)
        _check_header(source)
        undo.pop_all()
    return source


def _check_header(source: Source) -> None:
    if source.dtype.kind not in "biufc" or source.dtype.char in "gG":
        raise ValueError(f"it holds {source.dtype}, which no model takes")
    if min(source.shape, default=0) < 0 or min(source.chunks, default=1) < 1:
        raise ValueError(f"its header declares the shape {source.shape}")
    for size, most, how in (
        (nbytes(source.shape, source.dtype), MOST_BYTES, "in all"),
        (source.held_bytes, MOST_AT_ONCE, "to decode one piece"),
    ):
        if size > most:
            raise ValueError(
                f"its header declares {source.shape}, which takes {format_size(size)} {how}, "
                f"and the limit is {format_size(most)}"
            )


def create_sink(
    what: Any,
    shape: Sequence[int],
    dtype: Any,
    axes: str | None = None,
    meta: Meta | None = None,
    chunks: Sequence[int] | None = None,
) -> Sink:
    """Begin a file, or take an array to fill. Nothing shows at the path before `commit`.

    Boxes, arrays and `chunks` are all in the order of `axes`; a format with an order of its own
    transposes. `chunks` is a wish, and `Sink.chunks` is what holds.
    """
    return _sink(what, shape, dtype, axes, meta, chunks, joining=False)


def join_sink(
    what: Any,
    shape: Sequence[int],
    dtype: Any,
    axes: str | None = None,
    meta: Meta | None = None,
    chunks: Sequence[int] | None = None,
) -> Sink:
    """Write some chunks of the sink that another process has created with the same arguments.

    Join after it is created. `commit` here only flushes, and the creator commits last.
    """
    return _sink(what, shape, dtype, axes, meta, chunks, joining=True)


def _sink(
    what: Any,
    shape: Sequence[int],
    dtype: Any,
    axes: str | None,
    meta: Meta | None,
    chunks: Sequence[int] | None,
    *,
    joining: bool,
) -> Sink:
    shape, dtype = tuple(map(int, shape)), np.dtype(dtype)
    if not isinstance(what, str | os.PathLike):
        return ArraySink(what, shape, dtype, axes)
    path, failure = Path(os.path.expanduser(what)), f"cannot write {what}"
    format = _format(path, failure)
    if refusal := format.refusal(shape, dtype, axes):
        raise InputError(f"{failure}: {refusal}")
    if joining and not format.joinable:
        raise InputError(f"{failure}: several ranks cannot write one {format.name} file; use .zarr")
    module = _module(format, failure)
    order = list(range(len(shape)))
    if format.order and axes:
        order = [axes.index(axis) for axis in format.order if axis in axes]
    with failing(failure), ExitStack() as undo:
        closing = undo.enter_context(ExitStack())
        stage = None if joining else Stage(path, is_folder=format.name == "Zarr")
        if stage is not None:
            closing.callback(stage.close)
        layout = Layout(
            Stage.path_for(path),
            path.name.lower(),
            tuple(shape[axis] for axis in order),
            dtype,
            axes and "".join(axes[axis] for axis in order),
            meta or Meta(),
            tuple(max(1, chunks[axis]) for axis in order) if chunks else None,
            joining,
            closing,
            axes,
        )
        sink = FileSink(module.FileWriter(layout), stage, closing, order, len(shape))
        undo.pop_all()
    sink.name, sink.shape, sink.dtype, sink.axes = os.fspath(what), shape, dtype, axes
    sink.scale = format.scale(dtype)
    return sink


def _format(path: Path, failure: str) -> Format:
    if format := format_of(path):
        return format
    known = ", ".join(suffix for each in FORMATS for suffix in each.suffixes)
    raise InputError(f"{failure}: its name ends in none of {known}")


def _module(format: Format, failure: str) -> ModuleType:
    try:
        return importlib.import_module(f".{format.module}", __package__)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{failure}: {format.name} needs {error.name}: pip install 'anfopt[data]'"
        ) from error
