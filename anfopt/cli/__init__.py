"""The `anfopt` command. Help and usage errors do not import torch."""

from __future__ import annotations

import os
from collections.abc import Sequence

import typer

from .commands import app
from .failures import explained
from .terminal import complain

__all__ = ["main"]

_INTERRUPTED = 130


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
        status, message = explained(error)
        complain(f"error: {message}")
    if status == _INTERRUPTED:
        complain("interrupted")
    return status
