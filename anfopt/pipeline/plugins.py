"""Other people's passes and operators: files that are named, and installed packages."""

from __future__ import annotations

import hashlib
import importlib.metadata
import os
import sys
import traceback
import types
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch

from .. import formats
from ..errors import PassError
from ..ir import FuncGraph
from ..ops.declaring import DECLARED
from ..ops.foreign import resolve
from ..passbase import Pass, registry

API_VERSION = 1
"""A module with passes sets `ANFOPT_API` to the version that it was written for."""

ENTRY_POINTS = BUILT_IN = "anfopt.passes"

Files: TypeAlias = formats.StrPath | Sequence[formats.StrPath] | None


class Plugin(NamedTuple):
    """A file that has been run. It `has_operators` if it defined or declared any."""

    path: str
    text: bytes
    passes: dict[str, type[Pass]]
    has_operators: bool


_sources: weakref.WeakKeyDictionary[type[Pass], str] = weakref.WeakKeyDictionary()
_files: dict[str, Plugin] = {}
"""By their real paths. Each runs once unless it changes, since torch keeps its operators."""


def title(cls: type[Pass]) -> str:
    """What an error calls a pass."""
    plugin = f" of plugin {_sources[cls]}" if cls in _sources else ""
    return f"pass {cls.name!r}{plugin}"


def source(cls: type[Pass]) -> str | None:
    """The plugin that a pass came from, if any."""
    return _sources.get(cls)


def explained(error: BaseException, module: str) -> str:
    """An exception, with the last line of `module` that it passed through."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_globals.get("__name__") == module]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")


def load(path: formats.StrPath, *, trust: bool = False, plugins: Files = None) -> FuncGraph:
    """Read a model. A file that could run code is refused, unless `trust` is set.

    `plugins` are Python files that define its custom operators. They are run first.
    """
    run_files(plugins)
    return formats.load(path, trust=trust)


def run_files(files: Files) -> list[Plugin]:
    """Run each Python file, unless it has run as it is. The registry of passes stays as it was."""
    paths = [files] if isinstance(files, str | os.PathLike) else files or ()
    found: dict[str, Plugin] = {}
    for path in paths:
        try:
            text, real = Path(path).read_bytes(), os.path.realpath(path)
        except OSError as error:
            raise PassError(f"cannot read plugin {path}: {error.strerror}") from error
        if real not in _files or _files[real].text != text:
            _files[real] = _from_file(os.fspath(path), text)
        found[real] = _files[real]
    return list(found.values())


def _from_file(path: str, text: bytes) -> Plugin:
    importlib.import_module(BUILT_IN)  # whose names are taken
    real = os.path.realpath(path)
    module = types.ModuleType(f"anfopt_plugin_{hashlib.sha256(os.fsencode(real)).hexdigest()[:12]}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # where the types of its options are looked up

    def run() -> None:
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))

    before, operators = dict(registry), _operators()
    if (folder := os.path.dirname(real)) not in sys.path:
        sys.path.append(folder)  # it may import the files beside it, as a script does
    try:
        passes = _loaded(path, module.__name__, run)
    finally:
        resolve.cache_clear()
        registry.clear()
        registry.update(before)
    holds = any(type(each).__name__ == "CustomOpDef" for each in vars(module).values())
    return Plugin(path, text, passes, holds or _operators() != operators)


def _operators() -> object:
    return len(torch._C._dispatch_get_all_op_names()), dict(DECLARED)


def load_installed(wanted: str | None = None) -> None:
    """Register the passes of the entry point named `wanted` or, if there is none, of all."""
    points = list(importlib.metadata.entry_points(group=ENTRY_POINTS))
    for point in [point for point in points if point.name == wanted] or points:
        package = f" in {point.dist.name}" if point.dist else ""
        before = dict(registry)
        try:
            before |= _loaded(f"{point.name!r} ({point.value}{package})", point.module, point.load)
        except PassError:
            sys.modules.pop(point.module, None)  # so that it fails the same way next time
            raise
        finally:
            registry.clear()
            registry.update(before)


def _loaded(label: str, module: str, run: Callable[[], Any]) -> dict[str, type[Pass]]:
    before = dict(registry)
    try:
        result = run()
    except (Exception, SystemExit) as error:
        if hasattr(sys.modules.get(module), "ANFOPT_API"):  # the likelier cause, if it differs
            _require_version(label, module)
        raise PassError(f"plugin {label} failed to load: {explained(error, module)}") from error
    found = {
        name: cls
        for name, cls in registry.items()
        if before.get(name) is not cls or f"{cls.__module__}.".startswith(f"{module}.")
    }
    if isinstance(result, type) and hasattr(result, "name"):
        found[result.name] = result
    own = getattr(sys.modules.get(module), "__dict__", {}).values()
    if not found and any(_is_pass(each) and each.__module__ == module for each in own):
        raise PassError(f"plugin {label} has no pass: mark its class with @anfopt.register_pass")
    if found or hasattr(sys.modules.get(module), "ANFOPT_API"):
        _require_version(label, module)
    for name, cls in found.items():
        if not _is_pass(cls):
            raise PassError(f"plugin {label}: {name!r} is not a subclass of anfopt.Pass")
        if before.get(name, cls) is not cls:
            raise PassError(f"plugin {label}: there is already a {title(before[name])}")
        _sources[cls] = label
    return found


def _is_pass(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Pass)


def _require_version(label: str, module: str) -> None:
    version = getattr(sys.modules.get(module), "ANFOPT_API", None)
    if version is None:
        raise PassError(
            f"plugin {label} does not say which API it was written for: "
            f"add the line ANFOPT_API = {API_VERSION}"
        )
    if type(version) is not int or version != API_VERSION:
        raise PassError(
            f"plugin {label} was written for API version {version!r}, "
            f"but this anfopt has version {API_VERSION}"
        )
