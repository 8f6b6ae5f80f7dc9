"""From a graph to a `.onnx` file that ONNX Runtime runs."""

from __future__ import annotations

import os
from pathlib import Path

from ...ir import FuncGraph
from ...ir.limits import MAX_ONNX_BYTES
from ...support.files import Check, replacing
from . import embedded
from .external import byte_count, write_beside
from .model import model_of

LARGEST_FILE = MAX_ONNX_BYTES - (64 << 20)
"""The weights of a model that would be larger go to a data file: protobuf stops at 2 GiB."""

_SMALLEST_EXTERNAL = 1024


def write(graph: FuncGraph, path: Path, check: Check | None = None) -> None:
    with replacing(path) as temporary:
        _write_files(graph, temporary, Path(os.path.realpath(path)))
        if check:
            check(temporary)


def _write_files(graph: FuncGraph, path: Path, target: Path) -> None:
    """Write the model that will become `target`, and its data file if it needs one."""
    model, placed = model_of(graph)
    large = [(t, v.load) for t, v in placed if v.load and byte_count(t) >= _SMALLEST_EXTERNAL]
    for tensor, value in placed:
        if value.load and byte_count(tensor) < _SMALLEST_EXTERNAL:
            tensor.raw_data = value.load().tobytes()
    embedded.write(graph, model, placed)
    if model.ByteSize() + sum(byte_count(tensor) for tensor, _ in large) > LARGEST_FILE:
        write_beside(path, target, large)
    else:
        for tensor, load in large:
            tensor.raw_data = load().tobytes()
    path.write_bytes(model.SerializeToString())
