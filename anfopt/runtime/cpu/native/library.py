"""Compiles the kernels for this machine, once, and loads them."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import re
import shlex
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from ....errors import AnfoptError
from ....support.files import replacing
from ....support.progress import doing
from . import abi

_SOURCES = Path(__file__).parent
_FLAGS = "-O2 -march=native -ffp-contract=fast -fno-exceptions -fno-rtti -std=c++17 -fPIC"

FEWEST_LANES = 4
"""No processor has shorter vectors, so this is known before the library is built."""


class Machine(NamedTuple):
    lanes: int
    """Floats in a vector."""
    pixels: dict[int, int]
    """For each number of vectors in a panel, the pixels that are computed at once."""
    core_cache: int


class Library(NamedTuple):
    machine: Machine
    run: Callable[..., int]
    team: ctypes.Array[ctypes.c_void_p]
    """The functions of torch's OpenMP runtime that start threads and tell them apart."""


def library() -> Library | None:
    """None, after one warning, where the kernels cannot be built.

    Raises AnfoptError if their structures are not those of abi.py.
    """
    return _loaded(os.environ.get("CXX") or "c++")


@functools.cache
def _loaded(compiler: str) -> Library | None:
    try:
        openmp = ctypes.CDLL(torch._C.__file__)
        functions = openmp.GOMP_parallel, openmp.omp_get_thread_num
        name, *flags = shlex.split(compiler)
        loaded = _built([name, *_FLAGS.split(), *flags])
    except (OSError, AttributeError, ValueError, subprocess.CalledProcessError) as error:
        why = (getattr(error, "stderr", None) or str(error)).strip().partition("\n")[0]
        warnings.warn(
            f"anfopt cannot build its CPU kernels with {compiler!r} ({why}), and uses torch's, "
            "which are slower: install a C++ compiler, or name one in CXX",
            stacklevel=2,
        )
        return None
    pixels = {vectors: loaded.pixels(vectors) for vectors in (1, 2, 3)}
    core_cache = min(max(loaded.core_cache() or 512 << 10, 256 << 10), 2 << 20)
    address, count = ctypes.c_void_p, ctypes.c_int
    loaded.run.argtypes = address, count, address, ctypes.c_char_p, address, count
    team = (ctypes.c_void_p * 2)(*(ctypes.cast(each, ctypes.c_void_p) for each in functions))
    return Library(Machine(loaded.lanes(), pixels, core_cache), loaded.run, team)


def _built(command: list[str]) -> ctypes.CDLL:
    """The name in the cache depends on the compiler's own macros, and so on the processor."""

    def compiler(text: str, *flags: str | Path) -> str:
        line = [*command, *flags, "-x", "c++", "-"]
        english = os.environ | {"LC_ALL": "C"}
        return subprocess.run(
            line, input=text, env=english, capture_output=True, text=True, check=True
        ).stdout

    @doing("Compiling the CPU kernels, once for this machine")
    def build(path: Path) -> None:
        try:
            compiler(source, "-I", _SOURCES, "-shared", "-o", path)
        except subprocess.CalledProcessError as error:
            if fault := _mismatch(source, error.stderr):
                raise AnfoptError(f"anfopt's CPU kernels are damaged: {fault}") from None
            raise

    source = f'#include "kernels.cpp"\n{abi.assertions()}'
    macros = sorted(compiler("", "-dM", "-E").splitlines())
    texts = [source, *(path.read_text() for path in sorted(_SOURCES.glob("*.[ch]*")))]
    name = f"kernels-{hashlib.sha256(repr((command, macros, texts)).encode()).hexdigest()[:24]}.so"
    try:
        path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "anfopt", name)
        if not _is_whole(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as temporary:
                build(temporary)
                code = temporary.read_bytes()
                temporary.write_bytes(code + hashlib.sha256(code).digest())
        return ctypes.CDLL(str(path))
    except (OSError, RuntimeError, AnfoptError):  # no home, or a read-only one
        with tempfile.TemporaryDirectory() as folder:
            build(Path(folder, name))
            return ctypes.CDLL(str(Path(folder, name)))


def _mismatch(source: str, messages: str) -> str | None:
    """The message of the assertion on which the compiler's first error stands, if it is on one."""
    first = re.search(r"^(.*?):(\d+):\d+: (?:fatal )?error", messages, re.MULTILINE)
    line = source.splitlines()[int(first[2]) - 1] if first and first[1] == "<stdin>" else ""
    return line.split('"')[1] if abi.MISMATCH in line else None


def _is_whole(path: Path) -> bool:
    """A cached library ends in the digest of the rest. Loading a damaged one kills the process."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-32]).digest() == content[-32:]
