"""Passes from other people's code: files named on the command line, and installed packages."""

from __future__ import annotations

import hashlib
import importlib.metadata
import os
import sys
import traceback
import types
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import PassError
from ..passbase import Pass, registry

API_VERSION = 1
"""A plugin's module sets `ANFOPT_API` to the version that it was written for."""

ENTRY_POINTS = "anfopt.passes"

_sources: weakref.WeakKeyDictionary[type[Pass], str] = weakref.WeakKeyDictionary()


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


def from_file(path: str | os.PathLike[str]) -> dict[str, type[Pass]]:
    """Run a Python file, and return the passes that it registers. The registry stays as it was."""
    try:
        text = Path(path).read_bytes()
    except OSError as error:
        raise PassError(f"cannot read plugin {path}: {error.strerror}") from error
    digest = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:12]
    module = types.ModuleType(f"anfopt_plugin_{digest}")
    module.__file__ = os.fspath(path)
    sys.modules[module.__name__] = module  # where the types of its options are looked up

    def run() -> None:
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))

    before = dict(registry)
    try:
        return _loaded(os.fspath(path), module.__name__, run)
    finally:
        registry.clear()
        registry.update(before)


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
    _require_version(label, module)
    found = {
        name: cls
        for name, cls in registry.items()
        if before.get(name) is not cls or f"{cls.__module__}.".startswith(f"{module}.")
    }
    if isinstance(result, type) and hasattr(result, "name"):
        found[result.name] = result
    if not found:
        raise PassError(f"plugin {label} has no pass: mark its class with @anfopt.register_pass")
    for name, cls in found.items():
        if not (isinstance(cls, type) and issubclass(cls, Pass)):
            raise PassError(f"plugin {label}: {name!r} is not a subclass of anfopt.Pass")
        if before.get(name, cls) is not cls:
            raise PassError(f"plugin {label}: there is already a {title(before[name])}")
        _sources[cls] = label
    return found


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
