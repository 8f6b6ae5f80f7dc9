"""Compiles the kernels, into one library for each instruction set.

setup.py does that when the package is built, where neither torch nor anfopt can be imported. After
a change to the sources, `python building.py [avx512 ...]` renews the libraries beside them.
"""

import hashlib
import os
import runpy
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent

_FLAGS = "-O2 -ffp-contract=fast -fno-exceptions -fno-rtti -std=c++17 -shared"


class Variant(NamedTuple):
    name: str
    processors: tuple[str, ...]
    """As compilers and `platform.machine` call them, in lower case."""
    flags: str
    """They allow no instruction beyond those that torch's kernels of the same name use."""

    @property
    def file_name(self) -> str:
        """The same on every system: ctypes loads it by its path, and it is no Python module."""
        return f"kernels.{self.name}.so"


_X86, _ARM = ("x86_64", "amd64"), ("aarch64", "arm64")
AVX2 = Variant("avx2", _X86, "-mavx2 -mfma -mtune=haswell")
AVX512 = Variant(
    "avx512",
    _X86,
    "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mtune=skylake-avx512 "
    "-mprefer-vector-width=512",
)
NEON = Variant("neon", _ARM, "")
VARIANTS = {variant.name: variant for variant in (AVX2, AVX512, NEON)}


class BuildError(Exception):
    pass


class Compiler(NamedTuple):
    command: Sequence[str]
    target: str
    """What it compiles for, such as x86_64-linux-gnu."""

    @classmethod
    def find(cls) -> "Compiler":
        """The one in CXX, or the system's. On Windows that is Clang: MSVC has no vector types."""
        named = os.environ.get("CXX") or ("clang++" if os.name == "nt" else "c++")
        try:
            command = [word.strip('"') for word in shlex.split(named, posix=os.name != "nt")]
        except ValueError as error:
            raise BuildError(f"CXX is not a command: {error}") from None
        return cls(command, _output_of([*command, "-dumpmachine"]).strip())

    def variants(self) -> list[Variant]:
        if self.target.endswith("mingw32"):  # GCC for Windows misaligns vectors on the stack
            return []
        processor = self.target.partition("-")[0]
        return [variant for variant in VARIANTS.values() if processor in variant.processors]

    def build(self, variant: Variant, library: Path) -> None:
        """Replaces `library` in one step, unless it is current. Flags in CXX have the last word."""
        if is_current(variant, library):
            return
        program, *given = self.command
        flags = [*_FLAGS.split(), *variant.flags.split()]
        # On Windows the C++ runtime goes inside, as a user need not have the compiler's.
        flags += ["-static"] if "windows" in self.target else ["-fPIC", "-fvisibility=hidden"]
        assertions = runpy.run_path(str(SOURCES / "abi.py"))["assertions"]()
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=library.parent) as folder:
            source, made = Path(folder, "library.cpp"), Path(folder, library.name)
            stamp = f'EXPORT const char *stamp() {{ return "{stamp_of(variant)}"; }}'
            source.write_text(f'#include "kernels.cpp"\n{assertions}{stamp}\n')
            _output_of([program, *flags, *given, f"-I{SOURCES}", str(source), "-o", str(made)])
            made.replace(library)


def stamp_of(variant: Variant) -> str:
    """A digest of all that goes into a library, which holds it as text."""
    files = sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp"), SOURCES / "abi.py"])
    texts = [_FLAGS, variant.flags, *(file.read_text("utf-8") for file in files)]
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def is_current(variant: Variant, library: Path) -> bool:
    """Whether it was built from the sources as they are now. It is not loaded to find out."""
    return library.is_file() and stamp_of(variant).encode() in library.read_bytes()


def _output_of(command: Sequence[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"there is no C++ compiler {command[0]!r}: {error.strerror}") from None
    if done.returncode:
        raise BuildError(f"{command[0]} ended with status {done.returncode}\n{done.stderr}".strip())
    return done.stdout


def rebuild(names: Sequence[str]) -> None:
    """These variants, or all that the compiler can make, beside the sources."""
    compiler = Compiler.find()
    possible = [variant.name for variant in compiler.variants()]
    if not possible or not set(names) <= set(possible):
        raise BuildError(f"the kernels for {compiler.target} are: {', '.join(possible) or 'none'}")
    chosen = [VARIANTS[name] for name in names or possible]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda each: compiler.build(each, SOURCES / each.file_name), chosen))


if __name__ == "__main__":
    try:
        rebuild(sys.argv[1:])
    except (BuildError, OSError) as error:
        sys.exit(f"error: {error}")
