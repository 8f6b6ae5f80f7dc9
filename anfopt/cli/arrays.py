"""Tensors that live in `.npy` files, so that they need not fit in memory."""

from __future__ import annotations

import os
import tempfile
import tokenize
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch

from ..errors import InputError

Array: TypeAlias = np.ndarray[Any, Any]


def opened(path: str, place: str) -> Array:
    """A read-only mapping: a writable one would count against the system's commit limit."""
    try:
        with np.errstate(over="ignore"):  # a size that overflows is an error too
            array: Array = np.lib.format.open_memmap(Path(path).expanduser(), mode="r")
        torch.from_numpy(np.empty(0, array.dtype.newbyteorder("=")))
    except OSError as error:
        raise InputError(f"{place}: {error.strerror or error}") from error
    except (ValueError, TypeError, SyntaxError, OverflowError, tokenize.TokenError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{place}: it is not a whole .npy file of numbers ({cause})") from error
    return array


def as_tensor(array: Array, wanted: torch.dtype, folder: Path, *, writable: bool) -> torch.Tensor:
    """`array` in place or, to be converted or written, a copy in a file in `folder`."""
    if writable or not array.dtype.isnative:
        native = _created(_scratch(folder), array.shape, array.dtype.newbyteorder("="))
        np.copyto(native, array)
        array = native
    with warnings.catch_warnings(action="ignore"):  # that it is read-only
        tensor = torch.from_numpy(array)
    if (wanted, tensor.dtype) == (torch.bfloat16, torch.float32):
        return _bfloat16(tensor.shape, folder).copy_(tensor)
    return tensor


def _bfloat16(shape: Sequence[int], folder: Path) -> torch.Tensor:
    bits = _created(_scratch(folder), shape, np.dtype(np.int16))
    return torch.from_numpy(bits).view(torch.bfloat16)


def _scratch(folder: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=folder), "converted.npy")


def _created(path: Path, shape: Sequence[int], dtype: np.dtype[Any]) -> np.memmap[Any, Any]:
    """Its blocks are reserved: a write to a mapping that finds the disk full kills the process."""
    array: np.memmap[Any, Any] = np.lib.format.open_memmap(path, "w+", dtype, tuple(shape))
    if hasattr(os, "posix_fallocate"):
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    return array
