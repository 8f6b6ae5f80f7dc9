"""The `anfopt` command. Help and usage errors do not import torch."""

from __future__ import annotations

import os
from collections.abc import Sequence

import typer

from .commands import app
from .terminal import complain

__all__ = ["main"]

_INTERRUPTED = 130
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "bad_alloc", "Cannot allocate memory")


def main(args: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    return execute(app, "anfopt", args)


def execute(commands: typer.Typer, name: str, args: Sequence[str] | None = None) -> int:
    """Run a program, turning whatever it raises into one message and an exit status."""
    status = 0
    try:
        typer.main.get_command(commands).main(args, prog_name=name)
    except SystemExit as stop:
        status = int(stop.code or 0)
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except Exception as error:
        if os.environ.get("ANFOPT_TRACEBACK"):
            raise
        status, message = _explained(error)
        complain(f"error: {message}")
    if status == _INTERRUPTED:
        complain("interrupted")
    return status


def _explained(error: Exception) -> tuple[int, str]:
    from ..errors import AnfoptError

    if isinstance(error, AnfoptError):
        return error.exit_status, str(error)
    text = str(error).strip().partition("\n")[0]
    if isinstance(error, MemoryError) or any(sign in text for sign in _OUT_OF_MEMORY):
        return 2, f"out of memory{': ' if text else ''}{text}"
    if isinstance(error, OSError):
        return 2, text
    return 2, f"{type(error).__name__}: {text} (set ANFOPT_TRACEBACK=1 to see where)"
