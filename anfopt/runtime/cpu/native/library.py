"""Loads the library of kernels that suits this processor."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from . import building
from .building import AVX2, AVX512, NEON, Variant

FEWEST_LANES = 4
"""No processor has shorter vectors, so this is known before the library is loaded."""


class Machine(NamedTuple):
    lanes: int
    """Floats in a vector."""
    pixels: dict[int, int]
    """For each number of vectors in a panel, the pixels that are computed at once."""
    core_cache: int


class Library(NamedTuple):
    machine: Machine
    run: Callable[..., int]
    parallel_for: ctypes.c_void_p
    """Through which the kernels run on torch's threads. They bring none of their own."""


def runnable() -> list[Variant]:
    """The fastest first. torch is asked, so its ATEN_CPU_CAPABILITY holds for our kernels too."""
    if platform.machine().lower() in NEON.processors:
        return [NEON]
    by_capability = {"AVX512": [AVX512, AVX2], "AVX2": [AVX2]}
    return by_capability.get(torch.backends.cpu.get_cpu_capability(), [])


def library() -> Library | None:
    """None, after one warning, where there is no library that can be used."""
    return _fastest()


@functools.cache
def _fastest() -> Library | None:
    try:
        return load(_current_file())
    except (OSError, AttributeError) as error:  # ctypes raises the second for a missing function
        warnings.warn(f"anfopt uses torch's CPU kernels, which are slower: {error}", stacklevel=3)
        return None


def _current_file() -> Path:
    if not (variants := runnable()):
        raise OSError("its own need a processor with AVX2 or NEON")
    path = building.SOURCES / variants[0].file_name
    if not building.is_current(variants[0], path):
        state = "were built from other sources" if path.exists() else "were not built"
        raise OSError(
            f"its own {state}. With GCC or Clang installed, run: "
            f'"{sys.executable}" "{building.__file__}"'
        )
    return path


def load(path: Path) -> Library:
    loaded = ctypes.CDLL(str(path))
    # Windows finds a function only in the library itself, and not in those that it depends on.
    libtorch = ctypes.CDLL("torch_cpu.dll" if os.name == "nt" else torch._C.__file__)
    parallel_for = ctypes.cast(libtorch.torch_parallel_for, ctypes.c_void_p)
    pixels = {vectors: loaded.pixels(vectors) for vectors in (1, 2, 3)}
    told = torch.cpu.get_capabilities().get("l2_cache_size") or 512 << 10
    core_cache = min(max(told, 256 << 10), 2 << 20)
    address, count = ctypes.c_void_p, ctypes.c_int
    loaded.run.argtypes = address, count, address, address, count
    return Library(Machine(loaded.lanes(), pixels, core_cache), loaded.run, parallel_for)
