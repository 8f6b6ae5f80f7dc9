"""Tensors whose bytes lie in a file beside the model."""

from __future__ import annotations

import functools
import hashlib
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import Message

from ...errors import ModelError
from ...support.files import keep_beside
from .values import raw_bytes

Bytes: TypeAlias = Callable[[], np.ndarray[Any, Any]]

_ALIGNMENT = 4096
_DIGITS = 12
_NARROW = {"INT2": 2, "UINT2": 2, "INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4}
_NARROW |= {"FLOAT6E2M3": 6, "FLOAT6E3M2": 6}
"""The bits of the types that a file packs tighter than numpy does."""


def byte_count(tensor: onnx.TensorProto) -> int:
    if min(tensor.dims, default=0) < 0:
        raise ModelError(f"tensor {tensor.name!r} has a negative extent")
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes() - {onnx.TensorProto.STRING}:
        raise ModelError(f"tensor {tensor.name!r} has the unknown type {tensor.data_type}")
    whole_bytes = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    bits = _NARROW.get(onnx.TensorProto.DataType.Name(tensor.data_type), 8 * whole_bytes)
    return -(-math.prod(tensor.dims) * bits // 8)


def tensors_in(message: Message) -> Iterator[onnx.TensorProto]:
    """Every tensor in a part of a model."""
    stack = [message]
    while stack:
        item = stack.pop()
        if isinstance(item, onnx.TensorProto):
            yield item
        elif not isinstance(item, onnx.ValueInfoProto):
            for field, value in item.ListFields():
                if field.message_type is not None:
                    stack.extend([value] if isinstance(value, Message) else value)


class Store:
    """Gives the bytes of the tensors of the model at `path`.

    Data files are mapped at once and read when used, so replacing them later does no harm.
    """

    def __init__(self, path: Path) -> None:
        self._folder = path.parent
        # Download caches link a model and its data into one other folder.
        self._allowed = (Path(os.path.realpath(path.parent)), Path(os.path.realpath(path)).parent)
        self._maps: dict[Path, np.ndarray[Any, Any]] = {}

    def bytes_of(self, tensor: onnx.TensorProto) -> Bytes:
        size = byte_count(tensor)
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return functools.partial(_inline, tensor, size)
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = fields.get("location", ""), fields.get("offset") or "0"
        data = self._mapped(location, tensor.name)
        if not offset.isdecimal() or int(offset) + size > data.size:
            raise ModelError(
                f"tensor {tensor.name!r} needs {size} bytes at offset {offset} of {location!r}, "
                f"which has {data.size}"
            )
        return lambda: data[int(offset) : int(offset) + size]

    def inline(self, message: Message) -> None:
        """Move into `message` the data that it keeps outside."""
        for tensor in tensors_in(message):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.raw_data = self.bytes_of(tensor)().tobytes()
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")

    def _mapped(self, location: str, name: str) -> np.ndarray[Any, Any]:
        subject = f"the data of tensor {name!r}, {location!r}"
        try:
            given = self._folder / location
            path = Path(os.path.realpath(given if given.exists() else self._allowed[1] / location))
            inside = any(path.is_relative_to(folder) for folder in self._allowed)
            if (
                os.path.isabs(location)
                or ".." in Path(os.path.normpath(location)).parts
                or not inside
            ):
                raise ModelError(f"{subject}, is outside the model's folder")
            if not path.is_file():
                raise ModelError(f"{subject}, is missing")
            if path not in self._maps:
                empty = not path.stat().st_size
                self._maps[path] = (
                    np.empty(0, np.uint8) if empty else np.memmap(path, np.uint8, "c")
                )
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {subject}: {error}") from error
        return self._maps[path]


def _inline(tensor: onnx.TensorProto, size: int) -> np.ndarray[Any, Any]:
    try:
        data = raw_bytes(tensor) if size else np.empty(0, np.uint8)
    except (TypeError, ValueError) as error:
        raise ModelError(f"cannot read the data of tensor {tensor.name!r}: {error}") from error
    if data.size != size:
        raise ModelError(f"tensor {tensor.name!r} holds {data.size} bytes, but needs {size}")
    return data


def write_beside(
    model: Path, target: Path, tensors: Iterable[tuple[onnx.TensorProto, Bytes]]
) -> None:
    """Write the data of `tensors` beside `model`, which will become `target`, and point at it."""
    digest, placed = hashlib.sha256(), []
    partial = model.with_name(f"{model.name}.partial")
    with partial.open("wb") as file:
        for tensor, load in tensors:
            data = load()
            file.write(bytes(-file.tell() % _ALIGNMENT))
            placed.append((tensor, file.tell(), data.size))
            digest.update(b"%d:" % data.size)
            digest.update(data.data)
            file.write(data.data)
    location = keep_beside(partial, target, digest.hexdigest()[:_DIGITS], "data")
    for tensor, offset, size in placed:
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", location), ("offset", offset), ("length", size)):
            tensor.external_data.add(key=key, value=str(value))
